//! The forward pass over one chunk of 16 tokens, with the state S held as [K, V].
//!
//! A token probes the state twice, with q for its output and with -k for its error, and then writes
//! that error under w = b k. `D(j, i)` is the product of the decays after token j up to token i.
//!
//! ```text
//! P_ij = <q_i, D(j, i) w_j>      A_ij = <-k_i, D(j, i) w_j>
//! E_i = v_i - (D(-1, i) k_i) S + sum_(j<i) A_ij E_j
//! O_i = (D(-1, i) q_i) S + sum_(j<=i) P_ij E_j
//! S <- D(-1, last) S + sum_j (D(j, last) w_j)^T E_j
//! ```
//!
//! Every D is a running product of factors in [0, 1]. Nothing is divided, so no decay is too strong,
//! and no token's result reads a later token.

use pulp::Simd;

use super::tokens::{CHUNK, Tokens};
use crate::ops::cpu::math::exp;
use crate::ops::cpu::matrix::{Matrix, dot, padded};

pub(super) struct Chunk {
    pub tokens: Tokens,
    /// The probes times the decay since the chunk began: [2 CHUNK, K].
    pub entering: Matrix,
    /// The writes times the decay until the chunk ends: [CHUNK, K].
    pub leaving: Matrix,
    /// The decay over the whole chunk: [K].
    pub decay: Vec<f32>,
    /// P, up to and with the diagonal.
    pub query_overlaps: [[f32; CHUNK]; CHUNK],
    /// A, below the diagonal.
    pub key_overlaps: [[f32; CHUNK]; CHUNK],
    /// E: [CHUNK, V].
    pub errors: Matrix,
}

impl Chunk {
    pub fn new(key_size: usize, value_size: usize) -> Self {
        Self {
            tokens: Tokens::new(key_size, value_size),
            entering: Matrix::zeros(2 * CHUNK, key_size),
            leaving: Matrix::zeros(CHUNK, key_size),
            decay: vec![0.0; padded(key_size)],
            query_overlaps: Default::default(),
            key_overlaps: Default::default(),
            errors: Matrix::zeros(CHUNK, value_size),
        }
    }

    /// Finds the errors of the loaded tokens, given the state that enters the chunk.
    pub fn solve<S: Simd>(&mut self, simd: S, state: &Matrix) {
        self.tokens.pad();
        simd.vectorize(
            #[inline(always)]
            || {
                self.decay_probes(simd);
                self.decay_writes(simd);
                self.errors.set_product(simd, self.entering.band(CHUNK..2 * CHUNK), state);
                self.substitute(simd);
            },
        );
    }

    /// The outputs of a solved chunk, given the state that enters it.
    pub fn outputs<S: Simd>(&self, simd: S, state: &Matrix, scale: f32, outputs: &mut Matrix) {
        outputs.set_product(simd, self.entering.band(0..CHUNK), state);
        simd.vectorize(
            #[inline(always)]
            || {
                for column in 0..outputs.width::<S>() {
                    let errors = self.errors.strip::<S, CHUNK>(0, column);
                    let mut sums = outputs.strip::<S, CHUNK>(0, column);
                    for (i, sum) in sums.iter_mut().enumerate() {
                        for (overlap, error) in self.query_overlaps[i][..=i].iter().zip(errors.iter()) {
                            *sum = simd.mul_add_e_f32s(simd.splat_f32s(*overlap), *error, *sum);
                        }
                        *sum = simd.mul_f32s(*sum, simd.splat_f32s(scale));
                    }
                    outputs.set_strip(0, column, &sums);
                }
            },
        );
    }

    /// Turns the state that enters a solved chunk into the state that leaves it.
    pub fn advance<S: Simd>(&self, simd: S, state: &mut Matrix) {
        state.decay_and_add(simd, &self.decay, self.leaving.transposed(), &self.errors);
    }

    #[inline(always)]
    fn decay_probes<S: Simd>(&mut self, simd: S) {
        for column in 0..self.entering.width::<S>() {
            let mut probes = self.tokens.probes.strip::<S, { 2 * CHUNK }>(0, column);
            let mut so_far = simd.splat_f32s(1.0);
            for (i, decay) in self.tokens.decays.strip::<S, CHUNK>(0, column).iter().enumerate() {
                so_far = simd.mul_f32s(so_far, *decay);
                probes[i] = simd.mul_f32s(probes[i], so_far);
                probes[CHUNK + i] = simd.mul_f32s(probes[CHUNK + i], so_far);
            }
            self.entering.set_strip(0, column, &probes);
        }
        // The state's decay is rounded once a chunk, not once a token: under slow decay it compounds.
        for (decay, log_decay) in self.decay.iter_mut().zip(&self.tokens.log_decay_sum) {
            *decay = exp(*log_decay);
        }
    }

    /// Carries each write from token to token, noting on the way how it overlaps with the probes.
    #[inline(always)]
    fn decay_writes<S: Simd>(&mut self, simd: S) {
        let Tokens { probes, decays, writes, .. } = &self.tokens;
        self.leaving.copy_from(writes);
        for i in 0..CHUNK {
            let query = S::as_simd_f32s(probes.row(i)).0;
            let key = S::as_simd_f32s(probes.row(CHUNK + i)).0;
            let decay = S::as_simd_f32s(decays.row(i)).0;
            for j in 0..i {
                let (mut by_query, mut by_key) = (simd.splat_f32s(0.0), simd.splat_f32s(0.0));
                let write = S::as_mut_simd_f32s(self.leaving.row_mut(j)).0;
                for (((write, decay), query), key) in write.iter_mut().zip(decay).zip(query).zip(key) {
                    *write = simd.mul_f32s(*write, *decay);
                    by_query = simd.mul_add_e_f32s(*query, *write, by_query);
                    by_key = simd.mul_add_e_f32s(*key, *write, by_key);
                }
                self.query_overlaps[i][j] = simd.reduce_sum_f32s(by_query);
                self.key_overlaps[i][j] = simd.reduce_sum_f32s(by_key);
            }
            self.query_overlaps[i][i] = dot(simd, probes.row(i), writes.row(i));
        }
    }

    /// Turns what the keys read from the state, which `errors` holds so far, into E.
    #[inline(always)]
    fn substitute<S: Simd>(&mut self, simd: S) {
        for column in 0..self.errors.width::<S>() {
            let readings = self.errors.strip::<S, CHUNK>(0, column);
            let mut errors = self.tokens.values.strip::<S, CHUNK>(0, column);
            for i in 0..CHUNK {
                let mut sum = simd.add_f32s(errors[i], readings[i]);
                for (overlap, error) in self.key_overlaps[i][..i].iter().zip(errors.iter()) {
                    sum = simd.mul_add_e_f32s(simd.splat_f32s(*overlap), *error, sum);
                }
                errors[i] = sum;
            }
            self.errors.set_strip(0, column, &errors);
        }
    }
}
