//! The token-by-token pass.

use super::call::RecurrentCall;
use super::problem::Problem;
use super::{Forward, Inputs, Options, cpu, packed};
use crate::op::check::{self, raw};
use crate::op::stage::{Need, Staging, pass_state};
use crate::op::{Field, Op, Operation, Passed, Slot, Tensors, Work, field, form, operation, specs};
use crate::ops::slots::NullSlot;
use crate::tensor::RawView;
use crate::{Device, Result, Stream, Tensor, View, ViewMut, error::ensure};

operation! {
    /// The delta rule token by token: for decode. For a [`StatePool`], leave the initial state out.
    ///
    /// Where rows are aligned to 16 bytes, a step on a GPU is one launch, and needs no workspace.
    pub struct Recurrent, plan RecurrentPlan, function "fused_recurrent_kda";
    inputs Inputs;
    options Options;
    outputs RecurrentOutputs;
}

pub(crate) const RECURRENT: Operation = form!(
    Recurrent, operator "recurrent_delta_rule", function "fused_recurrent_kda", results [o, final_state];
    |call, inputs: Inputs<'_>, options: Options| RecurrentPlan::new(call.stream(), &inputs, &options)
);

pub(crate) const RECURRENT_IN_PLACE: Operation = form!(
    Recurrent, operator "recurrent_delta_rule_in_place", function "fused_recurrent_kda", results [o];
    |call, inputs: Inputs<'_>, options: Options, pool as "pool" / "initial_state": Passed<ViewMut<'_>> = Updated,
     indices as "indices" / "ssm_state_indices": Passed<Option<View<'_>>> = Index|
    RecurrentPlan::new(call.stream(), &inputs, &options)
);

pub(crate) const RECURRENT_WITH_NULL: Operation = form!(
    Recurrent, operator "recurrent_delta_rule_with_null", function "fused_recurrent_kda", results [o];
    |call, inputs: Inputs<'_>, options: Options, pool as "pool" / "initial_state": Passed<ViewMut<'_>> = Updated,
     indices as "indices" / "ssm_state_indices": Passed<Option<View<'_>>> = Index, null_block_id: Option<i64>|
    RecurrentPlan::new(call.stream(), &inputs, &options)?.with_null_block_id(null_block_id)
);

#[derive(Debug, Clone, Copy)]
pub(crate) struct RecurrentProblem {
    scan: Problem,
    null_slot: NullSlot,
}

impl From<Problem> for RecurrentProblem {
    fn from(scan: Problem) -> Self {
        Self { scan, null_slot: NullSlot::NONE }
    }
}

/// States that the token-by-token pass updates in place, in their own float dtype and strides.
#[derive(Debug)]
#[non_exhaustive]
pub struct StatePool<'a> {
    /// `[slots, HV, K, V]`, or V first.
    pub states: ViewMut<'a>,
    /// The slot of each sequence: N distinct int32 or int64 indices, where a negative one marks padding.
    /// Without it sequence i has slot i.
    pub indices: Option<View<'a>>,
}

impl<'a> StatePool<'a> {
    /// The states, and which of them the sequences use.
    pub fn new(states: ViewMut<'a>, indices: impl Into<Option<View<'a>>>) -> Self {
        Self { states, indices: indices.into() }
    }
}

/// Where the token-by-token pass writes. [`RecurrentPlan`] gives each one's shape and dtype.
#[derive(Debug)]
#[non_exhaustive]
pub struct RecurrentOutputs<'a> {
    /// The output.
    pub o: ViewMut<'a>,
    /// The state after each sequence's last token.
    pub final_state: Option<ViewMut<'a>>,
    /// States to start from and to update. It takes the place of both the initial and the final state.
    pub pool: Option<StatePool<'a>>,
}

impl<'a> RecurrentOutputs<'a> {
    /// The output alone.
    pub fn new(o: ViewMut<'a>) -> Self {
        Self { o, final_state: None, pool: None }
    }
}

