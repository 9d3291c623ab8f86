//! The maps through which a forward loads keys and values. `key_tiles.cuh` explains them.

use super::super::call::Call;
use crate::device::{Swizzle, TensorMap, TensorMapSpec};
use crate::kernels::attention::cache::CacheSlots;
use crate::kernels::attention::hopper::{KeyPlaces, MAP_ROWS, PANEL_COLUMNS, Steps};
use crate::tensor::RawView;
use crate::{DevicePtr, Result, Stream};

/// [`MAP_ROWS`] strides of this many bytes lead back to the same address.
const WRAPPING_BYTES: usize = ((1u128 << 64) / MAP_ROWS as u128) as usize;

fn common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { common_divisor(b, a % b) }
}

/// A box lies in one page.
pub(super) fn box_rows(step: usize, page_size: Option<usize>) -> usize {
    common_divisor(step, page_size.unwrap_or(step))
}

/// In bytes.
struct Strides {
    /// Of an entry, a token and a head.
    axes: [usize; 3],
    /// It divides them all.
    unit: usize,
}

impl Strides {
    fn of(rows: &RawView) -> Self {
        let axes = [0, 1, 2].map(|axis| rows.strides()[axis] as usize * rows.dtype().size());
        let counted = (0..3).filter(|&axis| axis == 1 || rows.shape()[axis] > 1);
        Self { axes, unit: counted.map(|axis| axes[axis]).fold(0, common_divisor) }
    }
}

/// Whether every offset fits a coordinate. It does in any tensor that spans under 16 GiB, and in all usual ones.
pub(super) fn are_mappable(call: &Call) -> bool {
    [&call.k, &call.v].into_iter().all(|rows| {
        let Strides { axes, unit } = Strides::of(rows);
        let span: usize = (0..3).map(|axis| (rows.shape()[axis] - 1) * axes[axis]).sum();
        axes[1] < WRAPPING_BYTES && (span + axes[1]) / unit < i32::MAX as usize
    })
}

/// For keys and values that [`are_mappable`], in tiles of `step` rows.
pub(super) fn describe(
    stream: &Stream,
    call: &Call,
    slots: CacheSlots,
    step: usize,
) -> Result<([TensorMap; 2], KeyPlaces)> {
    let box_rows = box_rows(step, (slots.block_table != DevicePtr::NULL).then_some(slots.page_size as usize));
    let [keys, values] = [&call.k, &call.v].map(|rows| {
        let Strides { axes, unit } = Strides::of(rows);
        let [entry, token, head] = axes.map(|bytes| (bytes / unit) as i32);
        let map = stream.tensor_map(&TensorMapSpec {
            dtype: rows.dtype(),
            base: rows.ptr,
            sizes: [rows.shape()[3], MAP_ROWS as usize, MAP_ROWS as usize + 1, i32::MAX as usize],
            stride_bytes: [axes[1], WRAPPING_BYTES - axes[1], unit],
            box_sizes: [PANEL_COLUMNS as usize, box_rows, 1, 1],
            swizzle: Swizzle::Bytes128,
        });
        (map, Steps { entry, token, head })
    });
    Ok(([keys.0?, values.0?], KeyPlaces { slots, steps: [keys.1, values.1], box_rows: box_rows as i32 }))
}
