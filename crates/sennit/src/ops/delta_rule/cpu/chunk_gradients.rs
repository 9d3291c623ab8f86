//! The backward pass over one solved chunk, in the names of `chunk`. Z is the gradient of the state
//! that leaves, and the seeds G = [dO; dE] are the gradients of what the probes read.
//!
//! ```text
//! dE_j = (D(j, last) w_j) Z + sum_(i>=j) P_ij dO_i + sum_(i>j) A_ij dE_i        dv = dE
//! [dP; dA] = G E^T        d entering = G S^T        d leaving = E Z^T
//! Z <- D(-1, last) Z + entering^T G
//! ```
//!
//! The running products of decays are then differentiated factor by factor. A gate's gradient is so a
//! sum over just the paths that pass through it, and stays accurate however small it is.

use pulp::Simd;

use super::chunk::Chunk;
use super::token_gradients::TokenGradients;
use super::tokens::CHUNK;
use crate::ops::cpu::matrix::{Matrix, Strip, dot, padded};

pub(super) struct ChunkGradients {
    pub tokens: TokenGradients,
    seeds_transposed: Matrix,
    errors_transposed: Matrix,
    entering: Matrix,
    entering_transposed: Matrix,
    leaving: Matrix,
    leaving_transposed: Matrix,
    /// Row j holds column j of dP, then column j of dA.
    overlaps: Matrix,
    /// What each write reads from Z: [CHUNK, V].
    readings: Matrix,
    decay: Vec<f32>,
}

impl ChunkGradients {
    pub fn new(key_size: usize, value_size: usize) -> Self {
        Self {
            tokens: TokenGradients::new(key_size, value_size),
            seeds_transposed: Matrix::zeros(value_size, 2 * CHUNK),
            errors_transposed: Matrix::zeros(value_size, CHUNK),
            entering: Matrix::zeros(2 * CHUNK, key_size),
            entering_transposed: Matrix::zeros(key_size, 2 * CHUNK),
            leaving: Matrix::zeros(CHUNK, key_size),
            leaving_transposed: Matrix::zeros(key_size, CHUNK),
            overlaps: Matrix::zeros(CHUNK, 2 * CHUNK),
            readings: Matrix::zeros(CHUNK, value_size),
            decay: vec![0.0; padded(key_size)],
        }
    }

    /// Fills `tokens`, whose seeds must hold dO, and moves `dstate` back to the start of the chunk.
    pub fn compute<S: Simd>(&mut self, simd: S, chunk: &Chunk, state: &Matrix, dstate: &mut Matrix) {
        self.readings.set_product(simd, chunk.leaving.plain(), dstate);
        simd.vectorize(
            #[inline(always)]
            || {
                self.substitute(simd, chunk);
                for (channel, sum) in self.decay.iter_mut().enumerate() {
                    *sum = dot(simd, state.row(channel), dstate.row(channel));
                }
            },
        );

        // Sums over V are taken with the tokens in the lanes, so that no state is ever transposed.
        self.seeds_transposed.transpose_from(&self.tokens.seeds);
        self.errors_transposed.transpose_from(&chunk.errors);
        self.overlaps.set_product(simd, chunk.errors.plain(), &self.seeds_transposed);
        self.entering_transposed.set_product(simd, state.plain(), &self.seeds_transposed);
        self.leaving_transposed.set_product(simd, dstate.plain(), &self.errors_transposed);
        self.entering.transpose_from(&self.entering_transposed);
        self.leaving.transpose_from(&self.leaving_transposed);

        dstate.decay_and_add(simd, &chunk.decay, chunk.entering.transposed(), &self.tokens.seeds);
        simd.vectorize(
            #[inline(always)]
            || {
                for column in 0..self.entering.width::<S>() {
                    self.undo_decays(simd, chunk, column);
                }
            },
        );
    }

