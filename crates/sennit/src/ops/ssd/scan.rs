//! The scan's forward and backward, into the caller's buffers.

use super::call::SpanRequest;
use super::problem::Problem;
use super::scanner::{Scanner, StagedForward, stage_states};
use super::{ForwardOutputs, GradientOutputs, Inputs, Options, OutputGradients};
use crate::op::check::{self, Named, raw};
use crate::op::stage::{Need, Staging, pass_state};
use crate::tensor::RawView;
use crate::{Choice, DType, Error, Result, Stream, TensorSpec, View, ViewMut, error::ensure};

/// Checked inputs and the route that will scan them: for prefill and training.
///
/// It tells the size of every result, tape and workspace, so that a caller can bring its own allocator. Making one is
/// cheap, and touches no GPU memory.
#[derive(Debug, Clone)]
pub struct ScanPlan<'a>(pub(super) Scanner<'a>);

impl<'a> ScanPlan<'a> {
    /// Checks the inputs and picks the route. To plan a backward anew, set [`Options::route`] to the forward's.
    pub fn new(stream: &'a Stream, inputs: &Inputs<'a>, options: &Options) -> Result<Self> {
        let problem = Problem::batched(stream.device(), inputs, options)?;
        Scanner::new("mamba_chunk_scan_combined", stream, problem, options).map(Self)
    }

    /// The route, and why it was taken.
    pub fn choice(&self) -> Choice {
        self.0.choice
    }

