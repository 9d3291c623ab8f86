//! Reads a decoder from nested dicts.

use std::cell::RefCell;

use pyo3::intern;
use pyo3::prelude::*;
use sennit::View;
use sennit::decoder::*;

use crate::caller::{Caller, Object};
use crate::error::{Error, Result};

/// A struct whose every field is read from the item of its name, by the method that follows it.
macro_rules! read {
    ($reader:ident, $dict:ident, $($kind:ident)::+ { $($field:ident: $method:ident $(? $optional:tt)?),* $(,)? }) => {
        $($kind)::+ { $($field: read!(@field $reader, $dict.get_item(intern!($dict.py(), stringify!($field)))?, $method $($optional)?)),* }
    };
    (@field $reader:ident, $item:expr, $method:ident) => { $reader.$method(&$item)? };
    (@field $reader:ident, $item:expr, $method:ident None) => {
        Some($item).filter(|item| !item.is_none()).map(|item| $reader.$method(&item)).transpose()?
    };
}

pub(super) struct Reader<'py> {
    caller: Caller<'py>,
    owners: RefCell<Vec<Py<PyAny>>>,
}

impl<'py> Reader<'py> {
    pub fn new(caller: Caller<'py>) -> Self {
        Self { caller, owners: RefCell::default() }
    }

    /// They must outlive all that was read.
    pub fn into_owners(self) -> Vec<Py<PyAny>> {
        self.owners.into_inner()
    }

    pub fn decoder(&self, d: &Object<'py>) -> Result<Decoder<'static>> {
        let blocks = d.get_item("blocks")?.try_iter()?.map(|block| self.block(&block?)).collect::<Result<_>>()?;
        let (norm, head) = (self.norm(&d.get_item("norm")?)?, self.linear(&d.get_item("head")?)?);
        Ok(Decoder::new(self.tensor(&d.get_item("embedding")?)?, blocks, norm, head)?)
    }

    fn block(&self, d: &Object<'py>) -> Result<Block<'static>> {
        Ok(read!(self, d, Block { norm: norm, mixer: mixer }))
    }

    fn mixer(&self, d: &Object<'py>) -> Result<Mixer<'static>> {
        Ok(match self.value::<String>(&d.get_item("kind")?)?.as_str() {
            "attention" => Mixer::Attention(read!(self, d, Attention {
                q: linear, k: linear, v: linear, o: linear, head_dim: value, gated: value,
                q_norm: norm ? None, k_norm: norm ? None, rotary: rotary ? None, scale: value,
            })),
            "gated_delta" => Mixer::GatedDelta(read!(
                self,
                d,
                GatedDelta {
                    projections: delta_projections,
                    conv: convolution,
                    a_log: tensor,
                    dt_bias: tensor,
                    norm: norm,
                    out: linear,
                    key_heads: value,
                    key_dim: value,
                }
            )),
            "latent_attention" => Mixer::LatentAttention(read!(self, d, LatentAttention {
                q_down: normed_linear ? None, q: linear, kv_down: linear, kv_norm: norm, kv_up: linear, o: linear,
                heads: value, scale: value,
            })),
            "kda" => Mixer::Kda(read!(
                self,
                d,
                Kda {
                    q: linear,
                    k: linear,
                    v: linear,
                    conv: convolution,
                    decay: chain,
                    a_log: tensor,
                    dt_bias: tensor,
                    beta: linear,
                    gate: chain,
                    norm: norm,
                    out: linear,
                }
            )),
            "mamba2" => Mixer::Mamba2(read!(
                self,
                d,
                Mamba2 {
                    in_proj: linear,
                    conv: convolution,
                    a_log: tensor,
                    dt_bias: tensor,
                    d: tensor,
                    norm: norm,
                    out: linear,
                    groups: value,
                    dt_limit: value,
                }
            )),
            "experts" => Mixer::Experts(read!(self, d, Experts {
                router: router, up: tensor, down: tensor, shared: mlp ? None, shared_gate: linear ? None,
                latent: chain ? None,
            })),
            "mlp" => Mixer::Mlp(self.mlp(d)?),
            other => return Err(Error::value(format!("there is no mixer {other}"))),
        })
    }

    fn delta_projections(&self, d: &Object<'py>) -> Result<DeltaProjections<'static>> {
        Ok(match d.contains("qkvz")? {
            true => read!(self, d, DeltaProjections::Interleaved { qkvz: linear, ba: linear }),
            false => read!(self, d, DeltaProjections::Separate { qkv: linear, z: linear, a: linear, b: linear }),
        })
    }

    fn mlp(&self, d: &Object<'py>) -> Result<Mlp<'static>> {
        Ok(read!(self, d, Mlp { gate: linear ? None, up: linear, down: linear }))
    }

    fn router(&self, d: &Object<'py>) -> Result<Router<'static>> {
        Ok(read!(self, d, Router {
            weight: tensor, bias: tensor ? None, top_k: value, sigmoid: value, groups: value, top_groups: value,
            normalize: value, scale: value,
        }))
    }

    fn chain(&self, pair: &Object<'py>) -> Result<[Linear<'static>; 2]> {
        Ok([self.linear(&pair.get_item(0)?)?, self.linear(&pair.get_item(1)?)?])
    }

    fn normed_linear(&self, pair: &Object<'py>) -> Result<(Linear<'static>, Norm<'static>)> {
        Ok((self.linear(&pair.get_item(0)?)?, self.norm(&pair.get_item(1)?)?))
    }

    fn linear(&self, d: &Object<'py>) -> Result<Linear<'static>> {
        Ok(read!(self, d, Linear { weight: tensor, bias: tensor ? None, lora: lora ? None }))
    }

    fn lora(&self, d: &Object<'py>) -> Result<Lora<'static>> {
        Ok(read!(self, d, Lora { a: tensor, b: tensor, scale: value }))
    }

    fn norm(&self, d: &Object<'py>) -> Result<Norm<'static>> {
        Ok(read!(self, d, Norm { weight: tensor, eps: value, zero_centered: value }))
    }

    fn rotary(&self, d: &Object<'py>) -> Result<Rotary<'static>> {
        Ok(read!(self, d, Rotary { inv_freq: tensor, scale: value }))
    }

    fn convolution(&self, d: &Object<'py>) -> Result<Convolution<'static>> {
        Ok(read!(self, d, Convolution { weight: tensor, bias: tensor ? None }))
    }

    fn value<T: FromPyObjectOwned<'py>>(&self, object: &Object<'py>) -> Result<T> {
        Ok(object.extract::<T>().map_err(Into::<PyErr>::into)?)
    }

    fn tensor(&self, object: &Object<'py>) -> Result<View<'static>> {
        let borrowed = self.caller.input("a weight", object)?;
        // The parameter itself would let its memory go if its `data` were assigned.
        let storage = object.call_method0(intern!(object.py(), "untyped_storage"))?;
        self.owners.borrow_mut().extend([storage.unbind(), borrowed.owner().clone().unbind()]);
        // SAFETY: the owners are kept.
        Ok(unsafe { std::mem::transmute::<View<'_>, View<'static>>(borrowed.view()) })
    }
}
