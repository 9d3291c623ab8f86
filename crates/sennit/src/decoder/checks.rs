//! Checks that decoders and layers share.

use std::fmt::Display;

use crate::kernels::decoder::attention::LARGEST_HEAD;
use crate::op::check;
pub(crate) use crate::ops::layer::check_eps as eps;
use crate::tensor::RawView;
use crate::{DType, Device, Error, Result, TensorSpec, error::ensure};

/// The most tokens in a call, and the longest side of a matrix.
pub(crate) const MAX_SIZE: usize = 1 << 24;
const MAX_HEADS: usize = 1 << 14;
/// The most tokens in a cache.
pub(crate) const MAX_CAPACITY: usize = 1 << 30;

pub(crate) fn size(name: &str, size: usize, most: usize) -> Result<()> {
    ensure!((1..=most).contains(&size), "{name} is {size}: expected 1 to {most}");
    Ok(())
}

pub(crate) fn dtype(name: &str, dtype: DType) -> Result<()> {
    ensure!(
        matches!(dtype, DType::BF16 | DType::F16 | DType::F32),
        "{name} has dtype {dtype}: expected bfloat16, float16 or float32"
    );
    Ok(())
}

pub(crate) fn tokens(tokens: usize) -> Result<()> {
    ensure!(tokens <= MAX_SIZE, "{tokens} tokens are too many for one call: the limit is 2^24");
    Ok(())
}

/// A tensor of this spec with no gaps, aligned to its elements.
pub(crate) fn dense(name: &str, view: &RawView, spec: TensorSpec) -> Result<()> {
    check::spec((name, Some(view)), spec)?;
    ensure!(view.is_dense(), "{name} has strides {:?}: expected a row-major tensor with no gaps", view.strides());
    ensure!(view.is_aligned(), "{name} is at {:?}: expected a multiple of its elements' size", view.ptr);
    Ok(())
}

/// The same, and on a GPU aligned to 16 bytes.
pub(crate) fn aligned(name: &str, view: &RawView, spec: TensorSpec) -> Result<()> {
    dense(name, view, spec)?;
    let fits = view.device == Device::Cpu || view.ptr.is_aligned_to(16);
    ensure!(fits, "{name} is at {:?}: expected a multiple of 16 bytes on a GPU", view.ptr);
    Ok(())
}

/// A weight that has a dtype of its own.
pub(crate) fn vector(name: &str, view: &RawView, shape: &[usize]) -> Result<()> {
    dtype(name, view.dtype())?;
    aligned(name, view, TensorSpec::of(view.dtype(), shape))
}

/// Returns the rows and columns of a matrix that sets the sizes and the dtype of a call.
pub(crate) fn matrix(name: &str, view: &RawView) -> Result<[usize; 2]> {
    let &[rows @ 1..=MAX_SIZE, columns @ 1..=MAX_SIZE] = view.shape() else {
        return Err(Error::Value(format!("{name} has shape {:?}: expected two sizes from 1 to 2^24", view.shape())));
    };
    vector(name, view, &[rows, columns]).map(|()| [rows, columns])
}

/// Returns the tokens of x, `[T, width]`.
pub(crate) fn input(x: &RawView, dtype: DType, width: usize) -> Result<usize> {
    let &[count, _] = x.shape() else {
        return Err(Error::Value(format!("x has shape {:?}: expected [tokens, {width}]", x.shape())));
    };
    tokens(count)?;
    dense("x", x, TensorSpec::new(dtype, &[count, width])?).map(|()| count)
}

pub(crate) fn head_size(name: &str, size: usize) -> Result<()> {
    if size > 0 && size.is_multiple_of(8) && size <= LARGEST_HEAD as usize {
        return Ok(());
    }
    let message = format!("{name} is {size}: expected a multiple of 8 from 8 to {LARGEST_HEAD}");
    Err(if size == 0 { Error::Value(message) } else { Error::NotImplemented(message) })
}

pub(crate) fn groups((name, heads): (&str, usize), (shared_name, shared): (&str, usize)) -> Result<()> {
    size(name, heads, MAX_HEADS)?;
    ensure!(heads.is_multiple_of(shared), "{shared_name} is {shared}: it must divide {name}, which is {heads}");
    Ok(())
}

/// Says where an error arose.
pub(crate) fn within<T>(place: impl Display, result: Result<T>) -> Result<T> {
    result.map_err(|error| match error {
        Error::Value(message) => Error::Value(format!("{place}: {message}")),
        Error::NotImplemented(message) => Error::NotImplemented(format!("{place}: {message}")),
        other => other,
    })
}
