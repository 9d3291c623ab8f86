//! `sennit.Tensor`, the result that callers other than torch get.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict, PyTuple};
use sennit::{Device, Stream};

use crate::dlpack::{self, ffi};
use crate::error::{Error, Result, guard};

/// Memory that a [`Tensor`] and its exports share.
pub struct Storage {
    pub tensor: sennit::Tensor,
    /// The Python object that owns the tensor's stream. It is dropped second, since the tensor is freed on that stream.
    stream_owner: Option<Py<PyAny>>,
    /// Whether a consumer named another stream. That may be gone by the time the tensor is freed.
    used_elsewhere: AtomicBool,
}

impl Drop for Storage {
    fn drop(&mut self) {
        if *self.used_elsewhere.get_mut() {
            // It fails only once the context is lost, and the memory with it.
            drop(self.tensor.stream().wait_for_device());
        }
    }
}

/// A dense tensor that sennit allocated. Pass it back to sennit, or share its memory with `numpy.from_dlpack`,
/// `cupy.from_dlpack` or `torch.from_dlpack`.
#[pyclass(frozen, module = "sennit")]
pub struct Tensor(Arc<Storage>);

impl Tensor {
    pub fn new(tensor: sennit::Tensor, stream_owner: Option<Py<PyAny>>) -> Self {
        Self(Arc::new(Storage { tensor, stream_owner, used_elsewhere: AtomicBool::new(false) }))
    }

    /// Makes the stream that a consumer named wait for the work that fills this tensor.
    fn order_before(&self, consumer: Option<isize>) -> Result<()> {
        let tensor = &self.0.tensor;
        let handle = match consumer {
            _ if tensor.device() == Device::Cpu => return Ok(()),
            Some(ffi::NO_STREAM) => return Ok(()),
            Some(handle @ ..0) => return Err(Error::value(format!("stream is {handle}: expected -1 or a stream"))),
            Some(handle) if handle as usize != ffi::LEGACY_STREAM => handle as usize,
            _ => 0,
        };
        // SAFETY: DLPack has the consumer name a live stream of this device, and we use it only within its call.
        let consumer = unsafe { Stream::from_raw(tensor.device(), std::ptr::with_exposed_provenance_mut(handle)) }?;
        self.0.used_elsewhere.fetch_or(consumer != *tensor.stream(), Ordering::Relaxed);
        Ok(consumer.wait_for(tensor.stream())?)
    }

    /// The copy that a consumer asks for, or that the device which it names needs.
    fn copy_for(&self, py: Python<'_>, device: Option<(i32, i32)>, copy: Option<bool>) -> Result<Option<Self>> {
        let Storage { tensor, stream_owner, .. } = &*self.0;
        let refuse =
            |cause| Err(PyBufferError::new_err(format!("a sennit.Tensor on {} {cause}", self.device())).into());
        match (device.filter(|&device| device != self.__dlpack_device__()), copy) {
            (None, Some(true)) => {
                Ok(Some(Self::new(tensor.try_clone()?, stream_owner.as_ref().map(|owner| owner.clone_ref(py)))))
            }
            (None, _) => Ok(None),
            (Some(_), Some(false)) => refuse("cannot reach another device without a copy"),
            (Some((ffi::CPU, 0)), _) => Ok(Some(Self::new(py.detach(|| tensor.to_cpu())?, None))),
            (Some(_), _) => refuse("can be copied to the CPU, but to no other device"),
        }
    }
}

#[pymethods]
impl Tensor {
    /// The size of each dimension.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.tensor.shape())
    }

    /// The name of the element type, such as "float32".
    #[getter]
    fn dtype(&self) -> &'static str {
        self.0.tensor.dtype().name()
    }

    /// "cpu", or "cuda:" and the GPU's index.
    #[getter]
    fn device(&self) -> String {
        self.0.tensor.device().to_string()
    }

    fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
        Ok(format!("sennit.Tensor(shape={}, dtype={}, device={})", self.shape(py)?, self.dtype(), self.device()))
    }

    fn __dlpack_device__(&self) -> (i32, i32) {
        let device = dlpack::encode_device(self.0.tensor.device());
        (device.kind, device.id)
    }

    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<isize>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> Result<Bound<'py, PyCapsule>> {
        guard(|| {
            let copied = self.copy_for(py, dl_device, copy)?;
            let (exported, flags) = copied.as_ref().map_or((self, 0), |copied| (copied, ffi::IS_COPIED));
            exported.order_before(stream)?;
            let versioned = max_version.is_some_and(|(major, _)| major >= ffi::VERSION.major);
            Ok(dlpack::export(py, Arc::clone(&exported.0), versioned, flags)?)
        })
    }

    /// Without this, `numpy.asarray` would wrap the tensor in an array of one object.
    #[pyo3(signature = (dtype = None, copy = None))]
    fn __array__<'py>(
        this: &Bound<'py, Self>,
        dtype: Option<Bound<'py, PyAny>>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let numpy = this.py().import("numpy")?;
        let keywords = PyDict::new(this.py());
        keywords.set_item("dtype", dtype)?;
        let convert = if copy == Some(true) { "array" } else { "asarray" };
        numpy.call_method(convert, (numpy.call_method1("from_dlpack", (this,))?,), Some(&keywords))
    }
}
