//! Launches the three chunk functions, which serve every GPU.

use super::call::{ChunkStateCall, Chunks, CumsumCall, VarlenStateCall};
use super::chunk_plans::{ChunkState, VarlenState};
use super::cumsum::ChunkCumsum;
use super::faults::words;
use crate::device::{Kernel, Launch};
use crate::kernels::ssd::chunk_state::{
    CHUNK_STATE_FIXED_BYTES, CHUNK_STATE_SQUARES, CUMSUM_HEADS, CUMSUM_SHARED_BYTES, CUMSUM_THREADS, ChunkInputs,
    ChunkStateParams, CumsumParams, VARLEN_STATE_SQUARES, VarlenStateParams,
};
use crate::kernels::ssd::squares::{NARROW_SQUARE_BYTES, SIDE, SQUARE_THREADS, WIDE_SQUARE_BYTES};
use crate::kernels::{
    SSD_CHUNK_CUMSUM, SSD_CHUNK_STATE_BF16, SSD_CHUNK_STATE_FP16, SSD_CHUNK_STATE_FP32, SSD_VARLEN_STATE_BF16,
    SSD_VARLEN_STATE_FP16, SSD_VARLEN_STATE_FP32,
};
use crate::op::Declared;
use crate::ops::params::{dense_array, in_grid_layers, token_rows};
use crate::{DType, Result, Stream};

/// # Safety
/// The arguments keep the promises of [`super::call`], and their memory is alive on the stream's device.
pub(super) unsafe fn cumsum(stream: &Stream, call: &CumsumCall) -> Result<()> {
    let params = CumsumParams {
        dt: call.dt.ptr,
        token_stride: call.dt.strides()[0],
        head_stride: call.dt.strides()[1],
        a: dense_array(&Some(call.a)),
        dt_bias: dense_array(&call.dt_bias),
        offsets: dense_array(&Some(call.offsets)),
        da_cumsum: call.da_cumsum.ptr,
        dt_out: call.dt_out.ptr,
        faults: stream.fault_site(ChunkCumsum::FUNCTION, |fault| words(fault, "dt"))?,
        rule: call.rule.into(),
        dtype: call.dt.dtype().tag(),
        tokens: call.tokens as i32,
        heads: call.heads as i32,
        chunk_size: call.chunk_size as i32,
    };
    let launch = Launch {
        grid: [call.chunks, call.heads.div_ceil(CUMSUM_HEADS as usize), 1],
        block: [CUMSUM_THREADS as usize, 1, 1],
        shared_bytes: CUMSUM_SHARED_BYTES as usize,
    };
    // SAFETY: the caller's promises, and the kernel checks the offsets.
    unsafe { stream.launch(&SSD_CHUNK_CUMSUM, launch, &params) }
}

/// A kernel that makes states, for bf16, fp16 and fp32, whose blocks each take `squares` squares of B.
struct StateKernels<P: 'static> {
    function: &'static str,
    by_dtype: [&'static Kernel<P>; 3],
    squares: i32,
}

impl<P> StateKernels<P> {
    /// # Safety
    /// As for [`Stream::launch`], with a block for each part of each head of `states` states.
    unsafe fn launch(
        &self,
        stream: &Stream,
        of: &Chunks,
        states: usize,
        params: impl Fn(ChunkInputs) -> P,
    ) -> Result<()> {
        let (kernel, square_bytes) = match of.dtype {
            DType::BF16 => (self.by_dtype[0], NARROW_SQUARE_BYTES),
            DType::F16 => (self.by_dtype[1], NARROW_SQUARE_BYTES),
            _ => (self.by_dtype[2], WIDE_SQUARE_BYTES),
        };
        let parts = of.head_size.div_ceil(SIDE as usize) * of.state_size.div_ceil((self.squares * SIDE) as usize);
        let shared_bytes = ((1 + self.squares) * square_bytes + CHUNK_STATE_FIXED_BYTES) as usize;
        let faults = stream.fault_site(self.function, |fault| words(fault, "x"))?;
        in_grid_layers(states, |first_state, count| {
            let inputs = ChunkInputs {
                x: token_rows(&of.x.with_unit_dimension(0)),
                b: token_rows(&of.b.with_unit_dimension(0)),
                dt: of.dt.ptr,
                da_cumsum: of.da_cumsum.ptr,
                faults,
                tokens: of.tokens as i32,
                heads: of.heads as i32,
                group: (of.heads / of.groups) as i32,
                head_size: of.head_size as i32,
                state_size: of.state_size as i32,
                chunks: of.chunks as i32,
                chunk_size: of.chunk_size as i32,
                first_state,
            };
            let launch =
                Launch { grid: [parts, of.heads, count], block: [SQUARE_THREADS as usize, 1, 1], shared_bytes };
            // SAFETY: the caller's promise.
            unsafe { stream.launch(kernel, launch, &params(inputs)) }
        })
    }
}

/// # Safety
/// As for [`cumsum`].
pub(super) unsafe fn chunk_state(stream: &Stream, call: &ChunkStateCall) -> Result<()> {
    let kernels = StateKernels {
        function: ChunkState::FUNCTION,
        by_dtype: [&SSD_CHUNK_STATE_BF16, &SSD_CHUNK_STATE_FP16, &SSD_CHUNK_STATE_FP32],
        squares: CHUNK_STATE_SQUARES,
    };
    let (offsets, states) = (dense_array(&Some(call.offsets)), dense_array(&Some(call.states)));
    let params = |inputs| ChunkStateParams { inputs, offsets, states };
    // SAFETY: the caller's promises, and the kernels check the offsets.
    unsafe { kernels.launch(stream, &call.inputs, call.inputs.chunks, params) }
}

/// # Safety
/// As for [`cumsum`].
pub(super) unsafe fn varlen_state(stream: &Stream, call: &VarlenStateCall) -> Result<()> {
    let kernels = StateKernels {
        function: VarlenState::FUNCTION,
        by_dtype: [&SSD_VARLEN_STATE_BF16, &SSD_VARLEN_STATE_FP16, &SSD_VARLEN_STATE_FP32],
        squares: VARLEN_STATE_SQUARES,
    };
    let params = |inputs| VarlenStateParams {
        inputs,
        cu_seqlens: dense_array(&Some(call.cu_seqlens)),
        last_chunks: dense_array(&call.indexed.map(|[last_chunks, _]| last_chunks)),
        chunk_offsets: dense_array(&call.indexed.map(|[_, offsets]| offsets)),
        chunk_states: dense_array(&Some(call.chunk_states)),
        initial_states: dense_array(&call.initial_states),
        states: call.states.ptr,
    };
    // SAFETY: the caller's promises. The kernels check every index.
    unsafe { kernels.launch(stream, &call.inputs, call.sequences, params) }
}
