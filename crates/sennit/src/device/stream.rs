//! Ordered queues of work.

use std::{ffi::c_void, fmt, sync::Arc};

use super::driver::{Driver, StreamHandle};
use super::{Device, DeviceProperties, Kernel, Launch, Reporter, TensorMap, TensorMapSpec, cuda, host};
use crate::{DevicePtr, Error, Result, error::ensure};

/// A device and a queue of work on it. Work on a GPU is only queued; on the CPU it is done when the call returns.
///
/// Cloning one is cheap, and dropping one never destroys a CUDA stream.
#[derive(Clone)]
pub struct Stream {
    device: Device,
    pub(super) handle: StreamHandle,
    /// `None` on the CPU.
    pub(super) driver: Option<Arc<dyn Driver>>,
    /// Who answers for the faults of its kernels, in place of their own operations.
    pub(super) reporter: Option<&'static Reporter>,
    is_batch_invariant: bool,
}

impl Stream {
    /// The host.
    pub fn cpu() -> Self {
        Self { device: Device::Cpu, handle: 0, driver: None, reporter: None, is_batch_invariant: false }
    }

    /// The default stream of a device: for a GPU, the legacy default stream of its primary context.
    pub fn new(device: Device) -> Result<Self> {
        match device {
            Device::Cpu => Ok(Self::cpu()),
            Device::Cuda(ordinal) => Ok(Self { device, driver: Some(cuda::open(ordinal)?), ..Self::cpu() }),
        }
    }

    /// Borrows a `CUstream` or `cudaStream_t` of the caller's. On the CPU the handle is ignored.
    ///
    /// # Safety
    ///
    /// The stream must belong to the device's primary context, and outlive this value, its clones and every
    /// [`Tensor`](crate::Tensor) made with them. The caller orders the uses of a tensor on several streams, and its
    /// drop, for example with [`Stream::wait_for`]. `CU_STREAM_PER_THREAD` names another stream on each thread, so
    /// what is made with it stays on one.
    pub unsafe fn from_raw(device: Device, handle: *mut c_void) -> Result<Self> {
        let handle = if device == Device::Cpu { 0 } else { handle.expose_provenance() };
        Ok(Self { handle, ..Self::new(device)? })
    }

    /// The default stream of an emulated GPU, which calls itself `cuda:0`.
    #[cfg(feature = "driver-hook")]
    #[doc(hidden)]
    pub fn with_driver(driver: Arc<dyn Driver>) -> Self {
        Self { device: Device::Cuda(0), driver: Some(driver), ..Self::cpu() }
    }

    /// The driver of a GPU stream, for launching probes.
    #[cfg(feature = "driver-hook")]
    #[doc(hidden)]
    pub fn driver(&self) -> Option<&dyn Driver> {
        self.driver.as_deref()
    }

    /// The same queue, on which a token's forward results have the same bits alone and in any batch, dense or packed,
    /// whatever follows it. A call that cannot promise that fails with [`Error::NotImplemented`].
    ///
    /// A backward needs the setting of its forward.
    #[must_use]
    pub fn batch_invariant(mut self, is_on: bool) -> Self {
        self.is_batch_invariant = is_on;
        self
    }

    /// What [`Self::batch_invariant`] set. It is off at first.
    pub fn is_batch_invariant(&self) -> bool {
        self.is_batch_invariant
    }

    /// The device that runs the work.
    pub fn device(&self) -> Device {
        self.device
    }

