//! The steps of each chunk and their running sums.

use super::call::{CumsumCall, Rule};
use super::sizes::{self, MAX_CHUNK_SIZE, MAX_HEADS, MAX_ROWS};
use super::wrapped::wrapped_plan;
use super::{Options, chunk_state, cpu};
use crate::op::stage::{Need, Staging};
use crate::op::{Op, Work, operation, tensors};
use crate::{DType, Device, Result, Stream, Tensor, TensorSpec, View, ViewMut, error::ensure};

/// What a [`CumsumPlan`] reads, all on one device and with any strides.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct CumsumInputs<'a> {
    /// The step before its bias and activation, `[T, H]`.
    pub dt: View<'a>,
    /// The log decay for a step of 1, `[H]`.
    pub a: View<'a>,
    /// Q, the most tokens that a chunk has: from 1 to 65,536.
    pub chunk_size: usize,
    /// The K + 1 int32 or int64 offsets of the chunks.
    pub cu_chunk_seqlens: View<'a>,
    /// `[H]`.
    pub dt_bias: Option<View<'a>>,
}

impl<'a> CumsumInputs<'a> {
    /// All but the bias.
    pub fn new(dt: View<'a>, a: View<'a>, chunk_size: usize, cu_chunk_seqlens: View<'a>) -> Self {
        Self { dt, a, chunk_size, cu_chunk_seqlens, dt_bias: None }
    }
}

tensors! {
    /// Where a [`CumsumPlan`] writes. Both are as [`CumsumPlan::spec`] says.
    pub struct CumsumOutputs {
        /// The running sum of `dt_out A` in each chunk.
        da_cumsum as "dA_cumsum": ViewMut<'a> = F32[H, chunks, chunk_size],
        /// The step, and 0 past a chunk's last token.
        dt_out: ViewMut<'a> = F32[H, chunks, chunk_size],
    }
}

operation! {
    pub(crate) struct ChunkCumsum, plan Planned, function "chunk_cumsum_fwd", operator "ssd_chunk_cumsum";
    inputs Steps {
        dt: View<'a> = Float[T, H],
        a as "A": View<'a> = Float[H],
        cu_chunk_seqlens: View<'a> = Index[OFFSETS],
        dt_bias: Option<View<'a>> = Float[H],
    };
    options Settings {
        chunk_size: i64 = 1,
        dt_softplus: bool = false,
        dt_limit: (f32, f32) = Options::default().dt_limit,
    };
    outputs CumsumOutputs;
}

wrapped_plan! {
    /// Checked inputs and the route that will activate their steps and sum their log decays, chunk by chunk.
    pub struct CumsumPlan(Planned), outputs CumsumOutputs
}

impl Op for ChunkCumsum {
    /// With the spec of each result.
    type Problem<'a> = (Rule, TensorSpec);

    fn check(_: &Stream, inputs: &Steps<'_>, settings: &Settings) -> Result<(Rule, TensorSpec)> {
        let Settings { chunk_size, dt_softplus, dt_limit, route } = *settings;
        let (tokens, heads) = (inputs.dt.shape()[0], inputs.dt.shape()[1]);
        sizes::within("dt", "heads", heads, MAX_HEADS)?;
        ensure!(tokens <= MAX_ROWS, "dt has {tokens} tokens: the limit is 2^30");
        ensure!(
            (1..=MAX_CHUNK_SIZE as i64).contains(&chunk_size),
            "chunk_size is {chunk_size}: expected 1 to {MAX_CHUNK_SIZE}"
        );
        let chunks = sizes::chunks(&inputs.cu_chunk_seqlens, "dt", tokens, chunk_size as usize)?;
        let spec = TensorSpec::new(DType::F32, &[heads, chunks, chunk_size as usize])?;
        Ok((sizes::rule(&Options { dt_softplus, dt_limit, route })?, spec))
    }

    fn spec(plan: &Planned<'_>, _: &str) -> Result<Option<TensorSpec>> {
        Ok(Some(plan.problem.1))
    }

    unsafe fn forward(plan: &Planned<'_>, outputs: &CumsumOutputs<'_>, work: Work<'_>) -> Result<()> {
        let (inputs, (rule, spec)) = (&plan.inputs, plan.problem);
        let describe = |staging: &mut Staging<'_>| CumsumCall {
            tokens: inputs.dt.shape()[0],
            heads: spec.shape()[0],
            chunks: spec.shape()[1],
            chunk_size: spec.shape()[2],
            rule,
            dt: staging.input(inputs.dt.raw, Need::Any),
            a: staging.input(inputs.a.raw, Need::Flat),
            dt_bias: inputs.dt_bias.map(|view| staging.input(view.raw, Need::Flat)),
            offsets: staging.input(inputs.cu_chunk_seqlens.raw, Need::Flat),
            da_cumsum: staging.output(outputs.da_cumsum.raw, Need::Dense(DType::F32)),
            dt_out: staging.output(outputs.dt_out.raw, Need::Dense(DType::F32)),
        };
        // SAFETY: the caller's promises, and staging keeps those that routes rely on.
        unsafe {
            work.run(describe, |call| match plan.stream.device() {
                _ if call.chunks == 0 => Ok(()),
                Device::Cuda(_) => chunk_state::cumsum(plan.stream, call),
                Device::Cpu => cpu::cumsum(call),
            })
        }
    }
}

impl<'a> CumsumPlan<'a> {
    /// Checks the inputs and picks the route.
    pub fn new(stream: &'a Stream, inputs: &CumsumInputs<'a>, options: &Options) -> Result<Self> {
        let CumsumInputs { dt, a, chunk_size, cu_chunk_seqlens, dt_bias } = *inputs;
        let Options { dt_softplus, dt_limit, route } = *options;
        let settings = Settings { chunk_size: chunk_size.try_into().unwrap_or(i64::MAX), dt_softplus, dt_limit, route };
        Planned::new(stream, &Steps::new(dt, a, cu_chunk_seqlens, dt_bias), &settings).map(Self)
    }

    /// Each of the two results: fp32 `[H, K, Q]`.
    pub fn spec(&self) -> TensorSpec {
        self.0.problem.1
    }
}

/// The results of [`chunk_cumsum`], both fp32 `[H, K, Q]`.
#[derive(Debug)]
#[non_exhaustive]
pub struct Cumsum {
    /// The running sum of `dt_out A` in each chunk.
    pub da_cumsum: Tensor,
    /// The step, and 0 past a chunk's last token.
    pub dt_out: Tensor,
}

/// The steps of each chunk, and the running sums of their log decays.
pub fn chunk_cumsum(stream: &Stream, inputs: &CumsumInputs<'_>, options: &Options) -> Result<Cumsum> {
    let [da_cumsum, dt_out] = CumsumPlan::new(stream, inputs, options)?.0.results(["dA_cumsum", "dt_out"])?;
    Ok(Cumsum { da_cumsum, dt_out })
}
