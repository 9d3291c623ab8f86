//! Host memory for tensors.

use std::alloc::{self, Layout};

use crate::{DevicePtr, Error, Result, tensor::Arena};

/// Zeroed, aligned memory.
///
/// The allocator is asked for a little more with no alignment, because it then takes fresh pages from the system and
/// need not clear them. The byte before the result holds the distance back to the allocation, less one.
pub(super) fn allocate(bytes: usize) -> Result<DevicePtr> {
    let out_of_memory = || Error::Memory(format!("out of host memory for a tensor of {bytes} bytes"));
    let layout = Layout::array::<u8>(bytes + Arena::ALIGNMENT).map_err(|_| out_of_memory())?;
    // SAFETY: the layout is not empty.
    let start = unsafe { alloc::alloc_zeroed(layout) };
    if start.is_null() {
        return Err(out_of_memory());
    }
    let skipped = Arena::ALIGNMENT - start.addr() % Arena::ALIGNMENT;
    // SAFETY: `skipped` is 1 to ALIGNMENT, so this byte and the `bytes` after it are inside the allocation.
    unsafe { start.add(skipped - 1).write((skipped - 1) as u8) };
    Ok(DevicePtr::from_host(start).add_bytes(skipped))
}

/// # Safety
/// `ptr` came from `allocate(bytes)`, and is not used again.
pub(super) unsafe fn free(ptr: DevicePtr, bytes: usize) {
    // SAFETY: this finds the start and the layout that `allocate` used.
    unsafe {
        let marker = ptr.as_ptr::<u8>().sub(1);
        let layout = Layout::from_size_align_unchecked(bytes + Arena::ALIGNMENT, 1);
        alloc::dealloc(marker.sub(marker.read() as usize), layout);
    }
}
