//! Scores as in a run that diverges, whose last bit alone would overflow an exponential.

use sennit::DType::{F16, F32};
use sennit::Route::{Cpu, Hopper, Portable};
use sennit_emulator::attention::{Batch, Cache, Case, Data, Pass};

fn huge() -> Case {
    let batch = Batch::Dense(1, 40, 270);
    Case { batch, key_size: 64, value_size: 64, causal: true, spread: 1e10, multiprocessors: 2, ..Case::default() }
}

#[test]
fn scores_of_any_size_pick_their_key() {
    for route in [Hopper, Portable, Cpu] {
        // Around the size at which the forward changes its scale, and far beyond it.
        for spread in [2e7, 1e10, 1e30] {
            Case { spread, ..huge() }.check_sharp(route, |_| {});
        }
        Case { dtype: F16, spread: 1e3, scale: Some(3e4), ..huge() }.check_sharp(route, |_| {});
    }
    Case { dtype: F32, ..huge() }.check_sharp(Portable, |_| {});
}

#[test]
fn every_backward_keeps_the_weight_of_that_key() {
    Case { batch: Batch::Dense(1, 33, 70), key_size: 256, value_size: 256, ..huge() }.check_sharp(Hopper, |_| {});
    Case { batch: Batch::Dense(1, 33, 2050), causal: false, ..huge() }.check_sharp(Hopper, |_| {});
    Case { batch: Batch::Dense(1, 20, 1030), key_size: 72, value_size: 72, ..huge() }.check_sharp(Portable, |_| {});
}

#[test]
fn split_keys_are_merged() {
    let cache = Cache { new: 1, filled: &[300, 5], splits: 3, ..Cache::default() };
    Case { pass: Pass::Forward, batch: Batch::Cached(cache), group: 4, ..huge() }.check(Hopper);
}

/// Half of the rows have scores far below 0, and half far above.
#[test]
fn equal_keys_share_the_weight_across_tiles() {
    let repeat = |data: &mut Data| data.k.values = data.k.values[..64].repeat(270);
    for route in [Hopper, Portable, Cpu] {
        Case { pass: Pass::Forward, ..huge() }.check_with(route, repeat);
    }
}

#[test]
fn a_huge_row_changes_no_bit_of_its_neighbours() {
    let case = Case { spread: 1.0, ..huge() };
    for route in [Hopper, Portable] {
        let mut data = Data::draw(&case);
        let before = case.run(route, &data);
        data.q.values[..64].iter_mut().for_each(|x| *x *= 2f32.powi(40));
        for ((name, before), (_, after)) in before.iter().zip(&case.run(route, &data)).take(3) {
            let width = before.values.len() / 40;
            assert!(before.values[width..] == after.values[width..], "{name} changed on the {route} route");
        }
    }
}

#[test]
fn nan_in_a_score_reaches_the_gradient_of_the_values() {
    let case = Case { spread: 1.0, causal: false, ..huge() };
    let mut data = Data::draw(&case);
    data.q.values[0] = f32::NAN;
    for route in [Hopper, Portable, Cpu] {
        assert!(case.run(route, &data)[4].1.values.iter().all(|x| x.is_nan()), "{route}");
    }
}
