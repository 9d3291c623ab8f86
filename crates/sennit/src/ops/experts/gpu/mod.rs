//! The passes of both GPU routes, which differ only in how they run a product. `kernels/experts/params.cuh` explains
//! the terms.
//!
//! The unsafe functions need tensors that are alive and meet the problem's needs, of which those that are written overlap
//! nothing, and the memory that was carved.

mod portable;
mod schedule;
mod tuned;

use self::schedule::Sorted;
use super::problem::Problem;
use super::{ExpertsGradients, ExpertsIncoming, ExpertsInputs, ExpertsOutputs};
use crate::kernels::experts::hopper::TILE_COLUMNS;
use crate::kernels::experts::{
    BY_PLAIN, BY_TRANSPOSED, ExpertUnit, GATHER_A, GATHER_B, GATHER_NONE, GroupedProduct, OVER_ROWS, TILE_ROWS,
};
use crate::op::check::raw;
use crate::tensor::Arena;
use crate::{DevicePtr, Result, Route, Stream};

/// The six products. Each of the forward's two has one for its input's gradient, and one for its weight's.
#[derive(Clone, Copy, PartialEq)]
enum Product {
    /// It ends in the unit.
    Up,
    Down,
    /// It ends in the unit's backward.
    DownBackward,
    UpBackward,
    DownGradient,
    UpGradient,
}

/// What all products of a pass share.
struct Pass {
    problem: Problem,
    route: Route,
    sorted: Sorted,
    unit: ExpertUnit,
}

impl Pass {
    fn carve(arena: &mut Arena, problem: &Problem, route: Route) -> Self {
        let Problem { gated, relu2, inner, .. } = *problem;
        let (hidden, rows) = (take_rows(arena, problem, inner), problem.rows() as i32);
        let unit = ExpertUnit { hidden, rows, width: inner as i32, gated, relu2, ..ExpertUnit::default() };
        Self { problem: *problem, route, sorted: Sorted::carve(arena, problem), unit }
    }

    unsafe fn multiply(&self, stream: &Stream, which: Product, [a, b, out]: [DevicePtr; 3]) -> Result<()> {
        let [width, inner, up_rows] =
            [self.problem.width, self.problem.inner, self.problem.up_rows()].map(|n| n as i32);
        // A pass runs each of its products once, and they differ in their counter of tickets.
        let (form, gather, a_width, out_width, counter) = match which {
            Product::Up => (BY_TRANSPOSED, GATHER_A, width, up_rows, 0),
            Product::Down => (BY_TRANSPOSED, GATHER_NONE, inner, width, 1),
            Product::DownBackward => (BY_PLAIN, GATHER_A, width, inner, 0),
            Product::UpBackward => (BY_PLAIN, GATHER_NONE, up_rows, width, 1),
            Product::DownGradient => (OVER_ROWS, GATHER_A, width, inner, 2),
            Product::UpGradient => (OVER_ROWS, GATHER_B, up_rows, width, 3),
        };
        let (schedule, dtype) = (self.sorted.schedule, self.problem.dtype.tag());
        let product = GroupedProduct { schedule, a, b, out, form, gather, a_width, out_width, column_tiles: 0, dtype };
        // SAFETY: the caller's promises.
        unsafe {
            match self.route {
                Route::Hopper => tuned::multiply(stream, self, which, product, self.sorted.counter(counter)),
                _ => portable::multiply(stream, self, which, product),
            }
        }
    }

    /// The most tiles of rows that a product's results can have.
    fn row_tiles(&self, product: &GroupedProduct) -> usize {
        let (problem, tile) = (&self.problem, TILE_ROWS as usize);
        match product.form {
            OVER_ROWS => problem.experts * (product.a_width as usize).div_ceil(tile),
            _ => problem.pairs() / tile + problem.experts.min(problem.pairs()),
        }
    }
}

/// Room for the most sorted rows.
fn take_rows(arena: &mut Arena, problem: &Problem, width: usize) -> DevicePtr {
    arena.take_bytes(problem.rows() * width * problem.dtype.size())
}

