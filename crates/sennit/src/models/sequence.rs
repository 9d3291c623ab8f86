//! A text that a model reads and continues.

use std::{fmt, iter};

use super::Qwen35;
use super::pass::{Buffers, Choices};
use crate::tensor::RawView;
use crate::{Choice, Device, Error, Graph, Result, View, ViewMut, error::ensure};

/// Positions are exact in fp32 up to here.
const MAX_CAPACITY: usize = 1 << 24;
const MAX_PIECE: usize = 1 << 16;

/// The caches of one text, and all the memory that running it takes. Its work goes on the model's stream.
///
/// On a GPU, the first single token is captured as a CUDA graph, which it and every later one replay.
pub struct Sequence {
    /// Before what it points into, so that it is dropped first.
    step: Option<(Graph, Choices)>,
    buffers: Buffers,
    model: Qwen35,
    capacity: usize,
    piece: usize,
    length: usize,
    /// The likeliest next token, once the host has read it.
    likeliest: Option<u32>,
    choices: Choices,
    /// Whether a call failed halfway, so that the caches disagree.
    broken: bool,
}

impl Sequence {
    /// Like [`Qwen35::sequence`], with scratch for `piece_tokens` tokens. A longer prompt runs in pieces of that size.
    pub fn new(model: &Qwen35, capacity: usize, piece_tokens: usize) -> Result<Self> {
        ensure!((1..=MAX_CAPACITY).contains(&capacity), "capacity is {capacity}: expected 1 to {MAX_CAPACITY} tokens");
        ensure!((1..=MAX_PIECE).contains(&piece_tokens), "piece_tokens is {piece_tokens}: expected 1 to {MAX_PIECE}");
        let piece = piece_tokens.min(capacity);
        Ok(Self {
            step: None,
            buffers: Buffers::new(model, capacity, piece)?,
            model: model.clone(),
            capacity,
            piece,
            length: 0,
            likeliest: None,
            choices: [None; 2],
            broken: false,
        })
    }

    /// The model that runs it.
    pub fn model(&self) -> &Qwen35 {
        &self.model
    }

    /// The tokens that it has been fed.
    pub fn len(&self) -> usize {
        self.length
    }

    /// Whether it has been fed nothing.
    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// The most tokens that it holds.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// The routes that the two mixers took for the latest tokens.
    pub fn choices(&self) -> impl Iterator<Item = Choice> + use<> {
        self.choices.into_iter().flatten()
    }

    /// Forgets the text, and keeps the memory and the graph.
    pub fn reset(&mut self) -> Result<()> {
        self.broken = true;
        self.buffers.clear(&self.model)?;
        (self.length, self.likeliest, self.broken) = (0, None, false);
        Ok(())
    }

    /// Appends tokens: a prompt, or a single one to decode. On a GPU the work is only queued.
    pub fn feed(&mut self, ids: &[u32]) -> Result<()> {
        self.feed_while(ids, None, || true)
    }

    /// Like [`Self::feed`], and fills a dense `[n, vocabulary]` in the model's dtype for the last n of the tokens.
    pub fn feed_with_logits(&mut self, ids: &[u32], logits: &mut ViewMut<'_>) -> Result<()> {
        self.feed_while(ids, Some(logits), || true)
    }

    /// Like either of those, but asks `go_on` between the pieces of a prompt.
    ///
    /// If that says no, the sequence keeps the pieces so far, as its length shows, and `logits` is not complete.
    pub fn feed_while(
        &mut self,
        ids: &[u32],
        logits: Option<&mut ViewMut<'_>>,
        go_on: impl FnMut() -> bool,
    ) -> Result<()> {
        self.check(ids)?;
        let logits = logits.map(|logits| self.check_logits(logits, ids.len()).map(|()| logits.raw)).transpose()?;
        self.broken = true;
        let taken = match ids {
            &[id] if self.model.stream().device() != Device::Cpu => self.replay(id).map(|()| 1),
            _ => self.prefill(ids, logits, go_on),
        }?;
        (self.length, self.likeliest, self.broken) = (self.length + taken, None, false);
        match logits {
            Some(logits) if taken == ids.len() => {
                let rows = logits.shape()[0];
                self.buffers.copy_logits(ViewMut::new(logits.narrowed(0, rows - 1..rows)))
            }
            _ => Ok(()),
        }
    }

    fn check_logits(&self, logits: &ViewMut<'_>, tokens: usize) -> Result<()> {
        let own = &self.buffers.logits;
        let (dtype, device, vocabulary) = (own.dtype(), own.device(), own.shape()[1]);
        let fits = matches!(*logits.shape(), [rows, width] if (1..=tokens).contains(&rows) && width == vocabulary);
        ensure!(
            fits && (logits.dtype(), logits.device()) == (dtype, device),
            "logits is {:?} on {}: expected {dtype} [1 to {tokens}, {vocabulary}] on {device}",
            logits.spec(),
            logits.device()
        );
        let raw = logits.raw;
        ensure!(raw.is_dense() && raw.is_aligned(), "logits has gaps or is not aligned: expected a dense tensor");
        Ok(())
    }

