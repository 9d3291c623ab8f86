//! The precise kernels, which serve the heads that have a b above 1.

use sennit::{DType, Route};
use sennit_emulator::kda::{Batch, Case, Data, Pass, Regime};

const ROUTES: [Route; 2] = [Route::Hopper, Route::Portable];

/// b is about 1.999 and next to nothing decays, so nothing damps an error.
const UNDAMPED: Regime = Regime { mean: -13.0, beta_mean: 8.0, ..Regime::SLOW };

fn doubled() -> Case {
    Case { allow_neg_eigval: true, regime: Regime::SLOW, ..Case::default() }
}

fn on_both(case: Case, routes: &[Route], test: impl Fn(Case, Route)) {
    for &route in routes {
        test(case, route);
        test(Case { scalar_gate: true, ..case }, route);
    }
}

fn check(case: Case) {
    on_both(case, &ROUTES, |case, route| case.check(route));
}

#[test]
fn beta_near_two_on_usual_keys() {
    check(Case { regime: UNDAMPED, batch: Batch::Dense(1, 400), heads: 3, ..doubled() });
}

#[test]
fn beta_near_two_on_nearly_repeated_keys() {
    for keys_differ in [0.02, 0.0] {
        check(Case { regime: Regime { keys_differ, ..UNDAMPED }, batch: Batch::Dense(1, 256), heads: 2, ..doubled() });
    }
}

#[test]
fn any_decay() {
    for regime in [Regime::SATURATED, Regime::RESETS, Regime::STEADY_STRONG, Regime::MIXED] {
        on_both(Case { regime, group: 2, ..doubled() }, &[Route::Hopper], |case, route| case.check(route));
    }
}

#[test]
fn nothing_fused_and_no_states() {
    let given = Case { fused_norm: false, fused_gate: false, fused_sigmoid: false, ..doubled() };
    check(Case { initial_state: false, final_state: false, multiprocessors: 1, batch: Batch::Dense(1, 300), ..given });
}

#[test]
fn sequences_cross_the_backwards_windows() {
    let batch = Batch::Packed(&[200, 0, 3, 130], 5);
    check(Case { batch, group: 2, multiprocessors: 1, state_v_first: true, gate_dtype: DType::F32, ..doubled() });
}

#[test]
fn forwards_without_a_tape() {
    check(Case { pass: Pass::Forward, batch: Batch::Dense(2, 70), ..doubled() });
    check(Case { pass: Pass::IntermediateStates, batch: Batch::Packed(&[70, 0, 65], 2), ..doubled() });
}

#[test]
fn other_head_sizes() {
    for (key_size, value_size) in [(96, 192), (72, 88)] {
        on_both(Case { key_size, value_size, group: 2, ..doubled() }, &[Route::Portable], |case, route| {
            case.check(route)
        });
    }
}

/// Data with every b below 1, and the same with the last head's b at 2 for one token.
fn one_large_beta(case: &Case, token: usize) -> [Data; 2] {
    let draw = || Data::draw(&Case { allow_neg_eigval: false, ..*case });
    let mut large = draw();
    large.beta.values[(token + 1) * case.heads * case.group - 1] = 2.0;
    [draw(), large]
}

#[test]
fn a_large_beta_changes_no_bit_of_another_sequence_or_key_head() {
    let case = Case { batch: Batch::Packed(&[40, 70], 0), heads: 2, group: 2, fused_sigmoid: false, ..doubled() };
    on_both(case, &ROUTES, |case, route| {
        let [small, large] = one_large_beta(&case, 109);
        case.check_on(route, &large);
        for ((name, before), (_, after)) in case.results(route, &small).iter().zip(&case.results(route, &large)) {
            if ["o", "dq", "dk", "dv", "dg", "dbeta"].contains(name) {
                let half_row = before.values.len() / 110 / 2;
                let halves = before.values.chunks(half_row).zip(after.values.chunks(half_row));
                let changed: Vec<_> = halves.enumerate().filter(|(_, (x, y))| x != y).map(|(half, _)| half).collect();
                assert!(!changed.is_empty() && changed.iter().all(|half| half / 2 >= 40 && half % 2 == 1), "{name}");
            }
        }
    });
}

#[test]
fn a_large_beta_in_the_middle_piece_of_a_cut_sequence() {
    let case = Case { batch: Batch::Dense(1, 1540), heads: 2, fused_sigmoid: false, multiprocessors: 6, ..doubled() };
    on_both(case, &[Route::Hopper], |case, route| {
        let [small, large] = one_large_beta(&case, 700);
        case.check_on(route, &large);
        let forward = Case { pass: Pass::Forward, ..case };
        let [before, after] = [small, large].map(|data| forward.results(route, &data).swap_remove(0).1.values);
        assert_ne!(before[..64 * 256], after[..64 * 256], "the whole sequence takes the precise kernels");
    });
}
