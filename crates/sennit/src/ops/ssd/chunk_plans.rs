//! The two functions that turn a chunk's tokens into a state, into the caller's buffers.

use super::call::{ChunkStateCall, Chunks, VarlenStateCall};
use super::problem::STATE_LAYOUT;
use super::scanner::stage_states;
use super::sizes::{self, MAX_CHUNK_SIZE, MAX_COUNT, MAX_ROWS, MAX_SIZE};
use super::{Options, chunk_state, cpu};
use crate::op::check::{self, Named, host_indices, raw};
use crate::op::choose::{self, Forced};
use crate::op::stage::{Need, Staging};
use crate::{Choice, DType, Device, Error, Result, Stream, TensorSpec, View, ViewMut, error::ensure};

/// The tokens and steps of K chunks of at most Q tokens, all on one device and with any strides.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct ChunkInputs<'a> {
    /// `[T, G, N]`, in bf16, fp16 or fp32.
    pub b: View<'a>,
    /// `[T, H, P]`, in bf16, fp16 or fp32.
    pub x: View<'a>,
    /// The activated steps, `[H, K, Q]`: [`CumsumOutputs::dt_out`](super::CumsumOutputs::dt_out).
    pub dt: View<'a>,
    /// The running sums of the log decays, `[H, K, Q]`.
    pub da_cumsum: View<'a>,
}

impl<'a> ChunkInputs<'a> {
    /// All four.
    pub fn new(b: View<'a>, x: View<'a>, dt: View<'a>, da_cumsum: View<'a>) -> Self {
        Self { b, x, dt, da_cumsum }
    }

    fn named(&self) -> [Named<'_>; 4] {
        [("B", &self.b), ("x", &self.x), ("dt", &self.dt), ("dA_cumsum", &self.da_cumsum)]
            .map(|(name, view)| (name, Some(&view.raw)))
    }

    /// Returns the sizes, with the tensors not yet staged.
    fn check(&self, device: Device) -> Result<Chunks> {
        let Self { b, x, dt, da_cumsum } = self;
        check::devices(&self.named(), device)?;
        let [tokens, heads, head_size] = sizes::dimensions("x", x, "[tokens, heads, head size]")?;
        let [_, groups, state_size] = sizes::dimensions("B", b, "[tokens, groups, state size]")?;
        let [_, chunks, chunk_size] = sizes::dimensions("dt", dt, "[heads, chunks, chunk size]")?;
        let dtype = sizes::operand_dtype(&[("x", Some(x)), ("B", Some(b))])?;
        sizes::heads([heads, head_size], [groups, state_size], MAX_SIZE)?;
        sizes::within("dt", "tokens in a chunk", chunk_size, MAX_CHUNK_SIZE)?;
        ensure!(tokens <= MAX_ROWS, "x has {tokens} tokens: the limit is 2^30");
        ensure!(chunks <= MAX_COUNT, "dt has {chunks} chunks: the limit is 2^24");
        check::shape("B", &b.raw, &[tokens, groups, state_size], format_args!("x has {tokens} tokens"))?;
        check::shape("dt", &dt.raw, &[heads, chunks, chunk_size], format_args!("x has {heads} heads"))?;
        sizes::floats("dA_cumsum", Some(da_cumsum), dt.shape(), "it must match dt")?;
        let [b, x, dt, da_cumsum] = [b, x, dt, da_cumsum].map(|view| view.raw);
        Ok(Chunks { tokens, heads, head_size, groups, state_size, chunks, chunk_size, dtype, x, b, dt, da_cumsum })
    }
}

impl Chunks {
    fn states_shape(&self, count: usize) -> [usize; 4] {
        [count, self.heads, self.head_size, self.state_size]
    }

    fn staged(&self, staging: &mut Staging<'_>) -> Self {
        let [x, b] = [self.x, self.b].map(|view| staging.input(view, Need::Rows(self.dtype)));
        let [dt, da_cumsum] = [self.dt, self.da_cumsum].map(|view| staging.input(view, Need::Dense(DType::F32)));
        Self { x, b, dt, da_cumsum, ..*self }
    }
}

/// Checked inputs and the route that will find what each chunk adds to the state. Nothing passes between chunks.
#[derive(Debug, Clone)]
pub struct ChunkStatePlan<'a> {
    stream: &'a Stream,
    inputs: ChunkInputs<'a>,
    offsets: View<'a>,
    chunks: Chunks,
    choice: Choice,
}

impl<'a> ChunkStatePlan<'a> {
    /// Checks the inputs and picks the route. Of the options only [`Options::route`] counts.
    pub fn new(
        stream: &'a Stream,
        inputs: &ChunkInputs<'a>,
        cu_chunk_seqlens: View<'a>,
        options: &Options,
    ) -> Result<Self> {
        let chunks = inputs.check(stream.device())?;
        check::devices(&[("cu_chunk_seqlens", Some(&cu_chunk_seqlens.raw))], stream.device())?;
        check_chunk_offsets(&cu_chunk_seqlens, &chunks)?;
        let choice = choose::route("chunk_state_fwd", stream.properties(), Forced::read(options.route)?, None)?;
        Ok(Self { stream, inputs: *inputs, offsets: cu_chunk_seqlens, chunks, choice })
    }

