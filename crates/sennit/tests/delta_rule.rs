//! The delta rule's Rust interface, on the CPU. The example `kda_training` checks its numbers.

mod common;

use common::{assert_refused, values, waves};
use sennit::ops::delta_rule::{
    self, ChunkPlan, ForwardOutputs, GradientOutputs, Inputs, Options, OutputGradients, StatePool,
};
use sennit::{DType, Device, DevicePtr, Result, Stream, Tensor, View, ViewMut};

const ROWS: [usize; 4] = [1, 70, 2, 8];

/// q, k, v, g and beta.
fn rows(shape: [usize; 4]) -> [Tensor; 5] {
    std::array::from_fn(|i| waves(if i == 4 { &shape[..3] } else { &shape }, i as f32))
}

fn inputs([q, k, v, g, beta]: &[Tensor; 5]) -> Inputs<'_> {
    Inputs::new(q.view(), k.view(), v.view(), g.view(), beta.view())
}

fn fused() -> Options {
    Options::fused(Some(-5.0))
}

#[test]
fn decode_in_a_pool_matches_the_chunks() -> Result<()> {
    let (stream, tensors) = (Stream::cpu(), rows(ROWS));
    let chunked = delta_rule::forward(&stream, &inputs(&tensors), &fused())?;
    let mut pool = Tensor::zeros(&stream, DType::F32, &[3, 2, 8, 8])?;
    let slots = View::from_slice(&[2i64], &[1])?;
    let o = delta_rule::decode(&stream, &inputs(&tensors), &fused(), StatePool::new(pool.view_mut(), slots))?;
    let close = |a: &[f32], b: &[f32]| a.len() == b.len() && a.iter().zip(b).all(|(a, b)| (a - b).abs() < 1e-5);
    assert!(close(&values(&o), &values(&chunked.o)));
    assert!(close(&values(&pool)[256..], &values(&chunked.final_state)));
    assert_eq!(values(&pool)[..256], [0.0; 256]);
    Ok(())
}

#[test]
fn a_missing_g_is_zero_and_a_missing_beta_is_one() -> Result<()> {
    let (stream, tensors) = (Stream::cpu(), rows(ROWS));
    let (zeros, ones) = (Tensor::zeros(&stream, DType::F32, &ROWS)?, [1.0f32; 140]);
    let (mut given, mut missing) = (inputs(&tensors), inputs(&tensors));
    (given.g, given.beta) = (Some(zeros.view()), Some(View::from_slice(&ones, &ROWS[..3])?));
    (missing.g, missing.beta) = (None, None);
    let run = |inputs| -> Result<_> {
        let (forward, context) = delta_rule::training_forward(&stream, &inputs, &fused())?;
        let gradients = delta_rule::training_backward(&context, &OutputGradients::new(forward.o.view(), None))?;
        Ok((values(&forward.o), values(&gradients.k)))
    };
    assert_eq!(run(given)?, run(missing)?);
    Ok(())
}

#[test]
fn tensors_at_odd_addresses_give_the_same_bits() -> Result<()> {
    let (stream, tensors) = (Stream::cpu(), rows(ROWS));
    let bytes = |tensor: &Tensor| -> Vec<u8> {
        [0].into_iter().chain(values(tensor).into_iter().flat_map(f32::to_ne_bytes)).collect()
    };
    let (v, mut o) = (bytes(&tensors[2]), bytes(&tensors[0]));
    let mut shifted = inputs(&tensors);
    // SAFETY: each buffer holds one byte and then the elements, and is left alone while its view lives.
    let out = unsafe {
        shifted.v = View::from_raw(Device::Cpu, DevicePtr::from_host(v.as_ptr().add(1)), DType::F32, &ROWS, None)?;
        ViewMut::from_raw(Device::Cpu, DevicePtr::from_host(o.as_mut_ptr().add(1)), DType::F32, &ROWS, None)?
    };
    ChunkPlan::new(&stream, &shifted, &fused())?.forward(&mut ForwardOutputs::new(out), None)?;
    assert_eq!(o, bytes(&delta_rule::forward(&stream, &inputs(&tensors), &fused())?.o));
    Ok(())
}

#[test]
fn without_tokens_the_state_and_its_gradient_pass_through() -> Result<()> {
    let (stream, tensors) = (Stream::cpu(), rows([2, 0, 2, 8]));
    let (state, d_state, a_log) = (waves(&[2, 2, 8, 8], 0.0), waves(&[2, 2, 8, 8], 1.0), waves(&[2], 2.0));
    let mut inputs = inputs(&tensors);
    (inputs.initial_state, inputs.a_log) = (Some(state.view()), Some(a_log.view()));
    let (forward, context) = delta_rule::training_forward(&stream, &inputs, &fused())?;
    let gradients = delta_rule::training_backward(&context, &OutputGradients::new(None, d_state.view()))?;
    assert_eq!(values(&forward.final_state), values(&state));
    assert_eq!(values(&delta_rule::recurrent(&stream, &inputs, &fused())?.final_state), values(&state));
    assert_eq!(values(&gradients.initial_state.unwrap()), values(&d_state));
    assert_eq!(values(&gradients.a_log.unwrap()), [0.0; 2]);
    Ok(())
}

