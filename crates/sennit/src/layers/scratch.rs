//! The buffers in which a layer leaves each step's result.

use super::{FullAttentionConfig, LinearAttentionConfig};
use crate::decoder::checks;
use crate::op::check::{self, Named};
use crate::tensor::RawView;
use crate::{Choice, DType, DevicePtr, Result, TensorSpec, View, error::ensure};

/// What a layer's forward returns.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct LayerOutput<'a> {
    /// The scratch's `x_out`, `[T, E]`. The next layer may take it as its input, and overwrites it.
    pub x: View<'a>,
    /// The route that the mixer took.
    pub choice: Choice,
}

/// The per-call scratch buffers of the full-attention forward. After a call each holds the value given here.
///
/// They are row-major in the activations' dtype, and on a GPU aligned to 16 bytes. The struct owns nothing: fill it with
/// your own addresses, or take one from a [`Scratch`](super::Scratch).
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct FullAttentionScratch {
    /// `[T, E]`: `N(x, input_layernorm)`.
    pub x_norm: DevicePtr,
    /// `[T, H, 2D]`: `q_proj(x_norm)`. Query and gate alternate head by head.
    pub q_full: DevicePtr,
    /// `[T, H, D]`: `q_full[:, :, 0:D]`.
    pub q_split: DevicePtr,
    /// `[T, H, D]`: `q_full[:, :, D:2D]`.
    pub gate_split: DevicePtr,
    /// `[T, Hk, D]`: `k_proj(x_norm)`.
    pub k: DevicePtr,
    /// `[T, Hk, D]`: `v_proj(x_norm)`, which the cache keeps.
    pub v: DevicePtr,
    /// `[T, H, D]`: `N(q_split, q_norm)`, rotated.
    pub q_norm_out: DevicePtr,
    /// `[T, Hk, D]`: `N(k, k_norm)`, rotated, which the cache keeps.
    pub k_norm_out: DevicePtr,
    /// `[T, H, D]`: `q_norm_out`'s causal attention over the cache.
    pub attn_out: DevicePtr,
    /// `[T, H D]`: `attn_out sigmoid(gate_split)`.
    pub gated_attn: DevicePtr,
    /// `[T, E]`: `o_proj(gated_attn)`.
    pub o: DevicePtr,
    /// `[T, E]`: `x + o`.
    pub x_resid: DevicePtr,
    /// `[T, E]`: `N(x_resid, post_attention_layernorm)`.
    pub x_norm2: DevicePtr,
    /// `[T, I]`: `silu(gate_proj(x_norm2))`.
    pub gate_act: DevicePtr,
    /// `[T, I]`: `up_proj(x_norm2)`.
    pub up_act: DevicePtr,
    /// `[T, E]`: `x_resid + down_proj(gate_act up_act)`, the layer's output.
    pub x_out: DevicePtr,
}

