//! Checks that every family makes of its arguments.

use std::fmt::Display;

use crate::tensor::RawView;
use crate::{DType, Device, Result, TensorSpec, error::ensure};

/// An argument's name, and the argument if it was given.
pub(crate) type Named<'a> = (&'static str, Option<&'a RawView>);

fn given<'a>(views: &[Named<'a>]) -> impl Iterator<Item = (&'static str, &'a RawView)> {
    views.iter().filter_map(|&(name, view)| Some((name, view?)))
}

pub(crate) fn devices(views: &[Named<'_>], device: Device) -> Result<()> {
    for (name, view) in given(views) {
        ensure!(view.device == device, "{name} is on {}, but this call runs on {device}", view.device);
    }
    Ok(())
}

/// `because` says where the expected shape comes from, and is only formatted for an error.
pub(crate) fn shape(name: &str, view: &RawView, expected: &[usize], because: impl Display) -> Result<()> {
    ensure!(view.shape() == expected, "{name} has shape {:?}, but {because}: expected {expected:?}", view.shape());
    Ok(())
}

pub(crate) fn float(name: &str, view: &RawView) -> Result<()> {
    let dtype = view.dtype();
    ensure!(dtype.is_float(), "{name} has dtype {dtype}: expected bfloat16, float16, float32 or float64");
    Ok(())
}

/// Returns how many indices there are.
pub(crate) fn indices(name: &str, view: &RawView) -> Result<usize> {
    let (dtype, shape) = (view.dtype(), view.shape());
    ensure!(matches!(dtype, DType::I32 | DType::I64), "{name} has dtype {dtype}: expected int32 or int64");
    ensure!(shape.len() == 1, "{name} has shape {shape:?}: expected one dimension");
    Ok(shape[0])
}

/// Passes a view that was not given.
pub(crate) fn spec((name, view): Named<'_>, expected: TensorSpec) -> Result<()> {
    let Some(view) = view else { return Ok(()) };
    ensure!(view.shape() == expected.shape(), "{name} has shape {:?}: expected {:?}", view.shape(), expected.shape());
    ensure!(view.dtype() == expected.dtype(), "{name} has dtype {}: expected {}", view.dtype(), expected.dtype());
    Ok(())
}

/// Every output is on the device, and overlaps no input, no other output and not itself.
pub(crate) fn writable(outputs: &[Named<'_>], inputs: &[&[Named<'_>]], device: Device) -> Result<()> {
    devices(outputs, device)?;
    for (index, (name, output)) in given(outputs).enumerate() {
        ensure!(
            !output.overlaps_itself(),
            "{name} has shape {:?} and strides {:?}, so its elements may overlap: it needs a place for each",
            output.shape(),
            output.strides()
        );
        for (other_name, other) in inputs.iter().flat_map(|inputs| given(inputs)).chain(given(outputs).take(index)) {
            ensure!(!output.overlaps(other), "{name} overlaps {other_name}: an output needs memory of its own");
        }
    }
    Ok(())
}

/// The values of a tensor that passed [`indices`].
///
/// # Safety
/// The tensor is alive on the host while the result is used.
pub(crate) unsafe fn host_indices(view: &RawView) -> impl Iterator<Item = i64> {
    let pitch = view.strides()[0] * view.dtype().size() as i64;
    (0..view.shape()[0] as i64).map(move |i| {
        let ptr = view.ptr.add_bytes((i * pitch) as usize);
        // SAFETY: the caller's promise, and this is element `i` in its own type.
        unsafe {
            match view.dtype() {
                DType::I32 => ptr.as_ptr::<i32>().read_unaligned().into(),
                _ => ptr.as_ptr::<i64>().read_unaligned(),
            }
        }
    })
}
