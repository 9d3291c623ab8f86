//! Addresses on any device.

use std::fmt;

/// An address in the memory of a GPU or of the host. It owns nothing. The default is null.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(transparent)]
pub struct DevicePtr(u64);

impl DevicePtr {
    /// The address of nothing.
    pub const NULL: Self = Self(0);

    /// Wraps an address, such as a `CUdeviceptr`.
    pub const fn new(address: u64) -> Self {
        Self(address)
    }

    /// The address of host memory.
    pub fn from_host<T>(pointer: *const T) -> Self {
        Self(pointer.expose_provenance() as u64)
    }

    /// The address as a number.
    pub const fn address(self) -> u64 {
        self.0
    }

    /// The address as a pointer, which the host may follow only into its own memory.
    pub fn as_ptr<T>(self) -> *mut T {
        std::ptr::with_exposed_provenance_mut(self.0 as usize)
    }

    /// The address `bytes` further on.
    #[must_use]
    pub const fn add_bytes(self, bytes: usize) -> Self {
        Self(self.0.wrapping_add(bytes as u64))
    }

    pub(crate) const fn is_aligned_to(self, bytes: usize) -> bool {
        self.0.is_multiple_of(bytes as u64)
    }
}

impl fmt::Debug for DevicePtr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DevicePtr({:#x})", self.0)
    }
}
