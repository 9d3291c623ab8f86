//! The recurrence and its gradients, token by token in float64.

use std::ops::Range;

use sennit::DType;

use super::{Batch, Case, Data, Pass, Skip};
use crate::array::{Array, Results};

/// The gradients' names, in the order of the inputs.
pub const GRADIENTS: [&str; 9] = ["dx", "ddt", "dA", "dB", "dC", "dD", "dz", "ddt_bias", "dinitial_states"];

/// The inputs, or their gradients. One that is not given is empty.
struct Values {
    x: Vec<f64>,
    dt: Vec<f64>,
    a: Vec<f64>,
    b: Vec<f64>,
    c: Vec<f64>,
    d: Vec<f64>,
    z: Vec<f64>,
    dt_bias: Vec<f64>,
    initial_states: Vec<f64>,
}

impl Values {
    fn new([x, dt, a, b, c, d, z, dt_bias, initial_states]: [Vec<f64>; 9]) -> Self {
        Self { x, dt, a, b, c, d, z, dt_bias, initial_states }
    }
}

struct Recurrence<'a> {
    case: &'a Case,
    heads: usize,
    tokens: usize,
    inputs: Values,
    seq_idx: &'a [f32],
}

/// One head at one of the b * T tokens.
struct Token {
    /// Its place in dt.
    at: usize,
    /// Its place in B and C.
    group: Range<usize>,
    step: f64,
    slope: f64,
    decay: f64,
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn dot(left: &[f64], right: &[f64]) -> f64 {
    left.iter().zip(right).map(|(x, y)| x * y).sum()
}

fn add_scaled(sums: &mut [f64], factor: f64, values: &[f64]) {
    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += factor * value);
}

