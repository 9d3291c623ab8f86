//! The steps of each chunk and their running sums, into the caller's buffers.

use super::call::{CumsumCall, Rule};
use super::sizes::{self, MAX_CHUNK_SIZE, MAX_HEADS, MAX_ROWS};
use super::{Options, chunk_state, cpu};
use crate::op::check::{self, Named, raw};
use crate::op::choose::{self, Forced};
use crate::op::stage::{Need, Staging};
use crate::{Choice, DType, Device, Result, Stream, TensorSpec, View, ViewMut, error::ensure};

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

    fn named(&self) -> [Named<'_>; 4] {
        [
            ("dt", Some(&self.dt.raw)),
            ("A", Some(&self.a.raw)),
            ("cu_chunk_seqlens", Some(&self.cu_chunk_seqlens.raw)),
            ("dt_bias", raw(&self.dt_bias)),
        ]
    }
}

/// Where a [`CumsumPlan`] writes. Both are as [`CumsumPlan::spec`] says.
#[derive(Debug)]
#[non_exhaustive]
pub struct CumsumOutputs<'a> {
    /// The running sum of `dt_out A` in each chunk.
    pub da_cumsum: ViewMut<'a>,
    /// The step, and 0 past a chunk's last token.
    pub dt_out: ViewMut<'a>,
}

impl<'a> CumsumOutputs<'a> {
    /// Both results.
    pub fn new(da_cumsum: ViewMut<'a>, dt_out: ViewMut<'a>) -> Self {
        Self { da_cumsum, dt_out }
    }
}

/// Checked inputs and the route that will activate their steps and sum their log decays, chunk by chunk.
#[derive(Debug, Clone)]
pub struct CumsumPlan<'a> {
    stream: &'a Stream,
    inputs: CumsumInputs<'a>,
    rule: Rule,
    spec: TensorSpec,
    choice: Choice,
}

impl<'a> CumsumPlan<'a> {
    /// Checks the inputs and picks the route.
    pub fn new(stream: &'a Stream, inputs: &CumsumInputs<'a>, options: &Options) -> Result<Self> {
        let CumsumInputs { dt, a, chunk_size, cu_chunk_seqlens, dt_bias } = *inputs;
        check::devices(&inputs.named(), stream.device())?;
        let [tokens, heads] = sizes::dimensions("dt", &dt, "[tokens, heads]")?;
        sizes::within("dt", "heads", heads, MAX_HEADS)?;
        ensure!(tokens <= MAX_ROWS, "dt has {tokens} tokens: the limit is 2^30");
        ensure!(
            (1..=MAX_CHUNK_SIZE).contains(&chunk_size),
            "chunk_size is {chunk_size}: expected 1 to {MAX_CHUNK_SIZE}"
        );
        sizes::floats("A", Some(&a), &[heads], "it holds a number for each head of dt")?;
        sizes::floats("dt_bias", dt_bias.as_ref(), &[heads], "it holds a number for each head of dt")?;
        let chunks = sizes::chunks(&cu_chunk_seqlens, "dt", tokens, chunk_size)?;
        let spec = TensorSpec::new(DType::F32, &[heads, chunks, chunk_size])?;
        let choice = choose::route("chunk_cumsum_fwd", stream.properties(), Forced::read(options.route)?, None)?;
        Ok(Self { stream, inputs: *inputs, rule: sizes::rule(options)?, spec, choice })
    }

    /// The route, and why it was taken.
    pub fn choice(&self) -> Choice {
        self.choice
    }

    /// Each of the two results: fp32 `[H, K, Q]`.
    pub fn spec(&self) -> TensorSpec {
        self.spec
    }

    /// The workspace that [`Self::run`] needs for these outputs. It is 0 unless a tensor must be copied.
    pub fn workspace_bytes(&self, outputs: &CumsumOutputs<'_>) -> Result<usize> {
        self.check(outputs, &None)?;
        Ok(Staging::measure(self.stream, |staging| self.stage(staging, outputs)))
    }

    /// Queues the work. A `workspace` is any dense tensor with enough bytes; without one, it allocates what it needs.
    pub fn run(&self, outputs: &mut CumsumOutputs<'_>, workspace: Option<ViewMut<'_>>) -> Result<()> {
        self.check(outputs, &workspace)?;
        let (stream, describe) = (self.stream, |staging: &mut Staging<'_>| self.stage(staging, outputs));
        // SAFETY: every view is borrowed, and passed the checks of device, shape and overlap. Staging then keeps the
        // promises that routes rely on.
        unsafe {
            Staging::run(stream, workspace, describe, |call| match stream.device() {
                _ if call.chunks == 0 => Ok(()),
                Device::Cuda(_) => chunk_state::cumsum(stream, call),
                Device::Cpu => cpu::cumsum(call),
            })
        }
    }

    fn check(&self, outputs: &CumsumOutputs<'_>, workspace: &Option<ViewMut<'_>>) -> Result<()> {
        let written @ [da_cumsum, dt_out, _] = [
            ("dA_cumsum", Some(&outputs.da_cumsum.raw)),
            ("dt_out", Some(&outputs.dt_out.raw)),
            ("workspace", raw(workspace)),
        ];
        check::spec(da_cumsum, self.spec)?;
        check::spec(dt_out, self.spec)?;
        check::writable(&written, &[&self.inputs.named()], self.stream.device())
    }

    fn stage(&self, staging: &mut Staging<'_>, outputs: &CumsumOutputs<'_>) -> CumsumCall {
        let inputs = &self.inputs;
        CumsumCall {
            tokens: inputs.dt.shape()[0],
            heads: self.spec.shape()[0],
            chunks: self.spec.shape()[1],
            chunk_size: inputs.chunk_size,
            rule: self.rule,
            dt: staging.input(inputs.dt.raw, Need::Any),
            a: staging.input(inputs.a.raw, Need::Flat),
            dt_bias: inputs.dt_bias.map(|view| staging.input(view.raw, Need::Flat)),
            offsets: staging.input(inputs.cu_chunk_seqlens.raw, Need::Flat),
            da_cumsum: staging.output(outputs.da_cumsum.raw, Need::Dense(DType::F32)),
            dt_out: staging.output(outputs.dt_out.raw, Need::Dense(DType::F32)),
        }
    }
}
