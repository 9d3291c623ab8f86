//! The norm, with one task for each run of rows. `kernels/layer/norm.cuh` gives the formulas and the names.
//!
//! Each pass is `unsafe` on the same terms: its tensors are alive, meet their needs, and overlap nothing if written.
//! A row is read before any of it is written, so a gradient may take an input's place.

use super::{NormGradients, NormInputs, NormOutputGradients, NormOutputs, NormShape, Results};
use crate::Result;
use crate::op::check::raw;
use crate::ops::cpu::{math::sigmoid, pieces};
use crate::ops::layer::rows::{multiply, rounded, silu, stacked_row};
use crate::ops::layer::sums::{normalize, pull_back, read_scale, walk_and_total};
use crate::tensor::{HostRow, HostView, RawView};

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

impl<'a> Row<'a> {
    /// # Safety
    /// While it lives, every view that it is given keeps the passes' terms, and no other thread writes its rows.
    unsafe fn new(shape: &'a NormShape, inputs: &'a NormInputs<'a>, results: Results) -> Self {
        let [mut bias, x, gate, slope, normal, out, g] = std::array::from_fn(|_| vec![0.0; shape.channels]);
        // SAFETY: the caller's promise.
        let weight = unsafe {
            raw(&inputs.bias).into_iter().for_each(|&view| HostView::new(view).row(&[]).read(&mut bias));
            read_scale(inputs.weight.raw, shape.options.zero_centered)
        };
        Self { shape, inputs, results, weight, bias, x, gate, slope, normal, out, g }
    }

    fn at(&self, view: RawView, row: usize) -> HostRow {
        // SAFETY: the terms of `new`.
        unsafe { stacked_row(view, row) }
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
            normalize(&mut self.normal[group], self.shape.options.eps);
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

    /// `sums` has the shares of the weight's and the bias's gradients, for each channel or for none.
    #[inline(always)]
    fn backward(&mut self, to: &NormGradients<'_>, row: usize, sums: &mut [[f64; 2]]) {
        self.read(row);
        self.at(self.results.0, row).read(&mut self.out);
        self.g.copy_from_slice(&self.out);
        if self.is_gated(false) {
            multiply(&mut self.g, &self.gate);
        }
        for group in pieces(0..self.x.len(), self.shape.group_size) {
            let r = normalize(&mut self.normal[group.clone()], self.shape.options.eps);
            let (g, normal) = (&mut self.g[group.clone()], &self.normal[group.clone()]);
            for ((sums, &g), normal) in sums.iter_mut().skip(group.start).zip(&*g).zip(normal) {
                *sums = [sums[0] + f64::from(g * normal), sums[1] + f64::from(g)];
            }
            pull_back(g, &self.weight[group], normal, r);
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

pub unsafe fn forward(shape: &NormShape, inputs: &NormInputs<'_>, outputs: &NormOutputs<'_>) -> Result<()> {
    let results = (outputs.out.raw, raw(&outputs.sum).copied());
    // SAFETY: the caller's promises, and no two tasks share a row.
    unsafe {
        walk_and_total(
            shape.rows,
            [None; 2],
            || Row::new(shape, inputs, results),
            #[inline(always)]
            |own, row, _| own.forward(row),
        )
    }
}

pub unsafe fn backward(
    shape: &NormShape,
    inputs: &NormInputs<'_>,
    incoming: &NormOutputGradients<'_>,
    to: &NormGradients<'_>,
) -> Result<()> {
    let results = (incoming.out.raw, raw(&incoming.sum).copied());
    let totals = [&to.weight, &to.bias].map(|view| raw(view).copied());
    // SAFETY: as in the forward.
    unsafe {
        walk_and_total(
            shape.rows,
            totals,
            || Row::new(shape, inputs, results),
            #[inline(always)]
            |own, row, sums| own.backward(to, row, sums),
        )
    }
}
