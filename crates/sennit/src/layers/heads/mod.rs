//! Splits the queries from their gates, and gives queries and keys their norm and their rotation.
//!
//! On a GPU this is one kernel of the decode step, which finds its angles from a position that only the GPU knows.
//!
//! The unsafe functions ask for the promises of [`crate::ops::layer::decoder`].

mod angles;
mod cpu;
mod gpu;

pub(crate) use angles::Rope;
pub use angles::Yarn;

use super::norm::Norm;
use crate::tensor::RawView;
use crate::{Result, Route, Stream, View};

/// How many tokens a cache holds before a call, which is also the position of the call's first.
#[derive(Debug, Clone, Copy)]
pub enum Past<'a> {
    /// A number that the host knows.
    Host(usize),
    /// An int32 `[1]` on the layer's device. If the tokens do not fit, a GPU stores none and gives NaN, and the next call
    /// on it returns the error.
    Device(View<'a>),
}

/// The results are the two norms' `out`.
pub(super) struct Heads<'a> {
    pub rope: Rope,
    pub past: Past<'a>,
    /// `[T, H, 2D]`.
    pub q_full: RawView,
    /// `[T, H, D]`, like `gate_split`.
    pub q_split: RawView,
    pub gate_split: RawView,
    /// `[T, Hk, D]`.
    pub k: RawView,
    pub q_norm: Norm,
    pub k_norm: Norm,
}

impl Heads<'_> {
    /// T, H, Hk and D.
    fn sizes(&self) -> [usize; 4] {
        let keys = self.k.shape();
        [keys[0], self.q_full.shape()[1], keys[1], keys[2]]
    }
}

/// `route` was chosen for the stream's device and the tensors' dtype. On the CPU, `past` is the host's.
pub(super) unsafe fn forward(stream: &Stream, route: Route, heads: &Heads<'_>) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        match heads.past {
            Past::Host(past) if route == Route::Cpu => cpu::forward(stream, heads, past),
            _ => gpu::forward(stream, route, heads),
        }
    }
}