    /// The route, and why it was taken.
    pub fn choice(&self) -> Choice {
        self.choice
    }

    /// The result: `[K, H, P, N]` in a float dtype of the caller's choice.
    pub fn states_spec(&self, dtype: DType) -> Result<TensorSpec> {
        TensorSpec::new(sizes::state_dtype(dtype)?, &self.chunks.states_shape(self.chunks.chunks))
    }

    /// The workspace that [`Self::run`] needs for these states. It is 0 unless a tensor must be copied.
    pub fn workspace_bytes(&self, states: &ViewMut<'_>) -> Result<usize> {
        self.check(states, &None)?;
        Ok(Staging::measure(self.stream, |staging| self.stage(staging, states)))
    }

    /// Queues the work. A `workspace` is any dense tensor with enough bytes; without one, it allocates what it needs.
    pub fn run(&self, states: &mut ViewMut<'_>, workspace: Option<ViewMut<'_>>) -> Result<()> {
        self.check(states, &workspace)?;
        let (stream, describe) = (self.stream, |staging: &mut Staging<'_>| self.stage(staging, states));
        // SAFETY: every view is borrowed, and passed the checks of device, shape and overlap. Staging then keeps the
        // promises that routes rely on.
        unsafe {
            Staging::run(stream, workspace, describe, |call| match stream.device() {
                _ if call.inputs.chunks == 0 => Ok(()),
                Device::Cuda(_) => chunk_state::chunk_state(stream, call),
                Device::Cpu => cpu::chunk_state(call),
            })
        }
    }

    fn check(&self, states: &ViewMut<'_>, workspace: &Option<ViewMut<'_>>) -> Result<()> {
        let written = [("states", Some(&states.raw)), ("workspace", raw(workspace))];
        check::spec(written[0], self.states_spec(states.dtype())?)?;
        let offsets = [("cu_chunk_seqlens", Some(&self.offsets.raw))];
        check::writable(&written, &[&self.inputs.named(), &offsets], self.stream.device())
    }

    fn stage(&self, staging: &mut Staging<'_>, states: &ViewMut<'_>) -> ChunkStateCall {
        ChunkStateCall {
            inputs: self.chunks.staged(staging),
            offsets: staging.input(self.offsets.raw, Need::Flat),
            states: stage_states(staging, states),
        }
    }
}

/// The S sequences whose final states a [`VarlenStatePlan`] finds. Indices are int32 or int64.
///
/// Chunk c starts at token `c Q`, unless both `last_chunk_indices` and `cu_chunk_seqlens` are given.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Sequences<'a> {
    /// S + 1 offsets. Any number of sequences may share a chunk.
    pub cu_seqlens: View<'a>,
    /// The state that enters each chunk, `[K, H, P, N]`, for the sequence that is running there.
    pub chunk_states: View<'a>,
    /// `[S, H, P, N]`. `None` means 0.
    pub initial_states: Option<View<'a>>,
    /// The chunk in which each sequence ends.
    pub last_chunk_indices: Option<View<'a>>,
    /// The K + 1 offsets of the chunks.
    pub cu_chunk_seqlens: Option<View<'a>>,
}

impl<'a> Sequences<'a> {
    /// Sequences in chunks of a fixed size, which start from zero.
    pub fn new(cu_seqlens: View<'a>, chunk_states: View<'a>) -> Self {
        Self { cu_seqlens, chunk_states, initial_states: None, last_chunk_indices: None, cu_chunk_seqlens: None }
    }

    fn indexed(&self) -> Option<[View<'a>; 2]> {
        Some([self.last_chunk_indices?, self.cu_chunk_seqlens?])
    }

    fn named(&self) -> [Named<'_>; 5] {
        let is_indexed = |_: &_| self.indexed().is_some();
        [
            ("cu_seqlens", Some(&self.cu_seqlens.raw)),
            ("chunk_states", Some(&self.chunk_states.raw)),
            ("initial_states", raw(&self.initial_states)),
            ("last_chunk_indices", raw(&self.last_chunk_indices).filter(is_indexed)),
            ("cu_chunk_seqlens", raw(&self.cu_chunk_seqlens).filter(is_indexed)),
        ]
    }

