//! A task takes a row, and holds it in fp32. `kernels/head/logits.cuh` gives the formulas.

use super::{Pass, Rows};
use crate::Result;
use crate::device::pool;
use crate::kernels::head::{HEAVY_SHARE, MOST_CORRECTION};
use crate::ops::cpu::math::{FORGET, exp, tanh};
use crate::tensor::{HostView, RawView, vectorized};

const LANES: usize = 16;

/// Folds `term` of the values in lanes, so that it vectorises.
#[inline(always)]
fn fold(values: &[f32], start: f32, term: impl Fn(f32) -> f32, join: impl Fn(f32, f32) -> f32) -> f32 {
    let (mut lanes, runs) = ([start; LANES], values.chunks_exact(LANES));
    let rest = runs.remainder().iter().fold(start, |total, &x| join(total, term(x)));
    for run in runs {
        for (lane, &x) in lanes.iter_mut().zip(run) {
            *lane = join(*lane, term(x));
        }
    }
    lanes.into_iter().fold(rest, join)
}

#[inline(always)]
fn sum(values: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    let mut total = 0.0;
    for part in values.chunks(64 * LANES) {
        total += f64::from(fold(part, 0.0, &term, |a, b| a + b));
    }
    total as f32
}

/// It passes over NaN.
#[inline(always)]
fn largest(values: &[f32]) -> f32 {
    fold(values, f32::NEG_INFINITY, |x| x, |a, b| if b > a { b } else { a })
}

/// The value and the slope.
#[inline(always)]
fn capped(logit: f32, cap: f32) -> (f32, f32) {
    let unit = tanh(logit / cap);
    (unit * cap, 1.0 - unit * unit)
}

/// `[z, e, slopes]` are as long as a row. z holds the logits, and then the gradient if `upstream` is given.
/// `exact` gives a class's logit before it was rounded. Returns the statistics in the order of the outputs.
#[inline(always)]
fn run_row(
    rows: &Rows,
    all_sums: bool,
    y: usize,
    upstream: Option<[f32; 2]>,
    exact: Option<impl FnMut(usize) -> f32>,
    buffers: &mut [Vec<f32>; 3],
) -> [f32; 5] {
    let ([z, e, slopes], classes) = (buffers, rows.classes as f32);
    let (scale, smoothing) = (rows.options.temperature.recip(), rows.options.label_smoothing);
    if let Some(cap) = rows.options.softcap {
        for (z, slope) in z.iter_mut().zip(&mut *slopes) {
            (*z, *slope) = capped(*z, cap);
        }
    }
    z.iter_mut().for_each(|z| *z *= scale);
    let mean = if all_sums { sum(z, |z| z) / classes } else { 0.0 };
    let (before, after) = (largest(&z[..y]), largest(&z[y + 1..]));
    let (mut top, is_top1) = (before.max(after), z[y] > before && z[y] >= after);
    if let Some(mut exact) = exact {
        let others = sum(&z[..y], |z| exp(z - top)) + sum(&z[y + 1..], |z| exp(z - top));
        let bar = top + (others / HEAVY_SHARE as f32).ln();
        for class in 0..z.len() {
            if class == y || z[class] > bar {
                let logit = exact(class);
                let (score, slope) = rows.options.softcap.map_or((logit, 1.0), |cap| capped(logit, cap));
                if (score * scale - z[class]).abs() <= MOST_CORRECTION as f32 {
                    (z[class], slopes[class]) = (score * scale, slope);
                }
            }
        }
        top = largest(z);
    }
    let (own, top) = (z[y], top.max(z[y]));
    for (z, e) in z.iter_mut().zip(&mut *e) {
        *e = exp(*z - top);
        *z = (*z - top).max(FORGET);
    }

    let others = sum(&e[..y], |e| e) + sum(&e[y + 1..], |e| e);
    let share = (others + e[y]).recip();
    let log_sum = if own == top { others.ln_1p() } else { (others + e[y]).ln() };
    let (mut entropy, mut squares, mut gap) = (0.0, 0.0, own - top);
    if all_sums {
        z.iter_mut().zip(&*e).for_each(|(z, e)| *z *= e);
        (entropy, squares) = (log_sum - sum(z, |moment| moment) * share, sum(e, |e| e * e).ln() - 2.0 * log_sum);
    }
    if smoothing != 0.0 {
        gap = (1.0 - smoothing) * gap + smoothing * (mean - top);
    }

    if let Some([d_log_prob, d_entropy]) = upstream {
        let (d_log_prob, factor) = (d_log_prob * rows.sign() * scale, -d_entropy * scale * share);
        let (even, offset) = (d_log_prob * smoothing / classes, entropy - log_sum);
        let of_entropy = |moment: f32, e: f32| factor * (moment + e * offset);
        let at_target = d_log_prob * (others * share - smoothing) + even + of_entropy(z[y], e[y]);
        for ((z, &e), slope) in z.iter_mut().zip(&*e).zip(&*slopes) {
            *z = (even - d_log_prob * share * e + of_entropy(*z, e)) * slope;
        }
        z[y] = at_target * slopes[y];
    }
    [rows.sign() * (gap - log_sum), entropy, f32::from(is_top1), mean, squares]
}

pub(super) unsafe fn run(rows: &Rows, pass: &Pass) -> Result<()> {
    let (all_sums, inner) = (pass.needs_all_sums(rows), pass.logits.shape()[1]);
    // SAFETY: the caller's promises, and each row has one task.
    let host = |view: RawView| unsafe { HostView::new(view) };
    // Without a cap the slopes stay 1.
    let width = pass.operands.map_or(0, |[_, weight]| weight.shape()[1]);
    let buffers = || ([(); 3].map(|()| vec![1.0; rows.classes]), [(); 2].map(|()| vec![0.0; width]));
    pool::for_each(0..rows.count, rows.count, buffers, |(buffers, [x, w]), row| {
        let (place, target) = ([row / inner, row % inner], host(pass.target).flat().index(row));
        let mut statistics = [0.0; 5];
        if rows.options.ignore_index == Some(target) {
            buffers[0].fill(0.0);
        } else {
            let upstream = [pass.d_log_probs, pass.d_entropy].map(|d| d.map_or(0.0, |d| host(d).flat().get(row)));
            host(pass.logits).row(&place).read(&mut buffers[0]);
            let exact = pass.operands.map(|[hidden, weight]| {
                host(hidden).row(&place).read(x);
                move |class: usize| {
                    host(weight).row(&[class]).read(w);
                    w.iter_mut().zip(&*x).for_each(|(w, x)| *w *= x);
                    sum(w, |product| product) + pass.bias.map_or(0.0, |bias| host(bias).flat().get(class))
                }
            });
            vectorized(
                #[inline(always)]
                || {
                    statistics =
                        run_row(rows, all_sums, target as usize, pass.gradient.map(|_| upstream), exact, buffers)
                },
            );
        }
        if let Some(gradient) = pass.gradient {
            host(gradient).row(&place).write(&buffers[0]);
        }
        for (view, value) in pass.statistics.into_iter().zip(statistics) {
            match view {
                Some(view) if view.dtype().is_float() => host(view).flat().set(row, value),
                // SAFETY: `is_top1` is dense int32 with an element for each row.
                Some(view) => unsafe { view.ptr.as_ptr::<i32>().add(row).write(value as i32) },
                None => {}
            }
        }
    })
}