impl Recurrence<'_> {
    fn token(&self, t: usize, h: usize) -> Token {
        let (Self { case, inputs, .. }, at) = (self, t * self.heads + h);
        let biased = inputs.dt[at] + inputs.dt_bias.get(h).unwrap_or(&0.0);
        let (free, slope) =
            if case.softplus && biased <= 20.0 { (biased.exp().ln_1p(), sigmoid(biased)) } else { (biased, 1.0) };
        let step = free.clamp(case.dt_limit.0.into(), case.dt_limit.1.into());
        let restarts =
            !self.seq_idx.is_empty() && !t.is_multiple_of(self.tokens) && self.seq_idx[t] != self.seq_idx[t - 1];
        let first = at / case.group * case.state_size;
        let decay = if restarts { 0.0 } else { (step * inputs.a[h]).exp() };
        Token { at, group: first..first + case.state_size, step, slope: if step == free { slope } else { 0.0 }, decay }
    }

    /// Head `h` of an entry of `states`, or zeros if there is no such entry.
    fn state(&self, states: &[f64], entry: usize, h: usize) -> Vec<f64> {
        let size = self.case.head_size * self.case.state_size;
        states
            .chunks(size)
            .nth(entry.saturating_mul(self.heads).saturating_add(h))
            .map_or(vec![0.0; size], <[_]>::to_vec)
    }

    fn skip_index(&self, h: usize, p: usize) -> usize {
        if self.case.d == Skip::PerChannel { h * self.case.head_size + p } else { h }
    }

    /// Advances the state, and returns the head's output before the gate.
    fn forward(&self, t: usize, h: usize, state: &mut [f64]) -> Vec<f64> {
        let (inputs, token) = (&self.inputs, self.token(t, h));
        let (b, c) = (&inputs.b[token.group.clone()], &inputs.c[token.group]);
        let channel = |(p, row): (usize, &mut [f64])| {
            let x = inputs.x[token.at * self.case.head_size + p];
            row.iter_mut().zip(b).for_each(|(s, b)| *s = token.decay * *s + token.step * x * b);
            dot(row, c) + inputs.d.get(self.skip_index(h, p)).unwrap_or(&0.0) * x
        };
        state.chunks_mut(self.case.state_size).enumerate().map(channel).collect()
    }

    /// Takes `d_state` back past a token that `before` entered, and adds to the gradients `d`.
    fn backward(&self, t: usize, h: usize, before: &[f64], d_out: &[f64], d_state: &mut [f64], d: &mut Values) {
        let (inputs, Token { at, group, step, slope, decay }) = (&self.inputs, self.token(t, h));
        let (b, c, size) = (&inputs.b[group.clone()], &inputs.c[group.clone()], self.case.state_size);
        let mut after = before.to_vec();
        let (mut d_step, mut d_log_decay) = (0.0, 0.0);
        for (p, y) in self.forward(t, h, &mut after).into_iter().enumerate() {
            let (i, row) = (at * self.case.head_size + p, p * size..(p + 1) * size);
            let (x, mut dy, d_row) = (inputs.x[i], d_out[i], &mut d_state[row.clone()]);
            if let Some(&z) = inputs.z.get(i) {
                d.z[i] = dy * y * sigmoid(z) * (1.0 + z * sigmoid(-z));
                dy *= z * sigmoid(z);
            }
            if let Some(skip) = inputs.d.get(self.skip_index(h, p)) {
                d.d[self.skip_index(h, p)] += dy * x;
                d.x[i] = dy * skip;
            }
            add_scaled(&mut d.c[group.clone()], dy, &after[row.clone()]);
            add_scaled(d_row, dy, c);
            add_scaled(&mut d.b[group.clone()], step * x, d_row);
            d.x[i] += step * dot(d_row, b);
            d_step += x * dot(d_row, b);
            d_row.iter_mut().for_each(|value| *value *= decay);
            d_log_decay += dot(d_row, &before[row]);
        }
        d.a[h] += step * d_log_decay;
        d.dt[at] = slope * (d_step + inputs.a[h] * d_log_decay);
        d.dt_bias.iter_mut().skip(h).take(1).for_each(|sum| *sum += d.dt[at]);
    }

    /// Fills `out`, and returns the state that leaves each span. A span's entry says from which state it restarts.
    fn scan(&self, spans: &[(Range<usize>, Option<usize>)], out: &mut [f64]) -> Vec<Vec<f64>> {
        let mut leaving = vec![Vec::new(); spans.len()];
        for h in 0..self.heads {
            let mut state = Vec::new();
            for ((tokens, entry), leaving) in spans.iter().zip(&mut leaving) {
                if let Some(entry) = *entry {
                    state = self.state(&self.inputs.initial_states, entry, h);
                }
                for t in tokens.clone() {
                    for (y, i) in
                        self.forward(t, h, &mut state).into_iter().zip((t * self.heads + h) * self.case.head_size..)
                    {
                        out[i] = self.inputs.z.get(i).map_or(y, |&z| y * z * sigmoid(z));
                    }
                }
                leaving.extend(&state);
            }
        }
        leaving
    }

    /// Adds to the gradients `d`, which start as zeros.
    fn differentiate(&self, batch: usize, d_out: &[f64], d_final_states: &[f64], d: &mut Values) {
        d.initial_states.clear();
        for (row, h) in (0..batch * self.heads).map(|i| (i / self.heads, i % self.heads)) {
            let (tokens, mut entering) = (row * self.tokens..(row + 1) * self.tokens, Vec::new());
            let mut state = self.state(&self.inputs.initial_states, row, h);
            for t in tokens.clone() {
                entering.push(state.clone());
                self.forward(t, h, &mut state);
            }
            let mut d_state = self.state(d_final_states, row, h);
            tokens.zip(entering).rev().for_each(|(t, before)| self.backward(t, h, &before, d_out, &mut d_state, d));
            d.initial_states.extend(d_state);
        }
    }
}

