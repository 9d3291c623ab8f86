//! The checks of q, k, v and the options, which every pass shares.

use super::call::{Call, ForwardCall, Rule, Shape};
use super::offsets::Packed;
use super::{ForwardOutputs, Inputs, Options, Packing, offsets};
use crate::op::Work;
use crate::op::check::{self, raw};
use crate::op::stage::{Need, Staging};
use crate::tensor::{RawView, Source, copy};
use crate::{DType, Device, Error, Result, Stream, TensorSpec, View, error::ensure};

const MAX_ROWS: usize = 1 << 30;
pub(super) const MAX_SEQUENCES: usize = 1 << 24;
const MAX_HEADS: usize = 1 << 15;
const MAX_HEAD_SIZE: usize = 256;

/// How the caller lays out tokens and heads.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Layout {
    /// `[B, T, H, D]`.
    Batched,
    /// `[N, H, D]`.
    Packed,
    /// `[B, T, H * D]` or `[B, T, H, D]`, for this D.
    Merged(usize),
}

impl Layout {
    /// The same elements as `[B, T, H, D]`, for a tensor that is in this layout.
    pub(super) fn show(self, view: RawView) -> RawView {
        match (self, view.shape(), view.strides()) {
            (Self::Packed, [_, _, _], _) => view.with_unit_dimension(0),
            (Self::Merged(size), &[batch, tokens, width], &[sequence, row, element]) => {
                let spec = TensorSpec::of(view.dtype(), &[batch, tokens, width / size, size]);
                RawView::strided(view.device, view.ptr, spec, &[sequence, row, element * size as i64, element])
                    .expect("the same elements span the same bytes")
            }
            _ => view,
        }
    }

    /// Checks a tensor of queries, keys or values by itself, and returns its B, T, H and D.
    pub(super) fn check(self, name: &str, view: &View<'_>) -> Result<[usize; 4]> {
        let (shape, dtype) = (view.shape(), view.dtype());
        let (rank_fits, expected) = match self {
            Self::Packed => (shape.len() == 3, "three dimensions, [tokens, heads, head size]"),
            _ => (self.show(view.raw).shape().len() == 4, "four dimensions, [batch, tokens, heads, head size]"),
        };
        ensure!(rank_fits, "{name} has shape {shape:?}: expected {expected}");
        let shown = self.show(view.raw);
        let sizes @ [_, _, heads, size] = std::array::from_fn(|axis| shown.shape()[axis]);
        let is_served = matches!(dtype, DType::BF16 | DType::F16 | DType::F32);
        ensure!(is_served, "{name} has dtype {dtype}: expected bfloat16, float16 or float32");
        check_heads(name, heads, size)?;
        Ok(sizes)
    }
}

pub(super) fn check_heads(name: &str, heads: usize, size: usize) -> Result<()> {
    ensure!((1..=MAX_HEADS).contains(&heads), "{name} has {heads} heads: expected 1 to {MAX_HEADS}");
    if size > 0 && size.is_multiple_of(8) && size <= MAX_HEAD_SIZE {
        return Ok(());
    }
    let message = format!("{name} has a head size of {size}: expected a multiple of 8 from 8 to {MAX_HEAD_SIZE}");
    Err(if size == 0 { Error::Value(message) } else { Error::NotImplemented(message) })
}

pub(super) fn check_rows(name: &str, batch: usize, tokens: usize) -> Result<()> {
    ensure!(batch * tokens <= MAX_ROWS, "{name} has {batch} x {tokens} tokens: the limit is 2^30 in all");
    Ok(())
}

