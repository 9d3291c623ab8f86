//! Zeroes what a packed batch leaves unused of its tape on a GPU.

use super::call::Shape;
use crate::device::Launch;
use crate::kernels::DELTA_RULE_CLEAR_SPARE;
use crate::kernels::delta_rule::portable::PortableStart;
use crate::kernels::delta_rule::spare::{ChunkRows, SPARE_THREADS, SpareParams};
use crate::tensor::Arena;
use crate::{DeviceProperties, DevicePtr, Result, Stream};

/// Each of `records` is an array with so many bytes for each chunk and value head.
///
/// # Safety
/// The table is filled, and it and the arrays were carved for this shape.
pub(super) unsafe fn clear(
    stream: &Stream,
    gpu: &DeviceProperties,
    shape: &Shape,
    table: DevicePtr,
    records: &[(DevicePtr, usize)],
) -> Result<()> {
    if !shape.packed {
        return Ok(());
    }
    let table_room = Arena::measure(|arena| super::portable::carve_table(arena, shape)) / size_of::<PortableStart>();
    let mut params =
        SpareParams { table, sequences: shape.sequences as i32, table_room: table_room as i32, ..Default::default() };
    for (rows, &(data, bytes)) in params.rows.iter_mut().zip(records) {
        let row_bytes = (shape.value_heads * bytes) as i64;
        *rows = ChunkRows { data, row_bytes, bytes: row_bytes * shape.chunk_capacity() as i64 };
    }
    let launch = Launch::linear(4 * gpu.multiprocessors, SPARE_THREADS as usize, 0);
    // SAFETY: the caller's promises, and the kernel stays within the sizes that it is given.
    unsafe { stream.launch(&DELTA_RULE_CLEAR_SPARE, launch, &params) }
}
