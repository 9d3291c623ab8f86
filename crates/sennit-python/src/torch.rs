//! What the bindings ask of torch. The extension never imports it: whoever has a torch tensor has done so.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyCapsule, PyDict, PyTuple, PyType};
use sennit::{Device, TensorSpec};

use crate::allocator::Allocator;
use crate::dlpack::{self, Borrowed, DTYPES, ffi};
use crate::error::Result;

pub struct Torch {
    module: Py<PyAny>,
    tensor_type: Py<PyType>,
    /// DLPack's table of C functions, which torch has from 2.10 on.
    exchange: Option<&'static ffi::ExchangeApi>,
    /// In the order of [`DTYPES`].
    dtypes: Vec<Py<PyAny>>,
    empty_like: Py<PyAny>,
    allocator: Option<Allocator>,
    increment_version: Py<PyAny>,
    is_grad_enabled: Py<PyAny>,
    forward_ad: Py<PyModule>,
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
    fn get(py: Python<'_>) -> PyResult<Option<&'static Self>> {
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
        Ok(Self {
            exchange: exchange_table(&tensor_type),
            tensor_type: tensor_type.unbind(),
            dtypes: dtypes.collect::<PyResult<_>>()?,
            empty_like: module.getattr("empty_like")?.unbind(),
            allocator: Allocator::find(&module).ok(),
            increment_version: module.getattr("_C")?.getattr("_increment_version")?.unbind(),
            is_grad_enabled: module.getattr("is_grad_enabled")?.unbind(),
            forward_ad: py.import("torch.autograd.forward_ad")?.unbind(),
            module: module.into_any().unbind(),
        })
    }

    /// Torch, if `object` is one of its tensors.
    pub fn of(object: &Bound<'_, PyAny>) -> PyResult<Option<&'static Self>> {
        Ok(Self::get(object.py())?.filter(|torch| torch.owns(object)))
    }

    pub fn owns(&self, object: &Bound<'_, PyAny>) -> bool {
        // SAFETY: both are live types. Unlike `isinstance`, this does not believe a `__class__` that lies.
        unsafe { pyo3::ffi::PyType_IsSubtype(object.get_type_ptr(), self.tensor_type.as_ptr().cast()) != 0 }
    }

    /// Borrows one of torch's tensors as it lies in memory, with no ordering of streams.
    pub fn borrow<'py>(&self, name: &str, tensor: &Bound<'py, PyAny>) -> Result<Borrowed<'py>> {
        let py = tensor.py();
        let Some(describe) = self.exchange.and_then(|table| table.describe).filter(|_| self.owns(tensor)) else {
            let capsule = self.module.bind(py).call_method1(intern!(py, "to_dlpack"), (tensor,));
            return Borrowed::from_capsule(name, capsule.map_err(|error| dlpack::unreadable(py, name, error))?);
        };
        let mut description = MaybeUninit::uninit();
        // SAFETY: the table is that of the tensor's type, the GIL is held, and on success the description is filled.
        // `Borrowed::new` copies its shape and strides at once, and the tensor keeps its memory.
        unsafe {
            if describe(tensor.as_ptr(), description.as_mut_ptr()) != 0 {
                return Err(dlpack::unreadable(py, name, PyErr::fetch(py)));
            }
            Borrowed::new(name, description.assume_init_ref(), true, tensor.clone())
        }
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

    /// A new tensor on `device`, which is that of `beside`. The exchange table can allocate too, but its tensors ignore
    /// `record_stream` and cannot be resized, and it does not raise `torch.OutOfMemoryError`.
    pub fn empty<'py>(
        &self,
        spec: TensorSpec,
        beside: &Bound<'py, PyAny>,
        device: Device,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, dtype) = (beside.py(), &self.dtypes[dlpack::dtype_index(spec.dtype())]);
        // A subclass decides the type of its results.
        if let Some(allocator) = &self.allocator
            && beside.get_type_ptr().cast() == self.tensor_type.as_ptr()
            && let Some(tensor) = allocator.empty(spec.shape(), dtype.bind(py), device)?
        {
            return Ok(tensor);
        }
        let keywords = PyDict::new(py);
        // By keyword, since torch first tries a positional size as one integer, which takes a third of the call.
        keywords.set_item(intern!(py, "size"), PyTuple::new(py, spec.shape())?)?;
        keywords.set_item(intern!(py, "dtype"), dtype)?;
        beside.call_method(intern!(py, "new_empty"), (), Some(&keywords))
    }

    /// A new dense tensor with the device, dtype, shape and order of axes of another.
    pub fn empty_like<'py>(&self, model: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        self.empty_like.bind(model.py()).call1((model,))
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

    fn is_grad_enabled(&self, py: Python<'_>) -> PyResult<bool> {
        self.is_grad_enabled.bind(py).call0()?.is_truthy()
    }

    /// Whether tensors may carry forward-mode tangents, which `requires_grad` does not show.
    fn has_dual_level(&self, py: Python<'_>) -> PyResult<bool> {
        let level = self.forward_ad.bind(py).getattr_opt(intern!(py, "_current_level"))?;
        level.map_or(Ok(false), |level| Ok(level.extract::<i64>()? >= 0))
    }
}

/// Whether a tensor of torch's is a view whose sign is a flag, which DLPack cannot carry.
pub fn is_negated(tensor: &Bound<'_, PyAny>) -> PyResult<bool> {
    tensor.call_method0(intern!(tensor.py(), "is_neg"))?.is_truthy()
}

/// Whether this is a torch tensor and autograd is on.
#[pyfunction]
pub fn records_gradients(tensor: &Bound<'_, PyAny>) -> PyResult<bool> {
    Torch::of(tensor)?.map_or(Ok(false), |torch| torch.is_grad_enabled(tensor.py()))
}

/// Whether autograd must record a call with these arguments.
#[pyfunction]
pub fn wants_gradient(arguments: &Bound<'_, PyTuple>) -> PyResult<bool> {
    let py = arguments.py();
    let Some(torch) = Torch::get(py)? else { return Ok(false) };
    if torch.is_grad_enabled(py)? {
        for argument in arguments {
            if torch.owns(&argument) && argument.getattr(intern!(py, "requires_grad"))?.is_truthy()? {
                return Ok(true);
            }
        }
    }
    Ok(torch.has_dual_level(py)? && arguments.iter().any(|argument| torch.owns(&argument)))
}
