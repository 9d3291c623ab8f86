//! One token's update of states in place.

use super::call::{Rule, UpdateCall};
use super::sizes::{self, MAX_COUNT};
use super::{Options, cpu, decode};
use crate::op::stage::{Need, Staging};
use crate::op::{Op, Operation, Passed, Work, check, form, operation, specs};
use crate::ops::slots::NullSlot;
use crate::tensor::RawView;
use crate::{Device, Error, Result, Stream, Tensor, View, ViewMut, error::ensure};

const MAX_CHANNELS: usize = 1 << 24;

operation! {
    /// Advances states by one token: for decode. A step on a GPU is one launch. It needs no workspace unless a tensor is
    /// not aligned to its elements, or the output or the indices have gaps.
    pub struct Update, plan UpdatePlan, function "selective_state_update";
    /// One token for each of b rows. Every tensor has a float dtype of its own, and any strides.
    ///
    /// Mamba-2 has one `dt`, `a`, `d` and `dt_bias` for each head: give them stride 0 along P and N, which is fastest.
    /// Mamba-1 has no heads: leave the H or G dimension out of every tensor, the state too.
    inputs UpdateInputs {
        /// That is `[b, H, P]`.
        x: View<'a> = Activation[..],
        /// The step before its bias and activation, `[b, H, P]`.
        dt: View<'a> = Float,
        /// The log decay for a step of 1, `[H, P, N]`.
        a as "A": View<'a> = Float,
        /// `[b, G, N]`.
        b as "B": View<'a> = Activation,
        /// `[b, G, N]`.
        c as "C": View<'a> = Activation;
        /// The weight of x in the output, `[H, P]`.
        d as "D": Option<View<'a>> = Float,
        /// The output's gate, `[b, H, P]`.
        z: Option<View<'a>> = Activation,
        /// `[H, P]`.
        dt_bias: Option<View<'a>> = Float,
        /// `[b]`, the slot of each row: distinct int32 or int64 indices, where a negative one marks padding, whose output is 0.
        /// Without it row i has slot i.
        state_batch_indices: Option<View<'a>> = Index,
    };
    options Options;
    /// What an [`UpdatePlan`] writes.
    outputs UpdateOutputs {
        /// `[slots, H, P, N]`, updated in place in its own float dtype and strides.
        state: ViewMut<'a> = Updated,
        /// The output, in x's shape and dtype.
        out: ViewMut<'a> = Like(x)[..],
    };
}

pub(crate) const UPDATE: Operation = form!(
    Update, operator "ssd_update", function "selective_state_update";
    |call, state: Passed<ViewMut<'_>> = Updated, inputs: UpdateInputs<'_>, dt_softplus: bool|
    UpdatePlan::new(call.stream(), &inputs, &Options { dt_softplus, route: call.route(), ..Options::default() })
);

pub(crate) const UPDATE_WITH_LIMIT: Operation = form!(
    Update, operator "ssd_update_with_limit", function "selective_state_update";
    |call, state: Passed<ViewMut<'_>> = Updated, inputs: UpdateInputs<'_>, options: Options|
    UpdatePlan::new(call.stream(), &inputs, &options)
);

pub(crate) const UPDATE_WITH_NULL: Operation = form!(
    Update, operator "ssd_update_with_null", function "selective_state_update";
    |call, state: Passed<ViewMut<'_>> = Updated, inputs: UpdateInputs<'_>, options: Options, null_block_id: Option<i64>|
    UpdatePlan::new(call.stream(), &inputs, &options)?.with_null_block_id(null_block_id)
);

#[derive(Debug, Clone, Copy)]
pub(crate) struct UpdateProblem {
    /// b, H, P and N.
    sizes: [usize; 4],
    groups: usize,
    has_heads: bool,
    rule: Rule,
    null_slot: NullSlot,
}

impl UpdateProblem {
    pub(super) fn check_state(&self, inputs: &UpdateInputs<'_>, state: &ViewMut<'_>, slots: usize) -> Result<()> {
        let [_, heads, head_size, state_size] = self.sizes;
        let expected: &[_] =
            if self.has_heads { &[slots, heads, head_size, state_size] } else { &[slots, head_size, state_size] };
        let (x, b) = (inputs.x.shape(), inputs.b.shape());
        check::shape("state", &state.raw, expected, format_args!("x has shape {x:?} and B {b:?}"))
    }

