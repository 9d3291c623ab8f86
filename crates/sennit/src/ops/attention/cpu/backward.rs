//! The backward pass. With the weights P = exp(S - lse) and delta = rowsum(dO * O), each tile adds
//!
//! ```text
//! dV += P^T dO;    dS = P * (dO V^T - delta);    dK += dS^T Q;    dQ += dS K
//! ```
//!
//! to fp32 sums in the workspace. So that one long sequence can use many threads, its tiles of keys and of rows are
//! dealt into lanes. In round r, key lane a meets row lane a + r. The tasks of a round share no sum, and every sum
//! grows in a fixed order.

use std::ops::Range;

use pulp::{Simd, WithSimd};

use super::super::call::{BackwardCall, Call, Shape};
use super::TILE;
use super::dropout::draw;
use super::problem::{Group, Problem, load, part_in, store, tiles_of};
use crate::device::pool;
use crate::ops::cpu::math::exp;
use crate::ops::cpu::matrix::Matrix;
use crate::ops::cpu::pieces;
use crate::tensor::{Arena, HostView, RawView};
use crate::{DType, Device, Result, TensorSpec};

/// The tasks that a round should have. It is not the number of threads, on which no result may depend.
const TASKS: usize = 64;

pub(super) struct Backward {
    problem: Problem,
    o: HostView,
    d_o: HostView,
    lse: HostView,
    delta: HostView,
    /// Of dq, dk and dv.
    sums: [HostView; 3],
    gradients: [HostView; 3],
}

/// A tile of keys, which stays while the rows pass.
struct Keys {
    k: Matrix,
    v: Matrix,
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
}

/// The workspace: delta like lse, and the sums of dq, dk and dv.
pub(super) fn carve(arena: &mut Arena, shape: &Shape) -> (RawView, [RawView; 3]) {
    let Shape { batch, queries, keys, heads, key_heads, key_size, value_size, .. } = *shape;
    let mut take = |sizes: &[usize]| {
        let spec = TensorSpec::of(DType::F32, sizes);
        RawView::dense(Device::Cpu, arena.take_bytes(spec.bytes()), spec)
    };
    let sums = [(queries, heads, key_size), (keys, key_heads, key_size), (keys, key_heads, value_size)];
    (take(&[batch, heads, queries]), sums.map(|(tokens, heads, size)| take(&[batch, tokens, heads, size])))
}

impl WithSimd for Backward {
    type Output = Result<()>;

    fn with_simd<S: Simd>(self, simd: S) -> Result<()> {
        let problem = &self.problem;
        let shape @ Shape { key_size, value_size, .. } = problem.shape;
        for_each_row(self.o, |[o, d_o], index @ [batch, token, head]| {
            self.o.row(&index).read(o);
            self.d_o.row(&index).read(d_o);
            self.delta.row(&[batch, head]).set(token, o.iter().zip(d_o).map(|(x, y)| x * *y).sum());
        })?;
        for sum in self.sums {
            for_each_row(sum, |[zeros, _], index| sum.row(&index).write(zeros))?;
        }

        let (groups, all_rows) = (shape.sequences * shape.key_heads, shape.max_queries * shape.group());
        let lanes = TASKS.div_ceil(groups).min(shape.max_keys.div_ceil(TILE)).min(all_rows.div_ceil(2 * TILE));
        let (rows, keys) = (TILE.min(all_rows), TILE.min(shape.max_keys));
        let scratch = || {
            let [k, v, dk, dv] = [key_size, value_size, key_size, value_size].map(|size| Matrix::zeros(keys, size));
            let [k_transposed, v_transposed] = [key_size, value_size].map(|size| Matrix::zeros(size, keys));
            let [q, d_o, dq, weights, d_scores] =
                [key_size, value_size, key_size, keys, keys].map(|size| Matrix::zeros(rows, size));
            (Keys { k, v, k_transposed, v_transposed, dk, dv }, Rows { q, d_o, dq, weights, d_scores })
        };
        for round in 0..lanes {
            let tasks = problem.groups().flat_map(|group| (0..lanes).map(move |lane| (group.clone(), lane)));
            pool::for_each(tasks, groups * lanes, scratch, |scratch, (group, lane)| {
                for keys in tiles_of_lane(0..group.keys(), lane, lanes) {
                    let rows = tiles_of_lane(problem.seeing(&group, keys.clone()), (lane + round) % lanes, lanes);
                    self.walk(simd, scratch, &group, keys, rows);
                }
            })?;
        }

        self.sums.into_iter().zip(self.gradients).try_for_each(|(sum, gradient)| {
            for_each_row(sum, |[row, _], index| {
                sum.row(&index).read(row);
                gradient.row(&index).write(row);
            })
        })
    }
}

impl Backward {
    /// # Safety
    /// The terms of [`super::backward`] hold while the result lives.
    pub unsafe fn new(call: &Call, out: &BackwardCall) -> Self {
        // SAFETY: the caller keeps the memory alive, no output overlaps anything, and the tasks that run together write
        // disjoint elements.
        let (problem, host) = unsafe { (Problem::new(call, None), |view| HostView::new(view)) };
        let (delta, sums) = carve(&mut Arena::new(out.workspace), &call.shape);
        let [o, d_o, lse, delta] = [out.o, out.d_o, out.lse, delta].map(host);
        Self { problem, o, d_o, lse, delta, sums: sums.map(host), gradients: [out.dq, out.dk, out.dv].map(host) }
    }

