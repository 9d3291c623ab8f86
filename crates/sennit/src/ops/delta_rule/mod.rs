//! Kimi Delta Attention (KDA) and the gated delta rule (GDN). With the state `S` as `[V, K]`, each token does
//!
//! ```text
//! S <- S diag(exp(a));    S <- S + b (v - S k) k^T;    o = scale S q
//! ```
//!
//! where the log decay `a` comes from `g` and the step size `b` from `beta`, as [`Options`] says. In KDA `a` has a
//! number for each of the K channels. In GDN, which [`Options::scalar_gate`] picks, it is one number.
//!
//! | job | allocates its results | fills the caller's buffers |
//! |---|---|---|
//! | prefill | [`forward`] | [`ChunkPlan::forward`] |
//! | training | [`training_forward`], [`training_backward`] | [`ChunkPlan::forward`], [`ChunkPlan::backward`] |
//! | decode | [`recurrent()`], [`decode()`] | [`RecurrentPlan::run`] |
//! | an engine's prefill, on a pool | | [`PrefillPlan::run`] |
//! | drafts | | [`DraftPlan::run`] |
//!
//! ```
//! use sennit::ops::delta_rule::{self, Inputs, Options};
//! use sennit::{Stream, View};
//!
//! // One token, one head of size 8. It stores v under a unit key, and the same query reads it back.
//! let key = [1.0f32, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0];
//! let value = [1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0];
//! let (k, v) = (View::from_slice(&key, &[1, 1, 1, 8])?, View::from_slice(&value, &[1, 1, 1, 8])?);
//! let mut options = Options::default();
//! options.scale = Some(1.0);
//!
//! let result = delta_rule::forward(&Stream::cpu(), &Inputs::new(k, k, v, None, None), &options)?;
//! assert_eq!(result.o.to_vec::<f32>()?, value);
//! # Ok::<(), sennit::Error>(())
//! ```

mod arguments;
mod brief;
mod call;
mod choose;
mod chunk;
mod cpu;
mod decode;
mod drafts;
mod hopper;
mod invariant;
mod packed;
mod portable;
mod precise;
mod prefill;
mod problem;
mod recurrence;
mod recurrent;
mod spare;

pub use arguments::{Inputs, Options};
pub use chunk::*;
pub use drafts::*;
pub use prefill::*;
pub use recurrent::*;

pub(super) const OPERATIONS: &[crate::op::Operation] =
    &[CHUNK_WITH_BACKWARD, CHUNK_WITH_STATES, RECURRENT, RECURRENT_IN_PLACE, RECURRENT_WITH_NULL, DRAFTS, PREFILL];
