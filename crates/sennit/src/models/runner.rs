//! The device's side of a batch or a sequence: its memory, and the passes over it.
//!
//! A text has a *slot* for its states, and a *row* in the steps, which holds its latest logits. A step chooses a token
//! from each row, posts them to the host, and then appends them.

use std::collections::BTreeMap;

use super::Model;
use super::chooser::Chooser;
use crate::decoder::{CacheKind, Segment};
use crate::kernels::runner::Request;
use crate::tensor::RawView;
use crate::{Choice, DType, Device, Error, Graph, Result, Stream, Tensor, TensorSpec, ViewMut, error::ensure};

/// Positions are exact in fp32 up to here.
pub(super) const MAX_CAPACITY: usize = 1 << 24;
const MAX_PIECE: usize = 1 << 16;
pub(super) const PAGE_TOKENS: usize = 128;
/// The most prompts in one pass.
pub(super) const PACKED_PROMPTS: usize = 64;
/// A capture that failed is tried again in each of so many steps, and then once in `RETRY_STEPS`.
const PROMPT_RETRIES: usize = 4;
const RETRY_STEPS: usize = 64;

/// The rows of the step that serves `rows`. Each size has a graph, so there are few.
pub(super) fn rounded(rows: usize) -> usize {
    let power = rows.next_power_of_two();
    if power > 16 && rows <= power / 4 * 3 { power / 4 * 3 } else { power }
}

pub(super) struct Runner {
    /// By their rows. They come before what they point into, so that they are dropped first.
    graphs: BTreeMap<usize, (Graph, Choice)>,
    failed_captures: usize,
    buffers: Buffers,
    pub(super) chooser: Chooser,
    pub(super) model: Model,
    pub(super) capacity: usize,
    pub(super) piece: usize,
}

struct Buffers {
    caches: Vec<Tensor>,
    /// Each row's pages. Without it row n has entry n of the keys' pools.
    table: Option<Tensor>,
    /// `[rows, vocabulary]`.
    logits: Tensor,
    /// Those of the prompts that end in one pass.
    fresh_logits: Tensor,
    workspace: Tensor,
}

/// Entry `index` of a dense tensor's first axis.
pub(super) fn entry(tensor: &Tensor, index: usize) -> RawView {
    tensor.view().raw.narrowed(0, index..index + 1)
}

/// # Safety
/// Both are dense, alike and apart, and the target may be written.
unsafe fn copy(stream: &Stream, source: RawView, target: RawView) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { stream.copy_bytes(target.ptr, source.ptr, source.spec().bytes()) }
}

fn copy_entry(tensor: &mut Tensor, from: usize, to: usize) -> Result<()> {
    assert!(from != to && from.max(to) < tensor.shape()[0]);
    // SAFETY: these are two entries of a tensor that is borrowed for writing.
    unsafe { copy(tensor.stream(), entry(tensor, from), entry(tensor, to)) }
}

impl Runner {
    /// With `pages` the rows share so many, and else each has room for `capacity` keys.
    pub(super) fn new(model: &Model, rows: usize, capacity: usize, pages: Option<usize>, piece: usize) -> Result<Self> {
        ensure!((1..=MAX_CAPACITY).contains(&capacity), "capacity is {capacity}: expected 1 to {MAX_CAPACITY} tokens");
        ensure!((1..=MAX_PIECE).contains(&piece), "piece_tokens is {piece}: expected 1 to {MAX_PIECE}");
        let (stream, decoder, piece) = (model.stream(), model.decoder(), piece.min(rows * capacity));
        let pages = pages.filter(|_| decoder.caches().iter().any(|cache| cache.kind == CacheKind::Keys));
        let width = capacity.div_ceil(PAGE_TOKENS);
        let (homes, size, room) =
            pages.map_or((rows, capacity, capacity), |pages| (pages, PAGE_TOKENS, width * PAGE_TOKENS));

        let caches =
            decoder.caches_on(stream).iter().map(|cache| Tensor::empty(stream, cache.pool(rows, homes, size)?));
        let (caches, chooser) = (caches.collect::<Result<_>>()?, Chooser::new(model, rows)?);
        let logits = |rows| Tensor::zeros(stream, model.dtype(), &[rows, decoder.vocabulary()]);
        let (logits, fresh_logits) = (logits(rows)?, logits(rows.min(PACKED_PROMPTS))?);
        let mut bytes = decoder.prefill_workspace_bytes(stream, piece, rows.min(PACKED_PROMPTS), room)?;
        for count in (1..=rows).filter(|&count| count == rounded(count).min(rows)) {
            bytes = bytes.max(decoder.step_workspace_bytes(stream, count, room)?);
        }
        let bytes = bytes.max(chooser.workspace_bytes(stream, logits.view())?);
        let workspace = Tensor::empty(stream, TensorSpec::new(DType::U8, &[bytes])?)?;
        let table = pages.map(|_| Tensor::zeros(stream, DType::I32, &[rows, width])).transpose()?;
        let buffers = Buffers { caches, table, logits, fresh_logits, workspace };
        Ok(Self {
            graphs: BTreeMap::new(),
            failed_captures: 0,
            buffers,
            chooser,
            model: model.clone(),
            capacity,
            piece,
        })
    }

