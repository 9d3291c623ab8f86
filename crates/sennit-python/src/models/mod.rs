//! A whole model, its sequences and its layers. Python's classes for them are in `sennit.models`.

pub mod batch;
mod layer;
pub mod sequence;
pub mod text;

use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use sennit::models::{self, Batch, BatchOptions, Qwen35, Sequence};
use sennit::{DType, Device, Stream};

use crate::caller::{Caller, Object};
use crate::dlpack::DTYPES;
use crate::error::{Error, Result, guard};
use crate::mode;
use batch::{Completions, ModelBatch, Sampling};
use sequence::ModelSequence;

/// The name, dtype and shape of a tensor for Python to allocate.
type Described = (&'static str, &'static str, Vec<usize>);

/// Its work goes on the device's default stream. The second field is there if it was loaded with its layers.
#[pyclass(frozen, module = "sennit._native")]
pub struct Model(models::Model, Option<Qwen35>);

fn dtype_named(name: &str) -> Result<DType> {
    let found = DTYPES.into_iter().map(|(dtype, _)| dtype).find(|dtype| dtype.name() == name);
    found.ok_or_else(|| Error::value(format!("dtype is {name}: expected bfloat16, float16 or float32")))
}

/// Caches keep the mode in which they were made, so those from outside it cannot serve in it.
fn check_mode(py: Python<'_>, owner: &models::Model, name: &str) -> Result<()> {
    if owner.stream().is_batch_invariant() || !mode::is_on(py)? {
        return Ok(());
    }
    let message = format!("sennit.batch_invariant() cannot give equal bits: the {name} was made outside the block");
    Err(sennit::Error::NotImplemented(message).into())
}

impl Model {
    fn in_mode(&self, py: Python<'_>) -> Result<models::Model> {
        Ok(self.0.batch_invariant(mode::is_on(py)?))
    }

    fn layers(&self) -> Result<&Qwen35> {
        self.1.as_ref().ok_or_else(|| Error::value("the model was not loaded as Qwen35".into()))
    }
}

#[pymethods]
impl Model {
    /// `gpu` is an ordinal, or `None` for the CPU.
    #[new]
    fn new(py: Python<'_>, folder: PathBuf, gpu: Option<u32>, dtype: Option<&str>, with_layers: bool) -> Result<Self> {
        let (device, dtype) = (gpu.map_or(Device::Cpu, Device::Cuda), dtype.map(dtype_named).transpose()?);
        let load = |stream: Stream| match with_layers {
            true => {
                Qwen35::load(&stream, folder, dtype).map(|layers| Self(models::Model::clone(&layers), Some(layers)))
            }
            false => models::Model::load(&stream, folder, dtype).map(|model| Self(model, None)),
        };
        guard(|| Ok(py.detach(|| Stream::new(device).and_then(load))?))
    }

    /// The folder's model with copies of tensors, on the device of the first and in its dtype.
    #[staticmethod]
    fn with_tensors(folder: PathBuf, first: Object<'_>, tensors: Vec<(String, Object<'_>)>) -> Result<Self> {
        guard(|| {
            let caller = Caller::of("first", &first)?;
            let (dtype, stream) =
                (caller.input("first", &first)?.view().dtype(), Stream::new(caller.stream().device())?);
            let held = tensors.iter().map(|(key, tensor)| caller.input(key, tensor)).collect::<Result<Vec<_>>>()?;
            let views = Vec::from_iter(tensors.iter().zip(&held).map(|((key, _), held)| (key.as_str(), held.view())));
            stream.wait_for(caller.stream())?;
            Ok(Self(models::Model::with_tensors(&stream, &folder, dtype, &views)?, None))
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
        fields.set_item("model_type", config.model_type)?;
        fields.set_item("vocab_size", config.vocab_size)?;
        fields.set_item("hidden_size", config.hidden_size)?;
        fields.set_item("layer_types", &config.layer_types)?;
        fields.set_item("eos_token_ids", &config.eos_token_ids)?;
        Ok(fields)
    }

    fn sequence(&self, py: Python<'_>, capacity: usize, piece_tokens: Option<usize>) -> Result<ModelSequence> {
        let (model, piece_tokens) = (self.in_mode(py)?, piece_tokens.unwrap_or(models::Model::PIECE_TOKENS));
        guard(|| Ok(ModelSequence::new(py.detach(|| Sequence::new(&model, capacity, piece_tokens))?)))
    }

    fn sampling(&self) -> Result<Sampling> {
        Ok(self.0.sampling()?.into())
    }

    fn capacity_for(&self, prompt_tokens: usize, max_new_tokens: usize) -> Result<usize> {
        Ok(self.0.capacity_for(prompt_tokens, max_new_tokens)?)
    }

    fn check_stop(&self, stop: Vec<u32>) -> Result<()> {
        Ok(self.0.check_stop(&stop)?)
    }

    /// `limits` are the total tokens and those of a piece.
    fn batch(&self, py: Python<'_>, rows: usize, capacity: usize, limits: [Option<usize>; 2]) -> Result<ModelBatch> {
        let (model, mut options) = (self.in_mode(py)?, BatchOptions::default());
        [options.total_tokens, options.piece_tokens] = limits;
        guard(|| Ok(ModelBatch(py.detach(|| Batch::new(&model, rows, capacity, &options))?)))
    }

    fn generate_batch(
        &self,
        py: Python<'_>,
        prompts: Vec<Vec<u32>>,
        max_new_tokens: usize,
        sampling: Sampling,
        stop: Vec<u32>,
    ) -> Result<Completions> {
        guard(|| batch::generate(py, &self.in_mode(py)?, &prompts, (max_new_tokens, sampling, &stop)))
    }

    fn cache_specs(&self, index: usize, capacity: usize) -> Result<[Described; 2]> {
        let specs = self.layers()?.cache_specs(index, capacity)?;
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
        guard(|| layer::run(self.layers()?, index, x, &cache, past))
    }
}
