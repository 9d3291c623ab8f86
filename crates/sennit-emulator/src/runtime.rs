//! The one call into the C++ runtime.

use std::ffi::{CStr, CString, c_char};

use sennit::hook::{self, KernelEntry};

#[repr(C)]
pub struct Allocation {
    pub start: usize,
    pub bytes: usize,
}

/// Mirrors `Launch` in `runtime/block.h`.
#[repr(C)]
struct Launch {
    kernel: *const c_char,
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: u32,
    params_bytes: u32,
    params: *const u8,
    allocations: *const Allocation,
    allocation_count: usize,
    seed: u64,
}

unsafe extern "C" {
    fn sennit_emulator_launch(launch: &Launch) -> *const c_char;
}

/// Runs every block on this thread. The error is the report of a fault.
///
/// # Safety
/// `params` has `kernel.params_bytes` bytes, and the kernel may read and write the allocations, which are sorted.
pub unsafe fn launch(
    kernel: &KernelEntry,
    geometry: hook::Launch,
    params: *const u8,
    allocations: &[Allocation],
    seed: u64,
) -> Result<(), String> {
    let name = CString::new(kernel.name).map_err(|error| error.to_string())?;
    let narrow = |size: usize| u32::try_from(size).unwrap_or(u32::MAX);
    let launch = Launch {
        kernel: name.as_ptr(),
        grid: geometry.grid.map(narrow),
        block: geometry.block.map(narrow),
        shared_bytes: narrow(geometry.shared_bytes),
        params_bytes: narrow(kernel.params_bytes),
        params,
        allocations: allocations.as_ptr(),
        allocation_count: allocations.len(),
        seed,
    };
    // SAFETY: the runtime keeps the kernel inside the allocations. A report lives until this thread's next launch.
    unsafe {
        let report = sennit_emulator_launch(&launch);
        if report.is_null() { Ok(()) } else { Err(CStr::from_ptr(report).to_string_lossy().into_owned()) }
    }
}
