//! The chunked forward and backward.

use std::ops::RangeInclusive;

use super::call::{BackwardCall, CHUNK, ForwardCall, Shape};
use super::choose::Kernels;
use super::problem::Problem;
use super::{Inputs, Options, brief, cpu, hopper, invariant, packed, portable};
use crate::op::check::{self, raw};
use crate::op::stage::{Need, Staging, pass_state};
use crate::op::{Backward, Op, Operation, Passed, Tensors, TrainingContext, Work, form, operation, specs};
use crate::ops::slots::ReachedPool;
use crate::{DType, Device, DevicePtr, Result, Route, Stream, Tensor, TensorSpec, View, ViewMut, error::ensure};

const STATE: Need = Need::Dense(DType::F32);

operation! {
    /// The delta rule in chunks: for prefill and training. To plan a backward anew, set [`Options::route`] to the
    /// forward's.
    pub struct Chunk, plan ChunkPlan, function "chunk_kda";
    inputs Inputs;
    options Options;
    /// Where the chunked forward writes. A state's `rows` and `columns` are K and V, or V first.
    outputs ForwardOutputs {
        /// The output.
        o as "o" / "out": ViewMut<'a> = Like(q)[B, T, HV, V];
        /// The state after each sequence's last token.
        final_state as "final_state" / "final_state_out": Option<ViewMut<'a>>
            = F32[sequences, HV, rows, columns] if output_final_state,
        /// The state that enters each chunk of 64 tokens.
        intermediate_states: Option<ViewMut<'a>> = Like(k)[B, chunks, HV, rows, columns],
        /// The step size after its activation.
        beta_active: Option<ViewMut<'a>> = F32[tokens, HV],
        /// What the backward needs. It is dense, and aligned to 256 bytes on a GPU and to 16 on the CPU.
        tape as "tape" / "the tape": Option<ViewMut<'a>> = Tape[bytes],
    };
    /// The gradients of the forward's results. `None` means 0.
    #[derive(Default)]
    incoming OutputGradients {
        /// In the output's shape and dtype.
        o as "d_o" / "do": Option<View<'a>> = GradientOf(o),
        /// In the final state's shape, fp32.
        final_state as "d_final_state" / "dfinal_state": Option<View<'a>> = GradientOf(final_state),
    };
    gradients GradientOutputs, Gradients {
        q = GradientOf(q), k = GradientOf(k), v = GradientOf(v);
        g = GradientOf(g), beta = GradientOf(beta),
        a_log = WideGradientOf(A_log), dt_bias = WideGradientOf(dt_bias), initial_state = WideGradientOf(initial_state),
    };
    taped;
}

pub(crate) const CHUNK_WITH_BACKWARD: Operation = form!(
    Chunk, operator "chunk_delta_rule", function "chunk_kda", results [o, final_state], with backward;
    |call, inputs: Inputs<'_>, options: Options| ChunkPlan::new(call.stream(), &inputs, &options)
);

/// A packed batch's chunks are counted, unless `use_graph` leaves room for the most that it could have.
pub(crate) const CHUNK_WITH_STATES: Operation = form!(
    Chunk, operator "chunk_delta_rule_with_states", function "chunk_kda", results [o, final_state, intermediate_states];
    |call, inputs: Inputs<'_>, options: Options, output_final_state: Passed<bool>,
     cu_seqlens_cpu: Option<View<'_>> = Index, use_graph: bool| {
        let mut plan = ChunkPlan::new(call.stream(), &inputs, &options)?;
        if let Some(offsets) = inputs.cu_seqlens.filter(|_| !use_graph) {
            plan.problem.fewest_chunks = count_chunks(&plan, cu_seqlens_cpu, offsets)?;
            plan.problem.chunks = Some(plan.problem.fewest_chunks);
        } else {
            plan.problem.chunks = Some(plan.problem.shape.max_chunks(CHUNK));
        }
        Ok(plan)
    }
);

