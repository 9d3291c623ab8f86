//! Checks the offsets of a packed batch: at once on the CPU, and on a GPU in a kernel.

use super::Packing;
use super::call::{Rule, Shape};
use super::problem::MAX_SEQUENCES;
use crate::device::Launch;
use crate::kernels::ATTENTION_CHECK_OFFSETS;
use crate::kernels::attention::offsets::{CHECK_THREADS, FAULT_LENGTH, OffsetCheck};
use crate::kernels::faults::Fault;
use crate::op::check;
use crate::ops::params::dense_array;
use crate::tensor::RawView;
use crate::{Result, Stream, View, error::ensure};

/// The offsets, and the tensor whose tokens they count.
const SIDES: [(&str, &str); 2] = [("cu_seqlens_q", "q"), ("cu_seqlens_k", "k")];

fn explain(side: usize, fault: &Fault) -> String {
    let (name, owner) = SIDES[side];
    match fault.kind {
        FAULT_LENGTH => format!("max_seqlen_{owner} is {}, but {name} has a sequence of {}", fault.high, fault.value),
        _ => fault.of_offsets(name, owner),
    }
}

/// Returns the number of sequences, for q and k with so many rows.
pub(super) fn check_on_host(packing: &Packing<'_>, [queries, keys]: [usize; 2]) -> Result<usize> {
    let Packing { cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k } = packing;
    check_side(0, cu_seqlens_q, queries, *max_seqlen_q)?;
    check::shape("cu_seqlens_k", &cu_seqlens_k.raw, cu_seqlens_q.shape(), "it must match cu_seqlens_q")?;
    check_side(1, cu_seqlens_k, keys, *max_seqlen_k)
}

/// `side` is 0 for the queries, and 1 for the keys.
fn check_side(side: usize, offsets: &View<'_>, rows: usize, longest: usize) -> Result<usize> {
    let (name, owner) = SIDES[side];
    let count = check::indices(name, &offsets.raw)?;
    ensure!(count > 0, "{name} is empty: expected S + 1 offsets for S sequences");
    ensure!(count - 1 <= MAX_SEQUENCES, "{name} has {} sequences: the limit is 2^24", count - 1);
    check::sequences(name, offsets, owner, rows)?;
    for (index, (start, end)) in (0..).zip(check::host_indices(offsets).zip(check::host_indices(offsets).skip(1))) {
        let fault = Fault { kind: FAULT_LENGTH, index, value: end - start, low: 0, high: longest.min(rows) as i64 };
        ensure!(fault.value <= fault.high, "{}", explain(side, &fault));
    }
    Ok(count - 1)
}

/// A pass's offsets, and its results, which are dense. Bad offsets turn all of those into NaN.
pub(super) struct Packed<'a> {
    pub shape: &'a Shape,
    pub rule: &'a Rule,
    pub offsets: [Option<RawView>; 2],
    pub results: [Option<RawView>; 3],
}

impl Packed<'_> {
    pub fn params(&self, stream: &Stream) -> Result<OffsetCheck> {
        let (Shape { queries, keys, max_queries, max_keys, sequences, .. }, function) =
            (*self.shape, "flash_attn_varlen_func");
        Ok(OffsetCheck {
            faults: [stream.fault_site(function, |f| explain(0, f))?, stream.fault_site(function, |f| explain(1, f))?],
            offsets: self.offsets.each_ref().map(dense_array),
            tokens: [queries as i32, keys as i32],
            max_seqlen: [max_queries as i32, max_keys as i32],
            longest: self.rule.longest.map(|length| length as i32),
            sequences: sequences as i32,
            results: self.results.each_ref().map(RawView::ptr_or_null),
            halves: self.results.map(|view| view.map_or(0, |view| view.spec().bytes() as i64 / 2)),
        })
    }

    /// Queues the check after a pass that does not make it. Only a packed batch on a GPU has one.
    ///
    /// # Safety
    /// The views are dense, and alive on the stream's device. The results overlap nothing.
    pub unsafe fn check(&self, stream: &Stream) -> Result<()> {
        if !self.shape.packed || stream.properties().is_none() {
            return Ok(());
        }
        let launch = Launch::linear(1, CHECK_THREADS as usize, 0);
        // SAFETY: the caller's promises, and the kernel takes no address from an offset.
        unsafe { stream.launch(&ATTENTION_CHECK_OFFSETS, launch, &self.params(stream)?) }
    }
}
