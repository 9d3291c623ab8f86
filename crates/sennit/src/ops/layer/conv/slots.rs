//! The convolution of an engine's sequences, whose histories lie in the first W - 1 columns of their slots.

use super::call::{ConvShape, ConvSlotCall, Weights};
use super::{ConvInputs, ConvOptions, ConvOutputs, ConvPlan, cpu, gpu_slots};
use crate::kernels::faults::Fault;
use crate::op::stage::{Need, Staging, pass_state};
use crate::op::{Call, Op, Operation, Passed, Work, check, form, operation, options, specs, tensors};
use crate::ops::layer::rows::MAX_COUNT;
use crate::ops::slots::{Request, Schedule, Words, count_sequences};
use crate::tensor::RawView;
use crate::{Error, Result, Route, Stream, View, ViewMut, error::ensure};

const STEP: Words = Words::new("query_start_loc", "x", "conv_state", "conv_state_indices");
const PREFILL: Words = Words::new("query_start_loc", "x", "conv_states", "cache_indices");

options! {
    /// The options of a convolution on an engine's pool.
    pub struct ConvSlotOptions {
        /// Applies SiLU to the output.
        silu: bool = false,
        /// One more slot that means padding, as the negative ones do.
        null_block_id: Option<i64> = None,
    }
}

operation! {
    /// The convolution of an engine's step, with or without drafts. On a GPU it is one launch.
    pub struct ConvStep, plan ConvStepPlan, function "causal_conv1d_update";
    /// The filter and the N sequences of a step. Indices are int32 or int64.
    inputs ConvStepInputs {
        /// W is 2 to 4.
        weight: View<'a> = Float[D, W];
        bias: Option<View<'a>> = Float[D],
        /// The tokens, `[N, D]` or `[N, D, T]`, or `[T, D]` with offsets. It goes with [`ConvStepOutputs::out`].
        x as "source" / "x": Option<View<'a>> = Float,
        /// `[N]`: the slot of each sequence, where a negative one is padding. Without it sequence i has slot i.
        conv_state_indices: Option<View<'a>> = Index,
        /// `[N]`, from 1 to L - W + 2: the history starts in the column before this one. The slot then gets its last
        /// W - 2 entries and all new tokens. Without it the slot gets the last W - 1 of both.
        num_accepted_tokens: Option<View<'a>> = Index,
        /// N + 1 offsets into the rows of x.
        query_start_loc: Option<View<'a>> = Index,
    };
    options ConvSlotOptions;
    /// What a [`ConvStepPlan`] writes, each in its own float dtype and strides.
    outputs ConvStepOutputs {
        /// L is at least W - 1.
        conv_state: ViewMut<'a> = Updated[SLOTS, D, L];
        /// In the shape of [`ConvStepInputs::x`].
        out: Option<ViewMut<'a>> = Updated,
        /// In the place of both of those: tokens that the output overwrites.
        x: Option<ViewMut<'a>> = Updated,
    };
}

/// The plan of either form.
fn step<'a>(
    call: &mut Call<'a>,
    x: Option<View<'a>>,
    rest: Rest<'a>,
    options: &ConvSlotOptions,
) -> Result<ConvStepPlan<'a>> {
    let Rest { weight, bias, conv_state_indices, num_accepted_tokens, query_start_loc } = rest;
    let inputs = ConvStepInputs { weight, bias, x, conv_state_indices, num_accepted_tokens, query_start_loc };
    ConvStepPlan::new(call.stream(), &inputs, options)
}

tensors! {
    /// The inputs that follow x, which comes first in both forms.
    struct Rest {
        weight: View<'a> = Float;
        bias: Option<View<'a>> = Float,
        conv_state_indices: Option<View<'a>> = Index,
        num_accepted_tokens: Option<View<'a>> = Index,
        query_start_loc: Option<View<'a>> = Index,
    }
}

pub(in super::super) const STEP_IN_PLACE: Operation = form!(
    ConvStep, operator "causal_conv1d_step", function "causal_conv1d_update", results [];
    |call, x: Passed<ViewMut<'_>> = Updated, conv_state: Passed<ViewMut<'_>> = Updated, rest: Rest<'_>,
     options: ConvSlotOptions| step(call, None, rest, &options)
);

pub(in super::super) const STEP_INTO: Operation = form!(
    ConvStep, operator "causal_conv1d_step_into", function "causal_conv1d_update", results [];
    |call, x as "source" / "x": View<'_> = Float, conv_state: Passed<ViewMut<'_>> = Updated, rest: Rest<'_>,
     options: ConvSlotOptions, out: Passed<ViewMut<'_>> = Updated| step(call, Some(x), rest, &options)
);

