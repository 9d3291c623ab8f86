//! Softmax attention over cached keys.

use super::Mix;
use crate::decoder::shaping::{Positions, Shaper};
use crate::decoder::{CacheKind, Input, Linear, Norm, Pass, Rotary, Segment, Setting, checks};
use crate::device::Launch;
use crate::kernels::decoder::ROW_THREADS;
use crate::kernels::decoder::attention::*;
use crate::kernels::*;
use crate::ops::attention::{CachePlan, CacheSeqlens, ForwardOutputs, Inputs, KvCache, Options, Packing, Plan};
use crate::ops::layer::Activation;
use crate::ops::params::token_rows;
use crate::tensor::RawView;
use crate::{DType, DeviceProperties, DevicePtr, Result, Route, TensorSpec, View, ViewMut, error::ensure};

/// From this many tokens on, a GPU is better served by the kernel for training than by the one that splits the keys.
pub(crate) const MANY_TOKENS: usize = 256;

/// Causal attention with H query heads and Hk key heads of size D. The numbers of heads follow from the weights.
///
/// Its caches are `keys` and `values`, each `[Hk, D]` for a token, in the model's dtype.
#[derive(Debug, Clone, Copy)]
pub struct Attention<'a> {
    /// `[H D, E]`, or `[2 H D, E]` if it is gated.
    pub q: Linear<'a>,
    /// `[Hk D, E]`.
    pub k: Linear<'a>,
    /// `[Hk D, E]`.
    pub v: Linear<'a>,
    /// `[E, H D]`.
    pub o: Linear<'a>,
    /// D, a multiple of 8 up to 256.
    pub head_dim: usize,
    /// Whether each head of `q` is followed by a gate, whose sigmoid multiplies that head's output.
    pub gated: bool,
    /// Over each query, before the rotation.
    pub q_norm: Option<Norm<'a>>,
    /// Likewise over each key.
    pub k_norm: Option<Norm<'a>>,
    /// Without it, attention knows no positions.
    pub rotary: Option<Rotary<'a>>,
    /// Multiplies the scores. `None` means `D^-0.5`.
    pub scale: Option<f32>,
}

impl Mix for Attention<'_> {
    fn check(&self, model: &Setting) -> Result<()> {
        checks::head_size("head_dim", self.head_dim)?;
        ensure!(
            self.scale().is_finite() && self.scale() > 0.0,
            "scale is {}: expected a positive number",
            self.scale()
        );
        let shaper = self.shaper();
        self.q.check("q", model, shaper.heads * shaper.query_pitch(), model.hidden)?;
        self.k.check("k", model, shaper.key_heads * shaper.size, model.hidden)?;
        self.v.check("v", model, self.k.rows(), model.hidden)?;
        self.o.check("o", model, model.hidden, shaper.heads * shaper.size)?;
        shaper.check(model)
    }

    fn caches(&self, dtype: DType) -> Vec<(&'static str, CacheKind, TensorSpec)> {
        let spec = TensorSpec::of(dtype, &[self.shaper().key_heads, self.head_dim]);
        vec![("keys", CacheKind::Keys, spec), ("values", CacheKind::Keys, spec)]
    }

    unsafe fn run(&self, pass: &mut Pass<'_>, norm: &Norm<'_>, caches: &[RawView]) -> Result<()> {
        let caches = [caches[0], caches[1]];
        // SAFETY: the caller's promises.
        unsafe {
            let projected = pass.project(Input::Stream(norm), [&self.q, &self.k, &self.v])?;
            let mixed = match pass.stream.properties() {
                Some(gpu) if pass.segments.is_none() && pass.dtype != DType::F32 && !pass.is_invariant() => {
                    self.fused(pass, gpu, projected, caches)
                }
                _ if pass.segments.is_none() && pass.route == Route::Hopper && self.shaper().has_teams() => {
                    self.around(pass, projected, caches)
                }
                _ => self.composed(pass, projected, caches),
            }?;
            pass.add(mixed, &self.o)
        }
    }
}

