//! A call's tensors and options, as the kernels' parameters hold them.

use super::super::call::{Beta, CHUNK, Call, Gate, Shape};
use crate::device::{Swizzle, TensorMap, TensorMapSpec};
use crate::kernels::delta_rule::hopper::{
    DenseRows, GATE_BOUNDED, GATE_GIVEN, GATE_UNBOUNDED, HEAD_SIZE, ScanInputs, TokenTensor,
};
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

/// The address and type tag of a tensor that may be absent.
pub(super) fn tagged(view: &Option<RawView>) -> (DevicePtr, i32) {
    view.map_or((DevicePtr::NULL, 0), |view| (view.ptr, view.dtype().tag()))
}

fn token_tensor(view: &RawView) -> TokenTensor {
    TokenTensor { data: view.ptr, strides: [0, 1, 2].map(|axis| view.strides()[axis]), dtype: view.dtype().tag() }
}

/// `states` are the call's other states. They all share one layout.
pub(super) fn scan_inputs(stream: &Stream, call: &Call, states: [Option<RawView>; 2]) -> Result<ScanInputs> {
    let state = call.initial_state.or(states[0]).or(states[1]);
    let (gate_kind, lower_bound) = match call.rule.gate {
        Gate::Given => (GATE_GIVEN, 0.0),
        Gate::Unbounded => (GATE_UNBOUNDED, 0.0),
        Gate::Bounded(bound) => (GATE_BOUNDED, bound),
    };
    let ((a_log, a_log_dtype), (dt_bias, dt_bias_dtype)) = (tagged(&call.a_log), tagged(&call.dt_bias));
    Ok(ScanInputs {
        q: panel_map(stream, &call.q)?,
        k: panel_map(stream, &call.k)?,
        g: panel_map(stream, &call.g)?,
        gate: token_tensor(&call.g),
        beta: token_tensor(&call.beta),
        a_log,
        dt_bias,
        a_log_dtype,
        dt_bias_dtype,
        gate_kind,
        lower_bound,
        beta_ceiling: match call.rule.beta {
            Beta::Given => 0.0,
            Beta::Sigmoid => 1.0,
            Beta::DoubledSigmoid => 2.0,
        },
        scale: call.rule.scale,
        normalize: call.rule.normalize.into(),
        tokens: call.shape.tokens as i32,
        heads: call.shape.value_heads as i32,
        group: call.shape.group() as i32,
        values_first: state.is_some_and(|state| state.strides().last() != Some(&1)).into(),
    })
}
