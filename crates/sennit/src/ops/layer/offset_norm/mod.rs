//! The RMS norm whose weight is an offset from 1.
//!
//! The unsafe functions ask for the promises of [`super::decoder`].

pub(super) mod cpu;
pub(crate) mod gpu;

use crate::tensor::RawView;
use crate::{Device, Result, Stream};

/// `out = x (1 + weight) / sqrt(mean(x^2) + eps)`.
#[derive(Clone, Copy)]
pub(crate) struct Norm {
    pub weight: RawView,
    pub out: RawView,
    pub eps: f32,
}

/// x is `[T, width]`.
pub(crate) unsafe fn forward(stream: &Stream, x: RawView, norm: Norm) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        match stream.device() {
            Device::Cpu => cpu::forward(x, norm),
            Device::Cuda(_) => gpu::forward(stream, x, norm),
        }
    }
}
