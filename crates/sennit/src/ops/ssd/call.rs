//! Checked calls, as every route receives them.
//!
//! What a route may assume, because the checks refused or staging copied the rest:
//! - No size is 0, unless a field says so. No output overlaps an input or another output.
//! - *Rows* have stride 1 in the last dimension, and start at a multiple of 16 bytes. If their last size is a multiple
//!   of 8, the other strides are positive multiples of 16 bytes, below 2^40 bytes.
//! - *Dense* tensors are row-major with no gaps, and start at a multiple of 16 bytes.
//! - *Flat* tensors are row-major with no gaps. They and everything else are aligned to their elements.
//! - *Indices* are flat, and int32 or int64. On the CPU they are valid. On a GPU they may hold anything: a kernel
//!   checks them, and reports a fault.
//! - The workspace is aligned to 256 bytes. The tape is too on a GPU, and to 16 bytes on the CPU.
//!
//! The CPU route gets rows and dense tensors as the caller has them, in any strides and float dtype.
//!
//! A route writes every element of every output that it is given, but see [`Spans`]. Outputs, tape and workspace start
//! as garbage.

use crate::kernels::slots::Timetable;
use crate::kernels::ssd::StepRule;
use crate::ops::slots::NullSlot;
use crate::tensor::RawView;
use crate::{DType, DevicePtr};

/// Sizes and dtypes of a scan. With a device's properties they decide the route and the size of every buffer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Shape {
    /// b, at most 2^24. It is 1 with `spans`.
    pub batch: usize,
    /// T. b * T is at most 2^30.
    pub tokens: usize,
    /// H, a multiple of G and at most 2^15.
    pub heads: usize,
    /// P, from 1 to 256.
    pub head_size: usize,
    /// G.
    pub groups: usize,
    /// N, from 1 to 256.
    pub state_size: usize,
    /// Of x, z, B, C, out and their gradients: bf16, fp16 or fp32.
    pub dtype: DType,
    /// Whether [`Call::seq_idx`] is given.
    pub has_seq_idx: bool,
    /// Whether [`Call::z`] is given.
    pub has_z: bool,
    /// Whether D is given, and is [H, P].
    pub d_per_channel: bool,
    /// K, if the forward has [`Spans`]: from 1 to 2^24 + 2. There is then no tape and no backward.
    pub spans: Option<usize>,
    /// Whether a sequence must be treated alike in any batch. Without a tape, its chunks then count from its start.
    pub batch_invariant: bool,
}

impl Shape {
    /// b * T.
    pub fn rows(&self) -> usize {
        self.batch * self.tokens
    }

    /// Heads to a group.
    pub fn group(&self) -> usize {
        self.heads / self.groups
    }
}

/// How dt becomes the step d: add the bias, apply softplus where that is at most 20, and clamp.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Rule {
    pub softplus: bool,
    /// At most `high`. Either may be infinite, and neither is NaN.
    pub low: f32,
    pub high: f32,
}

impl From<Rule> for StepRule {
    fn from(Rule { softplus, low, high }: Rule) -> Self {
        Self { softplus: softplus.into(), low, high }
    }
}

/// What both passes of a scan read.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Call {
    pub shape: Shape,
    pub rule: Rule,
    /// Rows [b, T, H, P].
    pub x: RawView,
    /// [b, T, H], of any float dtype and strides.
    pub dt: RawView,
    /// Flat [H], of any float dtype. It may have either sign.
    pub a: RawView,
    /// Rows [b, T, G, N].
    pub b: RawView,
    /// Rows [b, T, G, N].
    pub c: RawView,
    /// Flat [H] or [H, P], of any float dtype.
    pub d: Option<RawView>,
    /// Rows [b, T, H, P].
    pub z: Option<RawView>,
    /// Flat [H], of any float dtype.
    pub dt_bias: Option<RawView>,
    /// Dense fp32 [b, H, P, N], or any number of states with [`Spans::ids`]. `None` means 0.
    pub initial_states: Option<RawView>,
    /// Indices [b, T]. The state restarts from zero at each token whose id differs from the one before, and never at
    /// token 0.
    pub seq_idx: Option<RawView>,
    /// Indices [S + 1], which no route reads: `seq_idx` is made from them, or checked against them.
    pub cu_seqlens: Option<RawView>,
}

