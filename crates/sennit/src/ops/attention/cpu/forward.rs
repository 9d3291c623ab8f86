//! The forward pass. A task owns a few tiles of rows and walks the keys that they see.
//!
//! Scores are held with a row for each key, so that the softmax runs down columns and needs no sums across a vector.

use std::ops::Range;

use pulp::{Simd, WithSimd};

use super::super::call::{Cache, Call, ForwardCall, Shape};
use super::dropout::draw;
use super::problem::{Group, Problem, load, part_in, store, tiles_of};
use super::{KEPT_ROW_TILES, TILE, kept_tiles, vectorize};
use crate::Result;
use crate::device::pool;
use crate::ops::cpu::math::fused_exp;
use crate::ops::cpu::matrix::{Matrix, scale};
use crate::ops::cpu::pieces;
use crate::tensor::HostView;

pub(super) struct Forward {
    problem: Problem,
    o: HostView,
    lse: Option<HostView>,
}

struct Scratch {
    q: Matrix,
    k: Matrix,
    v: Matrix,
    scores: Matrix,
    tiles: Vec<RowTile>,
    indices: Vec<[usize; 3]>,
}

struct RowTile {
    rows: Range<usize>,
    q_transposed: Matrix,
    o: Matrix,
    softmax: Softmax,
}

/// For each row, the largest score so far and the sum of `exp(score - peak)`.
struct Softmax {
    peaks: [f32; TILE],
    sums: [f32; TILE],
}

impl WithSimd for Forward {
    type Output = Result<()>;

    fn with_simd<S: Simd>(self, simd: S) -> Result<()> {
        let problem = &self.problem;
        let shape @ Shape { key_size, value_size, .. } = problem.shape;
        let (most_rows, most_keys) = (TILE.min(shape.max_queries * shape.group()), TILE.min(shape.max_keys));
        let count = shape.sequences * shape.key_heads * (shape.max_queries * shape.group()).div_ceil(TILE).min(TILE);
        let kept =
            kept_tiles(KEPT_ROW_TILES, count, &shape)?.min((shape.max_queries * shape.group()).div_ceil(TILE).max(1));
        let tile = |_| RowTile {
            rows: 0..0,
            q_transposed: Matrix::zeros(key_size, most_rows),
            o: Matrix::zeros(most_rows, value_size),
            softmax: Softmax::EMPTY,
        };
        let scratch = || Scratch {
            q: Matrix::zeros(most_rows, key_size),
            k: Matrix::zeros(most_keys, key_size),
            v: Matrix::zeros(most_keys, value_size),
            scores: Matrix::zeros(most_keys, most_rows),
            tiles: (0..kept).map(tile).collect(),
            indices: Vec::new(),
        };
        problem.append();
        // Under a causal mask the last rows have the most work, so they go first.
        let tasks = problem.groups().flat_map(|group| {
            pieces(0..problem.rows(&group), kept * TILE).rev().map(move |rows| (group.clone(), rows))
        });
        pool::for_each(tasks, count, scratch, |scratch, (group, rows)| self.attend(simd, scratch, &group, rows))?;

        let zeros = vec![0.0; value_size];
        for token in problem.spare_tokens()[0].clone() {
            for head in 0..shape.heads {
                self.o.row(&[0, token, head]).write(&zeros);
                self.finish([0, token, head], f32::NEG_INFINITY, 0.0);
            }
        }
        Ok(())
    }
}

impl Forward {
    /// # Safety
    /// The terms of [`super::forward`] hold while the result lives.
    pub unsafe fn new(call: &Call, cache: Option<&Cache>, out: &ForwardCall) -> Self {
        // SAFETY: the caller keeps the memory alive, no output overlaps anything, and tasks write disjoint elements.
        let (problem, host) = unsafe { (Problem::new(call, cache), |view| HostView::new(view)) };
        Self { problem, o: host(out.o), lse: out.lse.map(host) }
    }

    /// Adds the sink to a row's softmax and stores its lse. Returns the factor of its output.
    fn finish(&self, [batch, token, head]: [usize; 3], mut peak: f32, mut sum: f32) -> f32 {
        let mut decay = 1.0;
        if let Some(sink) = self.problem.sinks.map(|sinks| sinks.get(head)).filter(|&sink| sink != f32::NEG_INFINITY) {
            let level = peak.max(sink);
            decay = (peak - level).exp();
            (peak, sum) = (level, sum * decay + (sink - level).exp());
        }
        if let Some(lse) = self.lse {
            lse.row(&[batch, head]).set(token, if sum == 0.0 { f32::INFINITY } else { peak + sum.ln() });
        }
        decay * self.problem.rule.kept_scale() / sum
    }

