//! What the operations on rows of channels share.

use half::{bf16, f16};

use crate::device::Kernel;
use crate::kernels::layer::{ChannelRows, PIECE_CHANNELS};
use crate::ops::cpu::math::sigmoid;
use crate::tensor::{HostRow, HostView, RawView};
use crate::{DType, Device, Result, View, error::ensure};

/// The most rows of a batch, channels, and entries of a state.
pub(super) const MAX_COUNT: usize = 1 << 24;

/// Returns them.
pub(super) fn check_channels(channels: usize) -> Result<usize> {
    ensure!((1..=MAX_COUNT).contains(&channels), "x has {channels} channels: expected 1 to 2^24");
    Ok(channels)
}

pub(crate) fn check_eps(eps: f32) -> Result<()> {
    ensure!(eps.is_finite() && eps >= 0.0, "eps is {eps}: expected a finite number that is not negative");
    Ok(())
}

/// Whether runs of `channels` of x can move in whole pieces of 16 bytes, once they are staged.
pub(super) fn has_pieces(x: &View<'_>, channels: usize) -> bool {
    x.device() != Device::Cpu && x.dtype().size() == 2 && channels.is_multiple_of(PIECE_CHANNELS as usize)
}

/// The value and the slope.
#[inline(always)]
pub(super) fn silu(x: f32) -> (f32, f32) {
    let (value, slope) = sigmoid(x);
    (x * value, x * slope + value)
}

/// What x would be after a store and a load.
#[inline(always)]
pub(super) fn rounded(x: f32, dtype: DType) -> f32 {
    match dtype {
        DType::BF16 => bf16::from_f32(x).to_f32(),
        DType::F16 => f16::from_f32(x).to_f32(),
        _ => x,
    }
}

#[inline(always)]
pub(super) fn multiply(values: &mut [f32], factors: &[f32]) {
    for (value, factor) in values.iter_mut().zip(factors) {
        *value *= factor;
    }
}

/// One of all the rows of a tensor `[batch, H, M]`.
///
/// # Safety
/// As for [`HostView::new`].
pub(super) unsafe fn stacked_row(view: RawView, row: usize) -> HostRow {
    // SAFETY: the caller's promise.
    unsafe { HostView::new(view) }.row(&[row / view.shape()[1], row % view.shape()[1]])
}

/// A view of up to three dimensions, which repeats along those that it lacks.
pub(super) fn rows(view: RawView) -> ChannelRows {
    let mut strides = [0; 3];
    strides[3 - view.strides().len()..].copy_from_slice(view.strides());
    let [batch_stride, row_stride, channel_stride] = strides;
    ChannelRows { data: view.ptr, batch_stride, row_stride, channel_stride, dtype: view.dtype().tag() }
}

pub(super) fn rows_or_null(view: Option<RawView>) -> ChannelRows {
    view.map(rows).unwrap_or_default()
}

/// Of a pass's kernels for pieces of bf16, for pieces of fp16 and for anything, the one that serves x.
pub(super) fn kernel_for<P>(
    x: &RawView,
    in_pieces: bool,
    [bf16, fp16, any]: [&'static Kernel<P>; 3],
) -> &'static Kernel<P> {
    match x.dtype() {
        DType::BF16 if in_pieces => bf16,
        DType::F16 if in_pieces => fp16,
        _ => any,
    }
}
