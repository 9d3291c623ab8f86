//! Borrows the memory of other libraries' tensors.

use pyo3::exceptions::{PyBufferError, PyRuntimeError, PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict};
use sennit::{Device, DevicePtr, Stream, View, ViewMut};

use super::{decode_device, decode_dtype, ffi};
use crate::error::{Error, Result};

const A_TENSOR: &str = "a tensor, such as one of torch, NumPy or CuPy (anything with __dlpack__)";

/// More dimensions than any operation takes.
const MAX_RANK: usize = 8;

/// The elements of a Python tensor.
pub struct Borrowed<'py> {
    /// Valid for as long as `owner` is held, so it is lent out only for the life of `self`.
    view: View<'static>,
    writable: bool,
    /// The tensor itself, or a capsule. We never mark a capsule as used, so dropping it runs the producer's deleter.
    owner: Bound<'py, PyAny>,
}

impl<'py> Borrowed<'py> {
    /// Through `__dlpack__`, which makes `stream` wait for the producer's pending work.
    pub fn from_protocol(name: &str, object: &Bound<'py, PyAny>, stream: &Stream) -> Result<Self> {
        let py = object.py();
        let keywords = PyDict::new(py);
        // A tensor on another device is refused later, by name. Its producer must not see this stream.
        if stream.device() != Device::Cpu && device_of(name, object)? == stream.device() {
            keywords.set_item(intern!(py, "stream"), stream.raw().expose_provenance().max(ffi::LEGACY_STREAM))?;
        }
        keywords.set_item(intern!(py, "max_version"), (ffi::VERSION.major, ffi::VERSION.minor))?;
        let Some(export) = object.getattr_opt(intern!(py, "__dlpack__"))? else {
            return Err(Error::wrong_type(name, object, A_TENSOR));
        };
        let capsule = export.call((), Some(&keywords)).or_else(|error| {
            if !error.is_instance_of::<PyTypeError>(py) {
                return Err(error);
            }
            // Producers from before DLPack 1.0 do not know this keyword.
            keywords.del_item(intern!(py, "max_version"))?;
            export.call((), Some(&keywords))
        });
        Self::from_capsule(name, capsule.map_err(|error| unreadable(py, name, error))?)
    }

    /// From a versioned or a legacy capsule.
    pub fn from_capsule(name: &str, object: Bound<'py, PyAny>) -> Result<Self> {
        let refuse = |cause: &str| Err(Error::value(format!("{name}.__dlpack__() returned {cause}")));
        let Ok(capsule) = object.cast::<PyCapsule>() else {
            return refuse("something that is not a capsule");
        };
        if let Ok(pointer) = capsule.pointer_checked(Some(ffi::VERSIONED_CAPSULE)) {
            // SAFETY: under this name, every version of the struct starts with its version.
            let major = unsafe { pointer.cast::<ffi::Version>().read() }.major;
            if major != ffi::VERSION.major {
                return refuse(&format!("a capsule of DLPack {major}: expected DLPack 1"));
            }
            // SAFETY: the capsule's name and version give the layout, and the unused capsule owns the memory.
            unsafe {
                let managed = pointer.cast::<ffi::VersionedManaged>().as_ref();
                // Writes to a copy would be lost.
                let writable = managed.flags & (ffi::READ_ONLY | ffi::IS_COPIED) == 0;
                Self::new(name, &managed.tensor, writable, object)
            }
        } else if let Ok(pointer) = capsule.pointer_checked(Some(ffi::LEGACY_CAPSULE)) {
            // SAFETY: the capsule's name gives the layout, and the unused capsule owns the memory.
            unsafe { Self::new(name, &pointer.cast::<ffi::LegacyManaged>().as_ref().tensor, true, object) }
        } else {
            refuse("a capsule that was already used, or is not DLPack's")
        }
    }

