//! The backward pass. With the weights P = exp(S - lse) and delta = rowsum(dO * O), each tile adds
//!
//! ```text
//! dV += P^T dO;    dS = P * (dO V^T - delta);    dK += dS^T Q;    dQ += dS K
//! ```
//!
//! A task keeps a few tiles of keys with their sums, and walks the rows that see them from the last to the first. It
//! takes each tile's sums of dQ from the task with the keys before its own, through the workspace. So one long sequence
//! can use many threads, and every sum grows in a fixed order.

use std::ops::Range;

use pulp::{Simd, WithSimd};

use super::super::call::{BackwardCall, Call, Shape};
use super::dropout::draw;
use super::problem::{Group, Problem, load, part_in, store, tiles_of};
use super::turns::{Line, Turn};
use super::{KEPT_KEY_TILES, TILE, kept_tiles, vectorize};
use crate::device::pool;
use crate::ops::cpu::math::fused_exp;
use crate::ops::cpu::matrix::{Matrix, dot, padded};
use crate::ops::cpu::pieces;
use crate::tensor::{Arena, HostView, RawView};
use crate::{DType, Device, Result, TensorSpec};

pub(super) struct Backward {
    problem: Problem,
    o: HostView,
    d_o: HostView,
    lse: HostView,
    delta: HostView,
    dq_sums: HostView,
    gradients: [HostView; 3],
}

/// A tile of keys, which stays while the rows pass.
struct Keys {
    keys: Range<usize>,
    k: Matrix,
    k_transposed: Matrix,
    v_transposed: Matrix,
    dk: Matrix,
    dv: Matrix,
}

struct Rows {
    q: Matrix,
    d_o: Matrix,
    dq: Matrix,
    weights: Matrix,
    d_scores: Matrix,
    /// Each row's lse and delta.
    statistics: Vec<[f32; 2]>,
}

/// The tiles, and room for values on their way to being transposed.
type Scratch = (Vec<Keys>, Rows, Matrix);

/// The workspace: delta like lse, and the sums of dq with a group's rows together.
pub(super) fn carve(arena: &mut Arena, shape: &Shape) -> [RawView; 2] {
    let Shape { batch, queries, heads, key_size, .. } = *shape;
    [&[batch, heads, queries][..], &[batch * heads * queries, key_size]].map(|sizes| {
        let spec = TensorSpec::of(DType::F32, sizes);
        RawView::dense(Device::Cpu, arena.take_bytes(spec.bytes()), spec)
    })
}

impl WithSimd for Backward {
    type Output = Result<()>;

    fn with_simd<S: Simd>(self, simd: S) -> Result<()> {
        let problem = &self.problem;
        let shape @ Shape { key_size, value_size, key_heads, .. } = problem.shape;
        self.prepare(simd)?;

        let each = shape.max_keys.div_ceil(TILE);
        let count = shape.sequences * key_heads * each.min(TILE);
        let kept = kept_tiles(KEPT_KEY_TILES, count, &shape)?.min(each.max(1));
        let (rows, keys) = (TILE.min(shape.max_queries * shape.group()), TILE.min(shape.max_keys));
        let tile = |_| {
            let [k, dk, dv] = [key_size, key_size, value_size].map(|size| Matrix::zeros(keys, size));
            let [k_transposed, v_transposed] = [key_size, value_size].map(|size| Matrix::zeros(size, keys));
            Keys { keys: 0..0, k, k_transposed, v_transposed, dk, dv }
        };
        let scratch = || -> Scratch {
            let [q, d_o, dq, weights, d_scores] =
                [key_size, value_size, key_size, keys, keys].map(|size| Matrix::zeros(rows, size));
            let rows = Rows { q, d_o, dq, weights, d_scores, statistics: Vec::new() };
            ((0..kept).map(tile).collect(), rows, Matrix::zeros(keys, value_size))
        };
        // The heads take turns, so that a task seldom has to wait for the one ahead.
        let tasks = (0..shape.sequences).flat_map(|sequence| {
            let (groups, mut lines) = (problem.groups_of(sequence), vec![Line::default(); key_heads]);
            pieces(0..groups.clone().next().map_or(0, |group| group.keys()), kept * TILE)
                .flat_map(move |keys| groups.clone().enumerate().map(move |(head, group)| (head, group, keys.clone())))
                .map(move |(head, group, keys)| (group, keys, lines[head].join()))
        });
        pool::for_each(tasks, count, scratch, |scratch, (group, keys, turn)| {
            self.walk(simd, scratch, &group, keys, turn)
        })
    }
}

