//! Launches the kernels, which serve every GPU.
//!
//! Each launcher is `unsafe` on the same terms: its arguments keep the promises of [`super::call`].

pub(super) mod conv;
pub(super) mod norm;
mod total;

use crate::DType;
use crate::device::Kernel;
use crate::kernels::layer::ChannelRows;
use crate::tensor::RawView;

/// A view of up to three dimensions, which repeats along those that it lacks.
fn rows(view: RawView) -> ChannelRows {
    let mut strides = [0; 3];
    strides[3 - view.strides().len()..].copy_from_slice(view.strides());
    let [batch_stride, row_stride, channel_stride] = strides;
    ChannelRows { data: view.ptr, batch_stride, row_stride, channel_stride, dtype: view.dtype().tag() }
}

fn rows_or_null(view: Option<RawView>) -> ChannelRows {
    view.map(rows).unwrap_or_default()
}

/// Of a pass's kernels for pieces of bf16, for pieces of fp16 and for anything, the one that serves x.
fn kernel_for<P>(x: &RawView, in_pieces: bool, [bf16, fp16, any]: [&'static Kernel<P>; 3]) -> &'static Kernel<P> {
    match x.dtype() {
        DType::BF16 if in_pieces => bf16,
        DType::F16 if in_pieces => fp16,
        _ => any,
    }
}
