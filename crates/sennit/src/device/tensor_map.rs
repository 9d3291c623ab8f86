//! Descriptions of tensors for the copy engine (TMA).

use crate::{DType, DevicePtr};

/// The driver's encoding of a [`TensorMapSpec`], as a kernel's parameters hold it. The default describes nothing.
#[derive(Debug, Clone, Copy, Default)]
#[repr(C, align(128))]
pub struct TensorMap {
    /// Only the driver that wrote these knows their meaning.
    pub opaque: [u64; 16],
}

/// How a box is laid out in shared memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Swizzle {
    /// Row-major.
    None,
    /// Rows of at most 128 bytes, in which 16-byte piece `p` of row `r` lies at `p ^ (r % 8)`.
    Bytes128,
}

/// A four-dimensional tensor and the box in which it is copied. Index 0 is innermost, and its stride is one element.
/// Elements outside the tensor load as zeros.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TensorMapSpec {
    /// The type of the elements.
    pub dtype: DType,
    /// A multiple of 16.
    pub base: DevicePtr,
    /// Elements in each dimension, 1 to 2^32.
    pub sizes: [usize; 4],
    /// The strides of dimensions 1 to 3 in bytes: multiples of 16, below 2^40.
    pub stride_bytes: [usize; 3],
    /// Elements of the box in each dimension, 1 to 256. A row of it is a multiple of 16 bytes.
    pub box_sizes: [usize; 4],
    /// The box's layout in shared memory.
    pub swizzle: Swizzle,
}
