//! What the bindings ask of torch. The extension never imports it: whoever has a torch tensor has done so.

mod allocator;
mod reader;

use std::ffi::c_void;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyCapsule, PyDict, PyTuple, PyType};
use sennit::{Device, TensorSpec, View};

use self::allocator::Allocator;
use self::reader::Reader;
use crate::dlpack::{self, Borrowed, DTYPES, ffi};
use crate::error::{Error, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
}

pub struct Torch {
    module: Py<PyAny>,
    tensor_type: Py<PyType>,
    parameter_type: Py<PyAny>,
    /// DLPack's table of C functions, which torch has from 2.10 on.
    exchange: Option<&'static ffi::ExchangeApi>,
    /// In the order of [`DTYPES`].
    dtypes: Vec<Py<PyAny>>,
    pub empty_like: Py<PyAny>,
    allocator: Option<Allocator>,
    /// It is set up with the first tensor that is read.
    reader: PyOnceLock<Option<Reader>>,
    core: Py<PyAny>,
    increment_version: Py<PyAny>,
    is_grad_enabled: Py<PyAny>,
    is_deterministic: Py<PyAny>,
    /// The variables of `torch.autograd.forward_ad`.
    forward_ad: Py<PyDict>,
}

/// A module, if someone has imported it.
pub fn imported<'py>(py: Python<'py>, name: &str) -> PyResult<Option<Bound<'py, PyAny>>> {
    static MODULES: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
    Ok(MODULES.import(py, "sys", "modules")?.get_item(name)?.filter(|module| !module.is_none()))
}

