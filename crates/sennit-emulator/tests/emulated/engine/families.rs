//! The blocks of Nemotron-H, Kimi Linear and the sparse models.

use sennit::decoder::*;

use super::*;

/// The family whose router and experts a block has.
#[derive(Debug, Clone, Copy)]
pub enum Sparse {
    Qwen,
    Kimi,
    /// With the width of its latent projections.
    Nemotron(usize),
}

impl Weights {
    pub fn mamba(&self, [heads, size, groups, state]: [usize; 4]) -> Mamba2<'_> {
        let (hidden, inner) = (self.sizes.hidden, heads * size);
        let channels = inner + 2 * groups * state;
        Mamba2 {
            in_proj: self.linear(inner + channels + heads, hidden),
            conv: self.convolution(channels),
            a_log: self.normal(self.sizes.small, &[heads], -2.0, 0.5),
            dt_bias: self.vector(&[heads]),
            d: self.vector(&[heads]),
            norm: self.norm(inner, false),
            out: self.linear(hidden, inner),
            groups,
            dt_limit: (0.3, 1.5),
        }
    }

    pub fn kda(&self, heads: usize, size: usize) -> Kda<'_> {
        let (hidden, inner) = (self.sizes.hidden, heads * size);
        let narrow = || [self.linear(8, hidden), self.linear(inner, 8)];
        Kda {
            q: self.linear(inner, hidden),
            k: self.linear(inner, hidden),
            v: self.linear(inner, hidden),
            conv: self.convolution(3 * inner),
            decay: narrow(),
            a_log: self.normal(self.sizes.small, &[1, 1, heads, 1], -2.0, 0.5),
            dt_bias: self.vector(&[inner]),
            beta: self.linear(heads, hidden),
            gate: narrow(),
            norm: self.norm(size, false),
            out: self.linear(hidden, inner),
        }
    }

    /// With an odd number of heads, the queries have a latent too.
    pub fn latent(&self, [heads, rank, own, shared]: [usize; 4]) -> LatentAttention<'_> {
        let (hidden, value) = (self.sizes.hidden, 40);
        let q_down = (heads % 2 == 1).then(|| (self.linear(24, hidden), self.norm(24, false)));
        let kv_up = std::iter::repeat_with(|| self.linear(heads * (own + value), rank))
            .find(|linear| linear.lora.is_some() == (self.sizes.rank > 0));
        LatentAttention {
            q_down,
            q: self.linear(heads * (own + shared), q_down.map_or(hidden, |_| 24)),
            kv_down: self.linear(rank + shared, hidden),
            kv_norm: self.norm(rank, false),
            kv_up: Linear { bias: None, ..kv_up.unwrap() },
            o: self.linear(hidden, heads * value),
            heads,
            scale: None,
        }
    }

    pub fn experts(&self, family: Sparse, [count, top_k, width]: [usize; 3]) -> Experts<'_> {
        let Sizes { dtype, hidden, .. } = self.sizes;
        let (io, gated) = if let Sparse::Nemotron(io) = family { (io, false) } else { (hidden, true) };
        let matrices =
            |dtype, shape: &[usize]| self.normal(dtype, shape, 0.0, (shape[shape.len() - 1] as f32).powf(-0.5));
        let softmax = Router::softmax(matrices(dtype, &[count, hidden]), top_k);
        let sigmoid = Router { bias: Some(self.vector(&[count])), sigmoid: true, scale: 1.5, ..softmax };
        Experts {
            router: match family {
                Sparse::Qwen => softmax,
                Sparse::Kimi => Router { weight: matrices(F32, &[count, hidden]), ..sigmoid },
                Sparse::Nemotron(_) => Router { groups: 2, normalize: false, ..sigmoid },
            },
            up: matrices(dtype, &[count, width << usize::from(gated), io]),
            down: matrices(dtype, &[count, io, width]),
            shared: Some(self.mlp(24, gated)),
            shared_gate: matches!(family, Sparse::Qwen).then(|| self.linear(1, hidden)),
            latent: (io != hidden).then(|| [self.linear(io, hidden), self.linear(hidden, io)]),
        }
    }
}

const PIECES: Case<'_> = Case {
    prefills: &[&[[2, 0, 9], [0, 0, 2]], &[[0, 2, 1], [2, 9, 26]]],
    lengths: &[3, -1, 35],
    starts: None,
    paged: true,
};

pub fn check_recurrences(stream: &Stream) {
    let kinds = &[Mamba(4, 8, 2, 16), Channels(2, 16)];
    PIECES.check(stream, Sizes { biases: true, ..Sizes::new(F32, 12, kinds) }, Route::Portable);
    step(&[5, -1, 2]).check(stream, Sizes { rank: 4, small: F32, ..Sizes::new(BF16, 24, kinds) }, Route::Hopper);
    step(&[5]).check(stream, Sizes::new(F16, 24, kinds), Route::Portable);
}

pub fn check_latents(stream: &Stream) {
    let adapted = |dtype, kinds| Sizes { small: F32, rank: 4, biases: true, ..Sizes::new(dtype, 16, kinds) };
    PIECES.check(stream, adapted(F32, &[Latent(3, 40, 8, 16)]), Route::Portable);
    PIECES.check(stream, adapted(BF16, &[Latent(2, 136, 16, 8)]), Route::Hopper);
    let padded = Case { starts: Some(&[37, 0]), ..step(&[140, 0]) };
    padded.check(stream, Sizes::new(F16, 16, &[Latent(17, 24, 8, 8)]), Route::Portable);
    step(&[70]).check(stream, Sizes::new(BF16, 16, &[Latent(2, 512, 8, 64)]), Route::Hopper);
}