operation! {
    /// The convolution of an engine's packed prompts, from and into a pool. It has no backward.
    pub struct ConvPrefill, plan ConvPrefillPlan, function "causal_conv1d_fn", operator "causal_conv1d_prefill";
    /// The tokens, the filter and the N sequences of a prefill. Indices are int32 or int64.
    inputs ConvPrefillInputs {
        /// It is fastest with stride 1 along D, as is the output.
        x: View<'a> = Activation[D, T],
        /// W is 2 to 4.
        weight: View<'a> = Float[D, W],
        /// N + 1 offsets.
        query_start_loc: View<'a> = Index;
        bias: Option<View<'a>> = Float[D],
        /// `[N]`: the slot of each sequence, where a negative one is padding. Without it sequence i has slot i.
        cache_indices: Option<View<'a>> = Index,
        /// `[N]` bools or integers: whether the history is the slot's, and not zeros. Without it none is.
        has_initial_state: Option<View<'a>> = Any,
    };
    options ConvSlotOptions;
    /// What a [`ConvPrefillPlan`] writes.
    outputs ConvPrefillOutputs {
        /// In x's shape and dtype.
        out: ViewMut<'a> = Same(x),
        /// L is at least W - 1. The first W - 1 columns get the last of the history followed by x.
        conv_states: ViewMut<'a> = Updated[SLOTS, D, L],
    };
}

/// A checked call of either kind. The views are `[b, D, T]`, and without `x` the output is read.
struct Pass<'a> {
    shape: ConvShape,
    request: Request<'a>,
    weight: View<'a>,
    bias: Option<View<'a>>,
    x: Option<RawView>,
    out: RawView,
    state: RawView,
}

impl Pass<'_> {
    fn check(&self, words: &Words) -> Result<()> {
        let (ConvShape { channels, width, .. }, shape, history) =
            (self.shape, self.state.shape(), self.shape.width - 1);
        check::shape("weight", &self.weight.raw, &[channels, width], "it holds a filter for each channel of x")?;
        ensure!(
            (history..=MAX_COUNT).contains(&shape[2]),
            "{} has shape {shape:?}: expected [slots, {channels}, L], with L from {history} to 2^24",
            words.pool
        );
        self.request.check(words)
    }

    /// A GPU checks the request in the convolution's own kernel, so only the CPU has a schedule.
    fn stage(&self, staging: &mut Staging<'_>, route: Route, mends: bool) -> (ConvSlotCall, Option<Schedule>) {
        let out = staging.output(self.out.transposed(), Need::Any);
        let call = ConvSlotCall {
            route,
            shape: self.shape,
            weights: Weights::stage(staging, &self.weight, &self.bias),
            x: self.x.map_or(out, |x| staging.input(x.transposed(), Need::Any)),
            state: self.state.transposed(),
            out,
            request: self.request.stage(staging),
            mends,
        };
        (call, (route == Route::Cpu).then(|| self.request.schedule(staging)))
    }
}

/// # Safety
/// What [`Pass::stage`] returned is alive, and its outputs overlap nothing.
unsafe fn run(
    stream: &Stream,
    function: &'static str,
    explain: fn(&Fault) -> String,
    (call, schedule): &(ConvSlotCall, Option<Schedule>),
) -> Result<()> {
    // SAFETY: the caller's promises.
    unsafe {
        match schedule {
            _ if call.request.sequences == 0 => pass_state(stream, None, None, &[Some(&call.out)]),
            Some(schedule) => {
                schedule.run(stream, function, explain).and_then(|_| cpu::in_slots(call, &schedule.table))
            }
            None => gpu_slots::in_slots(stream, stream.fault_site(function, explain)?, call),
        }
    }
}

impl<'a> ConvStepPlan<'a> {
    fn pass(&self, outputs: &ConvStepOutputs<'_>) -> Result<Pass<'a>> {
        let ConvStepInputs { weight, bias, x, conv_state_indices, num_accepted_tokens, query_start_loc } = self.inputs;
        let (out, state) = match (x, &outputs.out, &outputs.x) {
            (Some(_), Some(out), None) | (None, None, Some(out)) => (out.raw, outputs.conv_state.raw),
            _ => return Err(Error::Value("expected either an x to read and an out, or an x to overwrite".into())),
        };
        x.map_or(Ok(()), |x| check::shape("out", &out, x.shape(), "it must match x"))?;
        let as_batch = |view: RawView| match (view.shape(), query_start_loc) {
            ([_, _], Some(_)) => Ok(view.transposed().with_unit_dimension(0)),
            ([_, _], None) => Ok(view.with_unit_dimension(2)),
            ([_, _, _], None) => Ok(view),
            (shape, _) => Err(Error::Value(format!(
                "x has shape {shape:?}: expected [batch, dim] or [batch, dim, tokens], or [tokens, dim] with query_start_loc"
            ))),
        };
        let (out, x) = (as_batch(out)?, x.map(|x| as_batch(x.raw)).transpose()?);
        let shape = ConvShape::check(&out, &weight.raw, self.problem.silu)?;
        let request = Request {
            sequences: query_start_loc.map_or(Ok(shape.batch), |offsets| count_sequences(STEP.offsets, &offsets))?,
            tokens: shape.tokens,
            offsets: query_start_loc,
            pool_size: state.shape()[0],
            null_block_id: self.problem.null_block_id,
            sources: conv_state_indices,
            counts: num_accepted_tokens,
            columns: num_accepted_tokens.map(|_| (state.shape()[2] + 2).saturating_sub(shape.width)),
            stores_last: true,
            ..Request::default()
        };
        Ok(Pass { shape, request, weight, bias, x, out, state })
    }
}

impl Op for ConvStep {
    type Problem<'a> = ConvSlotOptions;

