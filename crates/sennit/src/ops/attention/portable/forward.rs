//! The forward over keys that may lie in a cache, and may be split among blocks.

use super::super::call::{Call, ForwardCall, Shape};
use super::problem;
use super::tiling::{DECODE, FORWARD, Tiling};
use crate::device::Launch;
use crate::kernels::CACHE_MERGE;
use crate::kernels::attention::cache::{CacheAppend, CacheMergeParams, CacheSlots, MERGE_COLUMNS, MERGE_THREADS};
use crate::kernels::attention::portable::AttendParams;
use crate::kernels::tiles::DenseArray;
use crate::ops::params::dense_array;
use crate::tensor::{Arena, RawView};
use crate::{DType, DeviceProperties, DevicePtr, Result, Stream};

/// Up to this many query rows for each key head, blocks of one warp do less idle work than they read twice.
const DECODE_ROWS: usize = 32;
const MOST_SPLITS: usize = 128;
const MOST_WORKSPACE_BYTES: usize = 256 << 20;
/// A part that we choose has at least this many steps, or its block would mostly start and finish.
const FEWEST_STEPS: usize = 2;

pub(in super::super) fn is_decode(shape: &Shape) -> bool {
    !shape.packed && shape.queries * shape.group() <= DECODE_ROWS
}

pub(in super::super) struct Forward {
    shape: Shape,
    tiling: Tiling<AttendParams>,
    tiles: usize,
    splits: usize,
}

impl Forward {
    /// For queries that see at most `reach` keys between them. Unless `splits` are asked for, the keys are split until
    /// the blocks fill the GPU once. A packed call must ask for 1.
    pub fn new(shape: &Shape, gpu: &DeviceProperties, reach: usize, splits: Option<usize>) -> Self {
        let tiling = if is_decode(shape) { &DECODE } else { &FORWARD }.tiling(shape);
        let tiles = tiling.tiles(shape, shape.queries * shape.group());
        let steps = reach.div_ceil(tiling.step);
        let wanted = splits.unwrap_or_else(|| {
            // The system keeps 1 KB of shared memory for each block, and 256 threads can have all the registers.
            let by_memory = (gpu.shared_memory_per_block + 1024) / (tiling.shared_bytes + 1024);
            let resident = gpu.multiprocessors * by_memory.min(256 / tiling.threads);
            (resident / (tiles * shape.key_heads * shape.batch)).min(steps / FEWEST_STEPS)
        });
        let affordable = MOST_WORKSPACE_BYTES / (rows(shape) * shape.value_size * size_of::<f32>());
        let most = wanted.min(steps).min(affordable).clamp(1, MOST_SPLITS);
        // Parts are whole steps, so fewer of them may be no longer.
        let splits = steps.div_ceil(steps.div_ceil(most).max(1)).max(1);
        Self { shape: *shape, tiling, tiles, splits }
    }

    /// The parts' outputs and their lse.
    fn carve(&self, arena: &mut Arena) -> Option<(DevicePtr, DevicePtr)> {
        let rows = self.splits * rows(&self.shape);
        (self.splits > 1).then(|| (arena.take::<f32>(rows * self.shape.value_size), arena.take::<f32>(rows)))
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
            o: parts.map_or(o, |(data, _)| DenseArray { data, dtype: DType::F32.tag() }),
            lse: parts.map_or(lse, |(_, lse)| lse),
            tiles: self.tiles as i32,
            splits: self.splits as i32,
        };
        // SAFETY: the caller's promises. The kernel clamps offsets and lengths, and skips entries outside the cache.
        unsafe { stream.launch(self.tiling.kernel, self.tiling.launch(shape, self.tiles, self.splits), &params) }?;

        let Some((parts, parts_lse)) = parts else { return Ok(()) };
        let params = CacheMergeParams {
            parts,
            parts_lse,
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
        // SAFETY: it reads the parts that were just written, and writes the call's outputs.
        unsafe { stream.launch(&CACHE_MERGE, Launch::linear(lanes.div_ceil(threads), threads, 0), &params) }
    }
}

fn rows(shape: &Shape) -> usize {
    shape.batch * shape.queries * shape.heads
}
