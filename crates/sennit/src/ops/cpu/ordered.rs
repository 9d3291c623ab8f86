//! Products with weights on the CPU whose order of summation depends on the widths alone.
//!
//! Each lane of a vector sums its own columns in order, in fp32, and the lanes are added last. Tiles only share loads.

use std::ops::Range;

use pulp::Simd;

use super::matrix::{Matrix, padded};
use super::pieces;
use crate::Result;
use crate::device::pool;
use crate::tensor::HostView;

/// A task's rows of the weight, and its tokens.
const BAND_ROWS: usize = 32;
const BAND_TOKENS: usize = 256;
/// The rows of a weight that share each load of a token.
const ROWS: usize = 4;

/// `out = sum(x weight^T) + bias` over the terms `[x, weight]`. All have any float dtype and strides.
pub(crate) fn multiply(terms: &[[HostView; 2]], bias: Option<HostView>, out: HostView) -> Result<()> {
    let (tokens, rows) = (out.shape()[0], out.shape()[1]);
    let width = terms.iter().map(|[x, _]| padded(x.shape()[1])).sum::<usize>().max(1);
    // The terms lie side by side, each from a whole line on.
    let widen = |into: &mut Matrix, factor: usize, rows: Range<usize>| {
        for (place, row) in rows.enumerate() {
            terms.iter().fold(0, |start, term| {
                let columns = term[factor].shape()[1];
                term[factor].row(&[row]).read(&mut into.row_mut(place)[start..start + columns]);
                start + padded(columns)
            });
        }
    };
    let mut x = Matrix::zeros(tokens, width);
    widen(&mut x, 0, 0..tokens);
    let mut biases = vec![0.0; if bias.is_some() { rows } else { 0 }];
    bias.into_iter().for_each(|bias| bias.row(&[]).read(&mut biases));

    let tasks =
        pieces(0..tokens, BAND_TOKENS).flat_map(|own| pieces(0..rows, BAND_ROWS).map(move |band| (own.clone(), band)));
    let count = tokens.div_ceil(BAND_TOKENS) * rows.div_ceil(BAND_ROWS);
    let buffers = || (Matrix::zeros(BAND_ROWS, width), vec![[0.0; BAND_ROWS]; tokens.min(BAND_TOKENS)]);
    pool::for_each(tasks, count, buffers, |(weight, sums), (own, band)| {
        widen(weight, 1, band.clone());
        pulp::Arch::new().dispatch(Band { x: &x, tokens: own.clone(), weight, rows: band.len(), sums });
        for (token, sums) in own.zip(sums) {
            sums.iter_mut().zip(biases.iter().skip(band.start)).for_each(|(sum, bias)| *sum += bias);
            out.row(&[token]).part(band.clone()).write(sums);
        }
    })
}

struct Band<'a> {
    x: &'a Matrix,
    tokens: Range<usize>,
    weight: &'a Matrix,
    rows: usize,
    sums: &'a mut [[f32; BAND_ROWS]],
}

impl pulp::WithSimd for Band<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) {
        let mut token = 0;
        while token < self.tokens.len() {
            token += match self.tokens.len() - token {
                4.. if S::REGISTER_COUNT >= 32 => self.tiles::<S, 4>(simd, token),
                2.. => self.tiles::<S, 2>(simd, token),
                _ => self.tiles::<S, 1>(simd, token),
            };
        }
    }
}

impl Band<'_> {
    /// Returns `TOKENS`.
    #[inline(always)]
    fn tiles<S: Simd, const TOKENS: usize>(&mut self, simd: S, first: usize) -> usize {
        let width = self.x.width::<S>();
        let x: [_; TOKENS] =
            std::array::from_fn(|i| &S::as_simd_f32s(self.x.row(self.tokens.start + first + i)).0[..width]);
        for row in (0..self.rows).step_by(ROWS) {
            let weight: [_; ROWS] = std::array::from_fn(|i| &S::as_simd_f32s(self.weight.row(row + i)).0[..width]);
            let mut sums = [[simd.splat_f32s(0.0); ROWS]; TOKENS];
            for at in 0..width {
                for (sums, x) in sums.iter_mut().zip(x) {
                    for (sum, weight) in sums.iter_mut().zip(weight) {
                        *sum = simd.mul_add_e_f32s(weight[at], x[at], *sum);
                    }
                }
            }
            for (token, sums) in sums.into_iter().enumerate() {
                for (i, sum) in sums.into_iter().enumerate() {
                    self.sums[first + token][row + i] = simd.reduce_sum_f32s(sum);
                }
            }
        }
        TOKENS
    }
}
