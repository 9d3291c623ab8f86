//! Each function that allocates its results, on inputs of any length, size and dtype.

use sennit::ops::attention::{self, BackwardInputs, CacheSeqlens, KvCache};
use sennit::ops::delta_rule::{self, StatePool};
use sennit::ops::experts::{self, ExpertsInputs, RoutingInputs, RoutingOptions};
use sennit::ops::head::{self, LogProbsInputs};
use sennit::ops::layer::{self, ConvInputs, ConvUpdateInputs, GluInputs, NormInputs, RotaryInputs};
use sennit::ops::ssd;
use sennit::{DType, Result, Stream, Tensor, bf16, f16};

const HEADS: usize = 16;

/// A decode call has `tokens` sequences, or for attention as many keys. Rows have 16 times `size` channels.
#[derive(Clone, Copy)]
pub struct Case<'a> {
    pub stream: &'a Stream,
    pub dtype: DType,
    pub tokens: usize,
    pub size: usize,
}

/// Is given a call, which it may repeat.
pub type Run<'a> = &'a mut dyn FnMut(&mut dyn FnMut() -> Result<()>) -> Result<()>;
type Function = fn(Case<'_>, Run<'_>) -> Result<()>;

pub const FUNCTIONS: [(&str, Function); 15] = [
    ("gated delta rule, train", |case, run| delta(case, false, run)),
    ("KDA, train", |case, run| delta(case, true, run)),
    ("gated delta rule, decode", delta_step),
    ("Mamba-2, train", mamba),
    ("Mamba-2, decode", mamba_step),
    ("attention, train", attend),
    ("attention, decode", attend_to_cache),
    ("convolution", convolve),
    ("convolution, decode", convolve_a_step),
    ("norm, train", normalize),
    ("swiglu, train", activate),
    ("rotary", rotate),
    ("log_probs", log_probs),
    ("routing", route),
    ("experts", mix_experts),
];

impl Case<'_> {
    /// Scattered values from `low` to `high`.
    fn between(&self, [low, high]: [f32; 2], dtype: DType, shape: &[usize]) -> Result<Tensor> {
        fn tiled<T: Copy>(some: impl Iterator<Item = T>, shape: &[usize]) -> Vec<T> {
            let (some, count): (Vec<T>, usize) = (some.collect(), shape.iter().product());
            let mut all = some.repeat(count.div_ceil(some.len()));
            all.truncate(count);
            all
        }
        let some = (0..4099u32).map(|i| low + (high - low) * (i.pow(2) % 4099) as f32 / 4099.0);
        match dtype {
            DType::BF16 => Tensor::from_slice(self.stream, &tiled(some.map(bf16::from_f32), shape), shape),
            DType::F16 => Tensor::from_slice(self.stream, &tiled(some.map(f16::from_f32), shape), shape),
            DType::I32 => Tensor::from_slice(self.stream, &tiled(some.map(|x| x as i32), shape), shape),
            _ => Tensor::from_slice(self.stream, &tiled(some, shape), shape),
        }
    }

    fn values(&self, shape: &[usize]) -> Result<Tensor> {
        self.between([-1.0, 1.0], self.dtype, shape)
    }

    fn heads(&self) -> Result<Tensor> {
        self.values(&[1, self.tokens, HEADS, self.size])
    }

    fn rows(&self) -> Result<Tensor> {
        self.values(&[self.tokens, HEADS * self.size])
    }

    fn decays(&self, shape: &[usize]) -> Result<Tensor> {
        self.between([-0.1, -0.01], DType::F32, shape)
    }

    fn steps(&self, shape: &[usize]) -> Result<Tensor> {
        self.between([0.0, 1.0], self.dtype, shape)
    }
}

fn normalizing(scalar_gate: bool) -> delta_rule::Options {
    let mut options = delta_rule::Options::default();
    (options.use_qk_l2norm_in_kernel, options.scalar_gate) = (true, scalar_gate);
    options
}

fn delta(case: Case, by_channel: bool, run: Run) -> Result<()> {
    let (x, shape) = (case.heads()?, [1, case.tokens, HEADS, case.size]);
    let (g, beta) = (case.decays(&shape[..3 + usize::from(by_channel)])?, case.steps(&shape[..3])?);
    let inputs = delta_rule::Inputs::new(x.view(), x.view(), x.view(), g.view(), beta.view());
    run(&mut || {
        let (_, context) = delta_rule::training_forward(case.stream, &inputs, &normalizing(!by_channel))?;
        delta_rule::training_backward(&context, &delta_rule::OutputGradients::new(x.view(), None)).map(drop)
    })
}

fn delta_step(case: Case, run: Run) -> Result<()> {
    let shape = [case.tokens, 1, HEADS, case.size];
    let (x, g, beta) = (case.values(&shape)?, case.decays(&shape[..3])?, case.steps(&shape[..3])?);
    let mut states = Tensor::zeros(case.stream, DType::F32, &[case.tokens, HEADS, case.size, case.size])?;
    let inputs = delta_rule::Inputs::new(x.view(), x.view(), x.view(), g.view(), beta.view());
    run(&mut || {
        delta_rule::decode(case.stream, &inputs, &normalizing(true), StatePool::new(states.view_mut(), None)).map(drop)
    })
}