    /// The `CUstream`. It is null for the default stream and on the CPU.
    pub fn raw(&self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.handle)
    }

    /// The GPU's properties, or `None` on the CPU.
    pub fn properties(&self) -> Option<&DeviceProperties> {
        self.driver.as_deref().map(Driver::properties)
    }

    /// Waits until all queued work is done. It then fails if a kernel on this device found bad offsets or slots, or
    /// another fault that only it could see.
    pub fn synchronize(&self) -> Result<()> {
        self.driver.as_ref().map_or(Ok(()), |driver| driver.synchronize(self.handle))?;
        self.raise_fault()
    }

    /// Makes later work on this stream wait for what is now queued on `other`. The host does not wait.
    pub fn wait_for(&self, other: &Self) -> Result<()> {
        ensure!(self.device == other.device, "a stream on {} cannot wait for one on {}", self.device, other.device);
        match &self.driver {
            Some(driver) if self.handle != other.handle => driver.wait_for(self.handle, other.handle),
            _ => Ok(()),
        }
    }

    /// The GPU's driver.
    pub(super) fn gpu(&self) -> Result<&dyn Driver> {
        self.driver.as_deref().ok_or_else(|| Error::Runtime("a GPU kernel cannot run on the CPU".into()))
    }

    /// Queues a kernel. An empty grid queues nothing.
    ///
    /// # Safety
    /// With these parameters and this geometry, the kernel touches only memory that the caller may.
    pub(crate) unsafe fn launch<P>(&self, kernel: &'static Kernel<P>, launch: Launch, params: &P) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.launch_with(kernel, launch, params, false) }
    }

    /// The same for a decode step. With few blocks the host takes longer than the GPU, so that its time is saved.
    ///
    /// # Safety
    /// As for [`Self::launch`].
    pub(crate) unsafe fn launch_step<P>(&self, kernel: &'static Kernel<P>, launch: Launch, params: &P) -> Result<()> {
        let (gpu, blocks) = (self.gpu()?, launch.grid.iter().fold(1, |all: usize, &size| all.saturating_mul(size)));
        // SAFETY: `P` is the kernel's parameter struct, and the caller vouches for its contents.
        unsafe {
            if (1..=16 * gpu.properties().multiprocessors).contains(&blocks) {
                gpu.launch_brief(self.handle, &kernel.entry, launch, std::ptr::from_ref(params).cast())
            } else {
                self.launch(kernel, launch, params)
            }
        }
    }

    /// The same, but an `overlapped` kernel may start before the previous one ends.
    ///
    /// # Safety
    /// As for [`Self::launch`]. An `overlapped` kernel calls `wait_for_previous_grid` before it depends on that one.
    pub(crate) unsafe fn launch_with<P>(
        &self,
        kernel: &'static Kernel<P>,
        launch: Launch,
        params: &P,
        overlapped: bool,
    ) -> Result<()> {
        if launch.grid.contains(&0) {
            return Ok(());
        }
        let [x, y, z] = launch.grid;
        if x > i32::MAX as usize || y.max(z) > u16::MAX as usize {
            let name = kernel.entry.name;
            return Err(Error::Runtime(format!("{name} would need a grid of {x} x {y} x {z}, which no GPU launches")));
        }
        // SAFETY: `P` is the kernel's parameter struct, and the caller vouches for its contents.
        unsafe { self.gpu()?.launch(self.handle, &kernel.entry, launch, std::ptr::from_ref(params).cast(), overlapped) }
    }

    /// Describes a tensor to the copy engine.
    pub(crate) fn tensor_map(&self, spec: &TensorMapSpec) -> Result<TensorMap> {
        self.gpu()?.encode_tensor_map(spec)
    }

    /// Aligned memory, which is zeroed on the host. Even for 0 bytes the address is a real one.
    pub(crate) fn allocate(&self, bytes: usize) -> Result<DevicePtr> {
        match &self.driver {
            Some(driver) => driver.allocate(self.handle, bytes.max(1)),
            None => host::allocate(bytes),
        }
    }

    /// # Safety
    /// `ptr` came from `allocate(bytes)` on this stream, and no later work uses it.
    pub(crate) unsafe fn free(&self, ptr: DevicePtr, bytes: usize) {
        match &self.driver {
            // SAFETY: the caller's promise. It fails only once the context is lost, and the memory with it.
            Some(driver) => drop(unsafe { driver.free(self.handle, ptr) }),
            // SAFETY: the caller's promise.
            None => unsafe { host::free(ptr, bytes) },
        }
    }

    /// Copies bytes within the device.
    ///
    /// # Safety
    /// Both have `bytes` bytes, and `target` may be written and does not overlap `source`.
    pub(crate) unsafe fn copy_bytes(&self, target: DevicePtr, source: DevicePtr, bytes: usize) -> Result<()> {
        match &self.driver {
            _ if bytes == 0 => {}
            // SAFETY: the caller's promise.
            Some(driver) => unsafe { driver.memcpy(self.handle, target, source, bytes) }?,
            // SAFETY: the caller's promise.
            None => unsafe { target.as_ptr::<u8>().copy_from_nonoverlapping(source.as_ptr(), bytes) },
        }
        Ok(())
    }

    /// Sets bytes to zero.
    ///
    /// # Safety
    /// The caller may write `bytes` bytes at `target`.
    pub(crate) unsafe fn zero(&self, target: DevicePtr, bytes: usize) -> Result<()> {
        match &self.driver {
            _ if bytes == 0 => {}
            // SAFETY: the caller's promise.
            Some(driver) => unsafe { driver.memset(self.handle, target, 0, bytes) }?,
            // SAFETY: the caller's promise.
            None => unsafe { target.as_ptr::<u8>().write_bytes(0, bytes) },
        }
        Ok(())
    }

    /// # Safety
    /// The caller may write `source.len()` bytes at `target`, and they are not `source`'s own.
    pub(crate) unsafe fn upload(&self, target: DevicePtr, source: &[u8]) -> Result<()> {
        match &self.driver {
            _ if source.is_empty() => {}
            // SAFETY: the caller's promise.
            Some(driver) => unsafe { driver.upload(self.handle, target, source) }?,
            // SAFETY: the caller's promise.
            None => unsafe { target.as_ptr::<u8>().copy_from_nonoverlapping(source.as_ptr(), source.len()) },
        }
        Ok(())
    }

    /// # Safety
    /// The caller may read `target.len()` bytes at `source`.
    pub(crate) unsafe fn download(&self, target: &mut [u8], source: DevicePtr) -> Result<()> {
        match &self.driver {
            _ if target.is_empty() => {}
            // SAFETY: the caller's promise.
            Some(driver) => unsafe { driver.download(self.handle, target, source) }?,
            // SAFETY: the caller's promise, and `target` is borrowed exclusively.
            None => unsafe { target.as_mut_ptr().copy_from_nonoverlapping(source.as_ptr(), target.len()) },
        }
        self.raise_fault()
    }
}

impl PartialEq for Stream {
    fn eq(&self, other: &Self) -> bool {
        (self.device, self.handle) == (other.device, other.handle)
    }
}

impl Eq for Stream {}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream({}, {:#x})", self.device, self.handle)
    }
}
