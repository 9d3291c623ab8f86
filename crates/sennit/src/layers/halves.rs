//! What both layers do before and after their mixer. Every step's result is kept, so none is fused with the next.
//!
//! The unsafe functions ask for the promises of [`crate::ops::layer::decoder`].

use super::MlpWeights;
use crate::decoder::product::Finish;
use crate::decoder::{Linear, Norm, Pass};
use crate::ops::layer::{Combine, combine};
use crate::tensor::RawView;
use crate::{DType, Result, Route, Stream, View};

pub(super) fn pass<'a>(stream: &'a Stream, dtype: DType, tokens: usize, route: Option<Route>) -> Result<Pass<'a>> {
    if stream.is_batch_invariant() {
        return Err(crate::Error::NotImplemented(
            "single layers are not batch invariant: use a whole model or a Decoder".into(),
        ));
    }
    Pass::new("decoder_layer", stream, dtype, tokens, route)
}

/// These layers' norms multiply by `1 + weight`.
pub(super) fn norm(weight: View<'_>, eps: f32) -> Norm<'_> {
    Norm { weight, eps, zero_centered: true }
}

/// Writes the product of x with each weight to the buffer beside it.
pub(super) unsafe fn project<const N: usize>(
    pass: &mut Pass<'_>,
    x: RawView,
    projections: [(View<'_>, RawView); N],
) -> Result<()> {
    let (linears, outs) = (projections.map(|(weight, _)| Linear::new(weight)), projections.map(|(_, out)| out));
    // SAFETY: the caller's promise.
    pass.scoped(|pass| unsafe { pass.multiply(x, None, &linears.each_ref(), &outs, Finish::Plain) })
}

/// All that follows the mixer. `buffers` are a scratch's last seven, from the mixer's gated output on.
pub(super) unsafe fn finish(
    pass: &mut Pass<'_>,
    x: RawView,
    (out_proj, mlp, eps): (View<'_>, &MlpWeights<'_>, f32),
    [mixed, o, x_resid, x_norm2, gate_act, up_act, x_out]: [RawView; 7],
) -> Result<()> {
    let (stream, route, is_real, product) = (pass.stream, pass.route, pass.is_real(), pass.take(gate_act.spec()));
    // SAFETY: the caller's promise. x is not read after the first sum, so it may be `x_out`.
    unsafe {
        let join = |how, views| if is_real { combine(stream, route, how, views) } else { Ok(()) };
        project(pass, mixed, [(out_proj, o)])?;
        join(Combine::Add, [o, x, x_resid])?;
        pass.normalize(x_resid, &norm(mlp.post_attention_layernorm, eps), x_norm2)?;
        project(pass, x_norm2, [(mlp.gate_proj, gate_act), (mlp.up_proj, up_act)])?;
        join(Combine::SiluGate, [gate_act, up_act, product])?;
        project(pass, product, [(mlp.down_proj, x_out)])?;
        join(Combine::Add, [x_out, x_resid, x_out])
    }
}

/// The workspace that all but the mixer may need.
pub(super) fn workspace_bytes(pass: &Pass<'_>, intermediate_size: usize) -> Result<usize> {
    pass.measure(|pass| {
        pass.rows(intermediate_size);
        pass.library_space();
        Ok(())
    })
}