    fn check(_: &Stream, _: &ConvStepInputs<'_>, options: &ConvSlotOptions) -> Result<ConvSlotOptions> {
        Ok(*options)
    }

    fn check_outputs(plan: &ConvStepPlan<'_>, outputs: &ConvStepOutputs<'_>) -> Result<()> {
        plan.pass(outputs)?.check(&STEP)
    }

    unsafe fn forward(plan: &ConvStepPlan<'_>, outputs: &ConvStepOutputs<'_>, work: Work<'_>) -> Result<()> {
        let (stream, pass) = (plan.stream, plan.pass(outputs)?);
        let describe = |staging: &mut Staging<'_>| pass.stage(staging, plan.choice().route, false);
        // SAFETY: the caller's promises.
        unsafe { work.run(describe, |staged| run(stream, plan.choice().op, |fault| STEP.explain(fault), staged)) }
    }
}

specs!(ConvPrefillPlan {
    /// The output: x's shape and dtype.
    out_spec = out,
});

impl<'a> ConvPrefillPlan<'a> {
    fn pass(&self, outputs: &ConvPrefillOutputs<'_>) -> Result<Pass<'a>> {
        let ConvPrefillInputs { x, weight, bias, query_start_loc, cache_indices, has_initial_state } = self.inputs;
        let (x, out, state) =
            (x.raw.with_unit_dimension(0), outputs.out.raw.with_unit_dimension(0), outputs.conv_states.raw);
        let shape = ConvShape::check(&x, &weight.raw, self.problem.silu)?;
        let request = Request {
            sequences: count_sequences(PREFILL.offsets, &query_start_loc)?,
            tokens: shape.tokens,
            offsets: Some(query_start_loc),
            pool_size: state.shape()[0],
            null_block_id: self.problem.null_block_id,
            sources: cache_indices,
            resumed: has_initial_state,
            restarts: true,
            stores_last: true,
            ..Request::default()
        };
        Ok(Pass { shape, request, weight, bias, x: Some(x), out, state })
    }
}

impl Op for ConvPrefill {
    type Problem<'a> = ConvSlotOptions;

    fn check(_: &Stream, _: &ConvPrefillInputs<'_>, options: &ConvSlotOptions) -> Result<ConvSlotOptions> {
        Ok(*options)
    }

    fn check_outputs(plan: &ConvPrefillPlan<'_>, outputs: &ConvPrefillOutputs<'_>) -> Result<()> {
        plan.pass(outputs)?.check(&PREFILL)
    }

    /// A GPU convolves all tokens as one sequence, and then mends the first few of each.
    unsafe fn forward(plan: &ConvPrefillPlan<'_>, outputs: &ConvPrefillOutputs<'_>, work: Work<'_>) -> Result<()> {
        let (stream, pass) = (plan.stream, plan.pass(outputs)?);
        let mut inputs = ConvInputs::new(View::new(plan.inputs.x.raw.with_unit_dimension(0)), pass.weight);
        inputs.bias = pass.bias;
        let options = ConvOptions { silu: pass.shape.silu, route: plan.problem.route };
        let whole = stream.properties().map(|_| ConvPlan::new(stream, &inputs, &options)).transpose()?;
        let into = |out: RawView| ConvOutputs::new(ViewMut::new(out.transposed()));
        let describe = |staging: &mut Staging<'_>| -> Result<_> {
            let staged = pass.stage(staging, plan.choice().route, whole.is_some());
            let bytes = whole.as_ref().map_or(Ok(0), |whole| whole.bytes_inside(&into(staged.0.out)))?;
            Ok((staged, staging.reserve(bytes)))
        };
        // SAFETY: the caller's promises, and the workspace was measured for this output.
        unsafe {
            work.run(describe, |staged| {
                let (staged, workspace) = staged.as_ref().map_err(Clone::clone)?;
                whole.as_ref().map_or(Ok(()), |whole| whole.queue_inside(&into(staged.0.out), *workspace))?;
                run(stream, plan.choice().op, |fault| PREFILL.explain(fault), staged)
            })
        }
    }
}
