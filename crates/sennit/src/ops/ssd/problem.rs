//! The checks of the inputs and options, which both scans share.

use super::call::{Call, Rule, Shape};
use super::faults::require;
use super::sizes::{self, MAX_COUNT, MAX_ROWS, MAX_SIZE};
use super::{Inputs, Options};
use crate::kernels::ssd::FAULT_CHUNK_ID;
use crate::op::check;
use crate::op::stage::{Need, Staging};
use crate::{DType, Error, Result, Stream, TensorSpec, View, error::ensure};

pub(super) const STATES: Need = Need::Dense(DType::F32);

/// What the checks of inputs and options found.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Problem {
    pub(super) shape: Shape,
    rule: Rule,
    /// Of the states after spans, once a caller has asked for new ones in it.
    pub(super) state_dtype: Option<DType>,
}

impl Problem {
    /// Inputs with a batch dimension.
    pub(super) fn batched(inputs: &Inputs<'_>, options: &Options) -> Result<Self> {
        let x = sizes::dimensions("x", &inputs.x, "[batch, tokens, heads, head size]")?;
        let [_, _, groups, state_size] = sizes::dimensions("B", &inputs.b, "[batch, tokens, groups, state size]")?;
        let mut problem = Self::check(inputs, options, x, [groups, state_size])?;
        let Shape { batch, tokens, .. } = problem.shape;
        problem.check_initial_states(inputs, batch)?;
        if let Some(ids) = &inputs.seq_idx {
            check::shape("seq_idx", &ids.raw, &[batch, tokens], "it holds an id for each token of x")?;
        }
        if let Some(offsets) = &inputs.cu_seqlens {
            ensure!(
                batch == 1,
                "cu_seqlens needs all sequences packed into a batch of 1, but x has a batch of {batch}"
            );
            sizes::runs("cu_seqlens", offsets)?;
            check::sequences("cu_seqlens", offsets, "x", tokens)?;
        }
        problem.shape.has_seq_idx = inputs.seq_idx.is_some() || inputs.cu_seqlens.is_some();
        Ok(problem)
    }

    /// Inputs without a batch dimension, in chunks that each have an id.
    pub(super) fn packed(inputs: &Inputs<'_>, offsets: &View<'_>, options: &Options) -> Result<Self> {
        let [tokens, heads, head_size] = sizes::dimensions("x", &inputs.x, "[tokens, heads, head size]")?;
        let [_, groups, state_size] = sizes::dimensions("B", &inputs.b, "[tokens, groups, state size]")?;
        let mut problem = Self::check(inputs, options, [1, tokens, heads, head_size], [groups, state_size])?;
        ensure!(inputs.cu_seqlens.is_none(), "cu_seqlens is given, but this scan takes its sequences from seq_idx");
        let chunks = sizes::offsets("cu_chunk_seqlens", offsets, "x", tokens)?;
        let ids =
            inputs.seq_idx.ok_or_else(|| Error::Value("seq_idx is missing: expected an id for each chunk".into()))?;
        check::shape("seq_idx", &ids.raw, &[chunks], "it holds an id for each chunk, not for each token")?;
        if let Some(states) = &inputs.initial_states {
            let count = states.shape().first().copied().unwrap_or(1);
            problem.check_initial_states(inputs, count)?;
            for (i, id) in check::host_indices(&ids).enumerate() {
                require(id < count as i64, FAULT_CHUNK_ID, i, id, [0, count])?;
            }
        }
        problem.shape.spans = Some(chunks);
        Ok(problem)
    }

    /// In the mode of this stream.
    pub(super) fn on(mut self, stream: &Stream) -> Self {
        self.shape.batch_invariant = stream.is_batch_invariant();
        self
    }

