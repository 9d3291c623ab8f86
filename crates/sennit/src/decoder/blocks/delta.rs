//! The gated delta mixer.

use super::Mix;
use super::delta_rule::open_caches;
use crate::decoder::parts::leading;
use crate::decoder::{CacheKind, Convolution, Input, Linear, Norm, Pass, Setting, checks, open};
use crate::device::Launch;
use crate::kernels::decoder::delta::*;
use crate::kernels::{DECODER_DELTA, DECODER_HOPPER_DELTA, DECODER_HOPPER_REPLAY};
use crate::ops::delta_rule::{Inputs, Options};
use crate::ops::layer::{NormInputs, NormOptions, NormPlan};
use crate::ops::params::dense_array;
use crate::tensor::RawView;
use crate::{DType, Result, Route, TensorSpec, View, ViewMut};

/// With more rows the memory is busy, and asking for a state early only slows the others.
const FEW_ROWS: usize = 4;

/// The projections of a gated delta mixer, whose Nk key heads have size K and whose Nv value heads have size V.
#[derive(Debug, Clone, Copy)]
#[allow(clippy::large_enum_variant)] // It is part of a description, and is never moved in a pass.
pub enum DeltaProjections<'a> {
    /// As in Qwen3.5.
    Separate {
        /// `[2 Nk K + Nv V, E]`: all queries, then the keys, then the values.
        qkv: Linear<'a>,
        /// `[Nv V, E]`: the output's gate.
        z: Linear<'a>,
        /// `[Nv, E]`: the decay's input.
        a: Linear<'a>,
        /// `[Nv, E]`: the step size's logit.
        b: Linear<'a>,
    },
    /// As in Qwen3-Next, key head by key head.
    Interleaved {
        /// Its query and key, and then the values and the gates of its value heads.
        qkvz: Linear<'a>,
        /// Their b, and then their a.
        ba: Linear<'a>,
    },
}

/// A convolution, the gated delta rule and a gated norm.
///
/// Its caches are the `state`, fp32 `[Nv, K, V]`, and `conv`, the convolution's last inputs `[W - 1, C]`, oldest first.
#[derive(Debug, Clone, Copy)]
pub struct GatedDelta<'a> {
    /// From the normed stream.
    pub projections: DeltaProjections<'a>,
    /// Over `C = 2 Nk K + Nv V` channels: all queries, then the keys, then the values.
    pub conv: Convolution<'a>,
    /// `[Nv]`. The log decay is `-exp(a_log) softplus(a + dt_bias)`.
    pub a_log: View<'a>,
    /// `[Nv]`.
    pub dt_bias: View<'a>,
    /// `[V]`, over each head's output. V is a multiple of 8 up to 256.
    pub norm: Norm<'a>,
    /// `[E, Nv V]`.
    pub out: Linear<'a>,
    /// Nk, which divides Nv.
    pub key_heads: usize,
    /// K, a multiple of 8 up to 256.
    pub key_dim: usize,
}

impl Mix for GatedDelta<'_> {
    fn check(&self, model: &Setting) -> Result<()> {
        let [heads, keys, values] = self.state_shape();
        checks::groups(("the number of value heads", heads), ("key_heads", self.key_heads))?;
        checks::head_size("key_dim", keys)?;
        checks::head_size("the size of a value head", values)?;
        let (channels, width) = (self.channels(), heads * values);
        let linears: &[_] = match &self.projections {
            DeltaProjections::Separate { qkv, z, a, b } => {
                &[("qkv", qkv, channels), ("z", z, width), ("a", a, heads), ("b", b, heads)]
            }
            DeltaProjections::Interleaved { qkvz, ba } => &[("qkvz", qkvz, channels + width), ("ba", ba, 2 * heads)],
        };
        linears.iter().try_for_each(|&(name, linear, rows)| linear.check(name, model, rows, model.hidden))?;
        self.conv.check("conv", model, channels)?;
        model.vector("a_log", &self.a_log, &[heads])?;
        model.vector("dt_bias", &self.dt_bias, &[heads])?;
        self.norm.check("the gated norm", model, values)?;
        self.out.check("out", model, model.hidden, width)
    }

    fn caches(&self, dtype: DType) -> Vec<(&'static str, CacheKind, TensorSpec)> {
        let state = TensorSpec::of(DType::F32, &self.state_shape());
        vec![("state", CacheKind::State, state), ("conv", CacheKind::State, self.conv.history_spec(dtype))]
    }

    fn invariant_caches(&self, dtype: DType) -> Vec<(&'static str, CacheKind, TensorSpec)> {
        let heads = leading(&self.a_log);
        open_caches(dtype, [self.channels(), heads, heads])
    }

    unsafe fn run(&self, pass: &mut Pass<'_>, norm: &Norm<'_>, caches: &[RawView]) -> Result<()> {
        let [heads, keys, values] = self.state_shape();
        let in_registers = keys <= 4 * DELTA_THREADS as usize / values * DELTA_ROWS as usize;
        let fits = in_registers && self.channels() / self.key_heads <= DELTA_CHANNELS as usize;
        let is_fused = match pass.is_invariant() {
            true => pass.route == Route::Hopper && [keys, values] == [128; 2],
            false => pass.route != Route::Cpu && fits,
        };
        let mixed = pass.rows(heads * values);
        // SAFETY: the caller's promises.
        unsafe {
            let projected = self.project(pass, norm)?;
            match pass.segments {
                None if is_fused => self.fused(pass, projected, caches, mixed),
                _ => self.composed(pass, projected, caches, mixed),
            }?;
            pass.add(mixed, &self.out)
        }
    }
}

