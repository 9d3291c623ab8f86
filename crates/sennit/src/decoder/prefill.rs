//! Pieces of several prompts, packed into one pass.

use std::collections::HashSet;
use std::iter;

use super::batch::{self, Batch, Indices};
use super::caches::Pools;
use super::checks::{self, within};
use super::space::Space;
use super::{Decoder, Pass};
use crate::op::check::raw;
use crate::ops::layer::embed;
use crate::tensor::RawView;
use crate::{Choice, Device, Result, Stream, TensorSpec, View, ViewMut, error::ensure};

const OP: &str = "prefill";

/// The next tokens of one sequence.
#[derive(Debug, Clone, Copy)]
pub struct Segment<'a> {
    /// At least one.
    pub ids: &'a [u32],
    /// The tokens that its caches hold. With none it starts from zero states, whatever its slot holds.
    pub past: usize,
    /// Its own slot in the pools of states.
    pub slot: usize,
    /// Its own row of the table, or without one its entry in the keys' pools.
    pub row: usize,
    /// For how many of its last tokens the logits are wanted.
    pub logits: usize,
}

impl Segment<'_> {
    fn check(&self, pools: &Pools, vocabulary: usize) -> Result<()> {
        let (&Self { ids, past, slot, row, logits }, capacity) = (self, pools.capacity());
        let (tokens, slots, rows) = (ids.len(), pools.slots.unwrap_or(usize::MAX), pools.homes().unwrap_or(usize::MAX));
        ensure!(tokens > 0, "ids is empty: expected at least one token");
        ensure!(logits <= tokens, "logits is {logits}, but ids has {tokens} tokens");
        ensure!(
            past.saturating_add(tokens) <= capacity,
            "{tokens} more tokens after {past} exceed the capacity of {capacity}"
        );
        ensure!(slot < slots, "slot is {slot}, but each pool of states has {slots} slots");
        ensure!(row < rows, "row is {row}, but the keys have {rows} rows");
        for (index, &id) in ids.iter().enumerate() {
            ensure!((id as usize) < vocabulary, "ids[{index}] is {id}, but the vocabulary has {vocabulary} tokens");
        }
        batch::check_pages(pools, row, past + tokens)
    }

    fn end(&self) -> usize {
        self.past + self.ids.len()
    }
}

