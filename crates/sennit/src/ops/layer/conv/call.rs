//! What a route is given, and may assume.
//!
//! Every view is alive on the stream's device, is aligned to its elements, and has the shape that its field says, with
//! the channels last. What is written overlaps nothing. Indices are dense, and slots on the CPU are valid and distinct.
//!
//! In a call that is `in_pieces`, every tensor of tokens, rows or states has the same 16-bit dtype and meets
//! [`Need::Rows`].

use crate::kernels::layer::TAPS;
use crate::kernels::slots::SlotRequest;
use crate::op::stage::{Need, Staging};
use crate::ops::layer::rows::{MAX_COUNT, check_channels};
use crate::ops::slots::NullSlot;
use crate::tensor::RawView;
use crate::{DevicePtr, Result, Route, View, error::ensure};

const MAX_TOKENS: usize = 1 << 30;

/// A weight and its bias. On a GPU neither is fp64.
#[derive(Clone, Copy)]
pub(super) struct Weights {
    /// `[W, dim]`.
    pub weight: RawView,
    pub bias: Option<RawView>,
}

impl Weights {
    pub fn stage(staging: &mut Staging<'_>, weight: &View<'_>, bias: &Option<View<'_>>) -> Self {
        let weight = staging.input(weight.raw.transposed(), Need::Weight);
        Self { weight, bias: bias.map(|bias| staging.input(bias.raw, Need::Weight)) }
    }
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct ConvShape {
    pub batch: usize,
    pub tokens: usize,
    pub channels: usize,
    pub width: usize,
    pub silu: bool,
}

impl ConvShape {
    /// `x` is `[b, dim, T]`, and `weight` is `[dim, W]`.
    pub(super) fn check(x: &RawView, weight: &RawView, silu: bool) -> Result<Self> {
        let (batch, tokens, width) = (x.shape()[0], x.shape()[2], weight.shape()[1]);
        ensure!(batch <= MAX_COUNT, "x has a batch of {batch}: the limit is 2^24");
        ensure!(tokens <= MAX_TOKENS, "x has {tokens} tokens: the limit is 2^30");
        ensure!((2..=TAPS as usize).contains(&width), "weight has a width of {width}: expected 2 to {TAPS}");
        Ok(Self { batch, tokens, channels: check_channels(x.shape()[1])?, width, silu })
    }
}

pub(super) struct ConvCall {
    pub shape: ConvShape,
    pub in_pieces: bool,
    pub weights: Weights,
    /// `[b, T, dim]`.
    pub x: RawView,
    /// `[b, T]`.
    pub seq_idx: Option<RawView>,
    /// `[b, W - 1, dim]`.
    pub initial_states: Option<RawView>,
    /// Like x. The forward writes it, and the backward reads its gradient here.
    pub out: RawView,
}

/// Each is like the tensor whose gradient it is.
pub(super) struct BackwardCall {
    pub d_final_states: Option<RawView>,
    pub dx: Option<RawView>,
    pub d_initial_states: Option<RawView>,
    pub d_weight: Option<RawView>,
    pub d_bias: Option<RawView>,
    /// The bytes that the GPU route asked for.
    pub scratch: DevicePtr,
}

/// It has at least one row and one token.
pub(super) struct ConvUpdateCall {
    pub route: Route,
    pub shape: ConvShape,
    pub weights: Weights,
    /// `[b, T, dim]`.
    pub x: RawView,
    /// `[b]`.
    pub cache_seqlens: Option<RawView>,
    /// `[b]`.
    pub slots: Option<RawView>,
    pub null_slot: NullSlot,
    /// `[slots, L, dim]`.
    pub state: RawView,
    /// Like x.
    pub out: RawView,
}

/// It has at least one sequence.
pub(super) struct ConvSlotCall {
    pub route: Route,
    pub shape: ConvShape,
    pub weights: Weights,
    /// `[b, T, dim]`, where b is 1 with offsets.
    pub x: RawView,
    /// `[slots, L, dim]`.
    pub state: RawView,
    /// Like x, and it may be x.
    pub out: RawView,
    pub request: SlotRequest,
    /// Whether `out` already has all but the first W - 1 tokens of each sequence. Never on the CPU.
    pub mends: bool,
}
