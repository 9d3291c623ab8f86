//! The delta rule's three passes. Each borrows, plans, allocates, and runs without the GIL.
//!
//! For each result Python passes a tensor to fill, `...` for a new one, or `None` if it is not wanted.

mod arguments;

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use sennit::ops::delta_rule::{
    ChunkPlan, ForwardOutputs, GradientOutputs, Inputs, OutputGradients, RecurrentOutputs, RecurrentPlan, StatePool,
};
use sennit::{DType, TensorSpec};

use self::arguments::Tensors;
use crate::caller::{Object, Output};
use crate::dlpack::Borrowed;
use crate::error::{Error, Result, guard};
use crate::outline::{self, Outline};
use crate::trace;

/// Returns o, the final state, beta after its activation, the tape, the intermediate states and the route.
///
/// `requests` are for the first four. To ask for intermediate states, pass a function that counts a packed batch's
/// chunks: it is called once the offsets have passed their checks.
#[pyfunction]
#[pyo3(signature = (op, inputs, options, requests, count_chunks = None))]
pub fn chunk_forward<'py>(
    op: &str,
    inputs: &Bound<'py, PyTuple>,
    options: &Bound<'py, PyTuple>,
    requests: (Object<'py>, Object<'py>, Object<'py>, Object<'py>),
    count_chunks: Option<&Object<'py>>,
) -> Result<Bound<'py, PyTuple>> {
    guard(|| {
        let py = inputs.py();
        let (caller, tensors) = Tensors::borrow(inputs)?;
        let plan = ChunkPlan::new(caller.stream(), &tensors.inputs(), &arguments::options(options)?)?;

        let mut o = caller.output("out", &requests.0, plan.o_spec())?;
        let mut final_state = caller.optional_output("final_state_out", &requests.1, plan.final_state_spec())?;
        let mut beta_active = caller.optional_output("beta_active", &requests.2, plan.beta_active_spec())?;
        let mut tape = caller.optional_output("state_checkpoints", &requests.3, plan.tape_spec())?;
        let mut states = count_chunks
            .map(|count| caller.allocate("states", plan.intermediate_states_spec(count.call0()?.extract()?)?))
            .transpose()?;

        let mut outputs = ForwardOutputs::new(o.view_mut()?);
        outputs.final_state = Output::optional_view_mut(&mut final_state)?;
        outputs.beta_active = Output::optional_view_mut(&mut beta_active)?;
        outputs.tape = Output::optional_view_mut(&mut tape)?;
        outputs.intermediate_states = Output::optional_view_mut(&mut states)?;
        let mut workspace = caller.workspace(plan.forward_workspace_bytes(&outputs)?)?;
        let workspace = Output::optional_view_mut(&mut workspace)?;

        trace::run(py, op, plan.choice(), || plan.forward(&mut outputs, workspace))?;

        let finish = Output::optional_finish;
        let (o, route) = (o.finish()?, plan.choice().route.name());
        Ok((o, finish(final_state)?, finish(beta_active)?, finish(tape)?, finish(states)?, route).into_pyobject(py)?)
    })
}

/// The size of the tape that [`chunk_forward`] would make for such inputs on that GPU, or with `None` on the host.
#[pyfunction]
pub fn chunk_tape_bytes(gpu: Option<u32>, inputs: [Option<Outline>; 9], options: &Bound<'_, PyTuple>) -> Result<usize> {
    guard(|| {
        let (stream, views) = outline::views(gpu, &inputs)?;
        let [Some(q), Some(k), Some(v), g, beta, others @ ..] = views else {
            return Err(Error::value("q, k and v are needed".into()));
        };
        let mut inputs = Inputs::new(q, k, v, g, beta);
        [inputs.a_log, inputs.dt_bias, inputs.initial_state, inputs.cu_seqlens] = others;
        Ok(ChunkPlan::new(&stream, &inputs, &arguments::options(options)?)?.tape_spec().bytes())
    })
}

const GRADIENTS: [&str; 8] = ["dq", "dk", "dv", "dg", "dbeta", "dA_log", "ddt_bias", "dinitial_state"];

