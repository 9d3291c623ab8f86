//! The decoder layers of a Qwen3.5 text model, for inference on one sequence, and what a model needs around them.
//!
//! | job | call |
//! |---|---|
//! | ids to vectors | [`embed`] |
//! | a layer | [`FullAttentionLayer::forward`], [`LinearAttentionLayer::forward`] |
//! | vectors to logits | [`Head::forward`] |
//! | logits to an id | [`greedy`], [`greedy_if_finite`] |
//!
//! A layer borrows its weights, advances a cache, and leaves every step's result in a scratch struct. One [`Scratch`]
//! serves all layers. With its workspace and [`Past::Device`], a decode step allocates nothing on the GPU and depends on
//! no number from the host, so one [`Graph`](crate::Graph) serves every step.
//!
//! Activations and matrices share a dtype: bf16, fp16 or fp32. Every other weight may have any of the three. All
//! tensors are dense. Below, `N(x, w)` is `x (1 + w) / sqrt(mean(x^2) + eps)`.
//!
//! ```
//! use sennit::layers::*;
//! use sennit::{DType, DevicePtr, Stream, View, ViewMut};
//!
//! let config = FullAttentionConfig {
//!     hidden_size: 8, intermediate_size: 8, heads: 1, key_value_heads: 1, head_dim: 8,
//!     rotary_dim: 4, rope_theta: 1e4, eps: 0.0,
//! };
//! // The norms multiply by 1, and every projection takes the mean.
//! let (zeros, eighths) = ([0.0f32; 8], [0.125f32; 128]);
//! let (norm, mean) = (View::from_slice(&zeros, &[8])?, View::from_slice(&eighths[..64], &[8, 8])?);
//! let weights = FullAttentionWeights {
//!     input_layernorm: norm, q_norm: norm, k_norm: norm,
//!     q_proj: View::from_slice(&eighths, &[16, 8])?, k_proj: mean, v_proj: mean, o_proj: mean,
//!     mlp: MlpWeights { post_attention_layernorm: norm, gate_proj: mean, up_proj: mean, down_proj: mean },
//! };
//! let layer = FullAttentionLayer::new(&config, &weights)?;
//!
//! // The caller's own memory: buffers for one token, and a cache for four.
//! let mut buffers = FullAttentionScratch::specs(&config, DType::F32, 1)?.map(|(_, spec)| vec![0.0f32; spec.elements()]);
//! let scratch = FullAttentionScratch::from_pointers(buffers.each_mut().map(|b| DevicePtr::from_host(b.as_mut_ptr())));
//! let (mut keys, mut values) = ([0.0f32; 32], [0.0f32; 32]);
//! let mut cache = FullAttentionCache {
//!     keys: ViewMut::from_slice(&mut keys, &[4, 1, 8])?,
//!     values: ViewMut::from_slice(&mut values, &[4, 1, 8])?,
//! };
//! let x = View::from_slice(&[2.0f32; 8], &[1, 8])?;
//! // SAFETY: the buffers have the sizes that `specs` gave, and nothing else uses them.
//! unsafe { layer.forward(&Stream::cpu(), x, &mut cache, Past::Host(0), &scratch, None) }?;
//!
//! // Attention and the MLP each add sigmoid(1).
//! let x_out = &buffers[15];
//! assert!((x_out[0] - (2.0 + 2.0 * 0.731_058_6)).abs() < 1e-5);
//! # Ok::<(), sennit::Error>(())
//! ```

mod angles;
mod config;
mod ends;
mod full;
mod halves;
mod linear;
mod recurrence;
mod scratch;
mod storage;
mod weights;

pub(crate) use angles::Rope;
pub use angles::Yarn;
pub use config::{FullAttentionConfig, LinearAttentionConfig};
pub use ends::{Head, embed, greedy, greedy_if_finite};
pub use full::{FullAttentionCache, FullAttentionLayer, Past};
pub use linear::{LinearAttentionCache, LinearAttentionLayer};
pub use scratch::{FullAttentionScratch, LayerOutput, LinearAttentionScratch};
pub use storage::Scratch;
pub use weights::{FullAttentionWeights, LinearAttentionWeights, MlpWeights};
