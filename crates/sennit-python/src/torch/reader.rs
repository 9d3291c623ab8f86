//! Reads a plain tensor's layout, and this thread's modes, through functions that torch's loaded library exports.
//!
//! This takes a third of the time of DLPack and of Python's functions, which a decode step with ten tensors notices. The
//! getters belong to torch's stable C interface. With a build that lacks any function, calls are only slower.

use std::ffi::c_void;

use libloading::Library;
use pyo3::prelude::*;
use sennit::{DType, Device, DevicePtr, View};

use crate::dlpack::DTYPES;

/// The address of an `at::Tensor`, which holds the pointer that Python shows as `_cdata`.
type Handle = *const usize;
/// Writes one property, and returns 0 if it could.
type Getter<T> = unsafe extern "C" fn(Handle, *mut T) -> i32;

pub struct Reader {
    /// The values of such a tensor are not those in its memory.
    flags: [unsafe extern "C" fn(Handle) -> bool; 2],
    /// It takes what a handle points to.
    requires_grad: unsafe extern "C" fn(usize) -> bool,
    dispatch_modes: unsafe extern "C" fn() -> i64,
    has_function_mode: unsafe extern "C" fn() -> bool,
    has_autocast: unsafe extern "C" fn(i8) -> bool,
    is_grad_enabled: unsafe extern "C" fn() -> bool,
    /// The address of a `shared_ptr`, which is null unless `torch.jit` is tracing. Later versions have no such tracer.
    tracing_state: Option<unsafe extern "C" fn() -> *const usize>,
    layout: Getter<i32>,
    dtype: Getter<i32>,
    device_type: Getter<i32>,
    device_index: Getter<i32>,
    rank: Getter<i64>,
    sizes: Getter<*const i64>,
    strides: Getter<*const i64>,
    data: Getter<*mut c_void>,
    offset: Getter<i64>,
    strided: i32,
    cpu: i32,
    cuda: i32,
    dtypes: Vec<(i32, DType)>,
    _library: Library,
}

impl Reader {
    /// `core` is the module `torch._C`, and `probe` is any of its tensors.
    pub fn find(core: &Bound<'_, PyAny>, probe: &Bound<'_, PyAny>) -> Option<Self> {
        let path: String = core.getattr("__file__").ok()?.extract().ok()?;
        let pointer: usize = probe.getattr("_cdata").ok()?.extract().ok()?;
        // SAFETY: a tensor's object has room for a pointer after its head.
        if unsafe { handle(probe).read() } != pointer {
            return None;
        }
        // SAFETY: Python has loaded this library, so opening it runs nothing. Each function has the type that torch's
        // shim.h declares, or that its C++ name spells: `bool at::native::is_neg(const at::Tensor&)`.
        unsafe {
            let library = Library::new(path).ok()?;
            let constant = |name: &str| {
                library.get::<unsafe extern "C" fn() -> i32>(format!("aoti_torch_{name}")).ok().map(|get| get())
            };
            let dtypes = DTYPES.iter().map(|&(dtype, _)| Some((constant(&format!("dtype_{dtype}"))?, dtype)));
            Some(Self {
                flags: [
                    *library.get("_ZN2at6native6is_negERKNS_6TensorE").ok()?,
                    *library.get("_ZN2at6native14_is_zerotensorERKNS_6TensorE").ok()?,
                ],
                requires_grad: *library.get("_ZNK3c1010TensorImpl13requires_gradEv").ok()?,
                dispatch_modes: *library.get("_ZN3c104impl20TorchDispatchModeTLS9stack_lenEv").ok()?,
                has_function_mode: *library.get("_ZN2at4impl27torch_function_mode_enabledEv").ok()?,
                has_autocast: *library.get("_ZN2at8autocast19is_autocast_enabledEN3c1010DeviceTypeE").ok()?,
                is_grad_enabled: *library.get("_ZN3c108GradMode10is_enabledEv").ok()?,
                tracing_state: match core.hasattr("_is_tracing").ok()? {
                    true => Some(*library.get("_ZN5torch3jit6tracer15getTracingStateEv").ok()?),
                    false => None,
                },
                layout: *library.get("aoti_torch_get_layout").ok()?,
                dtype: *library.get("aoti_torch_get_dtype").ok()?,
                device_type: *library.get("aoti_torch_get_device_type").ok()?,
                device_index: *library.get("aoti_torch_get_device_index").ok()?,
                rank: *library.get("aoti_torch_get_dim").ok()?,
                sizes: *library.get("aoti_torch_get_sizes").ok()?,
                strides: *library.get("aoti_torch_get_strides").ok()?,
                data: *library.get("aoti_torch_get_data_ptr").ok()?,
                offset: *library.get("aoti_torch_get_storage_offset").ok()?,
                strided: constant("layout_strided")?,
                cpu: constant("device_type_cpu")?,
                cuda: constant("device_type_cuda")?,
                dtypes: dtypes.collect::<Option<_>>()?,
                _library: library,
            })
        }
    }

