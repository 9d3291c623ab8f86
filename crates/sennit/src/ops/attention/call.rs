//! A checked call, as every route receives it.
//!
//! What a route may assume, because the checks refused or staging copied the rest:
//! - No size in [`Shape`] is 0, but for the bounds on lengths, and as [`Cache`] says. No output overlaps an input or another
//!   output.
//! - Tensors are shown with four dimensions. A packed call has a batch of 1.
//! - *Rows* (q, k, v, and the backward's o and do) have stride 1 in the last dimension. Their address and their other
//!   strides are positive multiples of 16 bytes, the strides below 2^40 bytes.
//! - The forward's o, and dq, dk and dv, are dense and aligned to 16 bytes. lse is dense fp32 [B, H, Tq]. Gradients that
//!   are parts of one tensor have a wider stride of tokens, which is a multiple of their head size, and dk's is dv's.
//! - Offsets and indices are dense int32.
//! - The workspace is aligned to 256 bytes.
//!
//! The CPU route gets tensors in the caller's strides, and offsets and indices that are valid.
//!
//! What a route must do:
//! - Write every element of every output that it is given. Outputs and workspace start as garbage.
//! - Give o = 0, lse = +inf and dq = 0 to a query that sees no key, and dk = dv = 0 to a key that no query sees. With a
//!   sink that is not -inf, such a query's lse is the sink.
//! - Treat rows past the last offset in the same way, and let nothing that they hold reach another row, not even NaN.
//! - On a GPU, report offsets that do not start at 0, decrease or pass the end, and a sequence that is longer than
//!   [`Rule::longest`]. All results are then NaN. Nothing is accessed out of bounds, and every kernel ends.

use super::offsets::Packed;
use crate::tensor::RawView;
use crate::{DType, DevicePtr};

/// Sizes, the dtype and the options that have kernels of their own. With a device's properties they decide the route.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Shape {
    /// B. It is 1 if `packed`.
    pub batch: usize,
    /// At most 2^24. It is B unless `packed`.
    pub sequences: usize,
    /// Tq, or all rows of q if `packed`. B * Tq is at most 2^30.
    pub queries: usize,
    /// Tk, or all rows of k if `packed`. B * Tk is at most 2^30.
    ///
    /// With a cache it is the slots that one sequence has room for, and only Tk itself is at most 2^30.
    pub keys: usize,
    /// The caller's bound on the queries of one sequence. It is at most `queries`, and equal unless `packed`.
    pub max_queries: usize,
    /// The same for keys.
    pub max_keys: usize,
    /// H, a multiple of Hk and at most 2^15.
    pub heads: usize,
    /// Hk.
    pub key_heads: usize,
    /// D, up to 512. On a GPU it has been padded to a multiple of 8.
    pub key_size: usize,
    /// Dv, likewise.
    pub value_size: usize,
    /// Whether offsets are given.
    pub packed: bool,
    /// Of q, k, v, o and their gradients: bf16, fp16 or fp32.
    pub dtype: DType,
    /// Whether the call has [`Call::slopes`].
    pub biased: bool,
    /// Whether it has a [`Call::seed`].
    pub drops: bool,
    /// Whether a row's forward must have the same bits in any call, with or without a cache.
    pub invariant: bool,
}

impl Shape {
    /// Query heads to a key head.
    pub fn group(&self) -> usize {
        self.heads / self.key_heads
    }

    /// Whether a head is too large for one warp to hold a row of its sums.
    pub fn is_wide(&self) -> bool {
        self.key_size.max(self.value_size) > 256
    }
}

/// The arithmetic that the options chose.
///
/// In a sequence of Lq queries and Lk keys, query i stands at p = i + Lk - Lq and sees key j if
/// p - left <= j <= p + right. A side that is `None` is unbounded, and one that can hide no key is always `None`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Rule {
    /// s = scale q.k. It is finite. The hopper route only gets a positive one, and the others any.
    pub scale: f32,
    /// s becomes softcap tanh(s / softcap), before the mask. It is finite and positive.
    pub softcap: Option<f32>,
    /// The share of the weights that is dropped, from 0 and below 1.
    pub dropout: f32,
    /// Below `max_keys`.
    pub left: Option<usize>,
    /// Below `max_queries`. A causal mask is `Some(0)`.
    pub right: Option<usize>,
    /// The most queries and keys of a sequence for which the sides that became `None` do hide nothing.
    pub longest: [usize; 2],
}

impl Rule {
    /// A weight is dropped if its 32 random bits are below this.
    pub(super) fn dropped_below(&self) -> u32 {
        (f64::from(self.dropout) * 2f64.powi(32)) as u32
    }

    /// What the other weights are multiplied by.
    pub(super) fn kept_scale(&self) -> f32 {
        (1.0 - self.dropout).recip()
    }
}