/// From the host's copy of the offsets, or else by waiting for them.
fn count_chunks(plan: &ChunkPlan<'_>, copy: Option<View<'_>>, offsets: View<'_>) -> Result<usize> {
    let (name, counted) = copy.map_or(("cu_seqlens", offsets), |copy| ("cu_seqlens_cpu", copy));
    check::indices(name, &counted.raw)?;
    check::shape(name, &counted.raw, offsets.shape(), "it is a copy of cu_seqlens")?;
    let values = check::downloaded_indices(name, plan.stream, &counted)?;
    check::ascending(name, values.iter().copied(), "q", plan.problem.shape.tokens, 0)?;
    Ok(packed::count_chunks(&values))
}

/// How many chunks a packed batch may have, if it has intermediate states.
fn allowed_chunks(plan: &ChunkPlan<'_>, outputs: &ForwardOutputs<'_>) -> Option<RangeInclusive<usize>> {
    outputs.intermediate_states.as_ref().map(|states| plan.problem.fewest_chunks..=states.shape()[1])
}

/// Whether the route can read and write an fp32 pool by itself. A beta above 1 may need a head's first state again,
/// after its last one has been stored.
pub(super) fn reaches_pools(plan: &ChunkPlan<'_>) -> bool {
    let (kernels, shape) = routed(plan, false);
    let is_plain = !shape.large_beta && !shape.batch_invariant && !plan.problem.is_empty();
    let is_unpadded =
        (shape.key_size, shape.value_size) == (plan.problem.shape.key_size, plan.problem.shape.value_size);
    matches!(kernels, Kernels::Fused(_)) && shape.scalar_gate && is_plain && is_unpadded
}

/// `by_chunks` is whether the state that enters each chunk is wanted, of brief sequences too.
fn routed<'a>(plan: &'a ChunkPlan<'_>, by_chunks: bool) -> (Kernels<'a>, Shape) {
    let (kernels, mut shape) = super::choose::routed(&plan.problem.shape, plan.target());
    let has_states = plan.inputs.initial_state.is_some() || plan.problem.pool.is_some();
    let stays_whole = by_chunks || has_states || shape.batch_invariant;
    if !stays_whole && !matches!(kernels, Kernels::Cpu) {
        shape.brief_tokens = brief::tokens(&shape);
    }
    (kernels, shape)
}

/// Zeroes the end of a tape that the route will not write. A compiled graph may give it more room than it needs.
///
/// # Safety
/// The tape is alive, and has been checked.
unsafe fn clear_surplus(plan: &ChunkPlan<'_>, outputs: &ForwardOutputs<'_>) -> Result<()> {
    let Some(tape) = &outputs.tape else { return Ok(()) };
    let needed = if plan.problem.is_empty() { 0 } else { plan.tape_spec().bytes() };
    let used = match plan.inputs.cu_seqlens.filter(|offsets| offsets.device() == Device::Cpu) {
        Some(offsets) => {
            let chunks = packed::count_chunks(&Vec::from_iter(check::host_indices(&offsets)));
            needed / plan.problem.shape.max_chunks(CHUNK).max(1) * chunks
        }
        None => needed,
    };
    // SAFETY: the caller's promises.
    unsafe { plan.stream.zero(tape.ptr().add_bytes(used), tape.raw.spec().bytes() - used) }
}

impl Op for Chunk {
    type Problem<'a> = Problem;

    fn check(stream: &Stream, inputs: &Inputs<'_>, options: &Options) -> Result<Problem> {
        let mut problem = Problem::check(inputs, options)?;
        if stream.is_batch_invariant() {
            (problem.shape.batch_invariant, problem.shape.large_beta) = (true, options.allow_neg_eigval);
        }
        Ok(problem)
    }

