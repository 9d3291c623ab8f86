//! One token's projections on a GPU, with the steps before and after them, in one launch.
//!
//! The unsafe function asks for the promises of [`crate::ops::layer::decoder`].

use super::norm::Norm;
use crate::device::Launch;
use crate::kernels::decoder::*;
use crate::kernels::{DECODER_HOPPER_MATVEC, DECODER_MATVEC};
use crate::ops::layer::decoder::launch;
use crate::ops::layer::project;
use crate::ops::params::dense_array;
use crate::tensor::RawView;
use crate::{DevicePtr, Result, Route, Stream};

/// A slab is at most this large unless its rows are very long, so that the blocks of several kernels fit side by side.
const SLAB_BYTES: usize = 40 << 10;

/// The step after some projections.
#[derive(Clone, Copy)]
pub(super) enum Finish {
    Nothing,
    /// `sum` is the first result plus x. It may be that result's own buffer.
    Residual {
        x: RawView,
        sum: RawView,
    },
    /// SwiGLU of the first two results.
    Gated {
        product: RawView,
    },
}

pub(super) struct Matvec {
    params: MatvecParams,
    shared_bytes: usize,
}

impl Matvec {
    /// `None` unless there is one token on a GPU, in whole runs, and two rows of a weight fit in shared memory.
    pub fn new(
        stream: &Stream,
        x: RawView,
        norm: Option<Norm>,
        projections: &[project::Projection<'_>],
    ) -> Option<Self> {
        let (gpu, columns) = (stream.properties()?, x.spec().elements());
        if x.shape()[0] != 1 || !columns.is_multiple_of(RUN as usize) || !x.ptr.is_aligned_to(16) {
            return None;
        }
        let row_bytes = x.spec().bytes();
        let slab_rows = 1 << (SLAB_BYTES / row_bytes).clamp(2, MOST_SLAB_ROWS as usize).ilog2();
        let factors = norm.map_or(0, |_| columns * size_of::<f32>());
        let shared_bytes = MATVEC_HEADER_BYTES as usize + slab_rows * row_bytes + factors;
        let mut params = MatvecParams {
            x: x.ptr,
            norm: norm.map(Norm::describe).unwrap_or_default(),
            finish: FINISH_NOTHING,
            columns: columns as i32,
            slab_rows: slab_rows as i32,
            dtype: x.dtype().tag(),
            ..MatvecParams::default()
        };
        for (place, (weight, out)) in params.projections.iter_mut().zip(projections) {
            *place = Projection { weight: weight.ptr(), out: out.ptr, rows: weight.shape()[0] as i32 };
        }
        (shared_bytes <= gpu.shared_memory_per_block).then_some(Self { params, shared_bytes })
    }

    pub fn finished_by(mut self, finish: Finish) -> Self {
        let params = &mut self.params;
        (params.finish, params.residual, params.result) = match finish {
            Finish::Nothing => (FINISH_NOTHING, DevicePtr::NULL, DevicePtr::NULL),
            Finish::Residual { x, sum } => (FINISH_RESIDUAL, x.ptr, sum.ptr),
            Finish::Gated { product } => (FINISH_GATED, DevicePtr::NULL, product.ptr),
        };
        self
    }

    /// Follows the first projection with a convolution, whose filter is `[C, 1, W]`.
    pub fn convolved(mut self, filter: RawView, history: RawView, out: RawView) -> Self {
        let taps = filter.shape()[2] as i32;
        self.params.convolution = Convolution { filter: dense_array(&Some(filter)), history: history.ptr, taps };
        (self.params.finish, self.params.result) = (FINISH_CONVOLUTION, out.ptr);
        self
    }

    pub unsafe fn run(&self, stream: &Stream, route: Route) -> Result<()> {
        let (rows, slab_rows) =
            (self.params.projections.map(|part| part.rows as usize), self.params.slab_rows as usize);
        let blocks = match self.params.finish {
            FINISH_GATED => rows[0].div_ceil(slab_rows / 2),
            _ => rows.iter().map(|rows| rows.div_ceil(slab_rows)).sum(),
        };
        let geometry = Launch::linear(blocks, MATVEC_THREADS as usize, self.shared_bytes);
        // SAFETY: the caller's promise, and the blocks are exactly the slabs.
        unsafe { launch(stream, route, [&DECODER_MATVEC, &DECODER_HOPPER_MATVEC], geometry, &self.params) }
    }
}
