//! The few things that sennit asks of a GPU.

use super::{DeviceProperties, Gemm, TensorMap, TensorMapSpec, faults::Faults, kernel::KernelEntry};
use crate::{DevicePtr, Result};

/// A `CUstream` as a number. 0 is the legacy default stream.
pub type StreamHandle = usize;

/// A `CUgraphExec` as a number.
pub type GraphHandle = usize;

/// A `CUevent` as a number.
pub type EventHandle = usize;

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

/// Host memory that kernels can reach.
#[derive(Debug, Clone, Copy)]
pub struct Mapped {
    /// Its address for the host.
    pub host: DevicePtr,
    /// Its address for kernels.
    pub device: DevicePtr,
}

/// One GPU: the real one through the CUDA driver, or an emulator. No size that it is given is 0.
pub trait Driver: Send + Sync {
    /// What plans know about the device.
    fn properties(&self) -> &DeviceProperties;

    /// Uninitialised memory, aligned to 256 bytes, that later work on `stream` may use.
    fn allocate(&self, stream: StreamHandle, bytes: usize) -> Result<DevicePtr>;

    /// Zeroed memory that lasts as long as the driver. It may be asked for while a graph is captured.
    fn map_host_memory(&self, bytes: usize) -> Result<Mapped>;

    /// The same value each time. It fails where mapped memory can no longer be read.
    fn faults(&self) -> Result<&Faults>;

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

    /// Queues a copy within the device.
    ///
    /// # Safety
    /// Both have `bytes` bytes, and they do not overlap.
    unsafe fn memcpy(&self, stream: StreamHandle, target: DevicePtr, source: DevicePtr, bytes: usize) -> Result<()>;

    /// Queues the setting of `bytes` bytes to `value`.
    ///
    /// # Safety
    /// `target` has that many bytes.
    unsafe fn memset(&self, stream: StreamHandle, target: DevicePtr, value: u8, bytes: usize) -> Result<()>;

    /// Describes a tensor to the copy engine.
    fn encode_tensor_map(&self, spec: &TensorMapSpec) -> Result<TensorMap>;

    /// Queues a kernel. Its one parameter is copied before this returns. An `overlapped` kernel may start before the
    /// previous one ends.
    ///
    /// # Safety
    /// `params` points to the kernel's parameter struct, of `kernel.params_bytes` bytes, and with it and this geometry
    /// the kernel touches only memory that it may. If `overlapped`, it waits for the previous grid itself.
    unsafe fn launch(
        &self,
        stream: StreamHandle,
        kernel: &'static KernelEntry,
        launch: Launch,
        params: *const u8,
        overlapped: bool,
    ) -> Result<()>;

    /// The same in the way that takes the host the least time, for a kernel that is not overlapped.
    ///
    /// # Safety
    /// As for [`Self::launch`].
    unsafe fn launch_brief(
        &self,
        stream: StreamHandle,
        kernel: &'static KernelEntry,
        launch: Launch,
        params: *const u8,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.launch(stream, kernel, launch, params, false) }
    }

    /// The workspace that a matrix product needs.
    fn gemm_workspace_bytes(&self, gemm: &Gemm) -> Result<usize> {
        Ok(gemm.shape.workspace_limit)
    }

    /// Queues a matrix product.
    ///
    /// # Safety
    /// The matrices and the workspace are alive and aligned to their elements. What is written overlaps nothing.
    unsafe fn gemm(&self, stream: StreamHandle, gemm: &Gemm) -> Result<()>;

    /// A new stream, which records its work and runs none.
    fn begin_capture(&self) -> Result<StreamHandle>;

    /// Turns the recorded work into a graph. The stream is destroyed even if this fails.
    ///
    /// # Safety
    /// `stream` came from `begin_capture`, and is not used again.
    unsafe fn end_capture(&self, stream: StreamHandle) -> Result<GraphHandle>;

    /// Queues a graph's work.
    ///
    /// # Safety
    /// The graph and all memory that it names are alive, and no other thread is using the handle.
    unsafe fn launch_graph(&self, stream: StreamHandle, graph: GraphHandle) -> Result<()>;

    /// Frees a graph once its queued work is done.
    ///
    /// # Safety
    /// `graph` came from `end_capture`, and is not used again.
    unsafe fn destroy_graph(&self, graph: GraphHandle) -> Result<()>;

    /// Makes later work on `stream` wait for the work now queued on `other`. The host does not wait.
    fn wait_for(&self, stream: StreamHandle, other: StreamHandle) -> Result<()>;

    /// A new event after the work now queued on `stream`, unless that is being captured.
    fn record_event(&self, stream: StreamHandle) -> Result<Option<EventHandle>>;

    /// Whether the work before the event is done.
    ///
    /// # Safety
    /// `event` came from `record_event`, and was not destroyed.
    unsafe fn is_reached(&self, event: EventHandle) -> Result<bool>;

    /// Frees an event once the work that names it is done.
    ///
    /// # Safety
    /// As for `is_reached`, and it is not used again.
    unsafe fn destroy_event(&self, event: EventHandle) -> Result<()>;

    /// Waits until the work on `stream` is done.
    fn synchronize(&self, stream: StreamHandle) -> Result<()>;

    /// Waits for every stream.
    fn synchronize_device(&self) -> Result<()>;
}
