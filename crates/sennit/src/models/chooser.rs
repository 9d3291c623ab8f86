//! The start of a runner's step: the choice of each row's token, and the exchange with the host.

use std::slice;

use super::runner::{PAGE_TOKENS, entry};
use super::{Model, Sampling};
use crate::decoder::Rows;
use crate::device::{Launch, Mailbox};
use crate::kernels::RUNNER_RELAY;
use crate::kernels::runner::{RELAY_THREADS, RelayParams, Reply, Request};
use crate::ops::sample::{MAX_DRAWN_VOCABULARY, SampleInputs, SampleOptions, SampleOutputs, SamplePlan};
use crate::tensor::RawView;
use crate::{DType, Device, DevicePtr, Result, Stream, Tensor, TensorSpec, View, ViewMut};

/// The request of a row that does nothing.
pub(super) const IDLE: Request = Request { slot: -1, length: 0, token: 0, page: 0 };

/// The arrays of 4 bytes for each row. The seeds take two, and the host sets all before `Tokens`.
#[derive(Clone, Copy)]
enum Array {
    Seeds,
    Temperature = 2,
    TopP,
    MinP,
    Repetition,
    Presence,
    TopK,
    BannedUntil,
    SeenSlots,
    Positions,
    Tokens,
    LogProbs,
    Lengths,
    Slots,
}

/// What the choice of a row's next token depends on.
pub(super) struct Choosing {
    pub sampling: Sampling,
    pub slot: usize,
    pub length: usize,
    /// The length at which `min_new_tokens` starts to count.
    pub start: usize,
}

pub(super) struct Chooser {
    /// A request for each row, and then a reply for each. It is first, since its drop waits for the latest relay.
    pub(super) mailbox: Mailbox,
    arrays: Tensor,
    /// `[slots, vocabulary]`. Only the slots of texts with penalties mean anything.
    seen: Tensor,
    end_tokens: Tensor,
    rows: usize,
}

impl Chooser {
    /// Every row is greedy.
    pub(super) fn new(model: &Model, rows: usize) -> Result<Self> {
        let (stream, config) = (model.stream(), model.config());
        let ends = Vec::from_iter(config.eos_token_ids.iter().map(|&id| i64::from(id)));
        let mut chooser = Self {
            mailbox: Mailbox::new(stream, rows * (size_of::<Request>() + size_of::<Reply>()))?,
            arrays: Tensor::zeros(stream, DType::I32, &[Array::Slots as usize + 1, rows])?,
            seen: Tensor::zeros(stream, DType::U8, &[rows, config.vocab_size])?,
            end_tokens: Tensor::from_slice(stream, &ends, &[ends.len()])?,
            rows,
        };
        chooser.set((0..rows).map(|slot| Some(Choosing { sampling: Sampling::GREEDY, slot, length: 0, start: 0 })))?;
        Ok(chooser)
    }

    fn array(&self, array: Array, dtype: DType, count: usize) -> RawView {
        RawView::dense(self.arrays.device(), entry(&self.arrays, array as usize).ptr, TensorSpec::of(dtype, &[count]))
    }

    /// Sets every row, and waits for the stream. Steps then advance the positions.
    pub(super) fn set(&mut self, rows: impl Iterator<Item = Option<Choosing>>) -> Result<()> {
        let mut words = vec![0u32; Array::Tokens as usize * self.rows];
        words[Array::SeenSlots as usize * self.rows..][..self.rows].fill(u32::MAX);
        for (row, choosing) in rows.enumerate() {
            let Some(Choosing { sampling, slot, length, start }) = choosing else { continue };
            let count = |count: usize| count.min(i32::MAX as usize) as u32;
            words[2 * row..][..2].copy_from_slice(&bytemuck::cast::<u64, [u32; 2]>(sampling.seed.unwrap_or(0)));
            for (array, word) in [
                (Array::Temperature, sampling.temperature().to_bits()),
                (Array::TopP, sampling.top_p.unwrap_or(1.0).to_bits()),
                (Array::MinP, sampling.min_p.unwrap_or(0.0).to_bits()),
                (Array::Repetition, sampling.repetition_penalty.to_bits()),
                (Array::Presence, sampling.presence_penalty.to_bits()),
                (Array::TopK, count(sampling.top_k.unwrap_or(0) as usize)),
                (Array::BannedUntil, count(start + sampling.min_new_tokens as usize)),
                (Array::SeenSlots, count(slot)),
                (Array::Positions, count(length)),
            ] {
                words[array as usize * self.rows + row] = word;
            }
        }
        // SAFETY: these are the first of our arrays.
        unsafe { self.arrays.stream().upload(self.arrays.ptr(), bytemuck::cast_slice(&words)) }
    }

