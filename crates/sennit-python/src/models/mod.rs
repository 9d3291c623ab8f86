//! A whole model, its sequences and its layers. Python's classes for them are in `sennit.models`.

mod layer;
pub mod sequence;
pub mod text;

use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use sennit::models::{Qwen35, Sequence};
use sennit::{Device, Stream};

use crate::caller::Object;
use crate::dlpack::DTYPES;
use crate::error::{Error, Result, guard};
use sequence::ModelSequence;

/// The name, dtype and shape of a tensor for Python to allocate.
type Described = (&'static str, &'static str, Vec<usize>);

/// Its work goes on the device's default stream.
#[pyclass(frozen, module = "sennit._native")]
pub struct Model(Qwen35);

#[pymethods]
impl Model {
    /// `gpu` is an ordinal, or `None` for the CPU.
    #[new]
    fn new(py: Python<'_>, folder: PathBuf, gpu: Option<u32>, dtype: Option<&str>) -> Result<Self> {
        guard(|| {
            let named = |name| {
                let found = DTYPES.into_iter().map(|(dtype, _)| dtype).find(|dtype| dtype.name() == name);
                found.ok_or_else(|| Error::value(format!("dtype is {name}: expected bfloat16, float16 or float32")))
            };
            let (device, dtype) = (gpu.map_or(Device::Cpu, Device::Cuda), dtype.map(named).transpose()?);
            Ok(Self(py.detach(|| Qwen35::load(&Stream::new(device)?, folder, dtype))?))
        })
    }

    #[getter]
    fn dtype(&self) -> &'static str {
        self.0.dtype().name()
    }

    #[getter]
    fn weight_bytes(&self) -> usize {
        self.0.weight_bytes()
    }

    /// The fields of `sennit.models.Config`.
    fn config<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let (config, fields) = (self.0.config(), PyDict::new(py));
        let layer_types: Vec<_> = config.layer_types.iter().map(|kind| kind.name()).collect();
        fields.set_item("vocab_size", config.vocab_size)?;
        fields.set_item("hidden_size", config.hidden_size)?;
        fields.set_item("layer_types", layer_types)?;
        fields.set_item("eos_token_ids", &config.eos_token_ids)?;
        Ok(fields)
    }

    fn sequence(&self, py: Python<'_>, capacity: usize, piece_tokens: Option<usize>) -> Result<ModelSequence> {
        let piece_tokens = piece_tokens.unwrap_or(Qwen35::PIECE_TOKENS);
        guard(|| Ok(ModelSequence::new(py.detach(|| Sequence::new(&self.0, capacity, piece_tokens))?)))
    }

    fn cache_specs(&self, index: usize, capacity: usize) -> Result<[Described; 2]> {
        let specs = self.0.cache_specs(index, capacity)?;
        Ok(specs.map(|(name, spec)| (name, spec.dtype().name(), spec.shape().to_vec())))
    }

    /// Runs a layer on torch's stream, and returns its scratch buffers by name.
    fn run_layer<'py>(
        &self,
        index: usize,
        x: &Object<'py>,
        cache: [Object<'py>; 2],
        past: usize,
    ) -> Result<Bound<'py, PyDict>> {
        guard(|| layer::run(&self.0, index, x, &cache, past))
    }
}
