//! The gated delta rule's chunked kernels at other sizes than 128 x 128, on both routes.

use sennit::Route;
use sennit_emulator::kda::{Batch, Case, Pass, Regime};

fn sized(key_size: usize, value_size: usize) -> Case {
    let regime = Regime { mean: -4.5, ..Regime::SLOW };
    Case { scalar_gate: true, key_size, value_size, group: 2, heads: 2, regime, ..Case::default() }
}

#[test]
fn the_ring_of_an_h100_wraps_around() {
    for (key_size, multiprocessors) in [(64, 132), (96, 1), (256, 132)] {
        let batch = Batch::Dense(1, if key_size == 64 { 330 } else { 200 });
        Case { batch, multiprocessors, heads: 1, ..sized(key_size, 72) }.check(Route::Hopper);
    }
}

#[test]
fn ragged_batches() {
    let batch = Batch::Packed(&[0, 65, 1], 70);
    Case { batch, state_v_first: true, ..sized(136, 64) }.check(Route::Hopper);
    Case { batch, ..sized(200, 72) }.check(Route::Portable);
    Case { batch, pass: Pass::IntermediateStates, ..sized(64, 80) }.check(Route::Hopper);
}

#[test]
fn both_parts_of_wide_keys_add_up() {
    let case = Case { batch: Batch::Dense(1, 70), ..sized(256, 64) };
    Case { regime: Regime::REPEATED_KEYS, ..case }.check(Route::Portable);
    Case { fused_norm: false, regime: Regime::MIXED, ..case }.check(Route::Portable);
}

#[test]
fn beta_near_two() {
    let regime = Regime { mean: -13.0, beta_mean: 8.0, ..Regime::SLOW };
    for key_size in [64, 136, 248] {
        let batch = Batch::Packed(&[130, 3], 2);
        Case { allow_neg_eigval: true, regime, batch, ..sized(key_size, 64) }.check(Route::Hopper);
    }
}
