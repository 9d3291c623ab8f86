//! The kinds of block. Each has a file, which holds its weights, their checks, its caches and its work.

pub(crate) mod attention;
mod delta;
mod delta_rule;
mod experts;
mod kda;
mod latent;
mod mamba;
mod mlp;

pub use attention::Attention;
pub use delta::{DeltaProjections, GatedDelta};
pub use experts::{Experts, Router};
pub use kda::Kda;
pub use latent::LatentAttention;
pub use mamba::Mamba2;
pub use mlp::Mlp;

use super::{CacheKind, Norm, Pass, Setting};
use crate::tensor::RawView;
use crate::{DType, Result, TensorSpec};

/// `x += mixer(norm(x))`.
#[derive(Debug, Clone)]
pub struct Block<'a> {
    /// Over the whole width of x.
    pub norm: Norm<'a>,
    /// What the block computes.
    pub mixer: Mixer<'a>,
}

/// What a block computes from the normed stream.
#[derive(Debug, Clone)]
#[non_exhaustive]
#[allow(clippy::large_enum_variant, missing_docs)] // A model has a few dozen, and each kind is documented.
pub enum Mixer<'a> {
    Attention(Attention<'a>),
    GatedDelta(GatedDelta<'a>),
    Mlp(Mlp<'a>),
    Mamba2(Mamba2<'a>),
    Kda(Kda<'a>),
    LatentAttention(LatentAttention<'a>),
    Experts(Experts<'a>),
}

impl Mixer<'_> {
    pub(super) fn get(&self) -> &dyn Mix {
        match self {
            Self::Attention(mixer) => mixer,
            Self::GatedDelta(mixer) => mixer,
            Self::Mlp(mixer) => mixer,
            Self::Mamba2(mixer) => mixer,
            Self::Kda(mixer) => mixer,
            Self::LatentAttention(mixer) => mixer,
            Self::Experts(mixer) => mixer,
        }
    }
}

pub(crate) trait Mix {
    fn check(&self, model: &Setting) -> Result<()>;

    /// The name, the kind and one entry of each. The mixer has passed its check.
    fn caches(&self, _dtype: DType) -> Vec<(&'static str, CacheKind, TensorSpec)> {
        Vec::new()
    }

    /// Those that follow them in batch-invariant mode.
    fn invariant_caches(&self, _dtype: DType) -> Vec<(&'static str, CacheKind, TensorSpec)> {
        Vec::new()
    }

    /// Adds the mixer's result to the residual stream. `caches` are its own pools.
    ///
    /// # Safety
    /// The promises of [`super::pass`], and the mixer has passed its check.
    unsafe fn run(&self, pass: &mut Pass<'_>, norm: &Norm<'_>, caches: &[RawView]) -> Result<()>;
}
