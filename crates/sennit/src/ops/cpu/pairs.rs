//! The CPU's product of a few tokens with a weight in bf16, which is widened in registers.
//!
//! A word holds two neighbouring weights. Shifted it is the first as a float, and masked the second. So each token is
//! dealt once into its even and its odd columns.

use pulp::Simd;

use crate::ops::cpu::matrix::padded;

/// The rows of a weight that share each load of a token.
const ROWS: usize = 4;

/// For each token its even columns and then its odd ones, both padded to whole vectors.
pub(super) struct Dealt {
    values: Vec<f32>,
    pairs: usize,
}

impl Dealt {
    /// Each of `tokens` has at least `2 * pairs` columns.
    pub fn new<'a>(tokens: impl Iterator<Item = &'a [f32]>, pairs: usize) -> Self {
        let mut values = Vec::new();
        for (token, parity) in tokens.flat_map(|token| [(token, 0), (token, 1)]) {
            values.extend(token[parity..2 * pairs].iter().step_by(2));
            values.resize(values.len() + padded(pairs) - pairs, 0.0);
        }
        Self { values, pairs }
    }
}

/// Fills the start of each token's `pitch` sums with its products with the rows of `weight`.
pub(super) struct Product<'a> {
    pub x: &'a Dealt,
    pub weight: &'a [u32],
    pub sums: &'a mut [f32],
    pub pitch: usize,
}

impl pulp::WithSimd for Product<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) {
        let tokens = self.x.values.len() / (2 * padded(self.x.pairs));
        for row in 0..self.spacing() {
            let mut token = 0;
            while token < tokens {
                token += match tokens - token {
                    4.. if S::REGISTER_COUNT >= 32 => self.tile::<S, 4>(simd, row, token),
                    2.. => self.tile::<S, 2>(simd, row, token),
                    _ => self.tile::<S, 1>(simd, row, token),
                };
            }
        }
    }
}

impl Product<'_> {
    /// A tile's rows lie this far apart, so that each goes on where the last tile's ended. Prefetchers follow that.
    fn spacing(&self) -> usize {
        (self.weight.len() / self.x.pairs).div_ceil(ROWS)
    }

    /// Returns `TOKENS`. The last row stands in for those past it, whose sums land in the padding.
    #[inline(always)]
    fn tile<S: Simd, const TOKENS: usize>(&mut self, simd: S, first_row: usize, first_token: usize) -> usize {
        let (pairs, half, spacing) = (self.x.pairs, padded(self.x.pairs), self.spacing());
        let (last_row, whole) = (self.weight.len() - pairs, pairs / S::F32_LANES);
        let mut rows = [S::as_simd_u32s(&[]); ROWS];
        for (i, row) in rows.iter_mut().enumerate() {
            *row = S::as_simd_u32s(&self.weight[((first_row + i * spacing) * pairs).min(last_row)..][..pairs]);
        }
        let x = S::as_simd_f32s(&self.x.values[2 * first_token * half..][..2 * TOKENS * half]).0;
        let mut sums = [[simd.splat_f32s(0.0); ROWS]; TOKENS];
        for at in 0..pairs.div_ceil(S::F32_LANES) {
            for (i, (vectors, rest)) in rows.iter().enumerate() {
                let words = if at < whole { vectors[at] } else { simd.partial_load_u32s(rest) };
                let even = simd.transmute_f32s_u32s(simd.wrapping_dyn_shl_u32s(words, simd.splat_u32s(16)));
                let odd = simd.transmute_f32s_u32s(simd.and_u32s(words, simd.splat_u32s(0xffff_0000)));
                for (token, sums) in sums.iter_mut().enumerate() {
                    let own = 2 * token * half / S::F32_LANES + at;
                    let sum = simd.mul_add_e_f32s(even, x[own], sums[i]);
                    sums[i] = simd.mul_add_e_f32s(odd, x[own + half / S::F32_LANES], sum);
                }
            }
        }
        for (token, sums) in sums.iter().enumerate() {
            for (i, sum) in sums.iter().enumerate() {
                self.sums[(first_token + token) * self.pitch + first_row + i * spacing] = simd.reduce_sum_f32s(*sum);
            }
        }
        TOKENS
    }
}
