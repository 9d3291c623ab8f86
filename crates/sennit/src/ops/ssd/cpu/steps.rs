//! From dt to the steps and decays of a piece.

use pulp::Simd;

use super::super::call::Rule;
use super::problem::{CHUNK, Piece, Problem};
use crate::ops::cpu::math::{exp, sigmoid, softplus};

/// The step for `dt + dt_bias`, and its derivative. Past 20, softplus is the identity in fp32 without being told.
#[inline(always)]
pub(super) fn activate(rule: Rule, biased: f32) -> (f32, f32) {
    let (step, slope) = if rule.softplus { (softplus(biased), sigmoid(biased).0) } else { (biased, 1.0) };
    if step < rule.low {
        (rule.low, 0.0)
    } else if step > rule.high {
        (rule.high, 0.0)
    } else {
        (step, slope)
    }
}

/// A number for each token of one head's piece. Past its last token the step is 0, and nothing decays.
pub(super) struct Steps {
    pub step: [f32; CHUNK],
    /// The derivative of the step by dt.
    pub slope: [f32; CHUNK],
    /// What a token keeps of the state before it.
    pub decay: [f32; CHUNK],
    /// What a token keeps of the state that entered the piece.
    pub entering: [f32; CHUNK],
}

impl Steps {
    pub const ZERO: Self =
        Self { step: [0.0; CHUNK], slope: [0.0; CHUNK], decay: [0.0; CHUNK], entering: [0.0; CHUNK] };

    pub fn load<S: Simd>(&mut self, simd: S, problem: &Problem, piece: &Piece, head: usize) {
        let (rule, len) = (problem.rule, piece.tokens.len());
        let (a, bias) = (problem.a.get(head), problem.dt_bias.map_or(0.0, |bias| bias.get(head)));
        problem.dt.row(&[piece.batch, head]).part(piece.tokens.clone()).read(&mut self.step);
        simd.vectorize(
            #[inline(always)]
            || {
                for i in 0..CHUNK {
                    (self.step[i], self.slope[i]) = activate(rule, self.step[i] + bias);
                    self.decay[i] = self.step[i] * a;
                }
                self.step[len..].fill(0.0);
                self.decay[len..].fill(0.0);
                // A product of decays would repeat their rounding error, which adds up where decay is weak.
                let mut sum = 0.0;
                for i in 0..CHUNK {
                    sum += self.decay[i];
                    self.entering[i] = sum;
                }
                for i in 0..CHUNK {
                    (self.decay[i], self.entering[i]) = (exp(self.decay[i]), exp(self.entering[i]));
                }
            },
        );
    }

    /// What the whole piece keeps of the state that entered it.
    pub fn through(&self) -> f32 {
        self.entering[CHUNK - 1]
    }
}
