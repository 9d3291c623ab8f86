//! What `sennit._core.replay` needs to record calls, and to make them again on other tensors.
//!
//! A frame is a list of torch's tensors. A call that is given one takes windows on them in place of tensors.
//! Its last item says where new tensors come from: from torch if it is `None`, from an iterator, or from torch with a list
//! that is given each one.

use std::cell::Cell;

use pyo3::BoundObject;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyList, PyTuple};
use sennit::{DType, DevicePtr, Gemm, TensorSpec, View};
use smallvec::SmallVec;

use crate::caller::{Caller, Object};
use crate::dlpack::{Borrowed, dtype_index};
use crate::error::{Error, Result, guard};
use crate::torch::Torch;

pub type Frame<'py> = Bound<'py, PyList>;

/// As much as torch allows the library on an H100, so that both choose among the same kernels.
const WORKSPACE_LIMIT: usize = 32 << 20;

thread_local! {
    static OBSERVER: Cell<Option<Py<PyAny>>> = const { Cell::new(None) };
}

/// Sends this thread's calls of `Operation.forward` and `backward` to `observer`, and returns the one before.
#[pyfunction]
pub fn observe(observer: Option<Py<PyAny>>) -> Option<Py<PyAny>> {
    OBSERVER.replace(observer)
}

/// What the observer returns for a call, if there is one. It is not sent the calls that it makes itself.
#[inline]
pub fn observed<'py>(
    py: Python<'py>,
    call: impl IntoPyObject<'py, Target = PyTuple, Error = PyErr>,
) -> Option<PyResult<Bound<'py, PyTuple>>> {
    let observer = OBSERVER.take()?;
    let results = call.into_pyobject(py).and_then(|call| observer.bind(py).call1(call.into_bound()));
    OBSERVER.set(Some(observer));
    Some(results.and_then(|results| Ok(results.cast_into()?)))
}

/// The elements of a usual tensor of torch's. The view is good while the tensor lives.
fn view_of<'a>(tensor: &'a Object<'_>) -> PyResult<Option<View<'a>>> {
    // SAFETY: the view borrows the tensor.
    Ok(Torch::get(tensor.py())?.and_then(|torch| unsafe { torch.plain_view(tensor) }))
}

/// The elements from the first to just past the last. Torch has no negative strides.
fn span(shape: &[usize], strides: &[i64]) -> usize {
    let last = shape.iter().zip(strides).map(|(&size, &stride)| size.saturating_sub(1) * stride as usize);
    if shape.contains(&0) { 0 } else { last.sum::<usize>() + 1 }
}

/// Everything about these tensors but their addresses and values. `None` may be among them.
///
/// There is no answer if one is empty or not in plain memory, or if a mode or a tracer of torch's is on.
#[pyfunction]
pub fn layouts<'py>(tensors: &Bound<'py, PyTuple>) -> PyResult<Option<Bound<'py, PyBytes>>> {
    let (py, mut bytes, mut device) = (tensors.py(), SmallVec::<[u8; 1024]>::new(), None);
    let Some(torch) = Torch::get(py)? else { return Ok(None) };
    for tensor in tensors.iter_borrowed() {
        if tensor.is_none() {
            bytes.push(0);
            continue;
        }
        let Some(view) = view_of(&tensor)?.filter(|view| !view.shape().contains(&0)) else { return Ok(None) };
        if device.is_none() && torch.may_step_in(&tensor, false)
            || *device.get_or_insert(view.device()) != view.device()
        {
            return Ok(None);
        }
        bytes.extend([view.shape().len() as u8, dtype_index(view.dtype()) as u8, view.ptr().address() as u8 % 16]);
        for (&size, &stride) in view.shape().iter().zip(view.strides()) {
            bytes.extend_from_slice(&size.to_le_bytes());
            bytes.extend_from_slice(&stride.to_le_bytes());
        }
    }
    if let Some(sennit::Device::Cuda(ordinal)) = device {
        bytes.extend([u8::MAX].into_iter().chain(ordinal.to_le_bytes()));
    }
    Ok(Some(PyBytes::new(py, &bytes)))
}

/// The addresses of tensors that have [`layouts`].
#[pyfunction]
pub fn addresses<'py>(tensors: &Frame<'py>) -> Result<Bound<'py, PyBytes>> {
    let mut bytes = SmallVec::<[u8; 512]>::new();
    for tensor in tensors.iter().filter(|tensor| !tensor.is_none()) {
        let view = view_of(&tensor)?.ok_or_else(|| Error::wrong_type("a slot", &tensor, "a plain tensor"))?;
        bytes.extend_from_slice(&view.ptr().address().to_le_bytes());
    }
    Ok(PyBytes::new(tensors.py(), &bytes))
}

