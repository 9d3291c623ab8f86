//! The Mamba-2 mixer.

use super::Mix;
use super::delta::in_heads;
use crate::decoder::convolution::floats;
use crate::decoder::open::{self, Packed};
use crate::decoder::parts::leading;
use crate::decoder::{CacheKind, Convolution, Input, Linear, Norm, Pass, Setting, checks};
use crate::device::Launch;
use crate::kernels::DECODER_RATES;
use crate::kernels::decoder::mamba::{RATES_THREADS, RatesParams};
use crate::ops::layer::NormOptions;
use crate::ops::params::dense_array;
use crate::ops::ssd::{Chunking, Inputs, Options, UpdateInputs, UpdateOutputs, UpdatePlan, VarlenOutputs, VarlenPlan};
use crate::tensor::RawView;
use crate::{DType, Result, Route, TensorSpec, View, ViewMut, error::ensure};

/// A convolution, Mamba-2's scan with H heads of size P and states of size N, and a norm after a gate.
///
/// P and N are multiples of 8 up to 256. Its caches are the `state`, fp32 `[H, P, N]`, and `conv`, the convolution's last
/// inputs `[W - 1, C]`, oldest first.
#[derive(Debug, Clone, Copy)]
pub struct Mamba2<'a> {
    /// `[H P + C + H, E]`: the gate, the convolution's input, and the steps.
    pub in_proj: Linear<'a>,
    /// Over `C = H P + 2 G N` channels: x, then B, then C.
    pub conv: Convolution<'a>,
    /// `[H]`. The log decay for a step of 1 is `-exp(a_log)`.
    pub a_log: View<'a>,
    /// `[H]`. The step is `softplus(dt + dt_bias)`.
    pub dt_bias: View<'a>,
    /// `[H]`: the weight of x in the scan's output.
    pub d: View<'a>,
    /// `[H P]`, with a mean for each group.
    pub norm: Norm<'a>,
    /// `[E, H P]`.
    pub out: Linear<'a>,
    /// G, which divides H.
    pub groups: usize,
    /// Every step is clamped to these.
    pub dt_limit: (f32, f32),
}

impl Mix for Mamba2<'_> {
    fn check(&self, model: &Setting) -> Result<()> {
        checks::groups(("the number of heads", leading(&self.a_log)), ("groups", self.groups.max(1)))?;
        checks::size("groups", self.groups, leading(&self.a_log))?;
        let [heads, size, state_size] = self.state_shape();
        checks::head_size("the size of a head", size)?;
        checks::head_size("the size of a state", state_size)?;
        let (inner, channels) = (heads * size, heads * size + 2 * self.groups * state_size);
        self.in_proj.check("in_proj", model, inner + channels + heads, model.hidden)?;
        self.conv.check("conv", model, channels)?;
        for (name, view) in [("a_log", &self.a_log), ("dt_bias", &self.dt_bias), ("d", &self.d)] {
            model.vector(name, view, &[heads])?;
        }
        let (low, high) = self.dt_limit;
        ensure!(
            low.is_finite() && (0.0..=high).contains(&low),
            "dt_limit is ({low}, {high}): expected 0 <= low <= high"
        );
        self.norm.check("the gated norm", model, inner)?;
        self.out.check("out", model, model.hidden, inner)
    }

    fn caches(&self, dtype: DType) -> Vec<(&'static str, CacheKind, TensorSpec)> {
        let state = TensorSpec::of(DType::F32, &self.state_shape());
        vec![("state", CacheKind::State, state), ("conv", CacheKind::State, self.conv.history_spec(dtype))]
    }

    fn invariant_caches(&self, dtype: DType) -> Vec<(&'static str, CacheKind, TensorSpec)> {
        vec![
            open::cache("open_xbc", dtype, leading(&self.conv.weight)),
            open::cache("open_dt", dtype, leading(&self.a_log)),
        ]
    }

    unsafe fn run(&self, pass: &mut Pass<'_>, norm: &Norm<'_>, caches: &[RawView]) -> Result<()> {
        let [heads, size, state_size] = self.state_shape();
        let (inner, keys) = (heads * size, self.groups * state_size);
        // The CPU reads these in an imagined pass too.
        let on_host = (pass.route == Route::Cpu).then(|| {
            let rates = Vec::from_iter(floats(&self.a_log).into_iter().map(|log| -f64::from(log).exp() as f32));
            (rates, Vec::from_iter(0..pass.batch.count as i32))
        });
        // SAFETY: the caller's promises.
        unsafe {
            let (rates, numbers) = match &on_host {
                Some((rates, numbers)) => {
                    (View::from_slice(rates, &[heads])?, View::from_slice(numbers, &[numbers.len()])?)
                }
                None => self.rates(pass)?,
            };
            let [projected] = pass.project(Input::Stream(norm), [&self.in_proj])?;
            let (z, steps) = (projected.narrowed(1, 0..inner), 2 * (inner + keys));
            let mixed = pass.convolve(projected.narrowed(1, inner..steps), &self.conv, caches[1])?;
            let describe = |[mixed, dt]: [RawView; 2]| {
                let part = |start, width, count| View::new(in_heads(mixed.narrowed(1, start..start + width), count));
                let (b, c) = (part(inner, keys, self.groups), part(inner + keys, keys, self.groups));
                let mut inputs = Inputs::new(part(0, inner, heads), View::new(dt), rates, b, c);
                (inputs.d, inputs.dt_bias, inputs.seq_idx) = (Some(self.d), Some(self.dt_bias), Some(numbers));
                inputs
            };

            let (tokens, y) = ([mixed, projected.narrowed(1, steps..steps + heads)], pass.rows(inner));
            let options = Options { dt_limit: self.dt_limit, route: pass.forced, ..Options::softplus() };
            match pass.segments.is_some() || pass.is_invariant() {
                true => {
                    pass.scan(tokens, caches, y, |pass, tokens, packed| scan(pass, describe(tokens), &options, packed))
                }
                false => update(pass, &describe(tokens), &options, caches[0], in_heads(y, heads)),
            }?;
            let (group_size, out) = (Some(inner / self.groups), pass.rows(inner));
            let options = NormOptions { group_size, norm_before_gate: false, ..NormOptions::default() };
            pass.public_norm([y, out], Some(z), &self.norm, &options)?;
            pass.add(out, &self.out)
        }
    }
}

