//! The steps between the mixers, on whichever device the call runs.
//!
//! The unsafe functions ask for the promises of [`crate::ops::layer::decoder`].

use super::MlpWeights;
use super::matvec::{Finish, Matvec};
use super::norm::Norm;
use super::space::Space;
use crate::op::choose::{self, Forced};
use crate::ops::layer::project::{self, Projection};
use crate::ops::layer::{Combine, combine};
use crate::tensor::RawView;
use crate::{Choice, DType, DevicePtr, Result, Route, Stream, TensorSpec, View};

/// What all steps of one call share.
#[derive(Clone, Copy)]
pub(super) struct Pass<'a> {
    pub stream: &'a Stream,
    pub dtype: DType,
    pub tokens: usize,
    /// The route that the caller asked for.
    pub forced: Option<Route>,
    /// That of the layers' own kernels.
    pub choice: Choice,
}

impl<'a> Pass<'a> {
    pub fn new(stream: &'a Stream, dtype: DType, tokens: usize, forced: Option<Route>) -> Result<Self> {
        let untuned = (dtype != DType::BF16).then_some("the tuned kernels need bf16");
        let choice = choose::route("decoder_layer", stream.properties(), Forced::read(forced)?, untuned)?;
        Ok(Self { stream, dtype, tokens, forced, choice })
    }

    /// Room for `[T, width]`.
    pub fn rows(&self, space: &mut Space, width: usize) -> RawView {
        space.take(TensorSpec::of(self.dtype, &[self.tokens, width]))
    }

    /// The workspace of [`Self::project`].
    pub fn gemm_space(&self, space: &mut Space) -> DevicePtr {
        space.bytes(project::workspace_bytes(self.stream)).ptr
    }

    /// Projects x, or its norm, with each weight.
    pub unsafe fn project(
        &self,
        x: RawView,
        norm: Option<Norm>,
        projections: &[Projection<'_>],
        finish: Finish,
        workspace: DevicePtr,
    ) -> Result<()> {
        let (stream, route, result) = (self.stream, self.choice.route, |index: usize| projections[index].1);
        // SAFETY: the caller's promise.
        unsafe {
            if let Some(matvec) = Matvec::new(stream, x, norm, projections) {
                return matvec.finished_by(finish).run(stream, route);
            }
            norm.map_or(Ok(()), |norm| norm.run(stream, x))?;
            project::forward(stream, norm.map_or(x, |norm| norm.out), projections, workspace)?;
            match finish {
                Finish::Nothing => Ok(()),
                Finish::Residual { x, sum } => combine(stream, route, Combine::Add, [result(0), x, sum]),
                Finish::Gated { product } => combine(stream, route, Combine::SiluGate, [result(0), result(1), product]),
            }
        }
    }

    /// All that follows the mixer. `buffers` are a scratch's last seven, from the mixer's gated output on.
    pub unsafe fn finish_layer(
        &self,
        x: RawView,
        (out_proj, mlp, eps): (View<'_>, &MlpWeights<'_>, f32),
        [mixed, o, x_resid, x_norm2, gate_act, up_act, x_out]: [RawView; 7],
        MlpSpace { product, gemm }: MlpSpace,
    ) -> Result<()> {
        let norm = Norm { weight: mlp.post_attention_layernorm.raw, out: x_norm2, eps };
        let widening = [(mlp.gate_proj, gate_act), (mlp.up_proj, up_act)];
        // SAFETY: the caller's promise. x is not read after the first step, so it may be `x_out`.
        unsafe {
            self.project(mixed, None, &[(out_proj, o)], Finish::Residual { x, sum: x_resid }, gemm)?;
            self.project(x_resid, Some(norm), &widening, Finish::Gated { product }, gemm)?;
            self.project(product, None, &[(mlp.down_proj, x_out)], Finish::Residual { x: x_resid, sum: x_out }, gemm)
        }
    }
}

/// What a layer's projections keep in the workspace. The mixer uses the same bytes in between.
#[derive(Clone, Copy)]
pub(super) struct MlpSpace {
    pub product: RawView,
    pub gemm: DevicePtr,
}

impl MlpSpace {
    pub fn carve(pass: &Pass<'_>, space: &mut Space, intermediate_size: usize) -> Self {
        Self { product: pass.rows(space, intermediate_size), gemm: pass.gemm_space(space) }
    }

    /// The workspace of a layer whose mixer needs `mixer_bytes`.
    pub fn layer_bytes(pass: &Pass<'_>, intermediate_size: usize, mixer_bytes: usize) -> usize {
        let mut space = Space::imagined(pass.stream);
        Self::carve(pass, &mut space, intermediate_size);
        space.needed().max(mixer_bytes)
    }
}
