//! The three signatures under which a binding sees the norm.

use super::{Norm, NormInputs, NormOptions, NormPlan, NormShape};
use crate::op::{Operation, check, form};
use crate::{DType, Result, Stream, View};

fn named<'a>(
    function: &'static str,
    stream: &'a Stream,
    inputs: NormInputs<'a>,
    options: NormOptions,
) -> Result<NormPlan<'a>> {
    NormPlan::checked_by(stream, &inputs, options.route, || NormShape::new(function, stream, &inputs, &options))
}

pub(crate) const MAMBA: Operation = form!(
    Norm, operator "rms_norm", function "rmsnorm_fn", results [out], with backward;
    |call, x: View<'_> = Float[.., M], weight: View<'_> = Float[M], bias: Option<View<'_>> = Float[M],
        z: Option<View<'_>> = Float[.., M], eps: f32, group_size: Option<usize>, norm_before_gate: bool| {
        let options = NormOptions { eps, group_size, norm_before_gate, route: call.route(), ..NormOptions::default() };
        named("rmsnorm_fn", call.stream(), NormInputs { x, weight, bias, z, residual: None }, options)
    }
);

pub(crate) const GATED: Operation = form!(
    Norm, operator "rms_norm_gated", function "rms_norm_gated", results [out], with backward;
    |call, x: View<'_> = Float[.., M], weight: View<'_> = Float[M], bias: Option<View<'_>> = Float[M],
        z as "z" / "g": View<'_> = Float[.., M], eps: f32, sigmoid: bool| {
        // The plan would call it z.
        check::devices(&[("g", Some(&z.raw))], call.stream().device())?;
        check::float("g", &z.raw)?;
        check::shape("g", &z.raw, x.shape(), "it gates x")?;
        let options = NormOptions { eps, sigmoid, route: call.route(), ..NormOptions::default() };
        named("rms_norm_gated", call.stream(), NormInputs { x, weight, bias, z: Some(z), residual: None }, options)
    }
);

pub(crate) const RESIDUAL: Operation = form!(
    Norm, operator "rms_norm_residual", function "rms_norm", with backward;
    |call, x: View<'_> = Float[.., M], weight: View<'_> = Float[M], bias: Option<View<'_>> = Float[M],
        residual: Option<View<'_>> = Float[.., M], eps: f32, zero_centered: bool, residual_in_fp32: bool,
        out_dtype: Option<DType>| {
        let options = NormOptions { eps, zero_centered, residual_in_fp32, out_dtype, route: call.route(), ..NormOptions::default() };
        NormPlan::new(call.stream(), &NormInputs { x, weight, bias, z: None, residual }, &options)
    }
);
