//! What the CPU routes with an RMS norm share. `kernels/layer/team.cuh` gives the formulas and the names.

use super::rows::multiply;
use crate::Result;
use crate::device::pool;
use crate::ops::cpu::pieces;
use crate::tensor::{HostView, RawView, vectorized};

const LEAST_TASK_ROWS: usize = 32;
/// Bounds the memory of the partial sums.
const MOST_TASKS: usize = 256;

/// The mean of `a b`, with sums side by side so that it vectorises.
#[inline(always)]
fn mean_product(a: &[f32], b: &[f32]) -> f32 {
    let mut sums = [0.0; 16];
    for (a, b) in a.chunks(sums.len()).zip(b.chunks(sums.len())) {
        for ((sum, a), b) in sums.iter_mut().zip(a).zip(b) {
            *sum += f64::from(a * b);
        }
    }
    (sums.iter().sum::<f64>() / a.len() as f64) as f32
}

/// Turns u into `u r`, and returns r.
#[inline(always)]
pub(super) fn normalize(u: &mut [f32], eps: f32) -> f32 {
    let r = (mean_product(u, u) + eps).sqrt().recip();
    for u in u {
        *u *= r;
    }
    r
}

/// Turns g into du. `normal` is `u r`.
#[inline(always)]
pub(super) fn pull_back(g: &mut [f32], weight: &[f32], normal: &[f32], r: f32) {
    multiply(g, weight);
    let mean = mean_product(g, normal);
    for (g, normal) in g.iter_mut().zip(normal) {
        *g = r * (*g - normal * mean);
    }
}

/// A norm's weight, with the 1 that a zero-centred one lacks.
///
/// # Safety
/// It is alive on the host, and aligned.
pub(super) unsafe fn read_scale(weight: RawView, zero_centered: bool) -> Vec<f32> {
    let mut scale = vec![0.0; weight.shape()[0]];
    // SAFETY: the caller's promise.
    unsafe { HostView::new(weight) }.row(&[]).read(&mut scale);
    if zero_centered {
        scale.iter_mut().for_each(|each| *each += 1.0);
    }
    scale
}

/// Calls `work` for each row, with a thread's `scratch` and its task's sums, and adds those up in a fixed order. They
/// have a pair for each channel of the `totals`, or are empty if neither is wanted.
///
/// # Safety
/// The totals are alive on the host, aligned, and may be written.
pub(super) unsafe fn walk_and_total<Scratch>(
    rows: usize,
    totals: [Option<RawView>; 2],
    scratch: impl Fn() -> Scratch + Sync,
    work: impl Fn(&mut Scratch, usize, &mut [[f64; 2]]) + Sync,
) -> Result<()> {
    let tasks = pieces(0..rows, rows.div_ceil(MOST_TASKS).max(LEAST_TASK_ROWS));
    let (count, channels) = (tasks.len(), totals[0].or(totals[1]).map_or(0, |total| total.shape()[0]));
    let mut parts = vec![vec![[0.0; 2]; channels]; count];
    pool::for_each(tasks.zip(&mut parts), count, scratch, |own, (rows, sums)| {
        for row in rows {
            vectorized(
                #[inline(always)]
                || work(own, row, sums),
            );
        }
    })?;
    for (plane, total) in totals.into_iter().enumerate() {
        let Some(total) = total else { continue };
        let sum = |channel: usize| parts.iter().map(|part| part[channel][plane]).sum::<f64>() as f32;
        // SAFETY: the caller's promises, and the tasks are over.
        unsafe { HostView::new(total) }.row(&[]).write(&Vec::from_iter((0..channels).map(sum)));
    }
    Ok(())
}
