//! The two functions that turn a chunk's tokens into a state.

use super::call::{ChunkStateCall, Chunks, VarlenStateCall};
use super::faults::require;
use super::scanner::stage_states;
use super::sizes::{self, MAX_CHUNK_SIZE, MAX_COUNT, MAX_ROWS, MAX_SIZE};
use super::wrapped::wrapped_plan;
use super::{Options, cpu};
use crate::kernels::ssd::{FAULT_UNCOVERED, FAULT_WRONG_CHUNK};
use crate::op::check::{self, host_indices};
use crate::op::stage::{Need, Staging};
use crate::op::{Call, Op, Operation, Passed, Work, form, operation, tensors};
use crate::{DType, Device, Result, Stream, Tensor, TensorSpec, View, ViewMut, error::ensure};

tensors! {
    /// The tokens and steps of K chunks of at most Q tokens, all on one device and with any strides.
    #[derive(Clone, Copy)]
    pub struct ChunkInputs {
        /// bf16, fp16 or fp32.
        b as "B": View<'a> = Activation[T, G, N],
        /// bf16, fp16 or fp32.
        x: View<'a> = Activation[T, H, P],
        /// The activated steps: [`CumsumOutputs::dt_out`](super::CumsumOutputs::dt_out).
        dt: View<'a> = Float[H, K, Q],
        /// The running sums of the log decays.
        da_cumsum as "dA_cumsum": View<'a> = Float[H, K, Q],
    }
}

impl ChunkInputs<'_> {
    /// Returns the sizes, with the tensors not yet staged.
    fn check(&self) -> Result<Chunks> {
        let Self { b, x, dt, da_cumsum } = self;
        let [[tokens, heads, head_size], [_, groups, state_size], [_, chunks, chunk_size]] =
            [x, b, dt].map(|view| [0, 1, 2].map(|axis| view.shape()[axis]));
        let dtype = sizes::operand_dtype(&[("x", Some(x)), ("B", Some(b))])?;
        sizes::heads([heads, head_size], [groups, state_size], MAX_SIZE)?;
        sizes::within("dt", "tokens in a chunk", chunk_size, MAX_CHUNK_SIZE)?;
        ensure!(tokens <= MAX_ROWS, "x has {tokens} tokens: the limit is 2^30");
        ensure!(chunks <= MAX_COUNT, "dt has {chunks} chunks: the limit is 2^24");
        let [b, x, dt, da_cumsum] = [b, x, dt, da_cumsum].map(|view| view.raw);
        Ok(Chunks { tokens, heads, head_size, groups, state_size, chunks, chunk_size, dtype, x, b, dt, da_cumsum })
    }
}

impl Chunks {
    fn states_spec(&self, dtype: DType, count: usize) -> Result<TensorSpec> {
        TensorSpec::new(dtype, &[count, self.heads, self.head_size, self.state_size])
    }

    fn staged(&self, staging: &mut Staging<'_>) -> Self {
        let [x, b] = [self.x, self.b].map(|view| staging.input(view, Need::Rows(self.dtype)));
        let [dt, da_cumsum] = [self.dt, self.da_cumsum].map(|view| staging.input(view, Need::Dense(DType::F32)));
        Self { x, b, dt, da_cumsum, ..*self }
    }
}

/// The options of a form that has none but the route.
fn routed(call: &Call<'_>) -> Options {
    Options { route: call.route(), ..Options::default() }
}

tensors! {
    #[derive(Clone, Copy)]
    pub(super) struct Offsets {
        cu_chunk_seqlens: View<'a> = Index[OFFSETS],
    }
}

type ChunkStateInputs<'a> = (ChunkInputs<'a>, Offsets<'a>);

