//! The library that makes a call. It decides the stream, and who allocates the results.

use std::cell::{Cell, RefCell};

use pyo3::prelude::*;
use pyo3::types::{PyIterator, PyList};
use sennit::{Device, Stream, TensorSpec, View};

use crate::dlpack::{self, Borrowed, held};
use crate::error::{Error, Result, guard};
use crate::mode;
use crate::replay::{Frame, Window};
use crate::tensor::Tensor;
use crate::torch::{self, Access, Torch};

pub type Object<'py> = Bound<'py, PyAny>;

enum Library<'py> {
    /// Results come from torch's allocator, on the device of the first tensor.
    Torch { torch: &'static Torch, first: Bound<'py, PyAny> },
    /// Results are `sennit.Tensor`s, which keep alive the Python object that owns their stream.
    Other { stream_owner: Option<Bound<'py, PyAny>> },
}

pub struct Caller<'py> {
    py: Python<'py>,
    library: Library<'py>,
    stream: Stream,
    /// The owners of GPU memory that another library may free in the order of another stream.
    foreign: RefCell<Vec<Py<PyAny>>>,
    /// What [`Torch::quick_allocator`] said for the call's first new tensor.
    allocator: Cell<Option<Option<&'static Py<PyAny>>>>,
    /// What the call's windows look into.
    frame: Option<Frame<'py>>,
}

impl Drop for Caller<'_> {
    fn drop(&mut self) {
        if !self.foreign.get_mut().is_empty() {
            held::hold(self.py, &self.stream, self.foreign.take());
        }
    }
}

fn is_cupy_array(array: &Bound<'_, PyAny>) -> PyResult<bool> {
    torch::imported(array.py(), "cupy")?.map_or(Ok(false), |cupy| array.is_instance(&cupy.getattr("ndarray")?))
}

/// CuPy's current stream, if this is one of its arrays.
fn cupy_stream<'py>(array: &Bound<'py, PyAny>, device: Device) -> PyResult<Option<Bound<'py, PyAny>>> {
    match device {
        Device::Cuda(ordinal) if is_cupy_array(array)? => {
            array.py().import("cupy")?.getattr("cuda")?.call_method1("get_current_stream", (ordinal,)).map(Some)
        }
        _ => Ok(None),
    }
}

impl<'py> Caller<'py> {
    /// The library of a call's first tensor. Work goes on torch's or CuPy's current stream for that tensor's device,
    /// and for any other library on the default stream.
    #[inline]
    pub fn of(name: &str, first: &Bound<'py, PyAny>) -> Result<Self> {
        let py = first.py();
        let (library, device, handle) = if let Some(torch) = Torch::of(first)? {
            let device = torch.device(name, first)?;
            (Library::Torch { torch, first: first.clone() }, device, torch.current_stream(py, device)?)
        } else {
            let device = dlpack::device_of(name, first)?;
            let stream_owner = cupy_stream(first, device)?;
            let handle = stream_owner.as_ref().map_or(Ok(0), |stream| stream.getattr("ptr")?.extract())?;
            (Library::Other { stream_owner }, device, std::ptr::with_exposed_provenance_mut(handle))
        };
        // SAFETY: torch and CuPy use the primary context. No `sennit::Tensor` is made on torch's stream, which lasts
        // through the call, and every one that is made on CuPy's holds the stream's owner.
        let stream = unsafe { Stream::from_raw(device, handle) }?.batch_invariant(mode::is_on(py)?);
        Ok(Self { py, library, stream, foreign: RefCell::default(), allocator: Cell::new(None), frame: None })
    }

    /// The same for a call that may have a frame. Any of its tensors may then be a window.
    #[inline]
    pub fn within(name: &str, first: &Object<'py>, frame: Option<&Frame<'py>>) -> Result<Self> {
        let Some(frame) = frame else { return Self::of(name, first) };
        let mut caller = Self::of(name, &Window::of(first).map_or(Ok(first.clone()), |window| window.base(frame))?)?;
        caller.frame = Some(frame.clone());
        Ok(caller)
    }

