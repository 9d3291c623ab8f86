//! The causal convolution of sequences whose last inputs lie in a pool.

use super::batch::{Running, in_rows};
use super::{Pass, Setting};
use crate::kernels::DECODER_EDGES;
use crate::kernels::decoder::ROW_THREADS;
use crate::kernels::decoder::batch::{EdgesParams, Filters, MOST_TAPS};
use crate::ops::cpu::math::sigmoid;
use crate::ops::layer::{ConvInputs, ConvOptions, ConvOutputs, ConvPlan};
use crate::ops::params::dense_array;
use crate::tensor::{HostView, RawView, vectorized};
use crate::{DType, Result, Route, TensorSpec, View, ViewMut, error::ensure};

/// A causal filter for each of C channels, and then SiLU. Its weights are bf16, fp16 or fp32.
#[derive(Debug, Clone, Copy)]
pub struct Convolution<'a> {
    /// `[C, 1, W]` or `[C, W]`, with W from 2 to 4.
    pub weight: View<'a>,
    /// `[C]`.
    pub bias: Option<View<'a>>,
}

impl Convolution<'_> {
    pub(crate) fn taps(&self) -> usize {
        self.weight.shape().last().copied().unwrap_or(1)
    }

    pub(crate) fn check(&self, name: &'static str, model: &Setting, channels: usize) -> Result<()> {
        let taps = self.taps();
        ensure!((2..=MOST_TAPS as usize).contains(&taps), "{name} has a width of {taps}: expected 2 to {MOST_TAPS}");
        let shape: &[usize] = if self.weight.shape().len() == 2 { &[channels, taps] } else { &[channels, 1, taps] };
        model.vector(name, &self.weight, shape)?;
        self.bias.iter().try_for_each(|bias| model.vector("the convolution's bias", bias, &[channels]))
    }

    /// One sequence's last inputs, oldest first.
    pub(crate) fn history_spec(&self, dtype: DType) -> TensorSpec {
        TensorSpec::of(dtype, &[self.taps() - 1, self.weight.shape()[0]])
    }

    pub(super) fn describe(&self, pool: RawView) -> Filters {
        Filters {
            weight: dense_array(&Some(self.weight.raw)),
            bias: dense_array(&self.bias.map(|bias| bias.raw)),
            history: pool.ptr,
            slot_pitch: pool.strides()[0],
            channels: self.weight.shape()[0] as i32,
            taps: self.taps() as i32,
        }
    }
}

impl Pass<'_> {
    /// Convolves x, `[T, C]` with any pitch, and advances the sequences' slots of the pool.
    ///
    /// The public operation serves the tokens that see no history, and the edges are then done with it.
    ///
    /// # Safety
    /// The promises of [`super::pass`].
    pub(crate) unsafe fn convolve(&mut self, x: RawView, conv: &Convolution<'_>, pool: RawView) -> Result<RawView> {
        let (channels, taps) = (x.shape()[1], conv.taps());
        let out = self.rows(channels);
        if self.segments.unwrap_or_default().iter().any(|segment| segment.ids.len() >= taps) {
            let channels_first = |view: RawView| view.with_unit_dimension(0).transposed();
            let weight = View::new(conv.weight.raw.reshaped(&[channels, taps]));
            let mut inputs = ConvInputs::new(View::new(channels_first(x)), weight);
            inputs.bias = conv.bias;
            let plan = ConvPlan::new(self.stream, &inputs, &ConvOptions { silu: true, route: self.forced })?;
            let mut outputs = ConvOutputs::new(ViewMut::new(channels_first(out)));
            self.lend(plan.forward_workspace_bytes(&outputs)?, |workspace| plan.forward(&mut outputs, workspace))?;
        }
        let (rows, filters, pitch) = (self.batch.describe(), conv.describe(pool), x.strides()[0]);
        let params = EdgesParams { rows, filters, x: x.ptr, out: out.ptr, pitch, dtype: self.dtype.tag() };
        let launch = in_rows(self.batch.count, channels.div_ceil(ROW_THREADS as usize));
        // SAFETY: the caller's promise, and the slots are checked.
        unsafe {
            match self.route {
                Route::Cpu if self.is_real() => {
                    self.edges_on_host(conv, [x, pool, out].map(|view| HostView::new(view)))
                }
                _ => self.launch_in_turn(&DECODER_EDGES, launch, &params)?,
            }
        }
        Ok(out)
    }

    fn edges_on_host(&self, conv: &Convolution<'_>, [x, pool, out]: [HostView; 3]) {
        let (channels, taps, running) = (x.shape()[1], conv.taps(), self.batch.running());
        let (weights, zeros) = (floats(&conv.weight), vec![0.0; channels]);
        if running.len() < self.batch.count {
            (0..self.tokens).for_each(|token| out.row(&[token]).write(&zeros));
        }
        let (bias, mut window) = (conv.bias.as_ref().map_or(zeros.clone(), floats), vec![zeros; taps]);
        for Running { slot, past, tokens, .. } in running {
            for (age, inputs) in window[1..].iter_mut().enumerate() {
                if past == 0 && self.segments.is_some() {
                    inputs.fill(0.0)
                } else {
                    pool.row(&[slot, age]).read(inputs)
                }
            }
            let edge = tokens.end.min(tokens.start + taps - 1);
            for token in (tokens.start..edge).chain(edge.max((tokens.end + 1).saturating_sub(taps))..tokens.end) {
                window.rotate_left(1);
                x.row(&[token]).read(&mut window[taps - 1]);
                if token >= edge {
                    continue;
                }
                let mut sums = bias.clone();
                for (tap, inputs) in window.iter().enumerate().rev() {
                    let terms = weights[tap..].iter().step_by(taps).zip(inputs);
                    sums.iter_mut().zip(terms).for_each(|(sum, (weight, input))| *sum += weight * input);
                }
                vectorized(|| sums.iter_mut().for_each(|sum| *sum *= sigmoid(*sum).0));
                out.row(&[token]).write(&sums);
            }
            window[1..].iter().enumerate().for_each(|(age, inputs)| pool.row(&[slot, age]).write(inputs));
        }
    }
}

/// The values of a checked weight on the CPU.
pub(super) fn floats(weight: &View<'_>) -> Vec<f32> {
    assert_eq!(weight.device(), crate::Device::Cpu);
    let mut values = vec![0.0; weight.spec().elements()];
    // SAFETY: it is borrowed and on the host, and is only read.
    unsafe { HostView::new(weight.raw) }.flat().read(&mut values);
    values
}
