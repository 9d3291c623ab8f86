//! The backward: each query's statistics, and then either one fused pass or a pass for each side.

use super::super::call::{BackwardCall, Call, Rule, Shape};
use super::tiling::{self, Tiling};
use super::{check_limits, problem, shaping};
use crate::device::{Kernel, Launch};
use crate::kernels::ATTEND_STATISTICS;
use crate::kernels::attention::portable::{
    AttendBackwardParams, AttendStatisticsParams, FUSED_OWN, FUSED_SIZE, ROUND_THREADS, RowStatistics, SHAPE_PLAIN,
    STATISTICS_LANES, STATISTICS_THREADS, SUM_ROWS,
};
use crate::ops::params::token_rows;
use crate::tensor::{Arena, RawView};
use crate::{DeviceProperties, DevicePtr, Result, Stream};

/// With fewer keys in a query's sight, zeroing and rounding the sums of dq takes longer than two more products.
const FEWEST_FUSED_KEYS: usize = 1024;

struct Fused {
    tiling: Tiling<AttendBackwardParams>,
    round: &'static Kernel<AttendBackwardParams>,
    sums: DevicePtr,
}

struct Scratch {
    statistics: DevicePtr,
    fused: Option<Fused>,
}

impl Scratch {
    fn carve(arena: &mut Arena, shape: &Shape, rule: &Rule, gpu: &DeviceProperties, deterministic: bool) -> Self {
        let keys = shape.batch * shape.keys;
        let window = rule.left.map_or(keys, |left| left + rule.right.unwrap_or(keys));
        let long = window.min(keys / shape.sequences.max(1)) >= FEWEST_FUSED_KEYS;
        let fills_the_gpu = keys.div_ceil(FUSED_OWN as usize) * shape.key_heads >= gpu.multiprocessors;
        let is_plain = shaping(rule, shape.dtype).0 == SHAPE_PLAIN && !shape.biased && !shape.drops;
        let fuses = !deterministic && long && fills_the_gpu && is_plain;
        let statistics = arena.take_bytes(statistics_bytes(shape));
        let with_sums = |(tiling, round)| Fused { tiling, round, sums: arena.take_bytes(sum_bytes(shape)) };
        Self { statistics, fused: tiling::fused(shape).filter(|_| fuses).map(with_sums) }
    }
}

fn rows(shape: &Shape) -> usize {
    shape.batch * shape.queries * shape.heads
}

pub(in super::super) fn statistics_bytes(shape: &Shape) -> usize {
    rows(shape) * size_of::<RowStatistics>()
}

fn sum_bytes(shape: &Shape) -> usize {
    rows(shape).next_multiple_of(SUM_ROWS as usize) * FUSED_SIZE as usize * size_of::<f32>()
}

pub(in super::super) fn backward_workspace_bytes(
    shape: &Shape,
    rule: &Rule,
    gpu: &DeviceProperties,
    deterministic: bool,
) -> usize {
    Arena::measure(|arena| Scratch::carve(arena, shape, rule, gpu, deterministic))
}

/// # Safety
/// The call keeps the promises of [`super::super::call`], and `statistics` has room for every query row's.
pub(in super::super) unsafe fn find_statistics(
    stream: &Stream,
    shape: &Shape,
    back: &BackwardCall,
    statistics: DevicePtr,
) -> Result<()> {
    let params = AttendStatisticsParams {
        o: token_rows(&back.o),
        d_o: token_rows(&back.d_o),
        lse: back.lse.ptr,
        statistics,
        rows: rows(shape) as i64,
        queries: shape.queries as i32,
        heads: shape.heads as i32,
        value_size: shape.value_size as i32,
    };
    let threads = STATISTICS_THREADS as usize;
    let launch = Launch::linear((rows(shape) * STATISTICS_LANES as usize).div_ceil(threads), threads, 0);
    // SAFETY: the caller's promises.
    unsafe { stream.launch(&ATTEND_STATISTICS, launch, &params) }
}

/// # Safety
/// The call keeps the promises of [`super::super::call`].
pub(in super::super) unsafe fn backward(
    stream: &Stream,
    gpu: &DeviceProperties,
    call: &Call,
    back: &BackwardCall,
) -> Result<()> {
    let shape = &call.shape;
    check_limits(shape)?;
    let Scratch { statistics, fused } =
        Scratch::carve(&mut Arena::new(back.workspace), shape, &call.rule, gpu, back.deterministic);
    let pitch = |gradient: &RawView| (gradient.strides()[1] / gradient.shape()[3] as i64) as i32;
    let params = AttendBackwardParams {
        problem: problem(call),
        d_o: token_rows(&back.d_o),
        statistics,
        dq: back.dq.ptr,
        dk: back.dk.ptr,
        dv: back.dv.ptr,
        query_pitch: pitch(&back.dq),
        key_pitch: pitch(&back.dk),
        dq_sums: fused.as_ref().map_or(DevicePtr::NULL, |fused| fused.sums),
        scale: call.rule.scale,
        order: Default::default(),
    };
    let walk = |kernel, tiling: &Tiling<AttendBackwardParams>, own_rows| {
        let (launch, order) = tiling.grid(shape, gpu, tiling.tiles(shape, own_rows), 1);
        // SAFETY: the caller's promises. The statistics are written first, and the kernels clamp every offset.
        unsafe { stream.launch(kernel, launch, &AttendBackwardParams { order, ..params }) }
    };
    // SAFETY: the caller's promises, and the workspace was sized by the same carving.
    unsafe { find_statistics(stream, shape, back, statistics) }?;

    let Some(Fused { tiling, round, sums }) = fused else {
        let (queries, keys) = (tiling::QUERIES.tiling(shape), tiling::KEYS.tiling(shape));
        walk(queries.kernel, &queries, shape.queries * shape.group())?;
        walk(keys.kernel, &keys, shape.keys)?;
        return tiling::values_kernel(shape).map_or(Ok(()), |kernel| walk(kernel, &keys, shape.keys));
    };
    // SAFETY: the sums were carved with this size.
    unsafe { stream.zero(sums, sum_bytes(shape)) }?;
    walk(tiling.kernel, &tiling, shape.keys)?;
    let threads = ROUND_THREADS as usize;
    let launch = Launch::linear(rows(shape).div_ceil(threads / 32 * SUM_ROWS as usize), threads, 0);
    // SAFETY: it reads the sums, and writes the call's dq.
    unsafe { stream.launch(round, launch, &params) }
}