/// Checks that q, and keys and values of these names, fit together. The batch of the keys is left to the caller, and is
/// returned beside a shape that takes them as whole sequences.
pub(super) fn check_shape(layout: Layout, q: &View<'_>, kv: [(&str, &View<'_>); 2]) -> Result<(Shape, usize)> {
    let [(k_name, k), (v_name, v)] = kv;
    let [batch, queries, heads, key_size] = layout.check("q", q)?;
    let [key_batch, keys, key_heads, size] = layout.check(k_name, k)?;
    let [value_rows @ .., value_size] = layout.check(v_name, v)?;
    let dtype = q.dtype();
    for (name, view) in kv {
        ensure!(view.dtype() == dtype, "{name} has dtype {}, but q has {dtype}: expected the same", view.dtype());
    }
    ensure!(size == key_size, "{k_name} has a head size of {size}, but q has {key_size}: expected the same");
    ensure!(
        heads.is_multiple_of(key_heads),
        "{k_name} has {key_heads} heads, but q has {heads}: expected a divisor of {heads}"
    );
    ensure!(
        value_rows == [key_batch, keys, key_heads],
        "{v_name} has shape {:?}, but {k_name} has {:?}: expected only the head size to differ",
        v.shape(),
        k.shape()
    );
    check_rows("q", batch, queries)?;
    ensure!(batch <= MAX_SEQUENCES, "q has {batch} sequences: the limit is 2^24");
    // The output may be far larger than any input.
    TensorSpec::new(DType::F32, &[batch, queries, heads, value_size])?;
    let (sequences, max_queries, max_keys, packed) = (batch, queries, keys, layout == Layout::Packed);
    let shape = Shape {
        batch,
        sequences,
        queries,
        keys,
        max_queries,
        max_keys,
        heads,
        key_heads,
        key_size,
        value_size,
        packed,
        dtype,
    };
    Ok((shape, key_batch))
}

/// Sizes and options that passed their checks, and the results that follow from them.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Problem {
    pub layout: Layout,
    pub shape: Shape,
    pub rule: Rule,
    pub o_spec: TensorSpec,
    pub deterministic: bool,
    /// Whether no query can see a key.
    pub is_empty: bool,
}

impl Problem {
    /// For a call without a cache.
    pub(super) fn check(layout: Layout, inputs: &Inputs<'_>, options: &Options) -> Result<Self> {
        let (mut shape, key_batch) = check_shape(layout, &inputs.q, [("k", &inputs.k), ("v", &inputs.v)])?;
        ensure!(key_batch == shape.batch, "k has a batch of {key_batch}, but q has {}: expected the same", shape.batch);
        check_rows("k", key_batch, shape.keys)?;
        if let Some(packing) = &inputs.packing {
            let Packing { cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k } = packing;
            shape.sequences = offsets::check_on_host(0, cu_seqlens_q, shape.queries, *max_seqlen_q)?;
            check::shape("cu_seqlens_k", &cu_seqlens_k.raw, cu_seqlens_q.shape(), "it must match cu_seqlens_q")?;
            offsets::check_on_host(1, cu_seqlens_k, shape.keys, *max_seqlen_k)?;
            shape.max_queries = shape.queries.min(*max_seqlen_q);
            shape.max_keys = shape.keys.min(*max_seqlen_k);
        }
        Self::new(layout, shape, &inputs.q, options)
    }

    pub(super) fn new(layout: Layout, shape: Shape, q: &View<'_>, options: &Options) -> Result<Self> {
        let scale = options.softmax_scale.unwrap_or((shape.key_size as f64).sqrt().recip() as f32);
        ensure!(scale.is_finite(), "softmax_scale is {scale}: expected a finite number");
        if let Some(softcap) = options.softcap {
            ensure!(softcap > 0.0 && softcap.is_normal(), "softcap is {softcap:?}: expected a finite, positive number");
        }
        let hiding = |side: Option<usize>, length: usize| side.filter(|&side| side < length.saturating_sub(1));
        let (left, right) = (options.window_left, if options.causal { Some(0) } else { options.window_right });
        let longest = |side: Option<usize>, bound, rows: usize| match side {
            Some(side) if hiding(Some(side), bound).is_none() => rows.min(side.saturating_add(1)),
            _ => rows,
        };
        let rule = Rule {
            scale,
            softcap: options.softcap,
            left: hiding(left, shape.max_keys),
            right: hiding(right, shape.max_queries),
            longest: [longest(right, shape.max_queries, shape.queries), longest(left, shape.max_keys, shape.keys)],
        };
        let o_spec = match layout {
            Layout::Batched => {
                TensorSpec::of(shape.dtype, &[shape.batch, shape.queries, shape.heads, shape.value_size])
            }
            Layout::Packed => TensorSpec::of(shape.dtype, &[shape.queries, shape.heads, shape.value_size]),
            Layout::Merged(_) => q.spec(),
        };
        // The bounds on the lengths have been checked only on the CPU.
        let is_empty = [shape.sequences, shape.queries, shape.keys].contains(&0)
            || q.device() == Device::Cpu && [shape.max_queries, shape.max_keys].contains(&0);
        Ok(Self { layout, shape, rule, o_spec, deterministic: options.deterministic, is_empty })
    }

