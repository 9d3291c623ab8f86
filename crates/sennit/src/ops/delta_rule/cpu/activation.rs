//! The gate's formulas, written without branches or calls so that loops over them vectorise.

use std::f32::consts::LOG2_E;

/// A log decay at or below this forgets everything: its exponential is exactly zero.
pub(super) const FORGET: f32 = -87.0;

/// A log decay `a`, with its derivatives by the raw gate and by `A_log`.
pub(super) struct LogDecay {
    pub value: f32,
    pub by_gate: f32,
    pub by_log_rate: f32,
}

impl LogDecay {
    /// `a = gate`
    #[inline(always)]
    pub fn given(gate: f32) -> Self {
        Self { value: gate, by_gate: 1.0, by_log_rate: 0.0 }
    }

    /// `a = -rate softplus(gate)`
    #[inline(always)]
    pub fn unbounded(gate: f32, rate: f32) -> Self {
        let softplus = if gate < 0.0 { 0.0 } else { gate } + ln_1p(exp(-gate.abs()));
        // A finite value keeps infinity out of the gradient of A_log.
        let value = (-rate * softplus).clamp(FORGET, 0.0);
        Self { value, by_gate: -rate * sigmoid(gate).0, by_log_rate: value }
    }

    /// `a = bound sigmoid(rate gate)`
    #[inline(always)]
    pub fn bounded(gate: f32, rate: f32, bound: f32) -> Self {
        let logit = (rate * gate).clamp(FORGET, -FORGET);
        let (level, slope) = sigmoid(logit);
        Self { value: bound * level, by_gate: bound * slope * rate, by_log_rate: bound * slope * logit }
    }
}

/// The logistic function and its slope, each to full relative precision in both tails.
#[inline(always)]
pub(super) fn sigmoid(x: f32) -> (f32, f32) {
    let tail = exp(-x.abs());
    let high = 1.0 / (1.0 + tail);
    let low = tail * high;
    (if x < 0.0 { low } else { high }, low * high)
}

/// `e^x` for `x` up to 88, as `2^n e^r` with a Taylor series for the small remainder `r`.
#[inline(always)]
pub(super) fn exp(x: f32) -> f32 {
    // Adding this leaves the nearest integer, plus the exponent's bias, in a float's lowest bits.
    const ROUNDER: f32 = (3 << 22) as f32 + 127.0;
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = -2.121_944_4e-4;
    const SERIES: [f32; 8] = [1.0 / 5040.0, 1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];

    let x = x.clamp(FORGET, 88.0);
    let rounded = x * LOG2_E + ROUNDER;
    let n = rounded - ROUNDER;
    let r = x - n * LN_2_HIGH - n * LN_2_LOW;
    let power = f32::from_bits(rounded.to_bits() << 23);
    if x <= FORGET { 0.0 } else { power * polynomial(SERIES, r) }
}

/// `ln(1 + x)` for `x` in [0, 1], as `2 atanh(x / (2 + x))`.
#[inline(always)]
fn ln_1p(x: f32) -> f32 {
    const SERIES: [f32; 7] = [1.0 / 13.0, 1.0 / 11.0, 1.0 / 9.0, 1.0 / 7.0, 0.2, 1.0 / 3.0, 1.0];
    let s = x / (2.0 + x);
    2.0 * s * polynomial(SERIES, s * s)
}

/// Horner's rule, with the highest coefficient first.
#[inline(always)]
fn polynomial<const N: usize>(coefficients: [f32; N], x: f32) -> f32 {
    let mut sum = coefficients[0];
    for coefficient in &coefficients[1..] {
        sum = sum * x + coefficient;
    }
    sum
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_close(name: &str, x: f32, got: f32, want: f64) {
        let error = (f64::from(got) / want - 1.0).abs();
        assert!(error < 5e-7, "{name}({x}) is {got}, not {want}");
    }

    #[test]
    fn activations_keep_their_relative_precision_in_the_tails() {
        for x in (-8000..8000).map(|i| i as f32 / 100.0) {
            let e = f64::from(x).exp();
            assert_close("exp", x, exp(x), e);
            assert_close("sigmoid", x, sigmoid(x).0, e / (1.0 + e));
            assert_close("slope", x, sigmoid(x).1, e / (1.0 + e).powi(2));
            assert_close("softplus", x, -LogDecay::unbounded(x, 1.0).value, e.ln_1p());
        }
    }

    #[test]
    fn infinite_gates_give_finite_derivatives_and_nan_stays_nan() {
        assert_eq!([exp(f32::NEG_INFINITY), exp(0.0)], [0.0, 1.0]);
        for gate in [f32::NEG_INFINITY, f32::INFINITY] {
            for a in [LogDecay::unbounded(gate, 2.0), LogDecay::bounded(gate, 2.0, -5.0)] {
                assert!([a.value, a.by_gate, a.by_log_rate].iter().all(|x| x.is_finite()));
            }
        }
        assert!(exp(LogDecay::unbounded(f32::NAN, 1.0).value).is_nan());
        assert!(exp(LogDecay::bounded(f32::NAN, 1.0, -5.0).value).is_nan());
    }
}
