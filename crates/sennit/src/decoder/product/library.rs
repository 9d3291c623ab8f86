//! Projections from a library's matrix products and the public operations, for any size, dtype and device.
//!
//! The unsafe functions ask for the promises of [`crate::decoder::pass`].

use super::Finish;
use crate::decoder::batch::in_rows;
use crate::decoder::convolution::floats;
use crate::decoder::{Linear, Lora, Norm, Pass};
use crate::kernels::decoder::ROW_THREADS;
use crate::kernels::decoder::product::{AdjustParams, PadParams};
use crate::kernels::{DECODER_ADJUST, DECODER_PAD};
use crate::ops::experts::{LinearInputs, LinearOptions, LinearOutputs, LinearPlan};
use crate::ops::layer::project::{self, Projection};
use crate::ops::layer::{Activation, GluInputs, GluOptions, GluPlan, NormOptions, dense_norm};
use crate::ops::params::dense_array;
use crate::tensor::{HostView, RawView};
use crate::{DType, DevicePtr, Result, Route, TensorSpec, View, ViewMut};

impl Pass<'_> {
    /// The workspace of a matrix product.
    pub(crate) fn library_space(&mut self) -> DevicePtr {
        self.take(TensorSpec::of(DType::U8, &[project::workspace_bytes(self.stream)])).ptr
    }

    /// `out = activation(x) y`.
    pub(crate) unsafe fn glu(
        &mut self,
        activation: Activation,
        x: RawView,
        y: Option<RawView>,
        out: RawView,
    ) -> Result<()> {
        let (mut inputs, mut out) = (GluInputs::new(View::new(x)), ViewMut::new(out));
        inputs.y = y.map(View::new);
        let plan = GluPlan::new(self.stream, &inputs, &GluOptions { activation, route: self.forced })?;
        self.lend(plan.forward_workspace_bytes(&out)?, |workspace| plan.forward(&mut out, workspace))
    }
}

/// The view, or a copy of it that is dense and has the pass's dtype.
pub(crate) unsafe fn staged(pass: &mut Pass<'_>, view: RawView) -> Result<RawView> {
    if view.is_dense() && view.dtype() == pass.dtype {
        return Ok(view);
    }
    let copy = pass.take(view.spec().with_dtype(pass.dtype));
    // SAFETY: the caller's promise.
    unsafe { pass.copy(view, copy) }.map(|()| copy)
}

pub(super) unsafe fn normalize(pass: &mut Pass<'_>, x: RawView, norm: &Norm<'_>, out: RawView) -> Result<()> {
    let options = NormOptions { eps: norm.eps, zero_centered: norm.zero_centered, ..NormOptions::default() };
    // SAFETY: the caller's promise.
    pass.scoped(|pass| unsafe {
        let x = staged(pass, x)?;
        if pass.is_real() { dense_norm(pass.stream, [x, norm.weight.raw, out], &options) } else { Ok(()) }
    })
}

unsafe fn project(pass: &mut Pass<'_>, x: RawView, projections: &[Projection<'_>]) -> Result<()> {
    let workspace = pass.scoped(Pass::library_space);
    // SAFETY: the caller's promise.
    if pass.is_real() { unsafe { project::forward(pass.stream, x, projections, workspace) } } else { Ok(()) }
}

