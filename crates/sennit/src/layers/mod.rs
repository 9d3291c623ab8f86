//! The decoder layers of a Qwen3.5 text model, for inference on one sequence, and what a model needs around them.
//!
//! | job | call |
//! |---|---|
//! | ids to vectors | [`embed`] |
//! | a layer | [`FullAttentionLayer::forward`], [`LinearAttentionLayer::forward`] |
//! | vectors to logits | [`Head::forward`] |
//! | logits to an id | [`greedy`] |
//!
//! A layer borrows its weights, advances a cache, and leaves every step's result in a scratch struct. One [`Scratch`]
//! serves all layers. With its workspace and [`Past::Device`], a decode step allocates nothing on the GPU and depends on
//! no number from the host, so one [`Graph`](crate::Graph) serves every step.
//!
//! Activations and matrices share a dtype: bf16, fp16 or fp32. Every other weight may have any of the three. All
//! tensors are dense. Below, `N(x, w)` is `x (1 + w) / sqrt(mean(x^2) + eps)`.

mod checks;
mod config;
mod cpu;
mod ends;
mod full;
mod gpu;
mod linear;
mod pass;
mod recurrence;
mod scratch;
mod storage;
mod weights;

pub use config::{FullAttentionConfig, LinearAttentionConfig};
pub use ends::{Head, embed, greedy};
pub use full::{FullAttentionCache, FullAttentionLayer, Past};
pub use linear::{LinearAttentionCache, LinearAttentionLayer};
pub use scratch::{FullAttentionScratch, LinearAttentionScratch};
pub use storage::Scratch;
pub use weights::{FullAttentionWeights, LinearAttentionWeights, MlpWeights};

use crate::{Choice, View};

/// What a layer's forward returns.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct LayerOutput<'a> {
    /// The scratch's `x_out`, `[T, E]`. The next layer may take it as its input, and overwrites it.
    pub x: View<'a>,
    /// The route that the mixer took.
    pub choice: Choice,
}