pub fn run(case: &Case, data: &Data) -> Results {
    let [batch, tokens, heads, head_size] = data.x.shape[..] else { panic!("x has four dimensions") };
    let required = [&data.x, &data.dt, &data.a, &data.b, &data.c].map(Some);
    let optional = [&data.d, &data.z, &data.dt_bias, &data.initial_states].map(Option::as_ref);
    let arrays: [_; 9] = std::array::from_fn(|i| if i < 5 { required[i] } else { optional[i - 5] });
    let rounded = |array: Option<&Array>| array.map(Data::rounded).unwrap_or_default();
    let (chunked, given) = (matches!(case.batch, Batch::Chunked(..)), data.offsets.as_ref().map(|given| &given.values));
    let counted =
        |offsets: &Vec<f32>| Vec::from_iter((0..tokens).map(|t| offsets.partition_point(|&o| o <= t as f32) as f32));
    let ids = &data.seq_idx.as_ref().map(|ids| ids.values.clone()).or(given.map(counted)).unwrap_or_default()[..];
    let recurrence = Recurrence {
        case,
        heads,
        tokens,
        inputs: Values::new(arrays.map(rounded)),
        seq_idx: if chunked { &[] } else { ids },
    };

    let cuts = given.filter(|_| chunked || case.pass == Pass::VarlenStates);
    let mut offsets = Vec::from_iter(cuts.into_iter().flatten().map(|&offset| offset as usize));
    if !chunked {
        offsets = [0].into_iter().chain(offsets).chain((1..=batch).map(|row| row * tokens)).collect();
    }
    let entry = |k: usize| match chunked {
        true => (k == 0 || ids[k] != ids[k - 1]).then_some(if ids[k] < 0.0 { usize::MAX } else { ids[k] as usize }),
        false => (k == 0 || cuts.is_none()).then_some(k),
    };
    let spans = Vec::from_iter(offsets.windows(2).enumerate().map(|(k, ends)| (ends[0]..ends[1], entry(k))));
    let mut out = vec![0.0; data.x.values.len()];
    let leaving = recurrence.scan(&spans, &mut out);

    let array = |shape: &[usize], values: &[f64]| Array::new(DType::F32, shape, |i| values[i] as f32);
    let states = |picked: Vec<Option<usize>>| {
        let zeros = vec![0.0; heads * head_size * case.state_size];
        let values = picked.iter().flat_map(|k| k.and_then(|k| leaving.get(k)).unwrap_or(&zeros)).copied();
        array(&[picked.len(), heads, head_size, case.state_size], &Vec::from_iter(values))
    };
    let picked = |indices: &Array| {
        let from_start = |&k: &f32| if k < 0.0 { spans.len().checked_sub(-k as usize) } else { Some(k as usize) };
        states(indices.values.iter().map(from_start).collect())
    };
    let mut results = vec![("out", array(&data.x.shape[usize::from(chunked)..], &out))];
    if chunked {
        let every = || states((0..spans.len()).map(Some).collect());
        results.push(("states", data.last_chunk_indices.as_ref().map_or_else(every, picked)));
        results.extend(data.intermediate_chunk_indices.as_ref().map(|indices| ("intermediate", picked(indices))));
        return results;
    }
    if case.final_states {
        results.push(("final_states", states((spans.len() - batch..spans.len()).map(Some).collect())));
    }
    if cuts.is_some() {
        results.push((
            "states",
            states((1..spans.len() - 1).map(|k| (k == 1 || !spans[k].0.is_empty()).then_some(k)).collect()),
        ));
    }
    if case.pass == Pass::Training {
        let mut d = Values::new(arrays.map(|input| vec![0.0; input.map_or(0, |input| input.values.len())]));
        recurrence.differentiate(batch, &Data::rounded(&data.d_out), &rounded(data.d_final_states.as_ref()), &mut d);
        let found = [d.x, d.dt, d.a, d.b, d.c, d.d, d.z, d.dt_bias, d.initial_states];
        let named = GRADIENTS.into_iter().zip(arrays).zip(found);
        results.extend(named.filter_map(|((name, input), values)| Some((name, array(&input?.shape, &values)))));
    }
    results
}
