//! The causal convolution and its backward, into the caller's buffers.

use super::call::{ConvBackward, ConvCall, ConvShape, WeightGradients, Weights, has_pieces, need_of_rows};
use super::{ConvGradients, ConvInputs, ConvOptions, ConvOutputGradients, ConvOutputs, checks, cpu, gpu};
use crate::ops::check::{self, Named, raw};
use crate::ops::choose::{self, Forced};
use crate::ops::stage::{Need, Staging};
use crate::tensor::{RawView, Source, copy};
use crate::{Choice, DType, Result, Stream, TensorSpec, ViewMut, error::ensure};

impl ConvInputs<'_> {
    fn named(&self) -> [Named<'_>; 5] {
        [
            ("x", Some(&self.x.raw)),
            ("weight", Some(&self.weight.raw)),
            ("bias", raw(&self.bias)),
            ("seq_idx", raw(&self.seq_idx)),
            ("initial_states", raw(&self.initial_states)),
        ]
    }
}

impl ConvOutputGradients<'_> {
    fn named(&self) -> [Named<'_>; 2] {
        [("dout", Some(&self.out.raw)), ("dfinal_states", raw(&self.final_states))]
    }
}

impl ConvGradients<'_> {
    fn named(&self) -> [Named<'_>; 4] {
        [
            ("dx", raw(&self.x)),
            ("dweight", raw(&self.weight)),
            ("dbias", raw(&self.bias)),
            ("dinitial_states", raw(&self.initial_states)),
        ]
    }
}

/// Checked inputs and the route of a convolution over whole sequences. Its backward needs no tape.
#[derive(Debug, Clone)]
pub struct ConvPlan<'a> {
    stream: &'a Stream,
    inputs: ConvInputs<'a>,
    shape: ConvShape,
    in_pieces: bool,
    choice: Choice,
}

impl<'a> ConvPlan<'a> {
    /// Checks the inputs and picks the route.
    pub fn new(stream: &'a Stream, inputs: &ConvInputs<'a>, options: &ConvOptions) -> Result<Self> {
        check::devices(&inputs.named(), stream.device())?;
        let shape = checks::conv_shape(&inputs.x.raw, &inputs.weight.raw, raw(&inputs.bias), options.silu)?;
        if let Some(ids) = &inputs.seq_idx {
            let dtype = ids.dtype();
            ensure!(matches!(dtype, DType::I32 | DType::I64), "seq_idx has dtype {dtype}: expected int32 or int64");
            check::shape("seq_idx", &ids.raw, &[shape.batch, shape.tokens], "it holds an id for each token of x")?;
        }
        let choice = choose::route("causal_conv1d_fn", stream.properties(), Forced::read(options.route)?, None)?;
        let plan =
            Self { stream, inputs: *inputs, shape, in_pieces: has_pieces(&inputs.x.raw, shape.channels), choice };
        plan.check_states(("initial_states", raw(&inputs.initial_states)))?;
        Ok(plan)
    }

    /// The route, and why it was taken.
    pub fn choice(&self) -> Choice {
        self.choice
    }

    /// The output: x's shape and dtype.
    pub fn out_spec(&self) -> TensorSpec {
        self.inputs.x.spec()
    }

    /// The initial and the final states: `[b, dim, W - 1]` in x's dtype.
    pub fn states_spec(&self) -> TensorSpec {
        TensorSpec::of(self.inputs.x.dtype(), &[self.shape.batch, self.shape.channels, self.shape.width - 1])
    }

    /// The workspace that [`Self::forward`] needs for these outputs.
    pub fn forward_workspace_bytes(&self, outputs: &ConvOutputs<'_>) -> Result<usize> {
        self.check_outputs(outputs)?;
        Ok(Staging::measure(self.stream, |staging| self.stage_forward(staging, outputs)))
    }

    /// Queues the convolution.
    pub fn forward(&self, outputs: &mut ConvOutputs<'_>, workspace: Option<ViewMut<'_>>) -> Result<()> {
        self.check_outputs(outputs)?;
        let (stream, ConvOutputs { out, final_states }) = (self.stream, &*outputs);
        let written = [("out", Some(&out.raw)), ("final_states", raw(final_states)), ("workspace", raw(&workspace))];
        check::writable(&written, &[&self.inputs.named()], stream.device())?;
        let describe = |staging: &mut Staging<'_>| self.stage_forward(staging, outputs);
        // SAFETY: every view is borrowed, and passed the checks of device, shape and overlap. Staging then keeps the
        // promises that routes rely on.
        unsafe {
            Staging::run(stream, workspace, describe, |call| match stream.properties() {
                Some(device) => gpu::conv::forward(stream, device, call),
                None => cpu::conv::forward(call),
            })?;
            raw(final_states).map_or(Ok(()), |&states| self.copy_last_inputs(states))
        }
    }

    /// The workspace that [`Self::backward`] needs for these gradients.
    pub fn backward_workspace_bytes(
        &self,
        incoming: &ConvOutputGradients<'_>,
        gradients: &ConvGradients<'_>,
    ) -> Result<usize> {
        self.check_gradients(incoming, gradients)?;
        Ok(Staging::measure(self.stream, |staging| self.stage_backward(staging, incoming, gradients)))
    }

