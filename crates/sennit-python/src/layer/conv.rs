//! The causal convolution, its backward and its update.

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use sennit::Route;
use sennit::ops::layer::{
    ConvGradients, ConvInputs, ConvOptions, ConvOutputGradients, ConvOutputs, ConvPlan, ConvUpdateInputs,
    ConvUpdateOutputs, ConvUpdatePlan,
};

use super::{Tensors, finish_all};
use crate::caller::{Object, Output};
use crate::dlpack::Borrowed;
use crate::error::{Result, guard};
use crate::trace;

const OTHERS: [&str; 3] = ["bias", "initial_states", "seq_idx"];

fn views<'a>(tensors: &'a Tensors<'_, 3>) -> ConvInputs<'a> {
    let mut inputs = ConvInputs::new(tensors.x.view(), tensors.weight.view());
    [inputs.bias, inputs.initial_states, inputs.seq_idx] = tensors.others.each_ref().map(Borrowed::optional_view);
    inputs
}

fn options(silu: bool, route: Option<Route>) -> ConvOptions {
    let mut options = ConvOptions::default();
    (options.silu, options.route) = (silu, route);
    options
}

/// Returns out, the final states and the route. `final_states` is a tensor to fill, `...` for a new one, or `None`.
#[pyfunction]
pub fn conv_forward<'py>(
    inputs: &Bound<'py, PyTuple>,
    silu: bool,
    final_states: &Object<'py>,
) -> Result<(Object<'py>, Option<Object<'py>>, &'static str)> {
    guard(|| {
        let (caller, tensors) = Tensors::borrow(inputs, OTHERS)?;
        let plan = ConvPlan::new(caller.stream(), &views(&tensors), &options(silu, None))?;

        let mut out = caller.allocate_in_order_of("out", &tensors.x)?;
        let mut final_states = caller.optional_output("final_states_out", final_states, plan.states_spec())?;
        let mut outputs = ConvOutputs::new(out.view_mut()?);
        outputs.final_states = Output::optional_view_mut(&mut final_states)?;
        let bytes = plan.forward_workspace_bytes(&outputs)?;
        caller.run(plan.choice(), bytes, |workspace| plan.forward(&mut outputs, workspace))?;
        Ok((out.finish()?, Output::optional_finish(final_states)?, plan.choice().route.name()))
    })
}

/// Returns the `wanted` gradients, and `None` for the others. `incoming` holds those of out and of the final states.
#[pyfunction]
pub fn conv_backward<'py>(
    inputs: &Bound<'py, PyTuple>,
    silu: bool,
    route: Option<&str>,
    incoming: (Object<'py>, Object<'py>),
    wanted: [bool; 4],
) -> Result<Bound<'py, PyTuple>> {
    guard(|| {
        let ((caller, tensors), route) = (Tensors::borrow(inputs, OTHERS)?, route.map(str::parse).transpose()?);
        let plan = ConvPlan::new(caller.stream(), &views(&tensors), &options(silu, route))?;
        let d_out = caller.input("dout", &incoming.0)?;
        let d_states = caller.optional_input("dfinal_states", &incoming.1)?;
        let mut incoming = ConvOutputGradients::new(d_out.view());
        incoming.final_states = Borrowed::optional_view(&d_states);

        let mut results = tensors.gradients(&caller, ["dx", "dweight", "dbias", "dinitial_states"], wanted)?;
        let [x, weight, bias, states] = results.each_mut().map(Output::optional_view_mut);
        let mut gradients = ConvGradients::default();
        (gradients.x, gradients.weight, gradients.bias, gradients.initial_states) = (x?, weight?, bias?, states?);
        let mut workspace = caller.workspace(plan.backward_workspace_bytes(&incoming, &gradients)?)?;
        let workspace = Output::optional_view_mut(&mut workspace)?;
        let backward = || plan.backward(&incoming, &mut gradients, workspace);
        trace::run_backward(inputs.py(), "causal_conv1d_fn_backward", plan.choice().route, backward)?;
        finish_all(inputs.py(), results)
    })
}

/// Returns the output.
#[pyfunction]
pub fn conv_update<'py>(conv_state: &Object<'py>, inputs: &Bound<'py, PyTuple>, silu: bool) -> Result<Object<'py>> {
    guard(|| {
        let (caller, tensors) = Tensors::borrow(inputs, ["bias", "cache_seqlens", "conv_state_indices"])?;
        let mut views = ConvUpdateInputs::new(tensors.x.view(), tensors.weight.view());
        [views.bias, views.cache_seqlens, views.conv_state_indices] =
            tensors.others.each_ref().map(Borrowed::optional_view);
        let plan = ConvUpdatePlan::new(caller.stream(), &views, &options(silu, None))?;

        let mut state = caller.given("conv_state", conv_state)?;
        let mut out = caller.allocate_in_order_of("out", &tensors.x)?;
        let mut outputs = ConvUpdateOutputs::new(state.view_mut()?, out.view_mut()?);
        caller.run(plan.choice(), plan.workspace_bytes(&outputs)?, |workspace| plan.run(&mut outputs, workspace))?;

        state.finish()?;
        Ok(out.finish()?)
    })
}
