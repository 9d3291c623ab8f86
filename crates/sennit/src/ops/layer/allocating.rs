//! The operations as functions that allocate their results.

use super::{
    ConvGradients, ConvInputs, ConvOptions, ConvOutputGradients, ConvOutputs, ConvPlan, ConvUpdateInputs,
    ConvUpdateOutputs, ConvUpdatePlan, NormGradients, NormInputs, NormOptions, NormPlan,
};
use crate::{DType, Result, Stream, Tensor, View, ViewMut};

/// The results of [`conv`], in x's dtype.
#[derive(Debug)]
#[non_exhaustive]
pub struct ConvForward {
    /// `[b, dim, T]`.
    pub out: Tensor,
    /// The last inputs, `[b, dim, W - 1]`, unless [`ConvInputs::seq_idx`] is given.
    pub final_states: Option<Tensor>,
}

/// The gradient of each input of [`conv`] that was given. Those of the weight and the bias are fp32.
#[derive(Debug)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct ConvBackward {
    pub x: Tensor,
    pub weight: Tensor,
    pub bias: Option<Tensor>,
    pub initial_states: Option<Tensor>,
}

/// The gradient of each input of [`norm`] that was given. Those of the weight and the bias are fp32.
#[derive(Debug)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct NormBackward {
    pub x: Tensor,
    pub weight: Tensor,
    pub bias: Option<Tensor>,
    pub z: Option<Tensor>,
}

fn like(stream: &Stream, view: View<'_>) -> Result<Tensor> {
    Tensor::empty(stream, view.spec())
}

fn widened(stream: &Stream, view: View<'_>) -> Result<Tensor> {
    Tensor::empty(stream, view.spec().with_dtype(DType::F32))
}

fn lent(tensor: &mut Option<Tensor>) -> Option<ViewMut<'_>> {
    tensor.as_mut().map(Tensor::view_mut)
}

/// The causal convolution. Its results are row-major, so a GPU is faster with a [`ConvPlan`] and a transposed output.
pub fn conv(stream: &Stream, inputs: &ConvInputs<'_>, options: &ConvOptions) -> Result<ConvForward> {
    let plan = ConvPlan::new(stream, inputs, options)?;
    let mut out = like(stream, inputs.x)?;
    let mut final_states = inputs.seq_idx.is_none().then(|| Tensor::empty(stream, plan.states_spec())).transpose()?;
    plan.forward(&mut ConvOutputs { out: out.view_mut(), final_states: lent(&mut final_states) }, None)?;
    Ok(ConvForward { out, final_states })
}

/// The gradients of [`conv`]. It needs no earlier call.
pub fn conv_backward(
    stream: &Stream,
    inputs: &ConvInputs<'_>,
    options: &ConvOptions,
    incoming: &ConvOutputGradients<'_>,
) -> Result<ConvBackward> {
    let plan = ConvPlan::new(stream, inputs, options)?;
    let (mut x, mut weight) = (like(stream, inputs.x)?, widened(stream, inputs.weight)?);
    let mut bias = inputs.bias.map(|bias| widened(stream, bias)).transpose()?;
    let mut initial_states = inputs.initial_states.map(|states| like(stream, states)).transpose()?;
    let mut gradients = ConvGradients {
        x: Some(x.view_mut()),
        weight: Some(weight.view_mut()),
        bias: lent(&mut bias),
        initial_states: lent(&mut initial_states),
    };
    plan.backward(incoming, &mut gradients, None)?;
    Ok(ConvBackward { x, weight, bias, initial_states })
}

/// Convolves new tokens, and moves them into `conv_state`, as [`ConvUpdateOutputs`] describes. Returns the output.
pub fn conv_update(
    stream: &Stream,
    inputs: &ConvUpdateInputs<'_>,
    options: &ConvOptions,
    mut conv_state: ViewMut<'_>,
) -> Result<Tensor> {
    let plan = ConvUpdatePlan::new(stream, inputs, options)?;
    let mut out = like(stream, inputs.x)?;
    plan.run(&mut ConvUpdateOutputs::new(conv_state.view_mut(), out.view_mut()), None)?;
    Ok(out)
}

/// The gated RMS norm, in x's shape and dtype.
pub fn norm(stream: &Stream, inputs: &NormInputs<'_>, options: &NormOptions) -> Result<Tensor> {
    let plan = NormPlan::new(stream, inputs, options)?;
    let mut out = like(stream, inputs.x)?;
    plan.forward(&mut out.view_mut(), None)?;
    Ok(out)
}

/// The gradients of [`norm`], given that of its output. It needs no earlier call.
pub fn norm_backward(
    stream: &Stream,
    inputs: &NormInputs<'_>,
    options: &NormOptions,
    d_out: View<'_>,
) -> Result<NormBackward> {
    let plan = NormPlan::new(stream, inputs, options)?;
    let (mut x, mut weight) = (like(stream, inputs.x)?, widened(stream, inputs.weight)?);
    let mut bias = inputs.bias.map(|bias| widened(stream, bias)).transpose()?;
    let mut z = inputs.z.map(|z| like(stream, z)).transpose()?;
    let mut gradients = NormGradients {
        x: Some(x.view_mut()),
        weight: Some(weight.view_mut()),
        bias: lent(&mut bias),
        z: lent(&mut z),
    };
    plan.backward(d_out, &mut gradients, None)?;
    Ok(NormBackward { x, weight, bias, z })
}
