//! Draws the inputs of a case.

use std::iter;

use fastrand::Rng;
use sennit::{DType, Stream};

use super::{Batch, Case, Pass, Skip};
use crate::array::Array;

/// Tensors with a row for each token always have a batch dimension here.
#[derive(Clone)]
pub struct Data {
    pub x: Array,
    pub dt: Array,
    pub a: Array,
    pub b: Array,
    pub c: Array,
    pub d: Option<Array>,
    pub z: Option<Array>,
    pub dt_bias: Option<Array>,
    pub initial_states: Option<Array>,
    /// For each token, or for each chunk of a [`Batch::Chunked`].
    pub seq_idx: Option<Array>,
    /// `cu_seqlens` or `cu_chunk_seqlens`.
    pub offsets: Option<Array>,
    pub last_chunk_indices: Option<Array>,
    pub intermediate_chunk_indices: Option<Array>,
    pub d_out: Array,
    pub d_final_states: Option<Array>,
}

impl Data {
    pub fn draw(case: &Case) -> Self {
        let mut rng = Rng::with_seed(case.seed);
        let mut normal = |dtype, shape: &[usize], spread| Array::normal(&mut rng, dtype, shape, 0.0, spread);
        let (batch, tokens, states, spare) = match case.batch {
            Batch::Dense(batch, tokens) => (batch, tokens, batch, 0),
            Batch::Packed(rows) => (rows.len(), rows[0].iter().sum(), rows.len(), 0),
            Batch::Chunked(sequences, spare) => {
                (1, sequences.concat().iter().sum::<usize>() + spare, sequences.len(), spare)
            }
        };
        let (heads, Case { head_size, state_size, .. }) = (case.groups * case.group, *case);
        let [mut x, mut z, d_out] = [(); 3].map(|()| normal(case.dtype, &[batch, tokens, heads, head_size], 1.0));
        let [mut b, mut c] = [(); 2].map(|()| normal(case.dtype, &[batch, tokens, case.groups, state_size], 1.0));
        let mut dt = normal(case.dt_dtype, &[batch, tokens, heads], 1.0);
        let rate = |head: usize| case.rates.0[head % case.rates.0.len()];
        let a =
            Array::new(case.parameter_dtype, &[heads], |h| -(2.0 + 14.0 * h as f32 / heads as f32).copysign(rate(h)));
        // The inverse of softplus, so that the typical step gives the rate.
        let mut dt_bias = Array::new(case.parameter_dtype, &[heads], |h| (rate(h) / -a.values[h]).exp_m1().ln());
        let biases = std::mem::take(&mut dt_bias.values);
        dt_bias.values =
            biases.iter().map(|&bias| if case.softplus { bias } else { bias.exp().ln_1p() / 2.0 }).collect();
        for (i, dt) in dt.values.iter_mut().enumerate() {
            let biased = *dt + biases[i % heads];
            let given = if case.dt_bias { dt_bias.values[i % heads] } else { 0.0 };
            *dt = if case.softplus { biased } else { biased.exp().ln_1p() } - given;
        }
        for array in [&mut x, &mut z, &mut b, &mut c, &mut dt] {
            let used = array.values.len() - spare * array.shape[2..].iter().product::<usize>();
            array.values[used..].fill(f32::NAN);
        }
        let state = [states, heads, head_size, state_size];
        let [seq_idx, offsets, last_chunk_indices, intermediate_chunk_indices] = indices(case, tokens);
        Self {
            x,
            dt,
            a,
            b,
            c,
            d: match case.d {
                Skip::None => None,
                Skip::PerHead => Some(normal(case.parameter_dtype, &[heads], 1.0)),
                Skip::PerChannel => Some(normal(case.parameter_dtype, &[heads, head_size], 1.0)),
            },
            z: case.z.then_some(z),
            dt_bias: case.dt_bias.then_some(dt_bias),
            initial_states: case.initial_states.then(|| normal(case.state_dtype, &state, 0.1)),
            seq_idx,
            offsets,
            last_chunk_indices,
            intermediate_chunk_indices,
            d_out,
            d_final_states: case.final_states.then(|| normal(DType::F32, &state, 1.0)),
        }
    }

    /// The values that a route sees.
    pub(super) fn rounded(array: &Array) -> Vec<f64> {
        let stored = array.upload(&Stream::cpu()).and_then(|tensor| Array::download(&tensor));
        stored.expect("an array fits in host memory").values.into_iter().map(f64::from).collect()
    }
}

/// `seq_idx`, the offsets, and both lists of chunks.
fn indices(case: &Case, tokens: usize) -> [Option<Array>; 4] {
    let list = |values: Vec<usize>| Array::new(case.index_dtype, &[values.len()], |i| values[i] as f32);
    let offsets = |lengths: &[usize]| list((0..=lengths.len()).map(|i| lengths[..i].iter().sum()).collect());
    let repeated = |counts: Vec<usize>| counts.into_iter().enumerate().flat_map(|(i, count)| iter::repeat_n(i, count));
    let wanted = case.pass == Pass::VarlenStates;
    match case.batch {
        Batch::Dense(..) => [None, wanted.then(|| offsets(&[tokens])), None, None],
        Batch::Packed(rows) => {
            // No id is 0, which the first sequence does not need.
            let ids = list(rows.iter().flat_map(|lengths| repeated(lengths.to_vec())).map(|id| id + 1).collect());
            [Some(Array { shape: vec![rows.len(), tokens], ..ids }), wanted.then(|| offsets(rows[0])), None, None]
        }
        Batch::Chunked(sequences, _) => {
            let counts = Vec::from_iter(sequences.iter().map(|chunks| chunks.len()));
            let last = list((1..=counts.len()).map(|s| counts[..s].iter().sum::<usize>() - 1).collect());
            let ids = list(repeated(counts).map(|s| sequences.len() - 1 - s).collect());
            let others = match case.pass {
                Pass::IntermediateStates(chunks) => {
                    Some(Array::new(case.index_dtype, &[chunks.len()], |i| chunks[i] as f32))
                }
                _ => None,
            };
            [Some(ids), Some(offsets(&sequences.concat())), (case.pass != Pass::EveryState).then_some(last), others]
        }
    }
}