impl Mamba2<'_> {
    fn state_shape(&self) -> [usize; 3] {
        let (heads, inner) = (leading(&self.a_log), leading(&self.norm.weight));
        [heads, inner / heads, leading(&self.conv.weight).saturating_sub(inner) / (2 * self.groups)]
    }

    /// On a GPU, `-exp(a_log)` and the numbers from 0 to N.
    unsafe fn rates(&self, pass: &mut Pass<'_>) -> Result<(View<'static>, View<'static>)> {
        let (heads, sequences, threads) = (leading(&self.a_log), pass.batch.count, RATES_THREADS as usize);
        let rates = pass.take(TensorSpec::of(DType::F32, &[heads]));
        let numbers = pass.take(TensorSpec::of(DType::I32, &[sequences]));
        let params = RatesParams {
            a_log: dense_array(&Some(self.a_log.raw)),
            rates: rates.ptr,
            numbers: numbers.ptr,
            heads: heads as i32,
            sequences: sequences as i32,
        };
        let launch = Launch::linear(heads.max(sequences).div_ceil(threads), threads, 0);
        // SAFETY: the caller's promises, and the results have as many elements as the kernel writes.
        unsafe { pass.launch_in_turn(&DECODER_RATES, launch, &params) }?;
        Ok((View::new(rates), View::new(numbers)))
    }
}

/// Each sequence is one of the operation's chunks.
fn scan(pass: &mut Pass<'_>, mut inputs: Inputs<'_>, options: &Options, packed: Packed) -> Result<()> {
    let offsets = packed.offsets.or(pass.batch.offsets).expect("a scan is a prefill or a replay");
    inputs.initial_states = Some(View::new(packed.before));
    let plan = VarlenPlan::new(pass.stream, &inputs, &Chunking::new(View::new(offsets), None), options)?;
    let mut outputs =
        VarlenOutputs::new(ViewMut::new(packed.out.reshaped(inputs.x.shape())), ViewMut::new(packed.after));
    pass.lend(plan.workspace_bytes(&outputs)?, |workspace| plan.run(&mut outputs, workspace))
}

/// A step.
unsafe fn update(
    pass: &mut Pass<'_>,
    given: &Inputs<'_>,
    options: &Options,
    pool: RawView,
    out: RawView,
) -> Result<()> {
    // The update takes a value for each of a head's channels.
    let repeated = |view: View<'_>, shape: &[usize]| {
        let mut strides = view.strides().to_vec();
        strides.resize(shape.len(), 0);
        RawView::strided(view.device(), view.ptr(), TensorSpec::of(view.dtype(), shape), &strides).map(View::new)
    };
    let (dt, a) = (repeated(given.dt, out.shape())?, repeated(given.a, &pool.shape()[1..])?);
    let mut inputs = UpdateInputs::new(given.x, dt, a, given.b, given.c);
    inputs.d = given.d.map(|d| repeated(d, &out.shape()[1..])).transpose()?;
    inputs.dt_bias = given.dt_bias.map(|bias| repeated(bias, &out.shape()[1..])).transpose()?;
    inputs.state_batch_indices = Some(View::new(pass.batch.slots));
    let plan = UpdatePlan::new(pass.stream, &inputs, options)?;
    let mut outputs = UpdateOutputs::new(ViewMut::new(pool), ViewMut::new(out));
    pass.lend(plan.workspace_bytes(&outputs)?, |workspace| plan.run(&mut outputs, workspace))
}
