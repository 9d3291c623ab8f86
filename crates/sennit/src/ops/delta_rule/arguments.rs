//! What a caller passes. Start from a constructor and set fields, as later releases may add more.

use crate::{Route, View, ViewMut};

/// The tensors that every pass reads, all on one device and with any strides.
///
/// B is the batch, T the tokens, H the key heads, HV the value heads (a multiple of H) and N the sequences.
/// The head sizes K and V are multiples of 8 up to 256.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Inputs<'a> {
    /// Queries `[B, T, H, K]`, in bf16, fp16 or fp32.
    pub q: View<'a>,
    /// Keys `[B, T, H, K]`, in bf16, fp16 or fp32.
    pub k: View<'a>,
    /// Values `[B, T, HV, V]`, in bf16, fp16 or fp32.
    pub v: View<'a>,
    /// The log decay or the gate's input, `[B, T, HV, K]`, or `[B, T, HV]` with [`Options::scalar_gate`]. `None` means 0.
    pub g: Option<View<'a>>,
    /// The step size or its logit, `[B, T, HV]`. `None` means 1.
    pub beta: Option<View<'a>>,
    /// HV elements, for the fused gate. `None` means 0.
    pub a_log: Option<View<'a>>,
    /// `[HV, K]` or `[HV * K]`, or `[HV]` with [`Options::scalar_gate`], for the fused gate. `None` means 0.
    pub dt_bias: Option<View<'a>>,
    /// `[N, HV, K, V]`, or `[N, HV, V, K]` with [`Options::state_v_first`]. `None` means 0.
    pub initial_state: Option<View<'a>>,
    /// N + 1 int32 or int64 offsets of the sequences that are packed into B = 1. Without it N = B.
    pub cu_seqlens: Option<View<'a>>,
}

impl<'a> Inputs<'a> {
    /// The five tensors with a row for each token.
    pub fn new(
        q: View<'a>,
        k: View<'a>,
        v: View<'a>,
        g: impl Into<Option<View<'a>>>,
        beta: impl Into<Option<View<'a>>>,
    ) -> Self {
        let (g, beta) = (g.into(), beta.into());
        Self { q, k, v, g, beta, a_log: None, dt_bias: None, initial_state: None, cu_seqlens: None }
    }
}

/// The arithmetic around the recurrence, under the names of the Python functions. By default nothing is fused.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
#[non_exhaustive]
pub struct Options {
    /// A head has one decay for each token, and not K: the gated delta rule (GDN) in place of KDA. Its fused gate needs
    /// g and `a_log`, and has no `lower_bound`.
    pub scalar_gate: bool,
    /// Multiplies the output. `None` means `K^-0.5`.
    pub scale: Option<f32>,
    /// q and k each become `x / sqrt(sum(x^2) + 1e-6)`.
    pub use_qk_l2norm_in_kernel: bool,
    /// The log decay is `-exp(a_log) softplus(g + dt_bias)` and not g itself.
    pub use_gate_in_kernel: bool,
    /// With the fused gate, the log decay is `lower_bound sigmoid(exp(a_log) (g + dt_bias))`. It must be negative.
    pub lower_bound: Option<f32>,
    /// Promises a log decay of at least -5. With the fused gate, `lower_bound` is checked against it.
    pub safe_gate: bool,
    /// The step size is `sigmoid(beta)` and not beta itself.
    pub use_beta_sigmoid_in_kernel: bool,
    /// Doubles the fused sigmoid.
    pub allow_neg_eigval: bool,
    /// States are `[N, HV, V, K]` and not `[N, HV, K, V]`.
    pub state_v_first: bool,
    /// The route to take, or else fail. `None` leaves it to `SENNIT_ROUTE` and then to the plan.
    pub route: Option<Route>,
}

impl Options {
    /// The norm, the sigmoid and the gate are fused. The gate is bounded if `lower_bound` is given.
    pub fn fused(lower_bound: Option<f32>) -> Self {
        Self {
            use_qk_l2norm_in_kernel: true,
            use_gate_in_kernel: true,
            use_beta_sigmoid_in_kernel: true,
            lower_bound,
            ..Self::default()
        }
    }
}

/// Where the chunked forward writes. [`ChunkPlan`](super::ChunkPlan) gives each one's shape and dtype.
#[derive(Debug)]
#[non_exhaustive]
pub struct ForwardOutputs<'a> {
    /// The output.
    pub o: ViewMut<'a>,
    /// The state after each sequence's last token.
    pub final_state: Option<ViewMut<'a>>,
    /// The state that enters each chunk of 64 tokens.
    pub intermediate_states: Option<ViewMut<'a>>,
    /// The step size after its activation.
    pub beta_active: Option<ViewMut<'a>>,
    /// What the backward needs. It is dense, and aligned to 256 bytes on a GPU and to 16 on the CPU.
    pub tape: Option<ViewMut<'a>>,
}

impl<'a> ForwardOutputs<'a> {
    /// The output alone.
    pub fn new(o: ViewMut<'a>) -> Self {
        Self { o, final_state: None, intermediate_states: None, beta_active: None, tape: None }
    }
}

/// The gradients of the forward's results. `None` means 0.
#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct OutputGradients<'a> {
    /// In the output's shape and dtype.
    pub o: Option<View<'a>>,
    /// In the final state's shape, fp32.
    pub final_state: Option<View<'a>>,
}

impl<'a> OutputGradients<'a> {
    /// The gradients of the output and of the final state.
    pub fn new(o: impl Into<Option<View<'a>>>, final_state: impl Into<Option<View<'a>>>) -> Self {
        Self { o: o.into(), final_state: final_state.into() }
    }
}

/// Where the backward writes the gradients that are wanted. Each has its input's shape and dtype; the last three may
/// also be fp32.
#[derive(Debug, Default)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct GradientOutputs<'a> {
    pub q: Option<ViewMut<'a>>,
    pub k: Option<ViewMut<'a>>,
    pub v: Option<ViewMut<'a>>,
    pub g: Option<ViewMut<'a>>,
    pub beta: Option<ViewMut<'a>>,
    pub a_log: Option<ViewMut<'a>>,
    pub dt_bias: Option<ViewMut<'a>>,
    pub initial_state: Option<ViewMut<'a>>,
}

/// States that the token-by-token pass updates in place, in their own float dtype and strides.
#[derive(Debug)]
#[non_exhaustive]
pub struct StatePool<'a> {
    /// `[slots, HV, K, V]`, or V first.
    pub states: ViewMut<'a>,
    /// The slot of each sequence: N distinct int32 or int64 indices, where a negative one marks padding.
    /// Without it sequence i has slot i.
    pub indices: Option<View<'a>>,
}

impl<'a> StatePool<'a> {
    /// The states, and which of them the sequences use.
    pub fn new(states: ViewMut<'a>, indices: impl Into<Option<View<'a>>>) -> Self {
        Self { states, indices: indices.into() }
    }
}

/// Where the token-by-token pass writes. [`RecurrentPlan`](super::RecurrentPlan) gives each one's shape and dtype.
#[derive(Debug)]
#[non_exhaustive]
pub struct RecurrentOutputs<'a> {
    /// The output.
    pub o: ViewMut<'a>,
    /// The state after each sequence's last token.
    pub final_state: Option<ViewMut<'a>>,
    /// States to start from and to update. It takes the place of both the initial and the final state.
    pub pool: Option<StatePool<'a>>,
}

impl<'a> RecurrentOutputs<'a> {
    /// The output alone.
    pub fn new(o: ViewMut<'a>) -> Self {
        Self { o, final_state: None, pool: None }
    }
}
