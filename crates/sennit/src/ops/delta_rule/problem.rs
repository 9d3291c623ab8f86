//! The checks of the inputs and options, which every pass shares.

use super::call::{Beta, Call, Gate, RUN, Rule, Shape};
use super::{Inputs, Options};
use crate::op::check;
use crate::op::stage::{Need, Staging};
use crate::ops::slots::ReachedPool;
use crate::tensor::RawView;
use crate::{DType, DevicePtr, Error, Result, TensorSpec, View, error::ensure};

const MAX_ROWS: usize = 1 << 30;
const MAX_SEQUENCES: usize = 1 << 24;
const MAX_HEADS: usize = 1 << 15;
const MAX_KEY_SIZE: usize = 256;
const MAX_VALUE_SIZE: usize = 512;

/// What the checks of the inputs and options found.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Problem {
    pub(super) shape: Shape,
    pub(super) rule: Rule,
    /// How many intermediate states a packed batch is to have, once that is decided.
    pub(super) chunks: Option<usize>,
    /// The same number if it was counted, and else 0.
    pub(super) fewest_chunks: usize,
    /// An engine's pool, which a forward then reads and writes.
    pub(super) pool: Option<ReachedPool>,
    v_first: bool,
}

impl Problem {
    pub(super) fn check(inputs: &Inputs<'_>, options: &Options) -> Result<Self> {
        let shape = check_shape(inputs, options)?;
        let rule = check_rule(options, &shape)?;
        let problem = Self { shape, rule, chunks: None, fewest_chunks: 0, pool: None, v_first: options.state_v_first };
        check_gate_parameters(inputs, options, &shape)?;
        if let Some(state) = &inputs.initial_state {
            problem.check_states("initial_state", &state.raw, shape.sequences)?;
        }
        if let Some(offsets) = &inputs.cu_seqlens {
            check::sequences("cu_seqlens", offsets, "q", shape.tokens)?;
        }
        Ok(problem)
    }

    /// Whether no sequence can have a token, so that there is nothing for a route to do.
    pub(super) fn is_empty(&self) -> bool {
        self.shape.rows() == 0 || self.shape.sequences == 0
    }

    /// The last three dimensions of a state, in the caller's layout.
    fn state_dimensions(&self) -> [usize; 3] {
        let [rows, columns] = self.state_sizes(&self.shape);
        [self.shape.value_heads, rows, columns]
    }

    /// The `sequences`, `rows` or `columns` of states.
    pub(super) fn state_size(&self, name: &str) -> Option<usize> {
        let [_, rows, columns] = self.state_dimensions();
        match name {
            "sequences" => Some(self.shape.sequences),
            "rows" => Some(rows),
            "columns" => Some(columns),
            _ => None,
        }
    }

    /// The shape of `count` states.
    pub(super) fn check_states(&self, name: &str, states: &RawView, count: usize) -> Result<()> {
        let [heads, rows, columns] = self.state_dimensions();
        let because = match self.v_first {
            true => "states are [N, HV, V, K] with state_v_first",
            false => "states are [N, HV, K, V] without state_v_first",
        };
        check::shape(name, states, &[count, heads, rows, columns], because)
    }

    /// States in the caller's layout, as routes see them: with K before V.
    pub(super) fn keys_first(&self, states: RawView) -> RawView {
        if self.v_first { states.transposed() } else { states }
    }

    /// The last two sizes of states in the caller's layout, for a route that takes `shape`.
    pub(super) fn state_sizes(&self, shape: &Shape) -> [usize; 2] {
        if self.v_first { [shape.value_size, shape.key_size] } else { [shape.key_size, shape.value_size] }
    }

