//! A real GPU behind the [`Driver`] trait.

use std::{ffi::CStr, ptr};

use super::sys::{self, CUdevice_attribute as Attribute, CUtensorMapDataType as MapType};
use super::{
    blas::Blas,
    check,
    context::Context,
    graph, mapped,
    modules::{Modules, RelaxedCapture},
    relaunch::Relauncher,
};
use crate::device::driver::{Driver, EventHandle, GraphHandle, Mapped, StreamHandle};
use crate::device::faults::Faults;
use crate::device::{DeviceProperties, Gemm, KernelEntry, Launch, Swizzle, TensorMap, TensorMapSpec};
use crate::{DType, DevicePtr, Result};

pub(super) struct Gpu {
    properties: DeviceProperties,
    /// Whether memory can be allocated in stream order. Some virtual GPUs cannot do that.
    has_pools: bool,
    context: Context,
    modules: Modules,
    blas: Blas,
    faults: Faults,
    recorders: graph::Recorders,
    relauncher: Relauncher,
}

impl Gpu {
    /// The driver must have started.
    pub(super) fn open(ordinal: u32) -> Result<Self> {
        let doing = "reading the GPU's properties";
        let (mut device, mut name, mut total_memory) = (0, [0u8; 256], 0);
        // SAFETY: each call writes only its first argument, and the name's last byte stays zero.
        unsafe {
            check(sys::cuDeviceGet(&mut device, ordinal as i32), doing)?;
            check(sys::cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32 - 1, device), doing)?;
            check(sys::cuDeviceTotalMem_v2(&mut total_memory, device), doing)?;
        }
        let read = |attribute| {
            let mut value = 0;
            // SAFETY: it writes one integer.
            check(unsafe { sys::cuDeviceGetAttribute(&mut value, attribute, device) }, doing).map(|()| value as u32)
        };
        let properties = DeviceProperties {
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
            compute_capability: (
                read(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
                read(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            ),
            multiprocessors: read(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            shared_memory_per_block: read(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? as usize,
            total_memory,
        };
        let has_pools = read(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? != 0;
        Ok(Self {
            properties,
            has_pools,
            context: Context::new(device),
            modules: Modules::default(),
            blas: Blas::default(),
            faults: Faults::default(),
            recorders: graph::Recorders::default(),
            relauncher: Relauncher::default(),
        })
    }
}

/// Every handle that reaches this file is the default stream, is being captured, or was vouched for in `Stream::from_raw`.
fn raw(stream: StreamHandle) -> sys::CUstream {
    ptr::with_exposed_provenance_mut(stream)
}

/// A new event after the work on `stream`. The context must be current.
fn record(stream: StreamHandle, doing: &str) -> Result<sys::CUevent> {
    let mut event = ptr::null_mut();
    // SAFETY: the first call writes one handle, and the others take it.
    unsafe {
        check(sys::cuEventCreate(&mut event, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32), doing)?;
        check(sys::cuEventRecord(event, raw(stream)), doing).inspect_err(|_| _ = sys::cuEventDestroy_v2(event))?;
    }
    Ok(event)
}

impl Driver for Gpu {
    fn properties(&self) -> &DeviceProperties {
        &self.properties
    }

    fn allocate(&self, stream: StreamHandle, bytes: usize) -> Result<DevicePtr> {
        let _context = self.context.enter()?;
        let mut address = 0;
        // SAFETY: either call writes one address.
        let status = unsafe {
            if self.has_pools {
                sys::cuMemAllocAsync(&mut address, bytes, raw(stream))
            } else {
                sys::cuMemAlloc_v2(&mut address, bytes)
            }
        };
        check(status, format_args!("allocating {bytes} bytes"))?;
        Ok(DevicePtr::new(address))
    }

    fn map_host_memory(&self, bytes: usize) -> Result<Mapped> {
        let _context = self.context.enter()?;
        mapped::allocate(bytes)
    }

    fn faults(&self) -> Result<&Faults> {
        mapped::check_reachable().map(|()| &self.faults)
    }

    unsafe fn free(&self, stream: StreamHandle, ptr: DevicePtr) -> Result<()> {
        let _context = self.context.enter()?;
        if self.has_pools {
            // SAFETY: the caller's promise.
            return check(unsafe { sys::cuMemFreeAsync(ptr.address(), raw(stream)) }, "freeing memory");
        }
        self.synchronize(stream)?;
        // SAFETY: the caller's promise, and the earlier work is done.
        check(unsafe { sys::cuMemFree_v2(ptr.address()) }, "freeing memory")
    }

    unsafe fn upload(&self, stream: StreamHandle, target: DevicePtr, source: &[u8]) -> Result<()> {
        let _context = self.context.enter()?;
        // SAFETY: the caller's promise. `source` may be pinned and so be read late, which is why we wait.
        let status =
            unsafe { sys::cuMemcpyHtoDAsync_v2(target.address(), source.as_ptr().cast(), source.len(), raw(stream)) };
        check(status, "copying to the GPU")?;
        self.synchronize(stream)
    }

    unsafe fn download(&self, stream: StreamHandle, target: &mut [u8], source: DevicePtr) -> Result<()> {
        let _context = self.context.enter()?;
        let (host, bytes) = (target.as_mut_ptr().cast(), target.len());
        // SAFETY: the caller's promise, and we wait for the copy while `target` is borrowed.
        let status = unsafe { sys::cuMemcpyDtoHAsync_v2(host, source.address(), bytes, raw(stream)) };
        check(status, "copying from the GPU")?;
        self.synchronize(stream)
    }

    unsafe fn memcpy(&self, stream: StreamHandle, target: DevicePtr, source: DevicePtr, bytes: usize) -> Result<()> {
        let _context = self.context.enter()?;
        // SAFETY: the caller's promise.
        let status = unsafe { sys::cuMemcpyDtoDAsync_v2(target.address(), source.address(), bytes, raw(stream)) };
        check(status, "copying on the GPU")
    }

    unsafe fn memset(&self, stream: StreamHandle, target: DevicePtr, value: u8, bytes: usize) -> Result<()> {
        let _context = self.context.enter()?;
        // SAFETY: the caller's promise.
        check(unsafe { sys::cuMemsetD8Async(target.address(), value, bytes, raw(stream)) }, "filling memory")
    }

    fn encode_tensor_map(&self, spec: &TensorMapSpec) -> Result<TensorMap> {
        let _context = self.context.enter()?;
        let dtype = match spec.dtype {
            DType::F32 => MapType::CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
            DType::F16 => MapType::CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
            DType::BF16 => MapType::CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
            DType::F64 => MapType::CU_TENSOR_MAP_DATA_TYPE_FLOAT64,
            DType::I32 => MapType::CU_TENSOR_MAP_DATA_TYPE_INT32,
            DType::I64 => MapType::CU_TENSOR_MAP_DATA_TYPE_INT64,
            DType::U8 | DType::Bool => MapType::CU_TENSOR_MAP_DATA_TYPE_UINT8,
        };
        let swizzle = match spec.swizzle {
            Swizzle::None => sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_NONE,
            Swizzle::Bytes128 => sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
        };
        let (sizes, strides) = (spec.sizes.map(|size| size as u64), spec.stride_bytes.map(|stride| stride as u64));
        let (box_sizes, element_steps) = (spec.box_sizes.map(|size| size as u32), [1u32; 4]);
        let mut map = TensorMap::default();
        const { assert!(size_of::<TensorMap>() == size_of::<sys::CUtensorMap>()) };
        // SAFETY: `map` has a CUtensorMap's size and alignment, and the arrays have the lengths that rank 4 asks for.
        // The tensor itself is not touched.
        let status = unsafe {
            sys::cuTensorMapEncodeTiled(
                ptr::from_mut(&mut map).cast(),
                dtype,
                4,
                spec.base.as_ptr(),
                sizes.as_ptr(),
                strides.as_ptr(),
                box_sizes.as_ptr(),
                element_steps.as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                swizzle,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        };
        check(status, format_args!("encoding {spec:?}"))?;
        Ok(map)
    }

    unsafe fn launch(
        &self,
        stream: StreamHandle,
        kernel: &'static KernelEntry,
        launch: Launch,
        params: *const u8,
        overlapped: bool,
    ) -> Result<()> {
        let _context = self.context.enter()?;
        let function = self.modules.function(kernel, launch.shared_bytes, overlapped)?;
        let [grid_x, grid_y, grid_z] = launch.grid.map(|size| size as u32);
        let [block_x, block_y, block_z] = launch.block.map(|size| size as u32);
        let (shared_bytes, stream) = (launch.shared_bytes as u32, raw(stream));
        let mut arguments = [params.cast_mut().cast()];
        let (arguments, extra) = (arguments.as_mut_ptr(), ptr::null_mut());
        let status = if overlapped {
            let mut attribute = sys::CUlaunchAttribute {
                id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                pad: [0; 4],
                value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
            };
            let config = sys::CUlaunchConfig {
                gridDimX: grid_x,
                gridDimY: grid_y,
                gridDimZ: grid_z,
                blockDimX: block_x,
                blockDimY: block_y,
                blockDimZ: block_z,
                sharedMemBytes: shared_bytes,
                hStream: stream,
                attrs: &mut attribute,
                numAttrs: 1,
            };
            // SAFETY: the caller's promise. The kernel has one parameter, which the driver copies and does not write.
            unsafe { sys::cuLaunchKernelEx(&config, function, arguments, extra) }
        } else {
            // SAFETY: likewise.
            unsafe {
                sys::cuLaunchKernel(
                    function,
                    grid_x,
                    grid_y,
                    grid_z,
                    block_x,
                    block_y,
                    block_z,
                    shared_bytes,
                    stream,
                    arguments,
                    extra,
                )
            }
        };
        check(status, format_args!("launching {} with {launch:?}", kernel.name))
    }

    unsafe fn launch_brief(
        &self,
        stream: StreamHandle,
        kernel: &'static KernelEntry,
        launch: Launch,
        params: *const u8,
    ) -> Result<()> {
        let _context = self.context.enter()?;
        let ([grid, block], mut arguments) =
            ([launch.grid, launch.block].map(|sizes| sizes.map(|size| size as u32)), [params.cast_mut().cast()]);
        let node = sys::CUDA_KERNEL_NODE_PARAMS {
            func: self.modules.function(kernel, launch.shared_bytes, false)?,
            gridDimX: grid[0],
            gridDimY: grid[1],
            gridDimZ: grid[2],
            blockDimX: block[0],
            blockDimY: block[1],
            blockDimZ: block[2],
            sharedMemBytes: launch.shared_bytes as u32,
            kernelParams: arguments.as_mut_ptr(),
            extra: ptr::null_mut(),
            kern: ptr::null_mut(),
            ctx: ptr::null_mut(),
        };
        // SAFETY: the caller's promise.
        unsafe {
            if self.relauncher.launch(raw(stream), &node)? {
                Ok(())
            } else {
                self.launch(stream, kernel, launch, params, false)
            }
        }
    }

    fn gemm_workspace_bytes(&self, gemm: &Gemm) -> Result<usize> {
        let _context = self.context.enter()?;
        self.blas.workspace_bytes(gemm)
    }

    unsafe fn gemm(&self, stream: StreamHandle, gemm: &Gemm) -> Result<()> {
        let _context = self.context.enter()?;
        // SAFETY: the caller's promise, and the context is current.
        unsafe { self.blas.gemm(raw(stream), gemm) }
    }

    fn begin_capture(&self) -> Result<StreamHandle> {
        let _context = self.context.enter()?;
        self.recorders.begin().map(|stream| stream.expose_provenance())
    }

    unsafe fn end_capture(&self, stream: StreamHandle) -> Result<GraphHandle> {
        let _context = self.context.enter()?;
        // SAFETY: the caller's promise.
        unsafe { self.recorders.end(raw(stream)) }.map(|graph| graph.expose_provenance())
    }

    unsafe fn launch_graph(&self, stream: StreamHandle, graph: GraphHandle) -> Result<()> {
        let _context = self.context.enter()?;
        // SAFETY: the caller's promise.
        check(unsafe { sys::cuGraphLaunch(ptr::with_exposed_provenance_mut(graph), raw(stream)) }, "launching a graph")
    }

    unsafe fn destroy_graph(&self, graph: GraphHandle) -> Result<()> {
        let _context = self.context.enter()?;
        // SAFETY: the caller's promise.
        check(unsafe { sys::cuGraphExecDestroy(ptr::with_exposed_provenance_mut(graph)) }, "freeing a graph")
    }

    fn wait_for(&self, stream: StreamHandle, other: StreamHandle) -> Result<()> {
        let _context = self.context.enter()?;
        let doing = "ordering two streams";
        let event = record(other, doing)?;
        // SAFETY: the event is ours. The driver keeps a destroyed event until the work that names it is done.
        unsafe {
            let ordered = check(sys::cuStreamWaitEvent(raw(stream), event, 0), doing);
            ordered.and(check(sys::cuEventDestroy_v2(event), doing))
        }
    }

    fn record_event(&self, stream: StreamHandle) -> Result<Option<EventHandle>> {
        let _context = self.context.enter()?;
        let (doing, free) = ("recording an event", sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE);
        let mut status = free;
        // SAFETY: it writes one status.
        check(unsafe { sys::cuStreamIsCapturing(raw(stream), &mut status) }, doing)?;
        (status == free).then(|| record(stream, doing).map(|event| event.expose_provenance())).transpose()
    }

    unsafe fn is_reached(&self, event: EventHandle) -> Result<bool> {
        let _context = self.context.enter()?;
        let _capture = RelaxedCapture::begin()?;
        // SAFETY: the caller's promise.
        match unsafe { sys::cuEventQuery(ptr::with_exposed_provenance_mut(event)) } {
            sys::CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => check(status, "querying an event").map(|()| true),
        }
    }

    unsafe fn destroy_event(&self, event: EventHandle) -> Result<()> {
        let _context = self.context.enter()?;
        // SAFETY: the caller's promise.
        check(unsafe { sys::cuEventDestroy_v2(ptr::with_exposed_provenance_mut(event)) }, "freeing an event")
    }

    fn synchronize(&self, stream: StreamHandle) -> Result<()> {
        let _context = self.context.enter()?;
        // SAFETY: the stream is alive.
        check(unsafe { sys::cuStreamSynchronize(raw(stream)) }, "waiting for a stream")
    }

    fn synchronize_device(&self) -> Result<()> {
        if !self.context.was_used() {
            return Ok(());
        }
        let _context = self.context.enter()?;
        // SAFETY: it takes no arguments.
        check(unsafe { sys::cuCtxSynchronize() }, "waiting for the GPU")
    }
}
