//! A language model as a list of blocks, and its two passes over a batch of sequences.
//!
//! A [`Block`] adds `mixer(norm(x))` to the residual stream. A [`Decoder`] borrows its weights where they lie, and keeps
//! no copy of any. The caller owns a pool for each of [`Decoder::caches`], and says which slots and pages a sequence has.
//!
//! | pass | takes | |
//! |---|---|---|
//! | [`Decoder::prefill`] | pieces of prompts, packed | from the host's ids |
//! | [`Decoder::step`] | one token of each row | reads all that varies on the device, so one [`Graph`](crate::Graph) serves every step |
//!
//! ```
//! use sennit::decoder::*;
//! use sennit::{Stream, View, ViewMut};
//!
//! // Two tokens, whose vectors are the unit vectors, and one MLP whose matrices are the identity.
//! let identity = View::from_slice(&[1.0f32, 0.0, 0.0, 1.0], &[2, 2])?;
//! let norm = Norm { weight: View::from_slice(&[1.0f32; 2], &[2])?, eps: 0.0, zero_centered: false };
//! let same = Linear::new(identity);
//! let block = Block { norm, mixer: Mixer::Mlp(Mlp { gate: None, up: same, down: same }) };
//! let decoder = Decoder::new(identity, vec![block], norm, same)?;
//!
//! let rows = Rows::new(View::from_slice(&[1i32], &[1])?, View::from_slice(&[0i32], &[1])?);
//! let mut logits = [0.0f32; 2];
//! decoder.step(&Stream::cpu(), &rows, &mut [], &mut ViewMut::from_slice(&mut logits, &[1, 2])?, None)?;
//! assert!(logits[0] == 0.0 && (logits[1] - 2.0f32.sqrt()).abs() < 1e-6);
//! # Ok::<(), sennit::Error>(())
//! ```

pub(crate) mod batch;
pub(crate) mod blocks;
mod caches;
pub(crate) mod checks;
mod convolution;
mod model;
mod open;
mod parts;
pub(crate) mod pass;
mod prefill;
pub(crate) mod product;
pub(crate) mod shaping;
pub(crate) mod space;
mod step;

pub use blocks::*;
pub use caches::{CacheKind, CacheSpec};
pub use convolution::Convolution;
pub use model::Decoder;
pub(crate) use parts::Setting;
pub use parts::{Linear, Lora, Norm};
pub(crate) use pass::Pass;
pub use prefill::Segment;
pub(crate) use product::Input;
pub use shaping::Rotary;
pub use step::Rows;