fn mamba(case: Case, run: Run) -> Result<()> {
    let (x, dt, a) = (case.heads()?, case.steps(&[1, case.tokens, HEADS])?, case.decays(&[HEADS])?);
    let b = case.values(&[1, case.tokens, 2, case.size])?;
    let inputs = ssd::Inputs::new(x.view(), dt.view(), a.view(), b.view(), b.view());
    run(&mut || {
        let (_, context) = ssd::training_forward(case.stream, &inputs, &ssd::Options::softplus())?;
        ssd::training_backward(&context, &ssd::OutputGradients::new(x.view(), None)).map(drop)
    })
}

fn mamba_step(case: Case, run: Run) -> Result<()> {
    let shape = [case.tokens, HEADS, case.size, case.size];
    let (x, a, b) = (case.steps(&shape[..3])?, case.decays(&shape[1..])?, case.values(&[case.tokens, 2, case.size])?);
    let mut states = Tensor::zeros(case.stream, DType::F32, &shape)?;
    let inputs = ssd::UpdateInputs::new(x.view(), x.view(), a.view(), b.view(), b.view());
    run(&mut || ssd::state_update(case.stream, states.view_mut(), &inputs, &ssd::Options::softplus()).map(drop))
}

fn attend(case: Case, run: Run) -> Result<()> {
    let (x, options) = (case.heads()?, attention::Options::causal());
    let inputs = attention::Inputs::new(x.view(), x.view(), x.view());
    run(&mut || {
        let out = attention::forward(case.stream, &inputs, &options)?;
        let given = BackwardInputs::new(out.o.view(), out.lse.view(), x.view());
        attention::backward(case.stream, &inputs, &options, &given).map(drop)
    })
}

fn attend_to_cache(case: Case, run: Run) -> Result<()> {
    let (x, mut keys, mut values) = (Case { tokens: 1, ..case }.heads()?, case.heads()?, case.heads()?);
    run(&mut || {
        let mut cache = KvCache::append(keys.view_mut(), values.view_mut(), x.view(), x.view());
        cache.seqlens = Some(CacheSeqlens::Each(case.tokens - 1));
        attention::decode(case.stream, x.view(), cache, &attention::Options::causal()).map(drop)
    })
}

fn convolve(case: Case, run: Run) -> Result<()> {
    let channels = HEADS * case.size;
    let (x, weight) = (case.values(&[1, channels, case.tokens])?, case.values(&[channels, 4])?);
    run(&mut || layer::conv(case.stream, &ConvInputs::new(x.view(), weight.view()), &Default::default()).map(drop))
}

fn convolve_a_step(case: Case, run: Run) -> Result<()> {
    let channels = HEADS * case.size;
    let (x, weight, mut state) =
        (case.rows()?, case.values(&[channels, 4])?, case.values(&[case.tokens, channels, 3])?);
    let inputs = ConvUpdateInputs::new(x.view(), weight.view());
    run(&mut || layer::conv_update(case.stream, &inputs, &Default::default(), state.view_mut()).map(drop))
}

fn normalize(case: Case, run: Run) -> Result<()> {
    let (x, weight) = (case.rows()?, case.values(&[HEADS * case.size])?);
    let (inputs, options) = (NormInputs::new(x.view(), weight.view()), Default::default());
    run(&mut || {
        let out = layer::norm(case.stream, &inputs, &options)?;
        layer::norm_backward(case.stream, &inputs, &options, out.view()).map(drop)
    })
}

fn activate(case: Case, run: Run) -> Result<()> {
    let (x, options) = (case.rows()?, Default::default());
    let mut inputs = GluInputs::new(x.view());
    inputs.y = Some(x.view());
    run(&mut || {
        let out = layer::glu(case.stream, &inputs, &options)?;
        layer::glu_backward(case.stream, &inputs, &options, out.view()).map(drop)
    })
}

fn rotate(case: Case, run: Run) -> Result<()> {
    let (x, angles) = (case.heads()?, case.values(&[1, case.tokens, case.size])?);
    let inputs = RotaryInputs::new(x.view(), x.view(), angles.view(), angles.view());
    run(&mut || layer::rotary(case.stream, &inputs, &Default::default()).map(drop))
}

fn log_probs(case: Case, run: Run) -> Result<()> {
    let (x, target) = (case.rows()?, case.between([0.0, case.size as f32], DType::I32, &[case.tokens])?);
    run(&mut || {
        head::log_probs(case.stream, &LogProbsInputs::new(x.view(), target.view()), &Default::default()).map(drop)
    })
}

fn route(case: Case, run: Run) -> Result<()> {
    let (x, mut options) = (case.values(&[case.tokens, case.size])?, RoutingOptions::default());
    options.top_k = 4;
    run(&mut || experts::routing(case.stream, &RoutingInputs::new(x.view()), &options).map(drop))
}

fn mix_experts(case: Case, run: Run) -> Result<()> {
    let (hidden, pairs) = (HEADS * case.size, [case.tokens, 2]);
    let (x, weights, index) = (case.rows()?, case.steps(&pairs)?, case.between([0.0, 8.0], DType::I32, &pairs)?);
    let (up, down) = (case.values(&[8, 2 * case.size, hidden])?, case.values(&[8, hidden, case.size])?);
    let inputs = ExpertsInputs::new(x.view(), weights.view(), up.view(), down.view(), index.view());
    run(&mut || experts::experts(case.stream, &inputs, &Default::default()).map(drop))
}