impl Backward {
    /// # Safety
    /// The terms of [`super::backward`] hold while the result lives.
    pub unsafe fn new(call: &Call, out: &BackwardCall) -> Self {
        // SAFETY: the caller keeps the memory alive, and no output overlaps anything. Tasks write disjoint elements, but
        // for those of dq and its sums, where they take turns.
        let (problem, host) = unsafe { (Problem::new(call, None), |view| HostView::new(view)) };
        let [delta, dq_sums] = carve(&mut Arena::new(out.workspace), &call.shape).map(host);
        let [o, d_o, lse] = [out.o, out.d_o, out.lse].map(host);
        Self { problem, o, d_o, lse, delta, dq_sums, gradients: [out.dq, out.dk, out.dv].map(host) }
    }

    /// Finds delta, and zeroes the gradients that no walk may reach.
    fn prepare<S: Simd>(&self, simd: S) -> Result<()> {
        let Shape { batch, queries, heads, key_heads, key_size, value_size, .. } = self.problem.shape;
        let (zeros, [dq, dk, dv]) = (vec![0.0; key_size.max(value_size)], self.gradients);
        for token in self.problem.spare_tokens()[1].clone() {
            for (head, gradient) in (0..key_heads).flat_map(|head| [(head, dk), (head, dv)]) {
                gradient.row(&[0, token, head]).write(&zeros);
            }
        }
        let tasks = pieces(0..batch * queries * heads, 8 * TILE);
        let (count, scratch) = (tasks.len(), || [(); 2].map(|()| vec![0.0; padded(value_size)]));
        pool::for_each(tasks, count, scratch, |[o, d_o], rows| {
            for index @ [entry, token, head] in
                rows.map(|row| [row / heads / queries, row / heads % queries, row % heads])
            {
                self.o.row(&index).read(o);
                self.d_o.row(&index).read(d_o);
                self.delta.row(&[entry, head]).set(
                    token,
                    vectorize(
                        simd,
                        #[inline(always)]
                        || dot(simd, o, d_o),
                    ),
                );
                dq.row(&index).write(&zeros);
            }
        })
    }

    /// Gives these keys their gradients, and adds their share to dq.
    fn walk<S: Simd>(&self, simd: S, (held, passing, v): &mut Scratch, group: &Group, keys: Range<usize>, turn: Turn) {
        let (problem, [dq, dk, dv]) = (&self.problem, self.gradients);
        let held = &mut held[..keys.len().div_ceil(TILE)];
        let list_keys = |keys: &Range<usize>| Vec::from_iter(keys.clone().map(|key| problem.key_index(group, key)));
        for (tile, keys) in held.iter_mut().zip(pieces(keys.clone(), TILE)) {
            let indices = list_keys(&keys);
            load(&mut tile.k, problem.k, &indices);
            load(v, problem.v, &indices);
            tile.k_transposed.transpose_from(&tile.k);
            tile.v_transposed.transpose_from(v);
            for (sums, gradient) in [(&mut tile.dk, dk), (&mut tile.dv, dv)] {
                sums.resize(keys.len(), gradient.shape()[3]);
                sums.clear();
            }
            tile.keys = keys;
        }

        // All of a group's tasks cut its rows alike.
        let (all, own) = (problem.seeing(group, 0..group.keys()), problem.seeing(group, keys.clone()));
        let tiles = tiles_of(all.start.max(own.start / TILE * TILE)..all.end.min(own.end.next_multiple_of(TILE)));
        for rows in tiles.rev().filter(|rows| problem.meet(group, rows, &keys)) {
            let indices = Vec::from_iter(rows.clone().map(|row| problem.query_index(group, row)));
            load(&mut passing.q, problem.q, &indices);
            load(&mut passing.d_o, self.d_o, &indices);
            let statistics = |&[entry, token, head]: &[usize; 3]| {
                [self.lse, self.delta].map(|view| view.row(&[entry, head]).get(token))
            };
            passing.statistics.clear();
            passing.statistics.extend(indices.iter().map(statistics));

            let (seen, first_row) = (problem.seen_by(group, rows.clone()), problem.first_row(group) + rows.start);
            let sums = || (0..rows.len()).map(|i| (i, self.dq_sums.row(&[first_row + i])));
            passing.dq.resize(rows.len(), problem.shape.key_size);
            if seen.start < keys.start {
                turn.wait_for(rows.start);
                sums().for_each(|(i, sum)| sum.read(passing.dq.row_mut(i)));
            } else {
                passing.dq.clear();
            }
            for tile in held.iter_mut().filter(|tile| problem.meet(group, &rows, &tile.keys)) {
                self.add_tile(simd, tile, passing, group, &rows);
            }
            if keys.end < seen.end {
                sums().for_each(|(i, sum)| sum.write(passing.dq.row(i)));
            } else {
                store(&passing.dq, dq, &indices);
            }
            turn.finish(rows.start);
        }
        for tile in held {
            let indices = list_keys(&tile.keys);
            store(&tile.dk, dk, &indices);
            store(&tile.dv, dv, &indices);
        }
    }

