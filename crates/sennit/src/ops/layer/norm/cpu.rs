//! The norm, with one task for each run of rows. `kernels/layer/norm.cuh` gives the formulas and the names.
//!
//! Each pass is `unsafe` on the same terms: its tensors are alive, meet their needs, and overlap nothing if written.
//! A row is read before any of it is written, so a gradient may take an input's place.

use std::ops::Range;

use super::{NormGradients, NormInputs, NormShape, Results};
use crate::Result;
use crate::device::pool;
use crate::op::check::raw;
use crate::ops::cpu::{math::sigmoid, pieces};
use crate::ops::layer::rows::{rounded, silu};
use crate::tensor::{HostRow, HostView, RawView, vectorized};

const LEAST_TASK_ROWS: usize = 32;
/// Bounds the memory of the partial sums.
const MOST_TASKS: usize = 256;

/// A thread's copy of the weights and of one row.
struct Row<'a> {
    shape: &'a NormShape,
    inputs: &'a NormInputs<'a>,
    /// The forward writes the output and the sum, and the backward reads their gradients here.
    results: Results,
    weight: Vec<f32>,
    bias: Vec<f32>,
    /// With the residual added.
    x: Vec<f32>,
    /// The activation of z, and its slope.
    gate: Vec<f32>,
    slope: Vec<f32>,
    /// u, and then `u r`.
    normal: Vec<f32>,
    out: Vec<f32>,
    g: Vec<f32>,
}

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

#[inline(always)]
fn multiply(values: &mut [f32], factors: &[f32]) {
    for (value, factor) in values.iter_mut().zip(factors) {
        *value *= factor;
    }
}

impl<'a> Row<'a> {
    /// # Safety
    /// While it lives, every view that it is given keeps the passes' terms, and no other thread writes its rows.
    unsafe fn new(shape: &'a NormShape, inputs: &'a NormInputs<'a>, results: Results) -> Self {
        let [weight, bias, x, gate, slope, normal, out, g] = std::array::from_fn(|_| vec![0.0; shape.channels]);
        let mut row = Self { shape, inputs, results, weight, bias, x, gate, slope, normal, out, g };
        row.host(inputs.weight.raw, &[]).read(&mut row.weight);
        if shape.options.zero_centered {
            row.weight.iter_mut().for_each(|weight| *weight += 1.0);
        }
        if let Some(&bias) = raw(&inputs.bias) {
            row.host(bias, &[]).read(&mut row.bias);
        }
        row
    }

    fn host(&self, view: RawView, index: &[usize]) -> HostRow {
        // SAFETY: the terms of `new`.
        unsafe { HostView::new(view) }.row(index)
    }

    /// A row of a tensor `[batch, H, M]`.
    fn at(&self, view: RawView, row: usize) -> HostRow {
        self.host(view, &[row / view.shape()[1], row % view.shape()[1]])
    }

    fn write(&self, view: Option<&RawView>, row: usize, values: &[f32]) {
        if let Some(&view) = view {
            self.at(view, row).write(values);
        }
    }

    fn is_gated(&self, first: bool) -> bool {
        self.inputs.z.is_some() && self.shape.options.norm_before_gate != first
    }

    /// Reads a row, and leaves u in `normal`.
    #[inline(always)]
    fn read(&mut self, row: usize) {
        self.at(self.inputs.x.raw, row).read(&mut self.x);
        if let Some(&residual) = raw(&self.inputs.residual) {
            self.at(residual, row).read(&mut self.normal);
            for (x, residual) in self.x.iter_mut().zip(&self.normal) {
                *x = rounded(*x + residual, self.shape.sum_dtype);
            }
        }
        if let Some(&z) = raw(&self.inputs.z) {
            self.at(z, row).read(&mut self.gate);
            let is_sigmoid = self.shape.options.sigmoid;
            for (gate, slope) in self.gate.iter_mut().zip(&mut self.slope) {
                (*gate, *slope) = if is_sigmoid { sigmoid(*gate) } else { silu(*gate) };
            }
        }
        self.normal.copy_from_slice(&self.x);
        if self.is_gated(true) {
            multiply(&mut self.normal, &self.gate);
        }
    }

    /// Returns the group's r.
    #[inline(always)]
    fn normalize(&mut self, group: Range<usize>) -> f32 {
        let u = &mut self.normal[group];
        let r = (mean_product(u, u) + self.shape.options.eps).sqrt().recip();
        for u in u {
            *u *= r;
        }
        r
    }

    /// Leaves `u r w + b` in `normal`.
    #[inline(always)]
    fn apply_weights(&mut self) {
        for ((value, weight), bias) in self.normal.iter_mut().zip(&self.weight).zip(&self.bias) {
            *value = *value * weight + bias;
        }
    }

