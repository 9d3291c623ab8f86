//! The token-by-token pass, into the caller's buffers.

use super::call::{Call, RecurrentCall};
use super::choose::{Pass, choose};
use super::problem::Problem;
use super::{Inputs, Options, RecurrentOutputs, StatePool, cpu, decode};
use crate::op::check;
use crate::op::choose::Forced;
use crate::op::stage::{Need, Staging};
use crate::tensor::{Source, copy};
use crate::{Choice, Device, Error, Result, Stream, TensorSpec, ViewMut, error::ensure};

/// Checked inputs and the route that will run them token by token: for decode. There is no backward.
///
/// Where rows are aligned to 16 bytes, a step on a GPU is one launch, and allocates nothing on either side.
#[derive(Debug, Clone)]
pub struct RecurrentPlan<'a> {
    stream: &'a Stream,
    problem: Problem<'a>,
    choice: Choice,
}

impl<'a> RecurrentPlan<'a> {
    /// Checks the inputs and picks the route. For a [`StatePool`], leave the initial state out.
    pub fn new(stream: &'a Stream, inputs: &Inputs<'a>, options: &Options) -> Result<Self> {
        let problem = Problem::check(stream.device(), inputs, options)?;
        let choice = choose(Pass::Recurrent, &problem.shape, stream.properties(), Forced::read(options.route)?)?;
        Ok(Self { stream, problem, choice })
    }

    /// The route, and why it was taken.
    pub fn choice(&self) -> Choice {
        self.choice
    }

    /// The output: v's shape and dtype.
    pub fn o_spec(&self) -> TensorSpec {
        self.problem.inputs.v.spec()
    }

    /// The final state: fp32 `[N, HV, K, V]`, or V first.
    pub fn final_state_spec(&self) -> TensorSpec {
        self.problem.state_spec()
    }

    /// The workspace that [`Self::run`] needs for these outputs. It is 0 unless a tensor must be copied.
    pub fn workspace_bytes(&self, outputs: &RecurrentOutputs<'_>) -> Result<usize> {
        self.check_shapes(outputs)?;
        if self.problem.is_empty() {
            return Ok(0);
        }
        Ok(Staging::measure(self.stream, |staging| self.stage(staging, outputs)))
    }

    /// Queues the pass. A `workspace` is any dense tensor with enough bytes; without one, it allocates what it needs.
    pub fn run(&self, outputs: &mut RecurrentOutputs<'_>, workspace: Option<ViewMut<'_>>) -> Result<()> {
        self.check_shapes(outputs)?;
        self.check_memory(outputs, &workspace)?;
        let stream = self.stream;
        // SAFETY: every view is borrowed, and passed the checks of device, shape and overlap. Staging then keeps the
        // promises that routes rely on.
        unsafe {
            if self.problem.is_empty() {
                if let Some(state) = &outputs.final_state {
                    copy(stream, Source::or_zero(self.problem.inputs.initial_state.map(|state| state.raw)), state.raw)?;
                }
                return copy(stream, Source::ZERO, outputs.o.raw);
            }
            let describe = |staging: &mut Staging<'_>| self.stage(staging, outputs);
            Staging::run(stream, workspace, describe, |(call, out)| match stream.device() {
                Device::Cuda(_) => decode::recurrent(stream, call, out),
                Device::Cpu => cpu::recurrent(call, out),
            })
        }
    }

    fn check_shapes(&self, outputs: &RecurrentOutputs<'_>) -> Result<()> {
        check::spec(("out", Some(&outputs.o.raw)), self.o_spec())?;
        check::spec(("final_state_out", outputs.final_state.as_ref().map(|view| &view.raw)), self.final_state_spec())?;
        let Some(StatePool { states, indices }) = &outputs.pool else { return Ok(()) };
        ensure!(
            self.problem.inputs.initial_state.is_none() && outputs.final_state.is_none(),
            "a pool is both the initial and the final state, so neither may be given with it"
        );
        let sequences = self.problem.shape.sequences;
        let mut slots = states.shape().first().copied().unwrap_or(sequences);
        if let Some(indices) = indices {
            if indices.shape().len() == 2 {
                let message = "ssm_state_indices has two dimensions, but a slot for each token is not supported";
                return Err(Error::NotImplemented(message.into()));
            }
            check::indices("ssm_state_indices", &indices.raw)?;
            check::shape("ssm_state_indices", &indices.raw, &[sequences], "it holds a slot for each sequence")?;
        } else {
            slots = slots.max(sequences);
        }
        self.problem.check_states("initial_state", &states.raw, slots)?;
        ensure!(states.raw.is_aligned(), "initial_state is updated in place, so it must be aligned to its elements");
        Ok(())
    }

    fn check_memory(&self, outputs: &RecurrentOutputs<'_>, workspace: &Option<ViewMut<'_>>) -> Result<()> {
        let (device, pool) = (self.stream.device(), outputs.pool.as_ref());
        let indices = pool.and_then(|pool| pool.indices.as_ref());
        let read = [("ssm_state_indices", indices.map(|view| &view.raw))];
        let written = [
            ("initial_state", pool.map(|pool| &pool.states.raw)),
            ("out", Some(&outputs.o.raw)),
            ("final_state_out", outputs.final_state.as_ref().map(|view| &view.raw)),
            ("workspace", workspace.as_ref().map(|view| &view.raw)),
        ];
        check::devices(&read, device)?;
        check::writable(&written, &[&self.problem.named_inputs(), &read], device)?;
        let Some((pool, indices)) = pool.zip(indices) else { return Ok(()) };
        check::slots("ssm_state_indices", indices, "initial_state", pool.states.shape()[0])
    }

    fn stage(&self, staging: &mut Staging<'_>, outputs: &RecurrentOutputs<'_>) -> (Call, RecurrentCall) {
        let problem = &self.problem;
        let mut call = problem.stage(staging, Need::Any);
        let mut out = RecurrentCall {
            o: staging.output(outputs.o.raw, Need::Dense(problem.shape.dtype)),
            final_state: outputs
                .final_state
                .as_ref()
                .map(|view| problem.keys_first(staging.output(view.raw, Need::Any))),
            slots: None,
        };
        if let Some(pool) = &outputs.pool {
            call.initial_state = Some(problem.keys_first(pool.states.raw));
            out.final_state = call.initial_state;
            out.slots = pool.indices.as_ref().map(|view| staging.input(view.raw, Need::Flat));
        }
        (call, out)
    }
}
