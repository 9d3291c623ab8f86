//! Checks that the plans of this family share.

use super::call::ConvShape;
use crate::kernels::layer::TAPS;
use crate::ops::check::{self, Named};
use crate::tensor::RawView;
use crate::{Error, Result, error::ensure};

/// The most rows of a batch, channels, and entries of a state.
pub(super) const MAX_COUNT: usize = 1 << 24;
const MAX_TOKENS: usize = 1 << 30;

/// Passes a view that was not given.
pub(super) fn floats((name, view): Named<'_>, shape: &[usize], because: &str) -> Result<()> {
    let Some(view) = view else { return Ok(()) };
    check::float(name, view)?;
    check::shape(name, view, shape, because)
}

pub(super) fn channels(channels: usize) -> Result<()> {
    ensure!((1..=MAX_COUNT).contains(&channels), "x has {channels} channels: expected 1 to 2^24");
    Ok(())
}

/// `x` must be `[b, dim, T]`.
pub(super) fn conv_shape(x: &RawView, weight: &RawView, bias: Option<&RawView>, silu: bool) -> Result<ConvShape> {
    let &[batch, dim, tokens] = x.shape() else {
        return Err(Error::Value(format!("x has shape {:?}: expected [batch, dim, tokens]", x.shape())));
    };
    check::float("x", x)?;
    channels(dim)?;
    ensure!(batch <= MAX_COUNT, "x has a batch of {batch}: the limit is 2^24");
    ensure!(tokens <= MAX_TOKENS, "x has {tokens} tokens: the limit is 2^30");
    let &[_, width] = weight.shape() else {
        return Err(Error::Value(format!("weight has shape {:?}: expected [dim, width]", weight.shape())));
    };
    floats(("weight", Some(weight)), &[dim, width], "it holds a filter for each channel of x")?;
    ensure!((2..=TAPS as usize).contains(&width), "weight has a width of {width}: expected 2 to {TAPS}");
    floats(("bias", bias), &[dim], "it holds a value for each channel of x")?;
    Ok(ConvShape { batch, tokens, channels: dim, width, silu })
}
