//! The token-by-token pass over drafts, which keeps the state after every token so that any of them can be resumed.

use super::call::{DraftCall, RecurrentCall};
use super::problem::Problem;
use super::{Inputs, Options, Recurrent, cpu, decode};
use crate::kernels::faults::Fault;
use crate::op::check::{self, raw};
use crate::op::stage::{Need, Staging};
use crate::op::{Op, Operation, Updates, Work, form, operation, specs, tensors};
use crate::ops::slots::{Request, Steps, Words};
use crate::{Device, Result, Stream, View, ViewMut, error::ensure};

const IN_POOL: Words =
    Words { has_columns: true, ..Words::new("cu_seqlens", "q", "initial_state", "ssm_state_indices") };
const IN_BUFFER: Words = Words { buffer: "intermediate_states_buffer", rows: "intermediate_state_indices", ..IN_POOL };

tensors! {
    /// Where each sequence starts, and where its states go. All are int32 or int64, and a negative slot is padding.
    #[derive(Clone, Copy, Default)]
    pub struct Drafts {;
        /// `[N, S]`: the state after token t goes to the slot in column t. With `[N]` only the last state is stored.
        /// Without it sequence i has slot i.
        ssm_state_indices: Option<View<'a>> = Index,
        /// `[N]`, from 1 to S: a sequence starts from the slot in the column before this one. Column 0 without it.
        num_accepted_tokens: Option<View<'a>> = Index,
        /// `[N]`: the rows of [`DraftOutputs::intermediate_states_buffer`]. Without it sequence i has row i.
        intermediate_state_indices: Option<View<'a>> = Index,
    }
}

/// The tokens, without an initial state, and their slots.
pub type DraftInputs<'a> = (Inputs<'a>, Drafts<'a>);

operation! {
    /// The delta rule over the drafts of speculative decoding. On a GPU a small launch checks the indices first.
    pub struct Draft, plan DraftPlan, function "fused_recurrent_kda";
    inputs DraftInputs;
    options Options;
    /// What a [`DraftPlan`] writes. States keep their own float dtype and strides.
    outputs DraftOutputs {
        /// The output.
        o as "o" / "out": ViewMut<'a> = Like(v)[B, T, HV, V],
        /// `[slots, HV, K, V]`, or V first.
        pool as "pool" / "initial_state": ViewMut<'a> = Updated;
        /// `[rows, S, HV, K, V]`, or V first: it gets the state after each token, and the pool only the last.
        intermediate_states_buffer: Option<ViewMut<'a>> = Updated,
    };
}

pub(crate) const DRAFTS: Operation = form!(
    Draft, operator "recurrent_delta_rule_drafts", function "fused_recurrent_kda";
    |call, inputs: Inputs<'_>, options: Options, states: Updates<Draft>, drafts: Drafts<'_>, null_block_id: Option<i64>,
     disable_state_update: bool| {
        let plan = DraftPlan::new(call.stream(), &(inputs, drafts), &options)?.with_null_block_id(null_block_id);
        Ok(if disable_state_update { plan.without_state_update() } else { plan })
    }
);

#[derive(Debug, Clone, Copy)]
pub(crate) struct DraftProblem {
    scan: Problem,
    null_block_id: Option<i64>,
    updates_pool: bool,
}

specs!(DraftPlan {
    /// The output: v's shape and dtype.
    o_spec = o,
});

impl<'a> DraftPlan<'a> {
    /// One more slot that means padding.
    pub fn with_null_block_id(mut self, slot: Option<i64>) -> Self {
        self.problem.null_block_id = slot;
        self
    }

    /// The pool is only read.
    pub fn without_state_update(mut self) -> Self {
        self.problem.updates_pool = false;
        self
    }

