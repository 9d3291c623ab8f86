//! The tuples in which Python passes attention's tensors and options. `_attention.py` gives their order.

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use sennit::ops::attention::{Inputs, Options, Packing, Plan};
use sennit::{FlashAttention, Route, Stream};

use crate::caller::{Caller, Object};
use crate::dlpack::Borrowed;
use crate::error::{Error, Result};
use crate::options::read;

/// The borrowed inputs of a call without a cache.
pub struct Tensors<'py> {
    pub q: Borrowed<'py>,
    pub k: Borrowed<'py>,
    pub v: Borrowed<'py>,
    offsets: Option<[Borrowed<'py>; 2]>,
}

impl<'py> Tensors<'py> {
    /// q, k and v, and for a packed batch the two offsets.
    pub fn borrow(tuple: &Bound<'py, PyTuple>) -> Result<(Caller<'py>, Self)> {
        let caller = Caller::of("q", &*tuple.get_borrowed_item(0)?)?;
        let input = |index, name| caller.input(name, &*tuple.get_borrowed_item(index)?);
        let (q, k, v) = (input(0, "q")?, input(1, "k")?, input(2, "v")?);
        let offsets = if tuple.len() > 3 { Some([input(3, "cu_seqlens_q")?, input(4, "cu_seqlens_k")?]) } else { None };
        Ok((caller, Self { q, k, v, offsets }))
    }

    /// The options of `FlashAttention` are its fields, and it always chooses its own route.
    pub fn plan<'a>(
        &'a self,
        op: &str,
        stream: &'a Stream,
        tuple: &Bound<'_, PyTuple>,
        route: Option<Route>,
    ) -> Result<Plan<'a>> {
        let (q, k, v) = (self.q.view(), self.k.view(), self.v.view());
        if op.starts_with("FlashAttention") {
            return Ok(layer(tuple)?.plan(stream, q, k, v)?);
        }
        let mut options = options(tuple)?;
        options.deterministic = tuple.get_borrowed_item(4)?.is_truthy()?;
        options.route = route;
        let mut inputs = Inputs::new(q, k, v);
        if let Some([of_q, of_k]) = &self.offsets {
            let longest = |index, name| count(name, &*tuple.get_borrowed_item(index)?);
            let (queries, keys) = (longest(5, "max_seqlen_q")?, longest(6, "max_seqlen_k")?);
            inputs.packing = Some(Packing::new(of_q.view(), of_k.view(), queries, keys));
        }
        Ok(Plan::new(stream, &inputs, &options)?)
    }
}

/// From dim, num_heads and causal.
pub fn layer(tuple: &Bound<'_, PyTuple>) -> Result<FlashAttention> {
    let size = |index, name| count(name, &*tuple.get_borrowed_item(index)?);
    Ok(FlashAttention::new(size(0, "dim")?, size(1, "num_heads")?, tuple.get_borrowed_item(2)?.is_truthy()?)?)
}

/// From softmax_scale, causal, window_size and softcap.
pub fn options(tuple: &Bound<'_, PyTuple>) -> Result<Options> {
    let item = |index| tuple.get_borrowed_item(index);
    let mut options = Options::default();
    options.softmax_scale = read("softmax_scale", &*item(0)?, "a number or None")?;
    options.causal = item(1)?.is_truthy()?;
    let window: [i64; 2] = read("window_size", &*item(2)?, "two integers, (left, right)")?;
    [options.window_left, options.window_right] = window.map(|side| side.try_into().ok());
    let softcap: f32 = read("softcap", &*item(3)?, "a number")?;
    options.softcap = if softcap <= 0.0 { None } else { Some(softcap) };
    Ok(options)
}

/// Anything that converts to an index, as the maximum of a tensor of lengths does.
pub fn count(name: &str, object: &Object<'_>) -> Result<usize> {
    let value: i64 = object.extract().map_err(|_| Error::wrong_type(name, object, "an integer of 64 bits"))?;
    value.try_into().map_err(|_| Error::value(format!("{name} is {value}: expected 0 or more")))
}