    /// `dt_bias` or its gradient with its channels last, if `shape` pads those, and the last sizes that it then needs.
    pub(super) fn bias_channels<'s>(&self, bias: RawView, shape: &'s Shape) -> (RawView, &'s [usize]) {
        if shape.gate_size() == self.shape.gate_size() {
            return (bias, &[]);
        }
        let rows = if bias.shape().len() == 1 { bias.in_rows_of(self.shape.key_size) } else { bias };
        (rows, std::slice::from_ref(&shape.key_size))
    }

    /// The inputs as a route takes them. `state` is what it needs of the initial state.
    pub(super) fn stage(&self, staging: &mut Staging<'_>, inputs: &Inputs<'_>, state: Need) -> Call {
        self.stage_as(&self.shape, staging, inputs, state, true)
    }

    /// The same for a route that takes larger heads or other dtypes than the caller's.
    #[inline]
    pub(super) fn stage_as(
        &self,
        shape: &Shape,
        staging: &mut Staging<'_>,
        inputs: &Inputs<'_>,
        state: Need,
        reads_values: bool,
    ) -> Call {
        let Shape { batch, tokens, value_heads, key_size, value_size, .. } = *shape;
        let rows = Need::Rows(shape.dtype);
        let [q, k] = [&inputs.q, &inputs.k].map(|view| staging.padded_input(view.raw, rows, &[key_size]));
        let v = match reads_values {
            true => staging.padded_input(inputs.v.raw, rows, &[value_size]),
            false => RawView::dense(
                q.device,
                DevicePtr::NULL,
                TensorSpec::of(shape.dtype, &[batch, tokens, value_heads, value_size]),
            ),
        };
        let dt_bias = inputs.dt_bias.as_ref().map(|view| {
            let (rows, channels) = self.bias_channels(view.raw, shape);
            staging.padded_input(rows, Need::Flat, channels)
        });
        let mut optional = |view: &Option<View<'_>>, need, last: &[usize]| {
            view.as_ref().map(|view| staging.padded_input(view.raw, need, last))
        };
        let (a_log, cu_seqlens) =
            (optional(&inputs.a_log, Need::Flat, &[]), optional(&inputs.cu_seqlens, Need::Flat, &[]));
        let initial_state =
            optional(&inputs.initial_state, state, &self.state_sizes(shape)).map(|state| self.keys_first(state));
        let sizes = [batch, tokens, value_heads, key_size];
        let (gate, rank) = if shape.scalar_gate { (Need::Any, 3) } else { (Need::Rows(shape.gate_dtype), 4) };
        let (g, beta) = (optional(&inputs.g, gate, &sizes[3..rank]), optional(&inputs.beta, Need::Any, &[]));
        let g = g.unwrap_or_else(|| staging.constant(TensorSpec::of(shape.gate_dtype, &sizes[..rank]), 0.0));
        let beta = beta.unwrap_or_else(|| staging.constant(TensorSpec::of(DType::F32, &sizes[..3]), 1.0));
        Call { shape: *shape, rule: self.rule, q, k, v, g, beta, a_log, dt_bias, initial_state, cu_seqlens }
    }
}

/// Returns the four sizes of q, k or v.
fn check_rows(name: &str, view: &View<'_>, largest: usize) -> Result<[usize; 4]> {
    let [batch, tokens, heads, size] = std::array::from_fn(|axis| view.shape()[axis]);
    ensure!(view.dtype() != DType::F64, "{name} has dtype float64: expected bfloat16, float16 or float32");
    ensure!((1..=MAX_HEADS).contains(&heads), "{name} has {heads} heads: expected 1 to {MAX_HEADS}");
    ensure!((1..=largest).contains(&size), "{name} has a head size of {size}: expected 1 to {largest}");
    Ok([batch, tokens, heads, size])
}

fn check_shape(inputs: &Inputs<'_>, options: &Options) -> Result<Shape> {
    let scalar_gate = options.scalar_gate;
    let Inputs { q, k, v, g, beta, cu_seqlens, .. } = inputs;
    let [batch, tokens, key_heads, key_size] = check_rows("q", q, MAX_KEY_SIZE)?;
    check_rows("k", k, MAX_KEY_SIZE)?;
    let [.., value_heads, value_size] = check_rows("v", v, MAX_VALUE_SIZE)?;
    ensure!(
        value_heads.is_multiple_of(key_heads),
        "v has {value_heads} heads, but q and k have {key_heads}: expected a multiple of {key_heads}"
    );
    ensure!(batch * tokens <= MAX_ROWS, "q has {batch} x {tokens} tokens: the limit is 2^30 in all");

    if let Some(g) = g {
        let expected = [batch, tokens, value_heads, key_size];
        if scalar_gate {
            let because = format_args!("v has {value_heads} heads, each with one decay for a token");
            check::shape("g", &g.raw, &expected[..3], because)?;
        } else {
            let because = format_args!("v has {value_heads} heads and k a head size of {key_size}");
            check::shape("g", &g.raw, &expected, because)?;
        }
    }
    if let Some(beta) = beta {
        if beta.shape() == v.shape() {
            let message = "beta has the shape of v, but a beta for each channel is not supported: pass [B, T, HV]";
            return Err(Error::NotImplemented(message.into()));
        }
        let because = format_args!("v has {batch} x {tokens} tokens and {value_heads} heads");
        check::shape("beta", &beta.raw, &[batch, tokens, value_heads], because)?;
    }

    let mut sequences = batch;
    if let Some(offsets) = cu_seqlens {
        let count = offsets.shape()[0];
        ensure!(count > 0, "cu_seqlens is empty: expected N + 1 offsets for N sequences");
        ensure!(batch == 1, "cu_seqlens needs all sequences packed into a batch of 1, but q has a batch of {batch}");
        sequences = count - 1;
    }
    let counted_by = if cu_seqlens.is_some() { "cu_seqlens" } else { "q" };
    ensure!(sequences <= MAX_SEQUENCES, "{counted_by} has {sequences} sequences: the limit is 2^24");
    // Neither need be given, and either may be far larger than what is.
    let [keys, values] = [key_size, value_size].map(|size| size.next_multiple_of(RUN));
    TensorSpec::new(DType::F32, &[sequences, value_heads, keys, values])?;
    TensorSpec::new(DType::F32, &[batch, tokens, value_heads, keys])?;

    let dtype = if q.dtype() == k.dtype() && q.dtype() == v.dtype() { q.dtype() } else { DType::F32 };
    let gate_dtype = match g.as_ref().map_or(dtype, View::dtype) {
        DType::F64 if !scalar_gate => DType::F32,
        given => given,
    };
    let packed = cu_seqlens.is_some();
    let large_beta = if options.use_beta_sigmoid_in_kernel { options.allow_neg_eigval } else { beta.is_some() };
    Ok(Shape {
        batch,
        tokens,
        sequences,
        key_heads,
        value_heads,
        key_size,
        value_size,
        packed,
        dtype,
        gate_dtype,
        scalar_gate,
        large_beta,
        batch_invariant: false,
        brief_tokens: 0,
    })
}

