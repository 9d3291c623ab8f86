//! The gradients of one head's piece, given the state S that enters it and the gradient dS of the one that leaves.
//! In the names of [`super::piece`]:
//!
//! ```text
//! dF = diag(leaving) B dS + (G * L)^T dY        V = (dY F^T) * L        dG += V
//! dB += diag(leaving) F dS^T                    dC += diag(entering) dY S^T
//! ```
//!
//! The gradient of a token's log decay is the sum over the paths that cross it: from the entering state or an earlier
//! token, to the leaving state or an output from that token on. Only those are added, so that nothing has to cancel.

use pulp::Simd;

use super::super::call::Shape;
use super::piece::{Group, Head};
use super::problem::CHUNK;
use crate::ops::cpu::math::sigmoid;
use crate::ops::cpu::matrix::{Matrix, add_products, add_scaled, dot, multiply, scale};

/// The gradients to which every head of a group adds.
pub(super) struct GroupGradients {
    pub b: Matrix,
    pub c: Matrix,
    scores: Matrix,
}

impl GroupGradients {
    pub fn new(shape: &Shape) -> Self {
        let rows = || Matrix::zeros(CHUNK, shape.state_size);
        Self { b: rows(), c: rows(), scores: Matrix::zeros(CHUNK, CHUNK) }
    }

    pub fn start(&mut self, shape: &Shape, len: usize) {
        for (sum, columns) in
            [(&mut self.b, shape.state_size), (&mut self.c, shape.state_size), (&mut self.scores, len)]
        {
            sum.resize(len, columns);
            sum.clear();
        }
    }

    /// Passes dG on to dB and dC.
    pub fn finish<S: Simd>(&mut self, simd: S, group: &Group) {
        self.b.add_product(simd, 1.0, self.scores.transposed(), &group.c);
        self.c.add_product(simd, 1.0, self.scores.plain(), &group.b);
    }
}

pub(super) struct HeadGradients {
    /// S, which the caller loads.
    pub state: Matrix,
    /// dS, which the caller loads.
    pub d_state: Matrix,
    /// dY, which the caller loads.
    pub dy: Matrix,
    /// dF, and in the end dX.
    pub dx: Matrix,
    /// The gradient of each step, where it multiplies x.
    pub d_step: [f32; CHUNK],
    /// The gradient of each `step A`.
    pub d_log_decay: [f32; CHUNK],
    transposed_state: Matrix,
    fed_transposed: Matrix,
    /// This head's part of dB or dC, before its decay.
    share: Matrix,
    /// V.
    d_scores: Matrix,
}

impl HeadGradients {
    pub fn new(&Shape { head_size, state_size, .. }: &Shape) -> Self {
        Self {
            state: Matrix::zeros(state_size, head_size),
            d_state: Matrix::zeros(state_size, head_size),
            dy: Matrix::zeros(CHUNK, head_size),
            dx: Matrix::zeros(CHUNK, head_size),
            d_step: [0.0; CHUNK],
            d_log_decay: [0.0; CHUNK],
            transposed_state: Matrix::zeros(head_size, state_size),
            fed_transposed: Matrix::zeros(head_size, CHUNK),
            share: Matrix::zeros(CHUNK, state_size),
            d_scores: Matrix::zeros(CHUNK, CHUNK),
        }
    }

    /// Leaves dF in `dx`, and fills `d_log_decay`.
    pub fn find<S: Simd>(&mut self, simd: S, group: &Group, head: &Head, sums: &mut GroupGradients) {
        simd.vectorize(
            #[inline(always)]
            || {
                self.through_leaving_state(simd, group, head, sums);
                self.through_entering_state(simd, group, head, sums);
                self.between_tokens(simd, group, head, sums);
            },
        );
    }

    #[inline(always)]
    fn through_leaving_state<S: Simd>(&mut self, simd: S, group: &Group, head: &Head, sums: &mut GroupGradients) {
        self.dx.set_product(simd, group.b.plain(), &self.d_state);
        self.transposed_state.transpose_from(&self.d_state);
        self.share.set_product(simd, head.fed.plain(), &self.transposed_state);
        let mut crossing = 0.0;
        for n in 0..self.state.rows() {
            crossing += dot(simd, self.state.row(n), self.d_state.row(n));
        }
        crossing *= head.steps.through();
        for j in 0..self.dx.rows() {
            self.d_log_decay[j] = crossing;
            crossing += head.leaving[j] * dot(simd, head.fed.row(j), self.dx.row(j));
            add_scaled(simd, sums.b.row_mut(j), head.leaving[j], self.share.row(j));
        }
    }

    #[inline(always)]
    fn through_entering_state<S: Simd>(&mut self, simd: S, group: &Group, head: &Head, sums: &mut GroupGradients) {
        self.transposed_state.transpose_from(&self.state);
        self.share.set_product(simd, self.dy.plain(), &self.transposed_state);
        let mut crossing = 0.0;
        for i in (0..self.dy.rows()).rev() {
            crossing += head.steps.entering[i] * dot(simd, self.share.row(i), group.c.row(i));
            self.d_log_decay[i] += crossing;
            add_scaled(simd, sums.c.row_mut(i), head.steps.entering[i], self.share.row(i));
        }
    }

    #[inline(always)]
    fn between_tokens<S: Simd>(&mut self, simd: S, group: &Group, head: &Head, sums: &mut GroupGradients) {
        self.dx.decay_and_add(simd, &head.leaving, head.mixed.transposed(), &self.dy);
        self.fed_transposed.transpose_from(&head.fed);
        self.d_scores.set_product(simd, self.dy.plain(), &self.fed_transposed);
        // The paths from each earlier token to the outputs from token i on.
        let mut crossing = [0.0; CHUNK];
        for i in (0..self.dy.rows()).rev() {
            multiply(simd, self.d_scores.row_mut(i), head.kept.row(i));
            add_scaled(simd, sums.scores.row_mut(i), 1.0, self.d_scores.row(i));
            add_products(simd, &mut crossing, self.d_scores.row(i), group.scores.row(i));
            crossing[i] = 0.0;
            self.d_log_decay[i] += dot(simd, &crossing, &[1.0; CHUNK]);
        }
    }

    /// Turns dF into dX and `d_step`, and adds the gradient of D's channels to `d_skip`.
    pub fn finish<S: Simd>(&mut self, simd: S, head: &Head, skip: Option<&[f32]>, d_skip: &mut [f32]) {
        simd.vectorize(
            #[inline(always)]
            || {
                for i in 0..self.dx.rows() {
                    self.d_step[i] = dot(simd, head.x.row(i), self.dx.row(i));
                    scale(simd, self.dx.row_mut(i), head.steps.step[i]);
                    if let Some(skip) = skip {
                        add_products(simd, self.dx.row_mut(i), skip, self.dy.row(i));
                        add_products(simd, d_skip, head.x.row(i), self.dy.row(i));
                    }
                }
            },
        );
    }
}

/// Turns the ungated output `y` into the gradient of z.
pub(super) fn gate_gradient<S: Simd>(simd: S, y: &mut Matrix, z: &Matrix, d_out: &Matrix) {
    simd.vectorize(
        #[inline(always)]
        || {
            for i in 0..y.rows() {
                for ((y, &z), &d_out) in y.row_mut(i).iter_mut().zip(z.row(i)).zip(d_out.row(i)) {
                    let (level, slope) = sigmoid(z);
                    *y *= d_out * (level + z * slope);
                }
            }
        },
    );
}
