//! The KDA mixer.

use super::Mix;
use super::delta::in_heads;
use super::delta_rule::open_caches;
use crate::decoder::parts::leading;
use crate::decoder::product::Finish;
use crate::decoder::{CacheKind, Convolution, Input, Linear, Norm, Pass, Setting, checks};
use crate::ops::delta_rule::{Inputs, Options};
use crate::ops::layer::NormOptions;
use crate::tensor::RawView;
use crate::{DType, Result, TensorSpec, View};

/// A convolution, the delta rule with a decay for each key channel, and a norm with a sigmoid gate, in H heads of size K.
///
/// Its caches are the `state`, fp32 `[H, K, K]` with the keys first, and `conv`, the convolution's last inputs
/// `[W - 1, 3 H K]`, oldest first.
#[derive(Debug, Clone, Copy)]
pub struct Kda<'a> {
    /// `[H K, E]`.
    pub q: Linear<'a>,
    /// `[H K, E]`.
    pub k: Linear<'a>,
    /// `[H K, E]`.
    pub v: Linear<'a>,
    /// Over all queries, then the keys, then the values.
    pub conv: Convolution<'a>,
    /// `[R, E]` and then `[H K, R]`, which make g. The log decay is `-exp(a_log) softplus(g + dt_bias)`.
    pub decay: [Linear<'a>; 2],
    /// H elements, in any shape.
    pub a_log: View<'a>,
    /// `[H K]`.
    pub dt_bias: View<'a>,
    /// `[H, E]`: the step size's logit.
    pub beta: Linear<'a>,
    /// `[R, E]` and then `[H K, R]`, which make the output's gate.
    pub gate: [Linear<'a>; 2],
    /// `[K]`, over each head's output. K is a multiple of 8 up to 256.
    pub norm: Norm<'a>,
    /// `[E, H K]`.
    pub out: Linear<'a>,
}

impl Mix for Kda<'_> {
    fn check(&self, model: &Setting) -> Result<()> {
        let [heads, size] = self.heads();
        checks::groups(("the number of heads", heads), ("1", 1))?;
        checks::head_size("the size of a head", size)?;
        let inner = heads * size;
        for (name, linear, rows) in
            [("q", &self.q, inner), ("k", &self.k, inner), ("v", &self.v, inner), ("beta", &self.beta, heads)]
        {
            linear.check(name, model, rows, model.hidden)?;
        }
        for (name, [down, up]) in [("decay", &self.decay), ("gate", &self.gate)] {
            down.check(name, model, down.rows(), model.hidden)?;
            up.check(name, model, inner, down.rows())?;
        }
        self.conv.check("conv", model, 3 * inner)?;
        model.vector("a_log", &self.a_log, self.a_log.shape())?;
        model.vector("dt_bias", &self.dt_bias, &[inner])?;
        self.norm.check("the gated norm", model, size)?;
        self.out.check("out", model, model.hidden, inner)
    }

    fn caches(&self, dtype: DType) -> Vec<(&'static str, CacheKind, TensorSpec)> {
        let [heads, size] = self.heads();
        let state = TensorSpec::of(DType::F32, &[heads, size, size]);
        vec![("state", CacheKind::State, state), ("conv", CacheKind::State, self.conv.history_spec(dtype))]
    }

    fn invariant_caches(&self, dtype: DType) -> Vec<(&'static str, CacheKind, TensorSpec)> {
        let [heads, size] = self.heads();
        open_caches(dtype, [3 * heads * size, heads * size, heads])
    }

    unsafe fn run(&self, pass: &mut Pass<'_>, norm: &Norm<'_>, caches: &[RawView]) -> Result<()> {
        let ([heads, size], tokens) = (self.heads(), pass.tokens);
        let inner = heads * size;
        let apart = pass.take(TensorSpec::of(pass.dtype, &[3, tokens, inner]));
        let [q, k, v] = [0, 1, 2].map(|index| apart.narrowed(0, index..index + 1).reshaped(&[tokens, inner]));
        let linears = [&self.q, &self.k, &self.v, &self.beta, &self.decay[0], &self.gate[0]];
        let [beta, decay, gate] = [3, 4, 5].map(|index| pass.rows(linears[index].rows()));
        // SAFETY: the caller's promises.
        unsafe {
            let (x, norm) = pass.resolve(Input::Stream(norm))?;
            pass.multiply(x, norm, &linears, &[q, k, v, beta, decay, gate], Finish::Plain)?;
            let [decay] = pass.project(Input::Rows(decay), [&self.decay[1]])?;
            let [gate] = pass.project(Input::Rows(gate), [&self.gate[1]])?;
            let mut joined = apart.reshaped(&[tokens, 3 * inner]);
            if tokens > 1 {
                joined = pass.rows(3 * inner);
                pass.copy(apart.with_axes_exchanged(0, 1), in_heads(joined, 3))?;
            }
            let mixed = pass.convolve(joined, &self.conv, caches[1])?;

            let batched = |view: RawView| View::new(view.with_unit_dimension(0));
            let describe = |[mixed, decay, beta]: [RawView; 3]| {
                let [q, k, v] =
                    [0, 1, 2].map(|i| batched(in_heads(mixed.narrowed(1, i * inner..(i + 1) * inner), heads)));
                let mut inputs = Inputs::new(q, k, v, batched(in_heads(decay, heads)), batched(beta));
                (inputs.a_log, inputs.dt_bias) =
                    (Some(View::new(self.a_log.raw.reshaped(&[heads]))), Some(self.dt_bias));
                inputs
            };
            let (y, out) = (in_heads(pass.rows(inner), heads), pass.rows(inner));
            pass.delta_rule([mixed, decay, beta], describe, &Options::fused(None), caches, y)?;
            let options = NormOptions { sigmoid: true, ..NormOptions::default() };
            pass.public_norm([y, in_heads(out, heads)], Some(in_heads(gate, heads)), &self.norm, &options)?;
            pass.add(out, &self.out)
        }
    }
}

impl Kda<'_> {
    /// H and K.
    fn heads(&self) -> [usize; 2] {
        [self.a_log.spec().elements(), leading(&self.norm.weight)]
    }
}
