//! The backward of any operation's plan.

use super::check::{self, raw};
use super::{Backward, Field, IncomingOf, Plan, Rule, Tensors, Untaped, Work};
use crate::tensor::RawView;
use crate::{DType, Error, Result, TensorSpec, ViewMut};

impl<O: Backward> Plan<'_, O> {
    /// The workspace that the backward needs for these gradients.
    pub fn backward_workspace_bytes(
        &self,
        incoming: impl IncomingOf<O>,
        gradients: &O::Gradients<'_>,
    ) -> Result<usize> {
        // SAFETY: measuring reads no tape.
        Work::measure(self.stream, |work| unsafe { self.run_backward(None, &incoming.whole(), gradients, 0, work) })
    }

    /// The spec of a gradient, if its input has one. With `widen`, a wide one is fp32.
    pub(super) fn gradient_spec(&self, gradient: &Field, widen: bool) -> Result<Option<TensorSpec>> {
        let input = gradient.source().unwrap_or_default();
        if let Rule::Again(result) = gradient.rule {
            return self.spec(result).map(Some);
        }
        let spec = self.inputs.find(input).map_or_else(|| O::spec(self, input), |view| Ok(Some(view.spec())))?;
        let widen = widen && matches!(gradient.rule, Rule::WideGradientOf(_));
        Ok(spec.map(|spec| if widen { spec.with_dtype(DType::F32) } else { spec }))
    }

    /// Checks the tensors, and hands the backward to `work`. `fresh` is as in the forward.
    ///
    /// # Safety
    /// Unless `work` is measuring, an operation with a tape is given that of this plan's forward.
    pub(super) unsafe fn run_backward(
        &self,
        tape: Option<&RawView>,
        incoming: &O::Incoming<'_>,
        gradients: &O::Gradients<'_>,
        fresh: u32,
        work: Work<'_>,
    ) -> Result<()> {
        let device = self.stream.device();
        if let Some(view) = tape {
            check::device("the tape", view, device)?;
            check::tape(view, self.spec("tape")?, self.choice().route)?;
        }
        for (field, view) in O::INCOMING.iter().zip(incoming.views()) {
            let Some(view) = view else { continue };
            check::device(field.label, view, device)?;
            check::spec((field.label, Some(view)), self.spec(field.source().unwrap_or_default())?)?;
        }
        O::check_incoming(self, incoming)?;

        let given = (O::Gradients::FIELDS.iter().zip(gradients.views()).enumerate())
            .filter_map(|(index, (field, view))| Some((field, view.filter(|_| fresh >> index & 1 == 0)?)));
        let input = |field: &Field| field.source().unwrap_or_default();
        let label =
            |field: &Field| check::Label(if matches!(field.rule, Rule::Again(_)) { "" } else { "d" }, input(field));
        for (field, view) in given.clone() {
            let name = label(field);
            let absent = || Error::Value(format!("{name} is asked for, but {} is not given", input(field)));
            let spec = self.gradient_spec(field, view.dtype() == DType::F32)?.ok_or_else(absent)?;
            check::device(name, view, device)?;
            check::spec((name, Some(view)), spec)?;
        }
        let written = given.clone().map(|(field, view)| (label(field), Some(view)));
        let (name, workspace) = work.workspace()?;
        let is_replaced = |name, read| given.clone().any(|(to, view)| view.is(read) && O::may_overwrite(to.name, name));
        let read = (O::Inputs::FIELDS.iter().zip(self.inputs.views()).chain(O::INCOMING.iter().zip(incoming.views())))
            .map(|(field, view)| (field.label, view.filter(|view| !is_replaced(field.name, view))));
        check::exclusive(written.chain([(check::Label("", name), workspace)]), read.chain([("the tape", tape)]))?;
        // SAFETY: every view is borrowed, and passed the checks of device, shape and overlap. The caller vouches for
        // the tape.
        unsafe { O::backward(self, RawView::ptr_or_null(&tape.copied()), incoming, gradients, work) }
    }

    /// # Safety
    /// An operation with a tape is given that of this plan's forward.
    pub(crate) unsafe fn queue_backward(
        &self,
        tape: Option<&RawView>,
        incoming: &O::Incoming<'_>,
        gradients: &mut O::Gradients<'_>,
        workspace: Option<ViewMut<'_>>,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.run_backward(tape, incoming, gradients, 0, Work::own(self.stream, raw(&workspace))) }
    }
}

impl<O: Untaped> Plan<'_, O> {
    /// Queues the backward, which overwrites the gradients that are given.
    pub fn backward(
        &self,
        incoming: impl IncomingOf<O>,
        gradients: &mut O::Gradients<'_>,
        workspace: Option<ViewMut<'_>>,
    ) -> Result<()> {
        // SAFETY: this operation has no tape.
        unsafe { self.queue_backward(None, &incoming.whole(), gradients, workspace) }
    }
}
