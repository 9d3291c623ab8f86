//! The chunked forward and backward, into the caller's buffers.

use super::call::{BackwardCall, CHUNK, Call, ForwardCall, Gate};
use super::choose::{Pass, choose};
use super::problem::Problem;
use super::{ForwardOutputs, GradientOutputs, Inputs, Options, OutputGradients, cpu, hopper, portable};
use crate::op::check::{self, Named, raw};
use crate::op::choose::{Forced, Target};
use crate::op::stage::{Need, Staging, pass_state};
use crate::tensor::RawView;
use crate::{Choice, DType, Result, Stream, TensorSpec, View, ViewMut, error::ensure};

const STATE: Need = Need::Dense(DType::F32);

/// Checked inputs and the route that will run them in chunks: for prefill and training.
///
/// It tells the size of every result, tape and workspace, so that a caller can bring its own allocator. Making one is
/// cheap, and touches no GPU memory.
#[derive(Debug, Clone)]
pub struct ChunkPlan<'a> {
    stream: &'a Stream,
    pub(super) problem: Problem<'a>,
    choice: Choice,
}

impl<'a> ChunkPlan<'a> {
    /// Checks the inputs and picks the route. To plan a backward anew, set [`Options::route`] to the forward's.
    pub fn new(stream: &'a Stream, inputs: &Inputs<'a>, options: &Options) -> Result<Self> {
        let problem = Problem::check(stream.device(), inputs, options)?;
        let choice = choose(Pass::Chunk, &problem.shape, stream.properties(), Forced::read(options.route)?)?;
        Ok(Self { stream, problem, choice })
    }

    /// The route, and why it was taken.
    pub fn choice(&self) -> Choice {
        self.choice
    }

