//! The gated linear units, SwiGLU among them, and the residual sum, which shares their loop.
//!
//! The unsafe functions ask for the promises of [`super::decoder`].

mod cpu;
mod gpu;

use crate::kernels::decoder::{ADD, SIGMOID_GATE, SILU_GATE};
use crate::tensor::RawView;
use crate::{Result, Route, Stream};

/// A function of a and b, element by element.
#[derive(Clone, Copy)]
pub(crate) enum Combine {
    /// `a + b`, which may overwrite a.
    Add = ADD as isize,
    /// `sigmoid(a) b`.
    SigmoidGate = SIGMOID_GATE as isize,
    /// a becomes `silu(a)`, and the result is then `a b`.
    SiluGate = SILU_GATE as isize,
}

/// `route` was chosen for the stream's device and the tensors' dtype.
pub(crate) unsafe fn forward(
    stream: &Stream,
    route: Route,
    operation: Combine,
    [a, b, out]: [RawView; 3],
) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        match route {
            Route::Cpu => cpu::forward(operation, a, b, out),
            _ => gpu::forward(stream, route, operation, a, b, out),
        }
    }
}
