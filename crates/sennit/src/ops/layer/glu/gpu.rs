//! Launches the activations' kernels, which serve every GPU.

use super::Pass;
use crate::device::Launch;
use crate::kernels::layer::{GLU_PIECES, GLU_THREADS, GluParams, PIECE_CHANNELS};
use crate::kernels::{
    LAYER_GLU_BACKWARD_ANY, LAYER_GLU_BACKWARD_BF16, LAYER_GLU_BACKWARD_FP16, LAYER_GLU_BACKWARD_FP32,
    LAYER_GLU_FORWARD_ANY, LAYER_GLU_FORWARD_BF16, LAYER_GLU_FORWARD_FP16, LAYER_GLU_FORWARD_FP32,
    LAYER_GLU_OVERLAPPED,
};
use crate::ops::layer::rows::{rows, rows_or_null};
use crate::tensor::RawView;
use crate::{DType, Device, Result, Stream};

const PIECE: usize = PIECE_CHANNELS as usize;

/// Whether x can move in pieces once it is staged. Those are counted in 32 bits.
pub(super) fn has_pieces(x: &RawView) -> bool {
    let is_whole = x.shape().last().is_some_and(|channels| channels.is_multiple_of(PIECE));
    x.device != Device::Cpu && x.dtype() != DType::F64 && is_whole && x.spec().elements() / PIECE < 1 << 31
}

/// Only a forward in pieces of bf16 may be `overlapped`.
pub(super) unsafe fn run(stream: &Stream, pass: &Pass, in_pieces: bool, overlapped: bool) -> Result<()> {
    let (count, dtype) = (pass.x.spec().elements(), pass.x.dtype());
    let is_flat = |view: RawView| view.is_dense() && view.dtype() == dtype && view.ptr.is_aligned_to(16);
    // SAFETY: the caller's promises. Dense rows of any width are one long row, which starts with whole pieces.
    unsafe {
        if in_pieces || dtype == DType::F64 || count >= 1 << 31 || !pass.views().all(is_flat) {
            return launch(stream, pass, in_pieces, overlapped);
        }
        let whole = count - count % PIECE;
        launch(stream, &pass.on(0..whole), true, false)?;
        launch(stream, &pass.on(whole..count), false, false)
    }
}

unsafe fn launch(stream: &Stream, pass: &Pass, in_pieces: bool, overlapped: bool) -> Result<()> {
    let (x, unit) = (pass.x, if in_pieces { PIECE } else { 1 });
    let [forward, backward] = match x.dtype() {
        _ if overlapped => [&LAYER_GLU_OVERLAPPED, &LAYER_GLU_BACKWARD_BF16],
        DType::BF16 if in_pieces => [&LAYER_GLU_FORWARD_BF16, &LAYER_GLU_BACKWARD_BF16],
        DType::F16 if in_pieces => [&LAYER_GLU_FORWARD_FP16, &LAYER_GLU_BACKWARD_FP16],
        DType::F32 if in_pieces => [&LAYER_GLU_FORWARD_FP32, &LAYER_GLU_BACKWARD_FP32],
        _ => [&LAYER_GLU_FORWARD_ANY, &LAYER_GLU_BACKWARD_ANY],
    };
    let (count, [dx, dy, again]) = (x.spec().elements() / unit, pass.to.unwrap_or_default().map(rows_or_null));
    let params = GluParams {
        x: rows(x),
        y: rows_or_null(pass.y),
        out: rows(pass.out),
        activated: rows_or_null(pass.activated),
        dx,
        dy,
        again,
        count: count as i64,
        width: (x.shape()[2] / unit) as i64,
        inner: x.shape()[1] as i64,
        kind: pass.kind,
    };
    let launch = Launch::linear(count.div_ceil((GLU_THREADS * GLU_PIECES) as usize), GLU_THREADS as usize, 0);
    // SAFETY: the caller's promises, and a thread stays below `count`. The kernel that overlaps waits before all else.
    unsafe { stream.launch_with(if pass.to.is_some() { backward } else { forward }, launch, &params, overlapped) }
}