/// What every pass reads.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Call {
    pub shape: Shape,
    pub rule: Rule,
    /// Rows [B, Tq, H, D].
    pub q: RawView,
    /// Rows [B, Tk, Hk, D], or a cache as [`Cache`] describes it.
    pub k: RawView,
    /// Rows [B, Tk, Hk, Dv], or a cache.
    pub v: RawView,
    /// `sequences + 1` offsets, if `shape.packed`.
    pub cu_seqlens_q: Option<RawView>,
    /// Likewise, unless there is a cache.
    pub cu_seqlens_k: Option<RawView>,
    /// Dense [H] in any float dtype: one more logit in each row's softmax. A backward finds it in lse.
    pub sinks: Option<RawView>,
    /// ALiBi's, as dense fp32 [H] or [sequences, H].
    pub slopes: Option<RawView>,
    /// One int32 or int64, if `rule.dropout` is not 0.
    pub seed: Option<RawView>,
}

impl Call {
    /// Whether a walk must begin before the window, so that its steps are those of any other call.
    pub(super) fn walks_from_first(&self) -> bool {
        self.shape.invariant && self.rule.left.is_some()
    }

    /// For the check of its offsets, in a pass with these results.
    pub(super) fn packed(&self, results: [Option<RawView>; 3]) -> Packed<'_> {
        Packed { shape: &self.shape, rule: &self.rule, offsets: [self.cu_seqlens_q, self.cu_seqlens_k], results }
    }
}

/// What a forward writes, with or without a cache.
#[derive(Debug, Clone, Copy)]
pub(crate) struct ForwardCall {
    /// [B, Tq, H, Dv].
    pub o: RawView,
    /// The natural logarithm of the sum of exp(s).
    pub lse: Option<RawView>,
    /// As many bytes as the route asked for.
    pub workspace: DevicePtr,
}

impl ForwardCall {
    pub(super) fn results(&self) -> [Option<RawView>; 3] {
        [Some(self.o), self.lse, None]
    }
}

/// What the backward reads besides the forward's [`Call`], and what it writes.
#[derive(Debug, Clone, Copy)]
pub(crate) struct BackwardCall {
    /// Rows [B, Tq, H, Dv], from a forward on any route.
    pub o: RawView,
    /// From the same forward.
    pub lse: RawView,
    /// Rows [B, Tq, H, Dv].
    pub d_o: RawView,
    /// Whether the same call must give the same bits.
    pub deterministic: bool,
    pub dq: RawView,
    pub dk: RawView,
    pub dv: RawView,
    /// The dense tensors that hold those three between them.
    pub holders: [Option<RawView>; 3],
    /// `backward_workspace_bytes` bytes.
    pub workspace: DevicePtr,
}

impl BackwardCall {
    pub(super) fn results(&self) -> [Option<RawView>; 3] {
        self.holders
    }
}

/// The slots of each sequence that are filled before the call.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Filled {
    /// The same for all. With the new keys it is at most `shape.keys`.
    Each(usize),
    /// A count for each sequence.
    Given(RawView),
}

impl Filled {
    /// For a kernel: the counts, or null and the count of all.
    pub(super) fn parts(self) -> (DevicePtr, i32) {
        match self {
            Self::Each(filled) => (DevicePtr::NULL, filled as i32),
            Self::Given(filled) => (filled.ptr, 0),
        }
    }
}

/// What makes a [`Call`] one with a cache. If its queries are packed, it has a block table and no new keys.
///
/// `k` and `v` are then the caches, [entries, slots, Hk, D or Dv], where an entry is a sequence or a page. On a GPU
/// `shape.keys` may be 0. They are never copied. Their last stride is 1, the others are anything, and elements are aligned.
///
/// Sequence b first stores its new keys and values from slot `filled[b]` on. Its keys are then the slots from
/// `leftpad[b]` up to `filled[b] + Tnew`. No other slot may affect the result, whatever it holds. `shape.queries` may
/// be 0 if there are new keys, and then storing them is all there is to do.
///
/// A sequence is padding, which stores nothing and sees no key, if its entry is negative, or if it has new keys, no
/// filled slot and a negative first page. Pages that a sequence neither writes nor sees may be any number. On a GPU, a
/// sequence with any other bad index is reported and stores nothing, and its results are NaN.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Cache {
    /// Whether both caches are *rows*, as they nearly always are.
    pub aligned: bool,
    /// Whether the tuned forward may run.
    pub tuned: bool,
    /// Rows [B, Tnew, Hk, D] and [B, Tnew, Hk, Dv]. Tnew is at least 1, and B * Tnew at most 2^30.
    pub new: Option<(RawView, RawView)>,
    pub filled: Filled,
    /// B indices: the entry of each sequence. `None` means that sequence b has entry b, which exists.
    pub entries: Option<RawView>,
    /// B slots. `None` means 0.
    pub leftpad: Option<RawView>,
    /// [B, pages]: slot t of sequence b is slot t % P of entry `block_table[b, t / P]`, for a page size P =
    /// `k.shape()[1]` of 1 or more. It never comes with `entries` or `leftpad`.
    pub block_table: Option<RawView>,
    /// Into how many parts the keys are split: `None` leaves it to the route, which may also take fewer than asked.
    pub splits: Option<usize>,
}
