//! The chunked forward of a serving engine: from and into a pool, and with checkpoints for prefix caching.
//!
//! Where a route cannot reach the named slots by itself, they are moved to and from the scan's own fp32 states. Checkpoints are the final states of one more scan,
//! in which each sequence is cut in two, so they are exactly what a prompt of that length would leave.

use super::chunk::reaches_pools;
use super::problem::Problem;
use super::{Chunk, ChunkPlan, ForwardOutputs, Inputs, Options};
use crate::op::check::raw;
use crate::op::stage::{Need, Staging, pass_state};
use crate::op::{Op, Operation, Updates, Work, form, operation, specs, tensors};
use crate::ops::slots::{Move, ReachedPool, Request, Schedule, Words};
use crate::tensor::RawView;
use crate::{DType, Device, DevicePtr, Result, Stream, TensorSpec, View, ViewMut, error::ensure};

const WORDS: Words = Words::new("cu_seqlens", "q", "initial_state", "ssm_state_indices");

tensors! {
    /// What an engine says of each of the N sequences.
    #[derive(Clone, Copy, Default)]
    pub struct Prompts {;
        /// int32 or int64 slots of the pool, where a negative one is padding. Without it sequence i has slot i.
        ssm_state_indices: Option<View<'a>> = Index,
        /// Bools or integers: whether a sequence starts from its slot, and not from zero. Without it all do.
        has_initial_state: Option<View<'a>> = Any,
        /// int32 or int64: the tokens before the checkpoint, a multiple of 64 below the length. 0 or less asks for none.
        checkpoint_offsets: Option<View<'a>> = Index,
    }
}

/// The tokens, and their slots.
pub type PrefillInputs<'a> = (Inputs<'a>, Prompts<'a>);

operation! {
    /// The delta rule in chunks, for an engine's prefill. It has no backward.
    pub struct Prefill, plan PrefillPlan, function "chunk_kda";
    inputs PrefillInputs;
    options Options;
    /// What a [`PrefillPlan`] writes. A state's `rows` and `columns` are K and V, or V first.
    outputs PrefillOutputs {
        /// The output.
        o as "o" / "out": ViewMut<'a> = Like(q)[B, T, HV, V];
        /// The state after each sequence's last token, without a pool.
        final_state: Option<ViewMut<'a>> = F32[sequences, HV, rows, columns] if output_final_state,
        /// `[slots, HV, rows, columns]` in any float dtype. It takes the place of both the initial and the final state.
        pool as "pool" / "initial_state": Option<ViewMut<'a>> = Updated,
        /// In any float dtype. It goes together with [`Prompts::checkpoint_offsets`], and other rows are left alone.
        checkpoint_state: Option<ViewMut<'a>> = Updated[sequences, HV, rows, columns],
    };
}

pub(crate) const PREFILL: Operation = form!(
    Prefill, operator "chunk_delta_rule_prefill", function "chunk_kda";
    |call, inputs: Inputs<'_>, options: Options, states: Updates<Prefill>, prompts: Prompts<'_>,
     null_block_id: Option<i64>|
    Ok(PrefillPlan::new(call.stream(), &(inputs, prompts), &options)?.with_null_block_id(null_block_id))
);

#[derive(Debug, Clone, Copy)]
pub(crate) struct PrefillProblem {
    scan: Problem,
    options: Options,
    null_block_id: Option<i64>,
}

/// One run of the chunked forward.
#[derive(Clone, Copy)]
struct Scan<'a> {
    inputs: Inputs<'a>,
    o: RawView,
    final_state: Option<RawView>,
    pool: Option<ReachedPool>,
}

impl Scan<'_> {
    fn outputs(&self) -> ForwardOutputs<'static> {
        let mut outputs = ForwardOutputs::new(ViewMut::new(self.o));
        outputs.final_state = self.final_state.map(ViewMut::new);
        outputs
    }

    fn plan<'b>(&self, stream: &'b Stream, inputs: &Inputs<'b>, options: &Options) -> Result<ChunkPlan<'b>> {
        let mut plan = ChunkPlan::new(stream, inputs, options)?;
        plan.problem.pool = self.pool;
        Ok(plan)
    }

    /// Offsets on the CPU are checked by a plan, and may not be written yet. So zeros stand in for them.
    fn workspace_bytes(&self, stream: &Stream, options: &Options) -> Result<usize> {
        let on_host = self.inputs.cu_seqlens.filter(|offsets| offsets.device() == Device::Cpu);
        let (zeros, mut inputs) = (vec![0; on_host.map_or(0, |offsets| offsets.shape()[0])], self.inputs);
        if on_host.is_some() {
            inputs.cu_seqlens = Some(View::from_slice::<i32>(&zeros, &[zeros.len()])?);
        }
        self.plan(stream, &inputs, options)?.bytes_inside(&self.outputs())
    }

    /// # Safety
    /// Its tensors are alive, the outputs overlap nothing, and the workspace has the bytes that were measured.
    unsafe fn run(&self, stream: &Stream, options: &Options, workspace: DevicePtr) -> Result<()> {
        // SAFETY: the caller's promises.
        unsafe { self.plan(stream, &self.inputs, options)?.queue_inside(&self.outputs(), workspace) }
    }
}

