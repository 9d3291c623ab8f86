//! The kernels of an engine's calls against the CPU route. Slot 0 is the null slot.

use fastrand::Rng;
use sennit::DType::{self, BF16, F16, F32, I32};
use sennit::ops::layer::{
    ConvPrefillInputs, ConvPrefillOutputs, ConvPrefillPlan, ConvSlotOptions, ConvStepInputs, ConvStepOutputs,
    ConvStepPlan,
};
use sennit::ops::{delta_rule, ssd};
use sennit::{Result, Route, Stream, Tensor, View, ViewMut};
use sennit_emulator::Emulator;
use sennit_emulator::kda::Array;

/// Four sequences in seven rows, of which the second is empty, the third is padding and the last row is spare.
const OFFSETS: [i32; 5] = [0, 3, 3, 4, 6];
const SLOTS: [i32; 12] = [5, 0, 2, 7, 7, 7, 0, 0, 0, 1, 4, 3];
const COUNTS: [i32; 4] = [3, 1, 1, 2];

fn normal(stream: &Stream, dtype: DType, shape: &[usize], mean: f32) -> Tensor {
    let mut rng = Rng::with_seed(shape.iter().product::<usize>() as u64);
    Array::normal(&mut rng, dtype, shape, mean, 0.1).upload(stream).unwrap()
}

fn indices(stream: &Stream, values: &[i32], shape: &[usize]) -> Tensor {
    Array::new(I32, shape, |i| values[i] as f32).upload(stream).unwrap()
}

fn first_column(stream: &Stream, slots: &[i32]) -> Tensor {
    indices(stream, &[0, 3, 6, 9].map(|i| slots[i]), &[4])
}

fn strided<'a>(tensor: &'a Tensor, shape: &[usize], strides: &[i64]) -> View<'a> {
    // SAFETY: every caller's strides stay within its tensor.
    unsafe { View::from_raw(tensor.device(), tensor.ptr(), tensor.dtype(), shape, Some(strides)) }.unwrap()
}

/// A pool `[slots, L, dim]` as `[slots, dim, L]`, which with `columns_last` is dense.
fn channels_first(pool: &mut Tensor, columns_last: bool) -> ViewMut<'_> {
    let &[slots, length, dim] = pool.shape() else { unreachable!() };
    let strides = if columns_last { [length * dim, length, 1] } else { [length * dim, 1, dim] };
    let strides = strides.map(|stride| stride as i64);
    // SAFETY: these are the tensor's own elements.
    unsafe { ViewMut::from_raw(pool.device(), pool.ptr(), pool.dtype(), &[slots, dim, length], Some(&strides)) }
        .unwrap()
}

/// `run` returns the output and the pool, for these slots. With a shared slot, the output has NaN and the CPU's error follows.
fn check(run: impl Fn(&Stream, &[i32]) -> Result<[Tensor; 2]>) {
    let values = |tensors: [Tensor; 2]| tensors.map(|tensor| Array::download(&tensor).unwrap().values);
    let (gpu, cpu) = (Emulator::h100(0), Stream::cpu());
    for (got, want) in values(run(&gpu, &SLOTS).unwrap()).iter().zip(values(run(&cpu, &SLOTS).unwrap())) {
        assert_eq!(
            got.iter().zip(&want).position(|(x, y)| !(0.0..2e-3 + y.abs() / 100.0).contains(&(x - y).abs())),
            None
        );
    }
    let mut shared = SLOTS;
    shared[9] = SLOTS[0];
    let (refusal, spoilt) = (run(&cpu, &shared).unwrap_err().to_string(), run(&gpu, &shared).unwrap());
    assert!(gpu.synchronize().is_err_and(|fault| fault.to_string().ends_with(&refusal)));
    let [out, pool] = values(spoilt);
    assert!(out[0].is_nan());
    assert_eq!(pool, values(run(&cpu, &[0; 12]).unwrap())[1]);
}

