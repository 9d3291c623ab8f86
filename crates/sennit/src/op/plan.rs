//! The plan of any operation: its checks, its route and its forward.

use std::fmt;

use super::check::{self, Named, raw};
use super::choose::{self, Forced, Target};
use super::shapes::{Shapes, Sizes};
use super::{Backward, Field, Kind, Op, OutputsOf, Rule, Step, Tensors, Work};
use crate::{Choice, Error, Result, Route, Stream, TensorSpec, ViewMut};

/// Checked inputs of the operation `O`, and the route that will run them into the caller's buffers.
///
/// It tells the size of every result and workspace, so that a caller can bring its own allocator. Making one is cheap,
/// and touches no GPU memory. A `workspace` is any dense tensor with enough bytes. Without one, a call allocates what it
/// needs.
pub struct Plan<'a, O: Op> {
    pub(crate) stream: &'a Stream,
    pub(crate) inputs: O::Inputs<'a>,
    pub(crate) problem: O::Problem<'a>,
    sizes: Sizes,
    choice: Choice,
}

impl<'a, O: Op> Plan<'a, O> {
    /// Checks the inputs and picks the route.
    pub fn new(stream: &'a Stream, inputs: &O::Inputs<'a>, options: &O::Options) -> Result<Self> {
        Self::checked_by(stream, inputs, O::ROUTE(options), || O::check(stream, inputs, options))
    }

    /// The same, with `check` in the place of [`Op::check`].
    pub(crate) fn checked_by(
        stream: &'a Stream,
        inputs: &O::Inputs<'a>,
        route: Option<Route>,
        check: impl FnOnce() -> Result<O::Problem<'a>>,
    ) -> Result<Self> {
        let given = || O::Inputs::FIELDS.iter().zip(inputs.views()).enumerate();
        let (mut sizes, mut has_derived) = (Sizes::default(), false);
        for (index, (field, view)) in given() {
            let Some(view) = view else { continue };
            check::device(field.label, view, stream.device())?;
            let agrees = field.dims.is_some_and(|dims| sizes.bind(index, dims, view.shape()));
            Shapes { sizes: &sizes, inputs, derived: |_: &str| None }.check(field, view, agrees)?;
            has_derived |= field.has_derived();
        }
        let problem = check()?;
        let (function, untuned) = (O::function(&problem), O::why_untuned(&problem));
        let choice = choose::route(function, stream.properties(), Forced::read(route)?, untuned)?;
        // A plan is large, and this way it is not moved.
        if !has_derived {
            return Ok(Self { stream, inputs: *inputs, problem, sizes, choice });
        }
        let plan = Self { stream, inputs: *inputs, problem, sizes, choice };
        for (_, (field, view)) in given().filter(|(_, (field, _))| field.has_derived()) {
            view.map_or(Ok(()), |view| plan.shapes().check(field, view, false))?;
        }
        Ok(plan)
    }

    /// The route, and why it was taken.
    pub fn choice(&self) -> Choice {
        self.choice
    }

    /// The stream that the work is queued on.
    pub fn stream(&self) -> &'a Stream {
        self.stream
    }

    /// The shape and dtype of the result of this name.
    pub fn spec(&self, name: &str) -> Result<TensorSpec> {
        let unknown = || Error::Value(format!("{} has no result named {name}", O::FUNCTION));
        self.spec_of(O::OUTPUTS.iter().find(|output| output.name == name).ok_or_else(unknown)?)
    }

    /// The same for a result whose size the checks have bounded.
    pub(crate) fn checked_spec(&self, name: &str) -> TensorSpec {
        self.spec(name).expect("the checks bound this result")
    }

    pub(crate) fn target(&self) -> Target<'a> {
        Target::new(self.stream, self.choice.route)
    }

    pub(super) fn spec_of(&self, output: &Field) -> Result<TensorSpec> {
        O::spec(self, output.name)?.map_or_else(|| self.shapes().spec(output), Ok)
    }

    fn shapes(&self) -> Shapes<'_, O::Inputs<'a>, impl Fn(&str) -> Option<usize>> {
        Shapes { sizes: &self.sizes, inputs: &self.inputs, derived: |name: &str| O::size(self, name) }
    }

    /// Checks the outputs, and hands the forward to `work`. Those with their bit set in `fresh` were allocated from
    /// their specs, and need no checks.
    pub(super) fn run_forward(&self, outputs: &O::Outputs<'_>, fresh: u32, work: Work<'_>) -> Result<()> {
        let given = (O::OUTPUTS.iter().zip(outputs.views()).enumerate())
            .filter_map(|(index, (field, view))| Some((field, view.filter(|_| fresh >> index & 1 == 0)?)));
        for (field, view) in given.clone() {
            check::device(field.label, view, self.stream.device())?;
            match O::spec(self, field.name)? {
                _ if field.rule == Rule::Tape => check::tape(view, self.spec_of(field)?, self.choice.route)?,
                Some(spec) => check::spec((field.label, Some(view)), spec)?,
                None => self.shapes().check(field, view, false)?,
            }
        }
        O::check_outputs(self, outputs)?;
        let of_kind = |kind| {
            let chosen = given.clone().filter(move |(field, _)| field.kind == kind);
            chosen.map(|(field, view)| -> Named<'_> { (field.label, Some(view)) })
        };
        if work.workspace()?.1.is_some() || given.clone().next().is_some() {
            let read = self.inputs.named().chain(of_kind(Kind::Read));
            check::exclusive(of_kind(Kind::Written).chain([work.workspace()?]), read)?;
        }
        // SAFETY: every view is borrowed, and passed the checks of device, shape and overlap.
        unsafe { O::forward(self, outputs, work) }
    }

    pub(crate) fn queue_forward(&self, outputs: &mut O::Outputs<'_>, workspace: Option<ViewMut<'_>>) -> Result<()> {
        self.run_forward(outputs, 0, Work::own(self.stream, raw(&workspace)))
    }
}

impl<O: Backward> Plan<'_, O> {
    /// The workspace that [`Self::forward`] needs for these outputs.
    pub fn forward_workspace_bytes(&self, outputs: &impl OutputsOf<O>) -> Result<usize> {
        Work::measure(self.stream, |work| self.run_forward(&Tensors::starting_with(outputs), 0, work))
    }

    /// Queues the forward.
    pub fn forward(&self, outputs: &mut impl OutputsOf<O>, workspace: Option<ViewMut<'_>>) -> Result<()> {
        self.queue_forward(&mut Tensors::starting_with(outputs), workspace)
    }
}

impl<O: Step> Plan<'_, O> {
    /// The workspace that [`Self::run`] needs for these outputs.
    pub fn workspace_bytes(&self, outputs: &O::Outputs<'_>) -> Result<usize> {
        Work::measure(self.stream, |work| self.run_forward(outputs, 0, work))
    }

    /// Queues an operation that has no backward.
    pub fn run(&self, outputs: &mut O::Outputs<'_>, workspace: Option<ViewMut<'_>>) -> Result<()> {
        self.queue_forward(outputs, workspace)
    }
}

impl<O: Op> Clone for Plan<'_, O> {
    fn clone(&self) -> Self {
        Self { problem: self.problem.clone(), sizes: self.sizes.clone(), ..*self }
    }
}

impl<O: Op> fmt::Debug for Plan<'_, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { stream, inputs, choice, .. } = self;
        f.debug_struct("Plan").field("stream", stream).field("inputs", inputs).field("choice", choice).finish()
    }
}
