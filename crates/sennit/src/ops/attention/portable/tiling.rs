//! The kernel and the tile sizes of each pass.

use super::super::call::Shape;
use crate::device::{Kernel, Launch};
use crate::kernels::attention::portable::*;
use crate::kernels::*;
use crate::{DType, DeviceProperties};

/// What a multiprocessor has registers for.
const RESIDENT_THREADS: usize = 256;

/// For bf16, fp16 and fp32, and in each for head sizes up to 64, 128 and 256.
type Kernels<P> = [[&'static Kernel<P>; 3]; 3];

/// One walk of `kernels/attention/portable`.
pub(super) struct Pass<P: 'static> {
    kernels: Kernels<P>,
    /// The same for bf16 and fp16 with ALiBi and dropout, or in a decode with ALiBi and sinks.
    varied: [[&'static Kernel<P>; 3]; 2],
    wide: Option<Wide<P>>,
    own: i32,
    step: i32,
    backward: bool,
}

/// A walk for head sizes up to 512.
struct Wide<P: 'static> {
    kernels: [&'static Kernel<P>; 3],
    varied: [&'static Kernel<P>; 2],
    /// The warps that share a row.
    slices: i32,
}

pub(super) static FORWARD: Pass<AttendParams> = Pass {
    kernels: [
        [&ATTEND_BF16_64, &ATTEND_BF16_128, &ATTEND_BF16_256],
        [&ATTEND_FP16_64, &ATTEND_FP16_128, &ATTEND_FP16_256],
        [&ATTEND_FP32_64, &ATTEND_FP32_128, &ATTEND_FP32_256],
    ],
    varied: [
        [&ATTEND_VARIED_BF16_64, &ATTEND_VARIED_BF16_128, &ATTEND_VARIED_BF16_256],
        [&ATTEND_VARIED_FP16_64, &ATTEND_VARIED_FP16_128, &ATTEND_VARIED_FP16_256],
    ],
    wide: Some(Wide {
        kernels: [&ATTEND_BF16_512, &ATTEND_FP16_512, &ATTEND_FP32_512],
        varied: [&ATTEND_VARIED_BF16_512, &ATTEND_VARIED_FP16_512],
        slices: FORWARD_SLICES,
    }),
    own: FORWARD_OWN,
    step: FORWARD_STEP,
    backward: false,
};

pub(super) static DECODE: Pass<AttendParams> = Pass {
    kernels: [
        [&ATTEND_DECODE_BF16_64, &ATTEND_DECODE_BF16_128, &ATTEND_DECODE_BF16_256],
        [&ATTEND_DECODE_FP16_64, &ATTEND_DECODE_FP16_128, &ATTEND_DECODE_FP16_256],
        [&ATTEND_DECODE_FP32_64, &ATTEND_DECODE_FP32_128, &ATTEND_DECODE_FP32_256],
    ],
    varied: [
        [&ATTEND_DECODE_VARIED_BF16_64, &ATTEND_DECODE_VARIED_BF16_128, &ATTEND_DECODE_VARIED_BF16_256],
        [&ATTEND_DECODE_VARIED_FP16_64, &ATTEND_DECODE_VARIED_FP16_128, &ATTEND_DECODE_VARIED_FP16_256],
    ],
    wide: None,
    own: DECODE_OWN,
    step: DECODE_STEP,
    backward: false,
};

pub(super) static QUERIES: Pass<AttendBackwardParams> = Pass {
    kernels: [
        [&ATTEND_DQ_BF16_64, &ATTEND_DQ_BF16_128, &ATTEND_DQ_BF16_256],
        [&ATTEND_DQ_FP16_64, &ATTEND_DQ_FP16_128, &ATTEND_DQ_FP16_256],
        [&ATTEND_DQ_FP32_64, &ATTEND_DQ_FP32_128, &ATTEND_DQ_FP32_256],
    ],
    varied: [
        [&ATTEND_DQ_VARIED_BF16_64, &ATTEND_DQ_VARIED_BF16_128, &ATTEND_DQ_VARIED_BF16_256],
        [&ATTEND_DQ_VARIED_FP16_64, &ATTEND_DQ_VARIED_FP16_128, &ATTEND_DQ_VARIED_FP16_256],
    ],
    wide: Some(Wide {
        kernels: [&ATTEND_DQ_BF16_512, &ATTEND_DQ_FP16_512, &ATTEND_DQ_FP32_512],
        varied: [&ATTEND_DQ_VARIED_BF16_512, &ATTEND_DQ_VARIED_FP16_512],
        slices: BACKWARD_SLICES,
    }),
    own: QUERIES_OWN,
    step: QUERIES_STEP,
    backward: true,
};

/// At head size 256 it leaves dv to [`values_kernel`], which has the same tiles.
pub(super) static KEYS: Pass<AttendBackwardParams> = Pass {
    kernels: [
        [&ATTEND_DKV_BF16_64, &ATTEND_DKV_BF16_128, &ATTEND_DK_BF16_256],
        [&ATTEND_DKV_FP16_64, &ATTEND_DKV_FP16_128, &ATTEND_DK_FP16_256],
        [&ATTEND_DKV_FP32_64, &ATTEND_DKV_FP32_128, &ATTEND_DK_FP32_256],
    ],
    varied: [
        [&ATTEND_DKV_VARIED_BF16_64, &ATTEND_DKV_VARIED_BF16_128, &ATTEND_DK_VARIED_BF16_256],
        [&ATTEND_DKV_VARIED_FP16_64, &ATTEND_DKV_VARIED_FP16_128, &ATTEND_DK_VARIED_FP16_256],
    ],
    wide: Some(Wide {
        kernels: [&ATTEND_DKV_BF16_512, &ATTEND_DKV_FP16_512, &ATTEND_DKV_FP32_512],
        varied: [&ATTEND_DKV_VARIED_BF16_512, &ATTEND_DKV_VARIED_FP16_512],
        slices: BACKWARD_SLICES,
    }),
    own: KEYS_OWN,
    step: KEYS_STEP,
    backward: true,
};

/// The twin of a bf16 [`DECODE`] kernel that an H100 may start early.
pub(super) fn overlapped_decode(shape: &Shape) -> &'static Kernel<AttendParams> {
    [&ATTEND_OVERLAPPED_64, &ATTEND_OVERLAPPED_128, &ATTEND_OVERLAPPED_256][size_class(shape)]
}

pub(super) fn values_kernel(shape: &Shape) -> Option<&'static Kernel<AttendBackwardParams>> {
    let kernels = [&ATTEND_DV_BF16_256, &ATTEND_DV_FP16_256, &ATTEND_DV_FP32_256];
    let varied = [&ATTEND_DV_VARIED_BF16_256, &ATTEND_DV_VARIED_FP16_256];
    let kernels = if is_varied(shape) { &varied[..] } else { &kernels };
    (size_class(shape) == 2).then_some(kernels[dtype_class(shape)])
}

/// The pass that gives all three gradients and the kernel that rounds its dq, if the dtype and head size have them.
pub(super) fn fused(shape: &Shape) -> Option<(Tiling<AttendBackwardParams>, &'static Kernel<AttendBackwardParams>)> {
    let kernels = [(&ATTEND_FUSED_BF16, &ATTEND_ROUND_BF16), (&ATTEND_FUSED_FP16, &ATTEND_ROUND_FP16)];
    let &(kernel, round) = kernels.get(dtype_class(shape)).filter(|_| 64 << size_class(shape) == FUSED_SIZE)?;
    let tiling = Tiling {
        kernel,
        own: FUSED_OWN as usize,
        step: FUSED_STEP as usize,
        row_bytes: FUSED_SIZE as usize * shape.dtype.size(),
        threads: FUSED_THREADS as usize,
        shared_bytes: FUSED_BYTES as usize,
    };
    Some((tiling, round))
}

fn dtype_class(shape: &Shape) -> usize {
    match shape.dtype {
        DType::BF16 => 0,
        DType::F16 => 1,
        _ => 2,
    }
}

fn size_class(shape: &Shape) -> usize {
    (shape.key_size.max(shape.value_size).div_ceil(64).next_power_of_two()).ilog2() as usize
}

/// Whether the call needs 16-bit kernels with ALiBi and dropout. Those in fp32 all have them.
fn is_varied(shape: &Shape) -> bool {
    (shape.biased || shape.drops) && shape.dtype != DType::F32
}

/// A pass, as it runs for one shape. It mirrors `Tiling` in `matrix.cuh`.
pub(super) struct Tiling<P: 'static> {
    pub kernel: &'static Kernel<P>,
    /// The rows that a block owns.
    pub own: usize,
    /// The rows that it visits in one step.
    pub step: usize,
    pub row_bytes: usize,
    pub threads: usize,
    pub shared_bytes: usize,
}

impl<P> Pass<P> {
    pub fn tiling(&self, shape: &Shape) -> Tiling<P> {
        let (dtype, size) = (dtype_class(shape), size_class(shape));
        if let Some(Wide { kernels, varied, slices }) = self.wide.as_ref().filter(|_| shape.is_wide()) {
            let warps = WIDE_WARPS as usize * 2 / shape.dtype.size();
            return Tiling {
                kernel: if is_varied(shape) { varied[dtype] } else { kernels[dtype] },
                own: 16 * warps / *slices as usize,
                step: if self.backward { 16 } else { 4 * warps },
                row_bytes: WIDE_SIZE as usize * shape.dtype.size(),
                threads: 32 * warps,
                shared_bytes: WIDE_BYTES as usize,
            };
        }
        let row_bytes = (64 << size_class(shape)) * shape.dtype.size();
        let rows = |table: i32| table as usize / 10usize.pow((1024 / row_bytes).ilog2()) % 10 * 16;
        let (own, step) = (rows(self.own), rows(self.step));
        let for_backward = if self.backward { own * row_bytes + step * size_of::<RowStatistics>() } else { 0 };
        Tiling {
            kernel: if is_varied(shape) { self.varied[dtype][size] } else { self.kernels[dtype][size] },
            own,
            step,
            row_bytes,
            threads: 32 * (own / 16).min(MOST_WARPS as usize),
            shared_bytes: (own + 2 * step) * row_bytes + for_backward + SPARE_BYTES as usize,
        }
    }
}

impl<P> Tiling<P> {
    /// The tiles of one key head in one batch entry of `rows` rows, as `find_work` in `work.cuh` numbers them.
    pub fn tiles(&self, shape: &Shape, rows: usize) -> usize {
        if shape.packed { rows / self.own + shape.sequences + 1 } else { rows.div_ceil(self.own) }
    }

    /// The blocks for `tiles` tiles of each head and split. A tile's work is up to twice the mean, so the merged heads
    /// have enough tiles to fill the GPU twice.
    pub fn grid(&self, shape: &Shape, gpu: &DeviceProperties, tiles: usize, splits: usize) -> (Launch, TileOrder) {
        let heads = shape.key_heads * splits * shape.batch;
        let resident = gpu.multiprocessors * RESIDENT_THREADS / self.threads;
        let merged = if self.threads == 32 { 0 } else { (2 * resident).div_ceil(tiles.max(1)).min(heads) };
        let order =
            TileOrder { tiles: tiles as u32, single_heads: (heads - merged) as u32, merged_heads: merged as u32 };
        (Launch::linear(tiles * heads, self.threads, self.shared_bytes), order)
    }
}
