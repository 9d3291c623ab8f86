//! Activations, written without branches or calls so that loops over them vectorise.

use std::f32::consts::LOG2_E;

use pulp::Simd;

/// A log decay at or below this forgets everything: its exponential is exactly zero.
pub(crate) const FORGET: f32 = -87.0;

/// `ln(1 + e^x)`, to full relative precision in both tails.
#[inline(always)]
pub(crate) fn softplus(x: f32) -> f32 {
    ln_1p(exp(-x.abs())) + if x < 0.0 { 0.0 } else { x }
}

/// The logistic function and its slope, each to full relative precision in both tails.
#[inline(always)]
pub(crate) fn sigmoid(x: f32) -> (f32, f32) {
    let tail = exp(-x.abs());
    let high = 1.0 / (1.0 + tail);
    let low = tail * high;
    (if x < 0.0 { low } else { high }, low * high)
}

/// Near 0 it is a Taylor series, because the quotient would cancel.
#[inline(always)]
pub(crate) fn tanh(x: f32) -> f32 {
    const SERIES: [f32; 5] = [62.0 / 2835.0, -17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0];
    let tail = exp(-2.0 * x.abs());
    if x.abs() < 0.25 { x * polynomial(SERIES, x * x) } else { ((1.0 - tail) / (1.0 + tail)).copysign(x) }
}

/// `e^x` for `x` up to 88, as `2^n e^r` with a Taylor series for the small remainder `r`.
#[inline(always)]
pub(crate) fn exp(x: f32) -> f32 {
    exp_with::<false>(x)
}

/// The same with fused multiply-adds, which every processor with these vectors has.
#[inline(always)]
pub(crate) fn fused_exp<S: Simd>(x: f32) -> f32 {
    if S::F32_LANES > 1 { exp_with::<true>(x) } else { exp(x) }
}

#[inline(always)]
fn mul_add<const FUSED: bool>(a: f32, b: f32, c: f32) -> f32 {
    if FUSED { a.mul_add(b, c) } else { a * b + c }
}

#[inline(always)]
fn exp_with<const FUSED: bool>(x: f32) -> f32 {
    // Adding this leaves the nearest integer, plus the exponent's bias, in a float's lowest bits.
    const ROUNDER: f32 = (3 << 22) as f32 + 127.0;
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = -2.121_944_4e-4;
    const SERIES: [f32; 8] = [1.0 / 5040.0, 1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];

    let x = x.clamp(FORGET, 88.0);
    let rounded = mul_add::<FUSED>(x, LOG2_E, ROUNDER);
    let n = rounded - ROUNDER;
    let r = mul_add::<FUSED>(n, -LN_2_LOW, mul_add::<FUSED>(n, -LN_2_HIGH, x));
    let power = f32::from_bits(rounded.to_bits() << 23);
    let mut series = SERIES[0];
    for &coefficient in &SERIES[1..] {
        series = mul_add::<FUSED>(series, r, coefficient);
    }
    if x <= FORGET { 0.0 } else { power * series }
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
            assert_close("tanh", x, tanh(x + 0.005), f64::from(x + 0.005).tanh());
            assert_close("sigmoid", x, sigmoid(x).0, e / (1.0 + e));
            assert_close("slope", x, sigmoid(x).1, e / (1.0 + e).powi(2));
            assert_close("softplus", x, softplus(x), e.ln_1p());
        }
    }
}
