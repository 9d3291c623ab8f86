//! The small operations of a layer: the causal convolution, norms, activations and the rotary embedding.
//!
//! | job | allocates its results | fills the caller's buffers |
//! |---|---|---|
//! | convolution, for prefill and training | [`conv()`], [`conv_backward`] | [`ConvPlan::forward`], [`ConvPlan::backward`] |
//! | convolution, for decode | [`conv_update()`] | [`ConvUpdatePlan::run`] |
//! | convolution, on an engine's pool | | [`ConvPrefillPlan::run`], [`ConvStepPlan::run`] |
//! | RMS norm, with a gate or a residual | [`norm()`], [`prenorm`], [`norm_backward`] | [`NormPlan::forward`], [`NormPlan::backward`] |
//! | activations and gates | [`glu()`], [`glu_backward`] | [`GluPlan::forward`], [`GluPlan::backward`] |
//! | rotary embedding | [`rotary()`], [`rotary_backward`] | [`RotaryPlan::forward`], [`RotaryPlan::backward`] |
//! | KDA's gate alone | [`DecayPlan::results`], [`DecayPlan::gradients`] | [`DecayPlan::forward`], [`DecayPlan::backward`] |
//!
//! ```
//! use sennit::ops::layer::{ConvInputs, ConvOptions, ConvOutputs, ConvPlan};
//! use sennit::{Stream, View, ViewMut};
//!
//! // One channel, whose filter takes the difference of neighbours.
//! let (x, weight, mut out) = ([1.0f32, 4.0, 9.0], [-1.0f32, 1.0], [0.0f32; 3]);
//! let inputs = ConvInputs::new(View::from_slice(&x, &[1, 1, 3])?, View::from_slice(&weight, &[1, 2])?);
//!
//! let stream = Stream::cpu();
//! let plan = ConvPlan::new(&stream, &inputs, &ConvOptions::default())?;
//! plan.forward(&mut ConvOutputs::new(ViewMut::from_slice(&mut out, &[1, 1, 3])?), None)?;
//! assert_eq!(out, [1.0, 3.0, 5.0]);
//! # Ok::<(), sennit::Error>(())
//! ```

mod conv;
mod decay;
pub(crate) mod decoder;
pub(crate) mod embed;
mod glu;
pub(crate) mod greedy;
mod norm;
#[doc(hidden)]
pub mod packing;
pub(crate) mod project;
mod rotary;
mod rows;
mod rowwise;
mod sums;
mod teams;
mod total;

pub use conv::slots::*;
pub use conv::update::*;
pub use conv::*;
pub use decay::*;
pub use glu::*;
pub use norm::*;
pub use rotary::*;
pub(crate) use rows::check_eps;

pub(super) const OPERATIONS: &[crate::op::Operation] = &[
    Conv::OPERATION,
    ConvUpdate::OPERATION,
    conv::update::UPDATE_WITH_NULL,
    conv::slots::STEP_IN_PLACE,
    conv::slots::STEP_INTO,
    ConvPrefill::OPERATION,
    norm::forms::MAMBA,
    norm::forms::GATED,
    norm::forms::RESIDUAL,
    packing::Packing::OPERATION,
    glu::SWIGLU,
    glu::SIGMOIDGLU,
    glu::SQRELU,
    Rotary::OPERATION,
    Decay::OPERATION,
];
pub(crate) use teams::team_in_pieces;