/// A view of whichever tensor is at one place of a frame.
#[pyclass(frozen, module = "sennit._native")]
pub struct Window {
    slot: usize,
    /// In elements, from that tensor's first.
    offset: usize,
    spec: TensorSpec,
    strides: SmallVec<[i64; 5]>,
}

/// `tensor` as a window on the one at `slot`, which starts at `address`. It is `None` if no operation could take it.
#[pyfunction]
pub fn window(slot: usize, address: u64, tensor: &Object<'_>) -> PyResult<Option<Window>> {
    Ok(view_of(tensor)?.and_then(|view| {
        let bytes = if view.shape().contains(&0) { 0 } else { view.ptr().address().checked_sub(address)? as usize };
        Some(Window { slot, offset: bytes / view.dtype().size(), spec: view.spec(), strides: view.strides().into() })
    }))
}

impl Window {
    #[inline]
    pub fn of<'a>(object: &'a Object<'_>) -> Option<&'a Self> {
        object.cast_exact::<Self>().ok().map(Bound::get)
    }

    pub fn base<'py>(&self, frame: &Frame<'py>) -> PyResult<Object<'py>> {
        frame.get_item(self.slot)
    }

    /// It fails unless the window lies within the frame's tensor.
    pub fn borrow<'py>(&self, frame: &Frame<'py>) -> Result<Borrowed<'py>> {
        let (base, dtype, shape) = (self.base(frame)?, self.spec.dtype(), self.spec.shape());
        let holds = |whole: &View<'_>| {
            whole.dtype() == dtype && self.offset + span(shape, &self.strides) <= span(whole.shape(), whole.strides())
        };
        let Some(whole) = view_of(&base)?.filter(holds) else {
            return Err(Error::value(format!("a recorded view, {:?}, does not fit its tensor", self.spec)));
        };
        let (device, ptr) = (whole.device(), whole.ptr().add_bytes(self.offset * dtype.size()));
        // SAFETY: the window lies between the first and the last element of the tensor, which owns the view.
        Ok(unsafe { Borrowed::of(View::from_raw(device, ptr, dtype, shape, Some(&self.strides))?, base) })
    }
}

#[pymethods]
impl Window {
    /// As a tensor of torch's that shares the memory. Autograd does not know it for a view, which halves the time.
    pub fn tensor<'py>(&self, frame: &Frame<'py>) -> PyResult<Object<'py>> {
        static REINTERPRET: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let (py, base) = (frame.py(), self.borrow(frame)?.owner().clone());
        let (shape, strides) = (PyTuple::new(py, self.spec.shape())?, PyTuple::new(py, &self.strides)?);
        REINTERPRET.import(py, "torch._C._dynamo.guards", "_reinterpret_tensor")?.call1((
            base,
            shape,
            strides,
            self.offset,
        ))
    }
}

/// A new row-major tensor with the shape and dtype of `like`, on the device of `beside`.
#[pyfunction]
pub fn allocate<'py>(like: &Window, beside: &Object<'py>, frame: &Frame<'py>) -> Result<(Object<'py>,)> {
    guard(|| Ok((Caller::within("beside", beside, Some(frame))?.new_tensor("a buffer", like.spec, None)?.0,)))
}

/// `out = alpha a b + beta out` on a GPU. Unlike torch, it has the library choose a kernel only once for each shape.
#[pyfunction]
pub fn multiply<'py>(
    py: Python<'py>,
    out: &Object<'py>,
    a: &Object<'py>,
    b: &Object<'py>,
    scales: (f32, f32),
    frame: Option<&Frame<'py>>,
) -> Result<()> {
    guard(|| {
        let caller = Caller::within("a", a, frame)?;
        let (mut out, a, b) = (caller.writable("out", out)?, caller.input("a", a)?, caller.input("b", b)?);
        let mut gemm = Gemm::new(&out.view_mut("out")?, [a.view(), b.view()], scales.into(), WORKSPACE_LIMIT)?;
        let (stream, mut workspace) = (caller.stream(), None);
        if let bytes @ 1.. = gemm.workspace_bytes(stream)? {
            let (_, memory) = caller.new_tensor("workspace", TensorSpec::new(DType::U8, &[bytes + 256])?, None)?;
            gemm.workspace = DevicePtr::new(workspace.insert(memory).view().ptr().address().next_multiple_of(256));
        }
        // SAFETY: the matrices passed their checks, and are held here with the workspace.
        Ok(py.detach(|| unsafe { gemm.run(stream) })?)
    })
}
