//! TEMPORARY: the plans' signatures, until their bodies land.
#![allow(unused_variables, missing_docs, clippy::missing_safety_doc)]

use super::*;
use crate::{Choice, Result, Stream, TensorSpec, View, ViewMut};

pub struct ChunkPlan<'a>(&'a ());

impl<'a> ChunkPlan<'a> {
    /// Checks the inputs and picks the route. For a backward, set `options.route` to the forward's route.
    pub fn new(stream: &'a Stream, inputs: &Inputs<'a>, options: &Options) -> Result<Self> {
        todo!()
    }
    pub fn choice(&self) -> Choice {
        todo!()
    }
    pub fn o_spec(&self) -> TensorSpec {
        todo!()
    }
    pub fn final_state_spec(&self) -> TensorSpec {
        todo!()
    }
    /// `chunks` is NT for a packed batch; `None` means ceil(T/64) + N - 1. It is ignored for a dense one.
    pub fn intermediate_states_spec(&self, chunks: Option<usize>) -> Result<TensorSpec> {
        todo!()
    }
    /// fp32 [B*T, HV].
    pub fn beta_active_spec(&self) -> TensorSpec {
        todo!()
    }
    /// u8 [bytes], never empty.
    pub fn tape_spec(&self) -> TensorSpec {
        todo!()
    }
    pub fn forward_workspace_bytes(&self, outputs: &ForwardOutputs<'_>) -> Result<usize> {
        todo!()
    }
    /// A workspace is any dense tensor with enough bytes. With `None`, one is allocated on the stream if needed.
    pub fn forward(&self, outputs: &mut ForwardOutputs<'_>, workspace: Option<ViewMut<'_>>) -> Result<()> {
        todo!()
    }
    pub fn backward_workspace_bytes(
        &self,
        incoming: &OutputGradients<'_>,
        gradients: &GradientOutputs<'_>,
    ) -> Result<usize> {
        todo!()
    }
    pub unsafe fn backward(
        &self,
        tape: View<'_>,
        incoming: &OutputGradients<'_>,
        gradients: &mut GradientOutputs<'_>,
        workspace: Option<ViewMut<'_>>,
    ) -> Result<()> {
        todo!()
    }
}

pub struct RecurrentPlan<'a>(&'a ());

impl<'a> RecurrentPlan<'a> {
    /// With a pool, leave `inputs.initial_state` as `None`.
    pub fn new(stream: &'a Stream, inputs: &Inputs<'a>, options: &Options) -> Result<Self> {
        todo!()
    }
    pub fn choice(&self) -> Choice {
        todo!()
    }
    pub fn o_spec(&self) -> TensorSpec {
        todo!()
    }
    pub fn final_state_spec(&self) -> TensorSpec {
        todo!()
    }
    /// 0 unless something must be staged.
    pub fn workspace_bytes(&self, outputs: &RecurrentOutputs<'_>) -> Result<usize> {
        todo!()
    }
    pub fn run(&self, outputs: &mut RecurrentOutputs<'_>, workspace: Option<ViewMut<'_>>) -> Result<()> {
        todo!()
    }
}
