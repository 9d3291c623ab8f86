//! Softmax attention, in memory that is linear in the length. Each query's output is
//!
//! ```text
//! o = sum_j softmax(s)_j v_j,    s_j = scale q.k_j
//! ```
//!
//! over the keys that [`Options`] lets it see. Query head h reads key head `h / (H / Hk)`.
//!
//! | job | allocates its results | fills the caller's buffers |
//! |---|---|---|
//! | prefill | [`forward`], [`FlashAttention::forward`] | [`Plan::forward`] |
//! | training | [`forward`], [`backward`], [`FlashAttention::backward`] | [`Plan::forward`], [`Plan::backward`] |
//! | the same with q, k and v in one tensor | [`JoinedPlan::results`], [`JoinedPlan::gradients`] | [`JoinedPlan::forward`], [`JoinedPlan::backward`] |
//! | decode | [`decode`] | [`CachePlan::run`] |
//!
//! ```
//! use sennit::ops::attention::{self, Inputs, Options};
//! use sennit::{Stream, View};
//!
//! // Two tokens and one head of size 8. All scores are equal, so each token averages the values up to its own.
//! let (zeros, values) = ([0.0f32; 16], [[2.0f32; 8], [4.0; 8]].concat());
//! let (q, v) = (View::from_slice(&zeros, &[1, 2, 1, 8])?, View::from_slice(&values, &[1, 2, 1, 8])?);
//!
//! let result = attention::forward(&Stream::cpu(), &Inputs::new(q, q, v), &Options::causal())?;
//! assert_eq!(result.o.to_vec::<f32>()?, [[2.0; 8], [3.0; 8]].concat());
//! # Ok::<(), sennit::Error>(())
//! ```

mod arguments;
mod cache;
mod cached;
mod call;
mod cpu;
mod forms;
mod hopper;
mod joined;
mod layer;
mod offsets;
mod portable;
mod problem;
mod sinks;
mod terms;
mod whole;

pub use arguments::{
    CacheSeqlens, FlashAttentionGrads, Forward, GradientOutputs, Inputs, KvCache, Options, Packing, Rotary,
};
pub use cached::{CachePlan, decode};
pub use joined::{Joined, JoinedBackward, JoinedGradients, JoinedInputs, JoinedPlan};
pub use layer::FlashAttention;
pub use whole::{Attention, BackwardInputs, ForwardOutputs, Plan, backward, forward};

pub(super) const OPERATIONS: &[crate::op::Operation] = &[
    forms::WHOLE,
    forms::PACKED,
    forms::JOINED,
    forms::MULTIHEAD,
    forms::CACHE_READ,
    forms::CACHE_APPEND,
    forms::PAGED,
];
