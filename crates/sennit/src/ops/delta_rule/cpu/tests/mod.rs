//! The route against the recurrence, on every instruction set. Dtypes and layouts are tested through the public API.

mod case;
mod reference;

use pulp::Arch;

use self::case::{Case, G, NAMES, arches, random};
use crate::ops::delta_rule::call::{Beta, Gate};

const TOLERANCE: f64 = 1e-5;
const RAGGED: [i32; 7] = [0, 1, 1, 1, 19, 84, 230];

fn norm(values: impl Iterator<Item = f64>) -> f64 {
    values.map(|x| x * x).sum::<f64>().sqrt()
}

fn assert_results(got: &[Vec<f32>; 2], want: &[Vec<f64>; 2]) {
    for (name, (got, want)) in ["o", "final_state"].iter().zip(got.iter().zip(want)) {
        let error = norm(got.iter().zip(want).map(|(x, y)| f64::from(*x) - y)) / norm(want.iter().copied());
        assert!(error < TOLERANCE, "{name} is off by {error}");
    }
}

/// The error of a gradient along a random direction is about as large as its whole error.
fn assert_trains(case: &Case) {
    let results = reference::results(case);
    let directions = case.inputs.each_ref().map(|input| random(10, input.len()));
    let derivatives: [_; 8] = std::array::from_fn(|i| reference::derivative(case, i, &directions[i]));
    let used = |i: usize| case.rule.gate != Gate::Given || !matches!(NAMES[i], "A_log" | "dt_bias");
    for arch in arches() {
        let (got, gradients) = case.train(arch);
        assert_results(&got, &results);
        for (i, gradient) in gradients.iter().enumerate().filter(|(i, _)| used(*i)) {
            let along: f64 = gradient.iter().zip(&directions[i]).map(|(x, d)| f64::from(*x) * f64::from(*d)).sum();
            let (error, size) = ((along - derivatives[i]).abs(), norm(gradient.iter().map(|x| f64::from(*x))));
            assert!(error <= TOLERANCE * size, "d{} is off by {} on {arch:?}", NAMES[i], error / size);
        }
    }
}

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|x| x.to_bits()).collect()
}

#[test]
fn fused_gates_match_the_recurrence() {
    assert_trains(&Case::new(&RAGGED, 1, [48, 8], Gate::Bounded(-5.0)));
    let mut case = Case::new(&RAGGED, 3, [8, 40], Gate::Unbounded);
    case.rule.beta = Beta::DoubledSigmoid;
    assert_trains(&case);
}

#[test]
fn unfused_inputs_match_the_recurrence() {
    let mut case = Case::new(&RAGGED, 2, [24, 32], Gate::Given);
    (case.rule.normalize, case.rule.beta) = (false, Beta::Given);
    case.inputs[1].iter_mut().for_each(|k| *k *= 0.3);
    case.inputs[4].iter_mut().for_each(|beta| *beta = beta.abs());
    assert_trains(&case);
}

#[test]
fn scalar_gates_match_the_recurrence() {
    assert_trains(&Case::new(&RAGGED, 2, [24, 8], Gate::Unbounded).with_scalar_gate());
    let mut case = Case::new(&[0, 100], 1, [16, 16], Gate::Given).with_scalar_gate();
    case.inputs[G][75] = f32::NEG_INFINITY;
    assert_trains(&case);
    assert_results(&case.decode(Arch::new(), false), &reference::results(&case));
}

#[test]
fn gate_gradients_survive_strong_decay() {
    let mut case = Case::new(&[0, 100], 1, [16, 16], Gate::Given);
    case.inputs[G].iter_mut().step_by(37).for_each(|g| *g = f32::NEG_INFINITY);
    assert_trains(&case);
    case.inputs[G].fill(-20.0);
    assert_trains(&case);
}

#[test]
fn decode_matches_the_recurrence_in_both_layouts() {
    let case = Case::new(&RAGGED, 2, [24, 24], Gate::Unbounded);
    let results = reference::results(&case);
    for arch in arches() {
        let [key_first, value_first] = [false, true].map(|value_first| case.decode(arch, value_first));
        assert_results(&key_first, &results);
        assert_eq!(key_first.map(|result| bits(&result)), value_first.map(|result| bits(&result)));
    }
}

#[test]
fn later_tokens_change_no_bit_of_earlier_outputs() {
    let case = Case::new(&[0, 100], 1, [16, 16], Gate::Unbounded);
    let mut changed = case.clone();
    for input in &mut changed.inputs[..5] {
        let from = 69 * input.len() / case.shape.tokens;
        input[from..].iter_mut().for_each(|x| *x *= -1e30);
    }
    let earlier = |case: &Case| bits(&case.train(Arch::new()).0[0][..69 * 2 * 16]);
    assert_eq!(earlier(&case), earlier(&changed));
}

/// Sizes that need padding, and more tasks than threads, so that a poisoned scratch is used again.
#[test]
fn nan_stays_in_its_sequence() {
    let offsets: Vec<i32> = (0..40).map(|i| 20 * i).collect();
    let case = Case::new(&offsets, 1, [8, 24], Gate::Bounded(-5.0));
    let per_token = |values: &[f32]| values.len() / case.shape.tokens;
    let mut poisoned = case.clone();
    for input in poisoned.inputs[..5].iter_mut().chain(&mut poisoned.seeds[..1]) {
        let width = per_token(input);
        input[..400 * width].fill(f32::NAN);
    }
    let later = |case: &Case| {
        let (([o, _], gradients), [decoded, _]) = (case.train(Arch::new()), case.decode(Arch::new(), false));
        gradients[..5].iter().chain([&o, &decoded]).map(|rows| bits(&rows[400 * per_token(rows)..])).collect::<Vec<_>>()
    };
    assert_eq!(later(&case), later(&poisoned));
}