/// What the forward writes.
#[derive(Debug, Clone, Copy)]
pub(crate) struct ForwardCall {
    /// Dense [b, T, H, P].
    pub out: RawView,
    /// Dense fp32 [b, H, P, N]. Never given with [`Spans::ids`].
    pub final_states: Option<RawView>,
    /// Given if `shape.spans` is.
    pub spans: Option<Spans>,
    /// `tape_bytes` bytes, if a backward will follow.
    pub tape: Option<DevicePtr>,
    /// `forward_workspace_bytes` bytes.
    pub workspace: DevicePtr,
}

impl ForwardCall {
    /// Whether chunks count from each sequence's start. A tape has its checkpoints at fixed tokens of a row.
    pub fn is_aligned(&self, shape: &Shape) -> bool {
        shape.batch_invariant && self.tape.is_none()
    }
}

/// The one row cut into K consecutive runs of tokens, after each of which the state may be wanted.
///
/// Spans have any length, and any may be empty: it then leaves the state that it enters with. A route does not write
/// the rows of `out` that lie outside all spans, and lets nothing in those rows reach a result.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Spans {
    /// K.
    pub count: usize,
    /// K + 1 int32 offsets, made from a [`SpanRequest`] and so always valid: they never decrease, and lie in [0, T].
    /// Without `ids` the first is 0 and the last is T.
    pub offsets: DevicePtr,
    /// Indices [K], never given with [`Call::seq_idx`]. At span 0, and where the id differs from the one before, the
    /// state restarts from `initial_states[id]`, or from zero if there is no such state. Without `ids` the state runs
    /// on as if there were no spans.
    pub ids: Option<RawView>,
    /// K 64-bit addresses. The state that leaves span k goes to address k as a flat [H, P, N], unless that is null.
    /// Each is a multiple of 16 bytes if N is a multiple of 8.
    pub destinations: DevicePtr,
    /// Of those states: bf16, fp16 or fp32.
    pub state_dtype: DType,
}

/// What the caller asked for, from which [`Spans::offsets`] and [`Spans::destinations`] are filled before a route runs.
///
/// The rows of `out` outside all spans are zeroed. All states here are flat in
/// [`Spans::state_dtype`], and start at a multiple of 16 bytes.
#[derive(Debug, Clone, Copy)]
#[expect(clippy::large_enum_variant, reason = "a call has one, on the stack")]
pub(crate) enum SpanRequest {
    /// Indices [S + 1] and states [S, H, P, N], where S may be 0. There are K = S + 2 spans: the tokens before the first
    /// offset, the S sequences, and the tokens after the last offset. An empty sequence other than the first gets zeros.
    Sequences { offsets: RawView, states: RawView },
    /// Indices [K + 1] and states [K, H, P, N]: the state that leaves every span.
    Every { offsets: RawView, states: RawView },
    /// Indices [K + 1], and up to two lists of spans whose states are wanted.
    Picked { offsets: RawView, picks: [Option<Pick>; 2] },
}

/// `states[i]` is the state that leaves span `indices[i]`.
///
/// Indices may repeat, in one list and across both. -K to -1 count from the end.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Pick {
    /// At most 2^24 indices.
    pub indices: RawView,
    pub states: RawView,
    /// Null, or on a GPU a passage for each index. `states` is then a pool, and a state goes to its last slot.
    pub passages: DevicePtr,
}

/// What the backward reads besides the forward's [`Call`], and what it writes.
#[derive(Debug, Clone, Copy)]
pub(crate) struct BackwardCall {
    /// As the forward left it. It is only read, because a backward may be repeated.
    pub tape: DevicePtr,
    /// Rows [b, T, H, P]. Where the caller gave none, staging supplies zeros.
    pub d_out: RawView,
    /// Dense fp32 [b, H, P, N]. `None` means 0.
    pub d_final_states: Option<RawView>,
    /// Dense [b, T, H, P].
    pub dx: RawView,
    /// Dense [b, T, H], in dt's dtype.
    pub d_dt: RawView,
    /// Dense [b, T, G, N].
    pub db: RawView,
    /// Dense [b, T, G, N].
    pub dc: RawView,
    /// Dense [b, T, H, P]. Given if z is.
    pub dz: Option<RawView>,
    /// Flat [H], of any float dtype.
    pub da: Option<RawView>,
    /// Flat in D's shape, of any float dtype. Only ever given with D.
    pub dd: Option<RawView>,
    /// Flat [H], of any float dtype. Only ever given with `dt_bias`.
    pub d_dt_bias: Option<RawView>,
    /// Dense fp32 [b, H, P, N]. It may be asked for without initial states.
    pub d_initial_states: Option<RawView>,
    /// `backward_workspace_bytes` bytes.
    pub workspace: DevicePtr,
}

