//! The activations, alone or as the gate of a linear unit.

mod cpu;
mod gpu;

use std::ops::Range;

use crate::kernels::layer::{GLU_SIGMOID, GLU_SILU, GLU_SQUARED, GLU_SQUARED_RELU, GLU_SUM};
use crate::op::check::raw;
use crate::op::stage::{Need, Staging};
use crate::op::{Backward, Call, Op, Operation, Work, form, operation, specs};
use crate::tensor::RawView;
use crate::{DevicePtr, Result, Route, Stream, Tensor, View, ViewMut, error::ensure};

operation! {
    /// `activation(x) y`, element by element.
    pub struct Glu, plan GluPlan, function "swiglu";
    /// What a gated unit reads. Both have one float dtype, and any strides.
    inputs GluInputs {
        x: View<'a> = Activation[.., M];
        /// Without it the result is the activation.
        y: Option<View<'a>> = Like(x)[.., M],
    };
    options GluOptions;
    outputs ViewMut(out: ViewMut<'_> = Like(x)[.., M]);
    incoming View(d_out: View<'_> = GradientOf(out));
    gradients GluGradients, GluBackward { x = GradientOf(x); y = GradientOf(y) => out };
}

/// A function of one element.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
#[non_exhaustive]
pub enum Activation {
    /// `x sigmoid(x)`, which makes SwiGLU.
    #[default]
    Silu = GLU_SILU as isize,
    /// `1 / (1 + exp(-x))`.
    Sigmoid = GLU_SIGMOID as isize,
    /// `max(x, 0)^2`.
    SquaredRelu = GLU_SQUARED_RELU as isize,
    /// For a backward only, whose x is the result of `SquaredRelu`. The gradient is still that of its input, which
    /// therefore need not be kept.
    AfterSquaredRelu = GLU_SQUARED as isize,
}

/// The options of a gated unit.
#[derive(Debug, Clone, Copy, PartialEq, Default)]
#[non_exhaustive]
pub struct GluOptions {
    /// The default is SiLU.
    pub activation: Activation,
    /// The route to take, or else fail. `None` leaves it to `SENNIT_ROUTE` and then to the plan.
    pub route: Option<Route>,
}

fn of<'a>(call: &Call<'a>, activation: Activation, x: View<'a>, y: Option<View<'a>>) -> Result<GluPlan<'a>> {
    GluPlan::new(call.stream(), &GluInputs { x, y }, &GluOptions { activation, route: call.route() })
}

pub(super) const SWIGLU: Operation = form!(
    Glu, operator "swiglu", function "swiglu", with backward;
    |call, x: View<'_> = Activation[.., M], y: View<'_> = Like(x)[.., M]| of(call, Activation::Silu, x, Some(y))
);

pub(super) const SIGMOIDGLU: Operation = form!(
    Glu, operator "sigmoidglu", function "sigmoidglu", with backward;
    |call, x: View<'_> = Activation[.., M], y: View<'_> = Like(x)[.., M]| of(call, Activation::Sigmoid, x, Some(y))
);

pub(super) const SQRELU: Operation = form!(
    Glu, operator "sqrelu", function "sqrelu", with backward;
    |call, x: View<'_> = Activation[.., M], squared: bool|
    of(call, if squared { Activation::AfterSquaredRelu } else { Activation::SquaredRelu }, x, None)
);

/// A pass as its route sees it, with tensors `[batch, H, M]`. `GluParams` explains them.
#[derive(Clone, Copy)]
struct Pass {
    kind: i32,
    x: RawView,
    y: Option<RawView>,
    out: RawView,
    activated: Option<RawView>,
    /// In a backward: dx, dy, and the output again.
    to: Option<[Option<RawView>; 3]>,
}

impl Pass {
    /// The pass on these of all elements, which lie in one row. Every tensor is dense.
    fn on(&self, elements: Range<usize>) -> Self {
        let part = |view: RawView| view.reshaped(&[1, 1, self.x.spec().elements()]).narrowed(2, elements.clone());
        let ([x, out], [y, activated]) = ([self.x, self.out].map(part), [self.y, self.activated].map(|x| x.map(part)));
        Self { kind: self.kind, x, y, out, activated, to: self.to.map(|to| to.map(|x| x.map(part))) }
    }

    fn views(&self) -> impl Iterator<Item = RawView> {
        [Some(self.x), self.y, Some(self.out), self.activated]
            .into_iter()
            .chain(self.to.into_iter().flatten())
            .flatten()
    }

    fn forward(kind: i32, x: RawView, y: Option<RawView>, out: RawView) -> Self {
        Self { kind, x, y, out, activated: None, to: None }
    }

