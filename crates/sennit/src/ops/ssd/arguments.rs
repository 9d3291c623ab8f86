//! What a caller passes to a scan. Start from a constructor and set fields, as later releases may add more.

use crate::{Route, View, ViewMut};

/// The tensors that a scan reads, all on one device and with any strides.
///
/// b is the batch, T the tokens, H the heads and G the groups, which divide H. The head size P and the state size N are
/// at most 256. For a [`VarlenPlan`](super::VarlenPlan), x, dt, B, C and z lack the batch dimension.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Inputs<'a> {
    /// `[b, T, H, P]`, in bf16, fp16 or fp32.
    pub x: View<'a>,
    /// The step before its bias and activation, `[b, T, H]`.
    pub dt: View<'a>,
    /// The log decay for a step of 1, `[H]`.
    pub a: View<'a>,
    /// `[b, T, G, N]`, in bf16, fp16 or fp32.
    pub b: View<'a>,
    /// `[b, T, G, N]`, in bf16, fp16 or fp32.
    pub c: View<'a>,
    /// The weight of x in the output, `[H]` or `[H, P]`.
    pub d: Option<View<'a>>,
    /// The output's gate, `[b, T, H, P]`, in bf16, fp16 or fp32.
    pub z: Option<View<'a>>,
    /// `[H]`.
    pub dt_bias: Option<View<'a>>,
    /// `[b, H, P, N]`, for the first sequence of each row. For a [`VarlenPlan`](super::VarlenPlan), a state for each
    /// id in `seq_idx`. `None` means 0.
    pub initial_states: Option<View<'a>>,
    /// int32 or int64 `[b, T]`, never negative and never decreasing in a row: the state restarts where it changes. A
    /// [`VarlenPlan`](super::VarlenPlan) needs it, and takes an id for each chunk.
    pub seq_idx: Option<View<'a>>,
    /// S + 1 int32 or int64 offsets in a batch of 1, which say where [`ForwardOutputs::varlen_states`] are read. They
    /// restart nothing, and rule out a backward.
    pub cu_seqlens: Option<View<'a>>,
}

impl<'a> Inputs<'a> {
    /// The five tensors that every scan needs.
    pub fn new(x: View<'a>, dt: View<'a>, a: View<'a>, b: View<'a>, c: View<'a>) -> Self {
        Self { x, dt, a, b, c, d: None, z: None, dt_bias: None, initial_states: None, seq_idx: None, cu_seqlens: None }
    }
}

/// How dt becomes the step, under the names of the Python functions, and which route runs.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Options {
    /// `dt + dt_bias` goes through softplus.
    pub dt_softplus: bool,
    /// The step is then clamped to these limits, by default 0 and infinity. The state update has no clamp.
    pub dt_limit: (f32, f32),
    /// The route to take, or else fail. `None` leaves it to `SENNIT_ROUTE` and then to the plan.
    pub route: Option<Route>,
}

impl Default for Options {
    fn default() -> Self {
        Self { dt_softplus: false, dt_limit: (0.0, f32::INFINITY), route: None }
    }
}

impl Options {
    /// Softplus and the default limits, as Mamba-2 models have them.
    pub fn softplus() -> Self {
        Self { dt_softplus: true, ..Self::default() }
    }
}

/// Where the forward writes. [`ScanPlan`](super::ScanPlan) gives each one's shape and dtype.
#[derive(Debug)]
#[non_exhaustive]
pub struct ForwardOutputs<'a> {
    /// The output.
    pub out: ViewMut<'a>,
    /// The state after each row's last token.
    pub final_states: Option<ViewMut<'a>>,
    /// The state after each sequence's last token. It goes together with [`Inputs::cu_seqlens`].
    pub varlen_states: Option<ViewMut<'a>>,
    /// What the backward needs. It is dense, and aligned to 256 bytes on a GPU and to 16 on the CPU.
    pub tape: Option<ViewMut<'a>>,
}

impl<'a> ForwardOutputs<'a> {
    /// The output alone.
    pub fn new(out: ViewMut<'a>) -> Self {
        Self { out, final_states: None, varlen_states: None, tape: None }
    }
}

/// The gradients of the forward's results. `None` means 0.
#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct OutputGradients<'a> {
    /// In the output's shape and dtype.
    pub out: Option<View<'a>>,
    /// In the final states' shape, fp32.
    pub final_states: Option<View<'a>>,
}

impl<'a> OutputGradients<'a> {
    /// The gradients of the output and of the final states.
    pub fn new(out: impl Into<Option<View<'a>>>, final_states: impl Into<Option<View<'a>>>) -> Self {
        Self { out: out.into(), final_states: final_states.into() }
    }
}

/// Where the backward writes the gradients that are wanted. Each has its input's shape and dtype; those of `a`, `d`,
/// `dt_bias` and `initial_states` may also be fp32.
#[derive(Debug, Default)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct GradientOutputs<'a> {
    pub x: Option<ViewMut<'a>>,
    pub dt: Option<ViewMut<'a>>,
    pub a: Option<ViewMut<'a>>,
    pub b: Option<ViewMut<'a>>,
    pub c: Option<ViewMut<'a>>,
    pub d: Option<ViewMut<'a>>,
    pub z: Option<ViewMut<'a>>,
    pub dt_bias: Option<ViewMut<'a>>,
    pub initial_states: Option<ViewMut<'a>>,
}

/// How a [`VarlenPlan`](super::VarlenPlan) cuts its tokens into K chunks, and which states it returns. All are int32 or
/// int64, and a negative chunk index counts from the end.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Chunking<'a> {
    /// K + 1 offsets. Each chunk lies in one sequence, and may have any length.
    pub cu_chunk_seqlens: View<'a>,
    /// The chunks whose leaving states go to [`VarlenOutputs::states`]. `None` means all K.
    pub last_chunk_indices: Option<View<'a>>,
    /// The same for [`VarlenOutputs::intermediate_states`]. It needs `last_chunk_indices`.
    pub intermediate_chunk_indices: Option<View<'a>>,
}

impl<'a> Chunking<'a> {
    /// The chunks, and the last one of each sequence.
    pub fn new(cu_chunk_seqlens: View<'a>, last_chunk_indices: impl Into<Option<View<'a>>>) -> Self {
        Self { cu_chunk_seqlens, last_chunk_indices: last_chunk_indices.into(), intermediate_chunk_indices: None }
    }
}

/// Where a [`VarlenPlan`](super::VarlenPlan) writes. Both tensors of states have one float dtype, of the caller's choice.
#[derive(Debug)]
#[non_exhaustive]
pub struct VarlenOutputs<'a> {
    /// The output, in x's shape and any float dtype. Rows outside every chunk get zeros.
    pub out: ViewMut<'a>,
    /// The states that leave the chunks in [`Chunking::last_chunk_indices`].
    pub states: ViewMut<'a>,
    /// It goes together with [`Chunking::intermediate_chunk_indices`].
    pub intermediate_states: Option<ViewMut<'a>>,
}

impl<'a> VarlenOutputs<'a> {
    /// The output and each sequence's last state.
    pub fn new(out: ViewMut<'a>, states: ViewMut<'a>) -> Self {
        Self { out, states, intermediate_states: None }
    }
}