    fn function(problem: &Problem) -> &'static str {
        if problem.shape.scalar_gate { "chunk_gated_delta_rule" } else { "chunk_kda" }
    }

    fn why_untuned(problem: &Problem) -> Option<&'static str> {
        super::choose::why_chunks_are_untuned(&problem.shape)
    }

    fn size(plan: &ChunkPlan<'_>, name: &str) -> Option<usize> {
        let (problem, &(kernels, ref shape)) = (&plan.problem, &routed(plan, false));
        match name {
            "chunks" if shape.packed => problem.chunks,
            "chunks" => Some(shape.tokens.div_ceil(CHUNK)),
            "tokens" => Some(shape.rows()),
            "bytes" if problem.is_empty() => Some(1),
            "bytes" => Some(1.max(match kernels {
                Kernels::Fused(gpu) => hopper::tape_bytes(shape, gpu),
                Kernels::Portable(gpu, _) => portable::tape_bytes(shape, gpu),
                Kernels::Cpu => cpu::tape_bytes(shape),
            })),
            _ => problem.state_size(name),
        }
    }

    fn spec(plan: &ChunkPlan<'_>, name: &str) -> Result<Option<TensorSpec>> {
        // An initial state that was left out is zeros, which still have a gradient.
        (name == "initial_state").then(|| plan.spec("final_state")).transpose()
    }

    fn check_outputs(plan: &ChunkPlan<'_>, outputs: &ForwardOutputs<'_>) -> Result<()> {
        let both = outputs.intermediate_states.is_some() && outputs.tape.is_some();
        ensure!(!both, "intermediate_states cannot be asked for together with a tape");
        let on_host = plan.inputs.cu_seqlens.filter(|offsets| offsets.device() == Device::Cpu);
        let counted = on_host.zip(allowed_chunks(plan, outputs));
        counted.map_or(Ok(()), |(offsets, allowed)| packed::check_chunks(&offsets, allowed).map(drop))
    }

    unsafe fn forward(plan: &ChunkPlan<'_>, outputs: &ForwardOutputs<'_>, work: Work<'_>) -> Result<()> {
        let (stream, problem, taped) = (plan.stream, &plan.problem, outputs.tape.is_some());
        let &(kernels, ref shape) = &routed(plan, outputs.intermediate_states.is_some());
        if problem.is_empty() {
            let (first, last) = (raw(&plan.inputs.initial_state).copied(), raw(&outputs.final_state));
            let zeros = [Some(&outputs.o.raw), raw(&outputs.intermediate_states), raw(&outputs.beta_active)];
            // SAFETY: the caller's promises.
            return packed::run_empty(plan, work, || unsafe {
                clear_surplus(plan, outputs)?;
                pass_state(stream, first, last, &zeros)
            });
        }
        let describe = |staging: &mut Staging<'_>| {
            let call = problem.stage_as(shape, staging, &plan.inputs, STATE, true);
            let mut states = |view: &Option<ViewMut<'_>>, need| {
                let wanted = raw(view).filter(|view| view.spec().elements() > 0);
                wanted.map(|view| problem.keys_first(staging.padded_output(*view, need, &problem.state_sizes(shape))))
            };
            let out = ForwardCall {
                final_state: states(&outputs.final_state, STATE),
                pool: problem.pool.map(|pool| ReachedPool { states: problem.keys_first(pool.states), ..pool }),
                intermediate_states: states(&outputs.intermediate_states, Need::Dense(shape.dtype)),
                o: staging.padded_output(outputs.o.raw, Need::Dense(shape.dtype), &[shape.value_size]),
                beta_active: raw(&outputs.beta_active).map(|view| staging.output(*view, Need::Flat)),
                tape: outputs.tape.as_ref().map(ViewMut::ptr),
                workspace: staging.reserve(
                    match kernels {
                        Kernels::Fused(gpu) => hopper::forward_workspace_bytes(shape, gpu, taped),
                        Kernels::Portable(gpu, _) => portable::forward_workspace_bytes(shape, gpu, taped),
                        Kernels::Cpu => cpu::forward_workspace_bytes(shape, taped),
                    }
                    .max(brief::workspace_bytes(
                        shape,
                        stream.properties(),
                        outputs.final_state.is_some(),
                        false,
                    )),
                ),
            };
            (call, out)
        };
        // SAFETY: the caller's promises, and staging keeps those that routes rely on.
        unsafe {
            work.run(describe, |(call, out)| {
                invariant::check_beta_on_host(call)?;
                clear_surplus(plan, outputs)?;
                match kernels {
                    Kernels::Fused(gpu) => hopper::forward(stream, gpu, call, out),
                    Kernels::Portable(gpu, scans) => portable::forward(stream, gpu, scans, call, out),
                    Kernels::Cpu => cpu::forward(call, out),
                }?;
                brief::forward(stream, call, out)?;
                invariant::check_beta_on_gpu(stream, plan.choice().op, call, out)?;
                packed::close_forward(stream, plan.choice().op, call, out, allowed_chunks(plan, outputs))
            })
        }
    }
}