    /// The stream that the work is queued on.
    pub fn stream(&self) -> &'a Stream {
        self.stream
    }

    /// The output: v's shape in q's dtype.
    pub fn o_spec(&self) -> TensorSpec {
        self.problem.inputs.v.spec().with_dtype(self.problem.inputs.q.dtype())
    }

    /// The final state: fp32 `[N, HV, K, V]`, or V first.
    pub fn final_state_spec(&self) -> TensorSpec {
        self.problem.state_spec()
    }

    /// The state that enters each chunk: `[B, NT, HV, K, V]` or V first, in k's dtype. Chunks restart with each sequence.
    ///
    /// For a packed batch NT is `chunks`, or else `ceil(T/64) + N - 1`, which is always enough. Chunks past NT are not
    /// stored, and spare entries are unspecified. Otherwise NT is `ceil(T/64)`, whatever `chunks` says.
    pub fn intermediate_states_spec(&self, chunks: Option<usize>) -> Result<TensorSpec> {
        let (shape, [heads, rows, columns]) = (&self.problem.shape, self.problem.state_dimensions());
        let chunks =
            if shape.packed { chunks.unwrap_or(shape.max_chunks(CHUNK)) } else { shape.tokens.div_ceil(CHUNK) };
        TensorSpec::new(self.problem.inputs.k.dtype(), &[shape.batch, chunks, heads, rows, columns])
    }

    /// The step size after its activation: fp32 `[B * T, HV]`.
    pub fn beta_active_spec(&self) -> TensorSpec {
        TensorSpec::of(DType::F32, &[self.problem.shape.rows(), self.problem.shape.value_heads])
    }

    /// The tape: bytes whose layout belongs to the route. It is never empty.
    pub fn tape_spec(&self) -> TensorSpec {
        let shape = &self.problem.shape;
        let bytes = match self.target() {
            _ if self.problem.is_empty() => 0,
            Target::Hopper(gpu) => hopper::tape_bytes(shape, gpu),
            Target::Portable(gpu) => portable::tape_bytes(shape, gpu),
            Target::Cpu => cpu::tape_bytes(shape),
        };
        TensorSpec::of(DType::U8, &[bytes.max(1)])
    }

    /// The workspace that [`Self::forward`] needs for these outputs.
    pub fn forward_workspace_bytes(&self, outputs: &ForwardOutputs<'_>) -> Result<usize> {
        self.check_forward(outputs, &None)?;
        if self.problem.is_empty() {
            return Ok(0);
        }
        Ok(Staging::measure(self.stream, |staging| self.stage_forward(staging, outputs)))
    }

    /// Queues the forward. A `workspace` is any dense tensor with enough bytes; without one, it allocates its own.
    pub fn forward(&self, outputs: &mut ForwardOutputs<'_>, workspace: Option<ViewMut<'_>>) -> Result<()> {
        self.check_forward(outputs, &workspace)?;
        let stream = self.stream;
        // SAFETY: every view is borrowed, and passed the checks of device, shape and overlap. Staging then keeps the
        // promises that routes rely on.
        unsafe {
            if self.problem.is_empty() {
                let initial_state = self.problem.inputs.initial_state.map(|state| state.raw);
                let zeros = [Some(&outputs.o.raw), raw(&outputs.intermediate_states), raw(&outputs.beta_active)];
                return pass_state(stream, initial_state, raw(&outputs.final_state), &zeros);
            }
            let describe = |staging: &mut Staging<'_>| self.stage_forward(staging, outputs);
            Staging::run(stream, workspace, describe, |(call, out)| match self.target() {
                Target::Hopper(gpu) => hopper::forward(stream, gpu, call, out),
                Target::Portable(gpu) => portable::forward(stream, gpu, call, out),
                Target::Cpu => cpu::forward(call, out),
            })
        }
    }

    /// The workspace that [`Self::backward`] needs for these gradients.
    pub fn backward_workspace_bytes(
        &self,
        incoming: &OutputGradients<'_>,
        gradients: &GradientOutputs<'_>,
    ) -> Result<usize> {
        self.check_backward(None, incoming, gradients, &None)?;
        if self.problem.is_empty() {
            return Ok(0);
        }
        Ok(Staging::measure(self.stream, |staging| self.stage_backward(staging, None, incoming, gradients)))
    }

    /// Queues the backward. It leaves the tape as it is, and gives the same bits every time.
    ///
    /// # Safety
    ///
    /// `tape` holds what [`Self::forward`] wrote for the same inputs, options, route and device. Kernels take
    /// addresses from it.
    pub unsafe fn backward(
        &self,
        tape: View<'_>,
        incoming: &OutputGradients<'_>,
        gradients: &mut GradientOutputs<'_>,
        workspace: Option<ViewMut<'_>>,
    ) -> Result<()> {
        self.check_backward(Some(&tape.raw), incoming, gradients, &workspace)?;
        let stream = self.stream;
        let [dq, dk, dv, dg, d_beta, d_a_log, d_dt_bias, d_state] = named_gradients(gradients).map(|(_, view)| view);
        // SAFETY: as in `forward`, and the caller vouches for the tape.
        unsafe {
            if self.problem.is_empty() {
                let d_final_state = incoming.final_state.map(|state| state.raw);
                return pass_state(stream, d_final_state, d_state, &[dq, dk, dv, dg, d_beta, d_a_log, d_dt_bias]);
            }
            let describe = |staging: &mut Staging<'_>| self.stage_backward(staging, Some(tape), incoming, gradients);
            Staging::run(stream, workspace, describe, |(call, out)| match self.target() {
                Target::Hopper(gpu) => hopper::backward(stream, gpu, call, out),
                Target::Portable(gpu) => portable::backward(stream, gpu, call, out),
                Target::Cpu => cpu::backward(call, out),
            })?;
            if self.problem.rule.gate == Gate::Given {
                pass_state(stream, None, None, &[d_a_log, d_dt_bias])?;
            }
        }
        Ok(())
    }

    fn target(&self) -> Target<'a> {
        Target::new(self.stream, self.choice.route)
    }

    fn check_forward(&self, outputs: &ForwardOutputs<'_>, workspace: &Option<ViewMut<'_>>) -> Result<()> {
        let named @ [o, final_state, states, beta_active, tape, _] = [
            ("out", Some(&outputs.o.raw)),
            ("final_state_out", raw(&outputs.final_state)),
            ("intermediate_states", raw(&outputs.intermediate_states)),
            ("beta_active", raw(&outputs.beta_active)),
            ("the tape", raw(&outputs.tape)),
            ("workspace", raw(workspace)),
        ];
        check::spec(o, self.o_spec())?;
        check::spec(final_state, self.final_state_spec())?;
        check::spec(beta_active, self.beta_active_spec())?;
        if let Some(given) = states.1 {
            ensure!(tape.1.is_none(), "intermediate_states cannot be asked for together with a tape");
            check::spec(states, self.intermediate_states_spec(given.shape().get(1).copied())?)?;
        }
        check::tape(tape.1, self.tape_spec(), self.choice.route)?;
        check::writable(&named, &[&self.problem.named_inputs()], self.stream.device())
    }

    fn check_backward(
        &self,
        tape: Option<&RawView>,
        incoming: &OutputGradients<'_>,
        gradients: &GradientOutputs<'_>,
        workspace: &Option<ViewMut<'_>>,
    ) -> Result<()> {
        let read @ [d_o, d_final_state, _] = [
            ("do", incoming.o.as_ref().map(|view| &view.raw)),
            ("dfinal_state", incoming.final_state.as_ref().map(|view| &view.raw)),
            ("the tape", tape),
        ];
        check::devices(&read, self.stream.device())?;
        check::spec(d_o, self.o_spec())?;
        check::spec(d_final_state, self.final_state_spec())?;
        check::tape(tape, self.tape_spec(), self.choice.route)?;

        let (inputs, gradients) = (self.problem.named_inputs(), named_gradients(gradients));
        for (gradient, (name, input)) in gradients.into_iter().zip(inputs) {
            // An initial state that was left out is zeros, which still have a gradient.
            let spec = input.map(RawView::spec).or((name == "initial_state").then(|| self.final_state_spec()));
            check::gradient(gradient, name, spec, matches!(name, "A_log" | "dt_bias" | "initial_state"))?;
        }
        check::writable(&gradients, &[&inputs, &read], self.stream.device())?;
        check::writable(&[("workspace", raw(workspace))], &[&inputs, &read, &gradients], self.stream.device())
    }

    fn stage_forward(&self, staging: &mut Staging<'_>, outputs: &ForwardOutputs<'_>) -> (Call, ForwardCall) {
        let (problem, shape, taped) = (&self.problem, &self.problem.shape, outputs.tape.is_some());
        let call = problem.stage(staging, STATE);
        let mut states = |view: &Option<ViewMut<'_>>, need| {
            let wanted = raw(view).filter(|view| view.spec().elements() > 0);
            wanted.map(|view| problem.keys_first(staging.output(*view, need)))
        };
        let out = ForwardCall {
            final_state: states(&outputs.final_state, STATE),
            intermediate_states: states(&outputs.intermediate_states, Need::Dense(shape.dtype)),
            o: staging.output(outputs.o.raw, Need::Dense(shape.dtype)),
            beta_active: raw(&outputs.beta_active).map(|view| staging.output(*view, Need::Flat)),
            tape: outputs.tape.as_ref().map(ViewMut::ptr),
            workspace: staging.reserve(match self.target() {
                Target::Hopper(gpu) => hopper::forward_workspace_bytes(shape, gpu, taped),
                Target::Portable(gpu) => portable::forward_workspace_bytes(shape, gpu, taped),
                Target::Cpu => cpu::forward_workspace_bytes(shape, taped),
            }),
        };
        (call, out)
    }

    fn stage_backward(
        &self,
        staging: &mut Staging<'_>,
        tape: Option<View<'_>>,
        incoming: &OutputGradients<'_>,
        gradients: &GradientOutputs<'_>,
    ) -> (Call, BackwardCall) {
        let (problem, shape) = (&self.problem, &self.problem.shape);
        let call = problem.stage(staging, STATE);
        // Routes always write these five, so one that is not wanted goes to the workspace.
        let mut required = |view: &Option<ViewMut<'_>>, input: RawView| match view {
            Some(view) => staging.output(view.raw, Need::Dense(input.dtype())),
            None => staging.scratch(input.spec()),
        };
        let out = BackwardCall {
            dq: required(&gradients.q, call.q),
            dk: required(&gradients.k, call.k),
            dv: required(&gradients.v, call.v),
            dg: required(&gradients.g, call.g),
            d_beta: required(&gradients.beta, call.beta),
            d_a_log: call.a_log.and(raw(&gradients.a_log)).map(|view| staging.output(*view, Need::Flat)),
            d_dt_bias: call.dt_bias.and(raw(&gradients.dt_bias)).map(|view| staging.output(*view, Need::Flat)),
            d_initial_state: raw(&gradients.initial_state).map(|view| problem.keys_first(staging.output(*view, STATE))),
            d_final_state: incoming.final_state.map(|view| problem.keys_first(staging.input(view.raw, STATE))),
            d_o: match incoming.o {
                Some(view) => staging.input(view.raw, Need::Rows(shape.dtype)),
                None => staging.constant(self.o_spec().with_dtype(shape.dtype), 0.0),
            },
            tape: tape.map(|tape| tape.ptr()).unwrap_or_default(),
            workspace: staging.reserve(match self.target() {
                Target::Hopper(gpu) => hopper::backward_workspace_bytes(shape, gpu),
                Target::Portable(gpu) => portable::backward_workspace_bytes(shape, gpu),
                Target::Cpu => cpu::backward_workspace_bytes(shape),
            }),
        };
        (call, out)
    }
}

/// In the order of [`Problem::named_inputs`].
fn named_gradients<'a>(gradients: &'a GradientOutputs<'_>) -> [Named<'a>; 8] {
    [
        ("dq", raw(&gradients.q)),
        ("dk", raw(&gradients.k)),
        ("dv", raw(&gradients.v)),
        ("dg", raw(&gradients.g)),
        ("dbeta", raw(&gradients.beta)),
        ("dA_log", raw(&gradients.a_log)),
        ("ddt_bias", raw(&gradients.dt_bias)),
        ("dinitial_state", raw(&gradients.initial_state)),
    ]
}
