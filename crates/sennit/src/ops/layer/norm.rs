//! The gated RMS norm and its backward, into the caller's buffers.

use super::call::{NormBackward, NormCall, NormShape, WeightGradients, Weights, has_pieces, need_of_rows};
use super::{NormGradients, NormInputs, NormOptions, checks, cpu, gpu};
use crate::ops::check::{self, Named, raw};
use crate::ops::choose::{self, Forced};
use crate::ops::stage::{Need, Staging};
use crate::tensor::RawView;
use crate::{Choice, Error, Result, Stream, TensorSpec, View, ViewMut, error::ensure};

impl NormInputs<'_> {
    fn named(&self) -> [Named<'_>; 4] {
        [("x", Some(&self.x.raw)), ("weight", Some(&self.weight.raw)), ("bias", raw(&self.bias)), ("z", raw(&self.z))]
    }
}

impl NormGradients<'_> {
    fn named(&self) -> [Named<'_>; 4] {
        [("dx", raw(&self.x)), ("dweight", raw(&self.weight)), ("dbias", raw(&self.bias)), ("dz", raw(&self.z))]
    }
}

/// `[..., M]` as `[rows, M]`, if its rows are evenly spaced.
fn as_rows(view: &RawView) -> Option<RawView> {
    let (last, mut rows, mut pitch) = (view.shape().len() - 1, 1, None);
    for (&size, &stride) in view.shape()[..last].iter().zip(view.strides()).rev().filter(|&(&size, _)| size != 1) {
        if rows > 0 && stride != *pitch.get_or_insert(stride) * rows as i64 {
            return None;
        }
        rows *= size;
    }
    let spec = TensorSpec::of(view.dtype(), &[rows, view.shape()[last]]);
    RawView::strided(view.device, view.ptr, spec, &[pitch.unwrap_or(0), view.strides()[last]]).ok()
}

/// Checked inputs and the route of a gated RMS norm. Its backward needs no tape.
#[derive(Debug, Clone)]
pub struct NormPlan<'a> {
    stream: &'a Stream,
    inputs: NormInputs<'a>,
    shape: NormShape,
    choice: Choice,
}

