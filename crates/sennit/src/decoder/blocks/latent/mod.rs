//! Latent attention without positions.
//!
//! A head's key and value are projections of one latent, so the projections move to the other side of the attention:
//! the query goes through the key's, all heads attend to the latents themselves, and the result goes through the value's.

mod cpu;
mod gpu;

use std::ops::Range;

use super::Mix;
use super::attention::attend;
use super::delta::in_heads;
use crate::decoder::parts::leading;
use crate::decoder::{CacheKind, Input, Linear, Norm, Pass, Setting, checks};
use crate::kernels::decoder::latent::MOST_RANK;
use crate::tensor::RawView;
use crate::{DType, Error, Result, Route, TensorSpec, error::ensure};

/// Causal attention in H heads. A key is D features of the head's own and S that all heads share, and a value has V. Each
/// of the three is a multiple of 8 up to 256.
///
/// Its caches are the normed `latents`, `[1, R]`, and the `shared_keys`, `[1, S]`. They are what transformers keeps as
/// the layer's keys and values.
#[derive(Debug, Clone, Copy)]
pub struct LatentAttention<'a> {
    /// `[Rq, E]` and its norm, if the queries have a latent too.
    pub q_down: Option<(Linear<'a>, Norm<'a>)>,
    /// `[H (D + S), Rq]`, or `[H (D + S), E]`.
    pub q: Linear<'a>,
    /// `[R + S, E]`: the latent, and then the shared key.
    pub kv_down: Linear<'a>,
    /// `[R]`, where R is a multiple of 8 up to [`Self::MAX_RANK`].
    pub kv_norm: Norm<'a>,
    /// `[H (D + V), R]`: each head's key, and then its value. It has no bias.
    pub kv_up: Linear<'a>,
    /// `[E, H V]`.
    pub o: Linear<'a>,
    /// H.
    pub heads: usize,
    /// Multiplies the scores. `None` means `(D + S)^-0.5`.
    pub scale: Option<f32>,
}

/// `x weight^T` for each head, where x is `[H, T, depth]` and the weight `[H, rows, depth]`, with any strides and dtypes.
#[derive(Clone, Copy)]
struct Term {
    x: RawView,
    weight: RawView,
}

/// The two parts of the queries, `[T, H, ..]`, and the pools of the keys' two parts.
struct Attending {
    queries: [RawView; 2],
    keys: [RawView; 2],
    scale: f32,
    /// `[T, H, R]`.
    out: RawView,
}

impl Mix for LatentAttention<'_> {
    fn check(&self, model: &Setting) -> Result<()> {
        checks::groups(("heads", self.heads), ("1", 1))?;
        let ([rank, shared, own, value], heads) = (self.sizes(), self.heads);
        if !(1..=Self::MAX_RANK).contains(&rank) || !rank.is_multiple_of(8) {
            let message = format!("the latent has {rank} features: expected a multiple of 8 up to {}", Self::MAX_RANK);
            return Err(Error::NotImplemented(message));
        }
        checks::head_size("the size of the shared key", shared)?;
        checks::head_size("the size of a head's own key", own)?;
        checks::head_size("the size of a value", value)?;
        if let Some((down, norm)) = &self.q_down {
            down.check("q_down", model, down.rows(), model.hidden)?;
            norm.check("the queries' norm", model, down.rows())?;
        }
        self.q.check("q", model, heads * (own + shared), self.q_down.map_or(model.hidden, |(down, _)| down.rows()))?;
        self.kv_down.check("kv_down", model, rank + shared, model.hidden)?;
        self.kv_norm.check("kv_norm", model, rank)?;
        self.kv_up.check("kv_up", model, heads * (own + value), rank)?;
        ensure!(self.kv_up.bias.is_none(), "kv_up has a bias: expected none");
        ensure!(self.scale.is_none_or(f32::is_finite), "scale is {:?}: expected a finite number", self.scale);
        self.o.check("o", model, model.hidden, heads * value)
    }

    fn caches(&self, dtype: DType) -> Vec<(&'static str, CacheKind, TensorSpec)> {
        let [rank, shared, ..] = self.sizes();
        let entry = |(name, size)| (name, CacheKind::Keys, TensorSpec::of(dtype, &[1, size]));
        [("latents", rank), ("shared_keys", shared)].map(entry).into()
    }

    fn invariant_caches(&self, dtype: DType) -> Vec<(&'static str, CacheKind, TensorSpec)> {
        let [_, shared, own, value] = self.sizes();
        let entry = |(name, size)| (name, CacheKind::Keys, TensorSpec::of(dtype, &[self.heads, size]));
        [("expanded_keys", own + shared), ("expanded_values", value)].map(entry).into()
    }

    unsafe fn run(&self, pass: &mut Pass<'_>, norm: &Norm<'_>, caches: &[RawView]) -> Result<()> {
        let [rank, shared, own, value] = self.sizes();
        // SAFETY: the caller's promises.
        unsafe {
            let first = self.q_down.as_ref().map_or(&self.q, |(down, _)| down);
            let [mut q, kv] = pass.project(Input::Stream(norm), [first, &self.kv_down])?;
            if let Some((_, norm)) = &self.q_down {
                [q] = pass.project(Input::Normed(q, norm), [&self.q])?;
            }
            let latents = pass.materialize(Input::Normed(kv.narrowed(1, 0..rank), &self.kv_norm))?;
            pass.store_keys(in_heads(latents, 1), caches[0])?;
            pass.store_keys(in_heads(kv.narrowed(1, rank..rank + shared), 1), caches[1])?;

            let q = in_heads(q, self.heads);
            if pass.is_invariant() {
                return self.run_expanded(
                    pass,
                    [q, latents, kv.narrowed(1, rank..rank + shared)],
                    [caches[2], caches[3]],
                );
            }
            let absorbed = self.through(pass, q.narrowed(2, 0..own), 0..own, true)?;
            let attending = Attending {
                queries: [absorbed, q.narrowed(2, own..own + shared)],
                keys: [caches[0], caches[1]],
                scale: self.scale.unwrap_or(((own + shared) as f32).sqrt().recip()),
                out: pass.take(absorbed.spec()),
            };
            match pass.route {
                Route::Cpu => cpu::attend(pass, &attending),
                _ => gpu::attend(pass, &attending),
            }?;
            let values = self.through(pass, attending.out, own..own + value, false)?;
            pass.add(values.reshaped(&[pass.tokens, self.heads * value]), &self.o)
        }
    }
}

