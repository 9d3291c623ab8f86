//! Describes a call's tensors to the copy engine.

use super::super::call::{Call, Shape};
use crate::kernels::delta_rule::hopper::{DenseRows, HEAD_SIZE, InputMaps};
use crate::ops::params::panel_map;
use crate::tensor::RawView;
use crate::{DType, DevicePtr, Result, Stream, TensorSpec};

/// Dense [B, T, heads, 128] at `data`.
pub(super) fn dense_rows(
    stream: &Stream,
    shape: &Shape,
    heads: usize,
    dtype: DType,
    data: DevicePtr,
) -> Result<DenseRows> {
    let spec = TensorSpec::of(dtype, &[shape.batch, shape.tokens, heads, HEAD_SIZE as usize]);
    Ok(DenseRows { map: panel_map(stream, &RawView::dense(stream.device(), data, spec))?, data })
}

pub(super) fn input_maps(stream: &Stream, call: &Call) -> Result<InputMaps> {
    Ok(InputMaps { q: panel_map(stream, &call.q)?, k: panel_map(stream, &call.k)?, g: panel_map(stream, &call.g)? })
}
