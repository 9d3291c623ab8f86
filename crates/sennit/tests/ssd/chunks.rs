//! The three chunk functions against a float64 recurrence.

use std::ops::Range;

use sennit::ops::ssd::{self, ChunkInputs, Cumsum, CumsumInputs, Options, Sequences};
use sennit::{DType, Result, Stream, Tensor};

use crate::common::{assert_refused, waves};
use crate::{assert_close, list, wide, zeros};

const TOKENS: usize = 200;
const HEADS: usize = 4;
const GROUPS: usize = 2;
const P: usize = 5;
const N: usize = 18;
const Q: usize = 90;
const A: [f32; HEADS] = [-1e-3, -0.05, -1.0, -8.0];
const BIAS: [f32; HEADS] = [0.5, -1.0, -12.0, 0.0];
const LIMITS: (f32, f32) = (5e-6, 1.5);
const FIXED: [i32; 4] = [0, 90, 180, 200];
const RAGGED: [i32; 6] = [0, 7, 7, 97, 120, 200];

struct Tokens {
    x: Tensor,
    b: Tensor,
    dt: Tensor,
}

impl Tokens {
    fn new() -> Self {
        Self {
            x: waves(&[TOKENS, HEADS, P], 0.0),
            b: waves(&[TOKENS, GROUPS, N], 1.0),
            dt: waves(&[TOKENS, HEADS], 2.0),
        }
    }

    fn cumsum(&self, offsets: &[i32]) -> Result<Cumsum> {
        let (mut inputs, mut options) =
            (CumsumInputs::new(self.dt.view(), list(&A), Q, list(offsets)), Options::softplus());
        (inputs.dt_bias, options.dt_limit) = (Some(list(&BIAS)), LIMITS);
        ssd::chunk_cumsum(&Stream::cpu(), &inputs, &options)
    }

    fn inputs<'a>(&'a self, cumsum: &'a Cumsum) -> ChunkInputs<'a> {
        ChunkInputs::new(self.b.view(), self.x.view(), cumsum.dt_out.view(), cumsum.da_cumsum.view())
    }

    /// [T, H]
    fn steps(&self) -> Vec<f64> {
        let biased = wide(&self.dt).into_iter().zip(BIAS.into_iter().cycle()).map(|(dt, bias)| dt + f64::from(bias));
        biased.map(|v| v.exp().ln_1p().clamp(LIMITS.0.into(), LIMITS.1.into())).collect()
    }

    /// The state [H, P, N] after these tokens.
    fn recurrence(&self, start: &[f64], tokens: Range<i32>) -> Vec<f64> {
        let (x, b, steps, mut state) = (wide(&self.x), wide(&self.b), self.steps(), start.to_vec());
        for t in tokens.map(|t| t as usize) {
            for (i, s) in state.iter_mut().enumerate() {
                let (h, step) = (i / (P * N), steps[t * HEADS + i / (P * N)]);
                let outer = x[t * HEADS * P + i / N] * b[(t * GROUPS + h / (HEADS / GROUPS)) * N + i % N];
                *s = (step * f64::from(A[h])).exp() * *s + step * outer;
            }
        }
        state
    }
}

#[test]
fn steps_are_zero_and_their_sums_flat_past_a_chunks_end() -> Result<()> {
    let tokens = Tokens::new();
    let (cumsum, steps) = (tokens.cumsum(&RAGGED)?, tokens.steps());
    let (dt_out, da_cumsum, size) = (wide(&cumsum.dt_out), wide(&cumsum.da_cumsum), (RAGGED.len() - 1) * Q);
    for h in 0..HEADS {
        let (mut want, mut sums) = (Vec::new(), Vec::new());
        for ends in RAGGED.windows(2) {
            let mut sum = 0.0;
            for t in (ends[0]..).take(Q) {
                let step = if t < ends[1] { steps[t as usize * HEADS + h] } else { 0.0 };
                sum += step * f64::from(A[h]);
                want.push(step);
                sums.push(sum);
            }
        }
        assert_close(&dt_out[h * size..][..size], &want);
        assert_close(&da_cumsum[h * size..][..size], &sums);
    }
    Ok(())
}

#[test]
fn each_chunk_gives_its_own_contribution() -> Result<()> {
    let tokens = Tokens::new();
    let cumsum = tokens.cumsum(&RAGGED)?;
    let states = ssd::chunk_state(&Stream::cpu(), &tokens.inputs(&cumsum), list(&RAGGED), &Options::default())?;
    let want = RAGGED.windows(2).flat_map(|ends| tokens.recurrence(&[0.0; HEADS * P * N], ends[0]..ends[1]));
    assert_close(&wide(&states), &Vec::from_iter(want));
    Ok(())
}