pub fn check_experts(stream: &Stream) {
    let kinds = &[Routed(Sparse::Qwen, 40, 3, 24), Routed(Sparse::Nemotron(32), 6, 2, 40)];
    step(&[1]).check(stream, Sizes::new(BF16, 1064, &[Routed(Sparse::Kimi, 4, 2, 24)]), Route::Hopper);
    step(&lengths(5)).check(stream, Sizes { rank: 4, biases: true, ..Sizes::new(BF16, 72, kinds) }, Route::Hopper);
    step(&lengths(3)).check(stream, Sizes::new(BF16, 24, kinds), Route::Hopper);
    // Tokens share their experts, and then there are enough to be sorted.
    step(&lengths(8)).check(stream, Sizes::new(F16, 16, &[Routed(Sparse::Kimi, 3, 2, 1288)]), Route::Portable);
    step(&lengths(9)).check(stream, Sizes::new(BF16, 16, &[Routed(Sparse::Qwen, 4, 4, 8)]), Route::Hopper);
    PIECES.check(stream, Sizes::new(F32, 12, kinds), Route::Portable);
}

#[test]
fn mamba_and_kda_agree_with_the_cpu() {
    check_recurrences(&Emulator::h100_with(4, 6));
}

#[test]
fn latent_attention_agrees_with_the_cpu() {
    check_latents(&Emulator::h100_with(4, 7));
}

#[test]
fn experts_agree_with_the_cpu() {
    check_experts(&Emulator::h100_with(4, 8));
}

#[test]
fn an_adapter_of_the_latents_projection_acts_as_if_merged() -> Result<()> {
    let (cpu, [rows, rank, columns]) = (Stream::cpu(), [2 * (8 + 40), 3, 16]);
    let weights = Weights::new(&cpu, Sizes::new(F32, 16, &[]));
    let (ends, plain, mut rng) = (weights.decoder(None), weights.latent([2, columns, 8, 8]), Rng::with_seed(9));
    let [base, a, b] =
        [[rows, columns], [rank, columns], [rows, rank]].map(|shape| Array::normal(&mut rng, F32, &shape, 0.0, 0.3));
    let term = |at: usize| {
        (0..rank).map(|r| b.values[at / columns * rank + r] * a.values[r * columns + at % columns]).sum::<f32>()
    };
    let merged = Array::new(F32, &[rows, columns], |at| base.values[at] + 0.5 * term(at)).upload(&cpu)?;
    let (base, a, b) = (base.upload(&cpu)?, a.upload(&cpu)?, b.upload(&cpu)?);
    let logits = |kv_up| -> Result<Results> {
        let block = Block { norm: ends.norm(), mixer: Mixer::LatentAttention(LatentAttention { kv_up, ..plain }) };
        let decoder = Decoder::new(ends.embedding(), vec![block], ends.norm(), ends.head())?;
        Ok(vec![("logits", Memory::new(&cpu, &decoder, 1, 8, false)?.prefill(&cpu, &decoder, &[[0, 0, 8]])?)])
    };
    let adapted = Linear { lora: Some(Lora { a: a.view(), b: b.view(), scale: 0.5 }), ..Linear::new(base.view()) };
    assert_close(&logits(adapted)?, &logits(Linear::new(merged.view()))?, F32, "on the CPU");
    Ok(())
}

#[test]
fn a_block_whose_parts_do_not_fit_is_refused_by_name() {
    let weights = Weights::new(&Stream::cpu(), Sizes::new(F32, 16, &[]));
    let (ends, odd) = (weights.decoder(None), weights.vector(&[5]));
    let (mamba, kda, latent) = (weights.mamba([4, 8, 2, 16]), weights.kda(2, 8), weights.latent([2, 16, 8, 8]));
    let experts = weights.experts(Sparse::Qwen, [4, 2, 8]);
    let with_bias = Linear { bias: Some(weights.vector(&[96])), ..latent.kv_up };
    for (mixer, message) in [
        (Mixer::Mamba2(Mamba2 { groups: 0, ..mamba }), "groups is 0"),
        (Mixer::Mamba2(Mamba2 { d: odd, ..mamba }), "d has shape [5]"),
        (Mixer::Mamba2(Mamba2 { dt_limit: (1.0, 0.5), ..mamba }), "dt_limit is (1, 0.5)"),
        (Mixer::Kda(Kda { dt_bias: odd, ..kda }), "dt_bias has shape [5]"),
        (Mixer::LatentAttention(LatentAttention { heads: 0, ..latent }), "heads is 0"),
        (Mixer::LatentAttention(LatentAttention { kv_up: with_bias, ..latent }), "kv_up has a bias"),
        (Mixer::Experts(Experts { down: odd, ..experts }), "down has shape [5]"),
        (Mixer::Experts(Experts { router: Router { top_k: 5, ..experts.router }, ..experts }), "top_k is 5"),
    ] {
        let blocks = vec![Block { norm: ends.norm(), mixer }];
        let error = Decoder::new(ends.embedding(), blocks, ends.norm(), ends.head()).unwrap_err().to_string();
        assert!(error.starts_with(&format!("block 0: {message}")), "{error}");
    }
}