    #[inline(always)]
    pub(super) fn stage(
        &self,
        staging: &mut Staging<'_>,
        inputs: &UpdateInputs<'_>,
        outputs: &UpdateOutputs<'_>,
    ) -> UpdateCall {
        let Self { sizes: [batch, heads, head_size, state_size], groups, has_heads, rule, null_slot } = *self;
        let with_heads = |view: RawView, at| if has_heads { view } else { view.with_unit_dimension(at) };
        let mut input = |view: &View<'_>, at| staging.input(with_heads(view.raw, at), Need::Any);
        UpdateCall {
            batch,
            heads,
            head_size,
            groups,
            state_size,
            rule,
            state: with_heads(outputs.state.raw, 1),
            x: input(&inputs.x, 1),
            dt: input(&inputs.dt, 1),
            a: input(&inputs.a, 0),
            b: input(&inputs.b, 1),
            c: input(&inputs.c, 1),
            d: inputs.d.as_ref().map(|d| input(d, 0)),
            z: inputs.z.as_ref().map(|z| input(z, 1)),
            dt_bias: inputs.dt_bias.as_ref().map(|bias| input(bias, 0)),
            slots: inputs.state_batch_indices.as_ref().map(|view| staging.input(view.raw, Need::Flat)),
            null_slot: null_slot.among(&inputs.state_batch_indices),
            table: None,
            out: staging.output(with_heads(outputs.out.raw, 1), Need::Flat),
        }
    }
}

impl Op for Update {
    type Problem<'a> = UpdateProblem;

    fn check(_: &Stream, inputs: &UpdateInputs<'_>, options: &Options) -> Result<UpdateProblem> {
        let UpdateInputs { x, dt, a, b, c, d, z, dt_bias, .. } = inputs;
        let (batch, heads, head_size, groups, state_size) = match (x.shape(), b.shape()) {
            (&[batch, heads, size], &[_, groups, state_size]) => (batch, heads, size, groups, state_size),
            (&[batch, size], &[_, state_size]) => (batch, 1, size, 1, state_size),
            (x, b) => {
                return Err(Error::Value(format!(
                    "x has shape {x:?} and B {b:?}: expected [batch, heads, head size] and [batch, groups, state size], \
                     or both without their second dimension"
                )));
            }
        };
        sizes::heads([heads, head_size], [groups, state_size], MAX_CHANNELS / heads.max(1))?;
        ensure!(batch <= MAX_COUNT, "x has a batch of {batch}: the limit is 2^24");
        let skipped = 3 - x.shape().len();
        ensure!(b.shape()[0] == batch, "B has shape {:?}, but x has a batch of {batch}", b.shape());
        for (name, view, expected, because) in [
            ("C", Some(c), b.shape(), "it must match B"),
            ("dt", Some(dt), x.shape(), "it must match x"),
            ("z", z.as_ref(), x.shape(), "it must match x"),
            ("A", Some(a), &[heads, head_size, state_size][skipped..], "it must match one state"),
            ("D", d.as_ref(), &x.shape()[1..], "it must match one row of x"),
            ("dt_bias", dt_bias.as_ref(), &x.shape()[1..], "it must match one row of x"),
        ] {
            view.map_or(Ok(()), |view| check::shape(name, &view.raw, expected, because))?;
        }
        let sizes = [batch, heads, head_size, state_size];
        Ok(UpdateProblem {
            sizes,
            groups,
            has_heads: skipped == 0,
            rule: sizes::rule(options)?,
            null_slot: NullSlot::NONE,
        })
    }

    fn check_outputs(plan: &UpdatePlan<'_>, UpdateOutputs { state, .. }: &UpdateOutputs<'_>) -> Result<()> {
        let (name, batch) = ("state_batch_indices", plan.problem.sizes[0]);
        let slots = state.shape().first().copied().unwrap_or(batch);
        let Some(indices) = &plan.inputs.state_batch_indices else {
            return plan.problem.check_state(&plan.inputs, state, slots.max(batch));
        };
        check::shape(name, &indices.raw, &[batch], "it holds a slot for each row of x")?;
        plan.problem.check_state(&plan.inputs, state, slots)?;
        check::slots_or_null(name, indices, "state", slots, plan.problem.null_slot.0)
    }

    unsafe fn forward(plan: &UpdatePlan<'_>, outputs: &UpdateOutputs<'_>, work: Work<'_>) -> Result<()> {
        let describe = |staging: &mut Staging<'_>| plan.problem.stage(staging, &plan.inputs, outputs);
        // SAFETY: the caller's promises, and staging keeps those that routes rely on.
        unsafe {
            work.run(describe, |call| match plan.stream.device() {
                _ if call.batch == 0 => Ok(()),
                Device::Cuda(_) => decode::update(plan.stream, call),
                Device::Cpu => cpu::update(call),
            })
        }
    }
}

specs!(UpdatePlan {
    /// The output: x's shape and dtype.
    out_spec = out,
});

impl UpdatePlan<'_> {
    /// One more slot that means padding.
    pub fn with_null_block_id(mut self, slot: Option<i64>) -> Result<Self> {
        self.problem.null_slot = NullSlot::new(slot)?;
        Ok(self)
    }
}

/// Advances `state` by one token in place, and returns the output.
pub fn state_update(
    stream: &Stream,
    state: ViewMut<'_>,
    inputs: &UpdateInputs<'_>,
    options: &Options,
) -> Result<Tensor> {
    let plan = UpdatePlan::new(stream, inputs, options)?;
    let mut out = Tensor::empty(stream, plan.out_spec())?;
    plan.run(&mut UpdateOutputs::new(state, out.view_mut()), None)?;
    Ok(out)
}
