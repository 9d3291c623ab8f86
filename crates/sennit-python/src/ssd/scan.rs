//! The scan with its backward, and the scan over packed chunks.

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use sennit::ops::ssd::{
    Chunking, ForwardOutputs, GradientOutputs, Inputs, OutputGradients, ScanPlan, VarlenOutputs, VarlenPlan,
};

use super::arguments::{self, Tensors};
use crate::caller::{Object, Output};
use crate::dlpack::Borrowed;
use crate::error::{Error, Result, guard};
use crate::outline::{self, Outline};
use crate::trace;

/// Returns out, the final states, the varlen states, the tape and the route. Varlen states come with `cu_seqlens`.
/// `tape` is a tensor to fill, `...` for a new one, or `None`.
#[pyfunction]
pub fn ssd_forward<'py>(
    inputs: &Bound<'py, PyTuple>,
    options: &Bound<'py, PyTuple>,
    cu_seqlens: &Object<'py>,
    with_final_states: bool,
    tape: &Object<'py>,
) -> Result<Bound<'py, PyTuple>> {
    guard(|| {
        let py = inputs.py();
        let (caller, tensors) = Tensors::borrow(inputs)?;
        let cu_seqlens = caller.optional_input("cu_seqlens", cu_seqlens)?;
        let mut inputs = tensors.inputs();
        inputs.cu_seqlens = Borrowed::optional_view(&cu_seqlens);
        let plan = ScanPlan::new(caller.stream(), &inputs, &arguments::options(options)?.1)?;

        let mut out = caller.allocate("out", plan.out_spec())?;
        let mut final_states =
            with_final_states.then(|| caller.allocate("final_states", plan.final_states_spec())).transpose()?;
        let mut varlen_states =
            inputs.cu_seqlens.map(|_| caller.allocate("varlen_states", plan.varlen_states_spec()?)).transpose()?;
        let mut tape = caller.optional_output("the tape", tape, plan.tape_spec())?;

        let mut outputs = ForwardOutputs::new(out.view_mut()?);
        outputs.final_states = Output::optional_view_mut(&mut final_states)?;
        outputs.varlen_states = Output::optional_view_mut(&mut varlen_states)?;
        outputs.tape = Output::optional_view_mut(&mut tape)?;
        caller.run(plan.choice(), plan.forward_workspace_bytes(&outputs)?, |workspace| {
            plan.forward(&mut outputs, workspace)
        })?;

        let (finish, route) = (Output::optional_finish, plan.choice().route.name());
        Ok((out.finish()?, finish(final_states)?, finish(varlen_states)?, finish(tape)?, route).into_pyobject(py)?)
    })
}

/// The size of the tape that [`ssd_forward`] would make for such inputs on that GPU, or with `None` on the host.
#[pyfunction]
pub fn ssd_tape_bytes(gpu: Option<u32>, inputs: [Option<Outline>; 10], options: &Bound<'_, PyTuple>) -> Result<usize> {
    guard(|| {
        let (stream, views) = outline::views(gpu, &inputs)?;
        let [Some(x), Some(dt), Some(a), Some(b), Some(c), others @ ..] = views else {
            return Err(Error::value("x, dt, A, B and C are needed".into()));
        };
        let mut inputs = Inputs::new(x, dt, a, b, c);
        [inputs.d, inputs.z, inputs.dt_bias, inputs.initial_states, inputs.seq_idx] = others;
        Ok(ScanPlan::new(&stream, &inputs, &arguments::options(options)?.1)?.tape_spec().bytes())
    })
}

const GRADIENTS: [&str; 9] = ["dx", "ddt", "dA", "dB", "dC", "dD", "dz", "ddt_bias", "dinitial_states"];

