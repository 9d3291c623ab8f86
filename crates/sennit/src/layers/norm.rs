//! A decoder's RMS norm, whose weight is an offset from 1.

use crate::kernels::decoder::OffsetNorm;
use crate::ops::layer::{NormOptions, dense_norm};
use crate::ops::params::dense_array;
use crate::tensor::RawView;
use crate::{Result, Stream};

/// `out = x (1 + weight) / sqrt(mean(x^2) + eps)`.
#[derive(Clone, Copy)]
pub(super) struct Norm {
    pub weight: RawView,
    pub out: RawView,
    pub eps: f32,
}

impl Norm {
    /// For the kernels that fuse it.
    pub fn describe(self) -> OffsetNorm {
        OffsetNorm { weight: dense_array(&Some(self.weight)), out: self.out.ptr, eps: self.eps }
    }

    /// # Safety
    /// The promises of [`crate::ops::layer::decoder`].
    pub unsafe fn run(self, stream: &Stream, x: RawView) -> Result<()> {
        let options = NormOptions { eps: self.eps, zero_centered: true, ..NormOptions::default() };
        // SAFETY: the caller's promise.
        unsafe { dense_norm(stream, [x, self.weight, self.out], &options) }
    }
}
