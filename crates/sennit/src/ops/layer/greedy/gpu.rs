//! One block reads all logits.

use super::Greedy;
use crate::device::Launch;
use crate::kernels::DECODER_GREEDY;
use crate::kernels::decoder::{GREEDY_THREADS, GreedyParams};
use crate::ops::layer::decoder::SHARES_BYTES;
use crate::tensor::RawView;
use crate::{Result, Stream};

pub(super) unsafe fn forward(stream: &Stream, Greedy { logits, token, position, only_finite }: Greedy) -> Result<()> {
    let params = GreedyParams {
        logits: logits.ptr,
        token: token.ptr,
        position: RawView::ptr_or_null(&position),
        count: logits.shape()[0] as i32,
        dtype: logits.dtype().tag(),
        aligned: logits.ptr.is_aligned_to(16),
        only_finite,
    };
    // SAFETY: the caller's promise.
    unsafe { stream.launch(&DECODER_GREEDY, Launch::linear(1, GREEDY_THREADS as usize, SHARES_BYTES), &params) }
}