    fn attend<S: Simd>(&self, simd: S, scratch: &mut Scratch, group: &Group, rows: Range<usize>) {
        let (problem, Scratch { q, k, v, scores, tiles, indices }) = (&self.problem, scratch);
        let tiles = &mut tiles[..rows.len().div_ceil(TILE)];
        let list_rows = |indices: &mut Vec<_>, rows: &Range<usize>| {
            indices.clear();
            indices.extend(rows.clone().map(|row| problem.query_index(group, row)));
        };
        for (tile, rows) in tiles.iter_mut().zip(pieces(rows.clone(), TILE)) {
            list_rows(indices, &rows);
            load(q, problem.q, indices);
            tile.q_transposed.transpose_from(q);
            tile.o.resize(rows.len(), problem.shape.value_size);
            tile.o.clear();
            (tile.rows, tile.softmax) = (rows, Softmax::EMPTY);
        }

        for keys in tiles_of(problem.seen_by(group, rows)) {
            indices.clear();
            indices.extend(keys.clone().map(|key| problem.key_index(group, key)));
            load(k, problem.k, indices);
            load(v, problem.v, indices);
            for RowTile { rows, q_transposed, o, softmax } in
                tiles.iter_mut().filter(|tile| problem.meet(group, &tile.rows, &keys))
            {
                scores.set_product(simd, k.plain(), q_transposed);
                let decays = vectorize(
                    simd,
                    #[inline(always)]
                    || {
                        self.scale_and_mask(scores, group, rows, &keys);
                        let decays = softmax.absorb::<S>(scores);
                        self.drop_weights(scores, group, rows, &keys);
                        decays
                    },
                );
                o.decay_and_add(simd, &decays, scores.transposed(), v);
            }
        }

        for RowTile { rows, o, softmax, .. } in tiles {
            list_rows(indices, rows);
            for (i, &index) in indices.iter().enumerate() {
                let factor = self.finish(index, softmax.peaks[i], softmax.sums[i]);
                if softmax.sums[i] == 0.0 {
                    o.row_mut(i).fill(0.0);
                } else {
                    scale(simd, o.row_mut(i), factor);
                }
            }
            store(o, self.o, indices);
        }
    }

    #[inline(always)]
    fn drop_weights(&self, weights: &mut Matrix, group: &Group, rows: &Range<usize>, keys: &Range<usize>) {
        let Some([of_rows, of_keys]) = self.problem.tags(group, rows, keys) else { return };
        let below = self.problem.rule.dropped_below();
        for (j, &of_key) in of_keys[..keys.len()].iter().enumerate() {
            for (weight, &of_row) in weights.row_mut(j).iter_mut().zip(&of_rows) {
                *weight = if draw(of_row, of_key) < below { 0.0 } else { *weight };
            }
        }
    }

    /// Turns products into scores, which are -inf where the row does not see the key.
    #[inline(always)]
    fn scale_and_mask(&self, scores: &mut Matrix, group: &Group, rows: &Range<usize>, keys: &Range<usize>) {
        let problem = &self.problem;
        let biases = problem.biases(group, rows.clone(), keys.start / TILE * TILE);
        let needs_mask = !problem.need_no_mask(group, rows, keys);
        for j in 0..scores.rows() {
            let key = keys.start + j;
            let row = scores.row_mut(j);
            match problem.rule.softcap {
                Some(softcap) => row.iter_mut().for_each(|s| *s = problem.capped(*s, softcap).0),
                None => row.iter_mut().for_each(|s| *s *= problem.rule.scale),
            }
            if let Some([slopes, places]) = &biases {
                for ((s, slope), place) in row.iter_mut().zip(slopes).zip(places) {
                    *s -= slope * (place - (key % TILE) as f32).abs();
                }
            }
            if needs_mask {
                let seeing = if key < keys.end { part_in(problem.seeing(group, key..key + 1), rows) } else { 0..0 };
                row[..seeing.start].fill(f32::NEG_INFINITY);
                row[seeing.end..].fill(f32::NEG_INFINITY);
            }
        }
    }
}

impl Softmax {
    const EMPTY: Self = Self { peaks: [f32::NEG_INFINITY; TILE], sums: [0.0; TILE] };

    /// Turns scores into weights under the new peaks, and returns the factors by which earlier weights shrink.
    #[inline(always)]
    fn absorb<S: Simd>(&mut self, scores: &mut Matrix) -> [f32; TILE] {
        let mut decays = self.peaks;
        for j in 0..scores.rows() {
            for (peak, &score) in self.peaks.iter_mut().zip(scores.row(j)) {
                *peak = if score > *peak { score } else { *peak };
            }
        }
        // A row that has seen nothing yet must not compute -inf - -inf.
        let levels = self.peaks.map(|peak| if peak == f32::NEG_INFINITY { 0.0 } else { peak });
        let mut added = [0.0; TILE];
        for j in 0..scores.rows() {
            for ((score, level), sum) in scores.row_mut(j).iter_mut().zip(&levels).zip(&mut added) {
                *score = fused_exp::<S>(*score - level);
                *sum += *score;
            }
        }
        for i in 0..TILE {
            decays[i] = fused_exp::<S>(decays[i] - levels[i]);
            self.sums[i] = self.sums[i] * decays[i] + added[i];
        }
        decays
    }
}
