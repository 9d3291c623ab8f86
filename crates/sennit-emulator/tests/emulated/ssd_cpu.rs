//! The CPU route of both Mamba-2 scans against the recurrence. Most cases are fp32, whose limits are tight.

use sennit::DType::{BF16, F16, F32, F64, I64};
use sennit::Route;
use sennit_emulator::array::Results;
use sennit_emulator::ssd::{Batch, Case, Data, Pass, Rates, Skip};

const RAGGED: Batch = Batch::Packed(&[&[0, 1, 63, 0, 0, 5, 2, 70, 51, 8], &[128, 72]]);
const CHUNKED: Batch = Batch::Chunked(&[&[64, 3, 70], &[1], &[0], &[16, 0, 9]], 5);

fn small() -> Case {
    Case {
        batch: Batch::Dense(2, 150),
        group: 3,
        head_size: 24,
        state_size: 16,
        dtype: F32,
        dt_dtype: F32,
        ..Case::default()
    }
}

#[test]
fn every_size_trains() {
    for (head_size, state_size, tokens) in
        [(1, 1, 131), (64, 128, 70), (80, 5, 65), (256, 256, 3), (7, 200, 1), (8, 8, 0)]
    {
        Case { head_size, state_size, batch: Batch::Dense(1, tokens), z: true, ..small() }.check(Route::Cpu);
    }
}

#[test]
fn every_dtype_trains() {
    for (dtype, dt_dtype, parameter_dtype, state_dtype) in
        [(BF16, BF16, F32, F32), (F16, F64, BF16, F16), (F32, F16, F64, F64)]
    {
        Case { dtype, dt_dtype, parameter_dtype, state_dtype, index_dtype: I64, batch: RAGGED, ..small() }
            .check(Route::Cpu);
    }
}

#[test]
fn every_option_trains() {
    let base = Case { groups: 2, ..small() };
    for case in [
        Case { d: Skip::None, initial_states: false, final_states: false, ..base },
        Case { d: Skip::PerChannel, z: true, batch: RAGGED, margin: 3, ..base },
        Case { softplus: false, ..base },
        Case { dt_bias: false, dt_limit: (0.005, 0.1), ..base },
    ] {
        case.check(Route::Cpu);
    }
}

#[test]
fn gradients_are_accurate_at_every_decay() {
    for rates in Rates::ALL {
        Case { rates, ..small() }.check(Route::Cpu);
    }
    Case { rates: Rates(&[1e-5]), batch: Batch::Dense(1, 16_384), head_size: 4, state_size: 4, ..small() }
        .check(Route::Cpu);
}

#[test]
fn a_token_that_forgets_everything_spoils_no_other() {
    small().check_edited(Route::Cpu, |data| data.dt.values[3 * 70] = 1e5);
    Case { pass: Pass::Forward, ..small() }.check_edited(Route::Cpu, |data| data.a.values[1] = f32::NEG_INFINITY);
}

#[test]
fn nan_stays_in_its_sequence() {
    let case = Case { batch: Batch::Packed(&[&[70, 5, 60]]), z: true, ..small() };
    let (clean, mut spoiled) = (Data::draw(&case), Data::draw(&case));
    for array in [&mut spoiled.x, &mut spoiled.dt, &mut spoiled.b, &mut spoiled.c, &mut spoiled.d_out] {
        let width = array.values.len() / 135;
        array.values[70 * width..75 * width].fill(f32::NAN);
    }
    let outside = |results: Results| {
        let kept = results.into_iter().filter(|(name, _)| !["dA", "dD", "ddt_bias"].contains(name));
        Vec::from_iter(kept.map(|(_, mut array)| {
            if array.shape[1] == 135 {
                let width = array.values.len() / 135;
                array.values.drain(70 * width..75 * width);
            }
            array.values
        }))
    };
    assert!(outside(case.run(Route::Cpu, &spoiled)) == outside(case.run(Route::Cpu, &clean)));
}

#[test]
fn varlen_states_are_those_after_each_sequence() {
    let case = Case { pass: Pass::VarlenStates, batch: Batch::Packed(&[&[0, 5, 0, 64, 70, 0]]), ..small() };
    case.check(Route::Cpu);
    Case { batch: Batch::Dense(1, 0), ..case }.check(Route::Cpu);
}

#[test]
fn chunks_restart_from_their_own_initial_states() {
    for pass in
        [Pass::LastStates, Pass::EveryState, Pass::IntermediateStates(&[1, 2, 1, -1, 0]), Pass::IntermediateStates(&[])]
    {
        Case { pass, batch: CHUNKED, z: true, ..small() }.check(Route::Cpu);
    }
    let last = Case { pass: Pass::LastStates, batch: CHUNKED, ..small() };
    Case { initial_states: false, state_dtype: BF16, ..last }.check(Route::Cpu);
    last.check_edited(Route::Cpu, |data| data.offsets.as_mut().unwrap().values[0] = 7.0);
    for batch in [Batch::Chunked(&[&[0], &[0, 0]], 0), Batch::Chunked(&[], 4)] {
        Case { batch, ..last }.check(Route::Cpu);
    }
}

#[test]
#[should_panic(expected = "differs from the recurrence")]
fn nan_fails_even_if_the_recurrence_gives_it_too() {
    small().check_edited(Route::Cpu, |data| data.x.values[0] = f32::NAN);
}
