//! The CUDA driver, loaded at run time.
//!
//! This uses cudarc's plain bindings. Its safe types own their streams and record events, and ours are borrowed.

mod blas;
mod blas_library;
mod context;
mod gpu;
mod graph;
mod modules;

use std::sync::{Arc, OnceLock};

use cudarc::driver::{DriverError, sys, sys::CUresult};

use super::driver::Driver;
use crate::{Error, Result};
use gpu::Gpu;

/// Turns a driver's status into an error that says what we were `doing`.
fn check(status: CUresult, doing: impl std::fmt::Display) -> Result<()> {
    if status == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let error = DriverError(status);
    let name = error.error_name().unwrap_or(c"an unknown error").to_string_lossy();
    let meaning = error.error_string().unwrap_or(c"no description").to_string_lossy();
    let message = format!("CUDA failed while {doing}: {name} ({meaning})");
    Err(match status {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => Error::Memory(message),
        CUresult::CUDA_ERROR_UNSUPPORTED_PTX_VERSION => Error::Runtime(format!(
            "{message}. The NVIDIA driver is older than the nvcc that built sennit: update it, or rebuild with an older nvcc"
        )),
        CUresult::CUDA_ERROR_NOT_INITIALIZED => Error::Runtime(format!(
            "{message}. A forked process cannot use a GPU that its parent has used: start it with the spawn method"
        )),
        _ => Error::Runtime(message),
    })
}

pub(super) fn driver_version() -> Result<(u32, u32)> {
    static PRESENT: OnceLock<bool> = OnceLock::new();
    // SAFETY: this opens the system's driver library and no other. Any other call would panic without it.
    if !PRESENT.get_or_init(|| unsafe { sys::is_culib_present() }) {
        return Err(Error::Runtime("no NVIDIA driver is installed (libcuda.so.1 was not found)".into()));
    }
    let mut version = 0;
    // SAFETY: it writes one integer, and needs no cuInit.
    check(unsafe { sys::cuDriverGetVersion(&mut version) }, "reading the driver's version")?;
    Ok((version as u32 / 1000, version as u32 % 1000 / 10))
}

/// A GPU, which is opened on first use and stays open.
type Slot = OnceLock<Arc<Gpu>>;

/// Starts the driver once. There is a slot for each GPU.
fn slots() -> Result<&'static [Slot]> {
    static SLOTS: OnceLock<Result<Vec<Slot>>> = OnceLock::new();
    let start = || {
        // An old driver also lacks functions that we call, for which cudarc would panic.
        let ((major, minor), needed) = (driver_version()?, env!("SENNIT_CUDA_MAJOR"));
        if needed.parse().is_ok_and(|needed: u32| major < needed) {
            return Err(Error::Runtime(format!(
                "the NVIDIA driver supports CUDA {major}.{minor}, but sennit's kernels were built with CUDA {needed}: \
                 update the driver (CUDA 13 needs version 580), or build sennit with NVCC set to an older compiler"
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
