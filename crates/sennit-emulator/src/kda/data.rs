//! Draws the inputs of a case.

use fastrand::Rng;
use sennit::DType;

use super::{Batch, Case};
use crate::array::Array;

pub struct Data {
    pub q: Array,
    pub k: Array,
    pub v: Array,
    pub g: Array,
    pub beta: Array,
    pub a_log: Option<Array>,
    pub dt_bias: Option<Array>,
    pub initial_state: Option<Array>,
    pub cu_seqlens: Option<Array>,
    pub d_o: Array,
    pub d_final_state: Option<Array>,
}

impl Data {
    pub fn draw(case: &Case) -> Self {
        let mut rng = Rng::with_seed(case.seed);
        let mut normal = |dtype, shape: &[usize], mean, spread| Array::normal(&mut rng, dtype, shape, mean, spread);
        let (batch, tokens, sequences, spare) = match case.batch {
            Batch::Dense(batch, tokens) => (batch, tokens, batch, 0),
            Batch::Packed(lengths, spare) => (1, lengths.iter().sum::<usize>() + spare, lengths.len(), spare),
        };
        let (heads, keys, values, regime) = (case.heads * case.group, case.key_size, case.value_size, case.regime);
        let state =
            if case.state_v_first { [sequences, heads, values, keys] } else { [sequences, heads, keys, values] };
        let (gate_shape, gate_size) =
            if case.scalar_gate { (vec![batch, tokens, heads], 1) } else { (vec![batch, tokens, heads, keys], keys) };
        let alike = 1.0 - regime.keys_differ;

        let mut q = normal(case.dtype, &[batch, tokens, case.heads, keys], 0.0, 1.0);
        let mut k = normal(case.dtype, &q.shape, 0.0, regime.keys_differ);
        let common = normal(case.dtype, &[case.heads, keys], 0.0, alike);
        k.values.iter_mut().zip(common.values.iter().cycle()).for_each(|(x, common)| *x += common);
        let mut v = normal(case.dtype, &[batch, tokens, heads, values], 0.0, 1.0);
        let mut g = normal(case.gate_dtype, &gate_shape, 0.0, regime.spread);
        let mut beta = normal(case.beta_dtype, &[batch, tokens, heads], regime.beta_mean, 1.0);
        let a_log = normal(DType::F32, &[heads], 0.0, 0.1);
        let dt_bias = normal(DType::F32, &gate_shape[2..], regime.mean, 0.5);
        let mut d_o = normal(case.dtype, &v.shape, 0.0, 1.0);

        if !case.fused_norm {
            for row in q.values.chunks_mut(keys).chain(k.values.chunks_mut(keys)) {
                let norm = row.iter().map(|x| x * x).sum::<f32>().sqrt();
                row.iter_mut().for_each(|x| *x /= norm);
            }
        }
        if !case.fused_gate {
            for (i, g) in g.values.iter_mut().enumerate() {
                let (x, rate) =
                    (*g + dt_bias.values[i % (heads * gate_size)], a_log.values[i / gate_size % heads].exp());
                let softplus = x.max(0.0) + (-x.abs()).exp().ln_1p();
                *g = case.lower_bound().map_or(-rate * softplus, |bound| bound * sigmoid(rate * x));
            }
        }
        if !case.fused_sigmoid {
            beta.values.iter_mut().for_each(|x| *x = sigmoid(*x) * if case.allow_neg_eigval { 2.0 } else { 1.0 });
        }
        for array in [&mut q, &mut k, &mut v, &mut g, &mut beta, &mut d_o] {
            let used = array.values.len() - spare * array.shape[2..].iter().product::<usize>();
            array.values[used..].fill(f32::NAN);
        }
        let offsets = |lengths: &[usize]| {
            Array::new(case.index_dtype, &[sequences + 1], |i| lengths[..i].iter().sum::<usize>() as f32)
        };
        Self {
            q,
            k,
            v,
            g,
            beta,
            a_log: case.fused_gate.then_some(a_log),
            dt_bias: case.fused_gate.then_some(dt_bias),
            initial_state: case.initial_state.then(|| normal(DType::F32, &state, 0.0, 0.25)),
            cu_seqlens: if let Batch::Packed(lengths, _) = case.batch { Some(offsets(lengths)) } else { None },
            d_o,
            d_final_state: case.final_state.then(|| normal(DType::F32, &state, 0.0, 1.0)),
        }
    }
}

fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}
