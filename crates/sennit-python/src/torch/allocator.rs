//! Torch's allocator without its dispatcher, through the functions that Inductor's generated code calls.
//!
//! They take half the time of `torch.empty`, which a decode step notices. They are private to torch, so a version that
//! lacks them only costs that time.

use std::sync::{LazyLock, Mutex, PoisonError};

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use sennit::{Device, TensorSpec};

/// A prime, since most sizes are multiples of a power of two.
const PLACES: usize = 61;

type Recent = Option<(TensorSpec, Py<PyTuple>)>;

pub struct Allocator {
    on_host: Py<PyAny>,
    /// It allocates on the current GPU, which the second function tells. A torch without CUDA lacks that.
    on_gpu: Option<(Py<PyAny>, Py<PyAny>)>,
    /// The arguments for recent specs, each at a hash of its shape and size. A model asks for the same few at every step.
    recent: Mutex<[Recent; PLACES]>,
}

impl Allocator {
    pub fn find(torch: &Bound<'_, PyModule>) -> PyResult<Self> {
        let core = torch.getattr("_C")?;
        let guards = core.getattr("_dynamo")?.getattr("guards")?;
        let on_gpu = guards.getattr_opt("_empty_strided_cuda")?.zip(core.getattr_opt("_cuda_getDevice")?);
        Ok(Self {
            on_host: guards.getattr("_empty_strided_cpu")?.unbind(),
            on_gpu: on_gpu.map(|(allocate, current)| (allocate.unbind(), current.unbind())),
            recent: Mutex::new([const { None }; PLACES]),
        })
    }

    /// What allocates on a device, or `None` for a GPU that is not the current one. It never fills, as torch would in
    /// deterministic mode.
    pub fn function(&self, py: Python<'_>, device: Device) -> PyResult<Option<&Py<PyAny>>> {
        Ok(match (device, &self.on_gpu) {
            (Device::Cpu, _) => Some(&self.on_host),
            (Device::Cuda(ordinal), Some((allocate, current))) => {
                static IS_ALONE: LazyLock<bool> = LazyLock::new(|| Device::gpus().is_ok_and(|gpus| gpus.len() == 1));
                (*IS_ALONE || current.call0(py)?.extract::<u32>(py)? == ordinal).then_some(allocate)
            }
            _ => None,
        })
    }

    /// That function's arguments for a row-major tensor. `dtype` is torch's name for the spec's.
    pub fn arguments<'py>(&self, spec: TensorSpec, dtype: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyTuple>> {
        // Making a tuple may run Python's collector, and so any code. The lock is not held for that.
        let recent = || self.recent.lock().unwrap_or_else(PoisonError::into_inner);
        let (py, shape) = (dtype.py(), spec.shape());
        let place =
            shape.iter().fold(spec.dtype().size(), |hash, &size| hash.wrapping_mul(31).wrapping_add(size)) % PLACES;
        if let Some((known, arguments)) = &recent()[place]
            && *known == spec
        {
            return Ok(arguments.bind(py).clone());
        }
        let strides = (0..shape.len()).map(|axis| shape[axis + 1..].iter().map(|&size| size.max(1)).product::<usize>());
        let arguments = (PyTuple::new(py, shape)?, PyTuple::new(py, strides)?, dtype).into_pyobject(py)?;
        recent()[place] = Some((spec, arguments.clone().unbind()));
        Ok(arguments)
    }
}
