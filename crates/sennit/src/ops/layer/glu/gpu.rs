//! A thread takes a run of elements.

use super::Combine;
use crate::device::Launch;
use crate::kernels::decoder::{CombineParams, ROW_THREADS, RUN};
use crate::kernels::{DECODER_COMBINE, DECODER_HOPPER_COMBINE};
use crate::ops::layer::decoder::launch;
use crate::tensor::RawView;
use crate::{Result, Route, Stream};

pub(super) unsafe fn forward(
    stream: &Stream,
    route: Route,
    operation: Combine,
    a: RawView,
    b: RawView,
    out: RawView,
) -> Result<()> {
    let (count, threads) = (out.spec().elements(), ROW_THREADS as usize);
    let params = CombineParams {
        a: a.ptr,
        b: b.ptr,
        out: out.ptr,
        count: count as i64,
        operation: operation as i32,
        dtype: out.dtype().tag(),
        aligned: [a, b, out].iter().all(|view| view.ptr.is_aligned_to(16)),
    };
    let geometry = Launch::linear(count.div_ceil(threads * RUN as usize), threads, 0);
    // SAFETY: the caller's promise.
    unsafe { launch(stream, route, [&DECODER_COMBINE, &DECODER_HOPPER_COMBINE], geometry, &params) }
}
