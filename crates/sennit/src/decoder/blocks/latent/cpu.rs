//! Latent attention on the CPU, in fp32.
//!
//! The unsafe functions ask for the promises of [`crate::decoder::pass`].

use super::{Attending, Term};
use crate::Result;
use crate::decoder::Pass;
use crate::decoder::batch::{Running, on_host};
use crate::device::pool;
use crate::ops::cpu::math::exp;
use crate::ops::cpu::matrix::Matrix;
use crate::tensor::{HostView, RawView};

/// `sum += left right`.
struct Product<'a> {
    sum: &'a mut Matrix,
    left: &'a Matrix,
    right: &'a Matrix,
}

impl pulp::WithSimd for Product<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: pulp::Simd>(self, simd: S) {
        self.sum.add_product(simd, 1.0, self.left.plain(), self.right);
    }
}

/// One matrix of a stack.
fn load(stack: HostView, index: usize) -> Matrix {
    let mut matrix = Matrix::zeros(stack.shape()[1], stack.shape()[2]);
    (0..stack.shape()[1]).for_each(|row| stack.row(&[index, row]).read(matrix.row_mut(row)));
    matrix
}

/// A task takes a head.
pub(super) unsafe fn multiply(terms: &[Term], scale: f32, out: RawView) -> Result<()> {
    // SAFETY: the caller's promises, and each head of the result has one task.
    let host = |view| unsafe { HostView::new(view) };
    let ([tokens, heads, rows], out) = ([0, 1, 2].map(|axis| out.shape()[axis]), host(out));
    let terms = Vec::from_iter(terms.iter().map(|term| (host(term.x), host(term.weight).transposed())));
    pool::for_each(
        0..heads,
        heads,
        || (),
        |(), head| {
            let mut sum = Matrix::zeros(tokens, rows);
            for &(x, weight) in &terms {
                let (left, right) = (&load(x, head), &load(weight, head));
                pulp::Arch::new().dispatch(Product { sum: &mut sum, left, right });
            }
            for token in 0..tokens {
                sum.row_mut(token).iter_mut().for_each(|value| *value *= scale);
                out.row(&[token, head]).write(sum.row(token));
            }
        },
    )
}

/// A task takes a token.
pub(super) unsafe fn attend(pass: &Pass<'_>, attending: &Attending) -> Result<()> {
    if !pass.is_real() {
        return Ok(());
    }
    // SAFETY: the caller's promises, and each token of the result has one task.
    let host = |view| unsafe { HostView::new(view) };
    let (queries, pools, out) = (attending.queries.map(host), attending.keys.map(host), host(attending.out));
    let ([heads, rank], starts) = ([1, 2].map(|axis| out.shape()[axis]), on_host(&pass.batch.starts));
    // SAFETY: the result is dense. A sequence that is skipped keeps these zeros.
    unsafe { pass.stream.zero(attending.out.ptr, attending.out.spec().bytes()) }?;
    for Running { index, past, home, tokens, .. } in pass.batch.running() {
        let start = starts[index] as usize;
        let count = past + tokens.len() - start;
        let mut keys = pools.map(|pool| Matrix::zeros(count, pool.shape()[3]));
        for key in 0..count {
            let [page, place] = pass.batch.place(home, start + key);
            keys.iter_mut().zip(pools).for_each(|(part, pool)| pool.row(&[page, place, 0]).read(part.row_mut(key)));
        }
        let turned = [0, 1].map(|part| {
            let mut turned = Matrix::zeros(pools[part].shape()[3], count);
            turned.transpose_from(&keys[part]);
            turned
        });
        pool::for_each(
            tokens.clone(),
            tokens.len(),
            || (),
            |(), token| {
                let (mut scores, mut sum) = (Matrix::zeros(heads, count), Matrix::zeros(heads, rank));
                for (queries, right) in queries.into_iter().zip(&turned) {
                    pulp::Arch::new().dispatch(Product { sum: &mut scores, left: &load(queries, token), right });
                }
                let seen = count - (tokens.end - 1 - token);
                (0..heads).for_each(|head| softmax(scores.row_mut(head), seen, attending.scale));
                pulp::Arch::new().dispatch(Product { sum: &mut sum, left: &scores, right: &keys[0] });
                (0..heads).for_each(|head| out.row(&[token, head]).write(sum.row(head)));
            },
        )?;
    }
    Ok(())
}

/// Over the first `seen` scores. The rest become zeros.
fn softmax(scores: &mut [f32], seen: usize, scale: f32) {
    let (seen, hidden) = scores.split_at_mut(seen);
    let top = seen.iter().map(|score| score * scale).fold(f32::NEG_INFINITY, f32::max);
    seen.iter_mut().for_each(|score| *score = exp(*score * scale - top));
    let total: f32 = seen.iter().sum();
    seen.iter_mut().for_each(|weight| *weight /= total);
    hidden.fill(0.0);
}
