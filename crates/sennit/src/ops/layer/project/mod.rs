//! Products of one input with several weights. A GPU leaves them to cuBLASLt.
//!
//! The unsafe functions ask for the promises of [`super::decoder`].

use crate::device::Gemm;
use crate::ops::cpu::product;
use crate::tensor::{HostView, RawView};
use crate::{Device, DevicePtr, Result, Stream, View, ViewMut};

const WORKSPACE_BYTES: usize = 4 << 20;

/// A weight, and where its product goes.
pub(crate) type Projection<'a> = (View<'a>, RawView);

pub(crate) fn workspace_bytes(stream: &Stream) -> usize {
    if stream.device() == Device::Cpu { 0 } else { WORKSPACE_BYTES }
}

/// x is `[T, width]`, and the workspace has [`workspace_bytes`].
pub(crate) unsafe fn forward(
    stream: &Stream,
    x: RawView,
    projections: &[Projection<'_>],
    workspace: DevicePtr,
) -> Result<()> {
    let (tokens, matrix) = (x.shape()[0], |view: RawView, rows| view.reshaped(&[rows, view.spec().elements() / rows]));
    let pair = |&(weight, out): &Projection<'_>| [matrix(weight.raw, weight.shape()[0]), matrix(out, tokens)];
    let (x, mut pairs) = (matrix(x, tokens), projections.iter().map(pair));
    if stream.device() == Device::Cpu {
        // SAFETY: the caller's promise.
        let host = |view| unsafe { HostView::new(view) };
        return product::multiply(host(x), &Vec::from_iter(pairs.map(|pair| pair.map(host))));
    }
    pairs.try_for_each(|[weight, out]| {
        let gemm = Gemm::new(&ViewMut::new(out), [x, weight.transposed()].map(View::new), [1.0, 0.0], WORKSPACE_BYTES)?;
        // SAFETY: the caller's promise.
        unsafe { Gemm { workspace, ..gemm }.run(stream) }
    })
}