    /// Adds what these keys and tiles of rows give each other.
    fn walk<S: Simd>(
        &self,
        simd: S,
        (held, Rows { q, d_o, dq, weights, d_scores }): &mut (Keys, Rows),
        group: &Group,
        keys: Range<usize>,
        tiles: impl Iterator<Item = Range<usize>>,
    ) {
        let (problem, [dq_sum, dk_sum, dv_sum]) = (&self.problem, self.sums);
        let mut tiles = tiles.peekable();
        if tiles.peek().is_none() {
            return;
        }
        let key_indices: Vec<_> = keys.clone().map(|key| problem.key_index(group, key)).collect();
        let Keys { k, v, k_transposed, v_transposed, dk, dv } = held;
        for (matrix, view) in [(&mut *k, problem.k), (&mut *v, problem.v), (&mut *dk, dk_sum), (&mut *dv, dv_sum)] {
            load(matrix, view, &key_indices);
        }
        k_transposed.transpose_from(k);
        v_transposed.transpose_from(v);

        for rows in tiles {
            let indices: Vec<_> = rows.clone().map(|row| problem.query_index(group, row)).collect();
            for (matrix, view) in [(&mut *q, problem.q), (&mut *d_o, self.d_o), (&mut *dq, dq_sum)] {
                load(matrix, view, &indices);
            }
            weights.set_product(simd, q.plain(), k_transposed);
            d_scores.set_product(simd, d_o.plain(), v_transposed);
            let (biases, tags) = (problem.biases(group, rows.clone(), keys.start), problem.tags(group, &rows, &keys));
            simd.vectorize(
                #[inline(always)]
                || {
                    for (i, row) in (rows.start..).take(weights.rows()).enumerate() {
                        let (weights, d_scores) = (weights.row_mut(i), d_scores.row_mut(i));
                        let mut seen = 0..0;
                        if let Some(&index) = indices.get(i) {
                            let bias = biases.as_ref().map(|[slopes, places]| (slopes[i], places[i]));
                            let tags = tags.as_ref().map(|[of_rows, of_keys]| (of_rows[i], of_keys));
                            self.differentiate(index, weights, d_scores, bias, tags);
                            seen = part_in(problem.seen_by(group, row..row + 1), &keys);
                        }
                        for values in [weights, d_scores] {
                            values[..seen.start].fill(0.0);
                            values[seen.end..].fill(0.0);
                        }
                    }
                },
            );
            dv.add_product(simd, 1.0, weights.transposed(), d_o);
            dk.add_product(simd, 1.0, d_scores.transposed(), q);
            dq.add_product(simd, 1.0, d_scores.plain(), k);
            store(dq, dq_sum, &indices);
        }
        store(dk, dk_sum, &key_indices);
        store(dv, dv_sum, &key_indices);
    }

    /// Turns a row's products q.k into weights, and the weights' gradients into those of the products. `bias` and `tags`
    /// are the row's own.
    #[inline(always)]
    fn differentiate(
        &self,
        [batch, token, head]: [usize; 3],
        products: &mut [f32],
        gradients: &mut [f32],
        bias: Option<(f32, f32)>,
        tags: Option<(u32, &[u32; TILE])>,
    ) {
        let (problem, rule) = (&self.problem, &self.problem.rule);
        let [lse, delta] = [self.lse, self.delta].map(|view| view.row(&[batch, head]).get(token));
        let pairs = products.iter_mut().zip(gradients);
        if rule.softcap.is_none() && bias.is_none() && tags.is_none() {
            return pairs.for_each(|(x, gradient)| {
                *x = exp(*x * rule.scale - lse);
                *gradient = *x * (*gradient - delta) * rule.scale;
            });
        }
        let ((slope, place), (of_row, of_keys)) = (bias.unwrap_or_default(), tags.unwrap_or((0, &[0; TILE])));
        let (below, kept_scale) = (rule.dropped_below(), rule.kept_scale());
        for (((x, gradient), &of_key), j) in pairs.zip(of_keys).zip(0i32..) {
            let (score, derivative) = rule.softcap.map_or((*x * rule.scale, rule.scale), |cap| problem.capped(*x, cap));
            let weight = exp(score - slope * (place - j as f32).abs() - lse);
            let factor = if draw(of_row, of_key) < below { 0.0 } else { kept_scale };
            (*x, *gradient) = (weight * factor, weight * (*gradient * factor - delta) * derivative);
        }
    }
}

/// The parts of `range` that lie in one lane's tiles.
fn tiles_of_lane(range: Range<usize>, lane: usize, lanes: usize) -> impl Iterator<Item = Range<usize>> {
    tiles_of(range).filter(move |part| part.start / TILE % lanes == lane)
}

/// Shares out the rows of a tensor. Each thread has two spare rows, which start as zeros.
fn for_each_row(view: HostView, work: impl Fn(&mut [Vec<f32>; 2], [usize; 3]) + Sync) -> Result<()> {
    let &[batch, tokens, heads, size] = view.shape() else { unreachable!("routes get four dimensions") };
    let tasks = pieces(0..batch * tokens * heads, 8 * TILE);
    let (count, scratch) = (tasks.len(), || [vec![0.0; size], vec![0.0; size]]);
    pool::for_each(tasks, count, scratch, |spare, rows| {
        rows.for_each(|row| work(spare, [row / heads / tokens, row / heads % tokens, row % heads]));
    })
}
