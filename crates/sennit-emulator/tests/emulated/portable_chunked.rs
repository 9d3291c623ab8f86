//! The portable route's chunked kernels, for both rules, against the CPU route.

use sennit::DType::{F16, F32, F64, I64};
use sennit::Route;
use sennit_emulator::kda::{Batch, Case, Pass, Regime};

const RAGGED: Batch = Batch::Packed(&[0, 65, 1, 0, 30], 70);

/// The decay is slow, so that a chunk's state still counts in the next ones.
fn slow() -> Case {
    Case { value_size: 64, regime: Regime { mean: -4.5, ..Regime::SLOW }, ..Case::default() }
}

#[track_caller]
fn check_both(case: Case) {
    for scalar_gate in [true, false] {
        Case { scalar_gate, ..case }.check(Route::Portable);
    }
}

#[test]
fn dense_batches() {
    check_both(Case { batch: Batch::Dense(2, 140), heads: 2, value_size: 128, ..slow() });
}

#[test]
fn ragged_batches_of_grouped_heads_with_spare_rows() {
    check_both(Case { batch: RAGGED, group: 3, gate_dtype: F32, state_v_first: true, ..slow() });
}

#[test]
fn heads_that_end_inside_a_block() {
    let case = Case { key_size: 72, value_size: 88, heads: 2, allow_neg_eigval: true, ..slow() };
    check_both(Case { gate_dtype: F16, beta_dtype: F64, ..case });
}

#[test]
fn odd_sizes_are_staged() {
    check_both(Case { key_size: 60, value_size: 100, batch: Batch::Dense(1, 70), ..slow() });
}

#[test]
fn more_heads_in_a_group_than_one_block_prepares() {
    Case { scalar_gate: true, batch: Batch::Dense(1, 40), heads: 2, group: 5, ..slow() }.check(Route::Portable);
}

#[test]
fn weak_and_strong_decay_and_repeated_keys() {
    for regime in [Regime::SATURATED, Regime::RESETS, Regime::STEADY_STRONG, Regime::MIXED, Regime::REPEATED_KEYS] {
        Case { regime, ..slow() }.check(Route::Portable);
        Case { regime, scalar_gate: true, group: 4, ..slow() }.check(Route::Portable);
    }
}

#[test]
fn nothing_fused_and_no_states() {
    let plain = Case { fused_norm: false, fused_gate: false, fused_sigmoid: false, ..slow() };
    check_both(Case { initial_state: false, final_state: false, ..plain });
}

#[test]
fn intermediate_states_are_stored_in_both_layouts() {
    for (batch, state_v_first) in [(RAGGED, false), (Batch::Dense(2, 70), true)] {
        check_both(Case { pass: Pass::IntermediateStates, batch, state_v_first, key_size: 96, ..slow() });
    }
}

#[test]
fn bad_offsets_are_reported_and_stay_in_bounds() {
    let case = Case { batch: Batch::Packed(&[12, 0, 8], 0), index_dtype: I64, ..slow() };
    case.check_bad_offsets(Route::Portable, &[9, 4, 15, 1 << 40]);
}
