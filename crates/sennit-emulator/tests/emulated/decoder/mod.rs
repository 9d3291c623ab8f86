//! The decoder layers against the CPU route, which the Python tests hold to transformers.

mod model;
mod refusals;
mod steps;

use fastrand::Rng;
use model::{Model, Sizes};
use sennit::layers::{FullAttentionScratch, LinearAttentionScratch, Past, Yarn};
use sennit::{DType, Device, Result, Route, Stream, Tensor, TensorSpec};
use sennit_emulator::array::{Array, Results};
use sennit_emulator::{Emulator, compare};

/// Each buffer is an allocation of its own, so that the emulator sees an overrun.
fn buffers<const N: usize>(stream: &Stream, specs: [(&'static str, TensorSpec); N]) -> [(&'static str, Tensor); N] {
    specs.map(|(name, spec)| (name, Tensor::empty(stream, spec).unwrap()))
}

/// Every buffer and cache after each of a sequence's `pieces`.
fn run(stream: &Stream, sizes: Sizes, route: Option<Route>, pieces: &[usize]) -> Result<Results> {
    let (mut model, mut rng, mut results) = (Model::new(stream, sizes, route)?, Rng::with_seed(9), Results::new());
    let mut held = 0;
    for (index, &tokens) in pieces.iter().enumerate() {
        let x = Array::normal(&mut rng, sizes.dtype, &[tokens, sizes.full.hidden_size], 0.0, 0.5).upload(stream)?;
        let full = buffers(stream, FullAttentionScratch::specs(&sizes.full, sizes.dtype, tokens)?);
        let linear = buffers(stream, LinearAttentionScratch::specs(&sizes.linear, sizes.dtype, tokens)?);
        let counter = Tensor::from_slice(stream, &[held as i32], &[1])?;
        let past = if index % 2 == 0 { Past::Host(held) } else { Past::Device(counter.view()) };
        // SAFETY: the buffers were made from the specs, and outlive the downloads.
        unsafe {
            let scratch = FullAttentionScratch::from_pointers(full.each_ref().map(|(_, buffer)| buffer.ptr()));
            model.full(stream, x.view(), past, &scratch, None)?;
            let scratch = LinearAttentionScratch::from_pointers(linear.each_ref().map(|(_, buffer)| buffer.ptr()));
            model.linear(stream, x.view(), &scratch, None)?;
        }
        let caches = ["keys", "values", "state", "conv"].into_iter().zip(&model.caches);
        for (name, tensor) in full.iter().chain(&linear).map(|(name, buffer)| (*name, buffer)).chain(caches) {
            results.push((name, Array::download(tensor)?));
        }
        held += tokens;
    }
    Ok(results)
}

fn check(stream: &Stream, sizes: Sizes, route: Route, pieces: &[usize]) {
    let got = run(stream, sizes, Some(route), pieces).unwrap();
    let want = run(&Stream::cpu(), sizes, None, pieces).unwrap();
    let limit = match sizes.dtype {
        DType::BF16 => 2e-2,
        DType::F16 => 3e-3,
        _ => 2e-5,
    };
    let (table, passed) = compare::table(&got, &want, |_| limit);
    assert!(passed, "{route} route, pieces of {pieces:?}, {sizes:?}\n{table}");
}

fn model_sized_heads(mut sizes: Sizes) -> Sizes {
    (sizes.full.heads, sizes.full.key_value_heads, sizes.full.head_dim, sizes.full.rotary_dim) = (2, 1, 256, 64);
    (sizes.linear.key_head_dim, sizes.linear.value_head_dim) = (128, 128);
    sizes
}

fn check_tuned(stream: &Stream) {
    let sizes = model_sized_heads(Sizes { vectors: DType::F32, ..Sizes::new(DType::BF16, 24, 40) });
    check(stream, sizes, Route::Hopper, &[9, 1]);
}

fn check_dtypes(stream: &Stream) {
    for (dtype, conv_width) in [(DType::F32, 4), (DType::F16, 3), (DType::BF16, 2)] {
        let mut sizes = Sizes::new(dtype, 40, 24);
        sizes.linear.conv_width = conv_width;
        check(stream, sizes, Route::Portable, if dtype == DType::F32 { &[1, 9, 1, 0, 2] } else { &[2, 1, 1] });
    }
}

fn check_yarn(stream: &Stream) {
    let (factor, original_positions, attention_factor) = (4.0, 48.0, 1.3);
    let yarn = Yarn { factor, original_positions, beta_fast: 32.0, beta_slow: 1.0, truncate: true, attention_factor };
    check(stream, Sizes { yarn: Some(yarn), ..Sizes::new(DType::F32, 8, 8) }, Route::Portable, &[3, 1]);
}

fn check_long_rows(stream: &Stream) {
    for (hidden_size, intermediate_size) in [(1032, 8), (8, 2568)] {
        check(stream, Sizes::new(DType::F32, hidden_size, intermediate_size), Route::Portable, &[1]);
    }
    check(stream, Sizes::new(DType::BF16, 8, 4104), Route::Portable, &[1]);
}

fn check_unfused(stream: &Stream) {
    check(stream, Sizes::new(DType::F32, 21, 13), Route::Portable, &[3, 1]);
    let mut sizes = Sizes::new(DType::F32, 8, 8);
    (sizes.linear.value_heads, sizes.linear.key_head_dim, sizes.linear.value_head_dim) = (1, 136, 128);
    check(stream, sizes, Route::Portable, &[1]);
}

fn check_long_prompt(stream: &Stream) {
    let mut sizes = Sizes { capacity: 260, ..Sizes::new(DType::BF16, 8, 8) };
    (sizes.full.heads, sizes.full.key_value_heads, sizes.linear.value_heads) = (1, 1, 1);
    check(stream, sizes, Route::Portable, &[2, 0, 256, 1]);
}

#[test]
fn the_tuned_layers_fill_every_buffer_as_the_cpu_does() {
    check_tuned(&Emulator::h100_with(2, 1));
}

#[test]
fn the_portable_layers_do_so_in_every_dtype() {
    check_dtypes(&Emulator::h100_with(2, 2));
}

#[test]
fn yarn_turns_and_scales_as_on_the_cpu() {
    check_yarn(&Emulator::h100_with(2, 9));
}

#[test]
fn one_token_is_projected_through_long_rows() {
    check_long_rows(&Emulator::h100_with(2, 3));
}

#[test]
fn sizes_that_the_fused_kernels_cannot_take_still_decode() {
    check_unfused(&Emulator::h100_with(2, 4));
}

#[test]
fn a_long_prompt_extends_a_cache() {
    check_long_prompt(&Emulator::h100_with(2, 5));
}

#[test]
#[ignore = "needs an H100"]
fn the_layers_match_the_cpu_on_a_gpu() {
    let gpu = Stream::new(Device::Cuda(0)).expect("a GPU");
    for check in [
        check_tuned,
        check_dtypes,
        check_yarn,
        check_long_rows,
        check_unfused,
        check_long_prompt,
        steps::check_graph,
        steps::check_greedy,
    ] {
        check(&gpu);
    }
    for (dtype, route) in [(DType::BF16, Route::Hopper), (DType::BF16, Route::Portable), (DType::F32, Route::Portable)]
    {
        for (hidden_size, intermediate_size) in [(1024, 3584), (2560, 9216)] {
            let mut sizes =
                model_sized_heads(Sizes { capacity: 400, ..Sizes::new(dtype, hidden_size, intermediate_size) });
            (sizes.full.heads, sizes.full.key_value_heads, sizes.linear.key_heads, sizes.linear.value_heads) =
                (8, 2, 8, 16);
            check(&gpu, sizes, route, &[300, 1, 1, 20, 1]);
        }
    }
}
