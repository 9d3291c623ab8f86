//! The forward over packed chunks, whose sequences leave their states in a pool.

use super::arguments::Leading;
use super::call::{Pick, SpanRequest};
use super::problem::Problem;
use super::scanner::Scanner;
use super::varlen::Varlen;
use super::{Chunking, Inputs, Options, VarlenOutputs, sizes};
use crate::op::stage::{Need, Staging, pass_state};
use crate::op::{Op, Operation, Passed, Work, form, operation, tensors};
use crate::ops::slots::{Move, ReachedPool, Request, Words};
use crate::{Result, Stream, TensorSpec, View, ViewMut, error::ensure};

const WORDS: Words = Words::new("cu_seqlens", "x", "final_states_out", "final_state_indices");

tensors! {
    /// The S sequences of a [`PrefillPlan`]. All are int32 or int64.
    #[derive(Clone, Copy)]
    pub struct Prompts {
        /// As in [`Chunking`].
        cu_chunk_seqlens: View<'a> = Index[OFFSETS],
        /// Each sequence's last chunk.
        last_chunk_indices: View<'a> = Index[S],
        /// The S + 1 offsets of the sequences. An empty one keeps its slot as it is.
        offsets as "offsets" / "cu_seqlens": View<'a> = Index[bounds];
        /// Each sequence's slot, where a negative one is padding. Without it sequence i has slot i.
        final_state_indices: Option<View<'a>> = Index[S],
    }
}

/// The tokens, as for a [`VarlenPlan`](super::VarlenPlan), and their sequences.
pub type PrefillInputs<'a> = (Inputs<'a>, Prompts<'a>);

operation! {
    /// Scans packed chunks, and leaves each sequence's last state in its slot. It has no backward.
    pub struct Prefill, plan PrefillPlan, function "mamba_chunk_scan_combined_varlen";
    inputs PrefillInputs;
    options Options;
    /// What a [`PrefillPlan`] writes.
    outputs PrefillOutputs {
        /// The output, in x's shape and any float dtype.
        out: ViewMut<'a> = Float[.., H, P],
        /// The pool, in any float dtype and strides.
        final_states_out: ViewMut<'a> = Updated[SLOTS, H, P, n],
    };
}

pub(crate) const PREFILL: Operation = form!(
    Prefill, operator "ssd_varlen_scan_into_pool", function "mamba_chunk_scan_combined_varlen";
    |call, leading: Leading<'_>, prompts: Prompts<'_>, out: Passed<ViewMut<'_>> = Float,
     final_states_out: Passed<ViewMut<'_>> = Updated, null_block_id: Option<i64>| {
        let Leading { inputs, chunk_size, options } = leading;
        ensure!(chunk_size.is_power_of_two(), "chunk_size is {chunk_size}: expected a power of two");
        Ok(PrefillPlan::new(call.stream(), &(inputs, prompts), &options)?.with_null_block_id(null_block_id))
    }
);

impl<'a> Prompts<'a> {
    fn chunking(&self) -> Chunking<'a> {
        Chunking::new(self.cu_chunk_seqlens, self.last_chunk_indices)
    }
}

impl<'a> PrefillPlan<'a> {
    /// One more slot that means padding.
    pub fn with_null_block_id(mut self, slot: Option<i64>) -> Self {
        self.problem.1 = slot;
        self
    }

    fn request(&self, outputs: &PrefillOutputs<'_>) -> Request<'a> {
        let (inputs, prompts) = self.inputs;
        Request {
            sequences: prompts.last_chunk_indices.shape()[0],
            tokens: inputs.x.shape()[0],
            offsets: Some(prompts.offsets),
            pool_size: outputs.final_states_out.shape()[0],
            null_block_id: self.problem.1,
            sources: prompts.final_state_indices,
            stores_last: true,
            ..Request::default()
        }
    }
}

impl Op for Prefill {
    /// The scan, and the null slot.
    type Problem<'a> = (Problem, Option<i64>);

    fn check(
        stream: &Stream,
        (inputs, prompts): &PrefillInputs<'_>,
        options: &Options,
    ) -> Result<Self::Problem<'static>> {
        Ok((Varlen::check(stream, &(*inputs, prompts.chunking()), options)?, None))
    }

    fn why_untuned(problem: &Self::Problem<'_>) -> Option<&'static str> {
        Varlen::why_untuned(&problem.0)
    }

    fn size(plan: &PrefillPlan<'_>, name: &str) -> Option<usize> {
        Some(if name == "n" {
            plan.problem.0.shape.state_size
        } else {
            plan.inputs.1.last_chunk_indices.shape()[0] + 1
        })
    }

    fn check_outputs(plan: &PrefillPlan<'_>, outputs: &PrefillOutputs<'_>) -> Result<()> {
        plan.request(outputs).check(&WORDS)
    }

    unsafe fn forward(plan: &PrefillPlan<'_>, outputs: &PrefillOutputs<'_>, work: Work<'_>) -> Result<()> {
        let (stream, (inputs, prompts), problem) = (plan.stream, &plan.inputs, plan.problem.0);
        if problem.shape.spans == Some(0) {
            // SAFETY: the caller's promises.
            return work.direct(|| unsafe { pass_state(stream, None, None, &[Some(&outputs.out.raw)]) });
        }
        let (request, pool) = (plan.request(outputs), outputs.final_states_out.raw);
        let dtype = sizes::stored(pool.dtype());
        let spec = TensorSpec::new(dtype, &[&[request.sequences], &pool.shape()[1..]].concat())?;
        let scanner = Scanner { stream, target: plan.target(), inputs, problem };
        let describe = |staging: &mut Staging<'_>| {
            // Whole rows are filled. The scanner makes them dense only for a GPU.
            let (given, schedule) = (outputs.out.raw, request.schedule(staging));
            let out = if stream.properties().is_some() { given } else { staging.output(given, Need::Flat) };
            let reached = schedule.reach(pool).filter(|_| pool.dtype() == dtype && request.sequences > 0);
            let (picks, states) = if let Some(ReachedPool { states, passages }) = reached {
                let [offsets, indices] =
                    [prompts.cu_chunk_seqlens, prompts.last_chunk_indices].map(|x| staging.input(x.raw, Need::Flat));
                (SpanRequest::Picked { offsets, picks: [Some(Pick { indices, states, passages }), None] }, None)
            } else {
                let states = staging.scratch(spec);
                let outputs = VarlenOutputs::new(ViewMut::new(out), ViewMut::new(states));
                (prompts.chunking().request(staging, &outputs), Some(states))
            };
            let scan = scanner.stage_forward(staging, out.with_unit_dimension(0), None, None, Some((picks, dtype)));
            (schedule, scan, states)
        };
        // SAFETY: the caller's promises, and the scan writes each of the states that then move.
        unsafe {
            work.run(describe, |(schedule, scan, states)| {
                let has_tokens = schedule.run(stream, plan.choice().op, |fault| WORDS.explain(fault))?;
                scanner.forward(scan)?;
                let way = Move::ToLasts(scan.last_offset());
                match states {
                    _ if !has_tokens => Ok(()),
                    Some(states) => schedule.move_states(stream, way, [*states, pool], Some(scan.out())),
                    None => schedule.fill_rows(stream, scan.out()),
                }
            })
        }
    }
}
