//! Checks that the layers share.

use crate::op::check::{self, Named};
pub(super) use crate::ops::layer::check_eps as eps;
use crate::tensor::RawView;
use crate::{DType, Device, DevicePtr, Error, Result, TensorSpec, error::ensure};

/// The most tokens in a call, and the longest side of a matrix.
pub(super) const MAX_SIZE: usize = 1 << 24;

pub(super) fn size(name: &str, size: usize, most: usize) -> Result<()> {
    ensure!((1..=most).contains(&size), "{name} is {size}: expected 1 to {most}");
    Ok(())
}

pub(super) fn dtype(name: &str, dtype: DType) -> Result<()> {
    ensure!(
        matches!(dtype, DType::BF16 | DType::F16 | DType::F32),
        "{name} has dtype {dtype}: expected bfloat16, float16 or float32"
    );
    Ok(())
}

pub(super) fn tokens(tokens: usize) -> Result<()> {
    ensure!(tokens <= MAX_SIZE, "{tokens} tokens are too many for one call: the limit is 2^24");
    Ok(())
}

/// A tensor of this spec with no gaps, aligned to its elements.
pub(super) fn dense(name: &'static str, view: &RawView, spec: TensorSpec) -> Result<()> {
    check::spec((name, Some(view)), spec)?;
    ensure!(view.is_dense(), "{name} has strides {:?}: expected a row-major tensor with no gaps", view.strides());
    ensure!(view.is_aligned(), "{name} is at {:?}: expected a multiple of its elements' size", view.ptr);
    Ok(())
}

/// The same, and on a GPU aligned to 16 bytes.
pub(super) fn aligned(name: &'static str, view: &RawView, spec: TensorSpec) -> Result<()> {
    dense(name, view, spec)?;
    let fits = view.device == Device::Cpu || view.ptr.is_aligned_to(16);
    ensure!(fits, "{name} is at {:?}: expected a multiple of 16 bytes on a GPU", view.ptr);
    Ok(())
}

/// A weight that has a dtype of its own.
pub(super) fn vector(name: &'static str, view: &RawView, shape: &[usize]) -> Result<()> {
    dtype(name, view.dtype())?;
    aligned(name, view, TensorSpec::of(view.dtype(), shape))
}

/// Returns the rows and columns of a matrix that sets the sizes and the dtype of a call.
pub(super) fn matrix(name: &'static str, view: &RawView) -> Result<[usize; 2]> {
    let &[rows @ 1..=MAX_SIZE, columns @ 1..=MAX_SIZE] = view.shape() else {
        return Err(Error::Value(format!("{name} has shape {:?}: expected two sizes from 1 to 2^24", view.shape())));
    };
    vector(name, view, &[rows, columns]).map(|()| [rows, columns])
}

/// Returns the tokens of x, `[T, width]`.
pub(super) fn input(x: &RawView, dtype: DType, width: usize) -> Result<usize> {
    let &[count, _] = x.shape() else {
        return Err(Error::Value(format!("x has shape {:?}: expected [tokens, {width}]", x.shape())));
    };
    tokens(count)?;
    dense("x", x, TensorSpec::new(dtype, &[count, width])?).map(|()| count)
}

/// The buffers of a scratch struct, of which the last is `x_out`.
///
/// They and what else is `written` overlap nothing, except that `x_out` may be x.
pub(super) fn buffers<const N: usize>(
    specs: [(&'static str, TensorSpec); N],
    pointers: [DevicePtr; N],
    x: &RawView,
    written: &[Named<'_>],
    read: &[Named<'_>],
) -> Result<[RawView; N]> {
    let views: [_; N] = std::array::from_fn(|i| RawView::dense(x.device, pointers[i], specs[i].1));
    for ((name, spec), view) in specs.iter().zip(&views).filter(|((_, spec), _)| spec.elements() > 0) {
        ensure!(view.ptr != DevicePtr::NULL, "the scratch's {name} is null: expected room for {spec:?}");
        aligned(name, view, *spec)?;
    }
    let named: [Named<'_>; N] = std::array::from_fn(|i| (specs[i].0, Some(&views[i])));
    let x_alone = [("x", Some(x).filter(|x| x.ptr != pointers[N - 1]))];
    check::writable(&named, &[&x_alone, read], x.device)?;
    check::writable(written, &[&named, &x_alone, read], x.device)?;
    Ok(views)
}