fn exchange_table(tensor_type: &Bound<'_, PyType>) -> Option<&'static ffi::ExchangeApi> {
    let capsule = tensor_type.getattr("__dlpack_c_exchange_api__").ok()?.cast_into::<PyCapsule>().ok()?;
    let pointer = capsule.pointer_checked(Some(ffi::EXCHANGE_CAPSULE)).ok()?;
    // SAFETY: every version of the table starts with its version, and DLPack has it live as long as the process.
    unsafe { (pointer.cast::<ffi::Version>().read().major == ffi::VERSION.major).then(|| pointer.cast().as_ref()) }
}

impl Torch {
    pub fn get(py: Python<'_>) -> PyResult<Option<&'static Self>> {
        static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
        if TORCH.get(py).is_none() && imported(py, "torch")?.is_none() {
            return Ok(None);
        }
        TORCH.get_or_try_init(py, || Self::load(py)).map(Some)
    }

    fn load(py: Python<'_>) -> PyResult<Self> {
        // This waits for another thread that is still importing it.
        let module = py.import("torch")?;
        let tensor_type = module.getattr("Tensor")?.cast_into::<PyType>()?;
        let dtypes = DTYPES.iter().map(|(dtype, _)| module.getattr(dtype.name()).map(Bound::unbind));
        let core = module.getattr("_C")?;
        Ok(Self {
            reader: PyOnceLock::new(),
            core: core.clone().unbind(),
            parameter_type: module.getattr("nn")?.getattr("Parameter")?.unbind(),
            is_deterministic: core.getattr("_get_deterministic_algorithms")?.unbind(),
            exchange: exchange_table(&tensor_type),
            tensor_type: tensor_type.unbind(),
            dtypes: dtypes.collect::<PyResult<_>>()?,
            empty_like: module.getattr("empty_like")?.unbind(),
            allocator: Allocator::find(&module).ok(),
            increment_version: core.getattr("_increment_version")?.unbind(),
            is_grad_enabled: module.getattr("is_grad_enabled")?.unbind(),
            forward_ad: py.import("torch.autograd.forward_ad")?.dict().unbind(),
            module: module.into_any().unbind(),
        })
    }

    /// Torch, if `object` is one of its tensors.
    pub fn of(object: &Bound<'_, PyAny>) -> PyResult<Option<&'static Self>> {
        Ok(Self::get(object.py())?.filter(|torch| torch.owns(object)))
    }

    pub fn owns(&self, object: &Bound<'_, PyAny>) -> bool {
        self.has_plain_type(object)
            // SAFETY: both are live types. Unlike `isinstance`, this does not believe a `__class__` that lies.
            || unsafe { pyo3::ffi::PyType_IsSubtype(object.get_type_ptr(), self.tensor_type.as_ptr().cast()) != 0 }
    }

    /// Borrows one of torch's tensors, with no ordering of streams.
    pub fn borrow<'py>(&self, name: &str, tensor: &Bound<'py, PyAny>, access: Access) -> Result<Borrowed<'py>> {
        // SAFETY: the view's owner is the tensor.
        if let Some(memory) = unsafe { self.plain_view(tensor).map(|view| Borrowed::of(view, tensor.clone())) } {
            return Ok(memory);
        }
        let (py, tensor) = (tensor.py(), in_plain_memory(name, tensor, access)?);
        let capsule = self.module.bind(py).call_method1(intern!(py, "to_dlpack"), (tensor,));
        Borrowed::from_capsule(name, capsule.map_err(|error| dlpack::unreadable(py, name, error))?)
    }

    /// The quick way to the elements of a usual tensor.
    ///
    /// # Safety
    /// The view is used only while the tensor lives.
    #[inline(always)]
    pub unsafe fn plain_view(&self, tensor: &Bound<'_, PyAny>) -> Option<View<'static>> {
        // SAFETY: the type is checked, and the caller promises the rest.
        unsafe { self.reader_of(tensor)?.view(tensor) }
    }

    /// The reader, if the tensor has a type that it takes.
    #[inline(always)]
    fn reader_of(&self, tensor: &Bound<'_, PyAny>) -> Option<&Reader> {
        let find = || Reader::find(self.core.bind(tensor.py()), tensor);
        self.has_plain_type(tensor).then(|| self.reader.get_or_init(tensor.py(), find))?.as_ref()
    }

    /// Where one of torch's tensors is.
    pub fn device(&self, name: &str, tensor: &Bound<'_, PyAny>) -> Result<Device> {
        // SAFETY: the type is checked.
        let device = self.reader_of(tensor).and_then(|reader| unsafe { reader.device(tensor) });
        device.map_or_else(|| Ok(self.borrow(name, tensor, Access::Read)?.view().device()), Ok)
    }

    #[inline]
    pub fn has_plain_type(&self, tensor: &Bound<'_, PyAny>) -> bool {
        [self.tensor_type.as_ptr(), self.parameter_type.as_ptr()].contains(&tensor.get_type_ptr().cast())
    }

    /// The `CUstream` on which torch now queues this thread's work for a device.
    pub fn current_stream(&self, py: Python<'_>, device: Device) -> PyResult<*mut c_void> {
        let mut handle = std::ptr::null_mut();
        let Device::Cuda(ordinal) = device else { return Ok(handle) };
        let Some(table) = self.exchange else {
            let stream = self.module.bind(py).getattr("cuda")?.call_method1("current_stream", (ordinal,))?;
            return Ok(std::ptr::with_exposed_provenance_mut(stream.getattr("cuda_stream")?.extract()?));
        };
        // SAFETY: the GIL is held, and `handle` has room for the answer.
        match unsafe { (table.current_stream)(ffi::CUDA, ordinal as i32, &mut handle) } {
            0 => Ok(handle),
            _ => Err(PyErr::fetch(py)),
        }
    }

    /// The quick way to new tensors on `device`, which is that of `beside`, if torch's modes now allow it.
    pub fn quick_allocator(&self, beside: &Bound<'_, PyAny>, device: Device) -> PyResult<Option<&Py<PyAny>>> {
        match &self.allocator {
            // A subclass decides the type of its results.
            Some(allocator) if self.has_plain_type(beside) && !self.is_deterministic(beside.py())? => {
                allocator.function(beside.py(), device)
            }
            _ => Ok(None),
        }
    }

    /// A new tensor on `device`, which is that of `beside`. The exchange table can allocate too, but its tensors ignore
    /// `record_stream` and cannot be resized, and it does not raise `torch.OutOfMemoryError`.
    #[inline(always)]
    pub fn empty<'py>(
        &self,
        name: &str,
        spec: TensorSpec,
        (beside, device): (&Bound<'py, PyAny>, Device),
        quick: Option<&Py<PyAny>>,
    ) -> Result<(Bound<'py, PyAny>, Borrowed<'py>)> {
        let (py, dtype) = (beside.py(), &self.dtypes[dlpack::dtype_index(spec.dtype())]);
        if let Some((allocate, allocator)) = quick.zip(self.allocator.as_ref()) {
            let tensor = allocate.bind(py).call1(allocator.arguments(spec, dtype.bind(py))?)?;
            // SAFETY: the type is checked. No mode has a say in that function, so the tensor is dense, on the device
            // and of this spec, and it owns its memory.
            let memory = unsafe {
                let Some(ptr) = self.reader_of(&tensor).and_then(|reader| reader.address(&tensor)) else {
                    return self.lend_new(name, spec, tensor);
                };
                Borrowed::of(View::from_raw(device, ptr, spec.dtype(), spec.shape(), None)?, tensor.clone())
            };
            return Ok((tensor, memory));
        }
        let keywords = PyDict::new(py);
        // By keyword, since torch first tries a positional size as one integer, which takes a third of the call.
        keywords.set_item(intern!(py, "size"), PyTuple::new(py, spec.shape())?)?;
        keywords.set_item(intern!(py, "dtype"), dtype)?;
        self.lend_new(name, spec, beside.call_method(intern!(py, "new_empty"), (), Some(&keywords))?)
    }

    /// Trusts no mode or subclass to have made what it was asked for.
    pub fn lend_new<'py>(
        &self,
        name: &str,
        spec: TensorSpec,
        tensor: Bound<'py, PyAny>,
    ) -> Result<(Bound<'py, PyAny>, Borrowed<'py>)> {
        let memory = self.borrow(name, &tensor, Access::Write)?;
        match memory.view().spec() {
            made if made == spec => Ok((tensor, memory)),
            made => Err(Error::value(format!("torch allocated {name} as {made:?}: expected {spec:?}"))),
        }
    }

    /// A tensor or an array as a tensor on the device of `beside`.
    pub fn moved<'py>(&self, array: &Bound<'py, PyAny>, beside: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let tensor = self.module.bind(array.py()).call_method1("as_tensor", (array,))?;
        tensor.call_method1("to", (beside.getattr("device")?,))
    }

    /// Tells autograd that a tensor was written in place.
    pub fn mark_written(&self, tensor: &Bound<'_, PyAny>) -> PyResult<()> {
        self.increment_version.bind(tensor.py()).call1(((tensor,),)).map(drop)
    }

    pub fn is_deterministic(&self, py: Python<'_>) -> PyResult<bool> {
        self.is_deterministic.bind(py).call0()?.is_truthy()
    }

    /// False only if a call with this first tensor is neither traced, torch.compile apart, nor lowered by `autocast`.
    pub fn may_step_in(&self, first: &Bound<'_, PyAny>, autocast: bool) -> bool {
        // SAFETY: the type is checked.
        let is_alone = |reader: &Reader| !reader.has_mode(autocast) && unsafe { reader.device(first) }.is_some();
        !self.reader_of(first).is_some_and(is_alone)
    }

    /// Whether autograd must record a call with these arguments.
    pub fn wants_gradient<'py>(
        &self,
        py: Python<'py>,
        arguments: impl Iterator<Item = Bound<'py, PyAny>>,
    ) -> PyResult<bool> {
        let mut tensors = arguments.filter(|argument| self.owns(argument));
        if self.has_dual_level(py)? {
            return Ok(tensors.next().is_some());
        }
        let requires_grad = |tensor: Bound<'py, PyAny>| match self.reader_of(&tensor) {
            // SAFETY: the type is checked.
            Some(reader) => Ok(unsafe { reader.requires_grad(&tensor) }),
            None => tensor.getattr(intern!(py, "requires_grad"))?.is_truthy(),
        };
        let is_enabled = match self.reader.get(py) {
            Some(Some(reader)) => reader.is_grad_enabled(),
            _ => self.is_grad_enabled.bind(py).call0()?.is_truthy()?,
        };
        Ok(is_enabled && tensors.try_fold(false, |seen, x| if seen { Ok(true) } else { requires_grad(x) })?)
    }

    /// Whether tensors may carry forward-mode tangents, which `requires_grad` does not show.
    fn has_dual_level(&self, py: Python<'_>) -> PyResult<bool> {
        let level = self.forward_ad.bind(py).get_item(intern!(py, "_current_level"))?;
        level.map_or(Ok(false), |level| level.ge(0))
    }
}

/// A tensor of torch's that may be a wrapper, or have its values in flags, as one whose memory holds them.
pub fn in_plain_memory<'py>(name: &str, tensor: &Bound<'py, PyAny>, access: Access) -> PyResult<Bound<'py, PyAny>> {
    static RESOLVE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    RESOLVE.import(tensor.py(), "sennit._core.memory", "in_plain_memory")?.call1((
        name,
        tensor,
        access == Access::Write,
    ))
}

/// True only for a usual tensor of torch's that no mode or tracer sees, torch.compile apart, and that `autocast` leaves.
#[pyfunction]
pub fn is_left_alone(tensor: &Bound<'_, PyAny>, autocast: bool) -> PyResult<bool> {
    Ok(Torch::get(tensor.py())?.is_some_and(|torch| !torch.may_step_in(tensor, autocast)))
}

/// Whether autograd must record a call with these arguments.
#[pyfunction]
pub fn wants_gradient(arguments: &Bound<'_, PyTuple>) -> PyResult<bool> {
    let py = arguments.py();
    Torch::get(py)?.map_or(Ok(false), |torch| torch.wants_gradient(py, arguments.iter()))
}
