//! The portable route: kernels for every GPU from sm_80 on.

mod backward;
mod forward;
mod tiling;

pub(super) use backward::{backward, backward_workspace_bytes, find_statistics, statistics_bytes};
pub(super) use forward::{Forward, Splits, has_few_rows, is_decode};

use super::call::{Call, ForwardCall, Rule, Shape};
use crate::error::ensure;
use crate::kernels::attention::cache::CacheSlots;
use crate::kernels::attention::portable::{PortableAttention, SHAPE_CAPPED, SHAPE_PLAIN, SHAPE_SCALED, UNBOUNDED};
use crate::ops::params::{dense_array, token_rows};
use crate::tensor::RawView;
use crate::{DType, DeviceProperties, Result, Stream};

/// The kernels count a group's query rows, and their own blocks, in 32 bits.
pub(super) fn check_limits(shape: &Shape) -> Result<()> {
    let Shape { batch, queries, heads, key_heads, sequences, .. } = *shape;
    ensure!(
        batch * queries * heads <= 1 << 30,
        "q has {} tokens of {heads} heads: the limit on a GPU is 2^30 rows in all",
        batch * queries
    );
    ensure!(
        sequences * key_heads <= 1 << 30,
        "there are {sequences} sequences of {key_heads} key heads: the limit on a GPU is 2^30 in all"
    );
    Ok(())
}

/// How q.k becomes a score in units of log 2, as `params.cuh` describes it: (shaping, inner, outer).
fn shaping(rule: &Rule, dtype: DType) -> (i32, f32, f32) {
    let scale = rule.scale * std::f32::consts::LOG2_E;
    match rule.softcap {
        // Beyond these bounds a cap acts no differently, and the factors would overflow.
        Some(cap) => {
            let cap = cap.clamp(1e-20, 1e20);
            (SHAPE_CAPPED, rule.scale / cap, cap * std::f32::consts::LOG2_E)
        }
        None if dtype != DType::F32 && scale > 1e-20 => (SHAPE_PLAIN, 1.0, scale),
        None => (SHAPE_SCALED, scale, 1.0),
    }
}

fn problem(call: &Call) -> PortableAttention {
    let shape = &call.shape;
    let (shaping, inner, outer) = shaping(&call.rule, shape.dtype);
    let side = |side: Option<usize>| side.map_or(UNBOUNDED, |side| side as i32);
    PortableAttention {
        q: token_rows(&call.q),
        k: token_rows(&call.k),
        v: token_rows(&call.v),
        query_offsets: RawView::ptr_or_null(&call.cu_seqlens_q),
        key_offsets: RawView::ptr_or_null(&call.cu_seqlens_k),
        sequences: shape.sequences as i32,
        queries: shape.queries as i32,
        keys: shape.keys as i32,
        key_heads: shape.key_heads as i32,
        group: shape.group() as i32,
        key_size: shape.key_size as i32,
        value_size: shape.value_size as i32,
        left: side(call.rule.left),
        right: side(call.rule.right),
        shaping,
        inner,
        outer,
        slopes: RawView::ptr_or_null(&call.slopes),
        slope_stride: call.slopes.filter(|slopes| slopes.shape().len() == 2).map_or(0, |_| shape.heads as i32),
        slope_scale: -std::f32::consts::LOG2_E / outer,
        seed: dense_array(&call.seed),
        dropped_below: call.rule.dropped_below(),
        kept_scale: call.rule.kept_scale(),
    }
}

/// Only a decode step splits its keys, so that in training a row's bits do not depend on the size of the batch.
fn plan_forward(shape: &Shape, gpu: &DeviceProperties) -> Forward {
    Forward::new(shape, gpu, shape.keys, if has_few_rows(shape) { Splits::Even } else { Splits::AtMost(1) })
}

/// The keys of a call without a cache.
pub(super) fn full_cache(call: &Call) -> CacheSlots {
    let shape = &call.shape;
    let keys = shape.keys as i32;
    CacheSlots {
        all_filled: keys,
        capacity: keys,
        page_size: keys,
        entry_count: shape.batch as i32,
        aligned: true,
        from_first: call.walks_from_first(),
        ..CacheSlots::default()
    }
}

pub(super) fn forward_workspace_bytes(shape: &Shape, gpu: &DeviceProperties) -> usize {
    plan_forward(shape, gpu).workspace_bytes()
}

/// # Safety
/// The call keeps the promises of [`super::call`].
pub(super) unsafe fn forward(stream: &Stream, gpu: &DeviceProperties, call: &Call, out: &ForwardCall) -> Result<()> {
    let shape = &call.shape;
    check_limits(shape)?;
    // SAFETY: the caller's promises, by which k and v are a full cache with an entry for each of the batch.
    unsafe { plan_forward(shape, gpu).run(stream, call, full_cache(call), None, out) }
}