impl Backward for Chunk {
    unsafe fn backward(
        plan: &ChunkPlan<'_>,
        tape: DevicePtr,
        incoming: &OutputGradients<'_>,
        to: &GradientOutputs<'_>,
        work: Work<'_>,
    ) -> Result<()> {
        let (stream, problem, &(kernels, ref shape)) = (plan.stream, &plan.problem, &routed(plan, false));
        if problem.is_empty() {
            let (last, all) = (raw(&incoming.final_state).copied(), Vec::from_iter(to.views()));
            // SAFETY: the caller's promises. Every gradient is zeroed before the state's is copied.
            return work.direct(|| unsafe { pass_state(stream, last, raw(&to.initial_state), &all) });
        }
        let describe = |staging: &mut Staging<'_>| {
            let reads_values = matches!(kernels, Kernels::Cpu) || shape.brief_tokens > 0;
            let call = problem.stage_as(shape, staging, &plan.inputs, STATE, reads_values);
            let sizes = problem.state_sizes(shape);
            let has_states = incoming.final_state.is_some() || to.initial_state.is_some();
            let out = BackwardCall {
                dq: staging.required(&to.q, call.q),
                dk: staging.required(&to.k, call.k),
                dv: staging.required(&to.v, call.v),
                dg: staging.required(&to.g, call.g),
                d_beta: staging.required(&to.beta, call.beta),
                d_a_log: raw(&to.a_log).map(|view| staging.output(*view, Need::Flat)),
                d_dt_bias: raw(&to.dt_bias).map(|view| {
                    let (rows, channels) = problem.bias_channels(*view, shape);
                    staging.padded_output(rows, Need::Flat, channels)
                }),
                d_initial_state: raw(&to.initial_state)
                    .map(|view| problem.keys_first(staging.padded_output(*view, STATE, &sizes))),
                d_final_state: incoming
                    .final_state
                    .map(|view| problem.keys_first(staging.padded_input(view.raw, STATE, &sizes))),
                d_o: match incoming.o {
                    Some(view) => staging.padded_input(view.raw, Need::Rows(shape.dtype), &[shape.value_size]),
                    None => staging.constant(call.v.spec().with_dtype(shape.dtype), 0.0),
                },
                tape,
                workspace: staging.reserve(
                    match kernels {
                        Kernels::Fused(gpu) => hopper::backward_workspace_bytes(shape, gpu),
                        Kernels::Portable(gpu, _) => portable::backward_workspace_bytes(shape, gpu),
                        Kernels::Cpu => cpu::backward_workspace_bytes(shape),
                    }
                    .max(brief::workspace_bytes(shape, stream.properties(), has_states, true)),
                ),
            };
            (call, out)
        };
        // SAFETY: as in the forward, and the caller vouches for the tape.
        unsafe {
            work.run(describe, |(call, out)| {
                match kernels {
                    Kernels::Fused(gpu) => hopper::backward(stream, gpu, call, out),
                    Kernels::Portable(gpu, scans) => portable::backward(stream, gpu, scans, call, out),
                    Kernels::Cpu => cpu::backward(call, out),
                }?;
                brief::backward(stream, call, out)?;
                packed::close_backward(stream, plan.choice().op, call, out)
            })
        }
    }
}

