//! The emulated GPU: its memory, and the driver's calls. Work is done by the time a call returns.

use std::alloc::{self, Layout};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{env, ptr};

use sennit::hook::{
    Driver, EventHandle, Faults, Gemm, GraphHandle, KERNELS, KernelEntry, Launch, Mapped, StreamHandle, TensorMap,
    TensorMapSpec,
};
use sennit::{DeviceProperties, DevicePtr, Error, Result, Stream};

use crate::recording::{Command, Recordings};
use crate::runtime::{self, Allocation};
use crate::{gemm, report, tensor_map};

/// NaN in every float type, and -1 as an index.
const POISON: u8 = 0xff;
/// Unowned bytes after each allocation, so that an overrun does not land in the next one.
const GAP: usize = 64 << 10;

static KERNELS_RUN: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());

/// The kernels embedded in sennit that no emulator in this process has run to their end.
pub fn kernels_never_run() -> Vec<&'static str> {
    let run = lock(&KERNELS_RUN);
    KERNELS.iter().map(|kernel| kernel.name).filter(|name| !run.contains(name)).collect()
}

/// A GPU that runs kernels on the calling thread. A fault in one is the error of the call that launched it.
pub struct Emulator {
    properties: DeviceProperties,
    seed: u64,
    /// Whether it only checks each launch's geometry. New memory is then zero.
    is_idle: bool,
    /// Sizes by address.
    allocations: Mutex<BTreeMap<usize, usize>>,
    recordings: Mutex<Recordings>,
    faults: Faults,
}

impl Emulator {
    /// A stream on a new device. The order of blocks, warps and lanes follows `seed` plus `SENNIT_EMULATOR_SEED`.
    pub fn stream(properties: DeviceProperties, seed: u64) -> Stream {
        Self::open(properties, seed, false)
    }

    /// One like an RTX 3090, whose shared memory is the least of any GPU that sennit serves. It runs nothing.
    pub fn smallest_and_idle() -> Stream {
        let mut properties = DeviceProperties::h100();
        (properties.compute_capability, properties.multiprocessors) = ((8, 6), 82);
        properties.shared_memory_per_block = 99 * 1024;
        Self::open(properties, 0, true)
    }

    fn open(properties: DeviceProperties, seed: u64, is_idle: bool) -> Stream {
        let shift =
            env::var("SENNIT_EMULATOR_SEED").map_or(0, |s| s.parse().expect("SENNIT_EMULATOR_SEED is a number"));
        Stream::with_driver(Arc::new(Self {
            properties,
            seed: seed.wrapping_add(shift),
            is_idle,
            allocations: Mutex::default(),
            recordings: Mutex::default(),
            faults: Faults::default(),
        }))
    }

    /// A stream on a new H100.
    pub fn h100(seed: u64) -> Stream {
        Self::stream(DeviceProperties::h100(), seed)
    }

    /// The same with this many multiprocessors, by which the plans divide their work.
    pub fn h100_with(multiprocessors: usize, seed: u64) -> Stream {
        let mut properties = DeviceProperties::h100();
        properties.multiprocessors = multiprocessors;
        Self::stream(properties, seed)
    }