/// Returns the `wanted` gradients, and `None` for the others. `recorded` is the forward's tape and its route, or `None`
/// if a forward would still take that route. `incoming` holds the gradients of out and of the final states.
#[pyfunction]
pub fn ssd_backward<'py>(
    inputs: &Bound<'py, PyTuple>,
    options: &Bound<'py, PyTuple>,
    recorded: (Object<'py>, Option<String>),
    incoming: (Object<'py>, Object<'py>),
    wanted: [bool; 9],
) -> Result<Bound<'py, PyTuple>> {
    guard(|| {
        let py = inputs.py();
        let (caller, tensors) = Tensors::borrow(inputs)?;
        let (inputs, (_, mut options)) = (tensors.inputs(), arguments::options(options)?);
        options.route = recorded.1.as_deref().map(str::parse).transpose()?;
        let plan = ScanPlan::new(caller.stream(), &inputs, &options)?;
        let route = plan.choice().route;

        let tape = caller.input("the tape", &recorded.0)?;
        let d_out = caller.optional_input("dout", &incoming.0)?;
        let d_states = caller.optional_input("dfinal_states", &incoming.1)?;
        let incoming = OutputGradients::new(Borrowed::optional_view(&d_out), Borrowed::optional_view(&d_states));

        let required = [inputs.x, inputs.dt, inputs.a, inputs.b, inputs.c].map(Some);
        let views = required.into_iter().chain([inputs.d, inputs.z, inputs.dt_bias, inputs.initial_states]);
        let mut results = [const { None }; 9];
        for (index, view) in views.enumerate().filter(|&(index, _)| wanted[index]) {
            results[index] = view.map(|view| caller.allocate(GRADIENTS[index], view.spec())).transpose()?;
        }

        let [x, dt, a, b, c, d, z, dt_bias, initial_states] = results.each_mut().map(Output::optional_view_mut);
        let mut gradients = GradientOutputs::default();
        (gradients.x, gradients.dt, gradients.a, gradients.b, gradients.c) = (x?, dt?, a?, b?, c?);
        (gradients.d, gradients.z, gradients.dt_bias, gradients.initial_states) = (d?, z?, dt_bias?, initial_states?);
        let mut workspace = caller.workspace(plan.backward_workspace_bytes(&incoming, &gradients)?)?;
        let (tape, workspace) = (tape.view(), Output::optional_view_mut(&mut workspace)?);

        // SAFETY: autograd passes the tape, inputs, options and route of one forward, and refuses any of those tensors
        // that torch saw modified since.
        let backward = || unsafe { plan.backward(tape, &incoming, &mut gradients, workspace) };
        trace::run_backward(py, "mamba_chunk_scan_combined_backward", route, backward)?;

        let results = results.into_iter().map(Output::optional_finish).collect::<PyResult<Vec<_>>>()?;
        Ok(PyTuple::new(py, results)?)
    })
}

/// Fills `out`, and returns the states of the last and of the intermediate chunks. `chunks` holds `cu_chunk_seqlens`
/// and those two lists of indices, which `every_state` replaces by one list of all chunks.
#[pyfunction]
pub fn ssd_varlen<'py>(
    inputs: &Bound<'py, PyTuple>,
    options: &Bound<'py, PyTuple>,
    chunks: (Object<'py>, Object<'py>, Object<'py>),
    out: &Object<'py>,
    every_state: bool,
    state_dtype: Option<&Object<'py>>,
) -> Result<(Object<'py>, Option<Object<'py>>)> {
    guard(|| {
        let (caller, tensors) = Tensors::borrow(inputs)?;
        let (chunk_size, options) = arguments::options(options)?;
        if !chunk_size.is_power_of_two() {
            return Err(Error::value(format!("chunk_size is {chunk_size}: expected a power of two")));
        }
        let offsets = caller.input("cu_chunk_seqlens", &chunks.0)?;
        let (mut last, mut others) = (None, None);
        if !every_state {
            last = Some(caller.input("last_chunk_indices", &chunks.1)?);
            others = caller.optional_input("intermediate_chunk_indices", &chunks.2)?;
        }
        let mut chunking = Chunking::new(offsets.view(), Borrowed::optional_view(&last));
        chunking.intermediate_chunk_indices = Borrowed::optional_view(&others);
        let plan = VarlenPlan::new(caller.stream(), &tensors.inputs(), &chunking, &options)?;

        let dtype = state_dtype.map(arguments::state_dtype).transpose()?;
        let mut out = caller.given("out", out)?;
        let mut states = caller.allocate("states", plan.states_spec(dtype)?)?;
        let intermediate = plan.intermediate_states_spec(dtype)?;
        let mut intermediate = intermediate.map(|spec| caller.allocate("intermediate_states", spec)).transpose()?;

        let mut outputs = VarlenOutputs::new(out.view_mut()?, states.view_mut()?);
        outputs.intermediate_states = Output::optional_view_mut(&mut intermediate)?;
        caller.run(plan.choice(), plan.workspace_bytes(&outputs)?, |workspace| plan.run(&mut outputs, workspace))?;

        out.finish()?;
        Ok((states.finish()?, Output::optional_finish(intermediate)?))
    })
}
