//! The gated delta rule's hopper route against the CPU route.

use sennit::{DType, Route};
use sennit_emulator::kda::{Batch, Case, Pass, Regime};

const RAGGED: Batch = Batch::Packed(&[0, 65, 1, 0, 0, 63, 64, 130, 0], 70);

/// The decay is slow, so that a chunk's state still counts in the next ones.
fn slow() -> Case {
    Case { scalar_gate: true, gate_dtype: DType::F32, regime: Regime { mean: -4.5, ..Regime::SLOW }, ..Case::default() }
}

#[track_caller]
fn check(case: Case) {
    case.check(Route::Hopper);
}

#[test]
fn dense_batches() {
    check(Case { batch: Batch::Dense(2, 150), heads: 2, ..slow() });
}

#[test]
fn ragged_batches_with_empty_sequences_and_spare_rows() {
    check(Case { batch: RAGGED, group: 2, multiprocessors: 2, ..slow() });
    check(Case { batch: RAGGED, index_dtype: DType::I64, state_v_first: true, seed: 1, ..slow() });
    check(Case { batch: Batch::Packed(&[0, 0], 9), ..slow() });
}

#[test]
fn bad_offsets_are_reported_and_stay_in_bounds() {
    let case = Case { batch: Batch::Packed(&[70, 0, 10, 0], 0), index_dtype: DType::I64, heads: 2, ..slow() };
    case.check_bad_offsets(Route::Hopper, &[-7, 70, 5, 1 << 40, 3]);
    case.check_bad_offsets(Route::Hopper, &[0, 4, 75, -1, 60]);
}

#[test]
fn large_and_odd_groups_of_heads() {
    check(Case { heads: 2, group: 5, multiprocessors: 1, ..slow() });
    for group in [3, 8] {
        check(Case { batch: Batch::Packed(&[130, 7], 2), heads: 2, group, multiprocessors: 1, ..slow() });
    }
}

#[test]
fn weak_and_strong_decay_and_repeated_keys() {
    for regime in [Regime::UNBOUNDED, Regime::RESETS, Regime::STEADY_STRONG, Regime::MIXED, Regime::REPEATED_KEYS] {
        check(Case { regime, batch: Batch::Dense(1, 140), group: 4, ..slow() });
    }
}

#[test]
fn nothing_fused_and_no_states() {
    let plain = Case { fused_norm: false, fused_gate: false, fused_sigmoid: false, ..slow() };
    check(Case { initial_state: false, final_state: false, ..plain });
}

#[test]
fn negative_eigenvalues_and_a_narrow_gate() {
    check(Case { allow_neg_eigval: true, gate_dtype: DType::F16, beta_dtype: DType::F32, heads: 2, ..slow() });
}

#[test]
fn both_state_layouts_without_a_tape() {
    check(Case { pass: Pass::Forward, batch: RAGGED, ..slow() });
    for (batch, state_v_first) in [(RAGGED, false), (Batch::Dense(2, 130), true)] {
        check(Case { pass: Pass::IntermediateStates, batch, state_v_first, ..slow() });
    }
}

#[test]
fn long_sequences_are_cut_and_joined() {
    let long = Case { regime: Regime::SLOW, ..slow() };
    check(Case { batch: Batch::Dense(1, 1600), ..long });
    let packed = Case { batch: Batch::Packed(&[530, 0, 1100], 3), state_v_first: true, ..long };
    check(Case { multiprocessors: 5, ..packed });
    check(Case { group: 2, multiprocessors: 10, ..packed });
}

/// It has several heads, because the one sum that is a head's dA_log may cancel.
fn lasting() -> Case {
    Case { regime: Regime::SLOW, heads: 2, group: 2, ..slow() }
}

#[test]
fn the_shortest_pieces_are_joined() {
    check(Case { batch: Batch::Dense(1, 840), ..lasting() });
    check(Case { batch: Batch::Packed(&[1030], 70), multiprocessors: 16, ..lasting() });
}

/// Each is longer than a piece, and none as long as two.
#[test]
fn sequences_of_like_lengths_stay_whole() {
    check(Case { batch: Batch::Packed(&[530, 0, 600, 520], 3), multiprocessors: 20, ..lasting() });
}
