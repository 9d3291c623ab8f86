//! The sequences of a scan's rows, as `seq_idx` and `cu_seqlens` give them: their checks, and ids made from offsets.

use super::call::{Call, ForwardCall, SpanRequest};
use super::faults::{require, words};
use super::scanner::Scanner;
use super::{Inputs, Scan};
use crate::device::Launch;
use crate::kernels::ssd::spans::{Halves, SPAN_THREADS, SequenceParams};
use crate::kernels::ssd::{FAULT_MISSING_CHANGE, FAULT_PADDED_END, FAULT_PADDED_START, FAULT_STRAY_CHANGE, FAULT_TAIL};
use crate::kernels::{SSD_SEQUENCE_CHECK, SSD_SEQUENCE_IDS};
use crate::op::Declared;
use crate::op::check::host_indices;
use crate::ops::params::dense_array;
use crate::tensor::RawView;
use crate::{Device, Result, View};

/// The most blocks that share a check.
const CHECKING_BLOCKS: usize = 64;
const THREADS: usize = SPAN_THREADS as usize;

/// What `ssd_sequence_check` finds on a GPU, for tensors on the CPU whose offsets are valid.
pub(super) fn check_on_host(inputs: &Inputs<'_>, has_final_states: bool) -> Result<()> {
    let (tokens, offsets) = (inputs.x.shape()[1], Vec::from_iter(inputs.cu_seqlens.iter().flat_map(host_indices)));
    let end = offsets.last().map(|&end| end as usize);
    let Some(ids) = &inputs.seq_idx else {
        return end
            .map_or(Ok(()), |end| require(end == tokens, FAULT_TAIL, offsets.len() - 1, end as i64, [0, tokens]));
    };
    let (ids, end) = (Vec::from_iter(host_indices(ids)), end.unwrap_or(0));
    let changes = |token: usize| ids[token] != ids[token - 1];
    for token in (1..end).filter(|&token| changes(token)) {
        require(offsets.binary_search(&(token as i64)).is_ok(), FAULT_STRAY_CHANGE, token, 0, [0, 0])?;
    }
    for (i, &token) in offsets.iter().enumerate().filter(|&(_, token)| (1..end as i64).contains(token)) {
        require(changes(token as usize), FAULT_MISSING_CHANGE, i, token, [0, 0])?;
    }
    for (row, ids) in ids.chunks(tokens.max(1)).enumerate() {
        let (first, last) = (ids[0], ids[tokens - 1]);
        require(first >= 0 || inputs.initial_states.is_none(), FAULT_PADDED_START, row, first, [0, 0])?;
        require(last >= 0 || !has_final_states, FAULT_PADDED_END, row, last, [0, tokens - 1])?;
    }
    Ok(())
}

impl Scanner<'_> {
    fn sequence_params(&self, call: &Call) -> SequenceParams {
        SequenceParams {
            offsets: dense_array(&call.cu_seqlens),
            batch: self.problem.shape.batch as i32,
            tokens: self.problem.shape.tokens as i32,
            sequences: call.cu_seqlens.map_or(0, |offsets| offsets.shape()[0] as i32 - 1),
            ..Default::default()
        }
    }

    /// Fills the call's ids if the caller gave only offsets.
    ///
    /// # Safety
    /// The call is this scan's, and is staged.
    pub(super) unsafe fn make_ids(&self, call: &Call) -> Result<()> {
        let (None, Some(ids), Some(offsets)) = (self.inputs.seq_idx, call.seq_idx, call.cu_seqlens) else {
            return Ok(());
        };
        let tokens = call.shape.tokens;
        if self.stream.device() != Device::Cpu {
            let params = SequenceParams { new_ids: ids.ptr, ..self.sequence_params(call) };
            let launch = Launch::linear(tokens.div_ceil(THREADS), THREADS, 0);
            // SAFETY: the ids are a piece of the workspace, and no offset's value is an address.
            return unsafe { self.stream.launch(&SSD_SEQUENCE_IDS, launch, &params) };
        }
        let offsets = Vec::from_iter(host_indices(&View::new(offsets)));
        for token in 0..tokens {
            let id = offsets.partition_point(|&offset| offset <= token as i64) as i32;
            // SAFETY: the ids are an aligned piece of the workspace, with an int32 for each token.
            unsafe { ids.ptr.as_ptr::<i32>().add(token).write(id) };
        }
        Ok(())
    }

    /// Has a GPU check the sequences after the forward, and spoil its results if they are faulty.
    ///
    /// # Safety
    /// As for [`Self::make_ids`].
    pub(super) unsafe fn check_on_gpu(
        &self,
        call: &Call,
        out: &ForwardCall,
        request: Option<&SpanRequest>,
    ) -> Result<()> {
        let ids = self.inputs.seq_idx.and(call.seq_idx);
        let has_states = call.initial_states.is_some() || out.final_states.is_some();
        if call.cu_seqlens.is_none() && (ids.is_none() || !has_states) {
            return Ok(());
        }
        let states = if let Some(&SpanRequest::Sequences { states, .. }) = request { Some(states) } else { None };
        let halves = |view: RawView| Halves { data: view.ptr, count: view.spec().bytes() as i64 / 2 };
        let params = SequenceParams {
            ids: dense_array(&ids),
            faults: self.stream.fault_site(Scan::FUNCTION, |fault| words(fault, "x"))?,
            results: [Some(out.out), out.final_states, states].map(|view| view.map(halves).unwrap_or_default()),
            has_initial_states: call.initial_states.is_some().into(),
            has_final_states: out.final_states.is_some().into(),
            ..self.sequence_params(call)
        };
        let checked = if call.cu_seqlens.is_some() { call.shape.tokens } else { call.shape.batch };
        let launch = Launch::linear(checked.div_ceil(THREADS).min(CHECKING_BLOCKS), THREADS, 0);
        // SAFETY: the caller's promise. The results are dense, and offsets are checked before they index the ids.
        unsafe { self.stream.launch(&SSD_SEQUENCE_CHECK, launch, &params) }
    }
}
