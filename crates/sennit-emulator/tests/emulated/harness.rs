//! Every pass of the KDA harness, on the portable route.

use sennit::Route;
use sennit_emulator::kda::{Batch, Case, Pass, Regime};

#[test]
fn every_pass_matches_the_cpu_on_a_ragged_batch() {
    for pass in [Pass::Training, Pass::Forward, Pass::IntermediateStates, Pass::Recurrent] {
        Case { pass, batch: Batch::Packed(&[0, 70, 0, 3], 5), group: 2, ..Case::default() }.check(Route::Portable);
    }
}

#[test]
#[should_panic(expected = "differs from the CPU's")]
fn nan_fails_even_if_both_routes_give_it() {
    let regime = Regime { keys_differ: f32::NAN, ..Regime::USUAL };
    Case { regime, pass: Pass::Forward, batch: Batch::Dense(1, 3), ..Case::default() }.check(Route::Portable);
}
