//! A task takes some short rows, or a part of a long one. `kernels/layer/glu.cuh` gives the formulas.

use std::ops::Range;

use super::Pass;
use crate::Result;
use crate::device::pool;
use crate::kernels::layer::{GLU_SIGMOID, GLU_SILU, GLU_SQUARED, GLU_SQUARED_RELU, GLU_SUM};
use crate::ops::cpu::{math::sigmoid, pieces};
use crate::ops::layer::decoder::TASK;
use crate::ops::layer::rows::{multiply, rounded, silu, stacked_row};
use crate::tensor::{RawView, vectorized};

/// Turns x into its activation.
#[inline(always)]
fn activate(kind: i32, x: &mut [f32], slopes: &mut [f32]) {
    #[inline(always)]
    fn each(x: &mut [f32], slopes: &mut [f32], function: impl Fn(f32) -> (f32, f32)) {
        for (x, slope) in x.iter_mut().zip(slopes) {
            (*x, *slope) = function(*x);
        }
    }
    match kind {
        GLU_SILU => each(x, slopes, silu),
        GLU_SIGMOID => each(x, slopes, sigmoid),
        GLU_SQUARED_RELU => each(x, slopes, |x| if x <= 0.0 { (0.0, 0.0) } else { (x * x, 2.0 * x) }),
        GLU_SQUARED => each(x, slopes, |x| (x, 2.0 * x.sqrt())),
        _ => {}
    }
}

/// Reads all of its elements before it writes any.
#[inline(always)]
unsafe fn run_part(pass: &Pass, row: usize, channels: Range<usize>, buffers: &mut [Vec<f32>; 4]) {
    // SAFETY: the caller's promise.
    let part = |view: RawView| unsafe { stacked_row(view, row) }.part(channels.clone());
    let write = |view: Option<RawView>, values: &[f32]| view.into_iter().for_each(|view| part(view).write(values));
    let [x, y, slopes, d_out] = buffers.each_mut().map(|buffer| &mut buffer[..channels.len()]);
    part(pass.x).read(x);
    match pass.y {
        Some(view) => part(view).read(y),
        None => y.fill(1.0),
    }
    activate(pass.kind, x, slopes);
    if pass.activated.is_some() {
        x.iter_mut().for_each(|x| *x = rounded(*x, pass.x.dtype()));
        write(pass.activated, x);
    }
    let mut out = Some(pass.out);
    if let Some([dx, dy, again]) = pass.to {
        part(pass.out).read(d_out);
        slopes.iter_mut().zip(&*d_out).zip(&*y).for_each(|((slope, d_out), y)| *slope *= d_out * y);
        multiply(d_out, x);
        write(dx, slopes);
        write(dy, d_out);
        out = again;
    }
    if pass.kind == GLU_SUM {
        x.iter_mut().zip(y).for_each(|(x, y)| *x += *y);
    } else {
        multiply(x, y);
    }
    write(out, x);
}

pub(super) unsafe fn run(pass: &Pass) -> Result<()> {
    let (width, elements) = (pass.x.shape()[2].max(1), pass.x.spec().elements());
    let rows = pieces(0..elements / width, TASK.div_ceil(width));
    let count = rows.len() * width.div_ceil(TASK);
    let tasks = rows.flat_map(|rows| pieces(0..width, TASK).map(move |channels| (rows.clone(), channels)));
    let buffers = || [(); 4].map(|()| vec![0.0; TASK.min(width)]);
    pool::for_each(tasks, count, buffers, |buffers, (rows, channels)| {
        for row in rows {
            // SAFETY: the caller's promises, and each element has one task.
            vectorized(
                #[inline(always)]
                || unsafe { run_part(pass, row, channels.clone(), buffers) },
            );
        }
    })
}
