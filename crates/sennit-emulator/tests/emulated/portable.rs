//! The portable route against the CPU route. Most cases are fp32, whose limits are tight.

use sennit::DType::{BF16, F16, F32, F64, I64};
use sennit::Route;
use sennit_emulator::kda::{Batch, Case, Pass, Regime};

fn small() -> Case {
    Case { heads: 2, key_size: 16, value_size: 24, dtype: F32, gate_dtype: F32, beta_dtype: F32, ..Case::default() }
}

#[test]
fn every_width_trains_in_both_state_layouts() {
    for (key_size, value_size, tokens) in [(8, 8, 131), (128, 128, 70), (72, 200, 11), (256, 40, 11)] {
        for state_v_first in [false, true] {
            Case { key_size, value_size, state_v_first, batch: Batch::Dense(1, tokens), ..small() }
                .check(Route::Portable);
        }
    }
}

#[test]
fn every_dtype_trains() {
    for (dtype, gate_dtype, beta_dtype, key_size, value_size) in
        [(BF16, F32, BF16, 56, 128), (F16, BF16, F64, 24, 136), (BF16, F16, F16, 136, 24)]
    {
        Case { dtype, gate_dtype, beta_dtype, key_size, value_size, batch: Batch::Dense(1, 13), ..small() }
            .check(Route::Portable);
    }
}

#[test]
fn every_option_trains_with_grouped_heads() {
    let base = Case { batch: Batch::Dense(2, 19), group: 3, ..small() };
    for case in [
        Case { allow_neg_eigval: true, ..base },
        Case { fused_norm: false, fused_gate: false, fused_sigmoid: false, ..base },
        Case { initial_state: false, ..base },
        Case { final_state: false, ..base },
    ] {
        case.check(Route::Portable);
    }
}

#[test]
fn gradients_are_accurate_at_every_decay() {
    let tiny = Regime { lower_bound: None, mean: -14.0, ..Regime::SLOW };
    let bounded = [Regime::SLOW, Regime::SATURATED, Regime::REPEATED_KEYS];
    for regime in bounded.into_iter().chain([tiny, Regime::RESETS, Regime::STEADY_STRONG, Regime::MIXED]) {
        Case { regime, ..small() }.check(Route::Portable);
    }
    // The largest spread makes a sixth of the log decays -inf, and most others 0 or far below the floor.
    for regime in [Regime::STEADY_STRONG, Regime { spread: f32::MAX, ..Regime::UNBOUNDED }] {
        Case { regime, fused_gate: false, ..small() }.check(Route::Portable);
    }
}

#[test]
fn packed_sequences_are_independent_and_spare_rows_get_zeros() {
    Case { batch: Batch::Packed(&[0, 1, 65, 0, 0, 64, 7], 10), group: 2, ..small() }.check(Route::Portable);
    Case { batch: Batch::Packed(&[9, 0], 11), index_dtype: I64, ..small() }.check(Route::Portable);
}

#[test]
fn the_table_holds_more_sequences_than_a_warp_has_lanes() {
    let lengths = Vec::from_iter((0..70).map(|i| i % 4)).leak();
    Case { batch: Batch::Packed(lengths, 0), ..small() }.check(Route::Portable);
}

#[test]
fn intermediate_states_are_stored_in_both_layouts() {
    for (batch, dtype) in [(Batch::Dense(2, 66), F32), (Batch::Packed(&[65, 0, 12], 3), BF16)] {
        for state_v_first in [false, true] {
            Case { pass: Pass::IntermediateStates, batch, dtype, state_v_first, value_size: 72, ..small() }
                .check(Route::Portable);
        }
    }
}

#[test]
fn bad_offsets_are_reported_and_stay_in_bounds() {
    let case = Case { batch: Batch::Packed(&[12, 0, 8, 0], 0), index_dtype: I64, ..small() };
    case.check_bad_offsets(Route::Portable, &[-7, 12, 5, 1 << 40, 3]);
    case.check_bad_offsets(Route::Portable, &[9, 4, 15, 15, 20]);
}

fn scalar() -> Case {
    Case { scalar_gate: true, heads: 2, group: 2, ..small() }
}

#[test]
fn a_scalar_gate_trains_at_every_width_and_dtype() {
    Case { key_size: 128, value_size: 40, group: 1, batch: Batch::Dense(1, 67), ..scalar() }.check(Route::Portable);
    let short = Case { batch: Batch::Dense(2, 9), group: 1, ..scalar() };
    for case in [
        Case { key_size: 200, value_size: 72, state_v_first: true, allow_neg_eigval: true, ..short },
        Case { value_size: 136, dtype: BF16, gate_dtype: F64, initial_state: false, ..short },
        Case { dtype: F16, gate_dtype: BF16, fused_norm: false, fused_gate: false, fused_sigmoid: false, ..short },
        Case { pass: Pass::IntermediateStates, batch: Batch::Dense(1, 66), ..short },
    ] {
        case.check(Route::Portable);
    }
}

#[test]
fn a_scalar_gate_has_accurate_gradients_at_every_decay() {
    let base = Case { batch: Batch::Dense(1, 30), ..scalar() };
    for regime in [Regime::SLOW, Regime::REPEATED_KEYS, Regime::RESETS, Regime::STEADY_STRONG] {
        Case { regime, ..base }.check(Route::Portable);
    }
    Case { regime: Regime { spread: f32::MAX, ..Regime::UNBOUNDED }, fused_gate: false, ..base }.check(Route::Portable);
}

#[test]
fn a_scalar_gate_keeps_packed_sequences_apart() {
    Case { batch: Batch::Packed(&[0, 1, 65, 0, 7], 10), ..scalar() }.check(Route::Portable);
    Case { batch: Batch::Packed(&[2], 1), heads: 1, group: 33, ..scalar() }.check(Route::Portable);
}

#[test]
fn odd_sizes_are_padded_and_many_values_take_two_launches() {
    for (key_size, value_size, scalar_gate) in [(3, 1, false), (13, 261, false), (70, 300, true)] {
        let batch = Batch::Packed(&[9, 0, 3], 2);
        Case { key_size, value_size, scalar_gate, batch, group: 2, state_v_first: scalar_gate, ..small() }
            .check(Route::Portable);
    }
}