operation! {
    pub(super) struct ChunkState, plan PlannedChunks, function "chunk_state_fwd";
    inputs ChunkStateInputs;
    options Options;
    outputs ViewMut(states: ViewMut<'_> = Float[K, H, P, N]);
}

wrapped_plan! {
    /// Checked inputs and the route that will find what each chunk adds to the state. Nothing passes between chunks.
    pub struct ChunkStatePlan(PlannedChunks), outputs ViewMut
}

pub(crate) const CHUNK_STATE: Operation = form!(
    ChunkState, operator "ssd_chunk_state", function "chunk_state_fwd";
    |call, inputs: ChunkInputs<'_>, offsets: Offsets<'_>, states_in_fp32: bool| {
        let mut plan = PlannedChunks::new(call.stream(), &(inputs, offsets), &routed(call))?;
        plan.problem.1 = Some(if states_in_fp32 { DType::F32 } else { inputs.b.dtype() });
        Ok(plan)
    }
);

pub(crate) const CHUNK_STATE_INTO: Operation = form!(
    ChunkState, operator "ssd_chunk_state_into", function "chunk_state_fwd";
    |call, inputs: ChunkInputs<'_>, offsets: Offsets<'_>, states: Passed<ViewMut<'_>> = Float|
    PlannedChunks::new(call.stream(), &(inputs, offsets), &routed(call))
);

impl Op for ChunkState {
    /// With the dtype of new states. Given ones may have any.
    type Problem<'a> = (Chunks, Option<DType>);

    fn check(_: &Stream, (inputs, offsets): &ChunkStateInputs<'_>, _: &Options) -> Result<(Chunks, Option<DType>)> {
        let chunks = inputs.check()?;
        check_chunk_offsets(&offsets.cu_chunk_seqlens, &chunks)?;
        Ok((chunks, None))
    }

    fn spec(plan: &PlannedChunks<'_>, _states: &str) -> Result<Option<TensorSpec>> {
        let (chunks, dtype) = &plan.problem;
        dtype.map(|dtype| chunks.states_spec(dtype, chunks.chunks)).transpose()
    }

    unsafe fn forward(plan: &PlannedChunks<'_>, states: &ViewMut<'_>, work: Work<'_>) -> Result<()> {
        let describe = |staging: &mut Staging<'_>| ChunkStateCall {
            inputs: plan.problem.0.staged(staging),
            offsets: staging.input(plan.inputs.1.cu_chunk_seqlens.raw, Need::Flat),
            states: stage_states(staging, states),
        };
        // SAFETY: the caller's promises, and staging keeps those that routes rely on.
        unsafe {
            work.run(describe, |call| match plan.stream.device() {
                _ if call.inputs.chunks == 0 => Ok(()),
                Device::Cuda(_) => super::chunk_state::chunk_state(plan.stream, call),
                Device::Cpu => cpu::chunk_state(call),
            })
        }
    }
}

impl<'a> ChunkStatePlan<'a> {
    /// Checks the inputs and picks the route. Of the options only [`Options::route`] counts.
    pub fn new(
        stream: &'a Stream,
        inputs: &ChunkInputs<'a>,
        cu_chunk_seqlens: View<'a>,
        options: &Options,
    ) -> Result<Self> {
        PlannedChunks::new(stream, &(*inputs, Offsets::new(cu_chunk_seqlens)), options).map(Self)
    }

    /// The result: `[K, H, P, N]` in a float dtype of the caller's choice.
    pub fn states_spec(&self, dtype: DType) -> Result<TensorSpec> {
        let (chunks, _) = &self.0.problem;
        chunks.states_spec(sizes::state_dtype(dtype)?, chunks.chunks)
    }
}

tensors! {
    /// The S sequences whose final states a [`VarlenStatePlan`] finds. Indices are int32 or int64.
    ///
    /// `last_chunk_indices` and `cu_chunk_seqlens` go together. Without them chunk c starts at token `c Q`.
    #[derive(Clone, Copy)]
    pub struct Sequences {
        /// S + 1 offsets. Any number of sequences may share a chunk.
        cu_seqlens: View<'a> = Index[OFFSETS],
        /// The state that enters each chunk, for the sequence that is running there.
        chunk_states: View<'a> = Float[K, H, P, N];
        /// `None` means 0.
        initial_states: Option<View<'a>> = Float[sequences, H, P, N],
        /// The chunk in which each sequence ends.
        last_chunk_indices: Option<View<'a>> = Uploaded[sequences],
        /// The K + 1 offsets of the chunks.
        cu_chunk_seqlens: Option<View<'a>> = Uploaded,
    }
}

impl<'a> Sequences<'a> {
    fn indexed(&self) -> Option<[View<'a>; 2]> {
        Some([self.last_chunk_indices?, self.cu_chunk_seqlens?])
    }

    /// Returns how many there are.
    fn check(&self, chunks: &Chunks) -> Result<usize> {
        ensure!(
            self.last_chunk_indices.is_some() == self.cu_chunk_seqlens.is_some(),
            "only one of last_chunk_indices and cu_chunk_seqlens is given: expected both or neither"
        );
        let count = sizes::offsets("cu_seqlens", &self.cu_seqlens, "x", chunks.tokens)?;
        let ranges = host_indices(&self.cu_seqlens).zip(host_indices(&self.cu_seqlens).skip(1));
        let Some([last, offsets]) = self.indexed() else {
            let sizes = [chunks.chunks, chunks.chunk_size];
            for (i, (start, end)) in ranges.enumerate() {
                require(start == end || end as usize <= sizes[0] * sizes[1], FAULT_UNCOVERED, i + 1, end, sizes)?;
            }
            return Ok(count);
        };
        check_chunk_offsets(&offsets, chunks)?;
        let offsets: Vec<_> = host_indices(&offsets).collect();
        for (i, ((start, end), chunk)) in ranges.zip(host_indices(&last)).enumerate() {
            let bounds = usize::try_from(chunk).ok().and_then(|chunk| offsets.get(chunk..)?.first_chunk());
            let holds = start == end || bounds.is_some_and(|&[first, next]| first < end && end <= next);
            require(holds, FAULT_WRONG_CHUNK, i, chunk, [0, (end as usize).saturating_sub(1)])?;
        }
        Ok(count)
    }
}

