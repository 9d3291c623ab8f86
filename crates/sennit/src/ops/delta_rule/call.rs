//! A checked call, as every route receives it.
//!
//! What a route may assume, because the checks refused or staging copied the rest:
//! - There is at least one token and one sequence. No output overlaps an input or another output.
//! - *Rows* (q, k, v, g, do) have stride 1 in the last dimension. Their address and their other strides are positive
//!   multiples of 16 bytes, the strides below 2^40 bytes.
//! - A *scalar gate* (GDN) is not a row: g is [B, T, HV], of any float dtype and strides, as beta is.
//! - o, dq, dk, dv, dg and dbeta are dense and aligned to 16 bytes.
//! - A *state* is always shown as [N, HV, K, V]. Either V or K has stride 1, as the caller's layout has it. For the
//!   chunked passes it is fp32, aligned to 16 bytes and dense in that layout, and all states of a call share a layout.
//! - Everything else is aligned to its element.
//! - The workspace is aligned to 256 bytes. The tape is too on a GPU, and to 16 bytes on the CPU.
//!
//! The CPU route gets rows, states and their gradients as the caller has them, in any strides and float dtype.
//!
//! What a route must do:
//! - Write every element of every output that it is given. Outputs, tape and workspace start as garbage.
//! - On the CPU, where offsets are valid: give zero outputs and gradients to rows past the last offset.
//! - In a chunked pass on a GPU: stay in bounds whatever the offsets hold. [`super::packed`] then judges them, and fills
//!   the rows past the last. The token-by-token kernel does both itself.

use crate::kernels::delta_rule::brief::BRIEF_TOKENS;
use crate::kernels::slots::Timetable;
use crate::ops::slots::{NullSlot, ReachedPool};
use crate::tensor::RawView;
use crate::{DType, DevicePtr};

/// Tokens between intermediate states.
pub(crate) const CHUNK: usize = 64;

/// The chunked passes on a GPU get head sizes that are multiples of this. Staging pads the others with zeros.
pub(crate) const RUN: usize = 8;

/// Sizes and dtypes. With a device's properties they decide the route and the size of every buffer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Shape {
    /// B. It is 1 if `packed`.
    pub batch: usize,
    /// T. B * T is at most 2^30.
    pub tokens: usize,
    /// N, at most 2^24. It is B unless `packed`.
    pub sequences: usize,
    /// H.
    pub key_heads: usize,
    /// HV, a multiple of H and at most 2^15.
    pub value_heads: usize,
    /// K, at most 256.
    pub key_size: usize,
    /// V, at most 512.
    pub value_size: usize,
    /// Whether `cu_seqlens` is given.
    pub packed: bool,
    /// Of q, k, v, o, their gradients and the intermediate states: bf16, fp16 or fp32.
    pub dtype: DType,
    /// Of g and dg: bf16, fp16 or fp32. A scalar gate may also be fp64.
    pub gate_dtype: DType,
    /// Whether a head has one decay for each token (GDN), and not one for each of its K channels (KDA).
    pub scalar_gate: bool,
    /// Whether a b may be above 1, for all that the host knows.
    pub large_beta: bool,
    /// Whether a chunked pass must treat a sequence alike in any batch. With `large_beta`, all heads are then precise.
    pub batch_invariant: bool,
    /// If not 0, a route leaves out the sequences of up to so many tokens, which [`super::brief`] then runs.
    pub brief_tokens: usize,
}

impl Shape {
    /// B * T.
    pub fn rows(&self) -> usize {
        self.batch * self.tokens
    }

    /// Value heads to a key head.
    pub fn group(&self) -> usize {
        self.value_heads / self.key_heads
    }

    /// Decays that a head has for each token.
    pub fn gate_size(&self) -> usize {
        if self.scalar_gate { 1 } else { self.key_size }
    }

    /// The most chunks of `size` tokens that all sequences have together, whatever the offsets.
    pub fn max_chunks(&self, size: usize) -> usize {
        let whole = self.tokens.div_ceil(size);
        if self.packed { (whole + self.sequences).saturating_sub(1) } else { self.batch * whole }
    }

    /// The most sequences that a route is left with.
    pub fn routed_sequences(&self) -> usize {
        if self.brief_tokens == 0 {
            self.sequences
        } else {
            self.sequences.min(self.tokens / (self.brief_tokens + 1)).max(1)
        }
    }

    /// How many chunks a buffer makes room for. None is empty, and a route's have more than the brief tokens on average.
    pub fn chunk_capacity(&self) -> usize {
        let most = if self.brief_tokens == 0 { self.rows() } else { 2 * self.tokens / (CHUNK + 1) };
        self.max_chunks(CHUNK).min(most).max(1)
    }
}

const _: () = assert!(2 * BRIEF_TOKENS as usize == CHUNK, "a sequence just over a chunk has the fewest tokens in each");

/// How g becomes the log decay a.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Gate {
    /// a = g.
    Given,
    /// a = -exp(A_log) softplus(g + dt_bias).
    Unbounded,
    /// a = bound sigmoid(exp(A_log) (g + dt_bias)), for a finite, negative bound. Never with a scalar gate.
    Bounded(f32),
}