    #[inline(always)]
    fn substitute<S: Simd>(&mut self, simd: S, chunk: &Chunk) {
        for column in 0..self.readings.width::<S>() {
            let doutputs = self.tokens.seeds.strip::<S, CHUNK>(0, column);
            let mut derrors = self.readings.strip::<S, CHUNK>(0, column);
            for i in (0..CHUNK).rev() {
                let (by_query, by_key) = (&chunk.query_overlaps[i], &chunk.key_overlaps[i]);
                let derror = simd.mul_add_e_f32s(simd.splat_f32s(by_query[i]), doutputs[i], derrors[i]);
                derrors[i] = derror;
                for (j, sum) in derrors[..i].iter_mut().enumerate() {
                    *sum = simd.mul_add_e_f32s(simd.splat_f32s(by_query[j]), doutputs[i], *sum);
                    *sum = simd.mul_add_e_f32s(simd.splat_f32s(by_key[j]), derror, *sum);
                }
            }
            self.tokens.seeds.set_strip(CHUNK, column, &derrors);
        }
    }

    /// Differentiates the running products of one vector of channels. Each product starts at a source,
    /// the entering state or a write, and is tapped by every later probe and by the state that leaves.
    #[inline(always)]
    fn undo_decays<S: Simd>(&mut self, simd: S, chunk: &Chunk, column: usize) {
        let decays = chunk.tokens.decays.strip::<S, CHUNK>(0, column);
        let writes = chunk.tokens.writes.strip::<S, CHUNK>(0, column);
        let probes = chunk.tokens.probes.strip::<S, { 2 * CHUNK }>(0, column);
        let mut dprobes = self.entering.strip::<S, { 2 * CHUNK }>(0, column);
        let mut dwrites = self.leaving.strip::<S, CHUNK>(0, column);
        let mut dlog_decays = Strip::<S, CHUNK>::zeros();
        let mut carried = Strip::<S, CHUNK>::zeros();

        carried[0] = decays[0];
        for i in 1..CHUNK {
            carried[i] = simd.mul_f32s(carried[i - 1], decays[i]);
        }
        let mut dcarried = S::as_simd_f32s(&self.decay).0[column];
        for i in (0..CHUNK).rev() {
            for probe in [i, CHUNK + i] {
                dcarried = simd.mul_add_e_f32s(dprobes[probe], probes[probe], dcarried);
                dprobes[probe] = simd.mul_f32s(dprobes[probe], carried[i]);
            }
            dlog_decays[i] = simd.mul_f32s(dcarried, carried[i]);
            dcarried = simd.mul_f32s(dcarried, decays[i]);
        }

        for j in 0..CHUNK {
            let doverlaps = &self.overlaps.row(j)[..2 * CHUNK];
            carried[j] = writes[j];
            for i in j + 1..CHUNK {
                carried[i] = simd.mul_f32s(carried[i - 1], decays[i]);
            }
            let (mut dcarried, mut next_decay) = (dwrites[j], simd.splat_f32s(1.0));
            for i in (j + 1..CHUNK).rev() {
                let (query, key) = (i, CHUNK + i);
                let (by_query, by_key) = (simd.splat_f32s(doverlaps[query]), simd.splat_f32s(doverlaps[key]));
                let tapped = simd.mul_add_e_f32s(by_query, probes[query], simd.mul_f32s(by_key, probes[key]));
                dcarried = simd.mul_add_e_f32s(dcarried, next_decay, tapped);
                next_decay = decays[i];
                dprobes[query] = simd.mul_add_e_f32s(by_query, carried[i], dprobes[query]);
                dprobes[key] = simd.mul_add_e_f32s(by_key, carried[i], dprobes[key]);
                dlog_decays[i] = simd.mul_add_e_f32s(dcarried, carried[i], dlog_decays[i]);
            }
            let own = simd.splat_f32s(doverlaps[j]);
            dwrites[j] = simd.mul_add_e_f32s(own, probes[j], simd.mul_f32s(dcarried, next_decay));
            dprobes[j] = simd.mul_add_e_f32s(own, writes[j], dprobes[j]);
        }

        self.tokens.probes.set_strip(0, column, &dprobes);
        self.tokens.writes.set_strip(0, column, &dwrites);
        self.tokens.log_decays.set_strip(0, column, &dlog_decays);
    }
}
