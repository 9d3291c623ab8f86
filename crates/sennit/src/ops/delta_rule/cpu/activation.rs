//! The gate's formulas, written without branches or calls so that loops over them vectorise.

use crate::ops::cpu::math::{FORGET, sigmoid, softplus};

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
        // A finite value keeps infinity out of the gradient of A_log.
        let value = (-rate * softplus(gate)).clamp(FORGET, 0.0);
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::cpu::math::exp;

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