fn delta_rule(stream: &Stream, slots: &[i32], sizes: (usize, usize, bool, DType), drafts: bool) -> Result<[Tensor; 2]> {
    let (keys, values, v_first, dtype) = sizes;
    let [q, v] = [keys, values].map(|size| normal(stream, BF16, &[1, 7, 1, size], 0.0));
    let [g, beta] = [-0.5, 0.5].map(|mean| normal(stream, F32, &[1, 7, 1], mean));
    let (offsets, counts) = (indices(stream, &OFFSETS, &[5]), indices(stream, &COUNTS, &[4]));
    let mut inputs = delta_rule::Inputs::new(q.view(), q.view(), v.view(), g.view(), beta.view());
    let mut options = delta_rule::Options::default();
    (inputs.cu_seqlens, options.scalar_gate, options.state_v_first) = (Some(offsets.view()), true, v_first);
    let shape = if v_first { [6, 1, values, keys] } else { [6, 1, keys, values] };
    let (mut pool, mut o) = (normal(stream, dtype, &shape, 0.0), Tensor::empty(stream, v.view().spec())?);
    let slots = if drafts { indices(stream, slots, &[4, 3]) } else { first_column(stream, slots) };
    if drafts {
        let mut drafts = delta_rule::Drafts::default();
        (drafts.ssm_state_indices, drafts.num_accepted_tokens) = (Some(slots.view()), Some(counts.view()));
        let plan = delta_rule::DraftPlan::new(stream, &(inputs, drafts), &options)?.with_null_block_id(Some(0));
        plan.run(&mut delta_rule::DraftOutputs::new(o.view_mut(), pool.view_mut()), None)?;
    } else {
        let (mut prompts, mut outputs) =
            (delta_rule::Prompts::default(), delta_rule::PrefillOutputs::new(o.view_mut()));
        (prompts.ssm_state_indices, outputs.pool) = (Some(slots.view()), Some(pool.view_mut()));
        let plan = delta_rule::PrefillPlan::new(stream, &(inputs, prompts), &options)?.with_null_block_id(Some(0));
        plan.run(&mut outputs, None)?;
    }
    Ok([o, pool])
}

#[test]
fn the_delta_rules_keep_the_state_after_each_draft() {
    let tuned = [(128, 128, true, F32), (128, 128, true, BF16)];
    for sizes in
        tuned.into_iter().chain([(24, 9, true, F16), (9, 40, false, F32), (136, 8, true, F32), (5, 33, true, F32)])
    {
        check(|stream, slots| delta_rule(stream, slots, sizes, true));
    }
}

#[test]
fn a_prefill_moves_only_the_named_slots() {
    for sizes in [(16, 8, true, BF16), (5, 3, false, F32)] {
        check(|stream, slots| delta_rule(stream, slots, sizes, false));
    }
}

#[test]
fn mamba_keeps_the_state_after_each_draft() {
    for (dtype, pool_dtype, size) in [(BF16, F32, 8), (BF16, BF16, 8), (F16, F32, 8), (F32, F16, 8), (F32, F32, 3)] {
        check(|stream, slots| {
            let [x, b] = [size, 40].map(|size| normal(stream, dtype, &[7, 1, size], 0.5));
            let (rate, counts) = (normal(stream, F32, &[1], -1.0), indices(stream, &COUNTS, &[4]));
            let (offsets, slots) = (indices(stream, &OFFSETS, &[5]), indices(stream, slots, &[4, 3]));
            let a = strided(&rate, &[1, size, 40], &[0; 3]);
            let (mut inputs, mut drafts) =
                (ssd::UpdateInputs::new(x.view(), x.view(), a, b.view(), b.view()), ssd::Drafts::default());
            inputs.state_batch_indices = Some(slots.view());
            (drafts.cu_seqlens, drafts.num_accepted_tokens) = (Some(offsets.view()), Some(counts.view()));
            let plan = ssd::DraftPlan::new(stream, &(inputs, drafts), &ssd::Options::default())?;
            let (mut pool, mut out) =
                (normal(stream, pool_dtype, &[6, 1, size, 40], 0.0), Tensor::empty(stream, plan.out_spec())?);
            plan.with_null_block_id(Some(0))
                .run(&mut ssd::UpdateOutputs::new(pool.view_mut(), out.view_mut()), None)?;
            Ok([out, pool])
        });
    }
}

