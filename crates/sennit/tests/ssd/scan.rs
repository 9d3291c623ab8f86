//! The buffers and the errors of both scans.

use sennit::DType::{BF16, F32, F64, I32, U8};
use sennit::ops::ssd::{
    self, Chunking, ForwardOutputs, GradientOutputs, Inputs, Options, OutputGradients, ScanPlan, VarlenOutputs,
    VarlenPlan,
};
use sennit::{Device, Error, Result, Route, Stream, Tensor, ViewMut};

use crate::common::{assert_refused, values, waves};
use crate::{list, zeros};

/// x, dt, A, B and C, with 4 heads of size 8 in 2 groups of size 16.
fn tensors(rows: &[usize]) -> [Tensor; 5] {
    let with = |sizes: &[usize], phase| waves(&[rows, sizes].concat(), phase);
    let a = Tensor::from_slice(&Stream::cpu(), &[-0.01f32, -0.1, -1.0, -4.0], &[4]).unwrap();
    [with(&[4, 8], 0.0), with(&[4], 1.0), a, with(&[2, 16], 2.0), with(&[2, 16], 3.0)]
}

fn inputs([x, dt, a, b, c]: &[Tensor; 5]) -> Inputs<'_> {
    Inputs::new(x.view(), dt.view(), a.view(), b.view(), c.view())
}

#[test]
fn without_tokens_the_state_and_its_gradient_pass_through() -> Result<()> {
    let (stream, tensors) = (Stream::cpu(), tensors(&[2, 0]));
    let (state, d_state) = (waves(&[2, 4, 8, 16], 0.0), waves(&[2, 4, 8, 16], 1.0));
    let mut inputs = inputs(&tensors);
    inputs.initial_states = Some(state.view());
    let (forward, context) = ssd::training_forward(&stream, &inputs, &Options::softplus())?;
    let gradients = ssd::training_backward(&context, &OutputGradients::new(None, d_state.view()))?;
    assert_eq!(values(&forward.final_states), values(&state));
    assert_eq!(values(&gradients.initial_states.unwrap()), values(&d_state));
    assert_eq!(values(&gradients.a), [0.0; 4]);
    Ok(())
}

#[test]
fn one_gradient_alone_comes_from_a_workspace_of_the_reported_size() -> Result<()> {
    let (stream, tensors, d_state) = (Stream::cpu(), tensors(&[1, 70]), waves(&[1, 4, 8, 16], 0.0));
    let plan = ScanPlan::new(&stream, &inputs(&tensors), &Options::softplus())?;
    let (mut out, mut tape) = (Tensor::empty(&stream, plan.out_spec())?, Tensor::empty(&stream, plan.tape_spec())?);
    let mut outputs = ForwardOutputs::new(out.view_mut());
    outputs.tape = Some(tape.view_mut());
    plan.forward(&mut outputs, None)?;

    let incoming = OutputGradients::new(None, d_state.view());
    let (mut da, mut wanted) = (waves(&[4], 0.0), GradientOutputs::default());
    wanted.a = Some(da.view_mut());
    let bytes = plan.backward_workspace_bytes(incoming, &wanted)?;
    let mut buffer = vec![0xffu8; bytes + 2];
    for size in [bytes - 1, bytes] {
        let workspace = ViewMut::from_slice(&mut buffer[1..=size], &[size])?;
        // SAFETY: this plan's forward wrote the tape.
        let result = unsafe { plan.backward(tape.view(), &incoming, &mut wanted, Some(workspace)) };
        if size < bytes { assert_refused(result, "workspace has") } else { result? }
    }
    assert_eq!([buffer[0], buffer[bytes + 1]], [0xff; 2]);
    let (_, context) = ssd::training_forward(&stream, &inputs(&tensors), &Options::softplus())?;
    let incoming = OutputGradients::new(zeros(F32, &[1, 70, 4, 8]), d_state.view());
    assert_eq!(values(&da), values(&ssd::training_backward(&context, &incoming)?.a));
    Ok(())
}

