//! Devices, streams and the driver behind them.
// Without the `cuda` feature nothing reads a module or encodes a tensor map.
#![cfg_attr(not(feature = "cuda"), allow(dead_code, unused_imports))]

#[cfg_attr(not(feature = "cuda"), path = "no_cuda.rs")]
mod cuda;
mod denormals;
mod driver;
mod faults;
mod gemm;
mod graph;
mod host;
mod kernel;
#[cfg(feature = "models")]
mod mailbox;
mod mark;
pub(crate) mod pool;
mod stream;
mod tensor_map;

use std::fmt;

pub(crate) use driver::Launch;
pub(crate) use faults::Reporter;
pub use faults::synchronize;
pub use gemm::Gemm;
pub use graph::Graph;
pub(crate) use kernel::{Kernel, KernelEntry, Module};
#[cfg(feature = "models")]
pub(crate) use mailbox::Mailbox;
pub use mark::Mark;
pub use stream::Stream;
pub(crate) use tensor_map::{Swizzle, TensorMap, TensorMapSpec};

use crate::Result;

/// Where memory lives and work runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Device {
    /// The host.
    Cpu,
    /// An NVIDIA GPU, by its CUDA ordinal.
    Cuda(u32),
}

impl Device {
    /// The GPUs that the driver shows. The error says why there is no usable driver.
    pub fn gpus() -> Result<Vec<Self>> {
        Ok((0..cuda::device_count()?).map(Self::Cuda).collect())
    }

    /// The newest CUDA version that the driver supports, as (major, minor).
    pub fn driver_version() -> Result<(u32, u32)> {
        cuda::driver_version()
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
        }
    }
}

/// What a plan knows about a GPU.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceProperties {
    /// The product's name.
    pub name: String,
    /// (major, minor), such as (9, 0) for an H100.
    pub compute_capability: (u32, u32),
    /// The number of streaming multiprocessors.
    pub multiprocessors: usize,
    /// The most shared memory that one block can ask for, in bytes.
    pub shared_memory_per_block: usize,
    /// Device memory in bytes.
    pub total_memory: usize,
}

#[cfg(any(test, feature = "driver-hook"))]
impl DeviceProperties {
    /// An H100 SXM, for tests to start from.
    #[doc(hidden)]
    pub fn h100() -> Self {
        Self {
            name: "H100".into(),
            compute_capability: (9, 0),
            multiprocessors: 132,
            shared_memory_per_block: 227 * 1024,
            total_memory: 80 << 30,
        }
    }
}

#[cfg(feature = "driver-hook")]
#[allow(missing_docs)]
pub mod hook {
    pub use super::driver::{Driver, EventHandle, GraphHandle, Launch, Mapped, StreamHandle};
    pub use super::faults::Faults;
    pub use super::gemm::{Gemm, GemmShape, Matrix};
    pub use super::kernel::{KernelEntry, Module};
    pub use super::tensor_map::{Swizzle, TensorMap, TensorMapSpec};
    pub use crate::kernels::KERNELS;

    /// The compiler that built the kernels, if the `cuda` feature is on.
    pub const NVCC: Option<&str> = option_env!("SENNIT_NVCC");
}
