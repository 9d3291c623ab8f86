//! Products of one input with several weights. A GPU leaves them to cuBLASLt.
//!
//! The unsafe functions ask for the promises of [`super::decoder`].

use crate::device::Gemm;
use crate::ops::cpu::product;
use crate::tensor::{HostView, RawView};
use crate::{Device, DevicePtr, Result, Stream, View};

/// A weight, and where its product goes.
pub(crate) type Projection<'a> = (View<'a>, RawView);

pub(crate) fn workspace_bytes(stream: &Stream) -> usize {
    if stream.device() == Device::Cpu { 0 } else { Gemm::WORKSPACE_BYTES }
}

/// x is `[T, width]`, and the workspace has [`workspace_bytes`].
pub(crate) unsafe fn forward(
    stream: &Stream,
    x: RawView,
    projections: &[Projection<'_>],
    workspace: DevicePtr,
) -> Result<()> {
    if stream.device() == Device::Cpu {
        // SAFETY: the caller's promise.
        let matrix =
            |view: RawView, rows| unsafe { HostView::new(view.reshaped(&[rows, view.spec().elements() / rows])) };
        let tokens = x.shape()[0];
        let pair = |&(weight, out): &Projection<'_>| [matrix(weight.raw, weight.shape()[0]), matrix(out, tokens)];
        return product::multiply(matrix(x, tokens), &Vec::from_iter(projections.iter().map(pair)));
    }
    projections.iter().try_for_each(|(weight, out)| {
        let (sizes, dtype) = ([x.shape()[0], weight.shape()[0], weight.shape()[1]], x.dtype());
        // SAFETY: the caller's promise.
        unsafe { stream.gemm(&Gemm { x: x.ptr, weight: weight.ptr(), out: out.ptr, sizes, dtype, workspace }) }
    })
}
