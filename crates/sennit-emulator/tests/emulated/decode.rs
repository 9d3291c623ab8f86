//! The decode kernels against the CPU route, each in both state layouts.

use sennit::DType::{BF16, F16, F32, F64, I64};
use sennit::ops::delta_rule::{Inputs, RecurrentOutputs, RecurrentPlan, StatePool};
use sennit::{DType, Error, Result, Route, Stream, Tensor, ViewMut};
use sennit_emulator::Emulator;
use sennit_emulator::kda::{Array, Batch, Case, Data, Pass, Regime};

fn tuned() -> Case {
    Case { pass: Pass::Recurrent, batch: Batch::Dense(2, 1), group: 2, ..Case::default() }
}

fn small() -> Case {
    Case { key_size: 24, value_size: 40, dtype: F32, gate_dtype: F32, beta_dtype: F32, ..tuned() }
}

fn check(case: Case) {
    for state_v_first in [false, true] {
        Case { state_v_first, ..case }.check(Route::Portable);
    }
}

#[test]
fn the_tuned_kernels_take_every_option() {
    check(tuned());
    check(Case { heads: 3, group: 3, ..tuned() });
    check(Case { gate_dtype: F32, beta_dtype: F32, regime: Regime::UNBOUNDED, allow_neg_eigval: true, ..tuned() });
    check(Case { fused_norm: false, fused_gate: false, fused_sigmoid: false, ..tuned() });
    check(Case { batch: Batch::Dense(2, 3), ..tuned() });
}

#[test]
fn the_general_kernels_take_every_size_and_dtype() {
    let base = Case { batch: Batch::Dense(2, 3), heads: 2, ..small() };
    check(Case { key_size: 8, value_size: 8, initial_state: false, ..base });
    check(Case { key_size: 72, dtype: F16, gate_dtype: F16, beta_dtype: F64, ..base });
    check(Case { key_size: 200, regime: Regime::RESETS, ..base });
}

#[test]
fn all_channels_share_a_scalar_gate() {
    check(Case { scalar_gate: true, ..tuned() });
    check(Case { scalar_gate: true, gate_dtype: F32, fused_gate: false, batch: Batch::Packed(&[2, 1], 1), ..tuned() });
    check(Case { scalar_gate: true, gate_dtype: F64, batch: Batch::Dense(2, 3), ..small() });
}

#[test]
fn packed_sequences_are_independent_and_spare_rows_get_zeros() {
    let batch = Batch::Packed(&[0, 1, 4, 0], 7);
    check(Case { batch, ..tuned() });
    check(Case { batch, index_dtype: I64, initial_state: false, ..small() });
}

#[test]
fn bad_offsets_are_reported_and_stay_in_bounds() {
    let case = Case { batch: Batch::Packed(&[2, 9, 0], 0), index_dtype: I64, ..small() };
    case.check_bad_offsets(Route::Portable, &[-3, 2, 1 << 40, 11]);
    case.check_bad_offsets(Route::Portable, &[0, 8, 99, 10]);
}

/// o and all of the pool's memory, and what the kernel reported.
type Paged = ([Vec<f32>; 2], Option<Error>);

/// Decodes in a pool of 4 slots with `gap` unused elements after each row.
fn paged(stream: &Stream, case: &Case, dtype: DType, gap: usize, slots: [f32; 4]) -> Result<Paged> {
    let data = Data::draw(case);
    let upload = |array: &Array| array.upload(stream).unwrap();
    let [q, k, v, g, beta] = [&data.q, &data.k, &data.v, &data.g, &data.beta].map(upload);
    let offsets = data.cu_seqlens.as_ref().map(upload);
    let mut inputs = Inputs::new(q.view(), k.view(), v.view(), g.view(), beta.view());
    inputs.cu_seqlens = offsets.as_ref().map(Tensor::view);

    let shape = data.initial_state.unwrap().shape;
    let padded = vec![shape[0], shape[1], shape[2], shape[3] + gap];
    let values = (0..padded.iter().product()).map(|i: usize| (i as f32).sin()).collect();
    let memory = upload(&Array { dtype, shape: padded, values });
    // SAFETY: the view covers part of `memory`, which nothing else touches until the call has run.
    let pool =
        unsafe { ViewMut::from_raw(stream.device(), memory.ptr(), dtype, &shape, Some(memory.view().strides())) };
    let slots = upload(&Array { dtype: case.index_dtype, shape: vec![4], values: slots.to_vec() });

    let mut options = case.options(Route::Portable);
    options.route = None;
    let plan = RecurrentPlan::new(stream, &inputs, &options).unwrap();
    let mut o = Tensor::empty(stream, plan.o_spec()).unwrap();
    let mut outputs = RecurrentOutputs::new(o.view_mut());
    outputs.pool = Some(StatePool::new(pool.unwrap(), slots.view()));
    plan.run(&mut outputs, None)?;
    let fault = stream.synchronize().err();
    Ok(([&o, &memory].map(|tensor| Array::download(tensor).unwrap().values), fault))
}

