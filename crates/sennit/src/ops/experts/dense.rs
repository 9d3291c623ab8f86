//! The two products of a dense MLP that end in its activation, for the fused layers. They have only the Hopper route:
//! elsewhere a library's product and a row kernel do the same. Not a stable interface.

use super::hopper::{Grouped, halves};
use crate::device::Kernel;
use crate::kernels::experts::hopper::GroupedParams;
use crate::kernels::experts::{ExpertUnit, GroupedProduct};
use crate::kernels::{MLP_DOWN_BACKWARD_BF16, MLP_DOWN_BACKWARD_FP16, MLP_UP_BF16, MLP_UP_FP16};
use crate::op::check::raw;
use crate::op::stage::{Need, Staging};
use crate::op::{Op, Work, operation};
use crate::tensor::RawView;
use crate::{DType, Result, Route, Stream, View, ViewMut, error::ensure};

operation! {
    /// `hidden = act(gate) up`, where `gate = x gate_weight^T + low gate_adapter^T`, and likewise the up.
    pub struct MlpUp, plan MlpUpPlan, function "mlp", operator "mlp_up";
    /// With one projection, that takes the gate's place.
    inputs MlpUpInputs {
        x: View<'a> = Activation[T, H],
        gate_weight: View<'a> = Like(x)[I, H];
        up_weight: Option<View<'a>> = Like(x)[I, H],
        /// With it, each weight has an adapter.
        low: Option<View<'a>> = Like(x)[T, R],
        gate_adapter: Option<View<'a>> = Like(x)[I, R],
        up_adapter: Option<View<'a>> = Like(x)[I, R],
    };
    /// The activation.
    options MlpOptions {
        /// It is `max(x, 0)^2`, and not SiLU.
        relu2: bool = false,
    };
    /// The activation is that of the rounded projections.
    outputs MlpUpOutputs {
        hidden: ViewMut<'a> = Like(x)[T, I];
        /// The gate, and then the up.
        projected: Option<ViewMut<'a>> = Like(x)[T, both] if with_projected,
    };
}

operation! {
    /// The projections' gradients, where that of `hidden` is `d_out down_weight + d_low adapter`.
    pub struct MlpDownBackward, plan MlpDownBackwardPlan, function "mlp_backward", operator "mlp_down_gradients";
    /// What the backward has.
    inputs MlpDownInputs {
        d_out: View<'a> = Activation[T, O],
        down_weight: View<'a> = Like(d_out)[O, I],
        /// As [`MlpUp`] wrote it.
        projected: View<'a> = Like(d_out)[T, both];
        d_low: Option<View<'a>> = Like(d_out)[T, R],
        adapter: Option<View<'a>> = Like(d_out)[R, I],
    };
    options MlpOptions;
    /// What it gives.
    outputs MlpDownOutputs {
        d_projected: ViewMut<'a> = Like(d_out)[T, both];
        /// The forward's once more.
        hidden: Option<ViewMut<'a>> = Like(d_out)[T, I] if with_hidden,
    };
}

/// The unit of a call whose tensors have these columns.
fn check_unit(first: &View<'_>, widths: [usize; 3], gated: bool, options: &MlpOptions) -> Result<ExpertUnit> {
    let (dtype, rows) = (first.dtype(), first.shape()[0]);
    ensure!(dtype.size() == 2, "the MLP has dtype {dtype}: expected bfloat16 or float16");
    ensure!(
        (1..1 << 24).contains(&rows) && widths.iter().all(|width| (1..=1 << 20).contains(width) && width % 8 == 0),
        "the MLP has {rows} rows and widths {widths:?}: expected 1 to 2^24, and multiples of 8 up to 2^20"
    );
    Ok(ExpertUnit { rows: rows as i32, width: widths[1] as i32, gated, relu2: options.relu2, ..ExpertUnit::default() })
}

fn both(unit: &ExpertUnit) -> usize {
    (unit.width as usize) << usize::from(unit.gated)
}

fn rank(low: &Option<View<'_>>) -> usize {
    low.map_or(8, |low| low.shape()[1])
}