    #[inline(always)]
    fn forward(&mut self, row: usize) {
        self.read(row);
        for group in pieces(0..self.x.len(), self.shape.group_size) {
            self.normalize(group);
        }
        self.apply_weights();
        self.write_result(self.results.0, row);
        self.write(self.results.1.as_ref(), row, &self.x);
    }

    /// `normal` has its weights.
    #[inline(always)]
    fn write_result(&mut self, out: RawView, row: usize) {
        if self.is_gated(false) {
            multiply(&mut self.normal, &self.gate);
        }
        self.at(out, row).write(&self.normal);
    }

    /// `sums` has the shares of the weight's and the bias's gradients, for each channel.
    #[inline(always)]
    fn backward(&mut self, to: &NormGradients<'_>, row: usize, sums: &mut [[f64; 2]]) {
        self.read(row);
        self.at(self.results.0, row).read(&mut self.out);
        self.g.copy_from_slice(&self.out);
        if self.is_gated(false) {
            multiply(&mut self.g, &self.gate);
        }
        for group in pieces(0..self.x.len(), self.shape.group_size) {
            let r = self.normalize(group.clone());
            let (g, normal) = (&mut self.g[group.clone()], &self.normal[group.clone()]);
            for ((sums, &g), normal) in sums[group.clone()].iter_mut().zip(&*g).zip(normal) {
                *sums = [sums[0] + f64::from(g * normal), sums[1] + f64::from(g)];
            }
            multiply(g, &self.weight[group]);
            let mean = mean_product(g, normal);
            for (g, normal) in g.iter_mut().zip(normal) {
                *g = r * (*g - normal * mean);
            }
        }
        // Now g holds du.
        if to.z.is_some() || to.out.is_some() {
            self.apply_weights();
        }
        if let Some(&dz) = raw(&to.z) {
            let factors = if self.is_gated(true) { [&self.g, &self.x] } else { [&self.out, &self.normal] };
            multiply(&mut self.slope, factors[0]);
            multiply(&mut self.slope, factors[1]);
            self.at(dz, row).write(&self.slope);
        }
        if self.is_gated(true) {
            multiply(&mut self.g, &self.gate);
        }
        if let Some(d_sum) = self.results.1 {
            self.at(d_sum, row).read(&mut self.out);
            self.g.iter_mut().zip(&self.out).for_each(|(g, d_sum)| *g += d_sum);
        }
        self.write(raw(&to.x), row, &self.g);
        self.write(raw(&to.residual), row, &self.g);
        if let Some(&out) = raw(&to.out) {
            self.write_result(out, row);
        }
    }
}

fn tasks(rows: usize) -> impl ExactSizeIterator<Item = Range<usize>> {
    pieces(0..rows, rows.div_ceil(MOST_TASKS).max(LEAST_TASK_ROWS))
}

pub unsafe fn forward(shape: &NormShape, inputs: &NormInputs<'_>, results: Results) -> Result<()> {
    // SAFETY: the caller's promises, and no two tasks share a row.
    let (scratch, rows) = (|| unsafe { Row::new(shape, inputs, results) }, shape.rows);
    pool::for_each(tasks(rows), tasks(rows).len(), scratch, |own, rows| {
        for row in rows {
            vectorized(
                #[inline(always)]
                || own.forward(row),
            );
        }
    })
}

pub unsafe fn backward(
    shape: &NormShape,
    inputs: &NormInputs<'_>,
    results: Results,
    to: &NormGradients<'_>,
) -> Result<()> {
    let (tasks, channels) = (tasks(shape.rows), shape.channels);
    let count = tasks.len();
    let mut parts = vec![[0.0; 2]; count * channels];
    // SAFETY: the caller's promises, and no two tasks share a row.
    let scratch = || unsafe { Row::new(shape, inputs, results) };
    pool::for_each(tasks.zip(parts.chunks_mut(channels)), count, scratch, |own, (rows, sums)| {
        for row in rows {
            vectorized(
                #[inline(always)]
                || own.backward(to, row, sums),
            );
        }
    })?;
    for (plane, total) in [raw(&to.weight), raw(&to.bias)].into_iter().enumerate() {
        let Some(&total) = total else { continue };
        let sum = |channel| parts.iter().skip(channel).step_by(channels).map(|part| part[plane]).sum::<f64>() as f32;
        // SAFETY: the caller's promises, and the tasks are over.
        unsafe { HostView::new(total) }.row(&[]).write(&Vec::from_iter((0..channels).map(sum)));
    }
    Ok(())
}