#[test]
fn a_pool_changes_only_in_the_given_slots() {
    let dense = Case { batch: Batch::Dense(4, 1), ..tuned() };
    let packed = Case { batch: Batch::Packed(&[2, 1, 0, 2], 1), index_dtype: I64, ..tuned() };
    let small = Case { batch: packed.batch, ..small() };
    for (case, dtype, gap) in [
        (dense, F32, 0),
        (dense, BF16, 0),
        (packed, BF16, 0),
        (dense, F32, 4),
        (small, F16, 8),
        (small, F32, 3),
        (small, F64, 0),
    ] {
        for state_v_first in [false, true] {
            let case = Case { state_v_first, ..case };
            let (got, _) = paged(&Emulator::h100(0), &case, dtype, gap, [3.0, -1.0, 0.0, -1.0]).unwrap();
            let (want, _) = paged(&Stream::cpu(), &case, dtype, gap, [3.0, -1.0, 0.0, -1.0]).unwrap();
            for ((got, want), stored) in got.iter().zip(&want).zip([case.dtype, dtype]) {
                let rounding = if stored.size() == 2 { 1.0 / 128.0 } else { 0.0 };
                let wrong =
                    got.iter().zip(want).position(|(x, y)| !(0.0..1e-5 + rounding * y.abs()).contains(&(x - y).abs()));
                assert_eq!(wrong, None, "a pool of {dtype} with gaps of {gap}, {case:?}");
            }
        }
    }
}

#[test]
fn a_sequence_with_a_bad_slot_gets_nan_and_stores_nothing() -> Result<()> {
    let cases = [([3.0, 1.0, 0.0, 4.0], [3.0, 1.0, 0.0, -1.0]), ([3.0, 1.0, 0.0, 1.0], [3.0, -1.0, 0.0, -1.0])];
    for (slots, padded) in cases {
        for case in
            [Case { batch: Batch::Dense(4, 1), ..tuned() }, Case { batch: Batch::Packed(&[1; 4], 0), ..small() }]
        {
            let refusal = paged(&Stream::cpu(), &case, F32, 0, slots).unwrap_err().to_string();
            let ([o, pool], fault) = paged(&Emulator::h100(0), &case, F32, 0, slots)?;
            let ([others, untouched], _) = paged(&Emulator::h100(0), &case, F32, 0, padded)?;
            assert!(fault.is_some_and(|fault| fault.to_string().ends_with(&refusal)));
            assert_eq!(pool, untouched);
            let is_faulty = |i: usize| padded[i / (o.len() / 4)] < 0.0;
            assert!((0..o.len()).all(|i| if is_faulty(i) { o[i].is_nan() } else { o[i] == others[i] }));
        }
    }
    Ok(())
}

#[test]
fn a_wide_slot_is_judged_by_both_its_words() -> Result<()> {
    let case = Case { batch: Batch::Dense(4, 1), index_dtype: I64, ..tuned() };
    let ([o, pool], fault) = paged(&Emulator::h100(0), &case, F32, 0, [3.0, 1.0, 0.0, 2f32.powi(32)])?;
    let ([others, untouched], _) = paged(&Emulator::h100(0), &case, F32, 0, [3.0, 1.0, 0.0, -1.0])?;
    assert!(fault.is_some_and(|fault| fault.to_string().contains("4294967296")));
    assert_eq!(pool, untouched);
    let (sound, faulty) = o.split_at(o.len() / 4 * 3);
    assert!(others.starts_with(sound) && faulty.iter().all(|x| x.is_nan()));
    Ok(())
}
