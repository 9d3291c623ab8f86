//! A block copies a row.

use crate::device::Launch;
use crate::kernels::DECODER_EMBED;
use crate::kernels::decoder::{EmbedParams, ROW_THREADS};
use crate::tensor::RawView;
use crate::{Result, Stream};

pub(super) unsafe fn forward(stream: &Stream, table: RawView, ids: RawView, out: RawView) -> Result<()> {
    let (vocabulary, columns) = (table.shape()[0] as i32, table.shape()[1] as i32);
    let params =
        EmbedParams { table: table.ptr, ids: ids.ptr, out: out.ptr, vocabulary, columns, dtype: out.dtype().tag() };
    // SAFETY: the caller's promise, and the kernel follows no id outside the table.
    unsafe { stream.launch(&DECODER_EMBED, Launch::linear(ids.shape()[0], ROW_THREADS as usize, 0), &params) }
}
