//! What `operation!` says of an operation, and what its family adds by hand.

use std::{borrow::Borrow, fmt::Debug};

use super::{Field, Owned, Plan, Tensors, Work};
use crate::{DevicePtr, Result, Route, Stream, TensorSpec};

/// The types of an operation's arguments.
pub trait Declared: Sized {
    /// The Python function that it serves, such as `"rmsnorm_fn"`.
    const FUNCTION: &'static str;
    #[doc(hidden)]
    const OUTPUTS: &'static [Field];
    #[doc(hidden)]
    const ROUTE: fn(&Self::Options) -> Option<Route>;
    /// The tensors that it reads.
    type Inputs<'a>: Tensors + Copy + Debug;
    /// What else it is told.
    type Options;
    /// The tensors that it writes.
    type Outputs<'a>: Tensors;
}

/// The types of a backward's arguments.
pub trait Differentiable: Declared {
    #[doc(hidden)]
    const INCOMING: &'static [Field];
    /// The gradients of the results, and any results that the backward needs.
    type Incoming<'a>: Tensors;
    /// Where the wanted gradients go.
    type Gradients<'a>: Tensors;
    /// All gradients, in new tensors.
    type Owned: Owned;
}

/// The outputs of `O`. For [`Norm`](crate::ops::layer::Norm), the view of the first is enough.
pub trait OutputsOf<O>: Tensors {}

/// The same for what comes in to its backward, which may also be lent.
pub trait IncomingOf<O: Differentiable>: Borrow<Self::Own> {
    #[doc(hidden)]
    type Own: Tensors;

    #[doc(hidden)]
    fn whole(&self) -> O::Incoming<'_> {
        Tensors::starting_with::<Self::Own>(self.borrow())
    }
}

impl<O: Differentiable, T: IncomingOf<O> + Tensors> IncomingOf<O> for &T {
    type Own = T;
}

/// An operation without a backward.
pub(crate) trait Step: Op {}

/// An operation whose backward needs no tape.
pub(crate) trait Untaped: Backward {}

/// What cannot be declared.
pub(crate) trait Op: Declared {
    /// What the checks find out, for the routes.
    type Problem<'a>: Clone + Debug;

    /// The inputs are on the stream's device and have their declared dtypes and ranks, and sizes in capitals agree.
    fn check<'a>(stream: &'a Stream, inputs: &Self::Inputs<'a>, options: &Self::Options) -> Result<Self::Problem<'a>>;

    /// The function's name in a trace.
    fn function(_problem: &Self::Problem<'_>) -> &'static str {
        Self::FUNCTION
    }

    /// What keeps the call from the tuned kernels even on an H100.
    fn why_untuned(_problem: &Self::Problem<'_>) -> Option<&'static str> {
        None
    }

    /// A size whose name is in lower case. With `None` a tensor that is given may have any.
    fn size(_plan: &Plan<'_, Self>, _name: &str) -> Option<usize> {
        None
    }

    /// The spec of an output that its declaration cannot give, or of an absent input that still has a gradient.
    fn spec(_plan: &Plan<'_, Self>, _name: &str) -> Result<Option<TensorSpec>> {
        Ok(None)
    }

    /// The outputs are on the device, and are as declared.
    fn check_outputs(_plan: &Plan<'_, Self>, _outputs: &Self::Outputs<'_>) -> Result<()> {
        Ok(())
    }

    /// Hands the pass to `work`, which may only be measuring. So nothing is queued here.
    ///
    /// # Safety
    /// The outputs passed their checks, and overlap nothing.
    unsafe fn forward(plan: &Plan<'_, Self>, outputs: &Self::Outputs<'_>, work: Work<'_>) -> Result<()>;
}

/// The same for a backward.
pub(crate) trait Backward: Op + Differentiable {
    /// Whether a binding gives a new gradient its input's order of axes in memory, and not row-major order.
    const GRADIENTS_IN_ORDER: bool = false;

    /// Whether a gradient may lie exactly where this input or incoming tensor does. Both are named as in the schema.
    fn may_overwrite(_gradient: &str, _read: &str) -> bool {
        false
    }

    /// What came in is on the device, and is as declared.
    fn check_incoming(_plan: &Plan<'_, Self>, _incoming: &Self::Incoming<'_>) -> Result<()> {
        Ok(())
    }

    /// Like [`Op::forward`]. `tape` is null for an operation without one, and while measuring.
    ///
    /// # Safety
    /// The tensors passed their checks, and the gradients overlap nothing, except as `may_overwrite` allows. The
    /// tape is that of this plan's forward.
    unsafe fn backward(
        plan: &Plan<'_, Self>,
        tape: DevicePtr,
        incoming: &Self::Incoming<'_>,
        gradients: &Self::Gradients<'_>,
        work: Work<'_>,
    ) -> Result<()>;
}
