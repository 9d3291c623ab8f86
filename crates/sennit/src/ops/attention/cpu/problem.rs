//! Where each sequence's queries and keys lie, which of them meet, and what their scores are.

use std::ops::Range;

use super::super::call::{Cache, Call, Filled, Rule, Shape};
use super::TILE;
use super::dropout::Salt;
use crate::ops::cpu::math::tanh;
use crate::ops::cpu::matrix::Matrix;
use crate::tensor::{HostRow, HostView, RawView};

pub(super) struct Problem {
    pub shape: Shape,
    pub rule: Rule,
    pub q: HostView,
    pub k: HostView,
    pub v: HostView,
    pub sinks: Option<HostRow>,
    slopes: Option<HostRow>,
    slope_stride: usize,
    seed: Option<i64>,
    offsets: [Option<HostRow>; 2],
    cache: Option<HostCache>,
}

struct HostCache {
    new: Option<[HostView; 2]>,
    /// Applies where there are no `counts`.
    filled: usize,
    counts: Option<HostRow>,
    entries: Option<HostRow>,
    leftpad: Option<HostRow>,
    block_table: Option<HostView>,
}

/// One key head of one sequence, with its group of query heads. Row `r` is query `r / group` of head `r % group`.
#[derive(Clone)]
pub(super) struct Group {
    sequence: usize,
    batch: usize,
    key_head: usize,
    /// Tokens of q.
    queries: Range<usize>,
    /// The first index into k and v, unless they are paged.
    entry: usize,
    /// Tokens of k, or slots of a cache.
    keys: Range<usize>,
}

impl Group {
    pub fn keys(&self) -> usize {
        self.keys.len()
    }

    /// How far query i stands from key i.
    fn shift(&self) -> i64 {
        self.keys.len() as i64 - self.queries.len() as i64
    }
}

impl Problem {
    /// # Safety
    /// The terms of [`super::forward`] hold while the result lives.
    pub unsafe fn new(call: &Call, cache: Option<&Cache>) -> Self {
        // SAFETY: the caller keeps the memory alive. Only caches are written, by one thread and before any reads them.
        let host = |view: RawView| unsafe { HostView::new(view) };
        let flat = |view: Option<RawView>| view.map(|view| host(view).flat());
        let cache = cache.map(|cache| {
            let (filled, counts) = match cache.filled {
                Filled::Each(count) => (count, None),
                Filled::Given(counts) => (0, flat(Some(counts))),
            };
            HostCache {
                new: cache.new.map(|(k, v)| [host(k), host(v)]),
                filled,
                counts,
                entries: flat(cache.entries),
                leftpad: flat(cache.leftpad),
                block_table: cache.block_table.map(host),
            }
        });
        let (offsets, [q, k, v]) =
            ([call.cu_seqlens_q, call.cu_seqlens_k].map(flat), [call.q, call.k, call.v].map(host));
        let (sinks, slopes, seed) = (flat(call.sinks), flat(call.slopes), flat(call.seed).map(|seed| seed.index(0)));
        let slope_stride = call.slopes.filter(|slopes| slopes.shape().len() == 2).map_or(0, |_| call.shape.heads);
        Self { shape: call.shape, rule: call.rule, q, k, v, sinks, slopes, slope_stride, seed, offsets, cache }
    }

    pub fn groups(&self) -> impl Iterator<Item = Group> + Send {
        (0..self.shape.sequences).flat_map(|sequence| self.groups_of(sequence))
    }

    pub fn groups_of(&self, sequence: usize) -> impl Iterator<Item = Group> + Send + Clone + use<> {
        let first = self.first_group(sequence);
        (0..self.shape.key_heads).map(move |key_head| Group { key_head, ..first.clone() })
    }

