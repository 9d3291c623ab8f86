//! A text that a model reads and continues.

use std::{fmt, iter};

use super::Model;
use super::runner::Runner;
use crate::decoder::Segment;
use crate::kernels::runner::Request;
use crate::tensor::RawView;
use crate::{Choice, Error, Result, View, ViewMut, error::ensure};

/// The caches of one text, and all the memory that running it takes. Its work goes on the model's stream.
///
/// It is a batch of one, whose tokens the caller may choose. On a GPU a single token replays a CUDA graph.
pub struct Sequence {
    runner: Runner,
    length: usize,
    /// The likeliest next token, once the host has read it. `Some(None)` if the logits had none.
    likeliest: Option<Option<u32>>,
    choice: Option<Choice>,
    /// Whether a call failed halfway, so that the caches disagree.
    broken: bool,
}

impl Sequence {
    /// Like [`Model::sequence`], with scratch for `piece_tokens` tokens. A longer prompt runs in pieces of that size.
    pub fn new(model: &Model, capacity: usize, piece_tokens: usize) -> Result<Self> {
        let runner = Runner::new(model, 1, capacity, None, piece_tokens)?;
        Ok(Self { runner, length: 0, likeliest: None, choice: None, broken: false })
    }

    /// The model that runs it.
    pub fn model(&self) -> &Model {
        &self.runner.model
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
        self.runner.capacity
    }

    /// The route that the latest tokens took.
    pub fn choices(&self) -> impl Iterator<Item = Choice> + use<> {
        self.choice.into_iter()
    }

    /// Forgets the text, and keeps the memory and the graph.
    pub fn reset(&mut self) -> Result<()> {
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
        match ids {
            // Only a prefill starts from zero states.
            &[id] if self.length > 0 => {
                self.step(id as i32)?;
                self.length += 1;
                // SAFETY: the target was checked to be a dense row like ours, and is borrowed for writing.
                let copy = |to: RawView| unsafe {
                    self.model().stream().copy_bytes(to.ptr, self.runner.logits().ptr(), to.spec().bytes())
                };
                logits.map_or(Ok(()), copy)?;
            }
            _ => self.prefill(ids, logits, go_on)?,
        }
        (self.likeliest, self.broken) = (None, false);
        Ok(())
    }

    fn check_logits(&self, logits: &ViewMut<'_>, tokens: usize) -> Result<()> {
        let own = self.runner.logits();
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
        Ok(self.runner.logits().view())
    }

    /// Waits for the device, and returns the token with the largest logit. It is not appended.
    ///
    /// It is an error if a logit is NaN, or the largest is infinite.
    pub fn greedy(&mut self) -> Result<u32> {
        self.check_started()?;
        let likeliest = self.likeliest.map_or_else(|| self.runner.likeliest(), Ok)?;
        self.likeliest.insert(likeliest).ok_or_else(|| self.without_token())
    }

    fn without_token(&self) -> Error {
        self.model().without_token(format_args!("after {}", self.length))
    }

    /// Continues the text greedily. It ends after one of `stop`, after an error, or when the sequence is full.
    ///
    /// Each token is appended before it is yielded, so a GPU computes the next one while the caller uses this one.
    pub fn generate<'a>(&'a mut self, stop: &'a [u32]) -> impl Iterator<Item = Result<u32>> + 'a {
        let (mut ended, start) = (false, self.length);
        let mut refusal = self.model().check_stop(stop).err();
        iter::from_fn(move || {
            if let Some(error) = refusal.take() {
                ended = true;
                return Some(Err(error));
            }
            let token = (!ended && self.length < self.capacity()).then(|| self.append_greedy(self.length == start))?;
            ended = token.as_ref().map_or(true, |token| stop.contains(token));
            Some(token)
        })
    }

    /// The first token is looked at before its step, so that logits without one stay as they are.
    fn append_greedy(&mut self, is_first: bool) -> Result<u32> {
        if is_first {
            return self.greedy().and_then(|token| self.feed(&[token]).map(|()| token));
        }
        self.model().stream().raise_fault()?;
        self.broken = true;
        self.step(-1)?;
        // Without a token the step has overwritten the logits, and so the sequence stays broken.
        let token = self.runner.chooser.replies()?[0].token.try_into().map_err(|_| self.without_token())?;
        (self.length, self.broken) = (self.length + 1, false);
        Ok(token)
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
        self.model().stream().raise_fault()?;
        let (tokens, length, capacity) = (ids.len(), self.length, self.capacity());
        ensure!(tokens <= capacity - length, "{tokens} more tokens after {length} exceed the capacity of {capacity}");
        self.model().check_ids("ids", ids)
    }

    fn prefill(&mut self, ids: &[u32], logits: Option<RawView>, mut go_on: impl FnMut() -> bool) -> Result<()> {
        let (skipped, piece) = (ids.len() - logits.map_or(0, |logits| logits.shape()[0]), self.runner.piece);
        for (start, ids) in (0..).step_by(piece).zip(ids.chunks(piece)) {
            if start > 0 && !go_on() {
                break;
            }
            // Every piece leaves its last logits, since it may be the last that runs.
            let wanted = start.max(skipped) - skipped..(start + ids.len()).max(skipped) - skipped;
            let segment = Segment { ids, past: self.length, slot: 0, row: 0, logits: wanted.len().max(1) };
            let rows = logits.filter(|_| !wanted.is_empty()).map(|logits| ViewMut::new(logits.narrowed(0, wanted)));
            self.choice = Some(self.runner.prefill(&[segment], rows)?);
            self.length += ids.len();
        }
        Ok(())
    }

    /// A negative token stands for the likeliest.
    fn step(&mut self, token: i32) -> Result<()> {
        self.choice = Some(self.runner.step(&[Request { slot: 0, length: self.length as i32, token, page: 0 }])?);
        Ok(())
    }
}

impl fmt::Debug for Sequence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Sequence({} of {} tokens, {:?})", self.length, self.capacity(), self.model())
    }
}
