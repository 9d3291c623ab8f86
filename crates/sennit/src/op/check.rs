//! Checks that every family makes of its arguments.

use std::collections::HashSet;
use std::fmt::{self, Display};

use super::Slot;
use crate::kernels::faults::{FAULT_OFFSET, FAULT_SLOT, Fault};
use crate::tensor::{Arena, RawView};
use crate::{DType, Device, DevicePtr, Result, Route, Stream, TensorSpec, View, error::ensure};

/// An argument's name, and the argument if it was given.
pub(crate) type Named<'a> = (&'static str, Option<&'a RawView>);

/// The elements of an optional [`View`] or [`ViewMut`](crate::ViewMut).
pub(crate) fn raw(view: &Option<impl Slot>) -> Option<&RawView> {
    view.get()
}

pub(super) fn device(name: impl Display, view: &RawView, device: Device) -> Result<()> {
    ensure!(view.device == device, "{name} is on {}, but this call runs on {device}", view.device);
    Ok(())
}

pub(crate) fn devices(views: &[Named<'_>], on: Device) -> Result<()> {
    views.iter().try_for_each(|&(name, view)| view.map_or(Ok(()), |view| device(name, view, on)))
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
pub(crate) fn spec((name, view): (impl Display, Option<&RawView>), expected: TensorSpec) -> Result<()> {
    let Some(view) = view else { return Ok(()) };
    ensure!(view.shape() == expected.shape(), "{name} has shape {:?}: expected {:?}", view.shape(), expected.shape());
    ensure!(view.dtype() == expected.dtype(), "{name} has dtype {}: expected {}", view.dtype(), expected.dtype());
    Ok(())
}

/// A name in two parts, which are only joined for an error.
#[derive(Clone, Copy)]
pub(super) struct Label(pub &'static str, pub &'static str);

impl Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.0, self.1)
    }
}

/// No output overlaps an input, another output or itself.
pub(crate) fn exclusive<'a, N: Display>(
    outputs: impl Iterator<Item = (N, Option<&'a RawView>)> + Clone,
    inputs: impl Iterator<Item = Named<'a>> + Clone,
) -> Result<()> {
    for (index, (name, output)) in outputs.clone().enumerate() {
        let Some(output) = output else { continue };
        ensure!(
            !output.overlaps_itself(),
            "{name} has shape {:?} and strides {:?}, so its elements may overlap: it needs a place for each",
            output.shape(),
            output.strides()
        );
        let apart = |other_name: &dyn Display, other: Option<&RawView>| {
            let overlaps = other.is_some_and(|other| output.overlaps(other));
            ensure!(!overlaps, "{name} overlaps {other_name}: an output needs memory of its own");
            Ok(())
        };
        inputs.clone().try_for_each(|(other_name, other)| apart(&other_name, other))?;
        outputs.clone().take(index).try_for_each(|(other_name, other)| apart(&other_name, other))?;
    }
    Ok(())
}

/// Every output is on the device, and overlaps no input, no other output and not itself.
pub(crate) fn writable(outputs: &[Named<'_>], inputs: &[&[Named<'_>]], device: Device) -> Result<()> {
    devices(outputs, device)?;
    exclusive(outputs.iter().copied(), inputs.iter().copied().flatten().copied())
}

pub(super) fn tape(tape: &RawView, needed: TensorSpec, route: Route) -> Result<()> {
    let (given, needed) = (tape.spec().bytes(), needed.bytes());
    let alignment = if route == Route::Cpu { 16 } else { Arena::ALIGNMENT };
    ensure!(given >= needed, "the tape has {given} bytes, but this call needs {needed} on the {route} route");
    ensure!(
        tape.is_dense() && tape.ptr.is_aligned_to(alignment),
        "the tape must have no gaps and start at a multiple of {alignment} bytes"
    );
    Ok(())
}