    fn first_group(&self, sequence: usize) -> Group {
        let at = |indices: HostRow| indices.index(sequence) as usize;
        let Shape { queries, keys, .. } = self.shape;
        let span = |offsets: HostRow| at(offsets)..offsets.index(sequence + 1) as usize;
        let (batch, queries) = self.offsets[0].map_or((sequence, 0..queries), |offsets| (0, span(offsets)));
        let dense = Group { sequence, batch, key_head: 0, queries, entry: batch, keys: 0..keys };
        if let Some(offsets) = self.offsets[1] {
            Group { keys: span(offsets), ..dense }
        } else if let Some(cache) = &self.cache {
            // The count of a sequence that is padding may be negative.
            let end = cache.counts.map_or(cache.filled, at).wrapping_add(cache.new.map_or(0, |[k, _]| k.shape()[1]));
            let is_padding = match cache.block_table {
                Some(table) => {
                    cache.new.is_some_and(|[k, _]| end == k.shape()[1]) && table.row(&[sequence]).index(0) < 0
                }
                None => cache.entries.is_some_and(|entries| entries.index(sequence) < 0),
            };
            if is_padding {
                return Group { keys: 0..0, ..dense };
            }
            let start = cache.leftpad.map_or(0, at).min(end);
            Group { entry: cache.entries.map_or(sequence, at), keys: start..end, ..dense }
        } else {
            dense
        }
    }

    /// The tokens of q, and those of k, that lie past the last offset.
    pub fn spare_tokens(&self) -> [Range<usize>; 2] {
        let Shape { queries, keys, sequences, .. } = self.shape;
        [(self.offsets[0], queries), (self.offsets[1], keys)]
            .map(|(offsets, end)| offsets.map_or(end, |offsets| offsets.index(sequences) as usize)..end)
    }

    /// Stores the new keys and values in the caches.
    pub fn append(&self) {
        let Some(new) = self.cache.as_ref().and_then(|cache| cache.new) else { return };
        let mut row = vec![0.0; self.shape.key_size.max(self.shape.value_size)];
        let tokens = new[0].shape()[1];
        for group in self.groups().filter(|group| group.keys.end > 0) {
            for token in 0..tokens {
                let index = self.slot_index(&group, group.keys.end - tokens + token);
                for (from, to) in new.into_iter().zip([self.k, self.v]) {
                    from.row(&[group.batch, token, group.key_head]).read(&mut row);
                    to.row(&index).write(&row);
                }
            }
        }
    }

    pub fn rows(&self, group: &Group) -> usize {
        group.queries.len() * self.shape.group()
    }

    /// Where a group's rows start if all groups' lie one after another.
    pub fn first_row(&self, group: &Group) -> usize {
        let Shape { key_heads, queries, .. } = self.shape;
        ((group.batch * key_heads + group.key_head) * queries + group.queries.start) * self.shape.group()
    }

    /// The batch, token and head of a row.
    pub fn query_index(&self, group: &Group, row: usize) -> [usize; 3] {
        let heads = self.shape.group();
        [group.batch, group.queries.start + row / heads, group.key_head * heads + row % heads]
    }

    pub fn key_index(&self, group: &Group, key: usize) -> [usize; 3] {
        self.slot_index(group, group.keys.start + key)
    }

    fn slot_index(&self, group: &Group, slot: usize) -> [usize; 3] {
        match self.cache.as_ref().and_then(|cache| cache.block_table) {
            Some(table) => {
                let page_size = self.k.shape()[1];
                [table.row(&[group.sequence]).index(slot / page_size) as usize, slot % page_size, group.key_head]
            }
            None => [group.entry, slot, group.key_head],
        }
    }

    /// The keys that any of these rows sees.
    pub fn seen_by(&self, group: &Group, rows: Range<usize>) -> Range<usize> {
        let heads = self.shape.group();
        let queries = rows.start / heads..rows.end.div_ceil(heads);
        widened(queries, group.shift(), self.rule.left, self.rule.right, group.keys.len())
    }

    /// Whether any of these rows sees any of these keys.
    pub fn meet(&self, group: &Group, rows: &Range<usize>, keys: &Range<usize>) -> bool {
        !part_in(self.seen_by(group, rows.clone()), keys).is_empty()
    }

