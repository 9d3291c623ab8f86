//! Runs any plan into new tensors.

use super::{Backward, Op, Owned, Plan, Tensors, Untaped};
use crate::tensor::RawView;
use crate::{Error, Result, Route, Tensor, error::ensure};

fn lend<T: Tensors>(tensors: &[Option<Tensor>]) -> Result<T> {
    let mut views = tensors.iter().map(|tensor| tensor.as_ref().map(|tensor| tensor.view().raw));
    T::build(|| Ok(views.next().flatten()))
}

impl<O: Op> Plan<'_, O> {
    /// Queues the forward into new tensors, and returns the results of these names. Each is named once, and only
    /// optional ones may be left out. An operation that updates a tensor needs the caller's buffers instead.
    pub fn results<const N: usize>(&self, names: [&str; N]) -> Result<[Tensor; N]> {
        for (index, name) in names.iter().enumerate() {
            ensure!(!names[..index].contains(name), "the result {name} is asked for twice");
            self.spec(name)?;
        }
        if let Some(output) = O::OUTPUTS.iter().find(|output| !output.optional && !names.contains(&output.name)) {
            return Err(Error::Value(format!(
                "{} always writes {}, but it is not asked for",
                O::FUNCTION,
                output.name
            )));
        }
        let wanted = O::OUTPUTS.iter().map(|output| names.contains(&output.name).then_some(output));
        let new = |output| Tensor::empty(self.stream, self.spec_of(output)?);
        let mut tensors = wanted.map(|output| output.map(new).transpose()).collect::<Result<Vec<_>>>()?;
        self.queue_forward(&mut lend(&tensors)?, None)?;
        Ok(names.map(|name| {
            let place = O::OUTPUTS.iter().position(|output| output.name == name);
            place.and_then(|place| tensors[place].take()).expect("it names a result")
        }))
    }
}

impl<O: Backward> Plan<'_, O> {
    /// Runs the backward, and returns the gradient of each input that was given.
    ///
    /// # Safety
    /// An operation with a tape is given that of this plan's forward.
    unsafe fn gradients_from(&self, tape: Option<&RawView>, incoming: &O::Incoming<'_>) -> Result<O::Owned> {
        let mut tensors = Vec::new();
        for field in O::Gradients::FIELDS {
            let is_given = self.inputs.find(field.source().unwrap_or_default()).is_some();
            let spec = self.gradient_spec(field, true)?.filter(|_| is_given);
            tensors.push(spec.map(|spec| Tensor::empty(self.stream, spec)).transpose()?);
        }
        // SAFETY: the caller's promise.
        unsafe { self.queue_backward(tape, incoming, &mut lend(&tensors)?, None) }?;
        let mut tensors = tensors.into_iter();
        Ok(Owned::collect(|| tensors.next().flatten()))
    }
}

/// The tape of a training forward, tagged with its route, for the backward.
///
/// It borrows the forward's inputs, so they cannot change while it lives.
#[derive(Debug)]
pub struct TrainingContext<'a, O: Backward, Kept = ()> {
    pub(crate) plan: Plan<'a, O>,
    /// The plan's forward wrote it.
    pub(crate) tape: Tensor,
    pub(crate) kept: Kept,
}

impl<O: Backward, Kept> TrainingContext<'_, O, Kept> {
    /// The route that the forward took, and that the backward will take.
    pub fn route(&self) -> Route {
        self.plan.choice().route
    }

    /// Queues the backward on the forward's stream, and returns the gradient of each input that was given. It may be
    /// repeated, and gives the same bits.
    pub fn gradients(&self, incoming: &O::Incoming<'_>) -> Result<O::Owned> {
        // SAFETY: this plan wrote the tape, and neither the tape nor the inputs can have been written since.
        unsafe { self.plan.gradients_from(Some(&self.tape.view().raw), incoming) }
    }
}

impl<O: Untaped> Plan<'_, O> {
    /// Queues the backward into new tensors, and returns the gradient of each input that was given.
    pub fn gradients(&self, incoming: &O::Incoming<'_>) -> Result<O::Owned> {
        // SAFETY: this operation has no tape.
        unsafe { self.gradients_from(None, incoming) }
    }
}
