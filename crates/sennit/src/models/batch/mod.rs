//! Texts that a model continues together, and that join and leave between steps.

mod generate;
mod pages;
mod passes;

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};

pub use generate::Completion;
use pages::Pages;

use super::runner::{MAX_CAPACITY, PAGE_TOKENS, Runner};
use super::{Model, Sampling};
use crate::decoder::CacheKind;
use crate::{Choice, Error, Result, error::ensure};

const MAX_SEQUENCES: usize = 4096;
const MAX_TOTAL_TOKENS: usize = 1 << 30;

/// Names a sequence of a [`Batch`]. No two in a process are equal.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Handle(pub u64);

/// What a step gave a sequence.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Token {
    /// The sequence.
    pub handle: Handle,
    /// The token.
    pub id: u32,
    /// Its log-probability under the model, before any penalty, temperature or filter.
    pub log_prob: f32,
}

/// What [`Model::batch`] leaves at its default.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct BatchOptions {
    /// The keys of all sequences together, each of which takes whole pages of 128. By default all can be full.
    pub total_tokens: Option<usize>,
    /// The most tokens of prompts in one pass, by default [`Model::PIECE_TOKENS`].
    pub piece_tokens: Option<usize>,
}

#[derive(Clone)]
struct Text {
    handle: Handle,
    sampling: Sampling,
    slot: usize,
    pages: Vec<u32>,
    tokens: Vec<u32>,
    /// Of the tokens: those that the caller gave, those before `min_new_tokens` counts, and those that have run.
    prompt: usize,
    start: usize,
    cached: usize,
    /// The forks that have taken its sampling.
    forks: u64,
    /// Whether the device knows its row, its pages and its tokens for the penalties.
    is_placed: bool,
    /// Whether its logits had no token to choose.
    has_failed: bool,
}

/// Pools of states and pages of keys, and the sequences that hold them. Its work goes on the model's stream.
///
/// A call that is refused for its arguments, or because the batch or its cache is full, changes nothing.
pub struct Batch {
    runner: Runner,
    rows: Vec<Option<Text>>,
    free_slots: Vec<usize>,
    pages: Pages,
    /// The tokens of a step in which a sequence failed, which the next step returns.
    held: Vec<Token>,
    choices: Vec<Choice>,
    /// Whether a pass failed halfway, so that the caches disagree.
    is_broken: bool,
}

impl Batch {
    /// Like [`Model::batch`], with options.
    pub fn new(model: &Model, max_sequences: usize, capacity: usize, options: &BatchOptions) -> Result<Self> {
        ensure!(
            (1..=MAX_SEQUENCES).contains(&max_sequences),
            "max_sequences is {max_sequences}: expected 1 to {MAX_SEQUENCES}"
        );
        let total = options.total_tokens.unwrap_or(usize::MAX);
        ensure!(total > 0, "total_tokens is 0: expected at least 1");
        let pages = total.div_ceil(PAGE_TOKENS).min(max_sequences * capacity.min(MAX_CAPACITY).div_ceil(PAGE_TOKENS));
        let tokens = pages * PAGE_TOKENS;
        ensure!(tokens <= MAX_TOTAL_TOKENS, "the batch would hold {tokens} tokens: set total_tokens to at most 2^30");
        // A lone sequence needs no table, and a long prompt is faster without one.
        let shared = Some(pages).filter(|_| max_sequences > 1 || tokens < capacity);
        let piece = options.piece_tokens.unwrap_or(Model::PIECE_TOKENS);
        Ok(Self {
            runner: Runner::new(model, max_sequences, capacity, shared, piece)?,
            rows: vec![None; max_sequences],
            free_slots: (0..max_sequences).rev().collect(),
            pages: Pages::new(pages),
            held: Vec::new(),
            choices: Vec::new(),
            is_broken: false,
        })
    }

    /// The model that runs it.
    pub fn model(&self) -> &Model {
        &self.runner.model
    }

    /// The sequences that it holds.
    pub fn len(&self) -> usize {
        self.rows.len() - self.free_slots.len()
    }

    /// Whether it holds none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The most sequences that it holds.
    pub fn max_sequences(&self) -> usize {
        self.rows.len()
    }

    /// The most tokens that one sequence holds.
    pub fn capacity(&self) -> usize {
        self.runner.capacity
    }

    /// The distinct routes of the passes since the last call of this.
    pub fn take_choices(&mut self) -> Vec<Choice> {
        std::mem::take(&mut self.choices)
    }

    /// A sequence's prompt, and the tokens that steps have added.
    pub fn tokens(&self, handle: Handle) -> Result<&[u32]> {
        self.find(handle).map(|(_, text)| &text.tokens[..])
    }