    /// The logits of the token that comes next, `[1, vocabulary]`, in the order of the model's stream.
    pub fn logits(&self) -> Result<View<'_>> {
        self.check_started()?;
        Ok(self.buffers.logits.view())
    }

    /// Waits for the device, and returns the token with the largest logit. It is not appended.
    ///
    /// It is an error if a logit is NaN, or the largest is infinite.
    pub fn greedy(&mut self) -> Result<u32> {
        self.check_started()?;
        if self.likeliest.is_none() {
            self.likeliest = self.buffers.likeliest()?;
        }
        self.likeliest.ok_or_else(|| {
            let (length, dtype) = (self.length, self.model.dtype());
            Error::Runtime(format!(
                "the logits after {length} tokens are NaN or infinite: a weight is not finite, or {dtype} overflowed"
            ))
        })
    }

    /// Continues the text greedily. It ends after one of `stop`, after an error, or when the sequence is full.
    ///
    /// Each token is appended before it is yielded, so a GPU computes the next one while the caller uses this one.
    pub fn generate<'a>(&'a mut self, stop: &'a [u32]) -> impl Iterator<Item = Result<u32>> + 'a {
        let mut ended = false;
        iter::from_fn(move || {
            let token = (!ended && self.length < self.capacity).then(|| self.append_greedy())?;
            ended = token.as_ref().map_or(true, |token| stop.contains(token));
            Some(token)
        })
    }

    fn append_greedy(&mut self) -> Result<u32> {
        let token = self.greedy()?;
        self.feed(&[token]).map(|()| token)
    }

    fn check_whole(&self) -> Result<()> {
        match self.broken {
            true => Err(Error::Runtime("an earlier call on this sequence failed halfway: reset it".into())),
            false => Ok(()),
        }
    }

    fn check_started(&self) -> Result<()> {
        self.check_whole()?;
        ensure!(self.length > 0, "the sequence is empty: feed it a token first");
        Ok(())
    }

    fn check(&self, ids: &[u32]) -> Result<()> {
        self.check_whole()?;
        self.model.stream().raise_fault()?;
        let (tokens, Self { length, capacity, .. }, vocabulary) = (ids.len(), self, self.model.config().vocab_size);
        ensure!(tokens > 0, "ids is empty: expected at least one token");
        ensure!(tokens <= capacity - length, "{tokens} more tokens after {length} exceed the capacity of {capacity}");
        for (index, &id) in ids.iter().enumerate() {
            ensure!((id as usize) < vocabulary, "ids[{index}] is {id}: expected 0 to {}", vocabulary - 1);
        }
        Ok(())
    }

    /// Returns how many tokens it ran. It fills all rows of `logits` but the last.
    fn prefill(&mut self, ids: &[u32], logits: Option<RawView>, mut go_on: impl FnMut() -> bool) -> Result<usize> {
        let Self { model, buffers, .. } = self;
        let mut taken = 0;
        for piece in ids.chunks(self.piece) {
            // This waits for the piece before, so the answer is a fresh one.
            buffers.set_ids(piece)?;
            if taken > 0 && !go_on() {
                break;
            }
            let start = taken;
            self.choices = buffers.run(model, model.stream(), piece.len(), Some(self.length + start))?;
            taken += piece.len();
            let Some(logits) = logits else { continue };
            let skipped = ids.len() - logits.shape()[0];
            let (first, end) = (start.max(skipped), taken.min(ids.len() - 1));
            if first < end {
                let mut rows = ViewMut::new(logits.narrowed(0, first - skipped..end - skipped));
                buffers.project(model, first - start..end - start, &mut rows)?;
            }
        }
        buffers.set_position(self.length + taken - 1)?;
        buffers.choose(model, model.stream(), (taken - 1) % self.piece).map(|()| taken)
    }

    /// A step reads its token and position on the device, and leaves those of the next step there.
    fn replay(&mut self, id: u32) -> Result<()> {
        let Self { model, buffers, .. } = self;
        if self.likeliest != Some(id) {
            buffers.set_ids(&[id])?;
        }
        let (graph, choices) = match &mut self.step {
            Some(step) => step,
            empty => {
                let mut choices = [None; 2];
                let record = |stream: &_| {
                    choices = buffers.run(model, stream, 1, None)?;
                    buffers.choose(model, stream, 0)
                };
                // SAFETY: the step touches only the buffers and the weights, which outlive the graph.
                let graph = unsafe { Graph::capture(model.stream(), record) }?;
                empty.insert((graph, choices))
            }
        };
        self.choices = *choices;
        graph.launch()
    }
}

impl fmt::Debug for Sequence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Sequence({} of {} tokens, {:?})", self.length, self.capacity, self.model)
    }
}
