//! Turns the offsets that a layer of the Python package is given into what its operations take.

use std::slice;

use crate::device::Launch;
use crate::kernels::PACKING_IDS;
use crate::kernels::faults::{FAULT_OFFSET, Fault};
use crate::kernels::packing::{FAULT_SHORT, PACKING_THREADS, PackingParams};
use crate::op::stage::{Need, Staging};
use crate::op::{Declared, Op, Work, check, operation};
use crate::ops::params::dense_array;
use crate::tensor::RawView;
use crate::{Result, Stream, View, ViewMut, error::ensure};

const MAX_TOKENS: usize = 1 << 30;
const MAX_SEQUENCES: usize = 1 << 24;

operation! {
    /// Checks offsets that count through the rows of a batch, laid end to end.
    pub struct Packing, plan PackingPlan, function "sennit.layers", operator "packing";
    inputs PackingInputs {
        /// Only in a batch of one row may they leave padding at the end.
        cu_seqlens: View<'a> = Index[OFFSETS],
    };
    options PackingOptions {
        /// Of the batch.
        rows: usize = 1,
        /// Of each row.
        length: usize = 0,
    };
    outputs PackingOutputs {
        /// The same offsets.
        offsets: ViewMut<'a> = I32[OFFSETS],
        /// Each token's sequence. Padding has -1.
        ids: ViewMut<'a> = I32[tokens],
        /// To be added to the layer's results: NaN after a fault, and else -0, which changes no bit.
        verdict: ViewMut<'a> = F32[one],
    };
}

fn explain(fault: &Fault) -> String {
    let Fault { kind, value, low, high, .. } = fault;
    if *kind == FAULT_OFFSET {
        return fault.of_offsets("cu_seqlens", "x");
    }
    format!(
        "cu_seqlens ends at {value}, but x has {high} tokens in {low} rows: offsets count through all rows, \
         and only a batch of one row may end in padding"
    )
}

impl Op for Packing {
    type Problem<'a> = PackingOptions;

    fn check(_: &Stream, inputs: &PackingInputs<'_>, options: &PackingOptions) -> Result<PackingOptions> {
        let (count, PackingOptions { rows, length, .. }) = (inputs.cu_seqlens.shape()[0], *options);
        let tokens = rows.saturating_mul(length);
        ensure!(count > 0, "cu_seqlens is empty: expected N + 1 offsets for N sequences");
        ensure!(count - 1 <= MAX_SEQUENCES, "cu_seqlens has {} sequences: the limit is 2^24", count - 1);
        ensure!(tokens <= MAX_TOKENS, "x has {rows} x {length} tokens: the limit is 2^30 in all");
        check::sequences("cu_seqlens", &inputs.cu_seqlens, "x", tokens)?;
        if let Some(value) = check::host_indices(&inputs.cu_seqlens).last() {
            let fault = Fault { kind: FAULT_SHORT, index: 0, value, low: rows as i64, high: tokens as i64 };
            ensure!(rows <= 1 || value == fault.high, "{}", explain(&fault));
        }
        Ok(*options)
    }

    fn size(plan: &PackingPlan<'_>, name: &str) -> Option<usize> {
        Some(if name == "tokens" { plan.problem.rows * plan.problem.length } else { 1 })
    }

    unsafe fn forward(plan: &PackingPlan<'_>, outputs: &PackingOutputs<'_>, work: Work<'_>) -> Result<()> {
        let describe = |staging: &mut Staging<'_>| {
            let results = [&outputs.offsets, &outputs.ids, &outputs.verdict];
            (staging.input(plan.inputs.cu_seqlens.raw, Need::Flat), results.map(|x| staging.output(x.raw, Need::Flat)))
        };
        // SAFETY: the caller's promises, and staging leaves no gaps.
        unsafe {
            work.run(describe, |&(given, results)| match plan.stream.properties() {
                Some(gpu) => on_gpu(plan.stream, gpu.multiprocessors, plan.problem.rows, given, results),
                None => {
                    on_cpu(given, results);
                    Ok(())
                }
            })
        }
    }
}

/// # Safety
/// The views are as declared, aligned and without gaps. The results overlap nothing.
unsafe fn on_gpu(
    stream: &Stream,
    most_blocks: usize,
    rows: usize,
    given: RawView,
    [offsets, ids, verdict]: [RawView; 3],
) -> Result<()> {
    let (threads, tokens) = (PACKING_THREADS as usize, ids.shape()[0]);
    let params = PackingParams {
        given: dense_array(&Some(given)),
        offsets: offsets.ptr,
        ids: ids.ptr,
        verdict: verdict.ptr,
        faults: stream.fault_site(Packing::FUNCTION, explain)?,
        sequences: given.shape()[0] as i32 - 1,
        rows: rows.min(MAX_TOKENS) as i32,
        tokens: tokens as i32,
    };
    let launch = Launch::linear(tokens.div_ceil(threads).clamp(1, most_blocks), threads, 0);
    // SAFETY: the caller's promises.
    unsafe { stream.launch(&PACKING_IDS, launch, &params) }
}

/// # Safety
/// As for [`on_gpu`].
unsafe fn on_cpu(given: RawView, [offsets, ids, verdict]: [RawView; 3]) {
    // SAFETY: the caller's promises. There is at least one offset.
    let offsets = unsafe { slice::from_raw_parts_mut(offsets.ptr.as_ptr::<i32>(), offsets.shape()[0]) };
    offsets.iter_mut().zip(check::host_indices(&View::new(given))).for_each(|(to, from)| *to = from as i32);
    for token in 0..ids.shape()[0] {
        let id = offsets.partition_point(|&offset| offset as usize <= token) - 1;
        // SAFETY: the caller's promises.
        unsafe { ids.ptr.as_ptr::<i32>().add(token).write(if id + 1 < offsets.len() { id as i32 } else { -1 }) };
    }
    // SAFETY: the caller's promises.
    unsafe { verdict.ptr.as_ptr::<f32>().write(-0.0) };
}
