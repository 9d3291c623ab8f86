//! The sizes of a layer.

use crate::decoder::checks::{self, MAX_CAPACITY};
use crate::kernels::decoder::batch::MOST_TAPS;
use crate::{DType, Result, TensorSpec, error::ensure};

const MAX_WIDTH: usize = 1 << 20;

/// The sizes of a full-attention layer.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct FullAttentionConfig {
    /// E, the width of the layer's input and output.
    pub hidden_size: usize,
    /// I, the width of the MLP.
    pub intermediate_size: usize,
    /// H, the query heads.
    pub heads: usize,
    /// Hk, which divides H.
    pub key_value_heads: usize,
    /// D, a multiple of 8 up to 256.
    pub head_dim: usize,
    /// R, an even number up to D. Feature i rotates with feature `i + R/2`, and those from R on stay as they are.
    pub rotary_dim: usize,
    /// At position p, pair i turns by the angle `p rope_theta^(-2i/R)`.
    pub rope_theta: f32,
    /// Added to the mean square in every norm.
    pub eps: f32,
}

/// The sizes of a linear-attention layer, whose mixer is the gated delta rule.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct LinearAttentionConfig {
    /// E, the width of the layer's input and output.
    pub hidden_size: usize,
    /// I, the width of the MLP.
    pub intermediate_size: usize,
    /// Nk, the heads of queries and keys. It divides Nv.
    pub key_heads: usize,
    /// Nv.
    pub value_heads: usize,
    /// K, a multiple of 8 up to 256.
    pub key_head_dim: usize,
    /// V, likewise.
    pub value_head_dim: usize,
    /// W, from 2 to 4.
    pub conv_width: usize,
    /// Added to the mean square in every norm.
    pub eps: f32,
}

fn check_shared(hidden_size: usize, intermediate_size: usize, eps: f32) -> Result<()> {
    checks::size("hidden_size", hidden_size, MAX_WIDTH)?;
    checks::size("intermediate_size", intermediate_size, MAX_WIDTH)?;
    checks::eps(eps)
}

impl FullAttentionConfig {
    /// Fails for sizes that no layer takes.
    pub fn check(&self) -> Result<()> {
        let Self { head_dim, rotary_dim, rope_theta, .. } = *self;
        check_shared(self.hidden_size, self.intermediate_size, self.eps)?;
        checks::groups(("heads", self.heads), ("key_value_heads", self.key_value_heads))?;
        checks::head_size("head_dim", head_dim)?;
        ensure!(
            rotary_dim.is_multiple_of(2) && rotary_dim <= head_dim,
            "rotary_dim is {rotary_dim}: expected an even number up to head_dim, which is {head_dim}"
        );
        ensure!(rope_theta.is_finite() && rope_theta > 0.0, "rope_theta is {rope_theta}: expected a positive number");
        Ok(())
    }

    /// The keys or the values of a cache for `capacity` tokens: `[capacity, Hk, D]`.
    pub fn cache_spec(&self, dtype: DType, capacity: usize) -> Result<TensorSpec> {
        self.check()?;
        checks::dtype("the cache", dtype)?;
        checks::size("the cache's capacity", capacity, MAX_CAPACITY)?;
        TensorSpec::new(dtype, &[capacity, self.key_value_heads, self.head_dim])
    }
}

impl LinearAttentionConfig {
    /// Fails for sizes that no layer takes.
    pub fn check(&self) -> Result<()> {
        check_shared(self.hidden_size, self.intermediate_size, self.eps)?;
        checks::groups(("value_heads", self.value_heads), ("key_heads", self.key_heads))?;
        checks::head_size("key_head_dim", self.key_head_dim)?;
        checks::head_size("value_head_dim", self.value_head_dim)?;
        let width = self.conv_width;
        ensure!((2..=MOST_TAPS as usize).contains(&width), "conv_width is {width}: expected 2 to {MOST_TAPS}");
        Ok(())
    }

    /// The delta rule's state: fp32 `[Nv, K, V]`.
    pub fn state_spec(&self) -> Result<TensorSpec> {
        self.check()?;
        TensorSpec::new(DType::F32, &[self.value_heads, self.key_head_dim, self.value_head_dim])
    }

    /// The convolution's last inputs: `[W - 1, C]`, where `C = 2 Nk K + Nv V`.
    pub fn conv_spec(&self, dtype: DType) -> Result<TensorSpec> {
        self.check()?;
        checks::dtype("the cache", dtype)?;
        TensorSpec::new(dtype, &[self.conv_width - 1, self.channels()])
    }

    pub(super) fn key_width(&self) -> usize {
        self.key_heads * self.key_head_dim
    }

    pub(super) fn value_width(&self) -> usize {
        self.value_heads * self.value_head_dim
    }

    pub(super) fn channels(&self) -> usize {
        2 * self.key_width() + self.value_width()
    }
}
