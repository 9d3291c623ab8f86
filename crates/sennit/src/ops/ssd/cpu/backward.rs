//! The scan's backward, in three passes. Each head walks its row backwards and leaves the gradient of the state at the
//! end of every chunk. Chunks are then independent: a task takes one, with all heads of a group, so that dB and dC are
//! summed in place. Last, the chunks' shares of dA, dD and the gradient of `dt_bias` are added in order.

use std::ops::Range;

use pulp::{Simd, WithSimd};

use super::super::call::{BackwardCall, Call, Shape};
use super::gradients::{GroupGradients, HeadGradients, gate_gradient};
use super::piece::{Group, Head, gate};
use super::problem::{CHUNK, Piece, Problem, checkpoints};
use super::steps::Steps;
use crate::device::pool;
use crate::ops::cpu::matrix::{Matrix, padded};
use crate::ops::cpu::pieces;
use crate::ops::cpu::state::{load_state, store_state};
use crate::tensor::{Arena, HostRow, HostView, RawView};
use crate::{DType, Device, Result, TensorSpec};

/// A share holds the gradients of A and of `dt_bias`, and then those of D's channels.
const SCALARS: usize = 2;

pub(super) struct Workspace {
    /// The gradient of the state that leaves each chunk, laid out like the tape.
    d_states: RawView,
    /// [b, chunks, H, SCALARS + P].
    shares: RawView,
}

impl Workspace {
    pub fn carve(arena: &mut Arena, shape: &Shape) -> Self {
        let mut take = |spec: TensorSpec| RawView::dense(Device::Cpu, arena.take_bytes(spec.bytes()), spec);
        let shares = [shape.batch, shape.tokens.div_ceil(CHUNK), shape.heads, SCALARS + shape.head_size];
        Self { d_states: take(checkpoints(shape)), shares: take(TensorSpec::of(DType::F32, &shares)) }
    }
}

/// States are shown as [., H, N, P], and the gradient of dt as [b, H, T].
pub(super) struct Backward {
    problem: Problem,
    tape: HostView,
    d_states: HostView,
    shares: HostView,
    d_out: HostView,
    d_final_states: Option<HostView>,
    d_initial_states: Option<HostView>,
    dx: HostView,
    d_dt: HostView,
    db: HostView,
    dc: HostView,
    dz: Option<HostView>,
    da: Option<HostRow>,
    dd: Option<HostRow>,
    d_dt_bias: Option<HostRow>,
}

struct WalkScratch {
    d_state: Matrix,
    steps: Steps,
    c: Matrix,
    dy: Matrix,
    z: Matrix,
}

struct ChunkScratch {
    group: Group,
    sums: GroupGradients,
    head: Head,
    gradients: HeadGradients,
    y: Matrix,
    z: Matrix,
    share: Vec<f32>,
}

impl WithSimd for Backward {
    type Output = Result<()>;

    fn with_simd<S: Simd>(self, simd: S) -> Result<()> {
        let shape @ Shape { batch, tokens, heads, head_size, groups, state_size, .. } = self.problem.shape;
        let rows = || Matrix::zeros(CHUNK, head_size);
        let scratch = || WalkScratch {
            d_state: Matrix::zeros(state_size, head_size),
            steps: Steps::ZERO,
            c: Matrix::zeros(CHUNK, state_size),
            dy: rows(),
            z: rows(),
        };
        let count = batch * heads;
        pool::for_each(0..count, count, scratch, |scratch, i| self.walk(simd, scratch, i / heads, i % heads))?;

        let scratch = || ChunkScratch {
            group: Group::new(&shape),
            sums: GroupGradients::new(&shape),
            head: Head::new(&shape),
            gradients: HeadGradients::new(&shape),
            y: rows(),
            z: rows(),
            share: vec![0.0; SCALARS + padded(head_size)],
        };
        let tasks = (0..batch).flat_map(|row| pieces(0..tokens, CHUNK).map(move |chunk| (row, chunk)));
        let tasks = tasks.flat_map(|(row, chunk)| (0..groups).map(move |group| (row, chunk.clone(), group)));
        pool::for_each(tasks, batch * tokens.div_ceil(CHUNK) * groups, scratch, |scratch, (row, chunk, group)| {
            for piece in self.problem.pieces(row, chunk.clone()) {
                self.piece(simd, scratch, &piece, &chunk, group);
            }
        })?;
        pool::for_each(0..heads, heads, || (), |(), head| self.add_shares(head))
    }
}

impl Backward {
    /// # Safety
    /// The terms of [`super::backward`] hold while the result lives.
    pub unsafe fn new(call: &Call, out: &BackwardCall) -> Self {
        // SAFETY: the caller keeps the memory alive, no output overlaps anything, and tasks write disjoint elements.
        let (problem, host) = unsafe { (Problem::new(call), |view| HostView::new(view)) };
        let workspace = Workspace::carve(&mut Arena::new(out.workspace), &call.shape);
        let [da, dd, d_dt_bias] = [out.da, out.dd, out.d_dt_bias].map(|view| Some(host(view?).flat()));
        Self {
            problem,
            tape: host(RawView::dense(Device::Cpu, out.tape, checkpoints(&call.shape))),
            d_states: host(workspace.d_states),
            shares: host(workspace.shares),
            d_out: host(out.d_out),
            d_final_states: out.d_final_states.map(|view| host(view).transposed()),
            d_initial_states: out.d_initial_states.map(|view| host(view).transposed()),
            dx: host(out.dx),
            d_dt: host(out.d_dt).transposed(),
            db: host(out.db),
            dc: host(out.dc),
            dz: out.dz.map(host),
            da,
            dd,
            d_dt_bias,
        }
    }

