//! The recurrence in double precision. It is complex so that it differentiates itself: for a tiny h, the imaginary part
//! of `f(x + i h d) / h` is the derivative along d, with no subtraction to lose digits.

use num_complex::Complex64 as Number;

use super::case::Case;
use crate::ops::delta_rule::call::{Beta, Gate, Shape};

const STEP: f64 = 1e-30;

/// The output and the final state.
pub fn results(case: &Case) -> [Vec<f64>; 2] {
    recurrence(case, &numbers(case)).map(|result| result.iter().map(|x| x.re).collect())
}

/// The derivative of `<results, seeds>` as input number `input` moves along `direction`.
pub fn derivative(case: &Case, input: usize, direction: &[f32]) -> f64 {
    let mut inputs = numbers(case);
    inputs[input].iter_mut().zip(direction).for_each(|(x, d)| x.im = STEP * f64::from(*d));
    let results = recurrence(case, &inputs);
    results.iter().flatten().zip(case.seeds.iter().flatten()).map(|(x, seed)| x.im / STEP * f64::from(*seed)).sum()
}

fn numbers(case: &Case) -> [Vec<Number>; 8] {
    case.inputs.each_ref().map(|input| input.iter().map(|x| f64::from(*x).into()).collect())
}

fn recurrence(case: &Case, [q, k, v, g, beta, a_log, dt_bias, initial]: &[Vec<Number>; 8]) -> [Vec<Number>; 2] {
    let Shape { value_heads, key_size, value_size, .. } = case.shape;
    let sigmoid = |x: Number| 1.0 / (1.0 + (-x).exp());
    let unit = |rows: &[Number], row: usize| -> Vec<Number> {
        let row = &rows[row / case.shape.group() * key_size..][..key_size];
        let norm = (row.iter().map(|x| x * x).sum::<Number>() + 1e-6).sqrt();
        row.iter().map(|x| if case.rule.normalize { x / norm } else { *x }).collect()
    };
    let (mut o, mut states) = (vec![Number::ZERO; v.len()], initial.clone());
    for (task, state) in states.chunks_mut(key_size * value_size).enumerate() {
        let (sequence, head) = (task / value_heads, task % value_heads);
        for token in case.offsets[sequence]..case.offsets[sequence + 1] {
            let row = token as usize * value_heads + head;
            let (q, k) = (unit(q, row), unit(k, row));
            let b = match case.rule.beta {
                Beta::Given => beta[row],
                Beta::Sigmoid => sigmoid(beta[row]),
                Beta::DoubledSigmoid => 2.0 * sigmoid(beta[row]),
            };
            for (d, channel) in state.chunks_mut(value_size).enumerate() {
                let at = |row| if case.shape.scalar_gate { row } else { row * key_size + d };
                let (g, bias, rate) = (g[at(row)], dt_bias[at(head)], a_log[head].exp());
                let decay = Number::exp(match case.rule.gate {
                    Gate::Given => g,
                    Gate::Unbounded => -rate * (1.0 + (g + bias).exp()).ln(),
                    Gate::Bounded(bound) => f64::from(bound) * sigmoid(rate * (g + bias)),
                });
                channel.iter_mut().for_each(|x| *x *= decay);
            }
            for c in 0..value_size {
                let read = |state: &[Number], by: &[Number]| -> Number {
                    (0..key_size).map(|d| state[d * value_size + c] * by[d]).sum()
                };
                let error = b * (v[row * value_size + c] - read(state, &k));
                (0..key_size).for_each(|d| state[d * value_size + c] += error * k[d]);
                o[row * value_size + c] = f64::from(case.rule.scale) * read(state, &q);
            }
        }
    }
    [o, states]
}