/// The first of each pair of states.
fn firsts(pairs: RawView) -> Result<RawView> {
    let (mut shape, mut strides) = (pairs.shape().to_vec(), pairs.strides().to_vec());
    (shape[0], strides[0]) = (shape[0] / 2, 2 * strides[0]);
    RawView::strided(pairs.device, pairs.ptr, TensorSpec::of(pairs.dtype(), &shape), &strides)
}

/// `[B, T, ...]` as `[1, B * T, ...]`.
fn as_one_row(staging: &mut Staging<'_>, view: RawView) -> RawView {
    let shape = view.shape();
    if shape[0] == 1 {
        view
    } else {
        staging.input(view, Need::Flat).reshaped(&[&[1, shape[0] * shape[1]], &shape[2..]].concat())
    }
}

specs!(PrefillPlan {
    /// The output: v's shape in q's dtype.
    o_spec = o,
    /// The final state: fp32 `[N, HV, K, V]`, or V first.
    final_state_spec = final_state,
});

impl<'a> PrefillPlan<'a> {
    /// One more slot that means padding.
    pub fn with_null_block_id(mut self, slot: Option<i64>) -> Self {
        self.problem.null_block_id = slot;
        self
    }

    fn request(&self, outputs: &PrefillOutputs<'_>) -> Request<'a> {
        let ((inputs, prompts), shape) = (&self.inputs, &self.problem.scan.shape);
        Request {
            sequences: shape.sequences,
            tokens: shape.tokens,
            offsets: inputs.cu_seqlens,
            pool_size: outputs.pool.as_ref().and_then(|pool| pool.shape().first().copied()).unwrap_or(shape.sequences),
            null_block_id: self.problem.null_block_id,
            sources: prompts.ssm_state_indices,
            resumed: prompts.has_initial_state,
            stores_last: outputs.pool.is_some(),
            checkpoints: prompts.checkpoint_offsets,
            ..Request::default()
        }
    }

    /// The scan whose sequences are cut at the checkpoints. It borrows the place of the real output.
    fn cut_scan(&self, staging: &mut Staging<'_>, o: RawView, has_states: bool) -> Result<Scan<'a>> {
        let (mut inputs, state) = (self.inputs.0, self.final_state_spec());
        let count = 2 * self.problem.scan.shape.sequences;
        let pairs = TensorSpec::new(DType::F32, &[&[count], &state.shape()[1..]].concat())?;
        for view in
            [&mut inputs.q, &mut inputs.k, &mut inputs.v].into_iter().chain(&mut inputs.g).chain(&mut inputs.beta)
        {
            *view = View::new(as_one_row(staging, view.raw));
        }
        inputs.cu_seqlens = Some(View::new(staging.scratch(TensorSpec::of(Schedule::CUT_DTYPE, &[count + 1]))));
        inputs.initial_state = has_states.then(|| View::new(staging.constant(pairs, 0.0)));
        Ok(Scan { inputs, o: as_one_row(staging, o), final_state: Some(staging.scratch(pairs)), pool: None })
    }
}

impl Op for Prefill {
    type Problem<'a> = PrefillProblem;

    fn check(stream: &Stream, (inputs, _): &PrefillInputs<'_>, options: &Options) -> Result<PrefillProblem> {
        Ok(PrefillProblem { scan: Chunk::check(stream, inputs, options)?, options: *options, null_block_id: None })
    }

    fn function(problem: &PrefillProblem) -> &'static str {
        Chunk::function(&problem.scan)
    }

    fn why_untuned(problem: &PrefillProblem) -> Option<&'static str> {
        Chunk::why_untuned(&problem.scan)
    }