pub(super) unsafe fn multiply(
    pass: &mut Pass<'_>,
    x: RawView,
    linears: &[&Linear<'_>],
    outs: &[RawView],
    finish: Finish,
) -> Result<()> {
    let result = |(index, linear): (usize, &&Linear<'_>)| {
        if finish == Finish::Plain { outs[index] } else { pass.rows(linear.rows()) }
    };
    let results = Vec::from_iter(linears.iter().enumerate().map(result));
    // SAFETY: the caller's promise.
    unsafe {
        let (x, all) = (staged(pass, x)?, linears.iter().zip(results.iter().copied()));
        if pass.is_invariant() {
            for (linear, result) in all {
                pass.scoped(|pass| in_order(pass, x, linear, result))?;
            }
        } else {
            project(pass, x, &Vec::from_iter(all.clone().map(|(linear, result)| (linear.weight, result))))?;
            for (linear, result) in all.filter(|(it, _)| it.bias.is_some() || it.lora.is_some()) {
                pass.scoped(|pass| adjust(pass, x, linear, result))?;
            }
        }
        match finish {
            Finish::Plain => Ok(()),
            Finish::Added | Finish::Parts => pass.accumulate(results[0], outs[0]),
            Finish::Gated => pass.glu(Activation::Silu, results[0], Some(results[1]), outs[0]),
            Finish::Squared => pass.glu(Activation::SquaredRelu, results[0], None, outs[0]),
        }
    }
}

/// A whole projection by the operation that the training forward has in batch-invariant mode. `out` may be fp32.
unsafe fn in_order(pass: &mut Pass<'_>, x: RawView, linear: &Linear<'_>, out: RawView) -> Result<()> {
    let mut inputs = LinearInputs { bias: linear.bias, ..LinearInputs::new(View::new(x), linear.weight) };
    if let Some(lora) = &linear.lora {
        // SAFETY: the caller's promise.
        unsafe {
            let rank = lora.rank().next_multiple_of(8);
            let (a, low) = (padded(pass, lora.a, [rank, x.shape()[1]], 1.0)?, pass.rows(rank));
            in_order(pass, x, &Linear::new(a), low)?;
            inputs.low = Some(View::new(low));
            inputs.adapter = Some(padded(pass, lora.b, [linear.rows(), rank], lora.scale)?);
        }
    }
    let plan =
        LinearPlan::new(pass.stream, &inputs, &LinearOptions { wide: out.dtype() == DType::F32, route: pass.forced })?;
    let mut outputs = LinearOutputs::new(ViewMut::new(out));
    pass.lend(plan.workspace_bytes(&outputs)?, |workspace| plan.run(&mut outputs, workspace))
}

/// `scale matrix` in the pass's dtype, with zeros up to this shape.
unsafe fn padded(pass: &mut Pass<'_>, matrix: View<'_>, shape: [usize; 2], scale: f32) -> Result<View<'static>> {
    let (out, [rows, columns]) =
        (pass.take(TensorSpec::of(pass.dtype, &shape)), [0, 1].map(|axis| matrix.shape()[axis]));
    if pass.route == Route::Cpu && pass.is_real() {
        let mut values = vec![0.0; shape[0] * shape[1]];
        for (to, from) in values.chunks_mut(shape[1]).zip(floats(&matrix).chunks(columns)) {
            to.iter_mut().zip(from).for_each(|(to, from)| *to = from * scale);
        }
        // SAFETY: the caller's promise.
        unsafe { HostView::new(out) }.flat().write(&values);
        return Ok(View::new(out));
    }
    let params = PadParams {
        matrix: dense_array(&Some(matrix.raw)),
        out: out.ptr,
        rows: rows as i32,
        columns: columns as i32,
        width: shape[1] as i32,
        scale,
        dtype: pass.dtype.tag(),
    };
    let launch = in_rows(shape[0], shape[1].div_ceil(ROW_THREADS as usize));
    // SAFETY: the caller's promise.
    unsafe { pass.launch_in_turn(&DECODER_PAD, launch, &params) }.map(|()| View::new(out))
}

/// `b (a x)`.
unsafe fn adapt(pass: &mut Pass<'_>, x: RawView, lora: &Lora<'_>) -> Result<RawView> {
    // SAFETY: the caller's promise.
    [lora.a, lora.b].into_iter().try_fold(x, |x, weight| unsafe {
        let (weight, out) = (View::new(staged(pass, weight.raw)?), pass.rows(weight.shape()[0]));
        project(pass, x, &[(weight, out)]).map(|()| out)
    })
}

/// Adds the bias and the adapter's term to `out`.
unsafe fn adjust(pass: &mut Pass<'_>, x: RawView, linear: &Linear<'_>, out: RawView) -> Result<()> {
    // SAFETY: the caller's promise.
    let term = linear.lora.as_ref().map(|lora| unsafe { adapt(pass, x, lora) }).transpose()?;
    let (scale, columns) = (linear.lora.map_or(0.0, |lora| lora.scale), linear.rows());
    if pass.route != Route::Cpu || !pass.is_real() {
        let (bias, term, dtype) =
            (dense_array(&linear.bias.map(|bias| bias.raw)), RawView::ptr_or_null(&term), pass.dtype.tag());
        let params = AdjustParams { out: out.ptr, bias, term, scale, columns: columns as i32, dtype };
        // SAFETY: the caller's promise.
        return unsafe {
            pass.launch_in_turn(&DECODER_ADJUST, in_rows(pass.tokens, columns.div_ceil(ROW_THREADS as usize)), &params)
        };
    }
    // SAFETY: the caller's promise.
    let (out, term) = unsafe { (HostView::new(out), term.map(|term| HostView::new(term))) };
    let [mut sums, mut terms, zeros] = [0; 3].map(|_| vec![0.0; columns]);
    let bias = linear.bias.as_ref().map_or(zeros, floats);
    for token in 0..pass.tokens {
        out.row(&[token]).read(&mut sums);
        term.inspect(|term| term.row(&[token]).read(&mut terms));
        sums.iter_mut().zip(bias.iter().zip(&terms)).for_each(|(sum, (bias, term))| *sum += bias + scale * term);
        out.row(&[token]).write(&sums);
    }
    Ok(())
}