impl FullAttentionScratch {
    /// Each buffer's name, shape and dtype for a call with `tokens` tokens, in the order of the fields.
    pub fn specs(
        config: &FullAttentionConfig,
        dtype: DType,
        tokens: usize,
    ) -> Result<[(&'static str, TensorSpec); 16]> {
        config.check()?;
        let (t, e, i) = (tokens, config.hidden_size, config.intermediate_size);
        let (h, hk, d) = (config.heads, config.key_value_heads, config.head_dim);
        let spec = spec_maker(dtype, tokens)?;
        Ok([
            ("x_norm", spec(&[t, e])?),
            ("q_full", spec(&[t, h, 2 * d])?),
            ("q_split", spec(&[t, h, d])?),
            ("gate_split", spec(&[t, h, d])?),
            ("k", spec(&[t, hk, d])?),
            ("v", spec(&[t, hk, d])?),
            ("q_norm_out", spec(&[t, h, d])?),
            ("k_norm_out", spec(&[t, hk, d])?),
            ("attn_out", spec(&[t, h, d])?),
            ("gated_attn", spec(&[t, h * d])?),
            ("o", spec(&[t, e])?),
            ("x_resid", spec(&[t, e])?),
            ("x_norm2", spec(&[t, e])?),
            ("gate_act", spec(&[t, i])?),
            ("up_act", spec(&[t, i])?),
            ("x_out", spec(&[t, e])?),
        ])
    }

    /// From addresses in the order of the fields.
    pub fn from_pointers(pointers: [DevicePtr; 16]) -> Self {
        let mut scratch = Self::default();
        scratch.fields().into_iter().zip(pointers).for_each(|(field, pointer)| *field = pointer);
        scratch
    }

    /// The addresses in the order of the fields.
    pub fn pointers(&self) -> [DevicePtr; 16] {
        { *self }.fields().map(|field| *field)
    }

    fn fields(&mut self) -> [&mut DevicePtr; 16] {
        [
            &mut self.x_norm,
            &mut self.q_full,
            &mut self.q_split,
            &mut self.gate_split,
            &mut self.k,
            &mut self.v,
            &mut self.q_norm_out,
            &mut self.k_norm_out,
            &mut self.attn_out,
            &mut self.gated_attn,
            &mut self.o,
            &mut self.x_resid,
            &mut self.x_norm2,
            &mut self.gate_act,
            &mut self.up_act,
            &mut self.x_out,
        ]
    }
}

/// The per-call scratch buffers of the linear-attention forward, under the rules of [`FullAttentionScratch`].
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct LinearAttentionScratch {
    /// `[T, E]`: `N(x, input_layernorm)`.
    pub x_norm: DevicePtr,
    /// `[T, C]`: `in_proj_qkv(x_norm)`, whose last rows the cache keeps.
    pub u: DevicePtr,
    /// `[T, Nv, V]`: `in_proj_z(x_norm)`.
    pub z: DevicePtr,
    /// `[T, Nv]`: `in_proj_a(x_norm)`, the decay's input.
    pub a: DevicePtr,
    /// `[T, Nv]`: `in_proj_b(x_norm)`, the step size's logit.
    pub b: DevicePtr,
    /// `[T, C]`: `silu(conv1d(u))`, which is q, k and v side by side.
    pub c: DevicePtr,
    /// `[T, Nv, V]`: `c`'s gated delta rule.
    pub y: DevicePtr,
    /// `[T, Nv V]`: `rms(y) norm silu(z)`, with the rms over each head.
    pub gated: DevicePtr,
    /// `[T, E]`: `out_proj(gated)`.
    pub o: DevicePtr,
    /// `[T, E]`: `x + o`.
    pub x_resid: DevicePtr,
    /// `[T, E]`: `N(x_resid, post_attention_layernorm)`.
    pub x_norm2: DevicePtr,
    /// `[T, I]`: `silu(gate_proj(x_norm2))`.
    pub gate_act: DevicePtr,
    /// `[T, I]`: `up_proj(x_norm2)`.
    pub up_act: DevicePtr,
    /// `[T, E]`: `x_resid + down_proj(gate_act up_act)`, the layer's output.
    pub x_out: DevicePtr,
}

impl LinearAttentionScratch {
    /// Each buffer's name, shape and dtype for a call with `tokens` tokens, in the order of the fields.
    pub fn specs(
        config: &LinearAttentionConfig,
        dtype: DType,
        tokens: usize,
    ) -> Result<[(&'static str, TensorSpec); 14]> {
        config.check()?;
        let (t, e, i) = (tokens, config.hidden_size, config.intermediate_size);
        let (c, n, v) = (config.channels(), config.value_heads, config.value_head_dim);
        let spec = spec_maker(dtype, tokens)?;
        Ok([
            ("x_norm", spec(&[t, e])?),
            ("u", spec(&[t, c])?),
            ("z", spec(&[t, n, v])?),
            ("a", spec(&[t, n])?),
            ("b", spec(&[t, n])?),
            ("c", spec(&[t, c])?),
            ("y", spec(&[t, n, v])?),
            ("gated", spec(&[t, n * v])?),
            ("o", spec(&[t, e])?),
            ("x_resid", spec(&[t, e])?),
            ("x_norm2", spec(&[t, e])?),
            ("gate_act", spec(&[t, i])?),
            ("up_act", spec(&[t, i])?),
            ("x_out", spec(&[t, e])?),
        ])
    }

    /// From addresses in the order of the fields.
    pub fn from_pointers(pointers: [DevicePtr; 14]) -> Self {
        let mut scratch = Self::default();
        scratch.fields().into_iter().zip(pointers).for_each(|(field, pointer)| *field = pointer);
        scratch
    }

    /// The addresses in the order of the fields.
    pub fn pointers(&self) -> [DevicePtr; 14] {
        { *self }.fields().map(|field| *field)
    }

    fn fields(&mut self) -> [&mut DevicePtr; 14] {
        [
            &mut self.x_norm,
            &mut self.u,
            &mut self.z,
            &mut self.a,
            &mut self.b,
            &mut self.c,
            &mut self.y,
            &mut self.gated,
            &mut self.o,
            &mut self.x_resid,
            &mut self.x_norm2,
            &mut self.gate_act,
            &mut self.up_act,
            &mut self.x_out,
        ]
    }
}

fn spec_maker(dtype: DType, tokens: usize) -> Result<impl Fn(&[usize]) -> Result<TensorSpec>> {
    checks::dtype("the scratch", dtype)?;
    checks::tokens(tokens)?;
    Ok(move |shape: &[usize]| TensorSpec::new(dtype, shape))
}

/// The buffers of a scratch struct, of which the last is `x_out`.
///
/// They and what else is `written` overlap nothing, except that `x_out` may be x.
pub(super) fn buffers<const N: usize>(
    specs: [(&'static str, TensorSpec); N],
    pointers: [DevicePtr; N],
    x: &RawView,
    written: &[Named<'_>],
    read: &[Named<'_>],
) -> Result<[RawView; N]> {
    let views: [_; N] = std::array::from_fn(|i| RawView::dense(x.device, pointers[i], specs[i].1));
    for ((name, spec), view) in specs.iter().zip(&views).filter(|((_, spec), _)| spec.elements() > 0) {
        ensure!(view.ptr != DevicePtr::NULL, "the scratch's {name} is null: expected room for {spec:?}");
        checks::aligned(name, view, *spec)?;
    }
    let named: [Named<'_>; N] = std::array::from_fn(|i| (specs[i].0, Some(&views[i])));
    let x_alone = [("x", Some(x).filter(|x| x.ptr != pointers[N - 1]))];
    check::writable(&named, &[&x_alone, read], x.device)?;
    check::writable(written, &[&named, &x_alone, read], x.device)?;
    Ok(views)
}
