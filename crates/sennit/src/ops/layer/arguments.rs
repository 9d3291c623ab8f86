//! What callers pass. Unless a field says otherwise, a tensor has a float dtype of its own, and any strides.

use crate::{Route, View, ViewMut};

/// The inputs of `out[t] = act(bias + sum_k weight[k] x[t - W + 1 + k])`, for each channel.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct ConvInputs<'a> {
    /// `[b, dim, T]`. It is fastest with stride 1 along dim, as are the output and their gradients.
    pub x: View<'a>,
    /// `[dim, W]`, with W from 2 to 4.
    pub weight: View<'a>,
    /// `[dim]`.
    pub bias: Option<View<'a>>,
    /// `[b, T]`, int32 or int64. A token reads only those with its own id, and one with a negative id gives 0.
    /// It excludes initial and final states.
    pub seq_idx: Option<View<'a>>,
    /// The inputs before the first token, oldest first: `[b, dim, W - 1]` in x's dtype. Zeros without it.
    pub initial_states: Option<View<'a>>,
}

impl<'a> ConvInputs<'a> {
    /// The two tensors that every convolution needs.
    pub fn new(x: View<'a>, weight: View<'a>) -> Self {
        Self { x, weight, bias: None, seq_idx: None, initial_states: None }
    }
}

/// The options of a convolution.
#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct ConvOptions {
    /// Applies SiLU to the output.
    pub silu: bool,
    /// Forces a route.
    pub route: Option<Route>,
}

/// What a convolution writes, in x's dtype.
#[derive(Debug)]
#[non_exhaustive]
pub struct ConvOutputs<'a> {
    /// `[b, dim, T]`.
    pub out: ViewMut<'a>,
    /// The last inputs, initial ones included: `[b, dim, W - 1]`.
    pub final_states: Option<ViewMut<'a>>,
}

impl<'a> ConvOutputs<'a> {
    /// The output alone.
    pub fn new(out: ViewMut<'a>) -> Self {
        Self { out, final_states: None }
    }
}

/// The gradients of a convolution's outputs, each in its output's shape and dtype.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct ConvOutputGradients<'a> {
    /// Of the output.
    pub out: View<'a>,
    /// Of the final states. Zeros without it.
    pub final_states: Option<View<'a>>,
}

impl<'a> ConvOutputGradients<'a> {
    /// That of the output alone.
    pub fn new(out: View<'a>) -> Self {
        Self { out, final_states: None }
    }
}

/// Where the wanted gradients of a convolution go, each in its input's shape and dtype.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct ConvGradients<'a> {
    /// Of x.
    pub x: Option<ViewMut<'a>>,
    /// Of the weight. It may also be fp32.
    pub weight: Option<ViewMut<'a>>,
    /// Of the bias. It may also be fp32.
    pub bias: Option<ViewMut<'a>>,
    /// Of the initial states.
    pub initial_states: Option<ViewMut<'a>>,
}

/// New tokens for each of b rows, whose history is in a state.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct ConvUpdateInputs<'a> {
    /// `[b, dim]` or `[b, dim, T]`.
    pub x: View<'a>,
    /// `[dim, W]`, with W from 2 to 4.
    pub weight: View<'a>,
    /// `[dim]`.
    pub bias: Option<View<'a>>,
    /// `[b]`, int32 or int64. It makes each state a ring, in which token t goes to `(cache_seqlens[i] + t) mod L`.
    pub cache_seqlens: Option<View<'a>>,
    /// The slot of each row: b distinct int32 or int64 indices, where a negative one marks padding, whose output is 0.
    /// Without it row i has slot i.
    pub conv_state_indices: Option<View<'a>>,
}

impl<'a> ConvUpdateInputs<'a> {
    /// The two tensors that every update needs.
    pub fn new(x: View<'a>, weight: View<'a>) -> Self {
        Self { x, weight, bias: None, cache_seqlens: None, conv_state_indices: None }
    }
}

/// What an update of a convolution writes.
#[derive(Debug)]
#[non_exhaustive]
pub struct ConvUpdateOutputs<'a> {
    /// `[slots, dim, L]` with L at least W - 1. Unless it is a ring, it becomes the last L of itself followed by x.
    pub conv_state: ViewMut<'a>,
    /// In x's shape and dtype.
    pub out: ViewMut<'a>,
}

impl<'a> ConvUpdateOutputs<'a> {
    /// The states and the output.
    pub fn new(conv_state: ViewMut<'a>, out: ViewMut<'a>) -> Self {
        Self { conv_state, out }
    }
}

/// The inputs of `norm(u) = u rsqrt(mean(u^2) + eps) weight + bias`, with a gate `silu(z)` before or after it.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct NormInputs<'a> {
    /// `[..., M]`.
    pub x: View<'a>,
    /// `[M]`.
    pub weight: View<'a>,
    /// `[M]`.
    pub bias: Option<View<'a>>,
    /// The gate, in x's shape.
    pub z: Option<View<'a>>,
}

impl<'a> NormInputs<'a> {
    /// The two tensors that every norm needs.
    pub fn new(x: View<'a>, weight: View<'a>) -> Self {
        Self { x, weight, bias: None, z: None }
    }
}

/// The options of a norm.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct NormOptions {
    /// Added to the mean square. 1e-6 by default.
    pub eps: f32,
    /// The channels that share a mean. It divides M, which is the default.
    pub group_size: Option<usize>,
    /// `norm(x) silu(z)`, the default, and else `norm(x silu(z))`.
    pub norm_before_gate: bool,
    /// Forces a route.
    pub route: Option<Route>,
}

impl Default for NormOptions {
    fn default() -> Self {
        Self { eps: 1e-6, group_size: None, norm_before_gate: true, route: None }
    }
}

/// Where the wanted gradients of a norm go, each in its input's shape and dtype.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct NormGradients<'a> {
    /// Of x.
    pub x: Option<ViewMut<'a>>,
    /// Of the weight. It may also be fp32.
    pub weight: Option<ViewMut<'a>>,
    /// Of the bias. It may also be fp32.
    pub bias: Option<ViewMut<'a>>,
    /// Of the gate.
    pub z: Option<ViewMut<'a>>,
}