specs!(ChunkPlan {
    /// The output: v's shape in q's dtype.
    o_spec = o,
    /// The final state: fp32 `[N, HV, K, V]`, or V first.
    final_state_spec = final_state,
    /// The step size after its activation: fp32 `[B * T, HV]`.
    beta_active_spec = beta_active,
});

impl ChunkPlan<'_> {
    /// The state that enters each chunk: `[B, NT, HV, K, V]` or V first, in k's dtype. Chunks restart with each sequence.
    ///
    /// For a packed batch NT is `chunks`, or else `ceil(T/64) + N - 1`, which is always enough. Too few are an error,
    /// and spare entries are zeros. Otherwise NT is `ceil(T/64)`, whatever `chunks` says.
    pub fn intermediate_states_spec(&self, chunks: Option<usize>) -> Result<TensorSpec> {
        let mut counted = self.clone();
        counted.problem.chunks = chunks.or(Some(self.problem.shape.max_chunks(CHUNK)));
        counted.spec("intermediate_states")
    }

    /// The tape: bytes whose layout belongs to the route. It is never empty.
    pub fn tape_spec(&self) -> TensorSpec {
        TensorSpec::of(DType::U8, &[Chunk::size(self, "bytes").unwrap_or(1)])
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
        // SAFETY: the caller's promise.
        unsafe { self.queue_backward(Some(&tape.raw), incoming, gradients, workspace) }
    }
}

/// The results of a forward pass.
#[derive(Debug)]
#[non_exhaustive]
pub struct Forward {
    /// The output, `[B, T, HV, V]`.
    pub o: Tensor,
    /// The state after each sequence's last token, in fp32.
    pub final_state: Tensor,
    /// The route that ran.
    pub route: Route,
}

/// What a [`training_forward`] leaves for [`training_backward`].
pub type RecurrentKdaTrainingContext<'a> = TrainingContext<'a, Chunk, Tensor>;

impl RecurrentKdaTrainingContext<'_> {
    /// Bytes whose layout belongs to the route.
    pub fn state_checkpoints(&self) -> &Tensor {
        &self.tape
    }

    /// The step size after its activation: fp32 `[B * T, HV]`.
    pub fn beta_active(&self) -> &Tensor {
        &self.kept
    }
}

/// Runs the sequences in chunks, and keeps nothing for a backward.
pub fn forward(stream: &Stream, inputs: &Inputs<'_>, options: &Options) -> Result<Forward> {
    let plan = ChunkPlan::new(stream, inputs, options)?;
    let [o, final_state] = plan.results(["o", "final_state"])?;
    Ok(Forward { o, final_state, route: plan.choice().route })
}

/// Runs the sequences in chunks, and keeps what [`training_backward`] needs.
pub fn training_forward<'a>(
    stream: &'a Stream,
    inputs: &Inputs<'a>,
    options: &Options,
) -> Result<(Forward, RecurrentKdaTrainingContext<'a>)> {
    let plan = ChunkPlan::new(stream, inputs, options)?;
    let [o, final_state, beta_active, tape] = plan.results(["o", "final_state", "beta_active", "tape"])?;
    let forward = Forward { o, final_state, route: plan.choice().route };
    Ok((forward, TrainingContext { plan, tape, kept: beta_active }))
}

/// The gradients of the inputs of a [`training_forward`], on its stream. It may be repeated, and gives the same bits.
pub fn training_backward(
    context: &RecurrentKdaTrainingContext<'_>,
    incoming: &OutputGradients<'_>,
) -> Result<Gradients> {
    context.gradients(incoming)
}