#[test]
fn a_growing_state_follows_the_recurrence() -> Result<()> {
    let (x, ones, sums) = ([1.0f32, 2.0, 4.0], [1.0f32; 3], [1.0f32, 2.0, 3.0]);
    let [x, b] = [&x, &ones].map(|data| sennit::View::from_slice(data, &[3, 1, 1]).unwrap());
    let [dt, sums] = [&ones, &sums].map(|data| sennit::View::from_slice(data, &[1, 1, 3]).unwrap());
    let states =
        ssd::chunk_state(&Stream::cpu(), &ChunkInputs::new(b, x, dt, sums), list(&[0, 3]), &Options::default())?;
    assert_close(&wide(&states), &[2f64.exp() + 2.0 * 1f64.exp() + 4.0]);
    Ok(())
}

#[test]
fn sequences_that_share_chunks_end_in_their_own_states() -> Result<()> {
    let (tokens, stream, size) = (Tokens::new(), Stream::cpu(), HEADS * P * N);
    let cu_seqlens = [0, 0, 3, 4, 90, 100, 100, 185, 199];
    let initial_states = waves(&[cu_seqlens.len() - 1, HEADS, P, N], 3.0);
    for (offsets, has_initial) in [(&FIXED[..], false), (&FIXED, true), (&RAGGED, true)] {
        let starts = if has_initial { wide(&initial_states) } else { vec![0.0; initial_states.spec().elements()] };
        let until = |s: usize, end| tokens.recurrence(&starts[s * size..][..size], cu_seqlens[s]..end);
        let entering = offsets[..offsets.len() - 1].iter().flat_map(|&first| {
            let running = cu_seqlens.windows(2).position(|ends| ends[0] < first && first < ends[1]);
            running.map_or(vec![f64::NAN; size], |s| until(s, first))
        });
        let entering = Vec::from_iter(entering.map(|value| value as f32));
        let chunk_states = Tensor::from_slice(&stream, &entering, &[offsets.len() - 1, HEADS, P, N])?;
        let last =
            Vec::from_iter(cu_seqlens[1..].iter().map(|end| offsets.partition_point(|first| first < end) as i64 - 1));

        let mut sequences = Sequences::new(list(&cu_seqlens), chunk_states.view());
        sequences.initial_states = has_initial.then(|| initial_states.view());
        if offsets == RAGGED {
            (sequences.last_chunk_indices, sequences.cu_chunk_seqlens) = (Some(list(&last)), Some(list(offsets)));
        }
        let cumsum = tokens.cumsum(offsets)?;
        let states = ssd::chunk_state_varlen(&stream, &tokens.inputs(&cumsum), &sequences, &Options::default())?;
        assert_close(&wide(&states), &Vec::from_iter((0..last.len()).flat_map(|s| until(s, cu_seqlens[s + 1]))));
    }
    Ok(())
}

#[test]
fn bad_chunks_are_named() -> Result<()> {
    let (tokens, stream, options) = (Tokens::new(), Stream::cpu(), Options::default());
    assert_refused(tokens.cumsum(&[0, 91]), "gives chunk 0 91 tokens");
    assert_refused(tokens.cumsum(&[150, 201]), "cu_chunk_seqlens[1] is 201");
    assert_refused(tokens.cumsum(&[]), "cu_chunk_seqlens is empty");
    let no_size = CumsumInputs::new(tokens.dt.view(), list(&A), 0, list(&FIXED));
    assert_refused(ssd::chunk_cumsum(&stream, &no_size, &options), "chunk_size is 0");

    let (offsets, cumsum) = (&FIXED[..3], tokens.cumsum(&FIXED[..3])?);
    let inputs = tokens.inputs(&cumsum);
    assert_refused(ssd::chunk_state(&stream, &inputs, list(&FIXED), &options), "dt has 2 chunks");
    let mut sequences = Sequences::new(list(&[0, 181]), zeros(DType::F32, &[2, HEADS, P, N]));
    assert_refused(ssd::chunk_state_varlen(&stream, &inputs, &sequences, &options), "cover only 180 tokens");
    (sequences.cu_seqlens, sequences.cu_chunk_seqlens) = (list(&[0, 91]), Some(list(offsets)));
    for last in &[[-1], [0], [2]] {
        sequences.last_chunk_indices = Some(list(last));
        assert_refused(
            ssd::chunk_state_varlen(&stream, &inputs, &sequences, &options),
            "the chunk that holds token 90",
        );
    }
    Ok(())
}
