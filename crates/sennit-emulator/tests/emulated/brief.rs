//! Packed batches of many short sequences, which the routes share with the kernels for those.

use sennit::DType::{F16, F32, I64};
use sennit::Route;
use sennit_emulator::kda::{Batch, Case, Pass, Regime};

/// Every launch's limits, and two sequences that are left to the route. The rest are empty.
const LENGTHS: [usize; 64] = {
    let (some, mut all, mut i) = ([3, 1, 8, 33, 9, 16, 17, 70, 32, 2], [0; 64], 0);
    while i < some.len() {
        all[7 * i] = some[i];
        i += 1;
    }
    all
};

fn many() -> Case {
    let batch = Batch::Packed(&LENGTHS, 3);
    Case { batch, initial_state: false, key_size: 64, value_size: 64, multiprocessors: 1, ..Case::default() }
}

#[test]
fn both_rules_with_states_in_both_layouts() {
    Case { key_size: 72, group: 2, gate_dtype: F32, regime: Regime::SLOW, ..many() }.check(Route::Portable);
    Case { scalar_gate: true, key_size: 136, value_size: 136, group: 2, state_v_first: true, ..many() }
        .check(Route::Hopper);
}

#[test]
fn the_fused_kernels_leave_them_out() {
    let case = Case { key_size: 128, value_size: 128, final_state: false, multiprocessors: 132, ..many() };
    Case { scalar_gate: true, group: 4, allow_neg_eigval: true, ..case }.check(Route::Hopper);
    Case { regime: Regime::RESETS, gate_dtype: F16, ..case }.check(Route::Hopper);
}

#[test]
fn nothing_fused_and_no_tape() {
    let plain = Case { fused_norm: false, fused_gate: false, fused_sigmoid: false, ..many() };
    for pass in [Pass::Training, Pass::Forward, Pass::IntermediateStates] {
        Case { pass, scalar_gate: true, ..plain }.check(Route::Portable);
    }
}

#[test]
fn bad_offsets_are_reported_and_stay_in_bounds() {
    let offsets = Vec::from_iter((0..65).map(|i| if i == 40 { 1 << 40 } else { i * 37 % 200 - 3 }));
    Case { index_dtype: I64, scalar_gate: true, ..many() }.check_bad_offsets(Route::Portable, &offsets);
}