type VarlenStateInputs<'a> = (ChunkInputs<'a>, Sequences<'a>);

operation! {
    pub(super) struct VarlenState, plan PlannedSequences, function "chunk_state_varlen";
    inputs VarlenStateInputs;
    options Options;
    outputs ViewMut(states: ViewMut<'_> = Like(chunk_states)[sequences, H, P, N]);
}

wrapped_plan! {
    /// Checked inputs and the route that will find each sequence's final state from the state that enters its last
    /// chunk. An empty sequence keeps its initial state.
    pub struct VarlenStatePlan(PlannedSequences), outputs ViewMut
}

pub(crate) const VARLEN_STATE: Operation = form!(
    VarlenState, operator "ssd_varlen_state", function "chunk_state_varlen";
    |call, inputs: ChunkInputs<'_>, sequences: Sequences<'_>|
    PlannedSequences::new(call.stream(), &(inputs, sequences), &routed(call))
);

impl Op for VarlenState {
    /// With the spec of the result.
    type Problem<'a> = (Chunks, TensorSpec);

    fn check(_: &Stream, (inputs, sequences): &VarlenStateInputs<'_>, _: &Options) -> Result<(Chunks, TensorSpec)> {
        let chunks = inputs.check()?;
        Ok((chunks, chunks.states_spec(sequences.chunk_states.dtype(), sequences.check(&chunks)?)?))
    }

    fn size(plan: &PlannedSequences<'_>, _sequences: &str) -> Option<usize> {
        Some(plan.problem.1.shape()[0])
    }

    unsafe fn forward(plan: &PlannedSequences<'_>, states: &ViewMut<'_>, work: Work<'_>) -> Result<()> {
        let (sequences, (chunks, spec)) = (&plan.inputs.1, &plan.problem);
        let describe = |staging: &mut Staging<'_>| {
            let mut dense = |view: View<'_>| staging.input(view.raw, Need::Dense(sizes::stored(view.dtype())));
            VarlenStateCall {
                chunk_states: dense(sequences.chunk_states),
                initial_states: sequences.initial_states.map(dense),
                inputs: chunks.staged(staging),
                sequences: spec.shape()[0],
                cu_seqlens: staging.input(sequences.cu_seqlens.raw, Need::Flat),
                indexed: sequences.indexed().map(|views| views.map(|view| staging.input(view.raw, Need::Flat))),
                states: stage_states(staging, states),
            }
        };
        // SAFETY: the caller's promises, and staging keeps those that routes rely on.
        unsafe {
            work.run(describe, |call| match plan.stream.device() {
                _ if call.sequences == 0 => Ok(()),
                Device::Cuda(_) => super::chunk_state::varlen_state(plan.stream, call),
                Device::Cpu => cpu::varlen_state(call),
            })
        }
    }
}

impl<'a> VarlenStatePlan<'a> {
    /// Checks the inputs and picks the route. Of the options only [`Options::route`] counts.
    pub fn new(
        stream: &'a Stream,
        inputs: &ChunkInputs<'a>,
        sequences: &Sequences<'a>,
        options: &Options,
    ) -> Result<Self> {
        PlannedSequences::new(stream, &(*inputs, *sequences), options).map(Self)
    }

    /// The result: `[S, H, P, N]` in the dtype of [`Sequences::chunk_states`].
    pub fn states_spec(&self) -> TensorSpec {
        self.0.problem.1
    }
}

fn check_chunk_offsets(offsets: &View<'_>, chunks: &Chunks) -> Result<()> {
    sizes::chunks(offsets, "x", chunks.tokens, chunks.chunk_size)?;
    let count = chunks.chunks;
    check::shape("cu_chunk_seqlens", &offsets.raw, &[count + 1], format_args!("dt has {count} chunks"))
}

/// What each chunk adds to the state: fp32 `[K, H, P, N]`.
pub fn chunk_state(
    stream: &Stream,
    inputs: &ChunkInputs<'_>,
    cu_chunk_seqlens: View<'_>,
    options: &Options,
) -> Result<Tensor> {
    let plan = ChunkStatePlan::new(stream, inputs, cu_chunk_seqlens, options)?;
    let mut states = Tensor::empty(stream, plan.states_spec(DType::F32)?)?;
    plan.run(&mut states.view_mut(), None)?;
    Ok(states)
}

/// Each sequence's final state: `[S, H, P, N]` in the dtype of [`Sequences::chunk_states`].
pub fn chunk_state_varlen(
    stream: &Stream,
    inputs: &ChunkInputs<'_>,
    sequences: &Sequences<'_>,
    options: &Options,
) -> Result<Tensor> {
    let [states] = VarlenStatePlan::new(stream, inputs, sequences, options)?.0.results(["states"])?;
    Ok(states)
}