    /// Marks a text's tokens for the penalties, and waits for the stream.
    pub(super) fn set_seen(&mut self, slot: usize, prompt: &[u32], chosen: &[u32]) -> Result<()> {
        use crate::kernels::sample::{CHOSEN, IN_PROMPT};
        let mut marks = vec![0; self.seen.shape()[1]];
        prompt.iter().for_each(|&token| marks[token as usize] = IN_PROMPT as u8);
        chosen.iter().for_each(|&token| marks[token as usize] = CHOSEN as u8);
        // SAFETY: this is one of our slots.
        unsafe { self.seen.stream().upload(entry(&self.seen, slot).ptr, &marks) }
    }

    /// The first `count` rows get these requests, and then none. It waits until the step before has taken its own.
    pub(super) fn request(&mut self, requests: &[Request], count: usize) -> Result<()> {
        // SAFETY: the mailbox is the host's, and starts with a request for each row.
        let all = unsafe { slice::from_raw_parts_mut(self.mailbox.open()?.as_ptr::<Request>(), self.rows) };
        all[..count].fill(IDLE);
        all[..requests.len()].copy_from_slice(requests);
        Ok(())
    }

    /// Waits for the latest step's choice, but not for its pass. Only the rows that had a request mean anything.
    pub(super) fn replies(&self) -> Result<&[Reply]> {
        let replies = self.mailbox.open()?.add_bytes(self.rows * size_of::<Request>());
        // SAFETY: the mailbox is the host's until the next request, which borrows this for writing.
        Ok(unsafe { slice::from_raw_parts(replies.as_ptr(), self.rows) })
    }

