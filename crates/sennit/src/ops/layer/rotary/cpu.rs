//! A task takes all heads of some tokens. `kernels/layer/rotary.cuh` gives the formulas and the names.

use super::{Pass, RotaryShape, Side};
use crate::Result;
use crate::ops::layer::rows::multiply;
use crate::ops::layer::sums::{normalize, pull_back, read_scale, walk_and_total};
use crate::tensor::{HostRow, HostView, RawView};

/// A thread's copy of the weights, of one token's angles and of one head.
struct Head<'a> {
    shape: &'a RotaryShape,
    pass: &'a Pass,
    weights: [Vec<f32>; 2],
    cos: Vec<f32>,
    sin: Vec<f32>,
    u: Vec<f32>,
    g: Vec<f32>,
}

#[inline(always)]
fn turn(x: &mut [f32], cos: &[f32], sin: &[f32], transposed: bool) {
    let half = cos.len() / 2;
    let ((a, b), (cos_a, cos_b), (sin_a, sin_b)) =
        (x[..2 * half].split_at_mut(half), cos.split_at(half), sin.split_at(half));
    for i in 0..half {
        let (to_a, to_b) = if transposed { (sin_b[i], -sin_a[i]) } else { (-sin_a[i], sin_b[i]) };
        (a[i], b[i]) = (a[i] * cos_a[i] + b[i] * to_a, b[i] * cos_b[i] + a[i] * to_b);
    }
}

impl<'a> Head<'a> {
    /// # Safety
    /// While it lives, the pass keeps its terms, and no other thread writes its tokens.
    unsafe fn new(shape: &'a RotaryShape, pass: &'a Pass) -> Self {
        // SAFETY: the caller's promise.
        let scale = |weight| unsafe { read_scale(weight, shape.options.zero_centered) };
        let weights = pass.sides.map(|side| side.weight.map(scale).unwrap_or_default());
        let (width, size) = (pass.cos.shape()[2], shape.size);
        let [cos, sin, u, g] = [width, width, size, size].map(|length| vec![0.0; length]);
        Self { shape, pass, weights, cos, sin, u, g }
    }

    fn host(&self, view: RawView, index: &[usize]) -> HostRow {
        // SAFETY: the terms of `new`.
        unsafe { HostView::new(view) }.row(index)
    }

    /// `sums` has the shares of both weights' gradients, for each channel.
    #[inline(always)]
    fn token(&mut self, number: usize, sums: &mut [[f64; 2]]) {
        let Pass { sides, cos, sin, is_backward, .. } = self.pass;
        let (batch, token) = (number / cos.shape()[1], number % cos.shape()[1]);
        self.host(*cos, &[batch % cos.shape()[0], token]).read(&mut self.cos);
        self.host(*sin, &[batch % sin.shape()[0], token]).read(&mut self.sin);
        for (plane, side) in sides.iter().enumerate() {
            for head in 0..side.x.shape()[2] {
                if *is_backward {
                    self.backward(side, plane, &[batch, token, head], sums);
                } else {
                    self.forward(side, plane, &[batch, token, head]);
                }
            }
        }
    }

    #[inline(always)]
    fn forward(&mut self, side: &Side, plane: usize, index: &[usize]) {
        self.host(side.x, index).read(&mut self.u);
        if side.weight.is_some() {
            normalize(&mut self.u, self.shape.options.eps);
            multiply(&mut self.u, &self.weights[plane]);
        }
        turn(&mut self.u, &self.cos, &self.sin, false);
        self.host(side.out, index).write(&self.u);
    }

    #[inline(always)]
    fn backward(&mut self, side: &Side, plane: usize, index: &[usize], sums: &mut [[f64; 2]]) {
        self.host(side.out, index).read(&mut self.g);
        turn(&mut self.g, &self.cos, &self.sin, true);
        if side.weight.is_some() {
            self.host(side.x, index).read(&mut self.u);
            let r = normalize(&mut self.u, self.shape.options.eps);
            for ((sums, g), normal) in sums.iter_mut().zip(&self.g).zip(&self.u) {
                sums[plane] += f64::from(g * normal);
            }
            pull_back(&mut self.g, &self.weights[plane], &self.u, r);
        }
        if let Some(dx) = side.dx {
            self.host(dx, index).write(&self.g);
        }
    }
}

pub(super) unsafe fn run(shape: &RotaryShape, pass: &Pass) -> Result<()> {
    let (tokens, totals) = (pass.sides[0].x.shape()[..2].iter().product(), pass.sides.map(|side| side.d_weight));
    // SAFETY: the caller's promises, and no two tasks share a token.
    unsafe {
        walk_and_total(
            tokens,
            totals,
            || Head::new(shape, pass),
            #[inline(always)]
            |head, token, sums| head.token(token, sums),
        )
    }
}
