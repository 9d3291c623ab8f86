//! A GPU's primary context, which torch, CuPy and the CUDA runtime share with us.

use std::{ptr, sync::OnceLock};

use super::check;
use super::sys;
use crate::Result;

/// It is retained on first use, so that reading a GPU's properties takes none of its memory, and never released.
pub(super) struct Context {
    device: sys::CUdevice,
    handle: OnceLock<usize>,
}

/// Leaves the thread's current context as it was found when dropped.
#[must_use]
pub(super) struct Entered {
    pushed: bool,
}

impl Context {
    pub(super) fn new(device: sys::CUdevice) -> Self {
        Self { device, handle: OnceLock::new() }
    }

    pub(super) fn was_used(&self) -> bool {
        self.handle.get().is_some()
    }

    fn handle(&self) -> Result<sys::CUcontext> {
        if let Some(&handle) = self.handle.get() {
            return Ok(handle as sys::CUcontext);
        }
        let mut handle = ptr::null_mut();
        // SAFETY: the driver has started, and it writes one handle. Threads that race here get the same one.
        check(unsafe { sys::cuDevicePrimaryCtxRetain(&mut handle, self.device) }, "opening the GPU's context")?;
        self.handle.get_or_init(|| handle as usize);
        Ok(handle)
    }

    /// Makes this the thread's current context. It usually is already.
    pub(super) fn enter(&self) -> Result<Entered> {
        let (handle, mut current) = (self.handle()?, ptr::null_mut());
        // SAFETY: it writes one handle.
        check(unsafe { sys::cuCtxGetCurrent(&mut current) }, "reading the current context")?;
        let pushed = current != handle;
        if pushed {
            // SAFETY: the context is retained for good.
            check(unsafe { sys::cuCtxPushCurrent_v2(handle) }, "entering the GPU's context")?;
        }
        Ok(Entered { pushed })
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        if self.pushed {
            let mut popped = ptr::null_mut();
            // SAFETY: this pops what `enter` pushed on the same thread, and writes one handle.
            unsafe { sys::cuCtxPopCurrent_v2(&mut popped) };
        }
    }
}