    /// The stream that the work is queued on.
    pub fn stream(&self) -> &'a Stream {
        self.0.stream
    }

    /// The output: x's shape and dtype.
    pub fn out_spec(&self) -> TensorSpec {
        self.0.problem.inputs.x.spec()
    }

    /// The final states: fp32 `[b, H, P, N]`.
    pub fn final_states_spec(&self) -> TensorSpec {
        TensorSpec::of(DType::F32, &self.0.problem.states_shape(self.0.problem.shape.batch))
    }

    /// The state after each sequence of [`Inputs::cu_seqlens`]: `[S, H, P, N]` in C's dtype.
    ///
    /// An empty sequence gets zeros, except that the first gets the state at its offset.
    pub fn varlen_states_spec(&self) -> Result<TensorSpec> {
        let problem = &self.0.problem;
        let missing = || Error::Value("varlen_states are asked for, but cu_seqlens is not given".into());
        let sequences = problem.inputs.cu_seqlens.ok_or_else(missing)?.shape()[0] - 1;
        TensorSpec::new(problem.inputs.c.dtype(), &problem.states_shape(sequences))
    }

    /// The tape: bytes whose layout belongs to the route. It is never empty.
    pub fn tape_spec(&self) -> TensorSpec {
        let shape = &self.0.problem.shape;
        let bytes = if shape.rows() == 0 || shape.spans.is_some() { 0 } else { self.0.tape_bytes() };
        TensorSpec::of(DType::U8, &[bytes.max(1)])
    }

    /// The workspace that [`Self::forward`] needs for these outputs.
    pub fn forward_workspace_bytes(&self, outputs: &ForwardOutputs<'_>) -> Result<usize> {
        self.check_forward(outputs, &None)?;
        if self.is_empty() {
            return Ok(0);
        }
        Ok(Staging::measure(self.0.stream, |staging| self.stage_forward(staging, outputs)))
    }

    /// Queues the forward. A `workspace` is any dense tensor with enough bytes; without one, it allocates its own.
    pub fn forward(&self, outputs: &mut ForwardOutputs<'_>, workspace: Option<ViewMut<'_>>) -> Result<()> {
        self.check_forward(outputs, &workspace)?;
        let Scanner { stream, problem, .. } = &self.0;
        // SAFETY: every view is borrowed, and passed the checks of device, shape and overlap.
        unsafe {
            if self.is_empty() {
                return pass_state(
                    stream,
                    raw(&problem.inputs.initial_states).copied(),
                    raw(&outputs.final_states),
                    &[],
                );
            }
            let describe = |staging: &mut Staging<'_>| self.stage_forward(staging, outputs);
            Staging::run(stream, workspace, describe, |staged| self.0.forward(staged))
        }
    }

    /// The workspace that [`Self::backward`] needs for these gradients.
    pub fn backward_workspace_bytes(
        &self,
        incoming: &OutputGradients<'_>,
        gradients: &GradientOutputs<'_>,
    ) -> Result<usize> {
        self.check_backward(None, incoming, gradients, &None)?;
        if self.is_empty() {
            return Ok(0);
        }
        Ok(Staging::measure(self.0.stream, |staging| self.0.stage_backward(staging, None, incoming, gradients)))
    }

    /// Queues the backward. It leaves the tape as it is, and gives the same bits every time.
    ///
    /// # Safety
    ///
    /// `tape` holds what [`Self::forward`] wrote for the same inputs, options, route and device. Kernels may take
    /// addresses from it.
    pub unsafe fn backward(
        &self,
        tape: View<'_>,
        incoming: &OutputGradients<'_>,
        gradients: &mut GradientOutputs<'_>,
        workspace: Option<ViewMut<'_>>,
    ) -> Result<()> {
        self.check_backward(Some(&tape.raw), incoming, gradients, &workspace)?;
        let stream = self.0.stream;
        // SAFETY: as in `forward`, and the caller vouches for the tape.
        unsafe {
            if self.is_empty() {
                let [others @ .., d_initial_states] = named_gradients(gradients).map(|(_, view)| view);
                return pass_state(stream, raw(&incoming.final_states).copied(), d_initial_states, &others);
            }
            let describe = |staging: &mut Staging<'_>| self.0.stage_backward(staging, Some(tape), incoming, gradients);
            Staging::run(stream, workspace, describe, |staged| self.0.backward(staged))
        }
    }

    /// Whether there is nothing for a route to do.
    fn is_empty(&self) -> bool {
        self.0.problem.shape.rows() == 0 && self.0.problem.shape.spans.is_none()
    }

    fn check_forward(&self, outputs: &ForwardOutputs<'_>, workspace: &Option<ViewMut<'_>>) -> Result<()> {
        let named @ [out, final_states, varlen_states, tape, _] = [
            ("out", Some(&outputs.out.raw)),
            ("final_states", raw(&outputs.final_states)),
            ("varlen_states", raw(&outputs.varlen_states)),
            ("the tape", raw(&outputs.tape)),
            ("workspace", raw(workspace)),
        ];
        check::spec(out, self.out_spec())?;
        check::spec(final_states, self.final_states_spec())?;
        if tape.1.is_some() {
            self.check_differentiable()?;
        }
        if varlen_states.1.is_some() {
            check::spec(varlen_states, self.varlen_states_spec()?)?;
        } else {
            ensure!(self.0.problem.shape.spans.is_none(), "cu_seqlens is given, but varlen_states are not asked for");
        }
        check::tape(tape.1, self.tape_spec(), self.0.choice.route)?;
        check::writable(&named, &[&self.0.problem.named_inputs()], self.0.stream.device())
    }

    fn check_differentiable(&self) -> Result<()> {
        let message = "a scan that returns varlen_states has no backward: leave cu_seqlens out to train";
        self.0.problem.shape.spans.map_or(Ok(()), |_| Err(Error::NotImplemented(message.into())))
    }

    fn check_backward(
        &self,
        tape: Option<&RawView>,
        incoming: &OutputGradients<'_>,
        gradients: &GradientOutputs<'_>,
        workspace: &Option<ViewMut<'_>>,
    ) -> Result<()> {
        self.check_differentiable()?;
        let device = self.0.stream.device();
        let read @ [d_out, d_final_states, _] =
            [("dout", raw(&incoming.out)), ("dfinal_states", raw(&incoming.final_states)), ("the tape", tape)];
        check::devices(&read, device)?;
        check::spec(d_out, self.out_spec())?;
        check::spec(d_final_states, self.final_states_spec())?;
        check::tape(tape, self.tape_spec(), self.0.choice.route)?;

        let (inputs, gradients) = (self.0.problem.named_inputs(), named_gradients(gradients));
        for (gradient, (name, input)) in gradients.into_iter().zip(inputs) {
            // Initial states that were left out are zeros, which still have a gradient.
            let spec = input.map(RawView::spec).or((name == "initial_states").then(|| self.final_states_spec()));
            check::gradient(gradient, name, spec, matches!(name, "A" | "D" | "dt_bias" | "initial_states"))?;
        }
        check::writable(&gradients, &[&inputs, &read], device)?;
        check::writable(&[("workspace", raw(workspace))], &[&inputs, &read, &gradients], device)
    }

    fn stage_forward(&self, staging: &mut Staging<'_>, outputs: &ForwardOutputs<'_>) -> StagedForward {
        let request = self.0.problem.inputs.cu_seqlens.zip(outputs.varlen_states.as_ref()).map(|(offsets, states)| {
            let offsets = staging.input(offsets.raw, Need::Flat);
            (SpanRequest::Sequences { offsets, states: stage_states(staging, states) }, states.dtype())
        });
        let tape = outputs.tape.as_ref().map(ViewMut::ptr);
        self.0.stage_forward(staging, outputs.out.raw, raw(&outputs.final_states), tape, request)
    }
}

/// In the order of [`Problem::named_inputs`].
fn named_gradients<'a>(gradients: &'a GradientOutputs<'_>) -> [Named<'a>; 9] {
    [
        ("dx", raw(&gradients.x)),
        ("ddt", raw(&gradients.dt)),
        ("dA", raw(&gradients.a)),
        ("dB", raw(&gradients.b)),
        ("dC", raw(&gradients.c)),
        ("dD", raw(&gradients.d)),
        ("dz", raw(&gradients.z)),
        ("ddt_bias", raw(&gradients.dt_bias)),
        ("dinitial_states", raw(&gradients.initial_states)),
    ]
}