    /// `dS <- through dS + C^T diag(entering) dY`, from a row's last piece to its first.
    fn walk<S: Simd>(&self, simd: S, scratch: &mut WalkScratch, batch: usize, h: usize) {
        let (problem, WalkScratch { d_state, steps, c, dy, z }) = (&self.problem, scratch);
        load_state(self.d_final_states, &[batch, h], d_state);
        for (index, chunk) in pieces(0..problem.shape.tokens, CHUNK).enumerate().rev() {
            store_state(Some(self.d_states), &[batch, index, h], d_state);
            // Only a chunk's first piece can continue the state that enters it.
            let pieces = problem.pieces(batch, chunk);
            let piece = &pieces[0];
            if piece.restarts || pieces.len() > 1 {
                d_state.clear();
            }
            if piece.restarts {
                continue;
            }
            steps.load(simd, problem, piece, h);
            piece.load(problem.c, h / problem.shape.group(), c);
            piece.load(self.d_out, h, dy);
            if let Some(gates) = problem.z {
                piece.load(gates, h, z);
                gate(simd, dy, z);
            }
            dy.scale_rows(simd, &steps.entering);
            d_state.add_product(simd, steps.through(), c.transposed(), dy);
        }
        store_state(self.d_initial_states, &[batch, h], d_state);
    }

    fn piece<S: Simd>(&self, simd: S, scratch: &mut ChunkScratch, piece: &Piece, chunk: &Range<usize>, g: usize) {
        let (problem, shape) = (&self.problem, &self.problem.shape);
        let ChunkScratch { group, sums, head, gradients, y, z, share } = scratch;
        let (is_first, is_last) = (piece.tokens.start == chunk.start, piece.tokens.end == chunk.end);
        group.load(simd, problem, piece, g);
        sums.start(shape, piece.tokens.len());
        for h in g * shape.group()..(g + 1) * shape.group() {
            let (index, skip) = ([piece.batch, chunk.start / CHUNK, h], problem.skip(h));
            head.load(simd, problem, piece, h, group);
            load_state((is_first && !piece.restarts).then_some(self.tape), &index, &mut gradients.state);
            load_state(is_last.then_some(self.d_states), &index, &mut gradients.d_state);
            piece.load(self.d_out, h, &mut gradients.dy);
            if let Some((gates, dz)) = problem.z.zip(self.dz) {
                piece.load(gates, h, z);
                head.outputs(simd, group, &gradients.state, skip.as_deref(), y);
                gate_gradient(simd, y, z, &gradients.dy);
                piece.store(dz, h, y);
                gate(simd, &mut gradients.dy, z);
            }
            if is_first {
                share.fill(0.0);
            } else {
                self.shares.row(&index).read(share);
            }
            gradients.find(simd, group, head, sums);
            gradients.finish(simd, head, skip.as_deref(), &mut share[SCALARS..]);
            piece.store(self.dx, h, &gradients.dx);

            let (a, mut d_dt) = (problem.a.get(h), [0.0; CHUNK]);
            for (i, d_dt) in d_dt[..piece.tokens.len()].iter_mut().enumerate() {
                *d_dt = head.steps.slope[i] * (gradients.d_step[i] + a * gradients.d_log_decay[i]);
                share[0] += head.steps.step[i] * gradients.d_log_decay[i];
                share[1] += *d_dt;
            }
            self.d_dt.row(&[piece.batch, h]).part(piece.tokens.clone()).write(&d_dt);
            self.shares.row(&index).write(share);
        }
        sums.finish(simd, group);
        piece.store(self.db, g, &sums.b);
        piece.store(self.dc, g, &sums.c);
    }

    fn add_shares(&self, head: usize) {
        let Shape { batch, tokens, head_size, d_per_channel, .. } = self.problem.shape;
        let (mut share, mut totals) = (vec![0.0; SCALARS + head_size], vec![0.0; SCALARS + head_size]);
        for row in 0..batch {
            for chunk in 0..tokens.div_ceil(CHUNK) {
                self.shares.row(&[row, chunk, head]).read(&mut share);
                totals.iter_mut().zip(&share).for_each(|(total, &share)| *total += f64::from(share));
            }
        }
        let set =
            |gradient: Option<HostRow>, i, total: f64| gradient.into_iter().for_each(|row| row.set(i, total as f32));
        set(self.da, head, totals[0]);
        set(self.d_dt_bias, head, totals[1]);
        if d_per_channel {
            totals[SCALARS..].iter().enumerate().for_each(|(p, &total)| set(self.dd, head * head_size + p, total));
        } else {
            set(self.dd, head, totals[SCALARS..].iter().sum());
        }
    }
}
