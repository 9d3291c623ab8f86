//! The three signatures under which a binding sees the activations.

use super::{Activation, Glu, GluInputs, GluOptions, GluPlan};
use crate::op::{Call, Operation, form};
use crate::{Result, View};

fn of<'a>(call: &Call<'a>, activation: Activation, x: View<'a>, y: Option<View<'a>>) -> Result<GluPlan<'a>> {
    GluPlan::new(call.stream(), &GluInputs { x, y }, &GluOptions { activation, route: call.route() })
}

pub(crate) const SWIGLU: Operation = form!(
    Glu, operator "swiglu", function "swiglu", with backward;
    |call, x: View<'_> = Activation[.., M], y: View<'_> = Like(x)[.., M]| of(call, Activation::Silu, x, Some(y))
);

pub(crate) const SIGMOIDGLU: Operation = form!(
    Glu, operator "sigmoidglu", function "sigmoidglu", with backward;
    |call, x: View<'_> = Activation[.., M], y: View<'_> = Like(x)[.., M]| of(call, Activation::Sigmoid, x, Some(y))
);

pub(crate) const SQRELU: Operation = form!(
    Glu, operator "sqrelu", function "sqrelu", with backward;
    |call, x: View<'_> = Activation[.., M], squared: bool|
    of(call, if squared { Activation::AfterSquaredRelu } else { Activation::SquaredRelu }, x, None)
);
