//! A forward's spans as the host walks them. A plain forward has one span, which is the whole row.

use std::ops::Range;

use super::super::call::{Call, ForwardCall, SpanRequest};
use crate::ops::cpu::matrix::Matrix;
use crate::ops::cpu::state::store_state;
use crate::tensor::{HostRow, HostView, RawView};

pub(super) struct Spans {
    offsets: Vec<usize>,
    ids: Option<HostRow>,
    /// Shown as [., H, N, P].
    states: Vec<HostView>,
    /// Sorted by span.
    wanted: Vec<Wanted>,
}

/// Entry `entry` of `states[list]` is to get the state that leaves `span`, or zeros.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Wanted {
    span: Option<usize>,
    list: usize,
    entry: usize,
}

/// Consecutive spans of a row through which one state runs.
#[derive(Clone)]
pub(super) struct Walk {
    pub batch: usize,
    pub spans: Range<usize>,
    /// Which initial state it starts from, if any.
    pub initial: Option<usize>,
}

impl Spans {
    /// # Safety
    /// The tensors meet the terms of [`HostView::new`] while the result lives.
    pub unsafe fn new(call: &Call, out: &ForwardCall, request: Option<&SpanRequest>) -> Self {
        // SAFETY: the caller promises it.
        let host = |view| unsafe { HostView::new(view) };
        let values = |view: RawView| {
            let row = host(view).flat();
            (0..view.shape()[0]).map(move |i| row.index(i))
        };
        let positions = |view| values(view).map(|offset| offset as usize);
        let (tokens, ids) = (call.shape.tokens, out.spans.and_then(|spans| spans.ids).map(|ids| host(ids).flat()));
        let mut lists: Vec<(RawView, Vec<Option<usize>>)> = Vec::new();
        let offsets: Vec<_> = match request.copied() {
            None => vec![0, tokens],
            Some(SpanRequest::Sequences { offsets, states }) => {
                let offsets: Vec<_> = [0].into_iter().chain(positions(offsets)).chain([tokens]).collect();
                let is_read = |span: usize| (span == 1 || offsets[span] < offsets[span + 1]).then_some(span);
                lists.push((states, (1..offsets.len() - 2).map(is_read).collect()));
                offsets
            }
            Some(SpanRequest::Every { offsets, states }) => {
                lists.push((states, (0..states.shape()[0]).map(Some).collect()));
                positions(offsets).collect()
            }
            Some(SpanRequest::Picked { offsets, picks }) => {
                let span = |index: i64| Some(index.rem_euclid(offsets.shape()[0] as i64 - 1) as usize);
                lists
                    .extend(picks.iter().flatten().map(|pick| (pick.states, values(pick.indices).map(span).collect())));
                positions(offsets).collect()
            }
        };
        let mut wanted = Vec::new();
        for (list, (_, spans)) in lists.iter().enumerate() {
            wanted.extend(spans.iter().enumerate().map(|(entry, &span)| Wanted { span, list, entry }));
        }
        wanted.sort_unstable();
        Self { offsets, ids, states: lists.iter().map(|&(states, _)| host(states).transposed()).collect(), wanted }
    }

    pub fn walks(&self, rows: usize) -> Vec<Walk> {
        let count = self.offsets.len() - 1;
        let Some(ids) = self.ids else {
            return (0..rows).map(|batch| Walk { batch, spans: 0..count, initial: Some(batch) }).collect();
        };
        let mut walks: Vec<Walk> = Vec::new();
        for span in 0..count {
            match walks.last_mut() {
                Some(walk) if ids.index(span) == ids.index(span - 1) => walk.spans.end += 1,
                _ => walks.push(Walk { batch: 0, spans: span..span + 1, initial: ids.index(span).try_into().ok() }),
            }
        }
        walks
    }

    pub fn tokens(&self, span: usize) -> Range<usize> {
        self.offsets[span]..self.offsets[span + 1]
    }

    /// Those of a row's `tokens` that lie outside all spans.
    pub fn spare_tokens(&self, tokens: usize) -> impl Iterator<Item = usize> {
        (0..self.offsets[0]).chain(self.offsets[self.offsets.len() - 1]..tokens)
    }

    /// Stores a head's state wherever that of `span` is wanted. `None` stands for the entries that get zeros.
    pub fn store(&self, span: Option<usize>, head: usize, state: &Matrix) {
        let first = self.wanted.partition_point(|wanted| wanted.span < span);
        for wanted in self.wanted[first..].iter().take_while(|wanted| wanted.span == span) {
            store_state(Some(self.states[wanted.list]), &[wanted.entry, head], state);
        }
    }
}
