//! What a layer refuses, before it writes anything.

use sennit::layers::{FullAttentionConfig, Past, Scratch};
use sennit::{DType, DevicePtr, FullAttentionScratch, Result, Stream, Tensor};
use sennit_emulator::Emulator;
use sennit_emulator::array::Array;

use super::{Model, Sizes};

struct Call {
    model: Model,
    x: Tensor,
    past: usize,
    scratch: FullAttentionScratch,
}

fn assert_refused(stream: &Stream, message: &str, spoil: impl FnOnce(&mut Call)) {
    let sizes = Sizes::new(DType::F32, 8, 8);
    let memory = Scratch::new(stream, sizes.dtype, 2, sizes.capacity, Some(&sizes.full), None).unwrap();
    let x = Array::new(sizes.dtype, &[2, 8], |i| i as f32).upload(stream).unwrap();
    let mut call =
        Call { model: Model::new(stream, sizes, None).unwrap(), x, past: 0, scratch: memory.full_attention() };
    spoil(&mut call);
    // SAFETY: the buffers that are not refused have room for two tokens.
    let result = unsafe { call.model.full(stream, call.x.view(), Past::Host(call.past), &call.scratch, None) };
    let error = result.unwrap_err().to_string();
    assert!(error.contains(message), "{error}");
    assert!(call.model.caches[0].to_vec::<f32>().unwrap().iter().all(|&key| key == 0.0));
}

#[test]
fn bad_arguments_are_named() {
    let (cpu, gpu) = (&Stream::cpu(), &Emulator::h100(0));
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(cpu, dtype, shape).unwrap();
    assert_refused(cpu, "room for 24 tokens, but holds 23 and x has 2 more", |call| call.past = 23);
    assert_refused(cpu, "room for 24 tokens", |call| call.past = usize::MAX);
    assert_refused(cpu, "x has shape [2, 9]: expected [2, 8]", |call| call.x = zeros(DType::F32, &[2, 9]));
    assert_refused(cpu, "x has dtype bfloat16: expected float32", |call| call.x = zeros(DType::BF16, &[2, 8]));
    assert_refused(cpu, "k_proj has shape [8, 48]: expected [48, 8]", |call| {
        call.model.full[2] = zeros(DType::F32, &[8, 48])
    });
    assert_refused(cpu, "the scratch's up_act is null", |call| call.scratch.up_act = DevicePtr::NULL);
    assert_refused(cpu, "v overlaps k", |call| call.scratch.v = call.scratch.k);
    assert_refused(cpu, "x_resid overlaps x", |call| call.scratch.x_resid = call.x.ptr());
    assert_refused(gpu, "x is on cpu", |call| call.x = zeros(DType::F32, &[2, 8]));
    assert_refused(gpu, "a multiple of 16 bytes", |call| call.scratch.o = call.scratch.o.add_bytes(4));
}

#[test]
fn a_full_cache_is_reported_from_the_device() -> Result<()> {
    let (stream, sizes) = (&Emulator::h100(0), Sizes::new(DType::F32, 8, 8));
    let memory = Scratch::new(stream, sizes.dtype, 2, sizes.capacity, Some(&sizes.full), None)?;
    let (x, scratch) = (Array::new(sizes.dtype, &[2, 8], |i| i as f32).upload(stream)?, memory.full_attention());
    for (held, message) in [(23, "the cache has room for 24 tokens, but holds 23 and x"), (-1, "past is -1")] {
        let (mut model, past) = (Model::new(stream, sizes, None)?, Tensor::from_slice(stream, &[held], &[1])?);
        // SAFETY: the buffers have room for two tokens.
        let queued = unsafe { model.full(stream, x.view(), Past::Device(past.view()), &scratch, None) };
        let error = queued.and_then(|_| stream.synchronize()).unwrap_err().to_string();
        assert!(error.contains(&format!("FullAttentionLayer::forward on cuda:0, {message}")), "{error}");
        assert!(model.caches[0].to_vec::<f32>()?.iter().all(|&key| key == 0.0));
    }
    Ok(())
}

#[test]
fn bad_sizes_are_named() {
    let good = Sizes::new(DType::F32, 8, 8).full;
    for (config, message) in [
        (FullAttentionConfig { key_value_heads: 3, ..good }, "key_value_heads is 3"),
        (FullAttentionConfig { key_value_heads: 0, ..good }, "key_value_heads is 0"),
        (FullAttentionConfig { head_dim: 264, ..good }, "head_dim is 264"),
        (FullAttentionConfig { rotary_dim: 26, ..good }, "rotary_dim is 26"),
        (FullAttentionConfig { hidden_size: usize::MAX, ..good }, "hidden_size is"),
        (FullAttentionConfig { eps: f32::NAN, ..good }, "eps is NaN"),
    ] {
        let error = Scratch::new(&Stream::cpu(), DType::F32, 1, 1, Some(&config), None).unwrap_err().to_string();
        assert!(error.starts_with(message), "{error}");
    }
}

const _: () = {
    const fn may_cross_threads<T: Send + Sync>() {}
    may_cross_threads::<(FullAttentionScratch, sennit::layers::LinearAttentionScratch, Scratch, sennit::Graph)>();
};
