//! The linear-attention decoder layer.

use super::recurrence::Recurrence;
use super::scratch::buffers;
use super::{LayerOutput, LinearAttentionConfig, LinearAttentionScratch, LinearAttentionWeights, halves};
use crate::decoder::checks;
use crate::op::check;
use crate::{Result, Route, Stream, View, ViewMut};

/// All that a layer remembers of the tokens so far. Both are zeros before the first.
#[derive(Debug)]
pub struct LinearAttentionCache<'a> {
    /// The delta rule's state: [`LinearAttentionConfig::state_spec`].
    pub state: ViewMut<'a>,
    /// The convolution's last inputs, oldest first: [`LinearAttentionConfig::conv_spec`].
    pub conv: ViewMut<'a>,
}

/// A causal convolution, the gated delta rule and a gated norm, and then an MLP. Making one is cheap.
#[derive(Debug, Clone, Copy)]
pub struct LinearAttentionLayer<'a> {
    config: LinearAttentionConfig,
    weights: LinearAttentionWeights<'a>,
    /// The route to take, or else fail. `None` leaves it to `SENNIT_ROUTE` and then to each step.
    pub route: Option<Route>,
}

impl<'a> LinearAttentionLayer<'a> {
    /// Checks the sizes and the weights.
    pub fn new(config: &LinearAttentionConfig, weights: &LinearAttentionWeights<'a>) -> Result<Self> {
        weights.check(config)?;
        Ok(Self { config: *config, weights: *weights, route: None })
    }

    /// Queues the layer for x, `[T, E]`, and advances the cache past its tokens.
    ///
    /// x may be the scratch's `x_out`. Without a `workspace` of [`LinearAttentionConfig::workspace_bytes`], the call
    /// allocates one in stream order.
    ///
    /// # Safety
    ///
    /// Each of the scratch's buffers lies on the stream's device and has room for what [`LinearAttentionScratch::specs`]
    /// gives for T tokens. They stay allocated while the result is used and until the queued work has run, and
    /// nothing else uses them during the call.
    pub unsafe fn forward<'s>(
        &self,
        stream: &Stream,
        x: View<'_>,
        cache: &mut LinearAttentionCache<'_>,
        scratch: &'s LinearAttentionScratch,
        workspace: Option<ViewMut<'_>>,
    ) -> Result<LayerOutput<'s>> {
        let (config, weights, x, dtype) = (&self.config, &self.weights, x.raw, self.weights.in_proj_qkv.dtype());
        let (read, state, history) = (weights.named(), cache.state.raw, cache.conv.raw);
        stream.raise_fault()?;
        check::devices(&[("x", Some(&x))], stream.device())?;
        check::devices(&read, stream.device())?;
        let pass = halves::pass(stream, dtype, checks::input(&x, dtype, config.hidden_size)?, self.route)?;
        checks::aligned("state", &state, config.state_spec()?)?;
        checks::aligned("conv", &history, config.conv_spec(dtype)?)?;
        let written = [("state", Some(&state)), ("conv", Some(&history)), ("workspace", check::raw(&workspace))];
        let specs = LinearAttentionScratch::specs(config, dtype, pass.tokens)?;
        let [x_norm, u, z, a, b, c, y, rest @ ..] = buffers(specs, scratch.pointers(), &x, &written, &read)?;
        let [gated, .., x_out] = rest;
        if pass.tokens == 0 {
            return Ok(LayerOutput { x: View::new(x_out), choice: pass.choice });
        }
        let [filter, a_log, dt_bias, norm] =
            [weights.conv1d, weights.a_log, weights.dt_bias, weights.norm].map(|view| view.raw);
        let recurrence = Recurrence { config, filter, a_log, dt_bias, norm, state, history, u, z, a, b, c, y, gated };
        let projections =
            [(weights.in_proj_qkv, u), (weights.in_proj_z, z), (weights.in_proj_a, a), (weights.in_proj_b, b)];
        // SAFETY: the caller vouches for the scratch, the rest is borrowed, and all passed the checks of device, shape
        // and overlap.
        let choice = pass.run(workspace, |pass| unsafe {
            pass.normalize(x, &halves::norm(weights.input_layernorm, config.eps), x_norm)?;
            halves::project(pass, x_norm, projections)?;
            let choice = pass.scoped(|pass| recurrence.run(pass))?;
            halves::finish(pass, x, (weights.out_proj, &weights.mlp, config.eps), rest).map(|()| choice)
        })?;
        Ok(LayerOutput { x: View::new(x_out), choice })
    }
}