impl LatentAttention<'_> {
    /// The largest R.
    pub const MAX_RANK: usize = MOST_RANK as usize;

    /// R, S, D and V.
    fn sizes(&self) -> [usize; 4] {
        let rank = leading(&self.kv_norm.weight);
        let shared = self.kv_down.rows().saturating_sub(rank);
        let own = (self.q.rows() / self.heads).saturating_sub(shared);
        [rank, shared, own, (self.kv_up.rows() / self.heads).saturating_sub(own)]
    }

    /// Plain attention to each head's own keys and values, as in the training forward.
    unsafe fn run_expanded(
        &self,
        pass: &mut Pass<'_>,
        [q, latents, common]: [RawView; 3],
        caches: [RawView; 2],
    ) -> Result<()> {
        let ([_, shared, own, value], heads, tokens) = (self.sizes(), self.heads, pass.tokens);
        let (k, out) = (pass.take(q.spec()), pass.rows(heads * value));
        let for_all = TensorSpec::of(pass.dtype, &[tokens, heads, shared]);
        let common = RawView::strided(common.device, common.ptr, for_all, &[common.strides()[0], 0, 1])?;
        // SAFETY: the caller's promises.
        unsafe {
            let wide = in_heads(pass.project(Input::Rows(latents), [&self.kv_up])?[0], heads);
            pass.copy(wide.narrowed(2, 0..own), k.narrowed(2, 0..own))?;
            pass.copy(common, k.narrowed(2, own..own + shared))?;
            attend(pass, [q, k, wide.narrowed(2, own..own + value), in_heads(out, heads)], caches, self.scale)?;
            pass.add(out, &self.o)
        }
    }

    /// Takes x, `[T, H, ..]`, through some of each head's rows of `kv_up`, or `backwards` through their transpose.
    unsafe fn through(&self, pass: &mut Pass<'_>, x: RawView, rows: Range<usize>, backwards: bool) -> Result<RawView> {
        let heads = self.heads;
        let turned = |view: RawView| if backwards { view.transposed() } else { view };
        let own = |matrix: RawView| {
            let &[all, columns] = matrix.shape() else { unreachable!("the weights were checked") };
            turned(matrix.reshaped(&[heads, all / heads, columns]).narrowed(1, rows.clone()))
        };
        let x = x.with_axes_exchanged(0, 1);
        let mut terms = vec![Term { x, weight: own(self.kv_up.weight.raw) }];
        if let Some(lora) = &self.kv_up.lora {
            let (a, rank) = (lora.a.raw, lora.a.shape()[1]);
            let for_all = TensorSpec::of(a.dtype(), &[heads, lora.rank(), rank]);
            let (a, b) = (turned(RawView::strided(a.device, a.ptr, for_all, &[0, rank as i64, 1])?), own(lora.b.raw));
            let [first, second] = if backwards { [b, a] } else { [a, b] };
            // SAFETY: the caller's promises.
            let narrow = unsafe { multiply(pass, &[Term { x, weight: first }], lora.scale) }?;
            terms.push(Term { x: narrow.with_axes_exchanged(0, 1), weight: second });
        }
        // SAFETY: the caller's promises.
        unsafe { multiply(pass, &terms, 1.0) }
    }
}

/// `scale` times the sum of one or two terms, as a dense `[T, H, rows]`.
unsafe fn multiply(pass: &mut Pass<'_>, terms: &[Term], scale: f32) -> Result<RawView> {
    let shape = terms[0].weight.shape();
    let out = pass.take(TensorSpec::of(pass.dtype, &[pass.tokens, shape[0], shape[1]]));
    // SAFETY: the caller's promises.
    unsafe {
        match pass.route {
            _ if !pass.is_real() => Ok(()),
            Route::Cpu => cpu::multiply(terms, scale, out),
            _ => gpu::multiply(pass, terms, scale, out),
        }
    }
    .map(|()| out)
}