impl Attention<'_> {
    fn shaper(&self) -> Shaper<'_> {
        let (size, gated) = (self.head_dim, self.gated);
        let (heads, key_heads) = (self.q.rows().div_ceil(size << usize::from(gated)), self.k.rows().div_ceil(size));
        Shaper { norms: [self.q_norm, self.k_norm], rotary: self.rotary, heads, key_heads, size, gated }
    }

    fn scale(&self) -> f32 {
        self.scale.unwrap_or((self.head_dim as f64).powf(-0.5) as f32)
    }

    /// A step in two launches.
    unsafe fn fused(
        &self,
        pass: &mut Pass<'_>,
        gpu: &DeviceProperties,
        [q, k, v]: [RawView; 3],
        [keys, values]: [RawView; 2],
    ) -> Result<RawView> {
        let (shaper, rows, threads) = (self.shaper(), pass.tokens, ATTEND_THREADS as usize);
        let Shaper { heads, key_heads, size, .. } = shaper;
        let (kernels, padded) = match size {
            ..=64 => ([&DECODER_ATTEND_64, &DECODER_HOPPER_ATTEND_64], 64),
            65..=128 => ([&DECODER_ATTEND_128, &DECODER_HOPPER_ATTEND_128], 128),
            _ => ([&DECODER_ATTEND_256, &DECODER_HOPPER_ATTEND_256], 256),
        };
        let (bundles, round) =
            (key_heads * (heads / key_heads).div_ceil(ATTEND_HEADS as usize), threads / 32 * WARP_KEYS as usize);
        // A small batch fills each multiprocessor twice. In a large one, more and shorter blocks even out the end.
        let waves = if rows > 32 { 6 } else { 2 };
        let filling = waves * gpu.multiprocessors * (256 / padded).min(2) / (rows * bundles);
        let splits = filling.min(pass.batch.capacity.div_ceil(round)).clamp(1, MOST_PARTS as usize - 1);
        let [sums, statistics] =
            [size, 2].map(|width| pass.take(TensorSpec::of(DType::F32, &[rows, heads, splits + 1, width])).ptr);
        let (parts, out) = (Parts { sums, statistics, count: splits as i32 + 1 }, pass.rows(heads * size));
        let params = AttendStepParams {
            rows: pass.batch.describe(),
            shaping: shaper.describe(pass.dtype),
            q: q.ptr,
            k: k.ptr,
            v: v.ptr,
            keys: token_rows(&keys),
            values: token_rows(&values),
            parts,
            scale: self.scale(),
        };
        let shared_bytes = ATTEND_HEADER_BYTES as usize + 2 * round * padded * pass.dtype.size();
        let gates = if self.gated { q.ptr } else { DevicePtr::NULL };
        let join = JoinParams {
            slots: pass.batch.slots.ptr,
            parts,
            gates,
            out: out.ptr,
            shift: (splits + 1).next_power_of_two().ilog2() as i32,
            heads: heads as i32,
            size: size as i32,
            dtype: pass.dtype.tag(),
        };
        // SAFETY: the caller's promises, and the batch's indices are checked.
        unsafe {
            pass.launch(
                kernels,
                Launch { grid: [bundles, splits, rows], block: [threads, 1, 1], shared_bytes },
                &params,
            )?;
            let (lanes, threads) = ((heads * size / 4) << join.shift, JOIN_THREADS as usize);
            let launch = Launch { grid: [lanes.div_ceil(threads), rows, 1], block: [threads, 1, 1], shared_bytes: 0 };
            pass.launch([&DECODER_JOIN, &DECODER_HOPPER_JOIN], launch, &join)?;
        }
        Ok(out)
    }

    /// A batch-invariant step: the public attention, and a launch on either side.
    unsafe fn around(&self, pass: &mut Pass<'_>, projected: [RawView; 3], caches: [RawView; 2]) -> Result<RawView> {
        let (shaper, rows, threads) = (self.shaper(), pass.tokens, ROW_THREADS as usize);
        let Shaper { heads, key_heads, size, .. } = shaper;
        let [q, out] = [0; 2].map(|_| pass.take(TensorSpec::of(pass.dtype, &[rows, heads, size])));
        let append = AppendParams {
            rows: pass.batch.describe(),
            shaping: shaper.describe(pass.dtype),
            inputs: projected.map(|view| view.ptr),
            q: q.ptr,
            pools: caches.each_ref().map(token_rows),
        };
        let count = out.spec().elements();
        let gate = OutputGateParams { gates: projected[0].ptr, out: out.ptr, count: count as i64, size: size as i32 };
        let parts = ((heads + 2 * key_heads) * size / 16).div_ceil(threads);
        let launch = Launch { grid: [parts, rows, 1], block: [threads, 1, 1], shared_bytes: TABLE_BYTES as usize };
        // SAFETY: the caller's promises, and the batch's indices are checked.
        unsafe {
            pass.launch([&DECODER_HOPPER_APPEND; 2], launch, &append)?;
            attend_rows(pass, q, caches, out, &causal(pass, self.scale))?;
            if self.gated {
                pass.launch([&DECODER_HOPPER_GATE; 2], Launch::linear(count.div_ceil(8 * threads), threads, 0), &gate)?;
            }
        }
        Ok(out.reshaped(&[rows, heads * size]))
    }

    /// Any pass, around the public operations.
    unsafe fn composed(
        &self,
        pass: &mut Pass<'_>,
        [raw_q, raw_k, v]: [RawView; 3],
        caches: [RawView; 2],
    ) -> Result<RawView> {
        let (shaper, tokens, size) = (self.shaper(), pass.tokens, self.head_dim);
        let [q, k, out] = [shaper.heads, shaper.key_heads, shaper.heads]
            .map(|heads| pass.take(TensorSpec::of(pass.dtype, &[tokens, heads, size])));
        let v = v.reshaped(k.shape());
        // SAFETY: the caller's promises.
        unsafe {
            match pass.is_invariant() {
                true => shaper.run_as_trained(pass, [raw_q, raw_k], [q, k]),
                false => shaper.run(pass, Positions::Each(pass.batch.positions), [raw_q, raw_k], [q, k]),
            }?;
            attend(pass, [q, k, v, out], caches, self.scale)?;
            if !self.gated {
                return Ok(out.reshaped(&[tokens, shaper.heads * size]));
            }
            let gates = raw_q.reshaped(&[tokens, shaper.heads, 2 * size]).narrowed(2, size..2 * size);
            pass.glu(Activation::Sigmoid, gates, Some(out), q)?;
        }
        Ok(q.reshaped(&[tokens, shaper.heads * size]))
    }
}

