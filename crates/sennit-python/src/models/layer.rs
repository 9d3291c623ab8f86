//! One decoder layer, with the caller's tensors as its scratch buffers.

use pyo3::prelude::*;
use pyo3::types::PyDict;
use sennit::TensorSpec;
use sennit::layers::{FullAttentionCache, FullAttentionScratch, LinearAttentionCache, LinearAttentionScratch, Past};
use sennit::models::{Layer, Qwen35};

use crate::caller::{Caller, Object};
use crate::error::{Error, Result};
use crate::trace;

pub(super) fn run<'py>(
    model: &Qwen35,
    index: usize,
    x: &Object<'py>,
    cache: &[Object<'py>; 2],
    past: usize,
) -> Result<Bound<'py, PyDict>> {
    let (py, caller, buffers) = (x.py(), Caller::of("x", x)?, PyDict::new(x.py()));
    let (x, stream, config, dtype) = (caller.input("x", x)?, caller.stream(), model.config(), model.dtype());
    let (x, device) = (x.view(), model.stream().device());
    if x.device() != device {
        return Err(Error::value(format!("x is on {}, but the model is on {device}", x.device())));
    }
    let tokens = x.shape().first().copied().unwrap_or(0);
    let [mut first, mut second] = [caller.writable("cache", &cache[0])?, caller.writable("cache", &cache[1])?];
    let (first, second) = (first.view_mut("cache")?, second.view_mut("cache")?);
    let choice = match model.layer(index)? {
        Layer::FullAttention(layer) => {
            let specs = FullAttentionScratch::specs(&config.full_attention, dtype, tokens)?;
            let scratch = FullAttentionScratch::from_pointers(allocate(&caller, specs, &buffers)?);
            let mut cache = FullAttentionCache { keys: first, values: second };
            // SAFETY: the buffers are new, have the sizes that the layer asks for, and are kept in `buffers`.
            py.detach(|| unsafe { layer.forward(stream, x, &mut cache, Past::Host(past), &scratch, None) })?.choice
        }
        Layer::LinearAttention(layer) => {
            let specs = LinearAttentionScratch::specs(&config.linear_attention, dtype, tokens)?;
            let scratch = LinearAttentionScratch::from_pointers(allocate(&caller, specs, &buffers)?);
            let mut cache = LinearAttentionCache { state: first, conv: second };
            // SAFETY: likewise.
            py.detach(|| unsafe { layer.forward(stream, x, &mut cache, &scratch, None) })?.choice
        }
    };
    cache.iter().try_for_each(|tensor| caller.mark_written(tensor))?;
    // The weights are freed in the order of the model's stream.
    model.stream().wait_for(stream)?;
    trace::report(py, choice)?;
    Ok(buffers)
}

fn allocate<'py, const N: usize>(
    caller: &Caller<'py>,
    specs: [(&'static str, TensorSpec); N],
    buffers: &Bound<'py, PyDict>,
) -> Result<[sennit::DevicePtr; N]> {
    let mut pointers = [sennit::DevicePtr::NULL; N];
    for (pointer, (name, spec)) in pointers.iter_mut().zip(specs) {
        let (tensor, memory) = caller.new_tensor(name, spec, None)?;
        *pointer = memory.view().ptr();
        buffers.set_item(name, tensor)?;
    }
    Ok(pointers)
}
