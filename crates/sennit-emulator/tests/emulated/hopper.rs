//! The hopper route against the CPU route.

use sennit::{DType, Route};
use sennit_emulator::kda::{Batch, Case, Pass, Regime};

const RAGGED: Batch = Batch::Packed(&[0, 65, 1, 0, 0, 63, 64, 130, 0], 70);

#[track_caller]
fn check(case: Case) {
    case.check(Route::Hopper);
}

#[test]
fn one_chunk_forward() {
    check(Case { pass: Pass::Forward, batch: Batch::Dense(1, 64), ..Case::default() });
}

#[test]
fn one_chunk_training() {
    check(Case { batch: Batch::Dense(1, 64), heads: 8, ..Case::default() });
}

#[test]
fn dense_batches() {
    check(Case { batch: Batch::Dense(2, 150), heads: 2, ..Case::default() });
}

#[test]
fn ragged_batches_with_empty_sequences_and_spare_rows() {
    check(Case { batch: RAGGED, heads: 2, ..Case::default() });
    check(Case { batch: RAGGED, index_dtype: DType::I64, state_v_first: true, seed: 1, ..Case::default() });
    check(Case { batch: Batch::Packed(&[0, 0], 9), ..Case::default() });
}

#[test]
fn bad_offsets_are_reported_and_stay_in_bounds() {
    let case = Case { batch: Batch::Packed(&[70, 0, 10, 0], 0), index_dtype: DType::I64, heads: 2, ..Case::default() };
    case.check_bad_offsets(Route::Hopper, &[-7, 70, 5, 1 << 40, 3]);
    case.check_bad_offsets(Route::Hopper, &[0, 4, 75, -1, 60]);
}

#[test]
fn more_sequences_than_the_schedule_sorts() {
    static LENGTHS: [usize; 1030] = {
        let mut lengths = [0; 1030];
        (lengths[1], lengths[517], lengths[1029]) = (3, 70, 20);
        lengths
    };
    check(Case { batch: Batch::Packed(&LENGTHS, 2), initial_state: false, final_state: false, ..Case::default() });
}

#[test]
fn grouped_heads() {
    check(Case { heads: 2, group: 3, ..Case::default() });
}

#[test]
fn fp32_gate_and_beta() {
    check(Case { gate_dtype: DType::F32, beta_dtype: DType::F32, heads: 2, ..Case::default() });
}

#[test]
fn bounded_gates() {
    for regime in [Regime::SLOW, Regime::SATURATED, Regime::REPEATED_KEYS] {
        check(Case { regime, batch: Batch::Dense(1, 203), heads: 4, ..Case::default() });
    }
}

#[test]
fn unbounded_gates_with_strong_decay() {
    for regime in [Regime::UNBOUNDED, Regime::RESETS, Regime::STEADY_STRONG, Regime::MIXED] {
        check(Case { regime, batch: Batch::Dense(1, 203), heads: 4, ..Case::default() });
    }
}

#[test]
fn no_fused_activations() {
    let plain = Case { fused_norm: false, fused_gate: false, fused_sigmoid: false, ..Case::default() };
    check(plain);
    check(Case { regime: Regime::MIXED, gate_dtype: DType::F32, ..plain });
}

#[test]
fn negative_eigenvalues() {
    check(Case { allow_neg_eigval: true, heads: 2, ..Case::default() });
}

#[test]
fn states_are_optional() {
    check(Case { initial_state: false, final_state: false, batch: RAGGED, ..Case::default() });
}

#[test]
fn both_state_layouts_without_a_tape() {
    for pass in [Pass::Forward, Pass::IntermediateStates] {
        for (batch, state_v_first) in [(RAGGED, false), (Batch::Dense(2, 130), true)] {
            check(Case { pass, batch, state_v_first, heads: 2, ..Case::default() });
        }
    }
}

#[test]
fn devices_with_few_and_many_multiprocessors() {
    for (seed, multiprocessors) in [(1, 1), (2, 3), (3, 132)] {
        let batch = Batch::Packed(&[700, 0, 90], 0);
        check(Case { multiprocessors, batch, regime: Regime::SLOW, heads: 2, seed, ..Case::default() });
    }
}

#[test]
fn long_sequences_are_cut_and_joined() {
    let long = Case { regime: Regime::SLOW, heads: 1, ..Case::default() };
    check(Case { batch: Batch::Dense(1, 1600), ..long });
    check(Case { batch: Batch::Packed(&[530, 0, 1100], 3), state_v_first: true, ..long });
    check(Case { batch: Batch::Dense(1, 1100), pass: Pass::IntermediateStates, ..long });
    check(Case { batch: Batch::Dense(1, 1100), regime: Regime::MIXED, heads: 2, ..long });
}

#[test]
fn whole_states_pass_the_edges_of_chunks_in_batch_invariant() {
    for regime in [Regime::SLOW, Regime::UNBOUNDED] {
        check(Case { regime, batch: Batch::Dense(1, 150), heads: 4, batch_invariant: true, ..Case::default() });
    }
}
