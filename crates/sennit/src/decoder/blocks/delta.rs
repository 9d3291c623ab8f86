//! The gated delta mixer.

use super::Mix;
use crate::decoder::parts::leading;
use crate::decoder::{CacheKind, Convolution, Input, Linear, Norm, Pass, Setting, checks};
use crate::device::Launch;
use crate::kernels::decoder::delta::*;
use crate::kernels::{DECODER_DELTA, DECODER_HOPPER_DELTA};
use crate::ops::delta_rule::{ChunkPlan, ForwardOutputs, Inputs, Options, RecurrentOutputs, RecurrentPlan, StatePool};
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

    unsafe fn run(&self, pass: &mut Pass<'_>, norm: &Norm<'_>, caches: &[RawView]) -> Result<()> {
        let ([heads, keys, values], caches) = (self.state_shape(), [caches[0], caches[1]]);
        let in_registers = keys <= 4 * DELTA_THREADS as usize / values * DELTA_ROWS as usize;
        let fits = in_registers && self.channels() / self.key_heads <= DELTA_CHANNELS as usize;
        let mixed = pass.rows(heads * values);
        // SAFETY: the caller's promises.
        unsafe {
            let projected = self.project(pass, norm)?;
            match pass.segments {
                None if fits && pass.route != Route::Cpu => self.fused(pass, projected, caches, mixed),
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
        [states, history]: [RawView; 2],
        out: RawView,
    ) -> Result<()> {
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
        [states, history]: [RawView; 2],
        out: RawView,
    ) -> Result<()> {
        let ([heads, _, values], tokens) = (self.state_shape(), pass.tokens);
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
            let (mixed, batched) =
                (pass.convolve(all, &self.conv, history)?, |view: RawView| View::new(view.with_unit_dimension(0)));
            let ([q, k, _], v) = (
                self.split(mixed),
                in_heads(mixed.narrowed(1, self.channels() - heads * values..self.channels()), heads),
            );
            let [a, b] = [a, b].map(|view| batched(view.reshaped(&[tokens, heads])));
            let mut inputs = Inputs::new(batched(q), batched(k), batched(v), a, b);
            (inputs.a_log, inputs.dt_bias) = (Some(self.a_log), Some(self.dt_bias));
            pass.delta_rule(&inputs, &Options { scalar_gate: true, ..Options::fused(None) }, states, y)?;
        }
        let [z, out] = [z, out].map(|view| view.reshaped(y.shape()));
        // SAFETY: the caller's promises.
        unsafe { pass.gated_norm([y, z, out], &self.norm, &NormOptions::default()) }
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
    /// Writes the norm of y, with the gate z, to `out`. The options say how the two meet.
    ///
    /// # Safety
    /// The promises of [`crate::decoder::pass`].
    pub(super) unsafe fn gated_norm(
        &mut self,
        [y, z, out]: [RawView; 3],
        norm: &Norm<'_>,
        options: &NormOptions,
    ) -> Result<()> {
        let (&Norm { weight, eps, zero_centered }, mut out) = (norm, ViewMut::new(out));
        let inputs = NormInputs { z: Some(View::new(z)), ..NormInputs::new(View::new(y), weight) };
        let plan =
            NormPlan::new(self.stream, &inputs, &NormOptions { eps, zero_centered, route: self.forced, ..*options })?;
        self.lend(plan.forward_workspace_bytes(&out)?, |workspace| plan.forward(&mut out, workspace))
    }

    /// Either delta rule, on the sequences' slots of `pool`. The inputs are `[1, T, ..]`, and `out` is `[T, HV, V]`.
    ///
    /// # Safety
    /// The promises of [`crate::decoder::pass`].
    pub(crate) unsafe fn delta_rule(
        &mut self,
        inputs: &Inputs<'_>,
        options: &Options,
        pool: RawView,
        out: RawView,
    ) -> Result<()> {
        let (mut inputs, options, batch) = (*inputs, Options { route: self.forced, ..*options }, self.batch);
        if self.segments.is_none() {
            let views =
                [&mut inputs.q, &mut inputs.k, &mut inputs.v].into_iter().chain(&mut inputs.g).chain(&mut inputs.beta);
            views.for_each(|view| view.raw = view.raw.with_axes_exchanged(0, 1));
            let plan = RecurrentPlan::new(self.stream, &inputs, &options)?;
            let mut outputs = RecurrentOutputs::new(ViewMut::new(out.with_unit_dimension(1)));
            outputs.pool = Some(StatePool::new(ViewMut::new(pool), View::new(batch.slots)));
            return self.lend(plan.workspace_bytes(&outputs)?, |workspace| plan.run(&mut outputs, workspace));
        }
        // SAFETY: the caller's promises.
        let before = unsafe { self.gather(pool) }?;
        inputs.initial_state = Some(View::new(before));
        inputs.cu_seqlens = batch.offsets.filter(|_| batch.count > 1).map(View::new);
        let (plan, after) = (ChunkPlan::new(self.stream, &inputs, &options)?, self.take(before.spec()));
        let mut outputs = ForwardOutputs::new(ViewMut::new(out.with_unit_dimension(0)));
        outputs.final_state = Some(ViewMut::new(after));
        self.lend(plan.forward_workspace_bytes(&outputs)?, |workspace| plan.forward(&mut outputs, workspace))?;
        // SAFETY: the caller's promises.
        unsafe { self.scatter(after, pool) }
    }
}