    /// All that does not concern sequences, given the sizes of x and the last two of B.
    fn check(inputs: &Inputs<'_>, options: &Options, of_x: [usize; 4], of_b: [usize; 2]) -> Result<Self> {
        let Inputs { x, dt, b, c, d, z, .. } = inputs;
        let ([batch, tokens, heads, head_size], [groups, state_size]) = (of_x, of_b);
        let dtype = sizes::operand_dtype(&[("x", Some(x)), ("B", Some(b)), ("C", Some(c)), ("z", z.as_ref())])?;
        sizes::heads([heads, head_size], of_b, MAX_SIZE)?;
        ensure!(batch <= MAX_COUNT, "x has a batch of {batch}: the limit is 2^24");
        ensure!(batch * tokens <= MAX_ROWS, "x has {} tokens in all: the limit is 2^30", batch * tokens);
        TensorSpec::new(DType::F32, &[batch, heads, head_size, state_size])?;

        let skipped = 4 - x.shape().len();
        let because = format_args!("x has shape {:?}", x.shape());
        check::shape("B", &b.raw, &[batch, tokens, groups, state_size][skipped..], because)?;
        check::shape("C", &c.raw, b.shape(), "it must match B")?;
        check::shape("dt", &dt.raw, &of_x[skipped..3], "it holds a step for each token and head of x")?;
        z.map_or(Ok(()), |z| check::shape("z", &z.raw, x.shape(), "it must match x"))?;
        if let Some(d) = d {
            ensure!(
                d.shape() == [heads] || d.shape() == [heads, head_size],
                "D has shape {:?}, but {}: expected [{heads}] or [{heads}, {head_size}]",
                d.shape(),
                format_args!("x has {heads} heads of size {head_size}")
            );
        }
        let (has_z, d_per_channel) = (z.is_some(), d.is_some_and(|d| d.shape().len() == 2));
        let (has_seq_idx, spans) = (false, None);
        let shape = Shape {
            batch,
            tokens,
            heads,
            head_size,
            groups,
            state_size,
            dtype,
            has_seq_idx,
            has_z,
            d_per_channel,
            spans,
            batch_invariant: false,
        };
        Ok(Self { shape, rule: sizes::rule(options)?, state_dtype: None })
    }

    fn check_initial_states(&self, inputs: &Inputs<'_>, count: usize) -> Result<()> {
        let Some(states) = &inputs.initial_states else { return Ok(()) };
        let because = "states are [count, heads, head size, state size]";
        check::shape("initial_states", &states.raw, &self.states_shape(count), because)
    }

    fn states_shape(&self, count: usize) -> [usize; 4] {
        [count, self.shape.heads, self.shape.head_size, self.shape.state_size]
    }

    /// New states after `count` spans, if their dtype is settled.
    pub(super) fn states_spec(&self, count: Option<usize>) -> Result<Option<TensorSpec>> {
        self.state_dtype.zip(count).map(|(dtype, count)| TensorSpec::new(dtype, &self.states_shape(count))).transpose()
    }

    /// The inputs as a route takes them.
    pub(super) fn stage(&self, staging: &mut Staging<'_>, inputs: &Inputs<'_>) -> Call {
        let Self { shape, rule, .. } = *self;
        let initial_states = inputs.initial_states.filter(|states| states.spec().elements() > 0);
        let initial_states = initial_states.map(|states| staging.input(states.raw, STATES));
        let cu_seqlens = inputs.cu_seqlens.map(|offsets| staging.input(offsets.raw, Need::Flat));
        if shape.tokens == 0 {
            return Call { initial_states, cu_seqlens, ..idle_token(shape, staging) };
        }
        let packed = inputs.x.shape().len() == 3;
        let mut tokens =
            |view: View<'_>, need| staging.input(if packed { view.raw.with_unit_dimension(0) } else { view.raw }, need);
        let [x, b, c] = [inputs.x, inputs.b, inputs.c].map(|view| tokens(view, Need::Rows(shape.dtype)));
        let (z, dt) = (inputs.z.map(|z| tokens(z, Need::Rows(shape.dtype))), tokens(inputs.dt, Need::Any));
        let mut flat = |view: View<'_>| staging.input(view.raw, Need::Flat);
        let seq_idx = inputs.seq_idx.filter(|_| shape.has_seq_idx);
        let [d, dt_bias, seq_idx] = [inputs.d, inputs.dt_bias, seq_idx].map(|view| view.map(&mut flat));
        let a = flat(inputs.a);
        let seq_idx =
            seq_idx.or_else(|| cu_seqlens.map(|_| staging.scratch(TensorSpec::of(DType::I32, &[1, shape.tokens]))));
        Call { shape, rule, x, dt, a, b, c, d, z, dt_bias, initial_states, seq_idx, cu_seqlens }
    }
}

/// One token that changes no state. Routes need one, and spans still leave states when there is none.
fn idle_token(shape: Shape, staging: &mut Staging<'_>) -> Call {
    let shape = Shape { tokens: 1, has_seq_idx: false, has_z: false, d_per_channel: false, ..shape };
    let mut zeros = |sizes: &[usize]| staging.constant(TensorSpec::of(shape.dtype, sizes), 0.0);
    let b = zeros(&[1, 1, shape.groups, shape.state_size]);
    Call {
        shape,
        rule: Rule { softplus: false, low: 0.0, high: 0.0 },
        x: zeros(&[1, 1, shape.heads, shape.head_size]),
        dt: zeros(&[1, 1, shape.heads]),
        a: zeros(&[shape.heads]),
        b,
        c: b,
        d: None,
        z: None,
        dt_bias: None,
        initial_states: None,
        seq_idx: None,
        cu_seqlens: None,
    }
}
