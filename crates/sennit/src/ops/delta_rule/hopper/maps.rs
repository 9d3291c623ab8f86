//! Describes a call's tensors to the copy engine.

use super::super::call::{CHUNK, Call, Shape};
use crate::device::{Swizzle, TensorMap, TensorMapSpec};
use crate::kernels::delta_rule::hopper::{DenseRows, HEAD_SIZE, InputMaps};
use crate::tensor::RawView;
use crate::{DType, DevicePtr, Result, Stream, TensorSpec};

const PANEL_COLUMNS: usize = 64;

/// The map of rows [B, T, heads, 128], whose box is one panel of a chunk.
pub(super) fn panel_map(stream: &Stream, rows: &RawView) -> Result<TensorMap> {
    let (shape, dtype) = (rows.shape(), rows.dtype());
    // The stride of a dimension of size 1 is arbitrary, but the driver checks it.
    let stride = |axis: usize| if shape[axis] > 1 { rows.strides()[axis] as usize * dtype.size() } else { 16 };
    stream.tensor_map(&TensorMapSpec {
        dtype,
        base: rows.ptr,
        sizes: [shape[3], shape[2], shape[1], shape[0]],
        stride_bytes: [stride(2), stride(1), stride(0)],
        box_sizes: [PANEL_COLUMNS, 1, CHUNK, 1],
        swizzle: if dtype == DType::BF16 { Swizzle::Bytes128 } else { Swizzle::None },
    })
}

/// Dense [B, T, HV, 128] at `data`.
pub(super) fn dense_rows(stream: &Stream, shape: &Shape, dtype: DType, data: DevicePtr) -> Result<DenseRows> {
    let spec = TensorSpec::of(dtype, &[shape.batch, shape.tokens, shape.value_heads, HEAD_SIZE as usize]);
    Ok(DenseRows { map: panel_map(stream, &RawView::dense(stream.device(), data, spec))?, data })
}

pub(super) fn input_maps(stream: &Stream, call: &Call) -> Result<InputMaps> {
    Ok(InputMaps { q: panel_map(stream, &call.q)?, k: panel_map(stream, &call.k)?, g: panel_map(stream, &call.g)? })
}
