//! Describes tensors and batches to GPU kernels.

use crate::Result;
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

/// Calls `launch(first, count)` for runs of `total` items, each of which fits a grid's z.
pub(super) fn in_grid_layers(total: usize, mut launch: impl FnMut(i32, usize) -> Result<()>) -> Result<()> {
    let most = usize::from(u16::MAX);
    (0..total).step_by(most).try_for_each(|first| launch(first as i32, most.min(total - first)))
}
