//! The forward over keys that may lie in a cache, and may be split among blocks.

use super::super::call::{Call, ForwardCall, Shape};
use super::problem;
use super::tiling::{DECODE, FORWARD, overlapped_decode};
use crate::device::{Kernel, Launch};
use crate::kernels::attention::cache::{CacheAppend, CacheMergeParams, CacheSlots, MERGE_COLUMNS, MERGE_THREADS};
use crate::kernels::attention::portable::{AttendParams, TileOrder};
use crate::kernels::{CACHE_MERGE, CACHE_MERGE_OVERLAPPED};
use crate::ops::params::dense_array;
use crate::tensor::{Arena, RawView};
use crate::{DType, DeviceProperties, DevicePtr, Result, Stream};

/// Up to this many query rows for each key head, blocks of one warp do less idle work than they read twice.
const DECODE_ROWS: usize = 32;
const MOST_SPLITS: usize = 128;
const MOST_WORKSPACE_BYTES: usize = 256 << 20;
/// A decode reads fastest with about this much in flight for each multiprocessor. More blocks only lengthen the merge.
const BYTES_IN_FLIGHT: usize = 64 << 10;
/// How many blocks for each multiprocessor a decode may launch in case that some sequences are much the longest.
const SPARE_BLOCKS: usize = 16;
/// With the training tiles a part has at least this many steps, or its block would mostly start and finish.
const FEWEST_STEPS: usize = 4;

/// Into how many parts the keys are split.
#[derive(Clone, Copy)]
pub(in super::super) enum Splits {
    AtMost(usize),
    /// As many as fill the GPU.
    Even,
    /// The same, for sequences whose lengths only the device knows.
    ByLength,
}

pub(in super::super) fn has_few_rows(shape: &Shape) -> bool {
    !shape.packed && shape.queries * shape.group() <= DECODE_ROWS
}

/// Whether the call takes the blocks of one warp.
pub(in super::super) fn is_decode(shape: &Shape) -> bool {
    // With the same steps, they have the arithmetic of the larger blocks.
    let agrees = || DECODE.tiling(shape).step == FORWARD.tiling(shape).step;
    has_few_rows(shape) && !shape.is_wide() && !shape.drops && (!shape.invariant || agrees())
}

/// What the merge reads.
#[derive(Clone, Copy)]
struct Parts {
    o: DevicePtr,
    lse: DevicePtr,
    refusals: DevicePtr,
}

pub(in super::super) struct Forward {
    shape: Shape,
    kernel: &'static Kernel<AttendParams>,
    launch: Launch,
    order: TileOrder,
    splits: usize,
    shared_parts: f32,
    /// Whether the first kernel, and whether the merge, may start before the one before it ends.
    overlapped: [bool; 2],
}

impl Forward {
    /// For queries that see at most `reach` keys between them. A packed call must not be split.
    pub fn new(shape: &Shape, gpu: &DeviceProperties, reach: usize, splits: Splits) -> Self {
        let tiling = if is_decode(shape) { &DECODE } else { &FORWARD }.tiling(shape);
        let tiles = tiling.tiles(shape, shape.queries * shape.group());
        let steps = reach.div_ceil(tiling.step);
        // The parts of all sequences together that put so many blocks on each multiprocessor.
        let parts = |blocks: usize| (blocks * gpu.multiprocessors) as f32 / (tiles * shape.key_heads) as f32;
        let each = |parts: f32| parts / shape.batch as f32;
        let filling = parts(BYTES_IN_FLIGHT / (2 * tiling.step * tiling.row_bytes));
        let (wanted, shared_parts) = match splits {
            _ if shape.invariant => (1, 0.0),
            Splits::AtMost(splits) => (splits, 0.0),
            _ if !is_decode(shape) => ((each(parts(2)) as usize).min(steps / FEWEST_STEPS), 0.0),
            Splits::ByLength if shape.batch > 1 => (filling.min(each(parts(SPARE_BLOCKS))) as usize, filling),
            _ => (each(filling).round() as usize, 0.0),
        };
        let affordable = MOST_WORKSPACE_BYTES / (rows(shape) * shape.value_size * size_of::<f32>());
        let splits = wanted.min(steps).min(affordable).clamp(1, MOST_SPLITS);
        // After the parts comes a block that only checks the sequence and stores its new keys.
        let (launch, order) = tiling.grid(shape, gpu, tiles, splits + usize::from(splits > 1));
        let shared_parts = if splits > 1 { shared_parts } else { 0.0 };
        Self { shape: *shape, kernel: tiling.kernel, launch, order, splits, shared_parts, overlapped: [false; 2] }
    }

