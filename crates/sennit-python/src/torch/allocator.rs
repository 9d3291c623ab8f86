//! Torch's allocator without its dispatcher, through the functions that Inductor's generated code calls.
//!
//! They take half the time of `torch.empty`, which a decode step notices. They are private to torch, so a version that
//! lacks them only costs that time.

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use sennit::Device;

pub struct Allocator {
    on_host: Py<PyAny>,
    /// It allocates on the current GPU, which the second function tells. A torch without CUDA lacks that.
    on_gpu: Option<(Py<PyAny>, Py<PyAny>)>,
}

impl Allocator {
    pub fn find(torch: &Bound<'_, PyModule>) -> PyResult<Self> {
        let core = torch.getattr("_C")?;
        let guards = core.getattr("_dynamo")?.getattr("guards")?;
        let on_gpu = guards.getattr_opt("_empty_strided_cuda")?.zip(core.getattr_opt("_cuda_getDevice")?);
        Ok(Self {
            on_host: guards.getattr("_empty_strided_cpu")?.unbind(),
            on_gpu: on_gpu.map(|(allocate, current)| (allocate.unbind(), current.unbind())),
        })
    }

    /// A row-major tensor, or `None` where the GPU is not the current one. It is never filled, as in deterministic mode.
    pub fn empty<'py>(
        &self,
        shape: &[usize],
        dtype: &Bound<'py, PyAny>,
        device: Device,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let py = dtype.py();
        let allocate = match (device, &self.on_gpu) {
            (Device::Cpu, _) => &self.on_host,
            (Device::Cuda(ordinal), Some((allocate, current))) if current.call0(py)?.extract::<u32>(py)? == ordinal => {
                allocate
            }
            _ => return Ok(None),
        };
        let strides = (0..shape.len()).map(|axis| shape[axis + 1..].iter().map(|&size| size.max(1)).product::<usize>());
        allocate.bind(py).call1((PyTuple::new(py, shape)?, PyTuple::new(py, strides)?, dtype)).map(Some)
    }
}
