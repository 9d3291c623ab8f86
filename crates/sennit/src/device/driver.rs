//! The few things that sennit asks of a GPU.

use super::{DeviceProperties, TensorMap, TensorMapSpec, kernel::KernelEntry};
use crate::{DevicePtr, Result};

/// A `CUstream` as a number. 0 is the legacy default stream.
pub type StreamHandle = usize;

/// The geometry of a launch.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Launch {
    /// Blocks in x, y and z.
    pub grid: [usize; 3],
    /// Threads of a block in x, y and z.
    pub block: [usize; 3],
    /// Dynamic shared memory of a block.
    pub shared_bytes: usize,
}

impl Launch {
    /// A one-dimensional grid of one-dimensional blocks.
    pub fn linear(blocks: usize, threads: usize, shared_bytes: usize) -> Self {
        Self { grid: [blocks, 1, 1], block: [threads, 1, 1], shared_bytes }
    }
}

/// One GPU: the real one through the CUDA driver, or an emulator. No size that it is given is 0.
pub trait Driver: Send + Sync {
    /// What plans know about the device.
    fn properties(&self) -> &DeviceProperties;

    /// Uninitialised memory, aligned to 256 bytes, that later work on `stream` may use.
    fn allocate(&self, stream: StreamHandle, bytes: usize) -> Result<DevicePtr>;

    /// Frees memory once the earlier work on `stream` is done.
    ///
    /// # Safety
    /// `ptr` came from `allocate`, and no later work uses it.
    unsafe fn free(&self, stream: StreamHandle, ptr: DevicePtr) -> Result<()>;

    /// Copies from the host. `source` may be reused as soon as this returns.
    ///
    /// # Safety
    /// `target` has room for `source`.
    unsafe fn upload(&self, stream: StreamHandle, target: DevicePtr, source: &[u8]) -> Result<()>;

    /// Waits for `stream`, and copies to the host.
    ///
    /// # Safety
    /// `source` has as many bytes as `target`.
    unsafe fn download(&self, stream: StreamHandle, target: &mut [u8], source: DevicePtr) -> Result<()>;

    /// Queues the setting of `bytes` bytes to `value`.
    ///
    /// # Safety
    /// `target` has that many bytes.
    unsafe fn memset(&self, stream: StreamHandle, target: DevicePtr, value: u8, bytes: usize) -> Result<()>;

    /// Describes a tensor to the copy engine.
    fn encode_tensor_map(&self, spec: &TensorMapSpec) -> Result<TensorMap>;

    /// Queues a kernel. Its one parameter is copied before this returns.
    ///
    /// # Safety
    /// `params` points to the kernel's parameter struct, of `kernel.params_bytes` bytes, and with it and this geometry
    /// the kernel touches only memory that it may.
    unsafe fn launch(
        &self,
        stream: StreamHandle,
        kernel: &'static KernelEntry,
        launch: Launch,
        params: *const u8,
    ) -> Result<()>;

    /// Makes later work on `stream` wait for the work now queued on `other`. The host does not wait.
    fn wait_for(&self, stream: StreamHandle, other: StreamHandle) -> Result<()>;

    /// Waits until the work on `stream` is done.
    fn synchronize(&self, stream: StreamHandle) -> Result<()>;
}