    /// The same on the tuned route, where launches overlap.
    pub fn tuned(self) -> Self {
        let has_twin = is_decode(&self.shape) && self.shape.dtype == DType::BF16;
        let kernel = if has_twin { overlapped_decode(&self.shape) } else { self.kernel };
        Self { kernel, overlapped: [has_twin, true], ..self }
    }

    pub fn is_split(&self) -> bool {
        self.splits > 1
    }

    fn carve(&self, arena: &mut Arena) -> Option<Parts> {
        let rows = self.splits * rows(&self.shape);
        self.is_split().then(|| Parts {
            o: arena.take::<f32>(rows * self.shape.value_size),
            lse: arena.take::<f32>(rows),
            refusals: arena.take::<i32>(self.shape.batch),
        })
    }

    pub fn workspace_bytes(&self) -> usize {
        Arena::measure(|arena| self.carve(arena))
    }

    /// # Safety
    /// The call keeps the promises of [`super::super::call`], passed [`super::check_limits`], and has this plan's
    /// shape. `slots` describes its keys and values. Only a shape that [`is_decode`] may come with an `append`.
    pub unsafe fn run(
        &self,
        stream: &Stream,
        call: &Call,
        slots: CacheSlots,
        append: Option<CacheAppend>,
        out: &ForwardCall,
    ) -> Result<()> {
        let shape = &self.shape;
        let (o, lse) = (dense_array(&Some(out.o)), RawView::ptr_or_null(&out.lse));
        let parts = self.carve(&mut Arena::new(out.workspace));
        let params = AttendParams {
            problem: problem(call),
            slots,
            append: append.unwrap_or_default(),
            o: parts.map_or(o.data, |parts| parts.o),
            lse: parts.map_or(lse, |parts| parts.lse),
            refusals: parts.map_or(DevicePtr::NULL, |parts| parts.refusals),
            sinks: dense_array(&call.sinks),
            order: self.order,
            splits: self.splits as i32,
            shared_parts: self.shared_parts,
        };
        // The plain decode has none of these.
        let needs_more = is_decode(shape) && (shape.biased || call.sinks.is_some() || slots.from_first);
        let kernel = if needs_more { DECODE.tiling(&Shape { biased: true, ..*shape }).kernel } else { self.kernel };
        // SAFETY: the caller's promises. The kernel clamps offsets and lengths, and skips entries outside the cache.
        // An overlapped one starts by waiting.
        unsafe { stream.launch_with(kernel, self.launch, &params, self.overlapped[0] && !needs_more) }?;

        let Some(Parts { o: parts, lse: parts_lse, refusals }) = parts else { return Ok(()) };
        let params = CacheMergeParams {
            parts,
            parts_lse,
            refusals,
            o,
            lse,
            rows: rows(shape) as i64,
            splits: self.splits as i32,
            queries: shape.queries as i32,
            heads: shape.heads as i32,
            value_size: shape.value_size as i32,
        };
        let (lanes, threads) =
            (32 * rows(shape) * shape.value_size.div_ceil(MERGE_COLUMNS as usize), MERGE_THREADS as usize);
        let merge = if self.overlapped[1] { &CACHE_MERGE_OVERLAPPED } else { &CACHE_MERGE };
        // SAFETY: it reads the parts that were just written, and writes the call's outputs.
        unsafe {
            stream.launch_with(merge, Launch::linear(lanes.div_ceil(threads), threads, 0), &params, self.overlapped[1])
        }
    }
}

fn rows(shape: &Shape) -> usize {
    shape.batch * shape.queries * shape.heads
}
