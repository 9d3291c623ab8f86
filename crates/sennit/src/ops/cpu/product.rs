//! Products with weights on the CPU, summed in fp32. A task takes a band of one weight's rows, and widens it as it goes.

use std::ops::Range;

use gemm_common::Parallelism;

use super::pairs::{self, Dealt};
use crate::Result;
use crate::device::pool;
use crate::ops::cpu::matrix::{dot, padded};
use crate::ops::cpu::pieces;
use crate::tensor::HostView;

/// With up to this many tokens the time goes into reading the weights, so each row is used as soon as it is read.
const FEW_TOKENS: usize = 4;
/// Up to this many, widening bf16 in registers for every few tokens beats widening it once for the gemm crate.
const MOST_DEALT_TOKENS: usize = 32;
const BAND_ROWS: usize = 96;

/// x in fp32, with rows padded to whole vectors.
struct Input {
    values: Vec<f32>,
    tokens: usize,
    pitch: usize,
}

/// `out = x weight^T` for each `[weight, out]`. All are matrices of any float dtype and strides, and x has rows.
pub(crate) fn multiply(x: HostView, products: &[[HostView; 2]]) -> Result<()> {
    let (tokens, pitch) = (x.shape()[0], padded(x.shape()[1]));
    let mut input = Input { values: vec![0.0; tokens * pitch], tokens, pitch };
    input.values.chunks_mut(pitch).enumerate().for_each(|(token, row)| x.row(&[token]).read(row));

    let bands = |weight: HostView| pieces(0..weight.shape()[0], BAND_ROWS);
    let tasks = products.iter().flat_map(|&[weight, out]| bands(weight).map(move |band| (weight, out, band)));
    let count = products.iter().map(|&[weight, _]| bands(weight).len()).sum();
    let is_dealt = tokens <= MOST_DEALT_TOKENS && products.iter().all(|[weight, _]| weight.bf16_pairs().is_some());
    let dealt = is_dealt.then(|| Dealt::new(input.values.chunks(pitch), x.shape()[1] / 2));
    let few = tokens <= FEW_TOKENS || is_dealt;
    let buffers = || (vec![0.0; if few { 1 } else { BAND_ROWS } * pitch], vec![0.0; tokens * BAND_ROWS]);
    pool::for_each(tasks, count, buffers, |(widened, sums), (weight, out, band)| {
        if let Some((dealt, words)) = dealt.as_ref().zip(weight.bf16_pairs()) {
            let weight = &words[band.start * x.shape()[1] / 2..band.end * x.shape()[1] / 2];
            pulp::Arch::new().dispatch(pairs::Product { x: dealt, weight, sums, pitch: BAND_ROWS });
        } else if few {
            pulp::Arch::new().dispatch(RowByRow { input: &input, weight, band: band.clone(), row: widened, sums });
        } else {
            multiply_band(&input, weight, band.clone(), widened, sums);
        }
        sums.chunks(BAND_ROWS).enumerate().for_each(|(token, sums)| out.row(&[token]).part(band.clone()).write(sums));
    })
}

struct RowByRow<'a> {
    input: &'a Input,
    weight: HostView,
    band: Range<usize>,
    row: &'a mut [f32],
    sums: &'a mut [f32],
}

impl pulp::WithSimd for RowByRow<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: pulp::Simd>(self, simd: S) {
        for (i, row) in self.band.enumerate() {
            self.weight.row(&[row]).read(self.row);
            for (token, x) in self.input.values.chunks(self.input.pitch).enumerate() {
                self.sums[token * BAND_ROWS + i] = dot(simd, self.row, x);
            }
        }
    }
}

fn multiply_band(input: &Input, weight: HostView, band: Range<usize>, widened: &mut [f32], sums: &mut [f32]) {
    let (rows, tokens, columns, pitch) = (band.len(), input.tokens, weight.shape()[1], input.pitch as isize);
    let [across, down] = if weight.is_column_major() {
        let parts = (0..columns).zip(widened.chunks_mut(BAND_ROWS));
        parts.for_each(|(column, values)| weight.transposed().row(&[column]).part(band.clone()).read(values));
        [BAND_ROWS as isize, 1]
    } else {
        band.zip(widened.chunks_mut(input.pitch)).for_each(|(row, values)| weight.row(&[row]).read(values));
        [1, pitch]
    };
    let (sums, band, x, gemm) =
        (sums.as_mut_ptr(), widened.as_ptr(), input.values.as_ptr(), gemm_f32::gemm::f32::get_gemm_fn());
    // SAFETY: this is sums [rows, tokens] = band [rows, columns] x [columns, tokens]. Each matrix is followed by the
    // distances between its columns and between its rows, and these keep it within its buffer.
    unsafe {
        gemm(
            rows,
            tokens,
            columns,
            sums,
            BAND_ROWS as isize,
            1,
            false,
            band,
            across,
            down,
            x,
            pitch,
            1,
            0.0,
            1.0,
            false,
            false,
            false,
            Parallelism::None,
        );
    }
}