#[test]
fn bad_inputs_are_named() {
    let (stream, tensors) = (Stream::cpu(), tensors(&[2, 3]));
    let refuses = |edit: &dyn Fn(&mut Inputs<'_>), words| {
        let mut inputs = inputs(&tensors);
        edit(&mut inputs);
        assert_refused(ScanPlan::new(&stream, &inputs, &Options::default()), words);
    };
    refuses(&|i| i.x = zeros(F32, &[3, 4, 8]), "x has shape [3, 4, 8]: expected [batch, tokens, heads, head size]");
    refuses(&|i| i.x = zeros(F64, &[2, 3, 4, 8]), "x has dtype float64");
    refuses(&|i| i.x = zeros(F32, &[2, 3, 4, 257]), "x has 257 channels in a head: expected 1 to 256");
    refuses(&|i| i.b = zeros(F32, &[2, 3, 2, 0]), "B has 0 channels of state");
    refuses(&|i| i.b = zeros(F32, &[2, 3, 0, 16]), "B has 0 groups");
    refuses(&|i| i.b = zeros(F32, &[2, 3, 3, 16]), "B has 3 groups, but x has 4 heads");
    refuses(&|i| i.b = zeros(F32, &[2, 4, 2, 16]), "expected [2, 3, 2, 16]");
    refuses(&|i| i.c = zeros(BF16, &[2, 3, 1, 16]), "C has shape [2, 3, 1, 16]");
    refuses(&|i| i.dt = zeros(I32, &[2, 3, 4]), "dt has dtype int32");
    refuses(&|i| i.dt = zeros(F32, &[2, 4, 3]), "expected [2, 3, 4]");
    refuses(&|i| i.a = zeros(F32, &[4, 8]), "A has shape [4, 8]");
    refuses(&|i| i.d = Some(zeros(F32, &[32])), "expected [4] or [4, 8]");
    refuses(&|i| i.z = Some(zeros(F32, &[2, 3, 32])), "z has shape [2, 3, 32]");
    refuses(&|i| i.dt_bias = Some(zeros(F32, &[])), "dt_bias has shape []");
    refuses(&|i| i.initial_states = Some(zeros(F32, &[2, 4, 16, 8])), "expected [2, 4, 8, 16]");
    refuses(&|i| i.seq_idx = Some(zeros(F32, &[2, 3])), "seq_idx has dtype float32");
    refuses(&|i| i.seq_idx = Some(zeros(I32, &[6])), "seq_idx has shape [6]");
    refuses(&|i| i.cu_seqlens = Some(list(&[0, 3])), "x has a batch of 2");
}

#[test]
fn bad_options_are_named() {
    let (stream, tensors) = (Stream::cpu(), tensors(&[1, 3]));
    for (dt_limit, route, words) in [
        ((1.0, 0.5), None, "dt_limit is (1, 0.5)"),
        ((0.0, f32::NAN), None, "dt_limit is (0, NaN)"),
        ((0.0, 1.0), Some(Route::Hopper), "the hopper route needs a GPU"),
    ] {
        let mut options = Options::default();
        (options.dt_limit, options.route) = (dt_limit, route);
        assert_refused(ssd::forward(&stream, &inputs(&tensors), &options), words);
    }
}

#[test]
fn a_bad_output_is_refused_before_anything_is_written() -> Result<()> {
    let (stream, tensors, mut out) = (Stream::cpu(), tensors(&[1, 70]), waves(&[1, 70, 4, 8], 1.0));
    let plan = ScanPlan::new(&stream, &inputs(&tensors), &Options::default())?;
    let (mut short, mut states) =
        (Tensor::zeros(&stream, U8, &[plan.tape_spec().bytes() - 1])?, waves(&[1, 4, 8, 16], 0.0));
    let mut outputs = ForwardOutputs::new(out.view_mut());
    outputs.tape = Some(short.view_mut());
    assert_refused(plan.forward(&mut outputs, None), "the tape has");
    (outputs.tape, outputs.varlen_states) = (None, Some(states.view_mut()));
    assert_refused(plan.forward(&mut outputs, None), "cu_seqlens is not given");
    // SAFETY: the elements are those of a live tensor, and a call refuses arguments that overlap.
    let x = unsafe { ViewMut::from_raw(Device::Cpu, tensors[0].ptr(), F32, &[1, 70, 4, 8], None) }?;
    assert_refused(plan.forward(&mut ForwardOutputs::new(x), None), "out overlaps x");

    let mut wanted = GradientOutputs::default();
    wanted.z = Some(out.view_mut());
    assert_refused(plan.backward_workspace_bytes(OutputGradients::default(), &wanted), "dz is asked for, but z is not");
    assert_eq!(values(&out), values(&waves(&[1, 70, 4, 8], 1.0)));
    Ok(())
}