    /// Queues the backward, which overwrites the gradients that are given.
    pub fn backward(
        &self,
        incoming: &ConvOutputGradients<'_>,
        gradients: &mut ConvGradients<'_>,
        workspace: Option<ViewMut<'_>>,
    ) -> Result<()> {
        self.check_gradients(incoming, gradients)?;
        let (stream, [dx, d_weight, d_bias, d_initial]) = (self.stream, gradients.named());
        let written = [dx, d_weight, d_bias, d_initial, ("workspace", raw(&workspace))];
        check::writable(&written, &[&self.inputs.named(), &incoming.named()], stream.device())?;
        let describe = |staging: &mut Staging<'_>| self.stage_backward(staging, incoming, gradients);
        // SAFETY: as in the forward.
        unsafe {
            Staging::run(stream, workspace, describe, |(call, backward)| match stream.properties() {
                Some(device) => gpu::conv::backward(stream, device, call, backward),
                None => cpu::conv::backward(call, backward),
            })
        }
    }

    fn check_states(&self, states @ (name, view): Named<'_>) -> Result<()> {
        ensure!(
            view.is_none() || self.inputs.seq_idx.is_none(),
            "seq_idx cannot be combined with {name}: a row holds many sequences, but has one state"
        );
        check::spec(states, self.states_spec())
    }

    fn check_outputs(&self, outputs: &ConvOutputs<'_>) -> Result<()> {
        check::spec(("out", Some(&outputs.out.raw)), self.out_spec())?;
        self.check_states(("final_states", raw(&outputs.final_states)))
    }

    fn check_gradients(&self, incoming: &ConvOutputGradients<'_>, gradients: &ConvGradients<'_>) -> Result<()> {
        let ([d_out, d_final], [x, weight, bias, _, initial]) = (incoming.named(), self.inputs.named());
        check::devices(&incoming.named(), self.stream.device())?;
        check::spec(d_out, self.out_spec())?;
        self.check_states(d_final)?;
        let inputs = [(x, false), (weight, true), (bias, true), (initial, false)];
        gradients.named().into_iter().zip(inputs).try_for_each(|(gradient, ((name, input), may_widen))| {
            check::gradient(gradient, name, input.map(RawView::spec), may_widen)
        })
    }

    fn need(&self) -> Need {
        need_of_rows(self.in_pieces, self.inputs.x.dtype())
    }

    fn stage(&self, staging: &mut Staging<'_>, out: RawView) -> ConvCall {
        let ConvInputs { x, weight, bias, seq_idx, initial_states } = &self.inputs;
        ConvCall {
            shape: self.shape,
            in_pieces: self.in_pieces,
            weights: Weights::stage(staging, weight.raw.transposed(), raw(bias).copied()),
            x: staging.input(x.raw.transposed(), self.need()),
            seq_idx: seq_idx.map(|ids| staging.input(ids.raw, Need::Flat)),
            initial_states: initial_states.map(|states| staging.input(states.raw.transposed(), self.need())),
            out,
        }
    }

    fn stage_forward(&self, staging: &mut Staging<'_>, outputs: &ConvOutputs<'_>) -> ConvCall {
        let out = staging.output(outputs.out.raw.transposed(), self.need());
        self.stage(staging, out)
    }

    fn stage_backward(
        &self,
        staging: &mut Staging<'_>,
        incoming: &ConvOutputGradients<'_>,
        gradients: &ConvGradients<'_>,
    ) -> (ConvCall, ConvBackward) {
        let transposed = |view: &Option<ViewMut<'_>>| raw(view).map(|view| view.transposed());
        let scratch_bytes = |device| gpu::conv::scratch_bytes(device, &self.shape, self.in_pieces);
        let of_weights = [transposed(&gradients.weight), raw(&gradients.bias).copied()];
        let backward = ConvBackward {
            d_final_states: incoming.final_states.map(|states| staging.input(states.raw.transposed(), self.need())),
            dx: transposed(&gradients.x).map(|dx| staging.output(dx, self.need())),
            d_initial_states: transposed(&gradients.initial_states).map(|states| staging.output(states, self.need())),
            weights: WeightGradients::stage(staging, of_weights, self.stream.properties().map_or(0, scratch_bytes)),
        };
        let d_out = staging.input(incoming.out.raw.transposed(), self.need());
        (self.stage(staging, d_out), backward)
    }

    /// # Safety
    /// `states` is alive on the stream's device, has the spec of states, and overlaps nothing.
    unsafe fn copy_last_inputs(&self, states: RawView) -> Result<()> {
        let (history, tokens) = (self.shape.width - 1, self.shape.tokens);
        let new = tokens.min(history);
        let older = self.inputs.initial_states.map(|initial| initial.raw.narrowed(2, new..history));
        let newer = self.inputs.x.raw.narrowed(2, tokens - new..tokens);
        // SAFETY: the inputs are borrowed, each pair has one shape, and the caller vouches for the target.
        unsafe {
            copy(self.stream, Source::or_zero(older), states.narrowed(2, 0..history - new))?;
            copy(self.stream, Source::View(newer), states.narrowed(2, history - new..history))
        }
    }
}