    pub(super) fn logits(&self) -> &Tensor {
        &self.buffers.logits
    }

    /// Waits for the stream.
    pub(super) fn set_pages(&mut self, row: usize, pages: &[u32]) -> Result<()> {
        let Some(table) = &mut self.buffers.table else { return Ok(()) };
        assert!(pages.len() <= table.shape()[1]);
        // SAFETY: the row has room, and the table is borrowed for writing.
        unsafe { table.stream().upload(entry(table, row).ptr, bytemuck::cast_slice(pages)) }
    }

    pub(super) fn copy_logits(&mut self, from: usize, to: usize) -> Result<()> {
        copy_entry(&mut self.buffers.logits, from, to)
    }

    /// Copies a slot's states, or a page's keys.
    pub(super) fn copy_caches(&mut self, kind: CacheKind, from: usize, to: usize) -> Result<()> {
        let pools = self.buffers.caches.iter_mut().zip(self.model.decoder().caches_on(self.model.stream()));
        pools.filter(|(_, cache)| cache.kind == kind).try_for_each(|(pool, _)| copy_entry(pool, from, to))
    }

    /// Runs pieces of prompts. The row of one that asks for logits keeps its last. All go to `logits`, if it is given.
    pub(super) fn prefill(&mut self, segments: &[Segment<'_>], logits: Option<ViewMut<'_>>) -> Result<Choice> {
        let (Buffers { caches, table, logits: kept, fresh_logits, workspace }, stream) =
            (&mut self.buffers, self.model.stream());
        let wanted = segments.iter().map(|segment| segment.logits).sum::<usize>();
        let own = || (wanted > 0).then(|| ViewMut::new(fresh_logits.view_mut().raw.narrowed(0, 0..wanted)));
        let (mut logits, mut pools) = (logits.or_else(own), Vec::from_iter(caches.iter_mut().map(Tensor::view_mut)));
        let (table, workspace) = (table.as_ref().map(Tensor::view), Some(workspace.view_mut()));
        let choice = self.model.decoder().prefill(stream, segments, table, &mut pools, logits.as_mut(), workspace)?;
        let mut end = 0;
        for (segment, logits) in segments.iter().filter(|segment| segment.logits > 0).zip(logits.iter().cycle()) {
            end += segment.logits;
            // SAFETY: the prefill took `logits` as dense rows like ours, and they are not ours.
            unsafe { copy(stream, logits.raw.narrowed(0, end - 1..end), entry(kept, segment.row)) }?;
        }
        Ok(choice)
    }

    /// Waits for the device, and gives the likeliest token of row 0, if its logits have one.
    pub(super) fn likeliest(&mut self) -> Result<Option<u32>> {
        let Buffers { logits, workspace, .. } = &mut self.buffers;
        self.chooser.likeliest(self.model.stream(), logits.view(), workspace.view_mut())
    }

    /// Queues a step with a request for each of the first rows. It waits only until the step before has begun.
    pub(super) fn step(&mut self, requests: &[Request]) -> Result<Choice> {
        let Self { graphs, failed_captures, buffers, chooser, model, .. } = self;
        let (rows, stream) = (rounded(requests.len()).min(buffers.logits.shape()[0]), model.stream());
        chooser.request(requests, rows)?;
        let mut pass = |stream: &Stream| buffers.step(model, stream, chooser, rows);
        if stream.device() != Device::Cpu && !graphs.contains_key(&rows) {
            let mut choice = None;
            if *failed_captures < PROMPT_RETRIES || failed_captures.is_multiple_of(RETRY_STEPS) {
                // SAFETY: the step touches only this runner's memory and the weights, which outlive the graph.
                match unsafe { Graph::capture(stream, |stream| pass(stream).map(|made| choice = Some(made))) } {
                    Ok(graph) => graphs.extend(choice.map(|choice| (rows, (graph, choice)))),
                    // Another thread spoils a capture by waiting for the GPU. Any other cause fails again below.
                    Err(Error::Runtime(_) | Error::Memory(_)) => {}
                    Err(error) => return Err(error),
                }
            }
            *failed_captures = if graphs.contains_key(&rows) { 0 } else { *failed_captures + 1 };
        }
        chooser.mailbox.hand_over(|| match graphs.get(&rows) {
            Some((graph, choice)) => graph.launch().map(|()| *choice),
            None => pass(stream),
        })
    }
}

impl Buffers {
    fn step(&mut self, model: &Model, stream: &Stream, chooser: &Chooser, count: usize) -> Result<Choice> {
        let mut logits = ViewMut::new(self.logits.view_mut().raw.narrowed(0, 0..count));
        // SAFETY: the runner is borrowed for writing, and its rows have their requests whenever this runs.
        let rows = unsafe { chooser.choose(stream, logits.view(), self.table.as_ref(), self.workspace.view_mut()) }?;
        let mut pools = Vec::from_iter(self.caches.iter_mut().map(Tensor::view_mut));
        model.decoder().step(stream, &rows, &mut pools, &mut logits, Some(self.workspace.view_mut()))
    }
}
