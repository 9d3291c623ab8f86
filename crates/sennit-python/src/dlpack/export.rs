//! Hands tensors that Rust owns to other libraries.

use std::ffi::CStr;
use std::ptr::NonNull;
use std::sync::Arc;

use pyo3::ffi::{PyCapsule_GetPointer, PyCapsule_IsValid, PyObject};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use super::{DTYPES, dtype_index, encode_device, encode_dtype, ffi};
use crate::tensor::Storage;

/// One of DLPack's two structs that own a tensor.
trait Managed: Sized {
    const CAPSULE: &CStr;

    fn new(tensor: ffi::Tensor, flags: u64) -> Self;
}

impl Managed for ffi::LegacyManaged {
    const CAPSULE: &CStr = ffi::LEGACY_CAPSULE;

    fn new(tensor: ffi::Tensor, _: u64) -> Self {
        Self { tensor, context: std::ptr::null_mut(), deleter: Some(delete) }
    }
}

impl Managed for ffi::VersionedManaged {
    const CAPSULE: &CStr = ffi::VERSIONED_CAPSULE;

    fn new(tensor: ffi::Tensor, flags: u64) -> Self {
        Self { version: ffi::VERSION, context: std::ptr::null_mut(), deleter: Some(delete), flags, tensor }
    }
}

/// What a capsule points to. The consumer sees only the first field, whose address is the whole's.
#[repr(C)]
struct Export<M> {
    managed: M,
    shape_then_strides: Vec<i64>,
    storage: Arc<Storage>,
}

/// # Safety
///
/// `managed` came from [`capsule`], and is not used again. The GIL need not be held.
unsafe extern "C" fn delete<M>(managed: *mut M) {
    // SAFETY: the caller's promise.
    drop(unsafe { Box::from_raw(managed.cast::<Export<M>>()) });
}

/// # Safety
///
/// Only Python calls this, on a capsule from [`capsule`].
unsafe extern "C" fn delete_unless_used<M: Managed>(capsule: *mut PyObject) {
    // SAFETY: a consumer that takes ownership renames the capsule, so under its first name the export is still ours.
    unsafe {
        if PyCapsule_IsValid(capsule, M::CAPSULE.as_ptr()) == 1 {
            delete(PyCapsule_GetPointer(capsule, M::CAPSULE.as_ptr()).cast::<M>());
        }
    }
}

fn capsule<M: Managed>(py: Python<'_>, storage: Arc<Storage>, flags: u64) -> PyResult<Bound<'_, PyCapsule>> {
    let view = storage.tensor.view();
    let rank = view.shape().len();
    let shape_then_strides: Vec<i64> =
        view.shape().iter().map(|&size| size as i64).chain(view.strides().iter().copied()).collect();
    let tensor = ffi::Tensor {
        data: if view.shape().contains(&0) { std::ptr::null_mut() } else { view.ptr().as_ptr() },
        device: encode_device(view.device()),
        ndim: rank as i32,
        dtype: encode_dtype(DTYPES[dtype_index(view.dtype())]),
        shape: shape_then_strides.as_ptr(),
        strides: shape_then_strides[rank..].as_ptr(),
        byte_offset: 0,
    };
    let managed = M::new(tensor, flags);
    let pointer = NonNull::from(Box::leak(Box::new(Export { managed, shape_then_strides, storage })));
    // SAFETY: the export lives until the consumer or the capsule's destructor deletes it. With no capsule, we do.
    unsafe {
        PyCapsule::new_with_pointer_and_destructor(py, pointer.cast(), M::CAPSULE, Some(delete_unless_used::<M>))
            .inspect_err(|_| delete(pointer.cast::<M>().as_ptr()))
    }
}

/// A capsule that shares the storage. Only a versioned one carries the flags.
pub fn export(py: Python<'_>, storage: Arc<Storage>, versioned: bool, flags: u64) -> PyResult<Bound<'_, PyCapsule>> {
    if versioned {
        capsule::<ffi::VersionedManaged>(py, storage, flags)
    } else {
        capsule::<ffi::LegacyManaged>(py, storage, flags)
    }
}
