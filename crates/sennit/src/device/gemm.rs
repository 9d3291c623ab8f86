//! Plain matrix products, which a GPU leaves to cuBLASLt.

use super::Stream;
use crate::tensor::RawView;
use crate::{DType, DevicePtr, Error, Result, View, ViewMut, error::ensure};

/// Where the elements of a matrix lie.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Matrix {
    /// Elements from one row to the next, or from one column to the next.
    pub pitch: usize,
    /// Whether the elements of a column, and not those of a row, follow each other.
    pub by_columns: bool,
}

/// All that the library's choice of a kernel depends on, apart from the alignment of the addresses.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct GemmShape {
    /// The rows and columns of `out`, and the length of a sum.
    pub sizes: [usize; 3],
    /// a, b and `out`, which is by rows.
    pub matrices: [Matrix; 3],
    /// bf16, fp16 or fp32.
    pub dtype: DType,
    /// The most workspace that a kernel may ask for.
    pub workspace_limit: usize,
}

/// `out = alpha a b + beta out`, for matrices of one dtype, summed in fp32. With a beta of 0, `out` is not read.
#[derive(Debug, Clone, Copy)]
pub struct Gemm {
    /// Its sizes and layouts.
    pub shape: GemmShape,
    /// a, b and `out`.
    pub addresses: [DevicePtr; 3],
    /// alpha and beta.
    pub scales: [f32; 2],
    /// As much as [`Self::workspace_bytes`] says, aligned to 256 bytes.
    pub workspace: DevicePtr,
}

impl Matrix {
    fn of(view: &RawView) -> Option<Self> {
        let (&[rows, columns], &[down, across]) = (view.shape(), view.strides()) else { return None };
        // The stride of a dimension of size 1 means nothing.
        let lies = |(step, length): (i64, usize), (pitch, count): (i64, usize), by_columns| {
            let pitch = if count == 1 { length as i64 } else { pitch };
            ((step == 1 || length == 1) && pitch >= length as i64).then_some(Self { pitch: pitch as usize, by_columns })
        };
        lies((across, columns), (down, rows), false).or_else(|| lies((down, rows), (across, columns), true))
    }
}

impl Gemm {
    /// The product of views that are not empty, with no workspace yet.
    pub fn new(out: &ViewMut<'_>, [a, b]: [View<'_>; 2], scales: [f32; 2], workspace_limit: usize) -> Result<Self> {
        let (views, dtype) = ([a.raw, b.raw, out.raw], out.dtype());
        let refusal = || Error::Value(format!("the library cannot multiply {a:?} and {b:?} into {out:?}"));
        let [Some(left), Some(right), Some(result)] = views.each_ref().map(Matrix::of) else { return Err(refusal()) };
        let sizes @ [rows, columns, depth] = [out.shape()[0], out.shape()[1], a.shape()[1]];
        let agrees = |view: &RawView| (view.dtype(), view.device) == (dtype, out.device()) && view.is_aligned();
        let fits = a.shape()[0] == rows && b.shape() == [depth, columns] && !sizes.contains(&0) && !result.by_columns;
        if !(fits && views.iter().all(agrees) && matches!(dtype, DType::BF16 | DType::F16 | DType::F32)) {
            return Err(refusal());
        }
        ensure!(!out.raw.overlaps(&a.raw) && !out.raw.overlaps(&b.raw), "a product's output overlaps its input");
        let shape = GemmShape { sizes, matrices: [left, right, result], dtype, workspace_limit };
        Ok(Self { shape, addresses: views.map(|view| view.ptr), scales, workspace: DevicePtr::NULL })
    }

    /// What it needs on this GPU, which is often nothing.
    pub fn workspace_bytes(&self, stream: &Stream) -> Result<usize> {
        stream.gpu()?.gemm_workspace_bytes(self)
    }

    /// Queues it on a GPU. The first product loads cuBLASLt.
    ///
    /// # Safety
    /// The matrices and the workspace are alive on the stream's device, and aligned to their elements. What is written
    /// overlaps nothing.
    pub unsafe fn run(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { stream.gpu()?.gemm(stream.handle, self) }
    }
}