    /// Adds what a tile of keys and one of rows give each other.
    fn add_tile<S: Simd>(&self, simd: S, tile: &mut Keys, passing: &mut Rows, group: &Group, rows: &Range<usize>) {
        let (problem, keys) = (&self.problem, &tile.keys);
        let Rows { q, d_o, dq, weights, d_scores, statistics } = passing;
        let (biases, tags) = (problem.biases(group, rows.clone(), keys.start), problem.tags(group, rows, keys));
        let needs_mask = !problem.need_no_mask(group, rows, keys);
        weights.set_product(simd, q.plain(), &tile.k_transposed);
        d_scores.set_product(simd, d_o.plain(), &tile.v_transposed);
        vectorize(
            simd,
            #[inline(always)]
            || {
                for (i, row) in (rows.start..).take(weights.rows()).enumerate() {
                    let (weights, d_scores) = (weights.row_mut(i), d_scores.row_mut(i));
                    if let Some(&statistics) = statistics.get(i) {
                        let bias = biases.as_ref().map(|[slopes, places]| (slopes[i], places[i]));
                        let tags = tags.as_ref().map(|[of_rows, of_keys]| (of_rows[i], of_keys));
                        self.differentiate::<S>(statistics, weights, d_scores, bias, tags);
                    }
                    if needs_mask {
                        let seen =
                            if row < rows.end { part_in(problem.seen_by(group, row..row + 1), keys) } else { 0..0 };
                        for values in [weights, d_scores] {
                            values[..seen.start].fill(0.0);
                            values[seen.end..].fill(0.0);
                        }
                    }
                }
            },
        );
        tile.dv.add_product(simd, 1.0, weights.transposed(), d_o);
        tile.dk.add_product(simd, 1.0, d_scores.transposed(), q);
        dq.add_product(simd, 1.0, d_scores.plain(), &tile.k);
    }

    /// Turns a row's products q.k into weights, and the weights' gradients into those of the products. `bias` and `tags`
    /// are the row's own.
    #[inline(always)]
    fn differentiate<S: Simd>(
        &self,
        [lse, delta]: [f32; 2],
        products: &mut [f32],
        gradients: &mut [f32],
        bias: Option<(f32, f32)>,
        tags: Option<(u32, &[u32; TILE])>,
    ) {
        let (problem, rule) = (&self.problem, &self.problem.rule);
        let pairs = products.iter_mut().zip(gradients);
        if rule.softcap.is_none() && bias.is_none() && tags.is_none() {
            return pairs.for_each(|(x, gradient)| {
                *x = fused_exp::<S>(*x * rule.scale - lse);
                *gradient = *x * (*gradient - delta) * rule.scale;
            });
        }
        let ((slope, place), (of_row, of_keys)) = (bias.unwrap_or_default(), tags.unwrap_or((0, &[0; TILE])));
        let (below, kept_scale) = (rule.dropped_below(), rule.kept_scale());
        for (((x, gradient), &of_key), j) in pairs.zip(of_keys).zip(0i32..) {
            let (score, derivative) = rule.softcap.map_or((*x * rule.scale, rule.scale), |cap| problem.capped(*x, cap));
            let weight = fused_exp::<S>(score - slope * (place - j as f32).abs() - lse);
            let factor = if draw(of_row, of_key) < below { 0.0 } else { kept_scale };
            (*x, *gradient) = (weight * factor, weight * (*gradient * factor - delta) * derivative);
        }
    }
}
