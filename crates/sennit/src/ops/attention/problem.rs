//! The checks of q, k, v and the options, which every pass shares.

use super::call::{Call, ForwardCall, Rule, Shape};
use super::offsets::Packed;
use super::terms::Terms;
use super::{ForwardOutputs, Inputs, Options, Packing, offsets};
use crate::op::Work;
use crate::op::check::raw;
use crate::op::stage::{Need, Staging};
use crate::tensor::{RawView, Source, copy};
use crate::{DType, Device, Error, Result, Stream, TensorSpec, View, error::ensure};

const MAX_ROWS: usize = 1 << 30;
pub(super) const MAX_SEQUENCES: usize = 1 << 24;
const MAX_HEADS: usize = 1 << 15;
const MAX_HEAD_SIZE: usize = 512;
/// A GPU reads heads in pieces of this many numbers.
pub(super) const HEAD_PIECE: usize = 8;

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
        let shape = view.shape();
        let (rank_fits, expected) = match self {
            Self::Packed => (shape.len() == 3, "three dimensions, [tokens, heads, head size]"),
            _ => (self.show(view.raw).shape().len() == 4, "four dimensions, [batch, tokens, heads, head size]"),
        };
        ensure!(rank_fits, "{name} has shape {shape:?}: expected {expected}");
        let shown = self.show(view.raw);
        let sizes @ [_, _, heads, size] = std::array::from_fn(|axis| shown.shape()[axis]);
        check_dtype(name, view)?;
        check_heads(name, heads, size)?;
        Ok(sizes)
    }
}

pub(super) fn check_dtype(name: &str, view: &View<'_>) -> Result<()> {
    let dtype = view.dtype();
    let is_served = matches!(dtype, DType::BF16 | DType::F16 | DType::F32);
    ensure!(is_served, "{name} has dtype {dtype}: expected bfloat16, float16 or float32");
    Ok(())
}

pub(super) fn check_heads(name: &str, heads: usize, size: usize) -> Result<()> {
    ensure!((1..=MAX_HEADS).contains(&heads), "{name} has {heads} heads: expected 1 to {MAX_HEADS}");
    if (1..=MAX_HEAD_SIZE).contains(&size) {
        return Ok(());
    }
    let message = format!("{name} has a head size of {size}: expected 1 to {MAX_HEAD_SIZE}");
    Err(if size == 0 { Error::Value(message) } else { Error::NotImplemented(message) })
}

pub(super) fn check_rows(name: &str, batch: usize, tokens: usize) -> Result<()> {
    ensure!(batch * tokens <= MAX_ROWS, "{name} has {batch} x {tokens} tokens: the limit is 2^30 in all");
    Ok(())
}