/// The CPU ignores `route`.
fn conv_options(stream: &Stream, route: Option<Route>) -> ConvSlotOptions {
    let mut options = ConvSlotOptions::default();
    (options.silu, options.null_block_id, options.route) = (true, Some(0), stream.properties().and(route));
    options
}

fn convolution(
    stream: &Stream,
    slots: &[i32],
    route: Option<Route>,
    (dtype, dim, width, columns_last): (DType, usize, usize, bool),
    drafts: bool,
) -> Result<[Tensor; 2]> {
    let (mut x, weight) = (normal(stream, dtype, &[7, dim], 0.0), normal(stream, dtype, &[dim, width], 0.5));
    let (offsets, counts) = (indices(stream, &OFFSETS, &[5]), indices(stream, &COUNTS, &[4]));
    let (mut pool, slots) = (normal(stream, dtype, &[6, width + 1, dim], 0.0), first_column(stream, slots));
    let options = conv_options(stream, route);
    if drafts {
        let mut inputs = ConvStepInputs::new(weight.view());
        (inputs.conv_state_indices, inputs.num_accepted_tokens) = (Some(slots.view()), Some(counts.view()));
        inputs.query_start_loc = Some(offsets.view());
        let mut outputs = ConvStepOutputs::new(channels_first(&mut pool, columns_last));
        outputs.x = Some(x.view_mut());
        ConvStepPlan::new(stream, &inputs, &options)?.run(&mut outputs, None)?;
        return Ok([x, pool]);
    }
    let mut inputs = ConvPrefillInputs::new(strided(&x, &[dim, 7], &[1, dim as i64]), weight.view(), offsets.view());
    (inputs.cache_indices, inputs.has_initial_state) = (Some(slots.view()), Some(counts.view()));
    let plan = ConvPrefillPlan::new(stream, &inputs, &options)?;
    let mut out = Tensor::empty(stream, plan.out_spec())?;
    plan.run(&mut ConvPrefillOutputs::new(out.view_mut(), channels_first(&mut pool, columns_last)), None)?;
    Ok([out, pool])
}

#[test]
fn the_convolution_takes_its_history_from_the_slots() {
    for sizes in [
        (BF16, 24, 4, false),
        (F16, 24, 4, false),
        (BF16, 256, 4, false),
        (BF16, 256, 4, true),
        (BF16, 133, 3, true),
        (F32, 5, 2, false),
    ] {
        for drafts in [false, true] {
            for route in [None, Some(Route::Portable)] {
                check(|stream, slots| convolution(stream, slots, route, sizes, drafts));
            }
        }
    }
}

#[test]
fn the_convolution_of_one_token_takes_every_layout_of_a_pool() {
    for (length, columns_last) in [(3, false), (5, false), (3, true), (4, true), (5, true)] {
        for route in [None, Some(Route::Portable)] {
            check(|stream, slots| {
                let (mut x, weight) = (normal(stream, BF16, &[3, 256], 0.0), normal(stream, BF16, &[256, 4], 0.5));
                let mut pool = normal(stream, BF16, &[6, length, 256], 0.0);
                let slots = indices(stream, &[0, 6, 9].map(|i| slots[i]), &[3]);
                let mut inputs = ConvStepInputs::new(weight.view());
                let mut outputs = ConvStepOutputs::new(channels_first(&mut pool, columns_last));
                (inputs.conv_state_indices, outputs.x) = (Some(slots.view()), Some(x.view_mut()));
                ConvStepPlan::new(stream, &inputs, &conv_options(stream, route))?.run(&mut outputs, None)?;
                Ok([x, pool])
            });
        }
    }
}