/// How beta becomes the step size b.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Beta {
    /// b = beta.
    Given,
    /// b = sigmoid(beta).
    Sigmoid,
    /// b = 2 sigmoid(beta).
    DoubledSigmoid,
}

/// The arithmetic that the options chose.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Rule {
    pub scale: f32,
    /// Whether q and k each become x / sqrt(sum(x^2) + 1e-6).
    pub normalize: bool,
    pub gate: Gate,
    pub beta: Beta,
}

/// What every pass reads.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Call {
    pub shape: Shape,
    pub rule: Rule,
    /// Rows [B, T, H, K].
    pub q: RawView,
    /// Rows [B, T, H, K].
    pub k: RawView,
    /// Rows [B, T, HV, V]. A backward on a GPU gets a null pointer, unless it has brief sequences.
    pub v: RawView,
    /// Rows [B, T, HV, K], or a scalar gate [B, T, HV].
    pub g: RawView,
    /// [B, T, HV], of any float dtype and strides.
    pub beta: RawView,
    /// HV dense elements of any float dtype. `None` means 0, and it is `None` for [`Gate::Given`].
    pub a_log: Option<RawView>,
    /// HV * K dense elements, or HV with a scalar gate, and otherwise like `a_log`.
    pub dt_bias: Option<RawView>,
    /// A state. `None` means 0.
    pub initial_state: Option<RawView>,
    /// N + 1 dense int32 or int64 offsets, if `shape.packed`.
    pub cu_seqlens: Option<RawView>,
}

impl Call {
    /// Whether KDA must take its steep path for every chunk, since later tokens would otherwise choose the path of
    /// earlier ones. No chunk is steep if its log decays are -5 or more.
    pub fn always_steep(&self) -> bool {
        self.shape.batch_invariant && !matches!(self.rule.gate, Gate::Bounded(bound) if bound >= -5.0)
    }
}

/// What the chunked forward writes.
#[derive(Debug, Clone, Copy)]
pub(crate) struct ForwardCall {
    /// [B, T, HV, V].
    pub o: RawView,
    pub final_state: Option<RawView>,
    /// In the place of the initial and the final state, where [`super::chunk::reaches_pools`]. It is fp32.
    pub pool: Option<ReachedPool>,
    /// The state entering each chunk, shown as [B, NT, HV, K, V], in `shape.dtype` and dense in the states' layout.
    /// For a packed batch NT is the caller's: chunks from NT on are not stored, and spare entries may stay unwritten.
    pub intermediate_states: Option<RawView>,
    /// b as dense fp32 [B * T, HV]. Rows past the last offset get 0. The backward does not get it back.
    pub beta_active: Option<RawView>,
    /// `tape_bytes` bytes, if a backward will follow.
    pub tape: Option<DevicePtr>,
    /// `forward_workspace_bytes` bytes.
    pub workspace: DevicePtr,
}

/// What the chunked backward reads besides the forward's [`Call`], and what it writes.
#[derive(Debug, Clone, Copy)]
pub(crate) struct BackwardCall {
    /// As the forward left it. It is only read, because a backward may be repeated.
    pub tape: DevicePtr,
    /// Rows [B, T, HV, V]. Where the caller gave none, staging supplies zeros.
    pub d_o: RawView,
    /// A state. `None` means 0.
    pub d_final_state: Option<RawView>,
    pub dq: RawView,
    pub dk: RawView,
    pub dv: RawView,
    /// In g's shape and dtype.
    pub dg: RawView,
    /// Of any float dtype.
    pub d_beta: RawView,
    /// HV dense elements of any float dtype. Only ever given with `a_log`.
    pub d_a_log: Option<RawView>,
    /// As many dense elements as `dt_bias` has, of any float dtype. Only ever given with `dt_bias`.
    pub d_dt_bias: Option<RawView>,
    /// A state. It may be asked for without an initial state.
    pub d_initial_state: Option<RawView>,
    /// `backward_workspace_bytes` bytes.
    pub workspace: DevicePtr,
}

/// What the token-by-token pass writes. Its states, the initial one too, have any float dtype and any strides.
///
/// Sequence i starts from entry `slots[i]` of the initial state and ends in that entry of the final state, or entry i
/// without `slots`. A negative slot is padding: o is 0 and no state is touched.
#[derive(Debug, Clone, Copy)]
pub(crate) struct RecurrentCall {
    /// [B, T, HV, V].
    pub o: RawView,
    /// For an update in place, this is the very view that the initial state is.
    pub final_state: Option<RawView>,
    /// N dense int32 or int64 indices. Only ever given for an update in place.
    pub slots: Option<RawView>,
    pub null_slot: NullSlot,
}

impl RecurrentCall {
    /// Without slots.
    pub fn new(o: RawView, final_state: Option<RawView>) -> Self {
        Self { o, final_state, slots: None, null_slot: NullSlot::NONE }
    }
}

/// What a token-by-token pass on a pool follows in the place of the slots. The rows of o that it does not cover are filled.
#[derive(Debug, Clone, Copy)]
pub(crate) struct DraftCall {
    pub table: Timetable,
    /// States shown as [entries, S, HV, K, V], which get the state after each token.
    pub steps: RawView,
    /// Whether those are the pool, with S = 1 for all tokens.
    pub in_pool: bool,
}