    /// Whether all of them see all, and both are whole tiles.
    pub fn need_no_mask(&self, group: &Group, rows: &Range<usize>, keys: &Range<usize>) -> bool {
        let sees_all = |row: usize| part_in(self.seen_by(group, row..row + 1), keys).len() == TILE;
        rows.len() == TILE && sees_all(rows.start) && sees_all(rows.end - 1)
    }

    /// The rows that see any of these keys.
    pub fn seeing(&self, group: &Group, keys: Range<usize>) -> Range<usize> {
        let queries = widened(keys, -group.shift(), self.rule.right, self.rule.left, group.queries.len());
        queries.start * self.shape.group()..queries.end * self.shape.group()
    }

    /// With ALiBi: the slope of each of these rows, and the key at whose place it stands, counted from `first_key`.
    pub fn biases(&self, group: &Group, rows: Range<usize>, first_key: usize) -> Option<[[f32; TILE]; 2]> {
        let (slopes, heads, mut found) = (self.slopes?, self.shape.group(), [[0.0; TILE]; 2]);
        for (i, row) in rows.enumerate() {
            found[0][i] = slopes.get(group.sequence * self.slope_stride + group.key_head * heads + row % heads);
            found[1][i] = ((row / heads) as i64 + group.shift() - first_key as i64) as f32;
        }
        Some(found)
    }

    /// With dropout: the tags of these rows, and those of these keys.
    pub fn tags(&self, group: &Group, rows: &Range<usize>, keys: &Range<usize>) -> Option<[[u32; TILE]; 2]> {
        let (salt, heads) = (Salt::new(self.seed?, group.sequence), self.shape.group());
        let of_row = |row: usize| salt.query_tag(group.key_head * heads + row % heads, row / heads);
        Some([std::array::from_fn(|i| of_row(rows.start + i)), std::array::from_fn(|j| salt.key_tag(keys.start + j))])
    }

    /// The score of a product q.k and its derivative, for a `softcap` that is the rule's.
    #[inline(always)]
    pub fn capped(&self, product: f32, softcap: f32) -> (f32, f32) {
        let level = tanh(product * self.rule.scale / softcap);
        (softcap * level, self.rule.scale * (1.0 - level * level))
    }
}

/// `range` moved by `shift` and extended on both sides, within `0..length`.
fn widened(
    range: Range<usize>,
    shift: i64,
    before: Option<usize>,
    after: Option<usize>,
    length: usize,
) -> Range<usize> {
    let within = |place: usize, by: i64| (place as i64 + shift + by).clamp(0, length as i64) as usize;
    before.map_or(0, |by| within(range.start, -(by as i64)))..after.map_or(length, |by| within(range.end, by as i64))
}

/// The parts of `range` between multiples of [`TILE`]. A row's sums thus grow in the same steps in any call.
pub(super) fn tiles_of(range: Range<usize>) -> impl DoubleEndedIterator<Item = Range<usize>> {
    (range.start / TILE..range.end.div_ceil(TILE))
        .map(move |tile| range.start.max(tile * TILE)..range.end.min((tile + 1) * TILE))
        .filter(|part| !part.is_empty())
}

/// The part of `range` that lies in `tile`, counted from the tile's start.
pub(super) fn part_in(range: Range<usize>, tile: &Range<usize>) -> Range<usize> {
    let place = |at: usize| at.clamp(tile.start, tile.end) - tile.start;
    place(range.start)..place(range.end)
}

/// Makes `matrix` these rows of `view`, and zeros below them.
pub(super) fn load(matrix: &mut Matrix, view: HostView, indices: &[[usize; 3]]) {
    matrix.resize(indices.len(), view.shape()[3]);
    for (i, index) in indices.iter().enumerate() {
        view.row(index).read(matrix.row_mut(i));
    }
    for i in indices.len()..matrix.rows() {
        matrix.row_mut(i).fill(0.0);
    }
}

pub(super) fn store(matrix: &Matrix, view: HostView, indices: &[[usize; 3]]) {
    for (i, index) in indices.iter().enumerate() {
        view.row(index).write(matrix.row(i));
    }
}