    fn request(&self, outputs: &DraftOutputs<'_>) -> Request<'a> {
        let ((inputs, drafts), DraftProblem { scan, null_block_id, updates_pool }) = (&self.inputs, self.problem);
        let for_each_token = drafts.ssm_state_indices.filter(|slots| slots.shape().len() == 2);
        Request {
            sequences: scan.shape.sequences,
            tokens: scan.shape.tokens,
            offsets: inputs.cu_seqlens,
            pool_size: outputs.pool.shape().first().copied().unwrap_or(0),
            null_block_id,
            sources: drafts.ssm_state_indices,
            counts: drafts.num_accepted_tokens,
            stores_last: updates_pool && for_each_token.is_none(),
            steps: match outputs.intermediate_states_buffer.as_ref().map(ViewMut::shape) {
                Some(&[rows, steps, ..]) => Steps::Rows(drafts.intermediate_state_indices, [rows, steps]),
                _ => for_each_token.filter(|_| updates_pool).map_or(Steps::None, Steps::Slots),
            },
            ..Request::default()
        }
    }
}

impl Op for Draft {
    type Problem<'a> = DraftProblem;

    fn check(_: &Stream, (inputs, _): &DraftInputs<'_>, options: &Options) -> Result<DraftProblem> {
        ensure!(inputs.initial_state.is_none(), "the pool holds the initial states, so none may be given beside it");
        Ok(DraftProblem { scan: Problem::check(inputs, options)?, null_block_id: None, updates_pool: true })
    }

    fn function(problem: &DraftProblem) -> &'static str {
        Recurrent::function(&problem.scan.into())
    }

    fn why_untuned(problem: &DraftProblem) -> Option<&'static str> {
        Recurrent::why_untuned(&problem.scan.into())
    }

    fn check_outputs(plan: &DraftPlan<'_>, outputs: &DraftOutputs<'_>) -> Result<()> {
        let (request, drafts, pool) = (plan.request(outputs), &plan.inputs.1, &outputs.pool.raw);
        plan.problem.scan.check_states("initial_state", pool, request.pool_size)?;
        let Some(buffer) = raw(&outputs.intermediate_states_buffer) else {
            let message = "intermediate_state_indices is given without intermediate_states_buffer";
            ensure!(drafts.intermediate_state_indices.is_none(), "{message}");
            return request.check(&IN_POOL);
        };
        let leading = [0, 1].map(|axis| buffer.shape().get(axis).copied().unwrap_or(1));
        let expected = [&leading, &pool.shape()[1..]].concat();
        check::shape(IN_BUFFER.buffer, buffer, &expected, "it has rows with a state for each token")?;
        ensure!(
            drafts.ssm_state_indices.is_none_or(|slots| slots.shape().len() != 2),
            "ssm_state_indices has a slot for each token, and intermediate_states_buffer is given: expected one of them"
        );
        request.check(&IN_BUFFER)
    }

    unsafe fn forward(plan: &DraftPlan<'_>, outputs: &DraftOutputs<'_>, work: Work<'_>) -> Result<()> {
        let (stream, scan, request) = (plan.stream, &plan.problem.scan, plan.request(outputs));
        let (pool, buffer) = (scan.keys_first(outputs.pool.raw), raw(&outputs.intermediate_states_buffer));
        let explain: fn(&Fault) -> String = match buffer {
            Some(_) => |fault| IN_BUFFER.explain(fault),
            None => |fault| IN_POOL.explain(fault),
        };
        let describe = |staging: &mut Staging<'_>| {
            let (mut call, mut schedule) = (scan.stage(staging, &plan.inputs.0, Need::Any), request.schedule(staging));
            let o = staging.output(outputs.o.raw, Need::Dense(scan.shape.dtype));
            // The schedule fills whole rows, which the CPU route would take in any strides.
            let o = staging.output(o, Need::Flat);
            (call.initial_state, schedule.out) = (Some(pool), Some(o));
            let steps = buffer.map_or_else(|| pool.with_unit_dimension(1), |&buffer| scan.keys_first(buffer));
            let drafts = DraftCall { table: schedule.table, steps, in_pool: buffer.is_none() };
            (call, RecurrentCall::new(o, Some(pool)), drafts, schedule)
        };
        // SAFETY: the caller's promises, and staging and the schedule keep those that routes rely on.
        unsafe {
            work.run(describe, |(call, out, drafts, schedule)| {
                match (schedule.run(stream, plan.choice().op, explain)?, stream.device()) {
                    (false, _) => Ok(()),
                    (_, Device::Cuda(_)) => decode::drafts(stream, call, out, drafts),
                    (_, Device::Cpu) => cpu::recurrent(call, out, Some(drafts)),
                }
            })
        }
    }
}
