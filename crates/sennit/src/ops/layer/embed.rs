//! The rows of a table that ids name. On a GPU a block copies a row.

use crate::device::Launch;
use crate::kernels::DECODER_EMBED;
use crate::kernels::decoder::{EmbedParams, ROW_THREADS};
use crate::kernels::faults::Fault;
use crate::op::check::host_indices;
use crate::tensor::RawView;
use crate::{Device, Result, Stream, View};

pub(crate) fn explain(Fault { index, value, high, .. }: &Fault) -> String {
    format!("ids[{index}] is {value}, but the vocabulary has {high} tokens")
}

/// # Safety
/// The promises of [`super::decoder`]. On the CPU, the ids lie within the table.
pub(crate) unsafe fn forward(stream: &Stream, table: RawView, ids: &View<'_>, out: RawView) -> Result<()> {
    if stream.device() == Device::Cpu {
        let bytes = table.shape()[1] * table.dtype().size();
        return host_indices(ids).enumerate().try_for_each(|(token, id)| {
            // SAFETY: the caller's promise.
            unsafe {
                stream.copy_bytes(out.ptr.add_bytes(token * bytes), table.ptr.add_bytes(id as usize * bytes), bytes)
            }
        });
    }
    let (vocabulary, columns) = (table.shape()[0] as i32, table.shape()[1] as i32);
    let faults = stream.fault_site("embed", explain)?;
    let params = EmbedParams {
        table: table.ptr,
        ids: ids.ptr(),
        out: out.ptr,
        faults,
        vocabulary,
        columns,
        dtype: out.dtype().tag(),
    };
    // SAFETY: the caller's promise, and the kernel follows no id outside the table.
    unsafe { stream.launch(&DECODER_EMBED, Launch::linear(ids.shape()[0], ROW_THREADS as usize, 0), &params) }
}
