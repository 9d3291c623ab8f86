//! The C types of DLPack 1.3, field for field.

use std::ffi::{CStr, c_int, c_void};

/// Structs of another major version have another layout.
pub const VERSION: Version = Version { major: 1, minor: 0 };

pub const CPU: i32 = 1;
pub const CUDA: i32 = 2;
pub const CUDA_HOST: i32 = 3;
pub const CUDA_MANAGED: i32 = 13;

pub const INT: u8 = 0;
pub const UINT: u8 = 1;
pub const FLOAT: u8 = 2;
pub const BFLOAT: u8 = 4;
pub const COMPLEX: u8 = 5;
pub const BOOL: u8 = 6;

pub const READ_ONLY: u64 = 1;
pub const IS_COPIED: u64 = 2;

pub const LEGACY_CAPSULE: &CStr = c"dltensor";
pub const VERSIONED_CAPSULE: &CStr = c"dltensor_versioned";
pub const EXCHANGE_CAPSULE: &CStr = c"dlpack_exchange_api";

/// The `stream` argument of `__dlpack__` that asks for no ordering.
pub const NO_STREAM: isize = -1;
/// The `stream` argument that names CUDA's legacy default stream, which the driver also knows as 0.
pub const LEGACY_STREAM: usize = 1;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Version {
    pub major: u32,
    pub minor: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Device {
    pub kind: i32,
    pub id: i32,
}

#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct DataType {
    pub code: u8,
    pub bits: u8,
    pub lanes: u16,
}

#[repr(C)]
pub struct Tensor {
    pub data: *mut c_void,
    pub device: Device,
    pub ndim: i32,
    pub dtype: DataType,
    pub shape: *const i64,
    /// In elements. Null means contiguous.
    pub strides: *const i64,
    pub byte_offset: u64,
}

#[repr(C)]
pub struct LegacyManaged {
    pub tensor: Tensor,
    pub context: *mut c_void,
    pub deleter: Option<unsafe extern "C" fn(*mut Self)>,
}

#[repr(C)]
pub struct VersionedManaged {
    pub version: Version,
    pub context: *mut c_void,
    pub deleter: Option<unsafe extern "C" fn(*mut Self)>,
    pub flags: u64,
    pub tensor: Tensor,
}

/// The table behind `__dlpack_c_exchange_api__`. On failure its functions set a Python error and return -1.
#[repr(C)]
pub struct ExchangeApi {
    pub version: Version,
    _previous: usize,
    _allocate: usize,
    _managed_from_object: usize,
    _managed_to_object: usize,
    _describe: usize,
    pub current_stream: unsafe extern "C" fn(i32, i32, *mut *mut c_void) -> c_int,
}