    fn size(plan: &PrefillPlan<'_>, name: &str) -> Option<usize> {
        plan.problem.scan.state_size(name)
    }

    fn check_outputs(plan: &PrefillPlan<'_>, outputs: &PrefillOutputs<'_>) -> Result<()> {
        let ((inputs, prompts), request) = (&plan.inputs, plan.request(outputs));
        ensure!(
            prompts.checkpoint_offsets.is_some() == outputs.checkpoint_state.is_some(),
            "only one of checkpoint_offsets and checkpoint_state is given: expected both or neither"
        );
        if let Some(pool) = raw(&outputs.pool) {
            ensure!(
                inputs.initial_state.is_none() && outputs.final_state.is_none(),
                "a pool is both the initial and the final state, so neither may be given with it"
            );
            plan.problem.scan.check_states("initial_state", pool, request.pool_size)?;
        } else {
            ensure!(
                prompts.ssm_state_indices.is_none() && prompts.has_initial_state.is_none(),
                "ssm_state_indices and has_initial_state need a pool of states, but none is given"
            );
        }
        request.check(&WORDS)
    }

    unsafe fn forward(plan: &PrefillPlan<'_>, outputs: &PrefillOutputs<'_>, work: Work<'_>) -> Result<()> {
        let (stream, options, request) = (plan.stream, &plan.problem.options, plan.request(outputs));
        let (pool, checkpoints) = (raw(&outputs.pool).copied(), raw(&outputs.checkpoint_state).copied());
        let describe = |staging: &mut Staging<'_>| -> Result<_> {
            let (o, mut schedule) = (staging.output(outputs.o.raw, Need::Flat), request.schedule(staging));
            let mut scan =
                Scan { inputs: plan.inputs.0, o, final_state: raw(&outputs.final_state).copied(), pool: None };
            let sources = pool.or(scan.inputs.initial_state.map(|state| staging.input(state.raw, Need::Any)));
            if let Some(reached) = pool.filter(|pool| pool.dtype() == DType::F32).and_then(|pool| schedule.reach(pool))
            {
                scan.pool = reaches_pools(&ChunkPlan::new(stream, &scan.inputs, options)?).then_some(reached);
            }
            if pool.is_some() && scan.pool.is_none() {
                scan.inputs.initial_state = Some(View::new(staging.scratch(plan.final_state_spec())));
                scan.final_state = Some(staging.scratch(plan.final_state_spec()));
            }
            let cut = checkpoints.map(|_| plan.cut_scan(staging, o, sources.is_some())).transpose()?;
            schedule.cut_offsets = cut.and_then(|cut| raw(&cut.inputs.cu_seqlens).copied());
            let bytes = cut.map_or(Ok(0), |cut| cut.workspace_bytes(stream, options))?;
            Ok((schedule, sources, scan, cut, staging.reserve(bytes.max(scan.workspace_bytes(stream, options)?))))
        };
        // SAFETY: the caller's promises. The scans' states lie in the workspace, and are written before they are read.
        unsafe {
            work.run(describe, |staged| {
                let &(schedule, sources, scan, cut, workspace) = staged.as_ref().map_err(Clone::clone)?;
                let move_states = |way, from: Option<RawView>, to: Option<RawView>, out| {
                    from.zip(to).map_or(Ok(()), |(from, to)| schedule.move_states(stream, way, [from, to], out))
                };
                if !schedule.run(stream, plan.choice().op, |fault| WORDS.explain(fault))? {
                    let first = raw(&plan.inputs.0.initial_state).copied();
                    return pass_state(stream, first, raw(&outputs.final_state), &[Some(&scan.o)]);
                }
                if let Some(cut) = cut {
                    let first = cut.inputs.initial_state.map(|pairs| firsts(pairs.raw)).transpose()?;
                    move_states(Move::FromSources, sources, first, None)?;
                    cut.run(stream, options, workspace)?;
                }
                move_states(Move::FromSources, pool, raw(&scan.inputs.initial_state).copied(), None)?;
                scan.run(stream, options, workspace)?;
                let at_cuts = cut.and_then(|cut| cut.final_state).map(firsts).transpose()?;
                move_states(Move::AtCheckpoints, at_cuts, checkpoints, Some(scan.o))?;
                scan.pool.map_or(Ok(()), |_| schedule.fill_rows(stream, scan.o))?;
                move_states(Move::ToLasts(DevicePtr::NULL), scan.final_state, pool, Some(scan.o))
            })
        }
    }
}
