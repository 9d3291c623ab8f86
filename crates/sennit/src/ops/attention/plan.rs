//! The forward and backward over whole sequences, into the caller's buffers.

use super::call::{BackwardCall, Call, ForwardCall};
use super::problem::{Layout, Problem, named};
use super::{BackwardInputs, ForwardOutputs, GradientOutputs, Inputs, Options, cpu, hopper, portable};
use crate::op::check::{self, Named, raw};
use crate::op::choose::{self, Forced, Target};
use crate::op::stage::{Need, Staging};
use crate::tensor::{Source, copy};
use crate::{Choice, Result, Stream, TensorSpec, View, ViewMut};

/// Checked inputs and the route that will run them: for prefill and training.
///
/// It tells the size of every result and workspace, so that a caller can bring its own allocator. Making one is cheap,
/// and touches no GPU memory.
#[derive(Debug, Clone)]
pub struct Plan<'a> {
    stream: &'a Stream,
    pub(super) inputs: Inputs<'a>,
    problem: Problem,
    deterministic: bool,
    choice: Choice,
}

/// A backward, and the forward that comes first if the log-sum-exp is missing.
struct Backward {
    call: Call,
    recompute: Option<ForwardCall>,
    out: BackwardCall,
}

impl<'a> Plan<'a> {
    /// Checks the inputs and picks the route.
    pub fn new(stream: &'a Stream, inputs: &Inputs<'a>, options: &Options) -> Result<Self> {
        match inputs.packing {
            Some(_) => Self::named("flash_attn_varlen_func", Layout::Packed, stream, inputs, options),
            None => Self::named("flash_attn_func", Layout::Batched, stream, inputs, options),
        }
    }

    pub(super) fn named(
        op: &'static str,
        layout: Layout,
        stream: &'a Stream,
        inputs: &Inputs<'a>,
        options: &Options,
    ) -> Result<Self> {
        let problem = Problem::check(stream.device(), layout, inputs, options)?;
        let untuned = problem.why_untuned().or_else(|| hopper::why_untuned(&problem.shape));
        let choice = choose::route(op, stream.properties(), Forced::read(options.route)?, untuned)?;
        Ok(Self { stream, inputs: *inputs, problem, deterministic: options.deterministic, choice })
    }

    /// The route, and why it was taken.
    pub fn choice(&self) -> Choice {
        self.choice
    }

