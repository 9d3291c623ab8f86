//! The convolution of new tokens, with states updated in place.

use super::call::{ConvShape, ConvUpdateCall, Weights};
use super::checks::{self, MAX_COUNT};
use super::{ConvOptions, ConvUpdateInputs, ConvUpdateOutputs, cpu, gpu};
use crate::ops::check::{self, Named, raw};
use crate::ops::choose::{self, Forced};
use crate::ops::stage::{Need, Staging};
use crate::tensor::RawView;
use crate::{Choice, Device, Result, Stream, TensorSpec, ViewMut, error::ensure};

impl ConvUpdateInputs<'_> {
    fn named(&self) -> [Named<'_>; 5] {
        [
            ("x", Some(&self.x.raw)),
            ("weight", Some(&self.weight.raw)),
            ("bias", raw(&self.bias)),
            ("cache_seqlens", raw(&self.cache_seqlens)),
            ("conv_state_indices", raw(&self.conv_state_indices)),
        ]
    }
}

/// `[b, dim]` as `[b, dim, 1]`.
fn with_tokens(view: RawView) -> RawView {
    if view.shape().len() == 2 { view.with_unit_dimension(2) } else { view }
}

/// Checked inputs and the route that will convolve new tokens: for decode. There is no backward.
///
/// A step on a GPU is one launch, and allocates nothing on either side.
#[derive(Debug, Clone)]
pub struct ConvUpdatePlan<'a> {
    stream: &'a Stream,
    inputs: ConvUpdateInputs<'a>,
    shape: ConvShape,
    choice: Choice,
}

impl<'a> ConvUpdatePlan<'a> {
    /// Checks the inputs and picks the route.
    pub fn new(stream: &'a Stream, inputs: &ConvUpdateInputs<'a>, options: &ConvOptions) -> Result<Self> {
        let (named @ [.., lengths, slots], x) = (inputs.named(), inputs.x.shape());
        check::devices(&named, stream.device())?;
        ensure!(matches!(x.len(), 2 | 3), "x has shape {x:?}: expected [batch, dim] or [batch, dim, tokens]");
        let shape =
            checks::conv_shape(&with_tokens(inputs.x.raw), &inputs.weight.raw, raw(&inputs.bias), options.silu)?;
        for (name, indices) in [lengths, slots] {
            let Some(indices) = indices else { continue };
            check::indices(name, indices)?;
            check::shape(name, indices, &[shape.batch], "it holds an entry for each row of x")?;
        }
        let choice = choose::route("causal_conv1d_update", stream.properties(), Forced::read(options.route)?, None)?;
        Ok(Self { stream, inputs: *inputs, shape, choice })
    }

    /// The route, and why it was taken.
    pub fn choice(&self) -> Choice {
        self.choice
    }

    /// The output: x's shape and dtype.
    pub fn out_spec(&self) -> TensorSpec {
        self.inputs.x.spec()
    }

    /// The workspace that [`Self::run`] needs for these outputs. It is 0 unless a tensor is not aligned to its
    /// elements, indices have gaps, or weights are fp64.
    pub fn workspace_bytes(&self, outputs: &ConvUpdateOutputs<'_>) -> Result<usize> {
        self.check_shapes(outputs)?;
        Ok(Staging::measure(self.stream, |staging| self.stage(staging, outputs)))
    }

    /// Queues the step.
    pub fn run(&self, outputs: &mut ConvUpdateOutputs<'_>, workspace: Option<ViewMut<'_>>) -> Result<()> {
        self.check_shapes(outputs)?;
        let (stream, ConvUpdateOutputs { conv_state, out }) = (self.stream, &*outputs);
        let written = [("conv_state", Some(&conv_state.raw)), ("out", Some(&out.raw)), ("workspace", raw(&workspace))];
        check::writable(&written, &[&self.inputs.named()], stream.device())?;
        if let Some(indices) = &self.inputs.conv_state_indices {
            check::slots("conv_state_indices", indices, "conv_state", conv_state.shape()[0])?;
        }
        let describe = |staging: &mut Staging<'_>| self.stage(staging, outputs);
        // SAFETY: every view is borrowed, and passed the checks of device, shape and overlap. Staging then keeps the
        // promises that routes rely on.
        unsafe {
            Staging::run(stream, workspace, describe, |call| match stream.device() {
                _ if self.out_spec().elements() == 0 => Ok(()),
                Device::Cuda(_) => gpu::conv::update(stream, call),
                Device::Cpu => cpu::conv::update(call),
            })
        }
    }

    fn check_shapes(&self, ConvUpdateOutputs { conv_state, out }: &ConvUpdateOutputs<'_>) -> Result<()> {
        let ConvShape { batch, channels, width, .. } = self.shape;
        let (shape, history) = (conv_state.shape(), width - 1);
        check::float("conv_state", &conv_state.raw)?;
        ensure!(
            matches!(*shape, [_, dim, length] if dim == channels && (history..=MAX_COUNT).contains(&length)),
            "conv_state has shape {shape:?}: expected [slots, {channels}, L], with L from {history} to 2^24"
        );
        ensure!(
            self.inputs.conv_state_indices.is_some() || shape[0] >= batch,
            "conv_state has {} slots, but x has a batch of {batch}",
            shape[0]
        );
        ensure!(conv_state.raw.is_aligned(), "conv_state is updated in place, so it must be aligned to its elements");
        check::spec(("out", Some(&out.raw)), self.out_spec())
    }

    fn stage(&self, staging: &mut Staging<'_>, outputs: &ConvUpdateOutputs<'_>) -> ConvUpdateCall {
        let ConvUpdateInputs { x, weight, bias, cache_seqlens, conv_state_indices } = &self.inputs;
        ConvUpdateCall {
            shape: self.shape,
            weights: Weights::stage(staging, weight.raw.transposed(), raw(bias).copied()),
            x: staging.input(with_tokens(x.raw).transposed(), Need::Any),
            cache_seqlens: cache_seqlens.map(|view| staging.input(view.raw, Need::Flat)),
            slots: conv_state_indices.map(|view| staging.input(view.raw, Need::Flat)),
            state: outputs.conv_state.raw.transposed(),
            out: staging.output(with_tokens(outputs.out.raw).transposed(), Need::Any),
        }
    }
}