    fn plan<'a>(&'a self, stream: &'a Stream, logits: View<'a>) -> Result<(SamplePlan<'a>, SampleOutputs<'a>)> {
        let count = logits.shape()[0];
        let read = |array, dtype| Some(View::new(self.array(array, dtype, count)));
        let mut inputs = SampleInputs::new(logits);
        [inputs.temperature, inputs.top_p, inputs.min_p, inputs.repetition_penalty, inputs.presence_penalty] =
            [Array::Temperature, Array::TopP, Array::MinP, Array::Repetition, Array::Presence]
                .map(|it| read(it, DType::F32));
        [inputs.top_k, inputs.banned_until, inputs.slots, inputs.positions] =
            [Array::TopK, Array::BannedUntil, Array::SeenSlots, Array::Positions].map(|it| read(it, DType::I32));
        (inputs.seeds, inputs.banned) = (read(Array::Seeds, DType::I64), Some(self.end_tokens.view()));
        if logits.shape()[1] > MAX_DRAWN_VOCABULARY {
            // Every row of such a model is greedy.
            [inputs.temperature, inputs.top_k, inputs.top_p, inputs.min_p, inputs.seeds] = [None; 5];
        }
        let mut outputs = SampleOutputs::new(ViewMut::new(self.array(Array::Tokens, DType::I32, count)));
        outputs.log_probs = Some(ViewMut::new(self.array(Array::LogProbs, DType::F32, count)));
        outputs.seen = Some(ViewMut::new(self.seen.view().raw));
        // A fault would go to whichever thread next calls sennit.
        Ok((SamplePlan::new(stream, &inputs, &SampleOptions { reports: false, route: None })?, outputs))
    }

    pub(super) fn workspace_bytes(&self, stream: &Stream, logits: View<'_>) -> Result<usize> {
        self.plan(stream, logits).and_then(|(plan, outputs)| plan.workspace_bytes(&outputs))
    }

    /// Waits for the token that row 0 would get. It is for a row without penalties, as the token is marked.
    pub(super) fn likeliest(
        &mut self,
        stream: &Stream,
        logits: View<'_>,
        workspace: ViewMut<'_>,
    ) -> Result<Option<u32>> {
        let (plan, mut outputs) = self.plan(stream, logits)?;
        let mut bytes = [0; 4];
        outputs.log_probs = None;
        plan.run(&mut outputs, Some(workspace))?;
        // SAFETY: there is at least one token.
        unsafe { stream.download(&mut bytes, outputs.tokens.ptr()) }?;
        Ok(i32::from_ne_bytes(bytes).try_into().ok())
    }

    /// Queues the choice for as many rows as have logits, and the relay. Returns the rows of the pass that follows.
    ///
    /// # Safety
    /// Nothing else uses this or the table meanwhile. When the relay runs, it has the mailbox, whose requests are
    /// within the table.
    pub(super) unsafe fn choose<'a>(
        &'a self,
        stream: &Stream,
        logits: View<'_>,
        table: Option<&'a Tensor>,
        workspace: ViewMut<'_>,
    ) -> Result<Rows<'a>> {
        let (count, [posted, requests]) = (logits.shape()[0], self.mailbox.on_device());
        let (plan, mut outputs) = self.plan(stream, logits)?;
        plan.run(&mut outputs, Some(workspace))?;
        let [log_probs, tokens, slots, lengths, positions] =
            [Array::LogProbs, Array::Tokens, Array::Slots, Array::Lengths, Array::Positions]
                .map(|array| View::new(self.array(array, DType::I32, count)));
        let params = RelayParams {
            requests,
            replies: requests.add_bytes(self.rows * size_of::<Request>()),
            posted,
            log_probs: log_probs.ptr(),
            tokens: tokens.ptr(),
            slots: slots.ptr(),
            lengths: lengths.ptr(),
            positions: positions.ptr(),
            table: table.map_or(DevicePtr::NULL, Tensor::ptr),
            table_width: table.map_or(0, |table| table.shape()[1]) as i32,
            page_tokens: PAGE_TOKENS as i32,
            rows: count as i32,
        };
        // SAFETY: the caller's promises, and every array has an entry for each row.
        unsafe {
            match stream.device() {
                Device::Cpu => relay_on_host(&params),
                Device::Cuda(_) => {
                    stream.launch(&RUNNER_RELAY, Launch::linear(1, RELAY_THREADS as usize, 0), &params)?
                }
            }
        }
        Ok(Rows { slots: Some(slots), table: table.map(Tensor::view), ..Rows::new(tokens, lengths) })
    }
}

/// The twin of `kernels/runner/relay.cu`, with its needs.
unsafe fn relay_on_host(p: &RelayParams) {
    // SAFETY: the caller's promise.
    unsafe {
        for row in 0..p.rows as usize {
            let (request, at) =
                (*p.requests.as_ptr::<Request>().add(row), |array: DevicePtr| array.as_ptr::<i32>().add(row));
            let token = if request.token < 0 { *at(p.tokens) } else { request.token };
            *p.replies.as_ptr::<Reply>().add(row) = Reply { token, log_prob: *at(p.log_probs).cast() };
            (*at(p.tokens), *at(p.slots)) = (token.max(0), if token < 0 { -1 } else { request.slot });
            (*at(p.lengths), *at(p.positions)) = (request.length, request.length + 1);
            if p.table != DevicePtr::NULL && request.slot >= 0 {
                let place = row * p.table_width as usize + (request.length / p.page_tokens) as usize;
                *p.table.as_ptr::<i32>().add(place) = request.page;
            }
        }
        *p.posted.as_ptr::<u32>() = 1;
    }
}