    /// Adds a sequence. Its prompt runs with the others that are new, in the next [`Self::step`].
    pub fn add(&mut self, ids: &[u32], sampling: &Sampling) -> Result<Handle> {
        let (sampling, count, capacity) = (sampling.settled(self.model())?, ids.len(), self.capacity());
        self.model().check_ids("ids", ids)?;
        ensure!(count <= capacity, "ids has {count} tokens, which exceed the capacity of {capacity}");
        let needed = count.div_ceil(PAGE_TOKENS);
        self.check_room(needed)?;
        let pages = (0..needed).map(|_| self.pages.take()).collect();
        Ok(self.insert(sampling, ids.into(), pages).1.handle)
    }

    /// Adds a sequence that goes on from where another stands. The two share the keys so far.
    ///
    /// Without a `sampling` it has its parent's, and a seed that follows from the parent's and the count of such forks.
    pub fn fork(&mut self, handle: Handle, sampling: Option<&Sampling>) -> Result<Handle> {
        let own = sampling.map(|sampling| sampling.settled(self.model())).transpose()?;
        let length = self.tokens(handle)?.len();
        let (full, is_open) = (length / PAGE_TOKENS, !length.is_multiple_of(PAGE_TOKENS));
        self.check_room(is_open.into())?;
        self.check_running()?;
        ensure!(self.held.is_empty(), "the tokens of the step that failed are still owed: call step first");
        self.prefill_while(|| true)?;
        let (from, parent) = self.find(handle).map(|(row, text)| (row, text.clone()))?;
        let mut pages = Vec::from_iter(parent.pages[..full].iter().map(|&page| self.pages.share(page)));
        let open = is_open.then(|| self.pages.take());
        pages.extend(open);
        let (sampling, start) = own.map_or((parent.sampling.of_fork(parent.forks), parent.start), |own| (own, length));
        self.rows[from].iter_mut().for_each(|parent| parent.forks += u64::from(own.is_none()));
        let (row, text) = self.insert(sampling, parent.tokens, pages);
        (text.prompt, text.start, text.cached) = (parent.prompt, start, length);
        let (handle, slot) = (text.handle, text.slot);
        self.guarded(|Self { runner, .. }| {
            runner.copy_logits(from, row)?;
            runner.copy_caches(CacheKind::State, parent.slot, slot)?;
            let copy = |page: u32| runner.copy_caches(CacheKind::Keys, parent.pages[full] as usize, page as usize);
            open.map_or(Ok(()), copy).map(|()| handle)
        })
    }

    /// Frees a sequence's place and pages.
    pub fn remove(&mut self, handle: Handle) -> Result<()> {
        let row = self.find(handle)?.0;
        if let Some(text) = self.rows[row].take() {
            text.pages.into_iter().for_each(|page| self.pages.release(page));
            self.free_slots.push(text.slot);
        }
        self.held.retain(|token| token.handle != handle);
        self.is_broken &= !self.is_empty();
        Ok(())
    }

    fn texts(&self) -> impl Iterator<Item = (usize, &Text)> {
        self.rows.iter().enumerate().filter_map(|(row, text)| Some((row, text.as_ref()?)))
    }

    fn find(&self, handle: Handle) -> Result<(usize, &Text)> {
        let absent = || Error::Value(format!("the batch has no sequence with handle {}", handle.0));
        self.texts().find(|(_, text)| text.handle == handle).ok_or_else(absent)
    }

    fn check_room(&self, pages: usize) -> Result<()> {
        ensure!(!self.free_slots.is_empty(), "the batch is full: it has room for {} sequences", self.rows.len());
        self.pages.check_room(pages)
    }

    /// There must be room. Returns its row too.
    fn insert(&mut self, sampling: Sampling, tokens: Vec<u32>, pages: Vec<u32>) -> (usize, &mut Text) {
        static HANDLES: AtomicU64 = AtomicU64::new(0);
        let (handle, length) = (Handle(HANDLES.fetch_add(1, Ordering::Relaxed)), tokens.len());
        let (row, slot) = self.rows.iter().position(Option::is_none).zip(self.free_slots.pop()).expect("there is room");
        let (prompt, start, is_placed, has_failed) = (length, length, false, false);
        let text =
            Text { handle, sampling, slot, pages, tokens, prompt, start, cached: 0, forks: 0, is_placed, has_failed };
        (row, self.rows[row].insert(text))
    }
}

impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Batch({} of {} sequences, {:?})", self.len(), self.rows.len(), self.model())
    }
}
