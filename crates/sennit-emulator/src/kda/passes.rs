//! Runs a case through the public API.

use sennit::ops::delta_rule::{self, ChunkPlan, ForwardOutputs, GradientOutputs, Inputs, Options, OutputGradients};
use sennit::{Error, Result, Stream, Tensor, TensorSpec};

use super::{Batch, Case, Data, Pass};
use crate::array::{Array, Results, download, empty_like, view};

/// What the kernels of each pass report goes to `faults`.
pub fn run(case: &Case, data: &Data, stream: &Stream, options: &Options, faults: &mut Vec<Error>) -> Result<Results> {
    let upload = |array: &Array| array.upload(stream);
    let optional = |array: &Option<Array>| array.as_ref().map(upload).transpose();
    let (q, k, v) = (upload(&data.q)?, upload(&data.k)?, upload(&data.v)?);
    let (g, beta) = (upload(&data.g)?, upload(&data.beta)?);
    let (a_log, dt_bias) = (optional(&data.a_log)?, optional(&data.dt_bias)?);
    let (initial_state, cu_seqlens) = (optional(&data.initial_state)?, optional(&data.cu_seqlens)?);
    let mut inputs = Inputs::new(q.view(), k.view(), v.view(), g.view(), beta.view());
    (inputs.a_log, inputs.dt_bias) = (view(&a_log), view(&dt_bias));
    (inputs.initial_state, inputs.cu_seqlens) = (view(&initial_state), view(&cu_seqlens));

    if case.pass == Pass::Recurrent {
        let forward = delta_rule::recurrent(stream, &inputs, options)?;
        faults.extend(stream.synchronize().err());
        return download([("o", Some(forward.o)), ("final_state", Some(forward.final_state))]);
    }

    let plan = ChunkPlan::new(stream, &inputs, options)?;
    let empty = |wanted: bool, spec: TensorSpec| wanted.then(|| Tensor::empty(stream, spec)).transpose();
    let chunks = match case.batch {
        // Spare rows leave room for spare states.
        Batch::Packed(lengths, spare) => Some(lengths.iter().chain([&spare]).map(|length| length.div_ceil(64)).sum()),
        Batch::Dense(..) => None,
    };
    let mut o = Tensor::empty(stream, plan.o_spec())?;
    let mut final_state = empty(case.final_state, plan.final_state_spec())?;
    let mut states = empty(case.pass == Pass::IntermediateStates, plan.intermediate_states_spec(chunks)?)?;
    let mut beta_active = empty(case.pass == Pass::Training, plan.beta_active_spec())?;
    let mut tape = empty(case.pass == Pass::Training, plan.tape_spec())?;
    let mut outputs = ForwardOutputs::new(o.view_mut());
    [outputs.final_state, outputs.intermediate_states, outputs.beta_active, outputs.tape] =
        [&mut final_state, &mut states, &mut beta_active, &mut tape].map(|t| t.as_mut().map(Tensor::view_mut));
    plan.forward(&mut outputs, None)?;
    faults.extend(stream.synchronize().err());
    let mut results =
        download([("o", Some(o)), ("final_state", final_state), ("states", states), ("beta_active", beta_active)])?;

    if let Some(tape) = tape {
        let (d_o, d_final_state) = (upload(&data.d_o)?, optional(&data.d_final_state)?);
        let incoming = OutputGradients::new(d_o.view(), view(&d_final_state));
        results.extend(backward(&plan, &inputs, &tape, &incoming, faults)?);
    }
    Ok(results)
}

fn backward(
    plan: &ChunkPlan<'_>,
    x: &Inputs<'_>,
    tape: &Tensor,
    incoming: &OutputGradients<'_>,
    faults: &mut Vec<Error>,
) -> Result<Results> {
    let names = ["dq", "dk", "dv", "dg", "dbeta", "dA_log", "ddt_bias", "dinitial_state"];
    let inputs = [Some(x.q), Some(x.k), Some(x.v), x.g, x.beta, x.a_log, x.dt_bias, x.initial_state];
    let mut tensors = empty_like(plan.stream(), inputs)?;
    let mut d = GradientOutputs::default();
    [d.q, d.k, d.v, d.g, d.beta, d.a_log, d.dt_bias, d.initial_state] =
        tensors.each_mut().map(|tensor| tensor.as_mut().map(Tensor::view_mut));
    // SAFETY: this plan's forward wrote the tape, and neither it nor the inputs have changed since.
    unsafe { plan.backward(tape.view(), incoming, &mut d, None) }?;
    faults.extend(plan.stream().synchronize().err());
    download(names.into_iter().zip(tensors))
}
