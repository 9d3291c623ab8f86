//! Host memory that kernels can reach.

use std::ptr;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering};

use super::{check, modules::RelaxedCapture, sys};
use crate::device::driver::Mapped;
use crate::{DevicePtr, Result};

static FORKED: AtomicBool = AtomicBool::new(false);

extern "C" fn note_fork() {
    FORKED.store(true, Ordering::Relaxed);
}

/// Fails in a forked child, which does not inherit the driver's mappings.
pub(super) fn check_reachable() -> Result<()> {
    if FORKED.load(Ordering::Relaxed) {
        return check(sys::CUresult::CUDA_ERROR_NOT_INITIALIZED, "looking for faults");
    }
    Ok(())
}

/// Zeroed, and never freed. The context must be current.
pub(super) fn allocate(bytes: usize) -> Result<Mapped> {
    static WATCH: Once = Once::new();
    // SAFETY: the handler only stores to an atomic.
    WATCH.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(note_fork)) });
    let (_capture, doing) = (RelaxedCapture::begin()?, "mapping host memory");
    let (mut host, mut device) = (ptr::null_mut(), 0);
    // SAFETY: each call writes one address, and the first is that of `bytes` bytes.
    unsafe {
        check(sys::cuMemHostAlloc(&mut host, bytes, sys::CU_MEMHOSTALLOC_DEVICEMAP), doing)?;
        check(sys::cuMemHostGetDevicePointer_v2(&mut device, host, 0), doing)?;
        host.cast::<u8>().write_bytes(0, bytes);
    }
    Ok(Mapped { host: DevicePtr::from_host(host.cast::<u8>()), device: DevicePtr::new(device) })
}