    /// Returns how many there are.
    fn check(&self, device: Device, chunks: &Chunks) -> Result<usize> {
        check::devices(&self.named(), device)?;
        let count = sizes::offsets("cu_seqlens", &self.cu_seqlens, "x", chunks.tokens)?;
        sizes::floats("chunk_states", Some(&self.chunk_states), &chunks.states_shape(chunks.chunks), STATE_LAYOUT)?;
        sizes::floats("initial_states", self.initial_states.as_ref(), &chunks.states_shape(count), STATE_LAYOUT)?;
        let ranges = host_indices(&self.cu_seqlens).zip(host_indices(&self.cu_seqlens).skip(1));
        let Some([last, offsets]) = self.indexed() else {
            let (size, covered) = (chunks.chunk_size, chunks.chunks * chunks.chunk_size);
            return match ranges.enumerate().find(|&(_, (start, end))| start < end && end as usize > covered) {
                Some((i, (_, end))) => Err(Error::Value(format!(
                    "cu_seqlens[{}] is {end}, but the {} chunks of {size} in dt cover only {covered} tokens",
                    i + 1,
                    chunks.chunks
                ))),
                None => Ok(count),
            };
        };
        check::indices("last_chunk_indices", &last.raw)?;
        check::shape("last_chunk_indices", &last.raw, &[count], "it holds a chunk for each sequence")?;
        check_chunk_offsets(&offsets, chunks)?;
        let offsets: Vec<_> = host_indices(&offsets).collect();
        for (i, ((start, end), chunk)) in ranges.zip(host_indices(&last)).enumerate() {
            let bounds = usize::try_from(chunk).ok().and_then(|chunk| offsets.get(chunk..)?.first_chunk());
            ensure!(
                start == end || bounds.is_some_and(|&[first, next]| first < end && end <= next),
                "last_chunk_indices[{i}] is {chunk}: expected the chunk that holds token {}, the sequence's last",
                end - 1
            );
        }
        Ok(count)
    }
}

/// Checked inputs and the route that will find each sequence's final state from the state that enters its last chunk.
/// An empty sequence keeps its initial state.
#[derive(Debug, Clone)]
pub struct VarlenStatePlan<'a> {
    stream: &'a Stream,
    inputs: ChunkInputs<'a>,
    sequences: Sequences<'a>,
    chunks: Chunks,
    spec: TensorSpec,
    choice: Choice,
}

impl<'a> VarlenStatePlan<'a> {
    /// Checks the inputs and picks the route. Of the options only [`Options::route`] counts.
    pub fn new(
        stream: &'a Stream,
        inputs: &ChunkInputs<'a>,
        sequences: &Sequences<'a>,
        options: &Options,
    ) -> Result<Self> {
        let chunks = inputs.check(stream.device())?;
        let count = sequences.check(stream.device(), &chunks)?;
        let spec = TensorSpec::new(sequences.chunk_states.dtype(), &chunks.states_shape(count))?;
        let choice = choose::route("chunk_state_varlen", stream.properties(), Forced::read(options.route)?, None)?;
        Ok(Self { stream, inputs: *inputs, sequences: *sequences, chunks, spec, choice })
    }

    /// The route, and why it was taken.
    pub fn choice(&self) -> Choice {
        self.choice
    }

    /// The result: `[S, H, P, N]` in the dtype of [`Sequences::chunk_states`].
    pub fn states_spec(&self) -> TensorSpec {
        self.spec
    }

    /// The workspace that [`Self::run`] needs for these states. It is 0 unless a tensor must be copied.
    pub fn workspace_bytes(&self, states: &ViewMut<'_>) -> Result<usize> {
        self.check(states, &None)?;
        Ok(Staging::measure(self.stream, |staging| self.stage(staging, states)))
    }

    /// Queues the work. A `workspace` is any dense tensor with enough bytes; without one, it allocates what it needs.
    pub fn run(&self, states: &mut ViewMut<'_>, workspace: Option<ViewMut<'_>>) -> Result<()> {
        self.check(states, &workspace)?;
        let (stream, describe) = (self.stream, |staging: &mut Staging<'_>| self.stage(staging, states));
        // SAFETY: as in `ChunkStatePlan::run`.
        unsafe {
            Staging::run(stream, workspace, describe, |call| match stream.device() {
                _ if call.sequences == 0 => Ok(()),
                Device::Cuda(_) => chunk_state::varlen_state(stream, call),
                Device::Cpu => cpu::varlen_state(call),
            })
        }
    }

    fn check(&self, states: &ViewMut<'_>, workspace: &Option<ViewMut<'_>>) -> Result<()> {
        let written = [("states", Some(&states.raw)), ("workspace", raw(workspace))];
        check::spec(written[0], self.spec)?;
        check::writable(&written, &[&self.inputs.named(), &self.sequences.named()], self.stream.device())
    }

    fn stage(&self, staging: &mut Staging<'_>, states: &ViewMut<'_>) -> VarlenStateCall {
        let sequences = &self.sequences;
        let mut dense = |view: View<'_>| staging.input(view.raw, Need::Dense(sizes::stored(view.dtype())));
        VarlenStateCall {
            chunk_states: dense(sequences.chunk_states),
            initial_states: sequences.initial_states.map(dense),
            inputs: self.chunks.staged(staging),
            sequences: self.spec.shape()[0],
            cu_seqlens: staging.input(sequences.cu_seqlens.raw, Need::Flat),
            indexed: sequences.indexed().map(|views| views.map(|view| staging.input(view.raw, Need::Flat))),
            states: stage_states(staging, states),
        }
    }
}

fn check_chunk_offsets(offsets: &View<'_>, chunks: &Chunks) -> Result<()> {
    sizes::chunks(offsets, "x", chunks.tokens, chunks.chunk_size)?;
    let count = chunks.chunks;
    check::shape("cu_chunk_seqlens", &offsets.raw, &[count + 1], format_args!("dt has {count} chunks"))
}