fn causal(pass: &Pass<'_>, scale: Option<f32>) -> Options {
    Options { softmax_scale: scale, route: pass.forced, ..Options::causal() }
}

/// Appends k and v to the caches, and attends. All four are `[T, heads, size]`.
pub(super) unsafe fn attend(
    pass: &mut Pass<'_>,
    all @ [q, k, v, out]: [RawView; 4],
    caches: [RawView; 2],
    scale: Option<f32>,
) -> Result<()> {
    let options = causal(pass, scale);
    // SAFETY: the caller's promises.
    unsafe {
        pass.store_keys(k, caches[0])?;
        pass.store_keys(v, caches[1])?;
        match pass.segments {
            Some(segments) => attend_segments(pass, segments, all, caches, &options),
            None => attend_rows(pass, q, caches, out, &options),
        }
    }
}

fn over_cache(pass: &mut Pass<'_>, q: RawView, cache: KvCache<'_>, out: RawView, options: &Options) -> Result<()> {
    let (mut plan, mut outputs) =
        (CachePlan::new(pass.stream, View::new(q), cache, options)?, ForwardOutputs::new(ViewMut::new(out), None));
    pass.lend(plan.workspace_bytes(&outputs)?, |workspace| plan.run(&mut outputs, workspace))
}

fn over_keys(pass: &mut Pass<'_>, inputs: &Inputs<'_>, out: RawView, options: &Options) -> Result<()> {
    let (plan, mut outputs) = (Plan::new(pass.stream, inputs, options)?, ForwardOutputs::new(ViewMut::new(out), None));
    pass.lend(plan.forward_workspace_bytes(&outputs)?, |workspace| plan.forward(&mut outputs, workspace))
}

unsafe fn attend_rows(
    pass: &mut Pass<'_>,
    q: RawView,
    [keys, values]: [RawView; 2],
    out: RawView,
    options: &Options,
) -> Result<()> {
    let (batch, mut cache) = (pass.batch, KvCache::read(View::new(keys), View::new(values)));
    cache.seqlens = Some(CacheSeqlens::Given(View::new(batch.ends)));
    cache.block_table = batch.table.map(|table| View::new(table.narrowed(0, 0..batch.count)));
    cache.leftpad = batch.table.is_none().then(|| View::new(batch.starts));
    over_cache(pass, q.with_unit_dimension(1), cache, out.with_unit_dimension(1), options)
}

/// Segments without a past see only the pass's own keys, so one packed call serves them. Each of the others then takes
/// a call over its cache, which already holds the new keys.
unsafe fn attend_segments(
    pass: &mut Pass<'_>,
    segments: &[Segment<'_>],
    [q, k, v, out]: [RawView; 4],
    caches: [RawView; 2],
    options: &Options,
) -> Result<()> {
    let batch = pass.batch;
    if let Some(offsets) = batch.offsets.map(View::new).filter(|_| segments.iter().any(|segment| segment.past == 0)) {
        let longest = segments.iter().map(|segment| segment.ids.len()).max().unwrap_or(0);
        let inputs =
            Inputs::packed(View::new(q), View::new(k), View::new(v), Packing::new(offsets, offsets, longest, longest));
        over_keys(pass, &inputs, out, options)?;
    }
    let mut first = 0;
    for &Segment { ids, past, row, .. } in segments {
        let [q, out] = [q, out].map(|view| view.narrowed(0, first..first + ids.len()).with_unit_dimension(0));
        let (end, own) = (past + ids.len(), |view: RawView| view.narrowed(0, row..row + 1));
        first += ids.len();
        if past == 0 {
            continue;
        }
        let [keys, values] =
            caches.map(|pool| View::new(if batch.table.is_some() { pool } else { own(pool).narrowed(1, 0..end) }));
        if batch.table.is_none() && ids.len() >= MANY_TOKENS && pass.route != Route::Cpu {
            over_keys(pass, &Inputs::new(View::new(q), keys, values), out, options)?;
            continue;
        }
        let mut cache = KvCache::read(keys, values);
        (cache.seqlens, cache.block_table) = (Some(CacheSeqlens::Each(end)), batch.table.map(own).map(View::new));
        over_cache(pass, q, cache, out, options)?;
    }
    Ok(())
}