impl GatedDelta<'_> {
    fn state_shape(&self) -> [usize; 3] {
        [leading(&self.a_log), self.key_dim, leading(&self.norm.weight)]
    }

    fn channels(&self) -> usize {
        let [heads, keys, values] = self.state_shape();
        2 * self.key_heads * keys + heads * values
    }

    /// q, k and v as `[T, Nk, width]`, where `all` has them one after another.
    fn split(&self, all: RawView) -> [RawView; 3] {
        let keys = self.key_heads * self.key_dim;
        [0..keys, keys..2 * keys, 2 * keys..all.shape()[1]]
            .map(|columns| in_heads(all.narrowed(1, columns), self.key_heads))
    }

    /// q, k, v, z, a and b, each as `[T, Nk, width]`.
    unsafe fn project(&self, pass: &mut Pass<'_>, norm: &Norm<'_>) -> Result<[RawView; 6]> {
        let ([heads, keys, values], by_key_head) = (self.state_shape(), |view| in_heads(view, self.key_heads));
        match &self.projections {
            DeltaProjections::Separate { qkv, z, a, b } => {
                // SAFETY: the caller's promises.
                let [qkv, rest @ ..] = unsafe { pass.project(Input::Stream(norm), [qkv, z, a, b]) }?;
                let ([q, k, v], [z, a, b]) = (self.split(qkv), rest.map(by_key_head));
                Ok([q, k, v, z, a, b])
            }
            DeltaProjections::Interleaved { qkvz, ba } => {
                // SAFETY: the caller's promises.
                let [qkvz, ba] = unsafe { pass.project(Input::Stream(norm), [qkvz, ba]) }?.map(by_key_head);
                let group = heads / self.key_heads;
                let ends = [0, keys, 2 * keys, 2 * keys + group * values, 2 * (keys + group * values)];
                let [q, k, v, z] = [0, 1, 2, 3].map(|i| qkvz.narrowed(2, ends[i]..ends[i + 1]));
                Ok([q, k, v, z, ba.narrowed(2, group..2 * group), ba.narrowed(2, 0..group)])
            }
        }
    }

    /// A step in one launch.
    unsafe fn fused(
        &self,
        pass: &mut Pass<'_>,
        projected: [RawView; 6],
        caches: &[RawView],
        out: RawView,
    ) -> Result<()> {
        let (states, history) = (caches[0], caches[1]);
        let [heads, keys, values] = self.state_shape();
        let [inputs @ .., z, a, b] = projected.map(|view| KeyHeadColumns {
            data: view.ptr,
            token_pitch: view.strides()[0] as i32,
            head_pitch: view.strides()[1] as i32,
        });
        let params = DeltaStepParams {
            slots: pass.batch.slots.ptr,
            inputs,
            z,
            a,
            b,
            filters: self.conv.describe(history),
            a_log: dense_array(&Some(self.a_log.raw)),
            dt_bias: dense_array(&Some(self.dt_bias.raw)),
            norm: Norm::describe(Some(&self.norm)),
            states: states.ptr,
            slot_pitch: states.strides()[0],
            out: out.ptr,
            key_heads: self.key_heads as i32,
            group: (heads / self.key_heads) as i32,
            key_size: keys as i32,
            value_size: values as i32,
            dtype: pass.dtype.tag(),
            prefetches: pass.tokens <= FEW_ROWS,
        };
        let (grid, block) = ([self.key_heads, pass.tokens, 1], [DELTA_THREADS as usize, 1, 1]);
        let launch = Launch { grid, block, shared_bytes: DELTA_SHARED_BYTES as usize };
        if pass.is_invariant() {
            let params = ReplayParams {
                step: params,
                open: [2, 3, 4].map(|index| open::describe(caches[index])),
                lengths: pass.batch.lengths.ptr,
                starts: pass.batch.starts.ptr,
                ahead: pass.stream.properties().map_or(0, |gpu| 3 * gpu.multiprocessors / 2) as i32,
                scale: (keys as f64).sqrt().recip() as f32,
            };
            let launch =
                Launch { grid, block: [REPLAY_THREADS as usize, 1, 1], shared_bytes: REPLAY_SHARED_BYTES as usize };
            // SAFETY: the caller's promises, and the slots are checked.
            return unsafe { pass.launch([&DECODER_HOPPER_REPLAY; 2], launch, &params) };
        }
        // SAFETY: the caller's promises, and the slots are checked.
        unsafe {
            match [keys, values] {
                [128, 128] => pass.launch([&DECODER_DELTA, &DECODER_HOPPER_DELTA], launch, &params),
                _ => pass.launch_in_turn(&DECODER_DELTA, launch, &params),
            }
        }
    }

    /// Any pass, from the public operations.
    unsafe fn composed(
        &self,
        pass: &mut Pass<'_>,
        projected: [RawView; 6],
        caches: &[RawView],
        out: RawView,
    ) -> Result<()> {
        let ([heads, _, values], tokens, history) = (self.state_shape(), pass.tokens, caches[1]);
        let mut all =
            RawView::dense(out.device, projected[0].ptr, TensorSpec::of(pass.dtype, &[tokens, self.channels()]));
        let [_, _, _, mut z, mut a, mut b] = projected;
        let y = pass.take(TensorSpec::of(pass.dtype, &[tokens, heads, values]));
        // SAFETY: the caller's promises.
        unsafe {
            if let DeltaProjections::Interleaved { .. } = self.projections {
                (all, [z, a, b]) = (pass.take(all.spec()), [z, a, b].map(|view| pass.take(view.spec())));
                let targets = self.split(all).into_iter().chain([z, a, b]);
                projected.into_iter().zip(targets).try_for_each(|(source, target)| pass.copy(source, target))?;
            }
            let mixed = pass.convolve(all, &self.conv, history)?;
            let describe = |[mixed, a, b]: [RawView; 3]| {
                let ([q, k, _], v) =
                    (self.split(mixed), mixed.narrowed(1, self.channels() - heads * values..self.channels()));
                let [q, k, v, a, b] =
                    [q, k, in_heads(v, heads), a, b].map(|view| View::new(view.with_unit_dimension(0)));
                Inputs { a_log: Some(self.a_log), dt_bias: Some(self.dt_bias), ..Inputs::new(q, k, v, a, b) }
            };
            let [a, b] = [a, b].map(|view| view.reshaped(&[tokens, heads]));
            pass.delta_rule(
                [mixed, a, b],
                describe,
                &Options { scalar_gate: true, ..Options::fused(None) },
                caches,
                y,
            )?;
        }
        let [z, out] = [z, out].map(|view| view.reshaped(y.shape()));
        // SAFETY: the caller's promises.
        unsafe { pass.public_norm([y, out], Some(z), &self.norm, &NormOptions::default()) }
    }
}