    /// # Safety
    ///
    /// `tensor` describes memory that stays allocated while `owner` lives.
    pub unsafe fn new(name: &str, tensor: &ffi::Tensor, writable: bool, owner: Bound<'py, PyAny>) -> Result<Self> {
        let (device, dtype) = (decode_device(name, tensor.device)?, decode_dtype(name, tensor.dtype)?);
        let rank = tensor.ndim as usize;
        if rank > MAX_RANK {
            return Err(Error::value(format!("{name} has {} dimensions, which no operation takes", tensor.ndim)));
        }
        // SAFETY: DLPack's shape and strides are each null or `ndim` numbers.
        let numbers =
            |array: *const i64| (!array.is_null()).then(|| unsafe { std::slice::from_raw_parts(array, rank) });
        let mut shape = [0; MAX_RANK];
        for (size, &given) in shape.iter_mut().zip(numbers(tensor.shape).unwrap_or_default()) {
            *size = given as usize;
        }
        let ptr = DevicePtr::from_host(tensor.data).add_bytes(tensor.byte_offset as usize);
        // SAFETY: `owner` keeps the memory. As with any tensor library, the user orders other threads' and streams'
        // uses of it.
        let view = unsafe { View::from_raw(device, ptr, dtype, &shape[..rank], numbers(tensor.strides)) };
        let view = view.map_err(|error| Error::value(format!("{name}: {error}")))?;
        Ok(Self { view, writable, owner })
    }

    /// # Safety
    ///
    /// The view's memory may be written, and stays allocated while `owner` lives.
    pub unsafe fn of(view: View<'static>, owner: Bound<'py, PyAny>) -> Self {
        Self { view, writable: true, owner }
    }

    pub fn view(&self) -> View<'_> {
        self.view
    }

    pub fn owner(&self) -> &Bound<'py, PyAny> {
        &self.owner
    }

    /// # Safety
    /// The view is used only while its owner lives.
    pub unsafe fn into_parts(self) -> (View<'static>, Bound<'py, PyAny>) {
        (self.view, self.owner)
    }

    pub fn require_writable(&self, name: &str) -> Result<()> {
        let refusal = || Error::value(format!("{name} is read-only: expected a tensor that can be written"));
        self.writable.then_some(()).ok_or_else(refusal)
    }

    pub fn view_mut(&mut self, name: &str) -> Result<ViewMut<'_>> {
        self.require_writable(name)?;
        let view = &self.view;
        // SAFETY: as in `new`, and the producer allows writes. An operation refuses outputs that overlap its arguments.
        Ok(unsafe { ViewMut::from_raw(view.device(), view.ptr(), view.dtype(), view.shape(), Some(view.strides())) }?)
    }
}

/// Where a tensor lives, through `__dlpack_device__`.
pub fn device_of(name: &str, object: &Bound<'_, PyAny>) -> Result<Device> {
    let Some(method) = object.getattr_opt(intern!(object.py(), "__dlpack_device__"))? else {
        return Err(Error::wrong_type(name, object, A_TENSOR));
    };
    let (kind, id) = method.call0().map_err(|error| unreadable(object.py(), name, error))?.extract()?;
    decode_device(name, ffi::Device { kind, id })
}

/// Names the argument whose producer refused to export it: a sparse or a meta tensor, say, or an array of objects.
pub fn unreadable(py: Python<'_>, name: &str, cause: PyErr) -> Error {
    let refusal = cause.is_instance_of::<PyBufferError>(py)
        || cause.is_instance_of::<PyRuntimeError>(py)
        || cause.is_instance_of::<PyValueError>(py);
    if !refusal {
        return cause.into();
    }
    let reason = cause.value(py).to_string();
    let error = PyValueError::new_err(format!(
        "{name} cannot be read as a dense tensor on the CPU or a CUDA GPU: {}",
        reason.lines().next().unwrap_or_default()
    ));
    error.set_cause(py, Some(cause));
    error.into()
}
