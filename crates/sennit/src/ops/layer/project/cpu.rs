//! Projections on the CPU, summed in fp32. A task takes a band of one weight's rows, and widens it as it goes.

use std::ops::Range;

use gemm_common::Parallelism;

use super::Projection;
use crate::Result;
use crate::device::pool;
use crate::ops::cpu::matrix::{dot, padded};
use crate::ops::cpu::pieces;
use crate::tensor::{HostView, RawView};

/// With up to this many tokens the time goes into reading the weights, so each row is used as soon as it is read.
const FEW_TOKENS: usize = 4;
const BAND_ROWS: usize = 96;

/// x in fp32, with rows padded to whole vectors.
struct Input {
    values: Vec<f32>,
    tokens: usize,
    pitch: usize,
}

pub(super) unsafe fn forward(x: RawView, projections: &[Projection<'_>]) -> Result<()> {
    let tokens = x.shape()[0];
    // SAFETY: the caller's promise, and each band of an output has one task.
    let as_matrix =
        |view: RawView, rows| unsafe { HostView::new(view.reshaped(&[rows, view.spec().elements() / rows])) };
    let x = as_matrix(x, tokens);
    let pitch = padded(x.shape()[1]);
    let mut input = Input { values: vec![0.0; tokens * pitch], tokens, pitch };
    input.values.chunks_mut(pitch).enumerate().for_each(|(token, row)| x.row(&[token]).read(row));

    let tasks = projections.iter().flat_map(|&(weight, out)| {
        let rows = weight.shape()[0];
        let (weight, out) = (as_matrix(weight.raw, rows), as_matrix(out, tokens));
        pieces(0..rows, BAND_ROWS).map(move |band| (weight, out, band))
    });
    let count = projections.iter().map(|(weight, _)| weight.shape()[0].div_ceil(BAND_ROWS)).sum();
    let few = tokens <= FEW_TOKENS;
    let buffers = || (vec![0.0; if few { 1 } else { BAND_ROWS } * pitch], vec![0.0; tokens * BAND_ROWS]);
    pool::for_each(tasks, count, buffers, |(widened, sums), (weight, out, band)| {
        if few {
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
    band.zip(widened.chunks_mut(input.pitch)).for_each(|(row, values)| weight.row(&[row]).read(values));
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
            1,
            pitch,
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