/// `[T, width]` with any pitch as `[T, heads, width / heads]`.
pub(crate) fn in_heads(view: RawView, heads: usize) -> RawView {
    let size = view.shape()[1] / heads;
    let spec = TensorSpec::of(view.dtype(), &[view.shape()[0], heads, size]);
    RawView::strided(view.device, view.ptr, spec, &[view.strides()[0], size as i64, 1])
        .expect("it spans as much as the view")
}

impl Pass<'_> {
    /// Writes the norm of y, with any gate z, to `out`. The options say how the two meet.
    ///
    /// # Safety
    /// The promises of [`crate::decoder::pass`].
    pub(crate) unsafe fn public_norm(
        &mut self,
        [y, out]: [RawView; 2],
        z: Option<RawView>,
        norm: &Norm<'_>,
        options: &NormOptions,
    ) -> Result<()> {
        let (&Norm { weight, eps, zero_centered }, mut out) = (norm, ViewMut::new(out));
        let inputs = NormInputs { z: z.map(View::new), ..NormInputs::new(View::new(y), weight) };
        let plan =
            NormPlan::new(self.stream, &inputs, &NormOptions { eps, zero_centered, route: self.forced, ..*options })?;
        self.lend(plan.forward_workspace_bytes(&out)?, |workspace| plan.forward(&mut out, workspace))
    }
}
