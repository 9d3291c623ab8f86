//! Runs a case through the public API.

use sennit::ops::ssd::{self, Chunking, ForwardOutputs, GradientOutputs, Inputs, Options, OutputGradients, ScanPlan};
use sennit::{Error, Result, Stream, Tensor, View};

use super::reference::GRADIENTS;
use super::{Batch, Case, Data, Pass};
use crate::array::{Array, Results, download, empty_like, view};

/// A tensor with a row for each token, between margins of NaN.
struct Slice {
    buffer: Tensor,
    margin: usize,
    shape: Vec<usize>,
    strides: Vec<i64>,
}

impl Slice {
    fn upload(case: &Case, array: &Array, stream: &Stream) -> Result<Self> {
        let (margin, width) = (case.margin, array.shape[2..].iter().product::<usize>());
        let pitch = width + 2 * margin;
        let wide = Array::new(array.dtype, &[array.shape[0], array.shape[1], pitch], |i| {
            let column = (i % pitch).checked_sub(margin).filter(|&column| column < width);
            column.map_or(f32::NAN, |column| array.values[i / pitch * width + column])
        });
        let strides = [array.shape[1] * pitch, pitch, width / array.shape[2], 1].map(|stride| stride as i64);
        let kept = usize::from(matches!(case.batch, Batch::Chunked(..)))..array.shape.len();
        let (shape, strides) = (array.shape[kept.clone()].to_vec(), strides[kept].to_vec());
        Ok(Self { buffer: wide.upload(stream)?, margin, shape, strides })
    }

    fn view(&self) -> Result<View<'_>> {
        let (device, dtype) = (self.buffer.device(), self.buffer.dtype());
        let first = self.buffer.ptr().add_bytes(self.margin * dtype.size());
        // SAFETY: these are the buffer's elements without the margins, and the view borrows it.
        unsafe { View::from_raw(device, first, dtype, &self.shape, Some(&self.strides)) }
    }
}

/// Also returns the fault that the forward reported.
pub fn run(case: &Case, data: &Data, stream: &Stream, options: &Options) -> Result<(Results, Option<Error>)> {
    let slice = |array: &Array| Slice::upload(case, array, stream);
    let optional = |array: &Option<Array>| array.as_ref().map(|array| array.upload(stream)).transpose();
    let (x, dt, a, b, c) =
        (slice(&data.x)?, slice(&data.dt)?, data.a.upload(stream)?, slice(&data.b)?, slice(&data.c)?);
    let (d, z, dt_bias) = (optional(&data.d)?, data.z.as_ref().map(slice).transpose()?, optional(&data.dt_bias)?);
    let (states, seq_idx, offsets) =
        (optional(&data.initial_states)?, optional(&data.seq_idx)?, optional(&data.offsets)?);
    let mut inputs = Inputs::new(x.view()?, dt.view()?, a.view(), b.view()?, c.view()?);
    (inputs.d, inputs.z, inputs.dt_bias) = (view(&d), z.as_ref().map(Slice::view).transpose()?, view(&dt_bias));
    (inputs.initial_states, inputs.seq_idx) = (view(&states), view(&seq_idx));

    if let (Batch::Chunked(..), Some(offsets)) = (case.batch, &offsets) {
        let (last, others) = (optional(&data.last_chunk_indices)?, optional(&data.intermediate_chunk_indices)?);
        let mut chunking = Chunking::new(offsets.view(), view(&last));
        chunking.intermediate_chunk_indices = view(&others);
        let forward = ssd::varlen_forward(stream, &inputs, &chunking, Some(case.state_dtype), options)?;
        let (others, fault) = (forward.intermediate_states, stream.synchronize().err());
        let results = [("out", Some(forward.out)), ("states", Some(forward.states)), ("intermediate", others)];
        return Ok((download(results)?, fault));
    }

    inputs.cu_seqlens = view(&offsets);
    let plan = ScanPlan::new(stream, &inputs, options)?;
    let empty = |spec| Tensor::empty(stream, spec);
    let mut out = empty(plan.out_spec())?;
    let mut final_states = case.final_states.then(|| empty(plan.final_states_spec())).transpose()?;
    let mut varlen_states = (case.pass == Pass::VarlenStates).then(|| empty(plan.varlen_states_spec()?)).transpose()?;
    let mut tape = (case.pass == Pass::Training).then(|| empty(plan.tape_spec())).transpose()?;
    let mut outputs = ForwardOutputs::new(out.view_mut());
    [outputs.final_states, outputs.varlen_states, outputs.tape] =
        [&mut final_states, &mut varlen_states, &mut tape].map(|tensor| tensor.as_mut().map(Tensor::view_mut));
    plan.forward(&mut outputs, None)?;
    let fault = stream.synchronize().err();
    let mut results = download([("out", Some(out)), ("final_states", final_states), ("states", varlen_states)])?;

    if let Some(tape) = tape.filter(|_| fault.is_none()) {
        let (d_out, d_final_states) = (slice(&data.d_out)?, optional(&data.d_final_states)?);
        results.extend(backward(&plan, &inputs, &tape, &OutputGradients::new(d_out.view()?, view(&d_final_states)))?);
    }
    Ok((results, fault))
}

fn backward(plan: &ScanPlan<'_>, x: &Inputs<'_>, tape: &Tensor, incoming: &OutputGradients<'_>) -> Result<Results> {
    let inputs = [Some(x.x), Some(x.dt), Some(x.a), Some(x.b), Some(x.c), x.d, x.z, x.dt_bias, x.initial_states];
    let mut tensors = empty_like(plan.stream(), inputs)?;
    let mut d = GradientOutputs::default();
    [d.x, d.dt, d.a, d.b, d.c, d.d, d.z, d.dt_bias, d.initial_states] =
        tensors.each_mut().map(|tensor| tensor.as_mut().map(Tensor::view_mut));
    // SAFETY: this plan's forward wrote the tape, and neither it nor the inputs have changed since.
    unsafe { plan.backward(tape.view(), incoming, &mut d, None) }?;
    download(GRADIENTS.into_iter().zip(tensors))
}