/// Offsets on the CPU start at 0, never decrease, and lie among the `tokens` of `owner`. On a GPU, `check_offsets` of
/// `faults/checks.cuh` sees to that.
pub(crate) fn sequences(name: &str, offsets: &View<'_>, owner: &str, tokens: usize) -> Result<()> {
    ascending(name, host_indices(offsets), owner, tokens, 0)
}

/// The same for offsets that may start anywhere.
pub(crate) fn offsets(name: &str, offsets: &View<'_>, owner: &str, tokens: usize) -> Result<()> {
    ascending(name, host_indices(offsets), owner, tokens, tokens)
}

/// The same for values that the host has.
pub(crate) fn ascending(
    name: &str,
    offsets: impl Iterator<Item = i64>,
    owner: &str,
    tokens: usize,
    latest_start: usize,
) -> Result<()> {
    let (mut low, mut high) = (0, latest_start as i64);
    for (index, value) in (0..).zip(offsets) {
        let fault = Fault { kind: FAULT_OFFSET, index, value, low, high };
        ensure!((low..=high).contains(&value), "{}", fault.of_offsets(name, owner));
        (low, high) = (value, tokens as i64);
    }
    Ok(())
}

/// Indices on the CPU are negative or distinct slots of `owner`, because two threads must never get one slot. On a GPU,
/// `checked_slot` sees to that.
pub(crate) fn slots(name: &str, indices: &View<'_>, owner: &str, slots: usize) -> Result<()> {
    slots_or_null(name, indices, owner, slots, -1)
}

/// The same where slot `null` is padding too.
pub(crate) fn slots_or_null(name: &str, indices: &View<'_>, owner: &str, slots: usize, null: i32) -> Result<()> {
    if indices.device() != Device::Cpu {
        return Ok(());
    }
    let mut taken = HashSet::new();
    for (index, value) in (0..).zip(host_indices(indices)).filter(|&(_, slot)| slot >= 0 && slot != i64::from(null)) {
        let fault = Fault { kind: FAULT_SLOT, index, value, low: 0, high: slots as i64 };
        ensure!(value < fault.high && taken.insert(value), "{}", fault.of_slots(name, owner));
    }
    Ok(())
}

/// The values of an int32 or int64 tensor on the CPU or on the stream's device, for which it then waits.
pub(crate) fn downloaded_indices(name: &str, stream: &Stream, view: &View<'_>) -> Result<Vec<i64>> {
    if view.device() == Device::Cpu {
        return Ok(host_indices(view).collect());
    }
    device(name, &view.raw, stream.device())?;
    let (extent, mut copy) = (view.raw.extent(), view.raw);
    let mut bytes = vec![0; (extent.end - extent.start) as usize];
    // SAFETY: the view is borrowed, and all that lies between its elements belongs to the same allocation.
    unsafe { stream.download(&mut bytes, DevicePtr::new(extent.start)) }?;
    let first = (view.ptr().address() - extent.start) as usize;
    (copy.device, copy.ptr) = (Device::Cpu, DevicePtr::from_host(bytes.as_ptr()).add_bytes(first));
    Ok(host_indices(&View::new(copy)).collect())
}

/// The values of an int32 or int64 tensor in row-major order if it is on the CPU, and else none.
pub(crate) fn host_indices<'a>(view: &'a View<'_>) -> impl Iterator<Item = i64> + 'a {
    assert!(matches!(view.dtype(), DType::I32 | DType::I64));
    let count = if view.device() == Device::Cpu { view.spec().elements() } else { 0 };
    (0..count).map(move |mut rest| {
        let mut offset = 0;
        for (&size, &stride) in view.shape().iter().zip(view.strides()).rev() {
            offset += (rest % size) as i64 * stride;
            rest /= size;
        }
        let ptr = view.ptr().add_bytes((offset * view.dtype().size() as i64) as usize);
        // SAFETY: the view is borrowed and on the host, and this is one of its elements in its own type.
        unsafe {
            match view.dtype() {
                DType::I32 => ptr.as_ptr::<i32>().read_unaligned().into(),
                _ => ptr.as_ptr::<i64>().read_unaligned(),
            }
        }
    })
}
