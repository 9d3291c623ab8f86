//! A projection with one order of summation for each weight's shape, so that a row's bits do not depend on the others.
//!
//! On a GPU each result is one sum in fp32 over the weight's columns in order, and then over the adapter's. Tensor cores
//! take 16 at a time, where the factors have the same 16-bit dtype and widths that 8 divides.

use super::hopper::Grouped;
use crate::device::Launch;
use crate::kernels::experts::portable::{
    LinearParams, LinearTerm, PRODUCT_COLUMNS, PRODUCT_THREADS, PitchedArray, SCALAR_BYTES, TENSOR_BYTES,
};
use crate::kernels::experts::{ExpertUnit, GroupedProduct, TILE_ROWS};
use crate::kernels::{LINEAR_BF16, LINEAR_PORTABLE_ANY, LINEAR_PORTABLE_BF16, LINEAR_PORTABLE_FP16};
use crate::op::check::raw;
use crate::op::stage::{Need, Staging};
use crate::op::{Op, Work, operation};
use crate::ops::cpu::ordered;
use crate::ops::params::dense_array;
use crate::tensor::{HostView, RawView};
use crate::{DType, Result, Route, Stream, TensorSpec, View, ViewMut, error::ensure};

const MAX_SIZE: usize = 1 << 24;

operation! {
    /// `out = x weight^T + low adapter^T + bias`, rounded once.
    pub struct Linear, plan LinearPlan, function "linear", operator "linear";
    /// The factors, with any strides. None is float64.
    inputs LinearInputs {
        x: View<'a> = Float[T, K],
        weight: View<'a> = Float[N, K];
        bias: Option<View<'a>> = Float[N],
        /// It comes together with `adapter`.
        low: Option<View<'a>> = Like(x)[T, R],
        adapter: Option<View<'a>> = Like(x)[N, R],
    };
    /// The result's dtype.
    options LinearOptions {
        /// It is fp32, and not x's.
        wide: bool = false,
    };
    /// The result.
    outputs LinearOutputs {
        out: ViewMut<'a> = Float[T, N],
    };
}

impl Op for Linear {
    /// The result's dtype.
    type Problem<'a> = DType;

    fn check(_: &Stream, inputs: &LinearInputs<'_>, options: &LinearOptions) -> Result<DType> {
        ensure!(inputs.low.is_some() == inputs.adapter.is_some(), "low and adapter: expected both or neither");
        for (name, view) in [("x", Some(inputs.x)), ("weight", Some(inputs.weight)), ("low", inputs.low)] {
            let Some(view) = view else { continue };
            ensure!(view.dtype() != DType::F64, "{name} has dtype float64: expected bfloat16, float16 or float32");
            let shape = view.shape();
            ensure!(shape.iter().all(|&size| size < MAX_SIZE), "{name} has shape {shape:?}: expected sizes below 2^24");
        }
        Ok(if options.wide { DType::F32 } else { inputs.x.dtype() })
    }

    fn spec(plan: &LinearPlan<'_>, name: &str) -> Result<Option<TensorSpec>> {
        let shape = [plan.inputs.x.shape()[0], plan.inputs.weight.shape()[0]];
        (name == "out").then(|| TensorSpec::new(plan.problem, &shape)).transpose()
    }

