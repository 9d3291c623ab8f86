//! The linear-attention decoder layer.

use super::matvec::{Finish, Matvec};
use super::norm::Norm;
use super::pass::{MlpSpace, Pass};
use super::recurrence::Recurrence;
use super::space::Workspace;
use super::{LayerOutput, LinearAttentionConfig, LinearAttentionScratch, LinearAttentionWeights, checks, delta_step};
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
        let pass = Pass::new(stream, dtype, checks::input(&x, dtype, config.hidden_size)?, self.route)?;
        checks::aligned("state", &state, config.state_spec()?)?;
        checks::aligned("conv", &history, config.conv_spec(dtype)?)?;
        let written = [("state", Some(&state)), ("conv", Some(&history)), ("workspace", check::raw(&workspace))];
        let specs = LinearAttentionScratch::specs(config, dtype, pass.tokens)?;
        let [x_norm, u, z, a, b, c, y, rest @ ..] = checks::buffers(specs, scratch.pointers(), &x, &written, &read)?;
        let [gated, .., x_out] = rest;
        if pass.tokens == 0 {
            return Ok(LayerOutput { x: View::new(x_out), choice: pass.choice });
        }
        let [filter, a_log, dt_bias, norm] =
            [weights.conv1d, weights.a_log, weights.dt_bias, weights.norm].map(|view| view.raw);
        let recurrence = Recurrence { config, filter, a_log, dt_bias, norm, state, history, u, z, a, b, c, y, gated };
        let workspace = Workspace::new(stream, workspace, recurrence.layer_bytes(&pass)?)?;
        let space = MlpSpace::carve(&pass, &mut workspace.space(), config.intermediate_size);

        let norm = Some(Norm { weight: weights.input_layernorm.raw, out: x_norm, eps: config.eps });
        let projections =
            [(weights.in_proj_qkv, u), (weights.in_proj_z, z), (weights.in_proj_a, a), (weights.in_proj_b, b)];
        // SAFETY: the caller vouches for the scratch, the rest is borrowed, and all passed the checks of device, shape
        // and overlap.
        unsafe {
            let choice = match Matvec::new(stream, x, norm, &projections) {
                Some(matvec) if delta_step::fits(config) => {
                    matvec.convolved(filter, history, c).run(stream, pass.choice.route)?;
                    delta_step::run(&pass, &recurrence)?;
                    pass.choice
                }
                _ => {
                    pass.project(x, norm, &projections, Finish::Nothing, space.gemm)?;
                    recurrence.run(&pass, &mut workspace.space())?
                }
            };
            pass.finish_layer(x, (weights.out_proj, &weights.mlp, config.eps), rest, space)?;
            Ok(LayerOutput { x: View::new(x_out), choice })
        }
    }
}