    fn checked(&self, what: &str, at: DevicePtr, bytes: usize) -> Result<*mut u8> {
        let address = at.address() as usize;
        match lock(&self.allocations).range(..=address).next_back() {
            Some((start, size)) if address - start + bytes <= *size => Ok(at.as_ptr()),
            _ => Err(Error::Runtime(format!("{what} of {bytes} bytes at {at:?} is outside any allocation"))),
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn layout(bytes: usize) -> Result<Layout> {
    Layout::from_size_align(bytes.saturating_add(GAP), 256).map_err(|error| Error::Memory(error.to_string()))
}

impl Driver for Emulator {
    fn properties(&self) -> &DeviceProperties {
        &self.properties
    }

    fn allocate(&self, stream: StreamHandle, bytes: usize) -> Result<DevicePtr> {
        Recordings::refuse(stream, "an allocation")?;
        // SAFETY: the gap keeps the size above 0.
        let start = unsafe { alloc::alloc(layout(bytes)?) };
        if start.is_null() {
            return Err(Error::Memory(format!("the emulator cannot allocate {bytes} bytes")));
        }
        // SAFETY: these bytes were just allocated.
        unsafe { start.write_bytes(if self.is_idle { 0 } else { POISON }, bytes) };
        lock(&self.allocations).insert(start.addr(), bytes);
        Ok(DevicePtr::from_host(start))
    }

    fn map_host_memory(&self, bytes: usize) -> Result<Mapped> {
        let memory = self.allocate(0, bytes)?;
        // SAFETY: these bytes were just allocated.
        unsafe { self.memset(0, memory, 0, bytes) }.map(|()| Mapped { host: memory, device: memory })
    }

    fn faults(&self) -> Result<&Faults> {
        Ok(&self.faults)
    }

    unsafe fn free(&self, _: StreamHandle, ptr: DevicePtr) -> Result<()> {
        let bytes = lock(&self.allocations).remove(&(ptr.address() as usize));
        let bytes = bytes.ok_or_else(|| Error::Runtime(format!("{ptr:?} is not an allocation")))?;
        // SAFETY: `allocate` made it with this layout.
        unsafe { alloc::dealloc(ptr.as_ptr(), layout(bytes)?) };
        Ok(())
    }

    unsafe fn upload(&self, stream: StreamHandle, target: DevicePtr, source: &[u8]) -> Result<()> {
        Recordings::refuse(stream, "an upload")?;
        // SAFETY: the target lies in an allocation.
        unsafe { ptr::copy(source.as_ptr(), self.checked("an upload", target, source.len())?, source.len()) };
        Ok(())
    }

    unsafe fn download(&self, stream: StreamHandle, target: &mut [u8], source: DevicePtr) -> Result<()> {
        Recordings::refuse(stream, "a download")?;
        // SAFETY: the source lies in an allocation.
        unsafe { ptr::copy(self.checked("a download", source, target.len())?, target.as_mut_ptr(), target.len()) };
        Ok(())
    }

    unsafe fn memcpy(&self, stream: StreamHandle, target: DevicePtr, source: DevicePtr, bytes: usize) -> Result<()> {
        Recordings::refuse(stream, "a copy")?;
        let (target, source) = (self.checked("a copy", target, bytes)?, self.checked("a copy", source, bytes)?);
        // SAFETY: both lie in allocations, and the caller promises that they do not overlap.
        unsafe { target.copy_from_nonoverlapping(source, bytes) };
        Ok(())
    }

    unsafe fn memset(&self, stream: StreamHandle, target: DevicePtr, value: u8, bytes: usize) -> Result<()> {
        if lock(&self.recordings).record(stream, || Command::Memset(target, value, bytes)) {
            return Ok(());
        }
        // SAFETY: the target lies in an allocation.
        unsafe { self.checked("a memset", target, bytes)?.write_bytes(value, bytes) };
        Ok(())
    }

    fn encode_tensor_map(&self, spec: &TensorMapSpec) -> Result<TensorMap> {
        tensor_map::encode(spec)
    }

    unsafe fn launch(
        &self,
        stream: StreamHandle,
        kernel: &'static KernelEntry,
        launch: Launch,
        params: *const u8,
        _overlapped: bool,
    ) -> Result<()> {
        // SAFETY: the caller vouches for `params`.
        if lock(&self.recordings).record(stream, || unsafe { Command::launch(kernel, launch, params) }) {
            return Ok(());
        }
        let failed = |report: &str| Error::Runtime(format!("kernel {}: {report}", kernel.name));
        let (bytes, limit) = (launch.shared_bytes, self.properties.shared_memory_per_block);
        if bytes > limit {
            return Err(failed(&format!("{bytes} bytes of shared memory are over the device's limit of {limit}")));
        }
        if self.is_idle {
            return Ok(());
        }
        let owned = lock(&self.allocations);
        let allocations: Vec<_> = owned.iter().map(|(&start, &bytes)| Allocation { start, bytes }).collect();
        // SAFETY: the caller vouches for `params`, and the lock keeps the allocations alive.
        unsafe { runtime::launch(kernel, launch, params, &allocations, self.seed) }
            .map_err(|fault| failed(&report::with_source_lines(&fault)))?;
        lock(&KERNELS_RUN).insert(kernel.name);
        Ok(())
    }

    unsafe fn gemm(&self, stream: StreamHandle, product: &Gemm) -> Result<()> {
        if lock(&self.recordings).record(stream, || Command::Gemm(*product)) || self.is_idle {
            return Ok(());
        }
        let (shape, [rows, columns, depth]) = (product.shape, product.shape.sizes);
        for (i, [height, width]) in [[rows, depth], [depth, columns], [rows, columns]].into_iter().enumerate() {
            let elements = gemm::index(shape.matrices[i], height - 1, width - 1) + 1;
            self.checked("a product's matrix", product.addresses[i], elements * shape.dtype.size())?;
        }
        let workspace = self.checked("a product's workspace", product.workspace, shape.workspace_limit)?;
        // SAFETY: all four lie in allocations.
        unsafe {
            workspace.write_bytes(POISON, shape.workspace_limit);
            gemm::run(product);
        }
        Ok(())
    }

    fn begin_capture(&self) -> Result<StreamHandle> {
        Ok(lock(&self.recordings).begin())
    }

    unsafe fn end_capture(&self, stream: StreamHandle) -> Result<GraphHandle> {
        Ok(stream)
    }

    unsafe fn launch_graph(&self, stream: StreamHandle, graph: GraphHandle) -> Result<()> {
        let commands = lock(&self.recordings).commands(graph);
        // SAFETY: each command was vouched for when it was recorded.
        commands.iter().try_for_each(|command| unsafe { command.run(self, stream) })
    }

    unsafe fn destroy_graph(&self, _: GraphHandle) -> Result<()> {
        Ok(())
    }

    fn wait_for(&self, _: StreamHandle, _: StreamHandle) -> Result<()> {
        Ok(())
    }

    fn record_event(&self, _: StreamHandle) -> Result<Option<EventHandle>> {
        Ok(None)
    }

    unsafe fn is_reached(&self, _: EventHandle) -> Result<bool> {
        Ok(true)
    }

    unsafe fn destroy_event(&self, _: EventHandle) -> Result<()> {
        Ok(())
    }

    fn synchronize(&self, _: StreamHandle) -> Result<()> {
        Ok(())
    }

    fn synchronize_device(&self) -> Result<()> {
        Ok(())
    }
}