#[test]
fn without_sequences_every_row_is_zero() -> Result<()> {
    let (stream, tensors, mut o) = (Stream::cpu(), rows(ROWS), waves(&ROWS, 1.0));
    let mut inputs = inputs(&tensors);
    inputs.cu_seqlens = Some(View::from_slice(&[0i32], &[1])?);
    ChunkPlan::new(&stream, &inputs, &fused())?.forward(&mut ForwardOutputs::new(o.view_mut()), None)?;
    assert!(values(&o).iter().all(|&value| value == 0.0));
    Ok(())
}

#[test]
fn a_workspace_of_the_reported_size_serves_at_any_address() -> Result<()> {
    let (stream, tensors) = (Stream::cpu(), rows(ROWS));
    let (forward, context) = delta_rule::training_forward(&stream, &inputs(&tensors), &fused())?;
    let (tape, incoming) = (context.state_checkpoints().view(), OutputGradients::new(forward.o.view(), None));
    let plan = ChunkPlan::new(&stream, &inputs(&tensors), &fused())?;
    let (mut dv, mut wanted) = (waves(&ROWS, 0.0), GradientOutputs::default());
    wanted.v = Some(dv.view_mut());

    let bytes = plan.backward_workspace_bytes(incoming, &wanted)?;
    let mut buffer = vec![0xffu8; bytes + 2];
    let mut run = |size: usize| {
        let workspace = ViewMut::from_slice(&mut buffer[1..=size], &[size])?;
        // SAFETY: the forward wrote this tape for the same inputs and options.
        unsafe { plan.backward(tape, &incoming, &mut wanted, Some(workspace)) }
    };
    assert_refused(run(bytes - 1), "workspace has");
    run(bytes)?;
    assert_eq!([buffer[0], buffer[bytes + 1]], [0xff; 2]);
    assert_eq!(values(&dv), values(&delta_rule::training_backward(&context, &incoming)?.v));
    Ok(())
}

#[test]
fn a_bad_output_is_refused_before_anything_is_written() -> Result<()> {
    let (stream, tensors, mut o) = (Stream::cpu(), rows(ROWS), waves(&ROWS, 1.0));
    let plan = ChunkPlan::new(&stream, &inputs(&tensors), &fused())?;
    let mut short = Tensor::zeros(&stream, DType::U8, &[plan.tape_spec().bytes() - 1])?;
    let mut outputs = ForwardOutputs::new(o.view_mut());
    outputs.tape = Some(short.view_mut());
    assert_refused(plan.forward(&mut outputs, None), "the tape has");

    for (ptr, strides, words) in
        [(tensors[2].ptr(), None, "out overlaps v"), (o.ptr(), Some(&[0, 0, 8, 1][..]), "strides")]
    {
        // SAFETY: the elements lie in a live tensor, and a call refuses arguments that overlap.
        let out = unsafe { ViewMut::from_raw(Device::Cpu, ptr, DType::F32, &ROWS, strides) }?;
        assert_refused(plan.forward(&mut ForwardOutputs::new(out), None), words);
    }
    assert_eq!(values(&o), values(&waves(&ROWS, 1.0)));
    Ok(())
}

#[test]
fn bad_offsets_and_slots_are_named() -> Result<()> {
    let (stream, tensors) = (Stream::cpu(), rows(ROWS));
    let mut pool = Tensor::zeros(&stream, DType::F32, &[3, 2, 8, 8])?;
    for (offsets, slots, words) in [
        ([-1i32, 5, 70], [0i32, 1], "cu_seqlens[0] is -1"),
        ([0, 5, 4], [0, 1], "cu_seqlens[2] is 4"),
        ([0, 5, 71], [0, 1], "cu_seqlens[2] is 71"),
        ([0, 5, 70], [0, 3], "ssm_state_indices[1] is 3"),
        ([0, 5, 70], [1, 1], "ssm_state_indices[1] is 1 again"),
    ] {
        let mut inputs = inputs(&tensors);
        inputs.cu_seqlens = Some(View::from_slice(&offsets, &[3])?);
        let pool = StatePool::new(pool.view_mut(), View::from_slice(&slots, &[2])?);
        assert_refused(delta_rule::decode(&stream, &inputs, &fused(), pool), words);
    }
    Ok(())
}

#[test]
fn sizes_past_the_limits_are_refused_at_once() -> Result<()> {
    let (stream, one) = (Stream::cpu(), [0.0f32]);
    for (shape, words) in [
        ([1, (1 << 30) + 1, 1, 8], "2^30"),
        ([(1 << 24) + 1, 1, 1, 8], "2^24"),
        ([1, 1, (1 << 15) + 1, 8], "32768"),
        ([1 << 20, 1, 1 << 15, 256], "2^48"),
    ] {
        let ptr = DevicePtr::from_host(one.as_ptr());
        // SAFETY: with strides of 0 every element is `one`.
        let view = unsafe { View::from_raw(Device::Cpu, ptr, DType::F32, &shape, Some(&[0; 4])) }?;
        assert_refused(ChunkPlan::new(&stream, &Inputs::new(view, view, view, None, None), &fused()), words);
    }
    Ok(())
}
