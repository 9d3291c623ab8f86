//! The gradients of a chunk's activated inputs, and their way back through the activations.

use pulp::Simd;

use super::tokens::{CHUNK, Tokens};
use crate::ops::cpu::matrix::{Matrix, add_scaled, dot, multiply, padded, scale};

pub(super) struct TokenGradients {
    /// dO in the first CHUNK rows, and dv in the rest.
    pub seeds: Matrix,
    pub probes: Matrix,
    pub writes: Matrix,
    pub log_decays: Matrix,
    /// The gradients of beta.
    pub betas: [f32; CHUNK],
    /// The chunk's share of the gradient of `dt_bias`.
    pub bias: Vec<f32>,
    /// The chunk's share of the gradient of `A_log`.
    pub log_rate: f32,
}

impl TokenGradients {
    pub fn new(key_size: usize, value_size: usize) -> Self {
        Self {
            seeds: Matrix::zeros(2 * CHUNK, value_size),
            probes: Matrix::zeros(2 * CHUNK, key_size),
            writes: Matrix::zeros(CHUNK, key_size),
            log_decays: Matrix::zeros(CHUNK, key_size),
            betas: Default::default(),
            bias: vec![0.0; padded(key_size)],
            log_rate: 0.0,
        }
    }

    /// Afterwards `probes` holds dq and dk, and `log_decays` holds dg.
    pub fn undo_activations<S: Simd>(&mut self, simd: S, tokens: &Tokens, normalize: bool) {
        self.bias.fill(0.0);
        self.log_rate = 0.0;
        simd.vectorize(
            #[inline(always)]
            || {
                for i in 0..tokens.range.len() {
                    let (step, slope) = tokens.steps[i];
                    self.betas[i] = -slope * dot(simd, self.writes.row(i), tokens.probes.row(CHUNK + i));
                    add_scaled(simd, self.probes.row_mut(CHUNK + i), -step, self.writes.row(i));

                    for probe in [i, CHUNK + i] {
                        let (gradient, unit) = (self.probes.row_mut(probe), tokens.probes.row(probe));
                        if normalize {
                            let along = dot(simd, gradient, unit);
                            add_scaled(simd, gradient, -along, unit);
                        }
                        scale(simd, gradient, tokens.probe_factors[probe]);
                    }

                    let gate = self.log_decays.row_mut(i);
                    self.log_rate += dot(simd, gate, tokens.by_log_rate.row(i));
                    multiply(simd, gate, tokens.by_gate.row(i));
                    add_scaled(simd, &mut self.bias, 1.0, gate);
                }
            },
        );
    }
}
