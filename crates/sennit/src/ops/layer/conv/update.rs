//! The convolution of new tokens, with states updated in place.

use super::call::{ConvShape, ConvUpdateCall, Weights};
use super::{ConvOptions, cpu, gpu};
use crate::op::stage::{Need, Staging};
use crate::op::{Op, Operation, Updates, Work, check, form, operation, specs};
use crate::ops::layer::rows::MAX_COUNT;
use crate::ops::slots::NullSlot;
use crate::tensor::RawView;
use crate::{Result, Stream, Tensor, View, ViewMut, error::ensure};

operation! {
    /// The convolution of new tokens, for decode. A step on a GPU is one launch. It needs no workspace unless a tensor
    /// is not aligned to its elements, indices have gaps, or weights are fp64.
    pub struct ConvUpdate, plan ConvUpdatePlan, function "causal_conv1d_update", operator "causal_conv1d_update";
    /// New tokens for each of B rows, whose history is in a state.
    inputs ConvUpdateInputs {
        /// `[B, D]` or `[B, D, T]`.
        x: View<'a> = Activation,
        /// W is 2 to 4.
        weight: View<'a> = Float[D, W];
        bias: Option<View<'a>> = Float[D],
        /// int32 or int64. It makes each state a ring, in which token t goes to `(cache_seqlens[i] + t) mod L`.
        cache_seqlens: Option<View<'a>> = Index[batch],
        /// The slot of each row: distinct int32 or int64 indices, where a negative one marks padding, whose output is 0.
        /// Without it row i has slot i.
        conv_state_indices: Option<View<'a>> = Index[batch],
    };
    options ConvOptions;
    /// What an update of a convolution writes.
    outputs ConvUpdateOutputs {
        /// L is at least W - 1. Unless it is a ring, it becomes the last L of itself followed by x.
        conv_state: ViewMut<'a> = Updated[SLOTS, D, L],
        /// In x's shape and dtype.
        out: ViewMut<'a> = Same(x),
    };
}

pub(in super::super) const UPDATE_WITH_NULL: Operation = form!(
    ConvUpdate, operator "causal_conv1d_update_with_null", function "causal_conv1d_update";
    |call, inputs: ConvUpdateInputs<'_>, state: Updates<ConvUpdate>, options: ConvOptions, null_block_id: Option<i64>|
    ConvUpdatePlan::new(call.stream(), &inputs, &options)?.with_null_block_id(null_block_id)
);

/// `[B, D]` as `[B, D, 1]`.
fn with_tokens(view: RawView) -> RawView {
    if view.shape().len() == 2 { view.with_unit_dimension(2) } else { view }
}

impl Op for ConvUpdate {
    type Problem<'a> = (ConvShape, NullSlot);

    fn check(_: &Stream, inputs: &ConvUpdateInputs<'_>, options: &ConvOptions) -> Result<(ConvShape, NullSlot)> {
        let (x, weight) = (inputs.x.shape(), &inputs.weight.raw);
        ensure!(matches!(x.len(), 2 | 3), "x has shape {x:?}: expected [batch, dim] or [batch, dim, tokens]");
        check::shape("weight", weight, &[x[1], weight.shape()[1]], "it holds a filter for each channel of x")?;
        Ok((ConvShape::check(&with_tokens(inputs.x.raw), weight, options.silu)?, NullSlot::NONE))
    }

    fn size(plan: &ConvUpdatePlan<'_>, _batch: &str) -> Option<usize> {
        Some(plan.problem.0.batch)
    }

    fn check_outputs(plan: &ConvUpdatePlan<'_>, outputs: &ConvUpdateOutputs<'_>) -> Result<()> {
        let (ConvShape { batch, channels, width, .. }, shape) = (plan.problem.0, outputs.conv_state.shape());
        let (slots, history) = (shape[0], width - 1);
        ensure!(
            (history..=MAX_COUNT).contains(&shape[2]),
            "conv_state has shape {shape:?}: expected [slots, {channels}, L], with L from {history} to 2^24"
        );
        if let Some(indices) = &plan.inputs.conv_state_indices {
            return check::slots_or_null("conv_state_indices", indices, "conv_state", slots, plan.problem.1.0);
        }
        ensure!(slots >= batch, "conv_state has {slots} slots, but x has a batch of {batch}");
        Ok(())
    }

    unsafe fn forward(plan: &ConvUpdatePlan<'_>, outputs: &ConvUpdateOutputs<'_>, work: Work<'_>) -> Result<()> {
        let ConvUpdateInputs { x, weight, bias, cache_seqlens, conv_state_indices } = &plan.inputs;
        let describe = |staging: &mut Staging<'_>| ConvUpdateCall {
            route: plan.choice().route,
            shape: plan.problem.0,
            weights: Weights::stage(staging, weight, bias),
            x: staging.input(with_tokens(x.raw).transposed(), Need::Any),
            cache_seqlens: cache_seqlens.map(|view| staging.input(view.raw, Need::Flat)),
            slots: conv_state_indices.map(|view| staging.input(view.raw, Need::Flat)),
            null_slot: plan.problem.1.among(conv_state_indices),
            state: outputs.conv_state.raw.transposed(),
            out: staging.output(with_tokens(outputs.out.raw).transposed(), Need::Any),
        };
        // SAFETY: the caller's promises, and staging keeps those that routes rely on.
        unsafe {
            work.run(describe, |call| match plan.stream.properties() {
                _ if x.spec().elements() == 0 => Ok(()),
                Some(device) => gpu::update(plan.stream, device, call),
                None => cpu::update(call),
            })
        }
    }
}

specs!(ConvUpdatePlan {
    /// The output: x's shape and dtype.
    out_spec = out,
});

impl ConvUpdatePlan<'_> {
    /// One more slot that means padding.
    pub fn with_null_block_id(mut self, slot: Option<i64>) -> Result<Self> {
        self.problem.1 = NullSlot::new(slot)?;
        Ok(self)
    }
}

/// Convolves new tokens, and moves them into `conv_state`, as [`ConvUpdateOutputs`] describes. Returns the output.
pub fn conv_update(
    stream: &Stream,
    inputs: &ConvUpdateInputs<'_>,
    options: &ConvOptions,
    mut conv_state: ViewMut<'_>,
) -> Result<Tensor> {
    let plan = ConvUpdatePlan::new(stream, inputs, options)?;
    let mut out = Tensor::empty(stream, plan.out_spec())?;
    plan.run(&mut ConvUpdateOutputs::new(conv_state.view_mut(), out.view_mut()), None)?;
    Ok(out)
}