impl Tensors for RecurrentOutputs<'_> {
    const FIELDS: &'static [Field] = &[
        field!(o as "o" / "out": ViewMut<'_> = Like(v)[B, T, HV, V]),
        field!(final_state as "final_state" / "final_state_out": Option<ViewMut<'_>>
            = F32[sequences, HV, rows, columns] if output_final_state),
        field!(pool as "pool" / "initial_state": Option<ViewMut<'_>> = Updated),
        field!(indices as "indices" / "ssm_state_indices": Option<View<'_>> = Index),
    ];

    fn views(&self) -> impl Iterator<Item = Option<&RawView>> + Clone {
        let pool = self.pool.as_ref();
        let (states, indices) = (pool.map(|pool| &pool.states.raw), pool.and_then(|pool| raw(&pool.indices)));
        [self.o.get(), self.final_state.get(), states, indices].into_iter()
    }

    fn build(mut next: impl FnMut() -> Result<Option<RawView>>) -> Result<Self> {
        let (o, final_state, states, indices) = (Slot::filled(next()?), Slot::filled(next()?), next()?, next()?);
        Ok(Self {
            o,
            final_state,
            pool: states.map(|states| StatePool::new(ViewMut::new(states), indices.map(View::new))),
        })
    }
}

impl Op for Recurrent {
    type Problem<'a> = RecurrentProblem;

    fn check(_: &Stream, inputs: &Inputs<'_>, options: &Options) -> Result<RecurrentProblem> {
        Problem::check(inputs, options).map(Into::into)
    }

    fn function(problem: &RecurrentProblem) -> &'static str {
        if problem.scan.shape.scalar_gate { "fused_recurrent_gated_delta_rule" } else { "fused_recurrent_kda" }
    }

    fn why_untuned(problem: &RecurrentProblem) -> Option<&'static str> {
        super::choose::why_untuned(&problem.scan.shape)
    }

    fn size(plan: &RecurrentPlan<'_>, name: &str) -> Option<usize> {
        plan.problem.scan.state_size(name)
    }

    fn check_outputs(plan: &RecurrentPlan<'_>, outputs: &RecurrentOutputs<'_>) -> Result<()> {
        let Some(StatePool { states, indices }) = &outputs.pool else { return Ok(()) };
        ensure!(
            plan.inputs.initial_state.is_none() && outputs.final_state.is_none(),
            "a pool is both the initial and the final state, so neither may be given with it"
        );
        let sequences = plan.problem.scan.shape.sequences;
        let slots = states.shape().first().copied().unwrap_or(sequences);
        let Some(indices) = indices else {
            return plan.problem.scan.check_states("initial_state", &states.raw, slots.max(sequences));
        };
        check::shape("ssm_state_indices", &indices.raw, &[sequences], "it holds a slot for each sequence")?;
        plan.problem.scan.check_states("initial_state", &states.raw, slots)?;
        check::slots_or_null("ssm_state_indices", indices, "initial_state", slots, plan.problem.null_slot.0)
    }

    unsafe fn forward(plan: &RecurrentPlan<'_>, outputs: &RecurrentOutputs<'_>, work: Work<'_>) -> Result<()> {
        let (stream, problem, final_state) = (plan.stream, &plan.problem.scan, raw(&outputs.final_state));
        if problem.is_empty() {
            let first = raw(&plan.inputs.initial_state).copied();
            let zeros = [Some(&outputs.o.raw)];
            // SAFETY: the caller's promises.
            return packed::run_empty(plan, work, || unsafe { pass_state(stream, first, final_state, &zeros) });
        }
        let describe = |staging: &mut Staging<'_>| {
            let mut call = problem.stage(staging, &plan.inputs, Need::Any);
            let mut out = RecurrentCall::new(
                staging.output(outputs.o.raw, Need::Dense(problem.shape.dtype)),
                final_state.map(|&view| problem.keys_first(staging.output(view, Need::Any))),
            );
            if let Some(pool) = &outputs.pool {
                call.initial_state = Some(problem.keys_first(pool.states.raw));
                out.final_state = call.initial_state;
                out.slots = pool.indices.as_ref().map(|view| staging.input(view.raw, Need::Flat));
                out.null_slot = plan.problem.null_slot.among(&out.slots);
            }
            (call, out)
        };
        // SAFETY: the caller's promises, and staging keeps those that routes rely on.
        unsafe {
            work.run(describe, |(call, out)| match stream.device() {
                Device::Cuda(_) => super::decode::recurrent(stream, plan.choice().op, call, out),
                Device::Cpu => cpu::recurrent(call, out, None),
            })
        }
    }
}

specs!(RecurrentPlan {
    /// The output: v's shape and dtype.
    o_spec = o,
    /// The final state: fp32 `[N, HV, K, V]`, or V first.
    final_state_spec = final_state,
});

impl RecurrentPlan<'_> {
    /// One more slot of a [`StatePool`] that means padding.
    pub fn with_null_block_id(mut self, slot: Option<i64>) -> Result<Self> {
        self.problem.null_slot = NullSlot::new(slot)?;
        Ok(self)
    }
}

/// Runs the sequences token by token.
pub fn recurrent(stream: &Stream, inputs: &Inputs<'_>, options: &Options) -> Result<Forward> {
    let plan = RecurrentPlan::new(stream, inputs, options)?;
    let [o, final_state] = plan.results(["o", "final_state"])?;
    Ok(Forward { o, final_state, route: plan.choice().route })
}

/// Runs the sequences token by token, updates their states in `pool`, and returns the output.
pub fn decode(stream: &Stream, inputs: &Inputs<'_>, options: &Options, pool: StatePool<'_>) -> Result<Tensor> {
    let plan = RecurrentPlan::new(stream, inputs, options)?;
    let mut o = Tensor::empty(stream, plan.o_spec())?;
    plan.run(&mut RecurrentOutputs { o: o.view_mut(), final_state: None, pool: Some(pool) }, None)?;
    Ok(o)
}