    fn window<'a>(&'a self, object: &'a Object<'py>) -> Option<(&'a Window, &'a Frame<'py>)> {
        self.frame.as_ref().and_then(|frame| Some((Window::of(object)?, frame)))
    }

    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// For a backward, which takes its forward's mode.
    pub fn set_mode(&mut self, is_batch_invariant: bool) {
        self.stream = self.stream.clone().batch_invariant(is_batch_invariant);
    }

    /// The quick way to the elements of a usual tensor of torch's, in a call of torch's. They may be written.
    ///
    /// # Safety
    /// The view is used only while the tensor lives.
    #[inline(always)]
    pub unsafe fn plain_view(&self, object: &Bound<'py, PyAny>) -> Option<View<'static>> {
        let Library::Torch { torch, .. } = self.library else { return None };
        // SAFETY: the caller's promise.
        unsafe { torch.plain_view(object) }
    }

    /// Borrows a tensor for reading on the call's stream.
    pub fn input(&self, name: &str, object: &Bound<'py, PyAny>) -> Result<Borrowed<'py>> {
        self.borrow(name, object, Access::Read)
    }

    /// Borrows a tensor of the user's for writing.
    pub fn writable(&self, name: &str, object: &Bound<'py, PyAny>) -> Result<Borrowed<'py>> {
        let memory = self.borrow(name, object, Access::Write)?;
        memory.require_writable(name).map(|()| memory)
    }

    /// Tells autograd that a tensor of the user's was written in place.
    pub fn mark_written(&self, object: &Bound<'py, PyAny>) -> PyResult<()> {
        Torch::of(object)?.map_or(Ok(()), |torch| torch.mark_written(object))
    }

    /// Whether torch makes this call, and was told to use deterministic algorithms.
    pub fn is_deterministic(&self) -> PyResult<bool> {
        match self.library {
            Library::Torch { torch, .. } => torch.is_deterministic(self.py),
            Library::Other { .. } => Ok(false),
        }
    }

    /// Like [`Self::input`]. For a call on a GPU, torch or CuPy first copies a tensor that is on the host.
    pub fn uploaded_input(&self, name: &str, object: &Bound<'py, PyAny>) -> Result<Borrowed<'py>> {
        let borrowed = self.input(name, object)?;
        if borrowed.view().device() != Device::Cpu || self.stream.device() == Device::Cpu {
            return Ok(borrowed);
        }
        match &self.library {
            Library::Torch { torch, first } => self.input(name, &torch.moved(object, first)?),
            Library::Other { stream_owner: Some(_) } => {
                self.input(name, &self.py.import("cupy")?.call_method1("asarray", (object,))?)
            }
            Library::Other { stream_owner: None } => Ok(borrowed),
        }
    }

    fn borrow(&self, name: &str, object: &Bound<'py, PyAny>, access: Access) -> Result<Borrowed<'py>> {
        if let Some((window, frame)) = self.window(object) {
            return window.borrow(frame);
        }
        match &self.library {
            Library::Torch { torch, .. } if torch.owns(object) => torch.borrow(name, object, access),
            Library::Other { .. } if Torch::of(object)?.is_some() => {
                // The call is not on torch's stream, so torch must order the two.
                let tensor = torch::in_plain_memory(name, object, access)?.call_method0("detach")?;
                self.through_protocol(name, &tensor)
            }
            _ => self.through_protocol(name, object),
        }
    }

    fn through_protocol(&self, name: &str, object: &Bound<'py, PyAny>) -> Result<Borrowed<'py>> {
        let (borrowed, device) = (Borrowed::from_protocol(name, object, &self.stream)?, self.stream.device());
        let is_cupys_call = matches!(self.library, Library::Other { stream_owner: Some(_) });
        let is_freed_in_order =
            device == Device::Cpu || object.is_instance_of::<Tensor>() || is_cupys_call && is_cupy_array(object)?;
        if !is_freed_in_order {
            self.foreign.borrow_mut().push(borrowed.owner().clone().unbind());
        }
        Ok(borrowed)
    }

    /// A dense tensor and its memory. Torch gives it the order of axes of `model`, which has the same spec.
    #[inline(always)]
    pub fn new_tensor(
        &self,
        name: &str,
        spec: TensorSpec,
        model: Option<&Object<'py>>,
    ) -> Result<(Object<'py>, Borrowed<'py>)> {
        let (Some(frame), Library::Torch { torch, .. }) = (&self.frame, &self.library) else {
            return self.allocate(name, spec, model);
        };
        let supply = frame.get_item(frame.len().saturating_sub(1))?;
        if let Ok(supply) = supply.cast::<PyIterator>() {
            let lacking = || Error::value(format!("a recorded call did not allocate {name}"));
            return torch.lend_new(name, spec, supply.clone().next().ok_or_else(lacking)??);
        }
        let shown = model.and_then(Window::of).map(|window| window.tensor(frame)).transpose()?;
        let (tensor, memory) = self.allocate(name, spec, shown.as_ref().or(model))?;
        if let Ok(log) = supply.cast::<PyList>() {
            log.append(&tensor)?;
        }
        Ok((tensor, memory))
    }

    #[inline(always)]
    fn allocate(
        &self,
        name: &str,
        spec: TensorSpec,
        model: Option<&Object<'py>>,
    ) -> Result<(Object<'py>, Borrowed<'py>)> {
        match &self.library {
            Library::Torch { torch, first } => match model.filter(|model| torch.owns(model)) {
                Some(model) => torch.lend_new(name, spec, torch.empty_like.bind(self.py).call1((model,))?),
                None => {
                    let device = self.stream.device();
                    let quick = self.allocator.get().map_or_else(|| torch.quick_allocator(first, device), Ok)?;
                    self.allocator.set(Some(quick));
                    torch.empty(name, spec, (first, device), quick)
                }
            },
            Library::Other { stream_owner } => {
                let tensor = sennit::Tensor::empty(&self.stream, spec)?;
                let tensor = Tensor::new(tensor, stream_owner.clone().map(Bound::unbind));
                let object = Bound::new(self.py, tensor)?.into_any();
                Borrowed::from_protocol(name, &object, &self.stream).map(|memory| (object, memory))
            }
        }
    }
}

/// The handle of the stream that a call with this first tensor would use now.
#[pyfunction]
pub fn current_stream(name: &str, first: &Bound<'_, PyAny>) -> Result<usize> {
    guard(|| Ok(Caller::of(name, first)?.stream.raw().addr()))
}

/// A tensor's dtype, shape and device, in words that are equal if those are.
#[pyfunction]
pub fn describe(name: &str, tensor: &Bound<'_, PyAny>) -> Result<String> {
    guard(|| {
        let tensor = Caller::of(name, tensor)?.input(name, tensor)?;
        Ok(format!("{:?} on {}", tensor.view().spec(), tensor.view().device()))
    })
}

/// Waits for every GPU that sennit has used, and raises the error of a fault that a kernel found.
///
/// Offsets, slots and a cache's room can be checked only on the GPU, and a call does not wait for that. So without this,
/// their ValueError comes from the next sennit call on that device.
#[pyfunction]
pub fn synchronize(py: Python<'_>) -> Result<()> {
    guard(|| {
        let outcome = py.detach(sennit::synchronize);
        held::release(py);
        Ok(outcome?)
    })
}

/// A dense copy of a tensor, made as a call with this first tensor would make a result.
#[pyfunction]
pub fn copied<'py>(name: &str, tensor: &Object<'py>, first: &Object<'py>) -> Result<Object<'py>> {
    guard(|| {
        let caller = Caller::of(name, first)?;
        let source = caller.input(name, tensor)?;
        let (copy, mut memory) = caller.new_tensor(name, source.view().spec(), None)?;
        memory.view_mut(name)?.copy_from(&caller.stream, source.view())?;
        Ok(copy)
    })
}
