//! The choice of the token with the largest logit. The first of equal logits wins, and NaN counts as the largest.
//!
//! The unsafe functions ask for the promises of [`super::decoder`].

mod cpu;
mod gpu;

use crate::tensor::RawView;
use crate::{Device, Result, Stream};

#[derive(Clone, Copy)]
pub(crate) struct Greedy {
    /// `[V]`.
    pub logits: RawView,
    /// int32 `[1]`.
    pub token: RawView,
    /// int32 `[1]`, to which 1 is added.
    pub position: Option<RawView>,
    /// Whether a largest logit that is NaN or infinite gives token -1.
    pub only_finite: bool,
}

pub(crate) unsafe fn forward(stream: &Stream, greedy: Greedy) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        match stream.device() {
            Device::Cpu => cpu::forward(greedy),
            Device::Cuda(_) => gpu::forward(stream, greedy)?,
        }
    }
    Ok(())
}