/// Checks that q, and keys and values of these names, fit together. The batch of the keys is left to the caller, and is
/// returned beside a shape that takes them as whole sequences.
pub(super) fn check_shape(
    [layout, of_keys]: [Layout; 2],
    q: &View<'_>,
    kv: [(&str, &View<'_>); 2],
) -> Result<(Shape, usize)> {
    let [(k_name, k), (v_name, v)] = kv;
    let [batch, queries, heads, key_size] = layout.check("q", q)?;
    let [key_batch, keys, key_heads, size] = of_keys.check(k_name, k)?;
    let [value_rows @ .., value_size] = of_keys.check(v_name, v)?;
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
    // The output, or a padded tensor, may be far larger than any input.
    let largest = key_size.max(value_size).next_multiple_of(HEAD_PIECE);
    TensorSpec::new(DType::F32, &[batch, queries, heads, largest])?;
    TensorSpec::new(dtype, &[key_batch, keys, key_heads, largest])?;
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
        biased: false,
        drops: false,
        invariant: false,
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
    pub(super) fn check(stream: &Stream, layout: Layout, inputs: &Inputs<'_>, options: &Options) -> Result<Self> {
        let (mut shape, key_batch) = check_shape([layout; 2], &inputs.q, [("k", &inputs.k), ("v", &inputs.v)])?;
        ensure!(key_batch == shape.batch, "k has a batch of {key_batch}, but q has {}: expected the same", shape.batch);
        check_rows("k", key_batch, shape.keys)?;
        if let Some(packing) = &inputs.packing {
            shape.sequences = offsets::check_on_host(packing, [shape.queries, shape.keys])?;
            shape.max_queries = shape.queries.min(packing.max_seqlen_q);
            shape.max_keys = shape.keys.min(packing.max_seqlen_k);
        }
        shape.invariant = stream.is_batch_invariant();
        Self::new(layout, shape, &inputs.q, &inputs.terms(), options)
    }

    pub(super) fn new(
        layout: Layout,
        mut shape: Shape,
        q: &View<'_>,
        terms: &Terms<'_>,
        options: &Options,
    ) -> Result<Self> {
        terms.check(&mut shape, options.dropout_p)?;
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
            dropout: options.dropout_p,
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
        if q.device() != Device::Cpu {
            // Over so few features, the rounding of 16-bit weights would not average out in dq. The heads are copied anyway.
            shape.dtype = if shape.key_size < HEAD_PIECE { DType::F32 } else { shape.dtype };
            [shape.key_size, shape.value_size] =
                [shape.key_size, shape.value_size].map(|size| size.next_multiple_of(HEAD_PIECE));
        }
        Ok(Self { layout, shape, rule, o_spec, deterministic: options.deterministic, is_empty })
    }

    /// Whether the hopper route runs the portable kernels, which are the best that we have for this call.
    pub(super) fn needs_portable_kernels(&self) -> bool {
        self.shape.is_wide() || self.shape.biased || self.shape.drops || self.shape.dtype != self.o_spec.dtype()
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

    /// The pass of a call that `is_empty`: it fills each result from its source, and `zeroed` with 0. `inputs` may have offsets to check.
    ///
    /// # Safety
    /// The results passed their checks for this stream, and overlap nothing.
    pub(super) unsafe fn fill(
        &self,
        stream: &Stream,
        inputs: Option<&Inputs<'_>>,
        results: [(Option<&RawView>, Source); 3],
        zeroed: Option<&RawView>,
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
                for (view, (_, source)) in packed.results.into_iter().zip(results) {
                    view.map_or(Ok(()), |view| copy(stream, source, view))?;
                }
                zeroed.map_or(Ok(()), |&view| copy(stream, Source::ZERO, view))?;
                packed.check(stream)
            })
        }
    }

    /// The results of queries that see no key.
    pub(super) fn blind<'a>(
        &self,
        outputs: &'a ForwardOutputs<'_>,
        sinks: Option<&RawView>,
    ) -> [(Option<&'a RawView>, Source); 3] {
        let lse = sinks.map_or(Source::Constant(f32::INFINITY), |sinks| {
            let (spec, strides) = (self.lse_spec().with_dtype(sinks.dtype()), [0, sinks.strides()[0], 0]);
            let spread = RawView::strided(sinks.device, sinks.ptr, spec, &strides[usize::from(self.shape.packed)..]);
            Source::View(spread.expect("it spans the sinks' bytes"))
        });
        [(Some(&outputs.o.raw), Source::ZERO), (raw(&outputs.lse), lse), (None, Source::ZERO)]
    }

    /// A tensor like q, k, v or o, as a route reads it.
    pub(super) fn stage_rows(&self, staging: &mut Staging<'_>, view: &View<'_>) -> RawView {
        let shown = self.layout.show(view.raw);
        staging.padded_input(shown, Need::Rows(self.shape.dtype), &[padded_size(&shown)])
    }

    /// The same as a route writes it.
    pub(super) fn stage_result(&self, staging: &mut Staging<'_>, view: RawView) -> RawView {
        let shown = self.layout.show(view);
        staging.padded_output(shown, Need::Dense(self.shape.dtype), &[padded_size(&shown)])
    }

    /// A call without offsets and terms.
    pub(super) fn call(&self, [q, k, v]: [RawView; 3]) -> Call {
        let Self { shape, rule, .. } = *self;
        Call { shape, rule, q, k, v, cu_seqlens_q: None, cu_seqlens_k: None, sinks: None, slopes: None, seed: None }
    }

    pub(super) fn stage_inputs(&self, staging: &mut Staging<'_>, inputs: &Inputs<'_>) -> Call {
        let mut call = self.call([&inputs.q, &inputs.k, &inputs.v].map(|view| self.stage_rows(staging, view)));
        [call.cu_seqlens_q, call.cu_seqlens_k] = stage_offsets(staging, inputs);
        inputs.terms().stage(staging, &mut call);
        call
    }

    /// `bytes` is the route's own workspace.
    pub(super) fn stage_outputs(
        &self,
        staging: &mut Staging<'_>,
        outputs: &ForwardOutputs<'_>,
        bytes: usize,
    ) -> ForwardCall {
        ForwardCall {
            o: self.stage_result(staging, outputs.o.raw),
            lse: raw(&outputs.lse).map(|lse| self.show_lse(staging.output(*lse, Need::Flat))),
            workspace: staging.reserve(bytes),
        }
    }
}

/// The head size at which a route takes `[B, T, H, D]`.
fn padded_size(view: &RawView) -> usize {
    view.shape()[3].next_multiple_of(if view.device == Device::Cpu { 1 } else { HEAD_PIECE })
}

fn stage_offsets(staging: &mut Staging<'_>, inputs: &Inputs<'_>) -> [Option<RawView>; 2] {
    let Some(Packing { cu_seqlens_q, cu_seqlens_k, .. }) = &inputs.packing else { return [None; 2] };
    [cu_seqlens_q, cu_seqlens_k].map(|offsets| Some(staging.input(offsets.raw, Need::Flat)))
}