/// The arrays of a [`Batch`], and then its offsets, its owners, the ids, and the tokens whose logits are wanted.
fn indices_of(segments: &[Segment<'_>], pools: &Pools) -> Indices {
    let mut indices = Indices::default();
    let mut push = |values: &mut dyn Iterator<Item = usize>| indices.push(values.map(|value| value as i32));
    let all = || segments.iter();
    let ends = || all().scan(0, |end, segment| Some(*end + segment.ids.len()).inspect(|next| *end = *next));
    push(&mut all().map(|segment| pools.slots.map_or(0, |_| segment.slot)));
    push(&mut all().map(|segment| segment.past));
    push(&mut all().map(Segment::end));
    push(&mut all().map(|_| 0));
    push(&mut all().map(|segment| segment.row));
    push(&mut all().flat_map(|segment| segment.past..segment.end()));
    push(&mut iter::once(0).chain(ends()));
    push(&mut all().enumerate().flat_map(|(index, segment)| iter::repeat_n(index, segment.ids.len())));
    push(&mut all().flat_map(|segment| segment.ids).map(|&id| id as usize));
    push(&mut all().zip(ends()).flat_map(|(segment, end)| end - segment.logits..end));
    indices
}

impl Decoder<'_> {
    /// A workspace for prefills of up to so many tokens and segments, whose rows have room for `capacity` keys.
    ///
    /// It serves the longest and the most numerous segments. A rare mix that needs more allocates its own.
    pub fn prefill_workspace_bytes(
        &self,
        stream: &Stream,
        tokens: usize,
        segments: usize,
        capacity: usize,
    ) -> Result<usize> {
        checks::size("tokens", tokens, checks::MAX_SIZE)?;
        checks::size("segments", segments, checks::MAX_SIZE)?;
        let (mut arguments, ids) = (Space::imagined_arguments(stream), vec![0; tokens]);
        let pools = Pools::imagined(self.caches_on(stream), &mut arguments, segments, capacity)?;
        let mut bytes = 0;
        for (count, is_fresh) in [(1, true), (1, false), (segments.min(tokens), true), (segments.min(tokens), false)] {
            let segment = |slot: usize| {
                let ids = &ids[..((tokens + slot) / count).min(capacity)];
                Segment { ids, past: if is_fresh { 0 } else { capacity - ids.len() }, slot, row: slot, logits: 1 }
            };
            let segments = Vec::from_iter((0..count).map(segment));
            let (pass, indices) = (self.packed_pass(stream, &segments)?, indices_of(&segments, &pools));
            let logits = Some(arguments.take(TensorSpec::of(self.dtype(), &[count, self.vocabulary()])));
            // SAFETY: nothing runs in an imagined pass.
            bytes = pass.measure(|pass| unsafe { self.run_prefill(pass, &indices, &pools, logits) })?.max(bytes);
        }
        Ok(bytes)
    }

    /// Queues the segments' tokens, and advances their caches. `table` is that of [`Rows`](super::Rows). `logits` is a
    /// dense `[n, vocabulary]` for the n tokens whose logits are wanted, in their order.
    ///
    /// It copies from the host, so it cannot be captured. Without a large enough `workspace` it allocates one in stream
    /// order. A call that is refused, for its arguments or for memory, has changed nothing.
    pub fn prefill(
        &self,
        stream: &Stream,
        segments: &[Segment<'_>],
        table: Option<View<'_>>,
        caches: &mut [ViewMut<'_>],
        logits: Option<&mut ViewMut<'_>>,
        workspace: Option<ViewMut<'_>>,
    ) -> Result<Choice> {
        stream.raise_fault()?;
        let (pools, pass) = (Pools::new(self.caches_on(stream), caches, table)?, self.packed_pass(stream, segments)?);
        let written = [("logits", logits.as_ref().map(|logits| &logits.raw)), ("workspace", raw(&workspace))];
        pools.check_apart(&written, &[], stream.device())?;
        let (mut slots, mut rows) = (HashSet::new(), HashSet::new());
        for (index, segment @ Segment { slot, row, .. }) in segments.iter().enumerate() {
            within(format_args!("segments[{index}]"), segment.check(&pools, self.embedding().shape()[0]))?;
            ensure!(
                pools.slots.is_none() || slots.insert(slot),
                "segments[{index}] has slot {slot} again: it needs its own"
            );
            ensure!(
                pools.keys.is_none() || rows.insert(row),
                "segments[{index}] has row {row} again: it needs its own"
            );
        }
        let wanted = segments.iter().map(|segment| segment.logits).sum::<usize>();
        ensure!(wanted == 0 || logits.is_some(), "the segments ask for {wanted} tokens' logits, but logits is None");
        logits.iter().try_for_each(|logits| self.check_logits(logits, wanted))?;
        let (indices, logits) = (indices_of(segments, &pools), logits.map(|logits| logits.raw).filter(|_| wanted > 0));
        // SAFETY: all is borrowed, and passed the checks of device, shape and overlap.
        pass.run(workspace, |pass| unsafe { self.run_prefill(pass, &indices, &pools, logits) })?;
        Ok(pass.choice)
    }

    fn packed_pass<'s>(&self, stream: &'s Stream, segments: &'s [Segment<'s>]) -> Result<Pass<'s>> {
        ensure!(!segments.is_empty(), "segments is empty: expected at least one");
        let tokens = segments.iter().map(|segment| segment.ids.len()).sum();
        checks::tokens(tokens)?;
        let mut pass = self.pass(OP, stream, tokens)?;
        pass.segments = Some(segments);
        Ok(pass)
    }

    unsafe fn run_prefill(
        &self,
        pass: &mut Pass<'_>,
        indices: &Indices,
        pools: &Pools,
        logits: Option<RawView>,
    ) -> Result<()> {
        let (stream, [arrays @ .., offsets, owners, ids, wanted]) = (pass.stream, indices.place::<10>(pass));
        pass.batch = Batch { offsets: Some(offsets), owners: Some(owners), ..Batch::new(arrays, pools) };
        let x = pass.start_stream(self.hidden_size());
        // SAFETY: the caller's promises, which are those of `super::pass`. The arrays start with the slots.
        unsafe {
            if pass.is_real() {
                if stream.device() != Device::Cpu {
                    stream.upload(pass.batch.slots.ptr, bytemuck::cast_slice(&indices.values))?;
                }
                embed::forward(stream, self.embedding().raw, &View::new(ids), x)?;
            }
            self.run_blocks(pass, pools)?;
            let Some(logits) = logits else { return Ok(()) };
            pass.settle()?;
            pass.tokens = logits.shape()[0];
            let picked = pass.start_stream(self.hidden_size());
            if pass.is_real() {
                embed::forward(stream, x, &View::new(wanted), picked)?;
            }
            self.run_head(pass, logits)
        }
    }
}