/// # Safety
/// That of [`Op::forward`], and `describe` gives the kernels' matrices.
unsafe fn run(
    (stream, route): (&Stream, Route),
    work: Work<'_>,
    kernel: &'static Kernel<GroupedParams>,
    describe: impl Fn(&mut Staging<'_>) -> Grouped,
) -> Result<()> {
    ensure!(route == Route::Hopper, "the MLP's fused products need the hopper route, and not the {route} route");
    let describe = |s: &mut Staging<'_>| Grouped { tickets: s.reserve(size_of::<i32>()), ..describe(s) };
    // SAFETY: the caller's promises.
    unsafe { work.run(describe, |grouped| grouped.launch_dense(stream, kernel)) }
}

impl Op for MlpUp {
    type Problem<'a> = ExpertUnit;

    fn check(_: &Stream, inputs: &MlpUpInputs<'_>, options: &MlpOptions) -> Result<ExpertUnit> {
        let (gated, adapts) = (inputs.up_weight.is_some(), inputs.low.is_some());
        ensure!(
            (inputs.gate_adapter.is_some(), inputs.up_adapter.is_some()) == (adapts, adapts && gated),
            "low and the adapters do not match: expected none, or low and an adapter for each weight"
        );
        check_unit(&inputs.x, [inputs.x.shape()[1], inputs.gate_weight.shape()[0], rank(&inputs.low)], gated, options)
    }

    fn size(plan: &MlpUpPlan<'_>, _: &str) -> Option<usize> {
        Some(both(&plan.problem))
    }

    unsafe fn forward(plan: &MlpUpPlan<'_>, outputs: &MlpUpOutputs<'_>, work: Work<'_>) -> Result<()> {
        let (unit, dtype) = (plan.problem, plan.inputs.x.dtype());
        let describe = |s: &mut Staging<'_>| {
            let (from, to) = (s.all(&plan.inputs, |_| Need::Rows(dtype)), s.all(outputs, |_| Need::Rows(dtype)));
            let terms = [
                [Some(from.x), Some(from.gate_weight), from.up_weight],
                [from.low, from.gate_adapter, from.up_adapter],
            ];
            let (projected, a_width) = (raw(&to.projected).copied(), from.x.shape()[1] as i32);
            Grouped {
                terms: terms.map(|term| term.map(|view| raw(&view).copied())),
                out: Some(to.hidden.raw),
                written: halves(projected, 1, unit.gated),
                product: GroupedProduct { a_width, out_width: both(&unit) as i32, ..GroupedProduct::default() },
                unit: ExpertUnit { projected: RawView::ptr_or_null(&projected), ..unit },
                ..Grouped::default()
            }
        };
        let kernel = if dtype == DType::BF16 { &MLP_UP_BF16 } else { &MLP_UP_FP16 };
        // SAFETY: the caller's promises.
        unsafe { run((plan.stream, plan.choice().route), work, kernel, describe) }
    }
}

impl Op for MlpDownBackward {
    type Problem<'a> = ExpertUnit;

    fn check(_: &Stream, inputs: &MlpDownInputs<'_>, options: &MlpOptions) -> Result<ExpertUnit> {
        ensure!(inputs.d_low.is_some() == inputs.adapter.is_some(), "d_low and adapter: expected both or neither");
        let (weight, columns) = (inputs.down_weight.shape(), inputs.projected.shape()[1]);
        check_unit(&inputs.d_out, [weight[0], weight[1], rank(&inputs.d_low)], columns > weight[1], options)
    }

    fn size(plan: &MlpDownBackwardPlan<'_>, _: &str) -> Option<usize> {
        Some(both(&plan.problem))
    }

    unsafe fn forward(plan: &MlpDownBackwardPlan<'_>, outputs: &MlpDownOutputs<'_>, work: Work<'_>) -> Result<()> {
        let (unit, dtype) = (plan.problem, plan.inputs.d_out.dtype());
        let describe = |s: &mut Staging<'_>| {
            let (from, to) = (s.all(&plan.inputs, |_| Need::Rows(dtype)), s.all(outputs, |_| Need::Rows(dtype)));
            let terms = [[Some(from.d_out), Some(from.down_weight), None], [from.d_low, from.adapter, None]];
            let (hidden, a_width) = (raw(&to.hidden).copied(), from.d_out.shape()[1] as i32);
            let out = RawView::ptr_or_null(&hidden);
            Grouped {
                terms: terms.map(|term| term.map(|view| raw(&view).copied())),
                out: hidden,
                written: halves(Some(to.d_projected.raw), 1, unit.gated),
                saved: halves(Some(from.projected.raw), 1, unit.gated),
                product: GroupedProduct { out, a_width, out_width: unit.width, ..GroupedProduct::default() },
                unit,
                ..Grouped::default()
            }
        };
        let kernel = if dtype == DType::BF16 { &MLP_DOWN_BACKWARD_BF16 } else { &MLP_DOWN_BACKWARD_FP16 };
        // SAFETY: the caller's promises.
        unsafe { run((plan.stream, plan.choice().route), work, kernel, describe) }
    }
}
