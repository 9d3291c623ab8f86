//! The gated RMS norm and its backward.

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use sennit::Route;
use sennit::ops::layer::{NormGradients, NormInputs, NormOptions, NormPlan};

use super::{Tensors, finish_all};
use crate::caller::{Caller, Object, Output};
use crate::dlpack::Borrowed;
use crate::error::{Error, Result, guard};
use crate::{options, trace};

const OTHERS: [&str; 2] = ["bias", "z"];

/// `given` holds eps, `group_size` and `norm_before_gate`.
fn plan<'a>(
    caller: &'a Caller<'_>,
    tensors: &'a Tensors<'_, 2>,
    given: &Bound<'_, PyTuple>,
    route: Option<Route>,
) -> Result<NormPlan<'a>> {
    let mut inputs = NormInputs::new(tensors.x.view(), tensors.weight.view());
    [inputs.bias, inputs.z] = tensors.others.each_ref().map(Borrowed::optional_view);
    let size: Option<i64> =
        options::read("group_size", &*given.get_borrowed_item(1)?, "an integer below 2^63, or None")?;
    let refusal = |size| Error::value(format!("group_size is {size}: expected at least 1"));
    let mut options = NormOptions::default();
    options.eps = options::read("eps", &*given.get_borrowed_item(0)?, "a number")?;
    options.group_size = size.map(|size| usize::try_from(size).map_err(|_| refusal(size))).transpose()?;
    options.norm_before_gate = given.get_borrowed_item(2)?.is_truthy()?;
    options.route = route;
    Ok(NormPlan::new(caller.stream(), &inputs, &options)?)
}

/// Returns out and the route.
#[pyfunction]
pub fn norm_forward<'py>(
    inputs: &Bound<'py, PyTuple>,
    options: &Bound<'py, PyTuple>,
) -> Result<(Object<'py>, &'static str)> {
    guard(|| {
        let (caller, tensors) = Tensors::borrow(inputs, OTHERS)?;
        let plan = plan(&caller, &tensors, options, None)?;
        let mut out = caller.allocate("out", plan.out_spec())?;
        let mut view = out.view_mut()?;
        caller
            .run(plan.choice(), plan.forward_workspace_bytes(&view)?, |workspace| plan.forward(&mut view, workspace))?;
        Ok((out.finish()?, plan.choice().route.name()))
    })
}

/// Returns the `wanted` gradients, and `None` for the others.
#[pyfunction]
pub fn norm_backward<'py>(
    inputs: &Bound<'py, PyTuple>,
    options: &Bound<'py, PyTuple>,
    route: Option<&str>,
    d_out: &Object<'py>,
    wanted: [bool; 4],
) -> Result<Bound<'py, PyTuple>> {
    guard(|| {
        let ((caller, tensors), route) = (Tensors::borrow(inputs, OTHERS)?, route.map(str::parse).transpose()?);
        let (plan, d_out) = (plan(&caller, &tensors, options, route)?, caller.input("dout", d_out)?);

        let mut results = tensors.gradients(&caller, ["dx", "dweight", "dbias", "dz"], wanted)?;
        let [x, weight, bias, z] = results.each_mut().map(Output::optional_view_mut);
        let (d_out, mut gradients) = (d_out.view(), NormGradients::default());
        (gradients.x, gradients.weight, gradients.bias, gradients.z) = (x?, weight?, bias?, z?);
        let mut workspace = caller.workspace(plan.backward_workspace_bytes(d_out, &gradients)?)?;
        let workspace = Output::optional_view_mut(&mut workspace)?;
        trace::run_backward(inputs.py(), "rmsnorm_fn_backward", plan.choice().route, || {
            plan.backward(d_out, &mut gradients, workspace)
        })?;
        finish_all(inputs.py(), results)
    })
}