#[test]
fn varlen_states_rule_out_a_backward() -> Result<()> {
    let (stream, tensors) = (Stream::cpu(), tensors(&[1, 3]));
    let mut inputs = inputs(&tensors);
    inputs.cu_seqlens = Some(list(&[0, 3]));
    let forward = ssd::forward(&stream, &inputs, &Options::softplus())?;
    assert_eq!(values(&forward.varlen_states.unwrap()), values(&forward.final_states));
    let plan = ScanPlan::new(&stream, &inputs, &Options::softplus())?;
    let (mut out, mut states, mut tape) =
        (forward.out, forward.final_states, Tensor::empty(&stream, plan.tape_spec())?);
    let mut outputs = ForwardOutputs::new(out.view_mut());
    (outputs.varlen_states, outputs.tape) = (Some(states.view_mut()), Some(tape.view_mut()));
    let refusal = plan.forward(&mut outputs, None).err();
    assert!(matches!(refusal, Some(Error::NotImplemented(message)) if message.contains("no backward")));
    Ok(())
}

#[test]
fn bad_chunks_ids_and_picks_are_named() -> Result<()> {
    let (stream, tensors, options) = (Stream::cpu(), tensors(&[10]), Options::default());
    let (mut good, chunking) = (inputs(&tensors), Chunking::new(list(&[0, 4, 10]), list(&[1])));
    (good.seq_idx, good.initial_states) = (Some(list(&[1, 1])), Some(zeros(F32, &[2, 4, 8, 16])));
    let refuses = |edit: &dyn Fn(&mut Inputs<'_>, &mut Chunking<'_>), words| {
        let (mut inputs, mut chunking) = (good, chunking);
        edit(&mut inputs, &mut chunking);
        assert_refused(ssd::varlen_forward(&stream, &inputs, &chunking, None, &options), words);
    };
    refuses(&|i, _| i.seq_idx = None, "seq_idx is missing");
    refuses(&|i, _| i.seq_idx = Some(zeros(I32, &[10])), "an id for each chunk");
    refuses(&|i, _| i.seq_idx = Some(list(&[0, 2])), "seq_idx[1] is 2, but initial_states has 2 states");
    refuses(&|i, _| i.cu_seqlens = Some(list(&[0, 10])), "cu_seqlens is given");
    refuses(&|_, c| c.cu_chunk_seqlens = list(&[0, 4, 3]), "cu_chunk_seqlens[2] is 3");
    refuses(&|_, c| c.last_chunk_indices = Some(list(&[2])), "last_chunk_indices[0] is 2");
    refuses(&|_, c| c.intermediate_chunk_indices = Some(list(&[-2, -3])), "intermediate_chunk_indices[1] is -3");
    refuses(&|_, c| c.intermediate_chunk_indices = c.last_chunk_indices.take(), "without last_chunk_indices");
    assert_refused(ssd::varlen_forward(&stream, &good, &chunking, Some(I32), &options), "the states' dtype is int32");

    let (mut out, mut states, mut others) =
        (waves(&[10, 4, 8], 0.0), waves(&[1, 4, 8, 16], 0.0), waves(&[1, 4, 8, 16], 0.0));
    let mut outputs = VarlenOutputs::new(out.view_mut(), states.view_mut());
    outputs.intermediate_states = Some(others.view_mut());
    assert_refused(VarlenPlan::new(&stream, &good, &chunking, &options)?.run(&mut outputs, None), "both or neither");
    Ok(())
}

#[test]
fn sizes_past_the_limits_are_refused_at_once() {
    for (shape, words) in [
        ([1, (1 << 30) + 1, 1, 8], "2^30"),
        ([(1 << 24) + 1, 1, 1, 8], "2^24"),
        ([1, 1, (1 << 15) + 1, 8], "32768"),
        ([1 << 20, 1, 1 << 15, 256], "2^48"),
    ] {
        let x = zeros(F32, &shape);
        let inputs = Inputs::new(x, zeros(F32, &shape[..3]), zeros(F32, &shape[2..3]), x, x);
        assert_refused(ScanPlan::new(&Stream::cpu(), &inputs, &Options::default()), words);
    }
}