    /// Whether a mode or a tracer is on, or with `autocast` also that.
    pub fn has_mode(&self, autocast: bool) -> bool {
        // SAFETY: these read the thread's own state, and autocast knows both types of device.
        unsafe {
            (self.dispatch_modes)() > 0
                || (self.has_function_mode)()
                || self.tracing_state.is_some_and(|state| state().read() != 0)
                || autocast && [self.cuda, self.cpu].iter().any(|&kind| (self.has_autocast)(kind as i8))
        }
    }

    pub fn is_grad_enabled(&self) -> bool {
        // SAFETY: it reads the thread's own state.
        unsafe { (self.is_grad_enabled)() }
    }

    /// Where a tensor is, if on the host or a GPU.
    ///
    /// # Safety
    /// The type of `tensor` is torch's `Tensor` or `Parameter`.
    #[inline(always)]
    pub unsafe fn device(&self, tensor: &Bound<'_, PyAny>) -> Option<Device> {
        // SAFETY: the tensor is alive, and the GIL is held.
        let read = |getter| unsafe { get(getter, handle(tensor)) };
        match read(self.device_type)? {
            kind if kind == self.cuda => read(self.device_index)?.try_into().ok().map(Device::Cuda),
            kind => (kind == self.cpu).then_some(Device::Cpu),
        }
    }

    /// # Safety
    /// As for [`Self::device`].
    pub unsafe fn requires_grad(&self, tensor: &Bound<'_, PyAny>) -> bool {
        // SAFETY: the tensor is alive, and the GIL is held.
        unsafe { (self.requires_grad)(handle(tensor).read()) }
    }

    /// The address of a tensor's first element.
    ///
    /// # Safety
    /// As for [`Self::device`].
    #[inline(always)]
    pub unsafe fn address(&self, tensor: &Bound<'_, PyAny>) -> Option<DevicePtr> {
        // SAFETY: the tensor is alive, and the GIL is held.
        unsafe { get(self.data, handle(tensor)) }.map(|data| DevicePtr::from_host(data))
    }

    /// The elements of a tensor in plain memory that an operation could take, and `None` for any other.
    ///
    /// # Safety
    /// The type of `tensor` is torch's `Tensor` or `Parameter`, and the view is used only while it lives.
    #[inline(always)]
    pub unsafe fn view(&self, tensor: &Bound<'_, PyAny>) -> Option<View<'static>> {
        let handle = handle(tensor);
        // SAFETY: the tensor is alive, and the GIL is held. Its sizes and strides are `rank` numbers each, and no size
        // is negative. As with any tensor library, the user orders other threads' and streams' uses of the memory.
        unsafe {
            if get(self.layout, handle)? != self.strided || self.flags.iter().any(|is_set| is_set(handle)) {
                return None;
            }
            let (device, code) = (self.device(tensor)?, get(self.dtype, handle)?);
            let &(_, dtype) = self.dtypes.iter().find(|&&(known, _)| known == code)?;
            let rank = usize::try_from(get(self.rank, handle)?).ok().filter(|&rank| rank > 0)?;
            let shape = std::slice::from_raw_parts(get(self.sizes, handle)?.cast::<usize>(), rank);
            let strides = std::slice::from_raw_parts(get(self.strides, handle)?, rank);
            let ptr = self.address(tensor)?;
            // A tensor whose storage was freed, as FSDP does, has its offset for an address.
            let offset = (get(self.offset, handle)? as u64).saturating_mul(dtype.size() as u64);
            if ptr.address() <= offset && !shape.contains(&0) {
                return None;
            }
            View::from_raw(device, ptr, dtype, shape, Some(strides)).ok()
        }
    }
}

/// Torch's python_variable.h puts the `at::Tensor` right after the object's head.
#[inline]
fn handle(tensor: &Bound<'_, PyAny>) -> Handle {
    tensor.as_ptr().wrapping_add(1).cast()
}

/// # Safety
/// `handle` is that of a live tensor.
#[inline]
unsafe fn get<T>(getter: Getter<T>, handle: Handle) -> Option<T> {
    let mut value = std::mem::MaybeUninit::uninit();
    // SAFETY: the caller's promise. These functions catch their exceptions, and write the value if there was none.
    unsafe { (getter(handle, value.as_mut_ptr()) == 0).then(|| value.assume_init()) }
}
