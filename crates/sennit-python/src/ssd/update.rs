//! One token's update of states in place.

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use sennit::ops::ssd::{Options, UpdateInputs, UpdateOutputs, UpdatePlan};

use crate::caller::{Caller, Object};
use crate::dlpack::Borrowed;
use crate::error::{Result, guard};

/// Returns the output. `inputs` holds x, dt, A, B, C, D, z, dt_bias and the slots.
#[pyfunction]
pub fn ssd_update<'py>(state: &Object<'py>, inputs: &Bound<'py, PyTuple>, dt_softplus: bool) -> Result<Object<'py>> {
    guard(|| {
        let caller = Caller::of("x", &*inputs.get_borrowed_item(0)?)?;
        let required = |index, name| caller.input(name, &*inputs.get_borrowed_item(index)?);
        let optional = |index, name| caller.optional_input(name, &*inputs.get_borrowed_item(index)?);
        let (x, dt, a) = (required(0, "x")?, required(1, "dt")?, required(2, "A")?);
        let (b, c, d, z) = (required(3, "B")?, required(4, "C")?, optional(5, "D")?, optional(6, "z")?);
        let (dt_bias, slots) = (optional(7, "dt_bias")?, optional(8, "state_batch_indices")?);

        let mut views = UpdateInputs::new(x.view(), dt.view(), a.view(), b.view(), c.view());
        [views.d, views.z, views.dt_bias, views.state_batch_indices] =
            [&d, &z, &dt_bias, &slots].map(Borrowed::optional_view);
        let mut options = Options::default();
        options.dt_softplus = dt_softplus;
        let plan = UpdatePlan::new(caller.stream(), &views, &options)?;

        let mut state = caller.given("state", state)?;
        let mut out = caller.allocate("out", plan.out_spec())?;
        let mut outputs = UpdateOutputs::new(state.view_mut()?, out.view_mut()?);
        caller.run(plan.choice(), plan.workspace_bytes(&outputs)?, |workspace| plan.run(&mut outputs, workspace))?;

        state.finish()?;
        Ok(out.finish()?)
    })
}