impl<'a> NormPlan<'a> {
    /// Checks the inputs and picks the route.
    pub fn new(stream: &'a Stream, inputs: &NormInputs<'a>, options: &NormOptions) -> Result<Self> {
        let (named @ [_, weight, bias, z], x, eps) = (inputs.named(), &inputs.x.raw, options.eps);
        check::devices(&named, stream.device())?;
        check::float("x", x)?;
        let &channels =
            x.shape().last().ok_or_else(|| Error::Value("x has shape []: expected [..., channels]".into()))?;
        checks::channels(channels)?;
        checks::floats(weight, &[channels], "it holds a value for each channel of x")?;
        checks::floats(bias, &[channels], "it holds a value for each channel of x")?;
        checks::floats(z, x.shape(), "it must match x")?;
        let group_size = options.group_size.unwrap_or(channels);
        ensure!(
            channels.is_multiple_of(group_size),
            "group_size is {group_size}: it must divide x's {channels} channels"
        );
        ensure!(eps.is_finite() && eps >= 0.0, "eps is {eps}: expected a finite number that is not negative");
        let shape = NormShape {
            rows: x.spec().elements() / channels,
            channels,
            group_size,
            eps,
            gate_first: !options.norm_before_gate,
            in_pieces: has_pieces(x, group_size)
                && group_size <= gpu::norm::MAX_GROUP_IN_PIECES
                && inputs.z.is_none_or(|z| z.dtype() == x.dtype()),
        };
        let choice = choose::route("rmsnorm_fn", stream.properties(), Forced::read(options.route)?, None)?;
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

    /// The workspace that [`Self::forward`] needs for this output.
    pub fn forward_workspace_bytes(&self, out: &ViewMut<'_>) -> Result<usize> {
        check::spec(("out", Some(&out.raw)), self.out_spec())?;
        Ok(Staging::measure(self.stream, |staging| self.stage_forward(staging, out)))
    }

    /// Queues the norm.
    pub fn forward(&self, out: &mut ViewMut<'_>, workspace: Option<ViewMut<'_>>) -> Result<()> {
        let (stream, written) = (self.stream, [("out", Some(&out.raw)), ("workspace", raw(&workspace))]);
        check::spec(written[0], self.out_spec())?;
        check::writable(&written, &[&self.inputs.named()], stream.device())?;
        let describe = |staging: &mut Staging<'_>| self.stage_forward(staging, out);
        // SAFETY: every view is borrowed, and passed the checks of device, shape and overlap. Staging then keeps the
        // promises that routes rely on.
        unsafe {
            Staging::run(stream, workspace, describe, |call| match stream.properties() {
                Some(device) => gpu::norm::forward(stream, device, call),
                None => cpu::norm::forward(call),
            })
        }
    }

    /// The workspace that [`Self::backward`] needs for these gradients.
    pub fn backward_workspace_bytes(&self, d_out: View<'_>, gradients: &NormGradients<'_>) -> Result<usize> {
        self.check_gradients(d_out, gradients)?;
        Ok(Staging::measure(self.stream, |staging| self.stage_backward(staging, d_out, gradients)))
    }

    /// Queues the backward, which overwrites the gradients that are given. `d_out` has the output's shape and dtype.
    pub fn backward(
        &self,
        d_out: View<'_>,
        gradients: &mut NormGradients<'_>,
        workspace: Option<ViewMut<'_>>,
    ) -> Result<()> {
        self.check_gradients(d_out, gradients)?;
        let (stream, [dx, d_weight, d_bias, dz]) = (self.stream, gradients.named());
        let written = [dx, d_weight, d_bias, dz, ("workspace", raw(&workspace))];
        check::writable(&written, &[&self.inputs.named(), &[("dout", Some(&d_out.raw))]], stream.device())?;
        let describe = |staging: &mut Staging<'_>| self.stage_backward(staging, d_out, gradients);
        // SAFETY: as in the forward.
        unsafe {
            Staging::run(stream, workspace, describe, |(call, backward)| match stream.properties() {
                Some(device) => gpu::norm::backward(stream, device, call, backward),
                None => cpu::norm::backward(call, backward),
            })
        }
    }

    fn check_gradients(&self, d_out: View<'_>, gradients: &NormGradients<'_>) -> Result<()> {
        let d_out = ("dout", Some(&d_out.raw));
        check::devices(&[d_out], self.stream.device())?;
        check::spec(d_out, self.out_spec())?;
        let inputs = self.inputs.named().into_iter().zip([false, true, true, false]);
        gradients.named().into_iter().zip(inputs).try_for_each(|(gradient, ((name, input), may_widen))| {
            check::gradient(gradient, name, input.map(RawView::spec), may_widen)
        })
    }

    /// A tensor of x's shape as rows. `stage` is [`Staging::input`] or [`Staging::output`].
    fn rows(&self, view: RawView, stage: impl FnOnce(RawView, Need) -> RawView) -> RawView {
        match as_rows(&view) {
            Some(rows) => stage(rows, need_of_rows(self.shape.in_pieces, view.dtype())),
            None => as_rows(&stage(view, Need::Flat)).expect("the rows of a dense tensor are evenly spaced"),
        }
    }

    fn stage(&self, staging: &mut Staging<'_>, out: RawView) -> NormCall {
        let NormInputs { x, weight, bias, z } = &self.inputs;
        let weights = Weights::stage(staging, weight.raw, raw(bias).copied());
        let mut input = |view: View<'_>| self.rows(view.raw, |view, need| staging.input(view, need));
        NormCall { shape: self.shape, weights, x: input(*x), z: z.map(input), out }
    }

    fn stage_forward(&self, staging: &mut Staging<'_>, out: &ViewMut<'_>) -> NormCall {
        let out = self.rows(out.raw, |view, need| staging.output(view, need));
        self.stage(staging, out)
    }

    fn stage_backward(
        &self,
        staging: &mut Staging<'_>,
        d_out: View<'_>,
        gradients: &NormGradients<'_>,
    ) -> (NormCall, NormBackward) {
        let [dx, d_weight, d_bias, dz] = gradients.named().map(|(_, view)| view.copied());
        let [dx, dz] = [dx, dz].map(|view| view.map(|view| self.rows(view, |view, need| staging.output(view, need))));
        let scratch_bytes = self.stream.properties().map_or(0, |device| gpu::norm::scratch_bytes(device, &self.shape));
        let weights = WeightGradients::stage(staging, [d_weight, d_bias], scratch_bytes);
        let d_out = self.rows(d_out.raw, |view, need| staging.input(view, need));
        (self.stage(staging, d_out), NormBackward { dx, dz, weights })
    }
}
