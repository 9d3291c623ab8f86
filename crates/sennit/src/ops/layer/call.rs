//! What a route is given, and may assume.
//!
//! Every view is alive on the stream's device, is aligned to its elements, and has the shape that its field says, with
//! the channels last. What is written overlaps nothing. Indices are dense, and slots on the CPU are valid and distinct.
//!
//! In a call that is `in_pieces`, every tensor of tokens, rows or states has the same 16-bit dtype and meets
//! [`Need::Rows`].

use crate::kernels::layer::PIECE_CHANNELS;
use crate::ops::stage::{Need, Staging};
use crate::tensor::RawView;
use crate::{DType, Device, DevicePtr};

/// Whether runs of `channels` of x can move in whole pieces of 16 bytes, once they are staged.
pub(super) fn has_pieces(x: &RawView, channels: usize) -> bool {
    x.device != Device::Cpu && x.dtype().size() == 2 && channels.is_multiple_of(PIECE_CHANNELS as usize)
}

pub(super) fn need_of_rows(in_pieces: bool, dtype: DType) -> Need {
    if in_pieces { Need::Rows(dtype) } else { Need::Any }
}

/// A weight and its bias. On a GPU neither is fp64.
pub(super) struct Weights {
    /// `[W, dim]` or `[M]`.
    pub weight: RawView,
    pub bias: Option<RawView>,
}

impl Weights {
    pub fn stage(staging: &mut Staging<'_>, weight: RawView, bias: Option<RawView>) -> Self {
        let mut input = |view: RawView| {
            staging.input(view, if view.dtype() == DType::F64 { Need::Dense(DType::F32) } else { Need::Any })
        };
        Self { weight: input(weight), bias: bias.map(input) }
    }
}

/// The wanted gradients of [`Weights`], in their shapes.
pub(super) struct WeightGradients {
    pub weight: Option<RawView>,
    pub bias: Option<RawView>,
    /// The bytes that the GPU route asked for.
    pub scratch: DevicePtr,
}

impl WeightGradients {
    pub fn stage(staging: &mut Staging<'_>, [weight, bias]: [Option<RawView>; 2], scratch_bytes: usize) -> Self {
        let [weight, bias] = [weight, bias].map(|view| view.map(|view| staging.output(view, Need::Any)));
        Self { weight, bias, scratch: staging.reserve(scratch_bytes) }
    }
}

#[derive(Debug, Clone, Copy)]
pub(super) struct ConvShape {
    pub batch: usize,
    pub tokens: usize,
    pub channels: usize,
    pub width: usize,
    pub silu: bool,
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
pub(super) struct ConvBackward {
    pub d_final_states: Option<RawView>,
    pub dx: Option<RawView>,
    pub d_initial_states: Option<RawView>,
    pub weights: WeightGradients,
}

/// It has at least one row and one token.
pub(super) struct ConvUpdateCall {
    pub shape: ConvShape,
    pub weights: Weights,
    /// `[b, T, dim]`.
    pub x: RawView,
    /// `[b]`.
    pub cache_seqlens: Option<RawView>,
    /// `[b]`.
    pub slots: Option<RawView>,
    /// `[slots, L, dim]`.
    pub state: RawView,
    /// Like x.
    pub out: RawView,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct NormShape {
    pub rows: usize,
    pub channels: usize,
    pub group_size: usize,
    pub eps: f32,
    /// Whether the gate, if there is one, comes before the norm.
    pub gate_first: bool,
    pub in_pieces: bool,
}

pub(super) struct NormCall {
    pub shape: NormShape,
    pub weights: Weights,
    /// `[rows, M]`, as are the others.
    pub x: RawView,
    pub z: Option<RawView>,
    /// The forward writes it, and the backward reads its gradient here.
    pub out: RawView,
}

pub(super) struct NormBackward {
    pub dx: Option<RawView>,
    pub dz: Option<RawView>,
    pub weights: WeightGradients,
}