/// Returns the eight gradients. `recorded` is the forward's tape and its route, or `None` if a forward would still take
/// that route. `incoming` holds the gradients of o and of the final state. With `widen`, the last three new gradients
/// are fp32 and not of their inputs' dtypes.
#[pyfunction]
pub fn chunk_backward<'py>(
    op: &str,
    inputs: &Bound<'py, PyTuple>,
    options: &Bound<'py, PyTuple>,
    recorded: (Object<'py>, Option<String>),
    incoming: (Object<'py>, Object<'py>),
    requests: [Object<'py>; 8],
    widen: bool,
) -> Result<Bound<'py, PyTuple>> {
    guard(|| {
        let py = inputs.py();
        let (caller, tensors) = Tensors::borrow(inputs)?;
        let (inputs, mut options) = (tensors.inputs(), arguments::options(options)?);
        options.route = recorded.1.as_deref().map(str::parse).transpose()?;
        let plan = ChunkPlan::new(caller.stream(), &inputs, &options)?;
        let route = plan.choice().route;

        let tape = caller.input("state_checkpoints", &recorded.0)?;
        let d_o = caller.optional_input("do", &incoming.0)?;
        let d_final_state = caller.optional_input("dfinal_state", &incoming.1)?;
        let incoming = OutputGradients::new(Borrowed::optional_view(&d_o), Borrowed::optional_view(&d_final_state));

        let spec = |input: Option<sennit::View<'_>>| input.map(|input| input.spec());
        let state = spec(inputs.initial_state).unwrap_or(plan.final_state_spec());
        let [q, k, v] = [inputs.q, inputs.k, inputs.v].map(|input| Some(input.spec()));
        let specs = [q, k, v, spec(inputs.g), spec(inputs.beta), spec(inputs.a_log), spec(inputs.dt_bias), Some(state)];
        let mut results = [const { None }; 8];
        for (index, spec) in specs.into_iter().enumerate() {
            let Some(spec) = spec else { continue };
            let spec = if widen && index >= 5 { TensorSpec::new(DType::F32, spec.shape())? } else { spec };
            results[index] = caller.optional_output(GRADIENTS[index], &requests[index], spec)?;
        }

        let [dq, dk, dv, dg, d_beta, d_a_log, d_dt_bias, d_state] = results.each_mut().map(Output::optional_view_mut);
        let mut gradients = GradientOutputs::default();
        (gradients.q, gradients.k, gradients.v, gradients.g, gradients.beta) = (dq?, dk?, dv?, dg?, d_beta?);
        (gradients.a_log, gradients.dt_bias, gradients.initial_state) = (d_a_log?, d_dt_bias?, d_state?);
        let mut workspace = caller.workspace(plan.backward_workspace_bytes(&incoming, &gradients)?)?;
        let (tape, workspace) = (tape.view(), Output::optional_view_mut(&mut workspace)?);

        // SAFETY: autograd, the operators and the training context pass the tape, inputs, options and route of one
        // forward, and refuse any of those tensors that torch saw modified since.
        trace::run_backward(py, op, route, || unsafe { plan.backward(tape, &incoming, &mut gradients, workspace) })?;

        let results = results.into_iter().map(Output::optional_finish).collect::<PyResult<Vec<_>>>()?;
        Ok(PyTuple::new(py, results)?)
    })
}

/// Returns o and the final state. A `pool` takes the place of the initial state in `inputs`, and of the final state.
#[pyfunction]
pub fn recurrent<'py>(
    inputs: &Bound<'py, PyTuple>,
    options: &Bound<'py, PyTuple>,
    requests: (Object<'py>, Object<'py>),
    pool: Option<&Object<'py>>,
    indices: &Object<'py>,
) -> Result<(Object<'py>, Option<Object<'py>>)> {
    guard(|| {
        let (caller, tensors) = Tensors::borrow(inputs)?;
        let plan = RecurrentPlan::new(caller.stream(), &tensors.inputs(), &arguments::options(options)?)?;

        let mut o = caller.output("out", &requests.0, plan.o_spec())?;
        let mut final_state = caller.optional_output("final_state", &requests.1, plan.final_state_spec())?;
        let mut pool = pool.map(|pool| caller.given("initial_state", pool)).transpose()?;
        let indices = caller.optional_input("ssm_state_indices", indices)?;

        let mut outputs = RecurrentOutputs::new(o.view_mut()?);
        outputs.final_state = Output::optional_view_mut(&mut final_state)?;
        outputs.pool =
            Output::optional_view_mut(&mut pool)?.map(|pool| StatePool::new(pool, Borrowed::optional_view(&indices)));
        caller.run(plan.choice(), plan.workspace_bytes(&outputs)?, |workspace| plan.run(&mut outputs, workspace))?;

        Ok((o.finish()?, Output::optional_finish(pool.or(final_state))?))
    })
}
