//! The CUDA driver, loaded at run time.
//!
//! This calls its C functions. cudarc's safe types own their streams and record events, and ours are borrowed.

mod blas;
mod blas_library;
mod blas_sys;
mod context;
mod functions;
mod gpu;
mod graph;
mod mapped;
mod modules;
mod relaunch;
mod sys;

use std::ffi::{CStr, c_char};
use std::ptr;
use std::sync::{Arc, OnceLock};

use super::driver::Driver;
use crate::{Error, Result};
use gpu::Gpu;
use sys::CUresult;

/// What one of the driver's two functions for it says of a status.
fn describe(status: CUresult, ask: unsafe fn(CUresult, *mut *const c_char) -> CUresult) -> Option<&'static str> {
    let mut text = ptr::null();
    // SAFETY: it writes one pointer, and if it succeeds, that is to a static C string.
    unsafe { (ask(status, &mut text) == CUresult::CUDA_SUCCESS).then(|| CStr::from_ptr(text)) }?.to_str().ok()
}

/// Turns a driver's status into an error that says what we were `doing`.
fn check(status: CUresult, doing: impl std::fmt::Display) -> Result<()> {
    if status == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let name = describe(status, sys::cuGetErrorName).unwrap_or("an unknown error");
    let meaning = describe(status, sys::cuGetErrorString).unwrap_or("no description");
    let message = format!("CUDA failed while {doing}: {name} ({meaning})");
    Err(match status {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => Error::Memory(message),
        CUresult::CUDA_ERROR_UNSUPPORTED_PTX_VERSION => Error::Runtime(format!(
            "{message}. The NVIDIA driver is older than the nvcc that built sennit: update it, or rebuild with an older nvcc"
        )),
        CUresult::CUDA_ERROR_STUB_LIBRARY => Error::Runtime(format!(
            "{} is a CUDA toolkit's stub, not the driver: take the stubs folder out of LD_LIBRARY_PATH",
            sys::NAME
        )),
        CUresult::CUDA_ERROR_NOT_INITIALIZED => Error::Runtime(format!(
            "{message}. A forked process cannot use a GPU that its parent has used: start it with the spawn method"
        )),
        _ => Error::Runtime(message),
    })
}

pub(super) fn driver_version() -> Result<(u32, u32)> {
    if sys::library().is_none() {
        return Err(Error::Runtime(format!("no NVIDIA driver is installed ({} was not found)", sys::NAME)));
    }
    let mut version = 0;
    // SAFETY: it writes one integer, and needs no cuInit.
    check(unsafe { sys::cuDriverGetVersion(&mut version) }, "reading the driver's version")?;
    Ok((version as u32 / 1000, version as u32 % 1000 / 10))
}

/// A GPU, which is opened on first use and stays open.
type Slot = OnceLock<Arc<Gpu>>;

static SLOTS: OnceLock<Result<Vec<Slot>>> = OnceLock::new();

/// Starts the driver once. There is a slot for each GPU.
fn slots() -> Result<&'static [Slot]> {
    let start = || {
        let ((major, minor), needed) = (driver_version()?, env!("SENNIT_CUDA_MAJOR"));
        if needed.parse().is_ok_and(|needed: u32| major < needed) {
            return Err(Error::Runtime(format!(
                "the NVIDIA driver supports CUDA {major}.{minor}, but sennit's kernels were built with CUDA {needed}: \
                 update the driver (CUDA 13 needs version 580), or build sennit with CUDA 12, which runs from version 525 \
                 on: NVCC=/usr/local/cuda-12/bin/nvcc pip install ."
            )));
        }
        let mut count = 0;
        // SAFETY: the library is present, and the second call writes one integer.
        unsafe {
            check(sys::cuInit(0), "starting the driver")?;
            check(sys::cuDeviceGetCount(&mut count), "counting the GPUs")?;
        }
        Ok((0..count).map(|_| Slot::new()).collect())
    };
    SLOTS.get_or_init(start).as_deref().map_err(Error::clone)
}

pub(super) fn device_count() -> Result<u32> {
    Ok(slots()?.len() as u32)
}

pub(super) fn open(ordinal: u32) -> Result<Arc<dyn Driver>> {
    let slots = slots()?;
    let slot = slots
        .get(ordinal as usize)
        .ok_or_else(|| Error::Value(format!("there is no cuda:{ordinal}: the driver shows {} GPUs", slots.len())))?;
    let gpu = match slot.get() {
        Some(gpu) => gpu,
        None => {
            let gpu = Arc::new(Gpu::open(ordinal)?);
            slot.get_or_init(|| gpu)
        }
    };
    Ok(gpu.clone())
}

/// The GPUs that were opened so far, with their ordinals. It does not start the driver.
pub(super) fn opened() -> Vec<(u32, Arc<dyn Driver>)> {
    let slots = SLOTS.get().and_then(|slots| slots.as_deref().ok()).unwrap_or_default();
    (0..).zip(slots).filter_map(|(ordinal, slot)| Some((ordinal, slot.get()?.clone() as _))).collect()
}