fn check_rule(options: &Options, shape: &Shape) -> Result<Rule> {
    let scale = options.scale.unwrap_or((shape.key_size as f64).sqrt().recip() as f32);
    ensure!(scale.is_finite(), "scale is {scale}: expected a finite number");
    let beta = match (options.use_beta_sigmoid_in_kernel, options.allow_neg_eigval) {
        (false, false) => Beta::Given,
        (true, false) => Beta::Sigmoid,
        (true, true) => Beta::DoubledSigmoid,
        (false, true) => {
            let message = "allow_neg_eigval doubles the fused sigmoid, so it needs use_beta_sigmoid_in_kernel";
            return Err(Error::Value(message.into()));
        }
    };
    let gate = match (options.use_gate_in_kernel, options.lower_bound) {
        (false, _) => Gate::Given,
        (true, None) if shape.scalar_gate => Gate::Unbounded,
        (true, None) => {
            ensure!(
                !options.safe_gate,
                "safe_gate needs a lower_bound in [-5, 0) for the fused gate, but none is given"
            );
            Gate::Unbounded
        }
        (true, Some(bound)) => {
            ensure!(!shape.scalar_gate, "lower_bound is {bound}, but a scalar gate has no bounded form");
            ensure!(bound < 0.0 && bound.is_finite(), "lower_bound is {bound}: expected a finite, negative number");
            ensure!(!options.safe_gate || bound >= -5.0, "safe_gate needs a lower_bound in [-5, 0), but it is {bound}");
            Gate::Bounded(bound)
        }
    };
    Ok(Rule { scale, normalize: options.use_qk_l2norm_in_kernel, gate, beta })
}

fn check_gate_parameters(inputs: &Inputs<'_>, options: &Options, shape: &Shape) -> Result<()> {
    if !options.use_gate_in_kernel {
        let given = [inputs.a_log.is_some(), inputs.dt_bias.is_some(), options.lower_bound.is_some()];
        for (name, is_given) in ["A_log", "dt_bias", "lower_bound"].into_iter().zip(given) {
            ensure!(
                !is_given,
                "{name} belongs to the fused gate: set use_gate_in_kernel, or leave it out if g is the log decay"
            );
        }
        return Ok(());
    }
    let (heads, size) = (shape.value_heads, shape.key_size);
    if shape.scalar_gate {
        ensure!(inputs.g.is_some(), "use_gate_in_kernel needs g, but none is given");
        ensure!(inputs.a_log.is_some(), "use_gate_in_kernel needs A_log, but none is given");
    }
    if let Some(a_log) = &inputs.a_log {
        ensure!(
            a_log.spec().elements() == heads,
            "A_log has shape {:?}, but v has {heads} heads: expected {heads} elements",
            a_log.shape()
        );
    }
    if let Some(dt_bias) = &inputs.dt_bias {
        let (given, flat) = (dt_bias.shape(), heads * size);
        if shape.scalar_gate {
            return check::shape("dt_bias", &dt_bias.raw, &[heads], format_args!("v has {heads} heads"));
        }
        ensure!(
            given == [flat] || given == [heads, size],
            "dt_bias has shape {given:?}, but v has {heads} heads and k a head size of {size}: \
             expected [{flat}] or [{heads}, {size}]"
        );
    }
    Ok(())
}