pub(super) struct Forward {
    pass: Pass,
    results: DevicePtr,
}

impl Forward {
    /// `keeps` says whether the caller takes the first product.
    pub fn carve(arena: &mut Arena, problem: &Problem, route: Route, keeps: bool) -> Self {
        let mut pass = Pass::carve(arena, problem, route);
        if route == Route::Portable && !keeps {
            pass.unit.projected = take_rows(arena, problem, problem.up_rows());
        }
        Self { pass, results: take_rows(arena, problem, problem.width) }
    }

    pub unsafe fn run(self, stream: &Stream, inputs: &ExpertsInputs, outputs: &ExpertsOutputs) -> Result<()> {
        let Self { mut pass, results } = self;
        let hidden = pass.unit.hidden;
        // SAFETY: the caller's promises.
        unsafe {
            pass.sorted.sort(stream, inputs)?;
            if let Some(kept) = raw(&outputs.projected) {
                pass.unit.projected = kept.ptr;
                pass.sorted.clear_unused(stream, kept)?;
            }
            pass.multiply(stream, Product::Up, [inputs.hidden_states.ptr(), inputs.up_weight.ptr(), hidden])?;
            pass.multiply(stream, Product::Down, [hidden, inputs.down_weight.ptr(), results])?;
            pass.sorted.sum(stream, results, outputs.out.raw.ptr)
        }
    }
}

pub(super) struct Backward {
    pass: Pass,
    /// How many parts of each scale's gradient the unit's backward leaves.
    parts: usize,
    d_rows: DevicePtr,
}

impl Backward {
    pub fn carve(arena: &mut Arena, problem: &Problem, route: Route, to: &ExpertsGradients) -> Self {
        let mut pass = Pass::carve(arena, problem, route);
        let parts = if route == Route::Hopper { problem.inner.div_ceil(TILE_COLUMNS as usize) } else { 1 };
        pass.unit.d_projected = take_rows(arena, problem, problem.up_rows());
        pass.unit.d_scales = arena.take::<f32>(parts * problem.rows());
        // The rows of dx are summed before the first weight's gradient is written, so they may borrow its place.
        let has_room = to.up_weight.is_some() && problem.rows() <= problem.experts * problem.up_rows();
        let needs_rows = to.hidden_states.is_some() && !has_room;
        Self {
            pass,
            parts,
            d_rows: if needs_rows { take_rows(arena, problem, problem.width) } else { DevicePtr::NULL },
        }
    }

    pub unsafe fn run(
        self,
        stream: &Stream,
        inputs: &ExpertsInputs,
        from: &ExpertsIncoming,
        to: &ExpertsGradients,
    ) -> Result<()> {
        let Self { mut pass, parts, d_rows } = self;
        pass.unit.projected = from.projected.ptr();
        let (ExpertUnit { hidden, d_projected, .. }, d_out) = (pass.unit, from.d_out.ptr());
        let d_up = raw(&to.up_weight).map(|view| view.ptr);
        // SAFETY: the caller's promises.
        unsafe {
            pass.sorted.sort(stream, inputs)?;
            pass.multiply(stream, Product::DownBackward, [d_out, inputs.down_weight.ptr(), hidden])?;
            if let Some(d_scales) = raw(&to.top_k_weights) {
                pass.sorted.scale_gradients(stream, pass.unit.d_scales, parts, d_scales)?;
            }
            if let Some(d_down) = raw(&to.down_weight) {
                pass.multiply(stream, Product::DownGradient, [d_out, hidden, d_down.ptr])?;
            }
            if let Some(dx) = raw(&to.hidden_states) {
                let d_rows = d_up.filter(|_| d_rows == DevicePtr::NULL).unwrap_or(d_rows);
                pass.multiply(stream, Product::UpBackward, [d_projected, inputs.up_weight.ptr(), d_rows])?;
                pass.sorted.sum(stream, d_rows, dx.ptr)?;
            }
            let x = inputs.hidden_states.ptr();
            d_up.map_or(Ok(()), |d_up| pass.multiply(stream, Product::UpGradient, [d_projected, x, d_up]))
        }
    }
}
