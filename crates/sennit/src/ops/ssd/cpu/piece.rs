//! The forward over one piece. With tokens as rows, and the state S held as [N, P]:
//!
//! ```text
//! F = diag(step) X        G = C B^T        L_ij = what token i keeps of token j, and 0 for j > i
//! Y = diag(entering) C S + (G * L) F + D X                S <- through S + B^T diag(leaving) F
//! ```
//!
//! Each row of L is the one before times a decay, so no difference of large sums is ever taken.

use pulp::Simd;

use super::super::call::Shape;
use super::problem::{CHUNK, Piece, Problem};
use super::steps::Steps;
use crate::ops::cpu::math::sigmoid;
use crate::ops::cpu::matrix::{Matrix, add_products, multiply, scale};

/// What the heads of a group share.
pub(super) struct Group {
    pub b: Matrix,
    pub c: Matrix,
    b_transposed: Matrix,
    /// G.
    pub scores: Matrix,
}

impl Group {
    pub fn new(shape: &Shape) -> Self {
        Self {
            b: Matrix::zeros(CHUNK, shape.state_size),
            c: Matrix::zeros(CHUNK, shape.state_size),
            b_transposed: Matrix::zeros(shape.state_size, CHUNK),
            scores: Matrix::zeros(CHUNK, CHUNK),
        }
    }

    pub fn load<S: Simd>(&mut self, simd: S, problem: &Problem, piece: &Piece, group: usize) {
        piece.load(problem.b, group, &mut self.b);
        piece.load(problem.c, group, &mut self.c);
        self.b_transposed.transpose_from(&self.b);
        self.scores.set_product(simd, self.c.plain(), &self.b_transposed);
    }
}

pub(super) struct Head {
    pub steps: Steps,
    /// What the piece's last token keeps of each token.
    pub leaving: [f32; CHUNK],
    pub x: Matrix,
    /// F.
    pub fed: Matrix,
    /// L.
    pub kept: Matrix,
    /// G * L.
    pub mixed: Matrix,
}

impl Head {
    pub fn new(shape: &Shape) -> Self {
        Self {
            steps: Steps::ZERO,
            leaving: [0.0; CHUNK],
            x: Matrix::zeros(CHUNK, shape.head_size),
            fed: Matrix::zeros(CHUNK, shape.head_size),
            kept: Matrix::zeros(CHUNK, CHUNK),
            mixed: Matrix::zeros(CHUNK, CHUNK),
        }
    }

    pub fn load<S: Simd>(&mut self, simd: S, problem: &Problem, piece: &Piece, head: usize, group: &Group) {
        let len = piece.tokens.len();
        self.steps.load(simd, problem, piece, head);
        piece.load(problem.x, head, &mut self.x);
        self.fed.copy_from(&self.x);
        self.mixed.copy_from(&group.scores);
        self.kept.resize(len, len);
        self.leaving = [0.0; CHUNK];
        simd.vectorize(
            #[inline(always)]
            || {
                let size = self.kept.rows();
                for i in 0..size {
                    scale(simd, &mut self.leaving, self.steps.decay[i]);
                    self.leaving[i] = if i < len { 1.0 } else { 0.0 };
                    self.kept.row_mut(i).copy_from_slice(&self.leaving[..size]);
                    multiply(simd, self.mixed.row_mut(i), &self.leaving);
                    scale(simd, self.fed.row_mut(i), self.steps.step[i]);
                }
            },
        );
    }

    /// Y, before the gate.
    pub fn outputs<S: Simd>(&self, simd: S, group: &Group, state: &Matrix, skip: Option<&[f32]>, y: &mut Matrix) {
        y.set_product(simd, group.c.plain(), state);
        y.decay_and_add(simd, &self.steps.entering, self.mixed.plain(), &self.fed);
        let Some(skip) = skip else { return };
        simd.vectorize(
            #[inline(always)]
            || {
                for i in 0..y.rows() {
                    add_products(simd, y.row_mut(i), skip, self.x.row(i));
                }
            },
        );
    }

    /// Takes the state past the piece, and uses up F.
    pub fn advance<S: Simd>(&mut self, simd: S, group: &Group, state: &mut Matrix) {
        self.fed.scale_rows(simd, &self.leaving);
        state.add_product(simd, self.steps.through(), group.b.transposed(), &self.fed);
    }
}

/// `rows *= silu(z)`
pub(super) fn gate<S: Simd>(simd: S, rows: &mut Matrix, z: &Matrix) {
    simd.vectorize(
        #[inline(always)]
        || {
            for i in 0..rows.rows() {
                for (value, &z) in rows.row_mut(i).iter_mut().zip(z.row(i)) {
                    *value *= z * sigmoid(z).0;
                }
            }
        },
    );
}