/// The steps of each chunk and their running sums.
///
/// Chunk c holds the tokens `offsets[c]..offsets[c + 1]`, at most Q.
#[derive(Debug, Clone, Copy)]
pub(crate) struct CumsumCall {
    /// T, from 0 to 2^30.
    pub tokens: usize,
    /// H, at most 2^15.
    pub heads: usize,
    /// K, at most 2^24.
    pub chunks: usize,
    /// Q, from 1 to 2^16.
    pub chunk_size: usize,
    pub rule: Rule,
    /// [T, H], of any float dtype and strides.
    pub dt: RawView,
    /// Flat [H], of any float dtype.
    pub a: RawView,
    /// Flat [H], of any float dtype.
    pub dt_bias: Option<RawView>,
    /// Indices [K + 1].
    pub offsets: RawView,
    /// Dense fp32 [H, K, Q].
    pub da_cumsum: RawView,
    /// Dense fp32 [H, K, Q].
    pub dt_out: RawView,
}

/// What both chunk-state functions read. The limits are those of [`Shape`] and [`CumsumCall`].
#[derive(Debug, Clone, Copy)]
pub(crate) struct Chunks {
    /// T. It may be 0.
    pub tokens: usize,
    pub heads: usize,
    pub head_size: usize,
    pub groups: usize,
    pub state_size: usize,
    /// K. It may be 0 in a [`VarlenStateCall`].
    pub chunks: usize,
    /// Q.
    pub chunk_size: usize,
    /// Of x and B: bf16, fp16 or fp32.
    pub dtype: DType,
    /// Rows [T, H, P].
    pub x: RawView,
    /// Rows [T, G, N].
    pub b: RawView,
    /// Dense fp32 [H, K, Q].
    pub dt: RawView,
    /// Dense fp32 [H, K, Q].
    pub da_cumsum: RawView,
}

/// Each chunk's own contribution to the state.
#[derive(Debug, Clone, Copy)]
pub(crate) struct ChunkStateCall {
    pub inputs: Chunks,
    /// Indices [K + 1], as in a [`CumsumCall`].
    pub offsets: RawView,
    /// Dense [K, H, P, N], in bf16, fp16 or fp32.
    pub states: RawView,
}

/// Each sequence's final state, from the state that enters its last chunk.
#[derive(Debug, Clone, Copy)]
pub(crate) struct VarlenStateCall {
    pub inputs: Chunks,
    /// S, at most 2^24.
    pub sequences: usize,
    /// Indices [S + 1].
    pub cu_seqlens: RawView,
    /// In indexed mode, the indices `last_chunk_indices` [S] and `cu_chunk_seqlens` [K + 1].
    pub indexed: Option<[RawView; 2]>,
    /// Dense [K, H, P, N], in bf16, fp16 or fp32.
    pub chunk_states: RawView,
    /// Dense [S, H, P, N], in bf16, fp16 or fp32. `None` means 0.
    pub initial_states: Option<RawView>,
    /// Dense [S, H, P, N], in the dtype of `chunk_states`.
    pub states: RawView,
}

/// One token for each of b rows. Every tensor has a float dtype of its own and any strides, 0 too, unless it says
/// otherwise. A dimension of size 1 has the stride that it would have if dense.
#[derive(Debug, Clone, Copy)]
pub(crate) struct UpdateCall {
    /// b, at most 2^24.
    pub batch: usize,
    /// H, a multiple of G and at most 2^15.
    pub heads: usize,
    /// P. H * P is at most 2^24: Mamba-1 has one head with thousands of channels.
    pub head_size: usize,
    /// G.
    pub groups: usize,
    /// N, from 1 to 256.
    pub state_size: usize,
    pub rule: Rule,
    /// [slots, H, P, N], updated in place. There are at least b slots, or any number, 0 too, with `slots`.
    pub state: RawView,
    /// [b, H, P].
    pub x: RawView,
    /// [b, H, P].
    pub dt: RawView,
    /// [H, P, N].
    pub a: RawView,
    /// [b, G, N].
    pub b: RawView,
    /// [b, G, N].
    pub c: RawView,
    /// [H, P].
    pub d: Option<RawView>,
    /// [b, H, P].
    pub z: Option<RawView>,
    /// [H, P].
    pub dt_bias: Option<RawView>,
    /// Indices [b]. A negative one is padding: its output is 0 and no state is touched.
    pub slots: Option<RawView>,
    pub null_slot: NullSlot,
    /// In the place of the slots. `batch` then counts its sequences, and the rows that they do not cover are filled.
    pub table: Option<Timetable>,
    /// Flat [b, H, P], in x's dtype.
    pub out: RawView,
}
