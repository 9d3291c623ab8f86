//! Launches the grouped product on Hopper, for the experts and for a dense MLP.

use crate::device::{Kernel, Launch, Swizzle, TensorMap, TensorMapSpec};
use crate::kernels::experts::hopper::{GROUPED_BYTES, GROUPED_THREADS, GroupedParams, TILE_COLUMNS, Term};
use crate::kernels::experts::{ExpertUnit, GroupedProduct, ROW_UNIT, TILE_ROWS};
use crate::tensor::RawView;
use crate::{DevicePtr, Result, Stream};

/// A matrix, or one for each expert, in rows that the copy engine can reach.
pub(super) type Matrix = Option<RawView>;

/// A launch, in the terms of `GroupedParams`.
#[derive(Clone, Copy, Default)]
pub(super) struct Grouped {
    /// Of each term a, b and the up's b.
    pub terms: [[Matrix; 3]; 2],
    pub out: Matrix,
    /// The gate and the up.
    pub written: [Matrix; 2],
    pub saved: [Matrix; 2],
    pub product: GroupedProduct,
    pub unit: ExpertUnit,
    pub tickets: DevicePtr,
}

/// The gate and the up, which lie side by side along `axis`, or the one projection.
pub(super) fn halves(matrix: Matrix, axis: usize, gated: bool) -> [Matrix; 2] {
    let Some(both) = matrix.filter(|_| gated) else { return [matrix, None] };
    let width = both.shape()[axis] / 2;
    [0..width, width..2 * width].map(|range| Some(both.narrowed(axis, range)))
}

fn map(stream: &Stream, matrix: Matrix, height: i32) -> Result<TensorMap> {
    let Some(view) = matrix.and_then(|view| view.as_stack()) else { return Ok(TensorMap::default()) };
    let (shape, dtype) = (view.shape(), view.dtype());
    // The stride of a dimension of size 1 is arbitrary, but the driver checks it.
    let stride = |axis: usize| if shape[axis] > 1 { view.strides()[axis] as usize * dtype.size() } else { 16 };
    stream.tensor_map(&TensorMapSpec {
        dtype,
        base: view.ptr,
        sizes: [shape[2], shape[1], shape[0], 1],
        stride_bytes: [stride(1), stride(0), 16],
        box_sizes: [64, height as usize, 1, 1],
        swizzle: Swizzle::Bytes128,
    })
}

impl Grouped {
    /// A product without a schedule.
    ///
    /// # Safety
    /// As for [`Self::launch`], but the counter may hold anything.
    pub unsafe fn launch_dense(self, stream: &Stream, kernel: &'static Kernel<GroupedParams>) -> Result<()> {
        // SAFETY: the caller's promises, and the counter is zeroed.
        unsafe {
            stream.zero(self.tickets, size_of::<i32>())?;
            self.launch(stream, kernel, (self.unit.rows as usize).div_ceil(TILE_ROWS as usize))
        }
    }

    /// `row_tiles` is the most that the result can have.
    ///
    /// # Safety
    /// The matrices and the schedule are alive, and are those that the kernel takes. What is written overlaps nothing,
    /// and the counter of tickets is 0.
    pub unsafe fn launch(
        self,
        stream: &Stream,
        kernel: &'static Kernel<GroupedParams>,
        row_tiles: usize,
    ) -> Result<()> {
        let Self { terms: [first, second], out, written, saved, mut product, unit, tickets } = self;
        let (panel, strip) = (|matrix| map(stream, matrix, 64), |matrix| map(stream, matrix, ROW_UNIT));
        let term = |[a, b, b_up]: [Matrix; 3], depth| -> Result<Term> {
            Ok(Term { a: panel(a)?, b: panel(b)?, b_up: panel(b_up)?, depth })
        };
        let column_tiles = (product.out_width as usize).div_ceil(TILE_COLUMNS as usize);
        product.column_tiles = column_tiles as i32;
        let params = GroupedParams {
            terms: [term(first, product.a_width)?, term(second, second[0].map_or(0, |a| a.shape()[1] as i32))?],
            out: strip(out)?,
            gate: strip(written[0])?,
            up: strip(written[1])?,
            saved_gate: strip(saved[0])?,
            saved_up: strip(saved[1])?,
            product,
            unit,
            tickets,
        };
        let multiprocessors = stream.properties().map_or(1, |device| device.multiprocessors);
        let blocks = multiprocessors.min(row_tiles * column_tiles);
        let launch = Launch::linear(blocks, GROUPED_THREADS as usize, GROUPED_BYTES as usize);
        // SAFETY: the caller's promises. The maps bound every box, and a gathered row is one that the sort checked.
        unsafe { stream.launch(kernel, launch, &params) }
    }
}
