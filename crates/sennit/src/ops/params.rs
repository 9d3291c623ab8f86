//! Describes tensors to GPU kernels.

use crate::kernels::tiles::{DenseArray, TokenRows};
use crate::tensor::RawView;

pub(super) fn token_rows(view: &RawView) -> TokenRows {
    let strides = view.strides();
    TokenRows {
        data: view.ptr,
        batch_stride: strides[0],
        token_stride: strides[1],
        head_stride: strides[2],
        dtype: view.dtype().tag(),
    }
}

pub(super) fn dense_array(view: &Option<RawView>) -> DenseArray {
    view.map_or_else(DenseArray::default, |view| DenseArray { data: view.ptr, dtype: view.dtype().tag() })
}
