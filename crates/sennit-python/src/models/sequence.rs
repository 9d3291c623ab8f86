//! The caches of one text.

use pyo3::prelude::*;
use sennit::models::Sequence;

use crate::caller::{Caller, Object};
use crate::error::{Result, guard};
use crate::trace;

#[pyclass(module = "sennit._native")]
pub struct ModelSequence(pub(super) Sequence);

#[pymethods]
impl ModelSequence {
    fn __len__(&self) -> usize {
        self.0.len()
    }

    fn reset(&mut self) -> Result<()> {
        guard(|| Ok(self.0.reset()?))
    }

    fn greedy(&mut self, py: Python<'_>) -> Result<u32> {
        guard(|| Ok(py.detach(|| self.0.greedy())?))
    }

    /// `logits`, if given, is filled for as many of the last tokens as it has rows, in the order of torch's stream.
    fn feed(&mut self, py: Python<'_>, ids: Vec<u32>, logits: Option<Object<'_>>) -> Result<()> {
        guard(|| {
            match logits {
                Some(logits) => self.feed_with_logits(&ids, &logits)?,
                None => py.detach(|| self.0.feed(&ids))?,
            }
            self.0.choices().try_for_each(|choice| trace::report(py, choice))
        })
    }
}

impl ModelSequence {
    fn feed_with_logits(&mut self, ids: &[u32], logits: &Object<'_>) -> Result<()> {
        let caller = Caller::of("logits", logits)?;
        let mut output = caller.given("logits", logits)?;
        let (mut view, theirs, ours) = (output.view_mut()?, caller.stream(), self.0.model().stream().clone());
        Ok(logits.py().detach(|| {
            ours.wait_for(theirs)?;
            let outcome = self.0.feed_with_logits(ids, &mut view);
            outcome.and(theirs.wait_for(&ours))
        })?)
    }
}
