//! Runs any plan into new tensors.

use super::{Backward, Op, Owned, Plan, Tensors, Untaped};
use crate::tensor::RawView;
use crate::{Result, Tensor};

fn lend<T: Tensors>(tensors: &[Option<Tensor>]) -> Result<T> {
    let mut views = tensors.iter().map(|tensor| tensor.as_ref().map(|tensor| tensor.view().raw));
    T::build(|| Ok(views.next().flatten()))
}

impl<O: Op> Plan<'_, O> {
    /// Runs the forward, and returns the results of these names, among which are all that are not optional.
    pub(crate) fn results<const N: usize>(&self, names: [&str; N]) -> Result<[Tensor; N]> {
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
    pub(crate) unsafe fn gradients_from(&self, tape: Option<&RawView>, incoming: &O::Incoming<'_>) -> Result<O::Owned> {
        let mut tensors = Vec::new();
        for field in O::Gradients::FIELDS {
            let is_given = self.inputs.find(field.source().unwrap_or_default()).is_some();
            let spec = self.gradient_spec(field, true)?.filter(|_| is_given);
            tensors.push(spec.map(|spec| Tensor::empty(self.stream, spec)).transpose()?);
        }
        // SAFETY: the caller's promise.
        unsafe { self.queue_backward(tape, incoming, &mut lend(&tensors)?, None) }?;
        Ok(Owned::collect(tensors.into_iter()))
    }
}

impl<O: Untaped> Plan<'_, O> {
    /// Runs the backward, and returns the gradient of each input that was given.
    pub(crate) fn gradients(&self, incoming: &O::Incoming<'_>) -> Result<O::Owned> {
        // SAFETY: this operation has no tape.
        unsafe { self.gradients_from(None, incoming) }
    }
}
