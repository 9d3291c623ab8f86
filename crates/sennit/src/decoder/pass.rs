//! What all blocks of one call share.
//!
//! A call's work is described once and walked twice: in an imagined pass, which only measures the workspace, and then
//! in the real one. The unsafe functions ask that, in the real pass, their views are alive on the stream's device and
//! of the shapes that the step implies, and that those which they write overlap no others.

use super::Segment;
use super::batch::Batch;
use super::product::Residual;
use super::space::Space;
use crate::device::{Kernel, Launch};
use crate::op::choose::{self, Forced};
use crate::tensor::{RawView, Source, copy};
use crate::{Choice, DType, Result, Route, Stream, TensorSpec, ViewMut};

#[derive(Clone)]
pub(crate) struct Pass<'a> {
    pub stream: &'a Stream,
    pub dtype: DType,
    pub tokens: usize,
    /// That of the decoder's own kernels.
    pub route: Route,
    pub choice: Choice,
    /// The route that the caller asked of the operations.
    pub forced: Option<Route>,
    /// `None` in a step, where token n is sequence n.
    pub segments: Option<&'a [Segment<'a>]>,
    pub batch: Batch,
    pub(super) residual: Residual,
    space: Space,
    /// Whether one of our kernels has waited for all that came before the blocks. Only then may the next overlap.
    has_begun: bool,
}

impl<'a> Pass<'a> {
    /// An imagined pass, with no sequences and no residual stream.
    pub fn new(
        op: &'static str,
        stream: &'a Stream,
        dtype: DType,
        tokens: usize,
        forced: Option<Route>,
    ) -> Result<Self> {
        let untuned = (dtype != DType::BF16).then_some("the tuned kernels need bf16");
        let choice = choose::route(op, stream.properties(), Forced::read(forced)?, untuned)?;
        let mut space = Space::imagined(stream);
        let nothing = space.bytes(0);
        let (batch, residual) = (Batch::empty(nothing), Residual::new(nothing));
        let route = choice.route;
        Ok(Self {
            stream,
            dtype,
            tokens,
            route,
            choice,
            forced,
            segments: None,
            batch,
            residual,
            space,
            has_begun: false,
        })
    }

    /// The workspace that `work` needs.
    pub fn measure<T>(&self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<usize> {
        let mut imagined = self.clone();
        work(&mut imagined).map(|_| imagined.space.needed())
    }

    /// Measures `work`, finds it a workspace, and queues it.
    pub fn run<T>(&self, workspace: Option<ViewMut<'_>>, work: impl Fn(&mut Self) -> Result<T>) -> Result<T> {
        let (space, _owned) = Space::real(self.stream, workspace.as_ref(), self.measure(&work)?)?;
        work(&mut Self { space, ..self.clone() })
    }

    /// Frees all that `work` takes.
    pub fn scoped<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let used = self.space.used;
        let result = work(self);
        self.space.used = used;
        result
    }

    pub fn is_real(&self) -> bool {
        self.space.is_real
    }

    /// Whether every result has the bits of the training forward in batch-invariant mode.
    pub fn is_invariant(&self) -> bool {
        self.stream.is_batch_invariant()
    }

    pub fn take(&mut self, spec: TensorSpec) -> RawView {
        self.space.take(spec)
    }

    /// Room for `[T, width]`.
    pub fn rows(&mut self, width: usize) -> RawView {
        self.take(TensorSpec::of(self.dtype, &[self.tokens, width]))
    }

    /// Calls `run` with a workspace of `bytes`, if the pass is real.
    pub fn lend(&mut self, bytes: usize, run: impl FnOnce(Option<ViewMut<'_>>) -> Result<()>) -> Result<()> {
        let workspace = ViewMut::new(self.scoped(|pass| pass.space.bytes(bytes)));
        if self.is_real() { run(Some(workspace)) } else { Ok(()) }
    }

    pub unsafe fn copy(&self, source: RawView, target: RawView) -> Result<()> {
        // SAFETY: the caller's promise.
        if self.is_real() { unsafe { copy(self.stream, Source::View(source), target) } } else { Ok(()) }
    }

    /// Launches the portable kernel, or else the tuned one, which overlaps those before it.
    ///
    /// # Safety
    /// That of `Stream::launch`. The tuned kernel keeps the order that `kernels/decoder/common.cuh` describes.
    pub unsafe fn launch<P>(&mut self, kernels: [&'static Kernel<P>; 2], launch: Launch, params: &P) -> Result<()> {
        let tuned = self.route == Route::Hopper;
        let overlapped = std::mem::replace(&mut self.has_begun, true) && tuned;
        if !self.is_real() {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { self.stream.launch_with(kernels[usize::from(tuned)], launch, params, overlapped) }
    }

    /// Launches a kernel that starts when those before it have ended.
    ///
    /// # Safety
    /// That of `Stream::launch`.
    pub unsafe fn launch_in_turn<P>(&self, kernel: &'static Kernel<P>, launch: Launch, params: &P) -> Result<()> {
        // SAFETY: the caller's promise.
        if self.is_real() { unsafe { self.stream.launch(kernel, launch, params) } } else { Ok(()) }
    }
}