    /// The stream that the work is queued on.
    pub fn stream(&self) -> &'a Stream {
        self.stream
    }

    /// The output: q's shape and dtype, with v's head size.
    pub fn o_spec(&self) -> TensorSpec {
        self.problem.o_spec
    }

    /// The log-sum-exp: fp32 `[B, H, Tq]`, or `[H, Nq]` if packed.
    pub fn lse_spec(&self) -> TensorSpec {
        self.problem.lse_spec()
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
        // SAFETY: every view is borrowed, and passed the checks of device, shape and overlap. Staging then keeps the
        // promises that routes rely on.
        unsafe {
            if self.problem.is_empty() {
                return Problem::clear(self.stream, outputs);
            }
            let describe = |staging: &mut Staging<'_>| self.stage_forward(staging, outputs);
            Staging::run(self.stream, workspace, describe, |(call, out)| self.run_forward(call, out))
        }
    }

    /// The workspace that [`Self::backward`] needs for these gradients.
    pub fn backward_workspace_bytes(
        &self,
        given: &BackwardInputs<'_>,
        gradients: &GradientOutputs<'_>,
    ) -> Result<usize> {
        self.check_backward(given, gradients, &None)?;
        if self.problem.is_empty() {
            return Ok(0);
        }
        Ok(Staging::measure(self.stream, |staging| self.stage_backward(staging, given, gradients)))
    }

    /// Queues the backward. The forward's results may come from any route.
    pub fn backward(
        &self,
        given: &BackwardInputs<'_>,
        gradients: &mut GradientOutputs<'_>,
        workspace: Option<ViewMut<'_>>,
    ) -> Result<()> {
        self.check_backward(given, gradients, &workspace)?;
        let stream = self.stream;
        // SAFETY: as in `forward`. No route takes an address from the values of o or lse.
        unsafe {
            if self.problem.is_empty() {
                let mut wanted = named_gradients(gradients).into_iter().filter_map(|(_, view)| view);
                return wanted.try_for_each(|gradient| copy(stream, Source::ZERO, *gradient));
            }
            let describe = |staging: &mut Staging<'_>| self.stage_backward(staging, given, gradients);
            Staging::run(stream, workspace, describe, |Backward { call, recompute, out }| {
                if let Some(forward) = recompute {
                    self.run_forward(call, forward)?;
                }
                match self.target() {
                    Target::Hopper(gpu) => hopper::backward(stream, gpu, call, out),
                    Target::Portable(gpu) => portable::backward(stream, gpu, call, out),
                    Target::Cpu => cpu::backward(call, out),
                }
            })
        }
    }

    fn target(&self) -> Target<'a> {
        Target::new(self.stream, self.choice.route)
    }

    /// # Safety
    /// The call keeps the promises of [`super::call`].
    unsafe fn run_forward(&self, call: &Call, out: &ForwardCall) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match self.target() {
                Target::Hopper(gpu) => hopper::forward(self.stream, gpu, call, out),
                Target::Portable(gpu) => portable::forward(self.stream, gpu, call, out),
                Target::Cpu => cpu::forward(call, None, out),
            }
        }
    }

    fn route_forward_bytes(&self) -> usize {
        match self.target() {
            Target::Hopper(gpu) => hopper::forward_workspace_bytes(&self.problem.shape, gpu),
            Target::Portable(gpu) => portable::forward_workspace_bytes(&self.problem.shape, gpu),
            Target::Cpu => 0,
        }
    }

    fn check_forward(&self, outputs: &ForwardOutputs<'_>, workspace: &Option<ViewMut<'_>>) -> Result<()> {
        let written = self.problem.check_outputs(outputs, workspace)?;
        check::writable(&written, &[&named(&self.inputs)], self.stream.device())
    }

    fn check_backward(
        &self,
        given: &BackwardInputs<'_>,
        gradients: &GradientOutputs<'_>,
        workspace: &Option<ViewMut<'_>>,
    ) -> Result<()> {
        let read @ [o, d_o, lse] = [
            ("output", Some(&given.o.raw)),
            ("grad_output", Some(&given.d_o.raw)),
            ("softmax_lse", given.lse.as_ref().map(|view| &view.raw)),
        ];
        check::devices(&read, self.stream.device())?;
        check::spec(o, self.o_spec())?;
        check::spec(d_o, self.o_spec())?;
        check::spec(lse, self.lse_spec())?;
        let [dq, dk, dv] = named_gradients(gradients);
        check::spec(dq, self.inputs.q.spec())?;
        check::spec(dk, self.inputs.k.spec())?;
        check::spec(dv, self.inputs.v.spec())?;
        let written = [dq, dk, dv, ("workspace", raw(workspace))];
        check::writable(&written, &[&named(&self.inputs), &read], self.stream.device())
    }

    fn stage_forward(&self, staging: &mut Staging<'_>, outputs: &ForwardOutputs<'_>) -> (Call, ForwardCall) {
        let call = self.problem.stage_inputs(staging, &self.inputs);
        (call, self.problem.stage_outputs(staging, outputs, self.route_forward_bytes()))
    }

    fn stage_backward(
        &self,
        staging: &mut Staging<'_>,
        given: &BackwardInputs<'_>,
        gradients: &GradientOutputs<'_>,
    ) -> Backward {
        let (problem, shape, deterministic) = (&self.problem, &self.problem.shape, self.deterministic);
        let call = problem.stage_inputs(staging, &self.inputs);
        let [o, d_o] = [&given.o, &given.d_o].map(|view| problem.stage_rows(staging, view));
        let lse = problem.show_lse(match &given.lse {
            Some(lse) => staging.input(lse.raw, Need::Flat),
            None => staging.scratch(self.lse_spec()),
        });
        let recompute = given.lse.is_none().then(|| ForwardCall {
            o: staging.scratch(o.spec()),
            lse: Some(lse),
            workspace: staging.reserve(self.route_forward_bytes()),
        });
        // Routes always write all three, so one that is not wanted goes to the workspace.
        let mut required = |view: &Option<ViewMut<'_>>, input: &View<'_>| match view {
            Some(view) => problem.stage_result(staging, view),
            None => staging.scratch(problem.layout.show(input.raw).spec()),
        };
        let out = BackwardCall {
            o,
            lse,
            d_o,
            deterministic,
            dq: required(&gradients.q, &self.inputs.q),
            dk: required(&gradients.k, &self.inputs.k),
            dv: required(&gradients.v, &self.inputs.v),
            workspace: staging.reserve(match self.target() {
                Target::Hopper(gpu) => hopper::backward_workspace_bytes(shape, gpu, deterministic),
                Target::Portable(gpu) => portable::backward_workspace_bytes(shape, &problem.rule, gpu, deterministic),
                Target::Cpu => cpu::backward_workspace_bytes(shape),
            }),
        };
        Backward { call, recompute, out }
    }
}

fn named_gradients<'a>(gradients: &'a GradientOutputs<'_>) -> [Named<'a>; 3] {
    [("dq", raw(&gradients.q)), ("dk", raw(&gradients.k)), ("dv", raw(&gradients.v))]
}
