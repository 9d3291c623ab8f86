//! The mixer of a linear-attention layer, built from the operations: convolution, delta rule and gated norm.

use super::{LinearAttentionConfig, LinearAttentionScratch, halves};
use crate::decoder::Pass;
use crate::decoder::space::Space;
use crate::ops::delta_rule::{ChunkPlan, ForwardOutputs, Inputs, Options, RecurrentOutputs, RecurrentPlan, StatePool};
use crate::ops::layer::{ConvInputs, ConvOptions, ConvOutputs, ConvPlan, NormInputs, NormOptions, NormPlan};
use crate::tensor::{RawView, Source, copy};
use crate::{Choice, DType, Result, Stream, TensorSpec, View, ViewMut};

/// Up to this many tokens go one by one, and more in chunks.
const FEW_TOKENS: usize = 8;

/// The mixer's weights, its cache, and its buffers under their names in the scratch.
pub(super) struct Recurrence<'a> {
    pub config: &'a LinearAttentionConfig,
    pub filter: RawView,
    pub a_log: RawView,
    pub dt_bias: RawView,
    pub norm: RawView,
    pub state: RawView,
    pub history: RawView,
    pub u: RawView,
    pub z: RawView,
    pub a: RawView,
    pub b: RawView,
    pub c: RawView,
    pub y: RawView,
    pub gated: RawView,
}

impl LinearAttentionConfig {
    /// The workspace of a call with `tokens` tokens.
    pub fn workspace_bytes(&self, stream: &Stream, dtype: DType, tokens: usize) -> Result<usize> {
        let mut arguments = Space::imagined_arguments(stream);
        let [_, u, z, a, b, c, y, gated, ..] =
            LinearAttentionScratch::specs(self, dtype, tokens)?.map(|(_, spec)| arguments.take(spec));
        let shapes: [&[usize]; 4] =
            [&[self.channels(), 1, self.conv_width], &[self.value_heads], &[self.value_heads], &[self.value_head_dim]];
        let [filter, a_log, dt_bias, norm] = shapes.map(|shape| arguments.take(TensorSpec::of(dtype, shape)));
        let (state, history) = (arguments.take(self.state_spec()?), arguments.take(self.conv_spec(dtype)?));
        let mixer = Recurrence { config: self, filter, a_log, dt_bias, norm, state, history, u, z, a, b, c, y, gated };
        let pass = halves::pass(stream, dtype, tokens, None)?;
        // SAFETY: nothing runs in an imagined pass.
        let bytes = pass.measure(|pass| unsafe { mixer.run(pass) })?;
        Ok(bytes.max(halves::workspace_bytes(&pass, self.intermediate_size)?))
    }
}

impl Recurrence<'_> {
    /// # Safety
    /// If the pass is real, the views keep the promises of [`crate::ops::layer::decoder`].
    pub unsafe fn run(&self, pass: &mut Pass<'_>) -> Result<Choice> {
        // SAFETY: the caller's promise.
        let choice = unsafe { self.convolve(pass).and_then(|()| self.delta_rule(pass)) }?;
        let mut inputs = NormInputs::new(View::new(self.y), View::new(self.norm));
        inputs.z = Some(View::new(self.z));
        let options = NormOptions { eps: self.config.eps, route: pass.forced, ..NormOptions::default() };
        let plan = NormPlan::new(pass.stream, &inputs, &options)?;
        let mut out = ViewMut::new(self.gated.reshaped(self.y.shape()));
        pass.lend(plan.forward_workspace_bytes(&out)?, |workspace| plan.forward(&mut out, workspace))?;
        Ok(choice)
    }

    unsafe fn convolve(&self, pass: &mut Pass<'_>) -> Result<()> {
        let channels_first = |view: RawView| view.with_unit_dimension(0).transposed();
        let filter = self.filter.reshaped(&[self.config.channels(), self.config.conv_width]);
        let mut inputs = ConvInputs::new(View::new(channels_first(self.u)), View::new(filter));
        inputs.initial_states = Some(View::new(channels_first(self.history)));
        let plan = ConvPlan::new(pass.stream, &inputs, &ConvOptions { silu: true, route: pass.forced })?;
        let (mut outputs, history) =
            (ConvOutputs::new(ViewMut::new(channels_first(self.c))), pass.take(self.history.spec()));
        outputs.final_states = Some(ViewMut::new(channels_first(history)));
        pass.lend(plan.forward_workspace_bytes(&outputs)?, |workspace| {
            plan.forward(&mut outputs, workspace)?;
            // SAFETY: the caller's promise, and the source is a piece of the workspace.
            unsafe { copy(plan.stream(), Source::View(history), self.history) }
        })
    }

    unsafe fn delta_rule(&self, pass: &mut Pass<'_>) -> Result<Choice> {
        let config = self.config;
        let heads = |start: usize, count: usize, size: usize| {
            let spec = TensorSpec::of(pass.dtype, &[1, pass.tokens, count, size]);
            let strides = [0, config.channels() as i64, size as i64, 1];
            RawView::strided(self.c.device, self.c.ptr.add_bytes(start * pass.dtype.size()), spec, &strides)
                .map(View::new)
        };
        let q = heads(0, config.key_heads, config.key_head_dim)?;
        let k = heads(config.key_width(), config.key_heads, config.key_head_dim)?;
        let v = heads(2 * config.key_width(), config.value_heads, config.value_head_dim)?;
        let [a, b, y, state] = [self.a, self.b, self.y, self.state].map(|view| view.with_unit_dimension(0));
        let mut inputs = Inputs::new(q, k, v, View::new(a), View::new(b));
        (inputs.a_log, inputs.dt_bias) = (Some(View::new(self.a_log)), Some(View::new(self.dt_bias)));
        let options = Options { scalar_gate: true, route: pass.forced, ..Options::fused(None) };

        if pass.tokens <= FEW_TOKENS {
            let plan = RecurrentPlan::new(pass.stream, &inputs, &options)?;
            let mut outputs = RecurrentOutputs::new(ViewMut::new(y));
            outputs.pool = Some(StatePool::new(ViewMut::new(state), None));
            pass.lend(plan.workspace_bytes(&outputs)?, |workspace| plan.run(&mut outputs, workspace))?;
            return Ok(plan.choice());
        }
        inputs.initial_state = Some(View::new(state));
        let plan = ChunkPlan::new(pass.stream, &inputs, &options)?;
        let (mut outputs, next) = (ForwardOutputs::new(ViewMut::new(y)), pass.take(state.spec()));
        outputs.final_state = Some(ViewMut::new(next));
        pass.lend(plan.forward_workspace_bytes(&outputs)?, |workspace| {
            plan.forward(&mut outputs, workspace)?;
            // SAFETY: the caller's promise, and the source is a piece of the workspace.
            unsafe { copy(plan.stream(), Source::View(next), state) }
        })?;
        Ok(plan.choice())
    }
}