    /// What keeps any pass from the tuned kernels, which take each row's maximum before they scale it.
    pub(super) fn why_untuned(&self) -> Option<&'static str> {
        (self.rule.scale < f32::MIN_POSITIVE).then_some("the tuned kernels need a positive softmax_scale")
    }

    pub(super) fn lse_spec(&self) -> TensorSpec {
        let Shape { batch, heads, queries, packed, .. } = self.shape;
        TensorSpec::of(DType::F32, &[batch, heads, queries][usize::from(packed)..])
    }

    /// A dense log-sum-exp as `[B, H, Tq]`.
    pub(super) fn show_lse(&self, lse: RawView) -> RawView {
        let Shape { batch, heads, queries, .. } = self.shape;
        RawView::dense(lse.device, lse.ptr, TensorSpec::of(DType::F32, &[batch, heads, queries]))
    }

    /// The result of this name.
    pub(super) fn spec(&self, name: &str) -> TensorSpec {
        if name == "lse" { self.lse_spec() } else { self.o_spec }
    }

    /// The pass of a call that `is_empty`: it fills each result with its value. `inputs` may have offsets to check.
    ///
    /// # Safety
    /// The results passed their checks for this stream, and overlap nothing.
    pub(super) unsafe fn fill(
        &self,
        stream: &Stream,
        inputs: Option<&Inputs<'_>>,
        results: [(Option<&RawView>, f32); 3],
        work: Work<'_>,
    ) -> Result<()> {
        let checked = inputs.filter(|_| self.shape.packed && stream.device() != Device::Cpu);
        let describe = |staging: &mut Staging<'_>| Packed {
            shape: &self.shape,
            rule: &self.rule,
            offsets: checked.map_or([None; 2], |inputs| stage_offsets(staging, inputs)),
            results: results
                .map(|(view, _)| view.map(|&view| checked.map_or(view, |_| staging.output(view, Need::Flat)))),
        };
        // SAFETY: the caller's promise, and what the check reads and writes is staged.
        unsafe {
            work.run(describe, |packed| {
                for (view, (_, value)) in packed.results.into_iter().zip(results) {
                    view.map_or(Ok(()), |view| copy(stream, Source::Constant(value), view))?;
                }
                packed.check(stream)
            })
        }
    }

    /// A tensor like q, k, v or o, as a route reads it.
    pub(super) fn stage_rows(&self, staging: &mut Staging<'_>, view: &View<'_>) -> RawView {
        staging.input(self.layout.show(view.raw), Need::Rows(self.shape.dtype))
    }

    pub(super) fn stage_inputs(&self, staging: &mut Staging<'_>, inputs: &Inputs<'_>) -> Call {
        let [q, k, v] = [&inputs.q, &inputs.k, &inputs.v].map(|view| self.stage_rows(staging, view));
        let [cu_seqlens_q, cu_seqlens_k] = stage_offsets(staging, inputs);
        Call { shape: self.shape, rule: self.rule, q, k, v, cu_seqlens_q, cu_seqlens_k }
    }

    /// `bytes` is the route's own workspace.
    pub(super) fn stage_outputs(
        &self,
        staging: &mut Staging<'_>,
        outputs: &ForwardOutputs<'_>,
        bytes: usize,
    ) -> ForwardCall {
        ForwardCall {
            o: staging.output(self.layout.show(outputs.o.raw), Need::Dense(self.shape.dtype)),
            lse: raw(&outputs.lse).map(|lse| self.show_lse(staging.output(*lse, Need::Flat))),
            workspace: staging.reserve(bytes),
        }
    }
}

/// The results of queries that see no key.
pub(super) fn blind<'a>(outputs: &'a ForwardOutputs<'_>) -> [(Option<&'a RawView>, f32); 3] {
    [(Some(&outputs.o.raw), 0.0), (raw(&outputs.lse), f32::INFINITY), (None, 0.0)]
}

fn stage_offsets(staging: &mut Staging<'_>, inputs: &Inputs<'_>) -> [Option<RawView>; 2] {
    let Some(Packing { cu_seqlens_q, cu_seqlens_k, .. }) = &inputs.packing else { return [None; 2] };
    [cu_seqlens_q, cu_seqlens_k].map(|offsets| Some(staging.input(offsets.raw, Need::Flat)))
}
