//! The rows of a table that ids name.
//!
//! The unsafe functions ask for the promises of [`super::decoder`].

mod cpu;
mod gpu;

use crate::tensor::RawView;
use crate::{Device, Result, Stream, View};

/// On the CPU, the ids lie within the table.
pub(crate) unsafe fn forward(stream: &Stream, table: RawView, ids: &View<'_>, out: RawView) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        match stream.device() {
            Device::Cpu => cpu::forward(table, ids, out),
            Device::Cuda(_) => gpu::forward(stream, table, ids.raw, out)?,
        }
    }
    Ok(())
}