    unsafe fn forward(plan: &LinearPlan<'_>, outputs: &LinearOutputs<'_>, work: Work<'_>) -> Result<()> {
        let (LinearInputs { x, weight, bias, low, adapter }, out) = (&plan.inputs, outputs.out.raw);
        if out.spec().elements() == 0 {
            return work.direct(|| Ok(()));
        }
        let (dtype, route, stream) = (x.dtype(), plan.choice().route, plan.stream);
        let terms = [Some([x.raw, weight.raw]), low.zip(*adapter).map(|(low, adapter)| [low.raw, adapter.raw])];
        let terms = terms.map(|term| term.filter(|[a, _]| a.shape()[1] > 0));
        let has_pieces =
            dtype.size() == 2 && weight.dtype() == dtype && terms.iter().flatten().all(|[a, _]| a.shape()[1] % 8 == 0);
        let is_plain = bias.is_none() && terms[0].is_some() && out.dtype() == DType::BF16 && out.shape()[1] % 8 == 0;
        let is_tuned = route == Route::Hopper && has_pieces && is_plain;
        let need = |view: &RawView, in_pieces| match view.strides() {
            _ if route == Route::Cpu => Need::Any,
            &[pitch, _] if i32::try_from(pitch).is_err() => Need::Dense(view.dtype()),
            _ if in_pieces => Need::Rows(view.dtype()),
            [_, 1] => Need::Any,
            _ => Need::Flat,
        };
        let describe = |s: &mut Staging<'_>| {
            let terms = terms.map(|term| term.map(|term| term.map(|view| s.input(view, need(&view, has_pieces)))));
            let bias = raw(bias).map(|&view| s.input(view, Need::Dense(DType::F32)));
            (terms, bias, s.output(out, need(&out, is_tuned)), s.reserve(if is_tuned { size_of::<i32>() } else { 0 }))
        };
        // SAFETY: the caller's promises, and staging meets each route's needs.
        unsafe {
            work.run(describe, |&(terms, bias, out, tickets)| {
                if route == Route::Cpu {
                    let host = |view| HostView::new(view);
                    let terms = Vec::from_iter(terms.into_iter().flatten().map(|term| term.map(host)));
                    ordered::multiply(&terms, bias.map(host), host(out))
                } else if is_tuned {
                    Grouped { tickets, ..grouped(terms, out) }.launch_dense(stream, &LINEAR_BF16)
                } else {
                    portable(stream, terms, bias, out, has_pieces.then_some(dtype))
                }
            })
        }
    }
}

/// The two factors of each term that has columns.
type Terms = [Option<[RawView; 2]>; 2];

fn grouped(terms: Terms, out: RawView) -> Grouped {
    let (a_width, out_width) = (terms[0].map_or(0, |[a, _]| a.shape()[1] as i32), out.shape()[1] as i32);
    Grouped {
        terms: terms.map(|term| [term.map(|[a, _]| a), term.map(|[_, b]| b), None]),
        out: Some(out),
        product: GroupedProduct { a_width, out_width, ..GroupedProduct::default() },
        unit: ExpertUnit { rows: out.shape()[0] as i32, ..ExpertUnit::default() },
        ..Grouped::default()
    }
}

/// # Safety
/// The views are alive, and have rows of stride 1, which are whole aligned pieces if `pieces` gives their dtype. The
/// bias is dense fp32, and `out` overlaps nothing.
unsafe fn portable(
    stream: &Stream,
    terms: Terms,
    bias: Option<RawView>,
    out: RawView,
    pieces: Option<DType>,
) -> Result<()> {
    let pitched = |view: RawView| PitchedArray { array: dense_array(&Some(view)), pitch: view.strides()[0] as i32 };
    let term = |[a, b]: [RawView; 2]| LinearTerm { a: pitched(a), b: pitched(b), depth: a.shape()[1] as i32 };
    let (rows, columns) = (out.shape()[0], out.shape()[1]);
    let params = LinearParams {
        terms: terms.map(|each| each.map(term).unwrap_or_default()),
        out: pitched(out),
        bias: RawView::ptr_or_null(&bias),
        rows: rows as i32,
        columns: columns as i32,
    };
    let (kernel, bytes) = match pieces {
        None => (&LINEAR_PORTABLE_ANY, SCALAR_BYTES),
        Some(DType::BF16) => (&LINEAR_PORTABLE_BF16, TENSOR_BYTES),
        Some(_) => (&LINEAR_PORTABLE_FP16, TENSOR_BYTES),
    };
    let tiles = rows.div_ceil(TILE_ROWS as usize) * columns.div_ceil(PRODUCT_COLUMNS as usize);
    // SAFETY: the caller's promises, and a block's windows end with the matrices.
    unsafe { stream.launch(kernel, Launch::linear(tiles, PRODUCT_THREADS as usize, bytes as usize), &params) }
}
