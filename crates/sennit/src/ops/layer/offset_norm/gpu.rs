//! A block takes a row.

use super::Norm;
use crate::device::Launch;
use crate::kernels::DECODER_NORM;
use crate::kernels::decoder::{OffsetNorm, ROW_THREADS, RowNormParams};
use crate::ops::layer::decoder::SHARES_BYTES;
use crate::ops::params::dense_array;
use crate::tensor::RawView;
use crate::{Result, Stream};

/// For this kernel, and for those that fuse the norm.
pub(crate) fn describe(norm: Norm) -> OffsetNorm {
    OffsetNorm { weight: dense_array(&Some(norm.weight)), out: norm.out.ptr, eps: norm.eps }
}

pub(super) unsafe fn forward(stream: &Stream, x: RawView, norm: Norm) -> Result<()> {
    let params = RowNormParams { x: x.ptr, norm: describe(norm), columns: x.shape()[1] as i32, dtype: x.dtype().tag() };
    // SAFETY: the caller's promise.
    unsafe { stream.launch(&DECODER_NORM, Launch::linear(x.shape()[0], ROW_THREADS as usize, SHARES_BYTES), &params) }
}
