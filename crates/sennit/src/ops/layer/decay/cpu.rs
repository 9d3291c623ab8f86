//! A task takes some rows.

use super::{DecayGradients, DecayInputs, DecayOptions, Rows};
use crate::op::check::raw;
use crate::ops::cpu::math::{sigmoid, softplus};
use crate::ops::layer::rows::stacked_row;
use crate::ops::layer::sums::{read_scale, walk_and_total};
use crate::tensor::RawView;
use crate::{Result, View, ViewMut};

/// The log decay, and its slopes along x and along `a_log`.
#[inline(always)]
fn gate(x: f32, rate: f32, lower_bound: Option<f32>) -> [f32; 3] {
    let Some(bound) = lower_bound else {
        let value = -rate * softplus(x);
        return [value, -rate * sigmoid(x).0, value];
    };
    let (unit, slope) = sigmoid(rate * x);
    let slope = bound * rate * slope;
    [bound * unit, slope, if slope == 0.0 { 0.0 } else { slope * x }]
}

/// Writes the log decays to `target`, or with `d_out` the gradient of g.
///
/// # Safety
/// The views are alive on the host and aligned, and those that are written overlap nothing.
unsafe fn run(
    shape: &Rows<DecayOptions>,
    inputs: &DecayInputs<'_>,
    d_out: Option<RawView>,
    target: Option<RawView>,
    totals: [Option<RawView>; 2],
) -> Result<()> {
    let zeros = || vec![0.0; shape.channels];
    // SAFETY: the caller's promises.
    let weight = |view: Option<View>| view.map_or_else(zeros, |view| unsafe { read_scale(view.raw, false) });
    let (rates, biases) = (Vec::from_iter(weight(inputs.a_log).into_iter().map(f32::exp)), weight(inputs.dt_bias));
    let work = |[x, incoming]: &mut [Vec<f32>; 2], row: usize, sums: &mut [[f64; 2]]| {
        // SAFETY: the caller's promises, and each row has one task.
        let row_of = |view: RawView| unsafe { stacked_row(view, row) };
        row_of(inputs.g.raw).read(x);
        d_out.into_iter().for_each(|view| row_of(view).read(incoming));
        for (i, x) in x.iter_mut().enumerate() {
            let [value, slope, a_log_slope] = gate(*x + biases[i], rates[i], shape.options.lower_bound);
            *x = if d_out.is_some() { incoming[i] * slope } else { value };
            if let Some([d_a_log, d_bias]) = sums.get_mut(i) {
                *d_a_log += f64::from(incoming[i] * a_log_slope);
                *d_bias += f64::from(*x);
            }
        }
        target.into_iter().for_each(|view| row_of(view).write(x));
    };
    // SAFETY: the caller's promises.
    unsafe { walk_and_total(shape.count, totals, || [zeros(), zeros()], work) }
}

pub unsafe fn forward(shape: &Rows<DecayOptions>, inputs: &DecayInputs<'_>, out: &ViewMut<'_>) -> Result<()> {
    // SAFETY: the caller's promises.
    unsafe { run(shape, inputs, None, Some(out.raw), [None; 2]) }
}

pub unsafe fn backward(
    shape: &Rows<DecayOptions>,
    inputs: &DecayInputs,
    d_out: &View,
    to: &DecayGradients,
) -> Result<()> {
    let [dg, totals @ ..] = [&to.g, &to.a_log, &to.dt_bias].map(|view| raw(view).copied());
    // SAFETY: the caller's promises.
    unsafe { run(shape, inputs, Some(d_out.raw), dg, totals) }
}
