//! KDA's gate by itself, for models that do not leave it to the scan.

mod cpu;
mod gpu;

use super::rowwise::{CpuRoute, GpuRoute, Rows, Rowwise};
use crate::{Result, View, ViewMut, error::ensure, op::operation};

operation! {
    /// A log decay for each channel: `-exp(a_log) softplus(g + dt_bias)`, or with a lower bound
    /// `lower_bound sigmoid(exp(a_log) (g + dt_bias))`.
    pub struct Decay, plan DecayPlan, function "fused_kda_gate", operator "kda_gate";
    /// What a gate reads. Each tensor has a float dtype of its own, and any strides.
    inputs DecayInputs {
        g: View<'a> = Float[.., M];
        /// Zeros without it.
        a_log: Option<View<'a>> = Float[M],
        /// Zeros without it.
        dt_bias: Option<View<'a>> = Float[M],
    };
    /// The options of a gate.
    options DecayOptions {
        /// It is negative.
        lower_bound: Option<f32> = None,
    };
    outputs ViewMut(out: ViewMut<'_> = F32[.., M]);
    incoming View(d_out: View<'_> = GradientOf(out));
    gradients DecayGradients, DecayBackward {
        g = GradientOf(g); a_log = WideGradientOf(a_log), dt_bias = WideGradientOf(dt_bias),
    };
}

// SAFETY: the routes take any rows and weights.
unsafe impl Rowwise for Decay {
    const GPU: GpuRoute<Self> = (gpu::forward, gpu::scratch_bytes, gpu::backward);
    const CPU: CpuRoute<Self> = (cpu::forward, cpu::backward);

    fn check(_: &DecayInputs<'_>, rows: &mut Rows<DecayOptions>) -> Result<()> {
        let Some(bound) = rows.options.lower_bound else { return Ok(()) };
        ensure!(bound.is_finite() && bound < 0.0, "lower_bound is {bound}: expected a finite negative number");
        Ok(())
    }
}
