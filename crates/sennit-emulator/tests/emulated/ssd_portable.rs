//! The portable route of both Mamba-2 scans, and the span table, against the recurrence.

use sennit::DType::{BF16, F16, F32, F64, I64};
use sennit::Route::Portable;
use sennit_emulator::array::Results;
use sennit_emulator::ssd::{Batch, Case, Data, Pass, Rates, Skip};

const RAGGED: Batch = Batch::Packed(&[&[0, 1, 63, 0, 5, 2, 70], &[128, 13]]);
const CHUNKED: Batch = Batch::Chunked(&[&[64, 3, 70], &[1], &[0], &[0, 16, 0, 9]], 5);

/// With one SM, several heads share a block.
fn small() -> Case {
    Case { batch: Batch::Dense(1, 140), head_size: 24, state_size: 16, multiprocessors: 1, ..Case::default() }
}

fn exact() -> Case {
    Case { dtype: F32, dt_dtype: F32, ..small() }
}

#[test]
fn every_size_trains() {
    for (head_size, state_size, tokens) in [(64, 128, 70), (80, 136, 65), (67, 69, 66), (1, 1, 131), (256, 256, 1)] {
        for base in [small(), exact()] {
            Case { head_size, state_size, batch: Batch::Dense(1, tokens), group: 1, ..base }.check(Portable);
        }
    }
}

#[test]
fn heads_are_shared_out_unevenly() {
    Case { batch: Batch::Dense(2, 64), groups: 2, group: 5, head_size: 8, state_size: 8, ..small() }.check(Portable);
}

#[test]
fn every_dtype_trains() {
    for (dtype, dt_dtype, parameter_dtype, state_dtype) in
        [(BF16, BF16, F32, F32), (F16, F64, BF16, F16), (F32, F16, F64, F64)]
    {
        Case { dtype, dt_dtype, parameter_dtype, state_dtype, index_dtype: I64, batch: RAGGED, group: 1, ..small() }
            .check(Portable);
    }
}

#[test]
fn every_option_trains() {
    for case in [
        Case { d: Skip::None, initial_states: false, final_states: false, ..small() },
        Case { d: Skip::PerChannel, z: true, batch: RAGGED, margin: 8, ..small() },
        Case { d: Skip::PerChannel, z: true, head_size: 70, batch: Batch::Packed(&[&[3, 65]]), margin: 3, ..exact() },
        Case { softplus: false, ..small() },
        Case { dt_bias: false, dt_limit: (0.005, 0.1), ..exact() },
        Case { pass: Pass::Forward, z: true, ..small() },
    ] {
        case.check(Portable);
    }
}

#[test]
fn gradients_are_accurate_at_every_decay() {
    for rates in Rates::ALL {
        // dA is a signed sum, whose relative error says little about only two heads.
        Case { rates, group: 8, ..small() }.check(Portable);
        Case { rates, batch: Batch::Dense(1, 70), ..exact() }.check(Portable);
    }
}

#[test]
fn a_token_that_forgets_everything_spoils_no_other() {
    for base in [small(), exact()] {
        base.check_edited(Portable, |data| data.dt.values[2 * 70] = 1e5);
        Case { pass: Pass::Forward, ..base }.check_edited(Portable, |data| data.a.values[1] = f32::NEG_INFINITY);
    }
}

/// The values of the results that have a row for each of 140 tokens, at the tokens that are kept.
fn of_tokens(results: Results, keep: impl Fn(usize) -> bool) -> Vec<f32> {
    let arrays = results.into_iter().map(|(_, array)| array).filter(|array| array.shape.get(1) == Some(&140));
    let kept = arrays.flat_map(|array| {
        let rows = array.values.chunks(array.values.len() / 140).enumerate();
        Vec::from_iter(rows.filter(|&(token, _)| keep(token)).flat_map(|(_, row)| row.to_vec()))
    });
    kept.collect()
}

fn fill_tokens(data: &mut Data, tokens: std::ops::Range<usize>, value: f32) {
    for array in [&mut data.x, &mut data.dt, &mut data.b, &mut data.c, &mut data.d_out] {
        let width = array.values.len() / 140;
        array.values[tokens.start * width..tokens.end * width].fill(value);
    }
}

#[test]
fn nan_stays_in_its_sequence() {
    let case = Case { batch: Batch::Packed(&[&[70, 5, 65]]), ..small() };
    let mut data = Data::draw(&case);
    let outside = |data: &Data| of_tokens(case.run(Portable, data), |token| !(70..75).contains(&token));
    let clean = outside(&data);
    fill_tokens(&mut data, 70..75, f32::NAN);
    assert!(!clean.is_empty() && outside(&data) == clean);
}

#[test]
fn later_tokens_change_no_bit_of_earlier_outputs() {
    let case = Case { pass: Pass::Forward, ..small() };
    let mut data = Data::draw(&case);
    let early = |data: &Data| of_tokens(case.run(Portable, data), |token| token < 69);
    let before = early(&data);
    fill_tokens(&mut data, 69..140, 3.0);
    assert!(!before.is_empty() && early(&data) == before);
}

#[test]
fn the_order_of_blocks_and_warps_changes_no_bit() {
    let case = Case { batch: Batch::Packed(&[&[70, 5, 65]]), group: 3, ..small() };
    let data = Data::draw(&case);
    let [first, second] = [1, 2].map(|seed| Case { seed, ..case }.run(Portable, &data));
    assert!(first.iter().zip(&second).all(|((_, a), (_, b))| a.values == b.values));
}

#[test]
fn chunks_restart_from_their_own_initial_states() {
    for pass in [Pass::LastStates, Pass::EveryState, Pass::IntermediateStates(&[1, 2, 1, -1, 0, 8, -9])] {
        Case { pass, batch: CHUNKED, z: true, ..small() }.check(Portable);
    }
    let case = Case { pass: Pass::IntermediateStates(&[2, 2]), batch: CHUNKED, ..exact() };
    Case { initial_states: false, state_dtype: F16, group: 1, head_size: 3, state_size: 5, ..case }.check(Portable);
    Case { head_size: 72, state_size: 72, group: 1, state_dtype: BF16, ..case }.check(Portable);
}

#[test]
fn there_may_be_more_chunks_than_the_table_has_threads() {
    let batch = Batch::Chunked(&[&[1; 270], &[2]], 3);
    Case { pass: Pass::LastStates, batch, group: 1, head_size: 8, state_size: 8, ..small() }.check(Portable);
}
