//! The tuned Mamba-2 scans against the recurrence.

use sennit::DType::{BF16, F16, F32, F64, I64};
use sennit::Route;
use sennit_emulator::ssd::{Batch, Case, Pass, Rates, Skip};

const RAGGED: Batch = Batch::Packed(&[&[1, 63, 5, 70, 51, 66, 8], &[128, 136]]);
const CHUNKED: Batch = Batch::Chunked(&[&[64, 3, 130], &[1], &[0], &[16, 0, 9]], 5);

/// One head with the smallest state. With one multiprocessor, no work is divided further.
fn small() -> Case {
    Case { group: 1, state_size: 64, batch: Batch::Dense(1, 150), multiprocessors: 1, ..Case::default() }
}

#[test]
fn real_sizes_train() {
    Case { batch: Batch::Dense(1, 330), group: 4, multiprocessors: 1, ..Case::default() }.check(Route::Hopper);
}

#[test]
fn every_size_trains() {
    for (head_size, state_size, tokens) in [(80, 64, 129), (32, 256, 200), (128, 128, 64), (8, 64, 1)] {
        Case { head_size, state_size, batch: Batch::Dense(1, tokens), ..small() }.check(Route::Hopper);
    }
}

/// dA is a signed sum, which in any one head may come out near zero. Eight heads make its relative error meaningful.
#[test]
fn gradients_are_accurate_at_every_decay() {
    for rates in Rates::ALL {
        Case { rates, group: 8, ..small() }.check(Route::Hopper);
    }
}

#[test]
fn packed_rows_train() {
    Case { batch: RAGGED, group: 2, rates: Rates::SLOW, index_dtype: I64, ..small() }.check(Route::Hopper);
    Case { batch: Batch::Packed(&[&[3, 90, 2]]), group: 4, rates: Rates::USUAL, ..small() }.check(Route::Hopper);
}

#[test]
fn every_option_trains() {
    let base = Case { groups: 2, batch: Batch::Dense(2, 70), ..small() };
    for case in [
        Case { d: Skip::None, initial_states: false, final_states: false, softplus: false, dt_dtype: F32, ..base },
        Case { d: Skip::PerChannel, head_size: 80, z: true, margin: 8, parameter_dtype: F16, ..base },
        Case { dt_bias: false, dt_limit: (0.005, 0.1), dt_dtype: F64, margin: 3, ..base },
    ] {
        case.check(Route::Hopper);
    }
}

#[test]
fn blocks_share_the_heads_of_a_group() {
    Case { group: 13, head_size: 8, batch: Batch::Dense(1, 40), multiprocessors: 6, ..small() }.check(Route::Hopper);
}

#[test]
fn long_rows_are_cut_into_pieces() {
    let long = Case { head_size: 8, rates: Rates::SLOW, multiprocessors: 132, ..small() };
    Case { batch: Batch::Packed(&[&[2000, 350]]), ..long }.check(Route::Hopper);
    for state_size in [128, 256] {
        Case { pass: Pass::Forward, batch: Batch::Dense(1, 1540), state_size, ..long }.check(Route::Hopper);
    }
}

/// Three walks on two multiprocessors take less time in two pieces each.
#[test]
fn pieces_that_follow_each_other_pass_the_state_on() {
    let case = Case { group: 3, head_size: 8, rates: Rates::SLOW, multiprocessors: 2, ..small() };
    Case { batch: Batch::Packed(&[&[70, 1467]]), ..case }.check(Route::Hopper);
}

#[test]
fn spans_may_leave_a_piece_without_chunks() {
    let batch = Batch::Chunked(&[&[64, 3]], 1500);
    Case { pass: Pass::LastStates, batch, head_size: 8, rates: Rates::SLOW, multiprocessors: 2, ..small() }
        .check(Route::Hopper);
}

#[test]
fn a_token_that_forgets_everything_spoils_no_other() {
    small().check_edited(Route::Hopper, |data| data.dt.values[70] = 1e5);
    Case { pass: Pass::Forward, ..small() }.check_edited(Route::Hopper, |data| data.a.values[0] = f32::NEG_INFINITY);
}

#[test]
fn chunks_restart_from_their_own_initial_states() {
    let base = Case { batch: CHUNKED, rates: Rates::SLOW, ..small() };
    for (pass, state_dtype, head_size) in
        [(Pass::LastStates, F32, 80), (Pass::EveryState, BF16, 64), (Pass::IntermediateStates(&[1, 2, 1]), F16, 32)]
    {
        Case { pass, state_dtype, head_size, z: head_size == 32, ..base }.check(Route::Hopper);
    }
}
