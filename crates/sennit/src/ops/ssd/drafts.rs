//! Several tokens' update of states in place, for drafts and prefix caching.

use super::update::UpdateProblem;
use super::{Options, Update, UpdateInputs, UpdateOutputs, cpu, decode};
use crate::op::stage::Staging;
use crate::op::{Op, Operation, Passed, Work, form, operation, specs, tensors};
use crate::ops::slots::{Request, Steps, Words, count_sequences};
use crate::{Device, Result, Stream, View, ViewMut};

const IN_PLACE: Words = Words { has_columns: true, ..Words::new("cu_seqlens", "x", "state", "state_batch_indices") };
const MOVED: Words = Words { targets: "dst_state_batch_indices", rows: "dst_state_batch_indices", ..IN_PLACE };

tensors! {
    /// Where each of the N sequences has its tokens, and where its states go. All are int32 or int64.
    /// [`UpdateInputs::state_batch_indices`] are the sources, `[N]` or `[N, S]`.
    #[derive(Clone, Copy, Default)]
    pub struct Drafts {;
        /// N + 1 offsets into the rows of x. Without them each row is a sequence.
        cu_seqlens: Option<View<'a>> = Index,
        /// `[N]` or `[N, S]`: the slots that are written. The sources without it.
        dst_state_batch_indices: Option<View<'a>> = Index,
        /// `[N]`, from 0 to S: a sequence starts from the source in the column before this one, or in column 0, and the
        /// state after token t goes to column t. Without it only column 0 is used, and gets the last state.
        num_accepted_tokens: Option<View<'a>> = Index,
    }
}

/// The tokens, and their slots.
pub type DraftInputs<'a> = (UpdateInputs<'a>, Drafts<'a>);

operation! {
    /// Advances states by a few tokens each. On a GPU a small launch checks the indices first.
    pub struct Draft, plan DraftPlan, function "selective_state_update";
    inputs DraftInputs;
    options Options;
    outputs UpdateOutputs;
}

pub(crate) const DRAFTS: Operation = form!(
    Draft, operator "ssd_update_drafts", function "selective_state_update";
    |call, state: Passed<ViewMut<'_>> = Updated, inputs: UpdateInputs<'_>, options: Options, null_block_id: Option<i64>,
     drafts: Drafts<'_>|
    Ok(DraftPlan::new(call.stream(), &(inputs, drafts), &options)?.with_null_block_id(null_block_id))
);

#[derive(Debug, Clone, Copy)]
pub(crate) struct DraftProblem {
    update: UpdateProblem,
    sequences: usize,
    null_block_id: Option<i64>,
}

specs!(DraftPlan {
    /// The output: x's shape and dtype.
    out_spec = out,
});

impl<'a> DraftPlan<'a> {
    /// One more slot that means padding.
    pub fn with_null_block_id(mut self, slot: Option<i64>) -> Self {
        self.problem.null_block_id = slot;
        self
    }

    fn request(&self, state: &ViewMut<'_>) -> Request<'a> {
        let (inputs, Drafts { cu_seqlens, dst_state_batch_indices, num_accepted_tokens }) = self.inputs;
        let targets = dst_state_batch_indices.or(inputs.state_batch_indices);
        let for_each_token = targets.filter(|slots| slots.shape().len() == 2 && num_accepted_tokens.is_some());
        Request {
            sequences: self.problem.sequences,
            tokens: if cu_seqlens.is_some() { inputs.x.shape()[0] } else { 1 },
            offsets: cu_seqlens,
            pool_size: state.shape().first().copied().unwrap_or(0),
            null_block_id: self.problem.null_block_id,
            sources: inputs.state_batch_indices,
            counts: num_accepted_tokens,
            zero_counts: true,
            stores_last: for_each_token.is_none(),
            lasts: dst_state_batch_indices,
            steps: for_each_token.map_or(Steps::None, Steps::Slots),
            ..Request::default()
        }
    }
}

impl Op for Draft {
    type Problem<'a> = DraftProblem;

    fn check(stream: &Stream, (inputs, drafts): &DraftInputs<'_>, options: &Options) -> Result<DraftProblem> {
        let update = Update::check(stream, inputs, options)?;
        let sequences =
            drafts.cu_seqlens.map_or(Ok(inputs.x.shape()[0]), |view| count_sequences("cu_seqlens", &view))?;
        Ok(DraftProblem { update, sequences, null_block_id: None })
    }

    fn check_outputs(plan: &DraftPlan<'_>, UpdateOutputs { state, .. }: &UpdateOutputs<'_>) -> Result<()> {
        let request = plan.request(state);
        plan.problem.update.check_state(&plan.inputs.0, state, request.pool_size)?;
        request.check(if request.lasts.is_some() { &MOVED } else { &IN_PLACE })
    }

    unsafe fn forward(plan: &DraftPlan<'_>, outputs: &UpdateOutputs<'_>, work: Work<'_>) -> Result<()> {
        let (stream, request, mut tokens) = (plan.stream, plan.request(&outputs.state), plan.inputs.0);
        tokens.state_batch_indices = None;
        let describe = |staging: &mut Staging<'_>| {
            let (mut call, mut schedule) =
                (plan.problem.update.stage(staging, &tokens, outputs), request.schedule(staging));
            (call.batch, call.table, schedule.out) = (request.sequences, Some(schedule.table), Some(call.out));
            (call, schedule)
        };
        // SAFETY: the caller's promises, and staging and the schedule keep those that routes rely on.
        unsafe {
            work.run(describe, |(call, schedule)| {
                let has_tokens = match request.lasts {
                    Some(_) => schedule.run(stream, plan.choice().op, |fault| MOVED.explain(fault)),
                    None => schedule.run(stream, plan.choice().op, |fault| IN_PLACE.explain(fault)),
                }?;
                match stream.device() {
                    _ if !has_tokens => Ok(()),
                    Device::Cuda(_) => decode::update(stream, call),
                    Device::Cpu => cpu::update(call),
                }
            })
        }
    }
}