    /// # Safety
    /// The tensors are alive and aligned, and with `in_pieces` meet that need. One that is written overlaps no other,
    /// unless it is the same as one that is read.
    unsafe fn run(&self, stream: &Stream, in_pieces: bool, overlapped: bool) -> Result<()> {
        // SAFETY: the caller's promises.
        unsafe {
            match stream.properties() {
                Some(_) => gpu::run(stream, self, in_pieces, overlapped),
                None => cpu::run(self),
            }
        }
    }
}

impl Op for Glu {
    type Problem<'a> = Activation;

    fn check(_: &Stream, inputs: &GluInputs<'_>, options: &GluOptions) -> Result<Activation> {
        let channels = inputs.x.shape().last().copied().unwrap_or(0);
        ensure!(i32::try_from(channels).is_ok(), "x has {channels} channels: expected fewer than 2^31");
        Ok(options.activation)
    }

    fn function(activation: &Activation) -> &'static str {
        match activation {
            Activation::Silu => "swiglu",
            Activation::Sigmoid => "sigmoidglu",
            Activation::SquaredRelu | Activation::AfterSquaredRelu => "sqrelu",
        }
    }

    fn check_outputs(plan: &GluPlan<'_>, _: &ViewMut<'_>) -> Result<()> {
        ensure!(
            plan.problem != Activation::AfterSquaredRelu,
            "x is said to be squared already: only a backward takes that"
        );
        Ok(())
    }

    unsafe fn forward(plan: &GluPlan<'_>, out: &ViewMut<'_>, work: Work<'_>) -> Result<()> {
        let in_pieces = gpu::has_pieces(&plan.inputs.x.raw);
        let need = Need::Stack { in_pieces };
        let describe = |s: &mut Staging<'_>| {
            let GluInputs { x, y } = s.all(&plan.inputs, |_| need);
            Pass::forward(plan.problem as i32, x.raw, raw(&y).copied(), s.output(out.raw, need))
        };
        // SAFETY: the caller's promises, and staging meets the routes' needs.
        unsafe { work.run(describe, |pass| pass.run(plan.stream, in_pieces, false)) }
    }
}

impl Backward for Glu {
    fn may_overwrite(_: &str, _: &str) -> bool {
        true
    }

    unsafe fn backward(plan: &GluPlan, _: DevicePtr, d_out: &View, to: &GluGradients, work: Work) -> Result<()> {
        let in_pieces = gpu::has_pieces(&plan.inputs.x.raw);
        let need = Need::Stack { in_pieces };
        let describe = |s: &mut Staging<'_>| {
            let (GluInputs { x, y }, to) = (s.all(&plan.inputs, |_| need), s.all(to, |_| need));
            let pass = Pass::forward(plan.problem as i32, x.raw, raw(&y).copied(), s.input(d_out.raw, need));
            Pass { to: Some([to.x, to.y, to.out].map(|view| raw(&view).copied())), ..pass }
        };
        // SAFETY: as in the forward.
        unsafe { work.run(describe, |pass| pass.run(plan.stream, in_pieces, false)) }
    }
}

specs!(GluPlan {
    /// The output: x's shape and dtype.
    out_spec = out,
});

/// `activation(x) y`, in x's shape and dtype.
pub fn glu(stream: &Stream, inputs: &GluInputs<'_>, options: &GluOptions) -> Result<Tensor> {
    GluPlan::new(stream, inputs, options)?.results(["out"]).map(|[out]| out)
}

/// The gradients of [`glu`], given that of its output. It needs no earlier call.
pub fn glu_backward(stream: &Stream, inputs: &GluInputs, options: &GluOptions, d_out: View) -> Result<GluBackward> {
    GluPlan::new(stream, inputs, options)?.gradients(&d_out)
}

/// What a decoder layer asks of the same routes.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Combine {
    /// `x + y`, which may overwrite x.
    Add = GLU_SUM as isize,
    /// `sigmoid(x) y`.
    SigmoidGate = GLU_SIGMOID as isize,
    /// x becomes `silu(x)`, and the result is then `x y`.
    SiluGate = GLU_SILU as isize,
}

/// On the Hopper route, which is for bf16, it overlaps the kernels around it.
///
/// # Safety
/// The promises of [`super::decoder`].
pub(crate) unsafe fn combine(stream: &Stream, route: Route, how: Combine, views: [RawView; 3]) -> Result<()> {
    let views @ [x, y, out] =
        views.map(|view| view.reshaped(&[1, view.shape()[0], view.shape()[1..].iter().product()]));
    let in_pieces = gpu::has_pieces(&x) && views.iter().all(|view| Need::Rows(x.dtype()).is_met(view));
    let pass =
        Pass { activated: (how == Combine::SiluGate).then_some(x), ..Pass::forward(how as i32, x, Some(y), out) };
    // SAFETY: the caller's promises.
    unsafe { pass.run(stream, in_pieces, in_pieces && route == Route::Hopper) }
}
