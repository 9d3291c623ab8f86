//! Describes tensors and batches to GPU kernels.

use crate::device::{Swizzle, TensorMap, TensorMapSpec};
use crate::kernels::tiles::{DenseArray, TokenRows};
use crate::tensor::RawView;
use crate::{DType, Result, Stream};

pub(crate) fn token_rows(view: &RawView) -> TokenRows {
    let strides = view.strides();
    TokenRows {
        data: view.ptr,
        batch_stride: strides[0],
        token_stride: strides[1],
        head_stride: strides[2],
        dtype: view.dtype().tag(),
    }
}

pub(crate) fn dense_array(view: &Option<RawView>) -> DenseArray {
    view.map_or_else(DenseArray::default, |view| DenseArray { data: view.ptr, dtype: view.dtype().tag() })
}

/// Calls `launch(first, count)` for runs of `total` items, each of which fits a grid's z.
pub(super) fn in_grid_layers(total: usize, mut launch: impl FnMut(i32, usize) -> Result<()>) -> Result<()> {
    let most = usize::from(u16::MAX);
    (0..total).step_by(most).try_for_each(|first| launch(first as i32, most.min(total - first)))
}

/// The copy engine's map of rows [B, T, heads, size], whose box is a panel: 64 tokens by 64 channels of one head.
pub(super) fn panel_map(stream: &Stream, rows: &RawView) -> Result<TensorMap> {
    let (shape, dtype) = (rows.shape(), rows.dtype());
    // The stride of a dimension of size 1 is arbitrary, but the driver checks it.
    let stride = |axis: usize| if shape[axis] > 1 { rows.strides()[axis] as usize * dtype.size() } else { 16 };
    stream.tensor_map(&TensorMapSpec {
        dtype,
        base: rows.ptr,
        sizes: [shape[3], shape[2], shape[1], shape[0]],
        stride_bytes: [stride(2), stride(1), stride(0)],
        box_sizes: [64, 1, 64, 1],
        swizzle: if dtype == DType::BF16 { Swizzle::Bytes128 } else { Swizzle::None },
    })
}
