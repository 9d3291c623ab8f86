//! The caches of one text. Signals are handled only where the sequence holds just what its caller knows of.

use pyo3::prelude::*;
use sennit::models::Sequence;
use sennit::{Device, ViewMut};

use crate::caller::{Caller, Object};
use crate::error::{Error, Result, guard};
use crate::trace;

#[pyclass(module = "sennit._native")]
pub struct ModelSequence {
    sequence: Sequence,
    owed: Option<Owed>,
}

/// What `append_greedy` leaves for later, so that little time passes between its look at the signals and its return.
enum Owed {
    /// On the CPU, the token's whole step.
    Step(u32),
    /// On a GPU, where the step is queued, the report of its routes.
    Report,
}

#[pymethods]
impl ModelSequence {
    fn __len__(&self) -> usize {
        self.sequence.len() + usize::from(matches!(self.owed, Some(Owed::Step(_))))
    }

    fn reset(&mut self) -> Result<()> {
        self.owed = None;
        guard(|| Ok(self.sequence.reset()?))
    }

    /// Appends the likeliest token and returns it, or raises and appends nothing.
    fn append_greedy(&mut self, py: Python<'_>) -> Result<u32> {
        guard(|| {
            super::check_mode(py, self.sequence.model(), "sequence")?;
            self.settle(py)?;
            let sequence = &mut self.sequence;
            if sequence.len() == sequence.capacity() {
                let capacity = sequence.capacity();
                return Err(Error::value(format!(
                    "the text goes on past the sequence's capacity of {capacity} tokens"
                )));
            }
            let token = py.detach(|| sequence.greedy())?;
            py.check_signals()?;
            self.owed = Some(match sequence.model().stream().device() {
                Device::Cpu => Owed::Step(token),
                _ => py.detach(|| sequence.feed(&[token])).map(|()| Owed::Report)?,
            });
            Ok(token)
        })
    }

    /// Does what is owed.
    fn settle(&mut self, py: Python<'_>) -> Result<()> {
        guard(|| match self.owed.take() {
            Some(Owed::Step(token)) => {
                py.detach(|| self.sequence.feed(&[token]))?;
                self.report(py)
            }
            Some(Owed::Report) => self.report(py),
            None => Ok(()),
        })
    }

    /// `logits`, if given, is filled for as many of the last tokens as it has rows, in the order of torch's stream.
    fn feed(&mut self, py: Python<'_>, ids: Vec<u32>, logits: Option<Object<'_>>) -> Result<()> {
        guard(|| {
            super::check_mode(py, self.sequence.model(), "sequence")?;
            self.settle(py)?;
            match logits {
                Some(logits) => self.feed_with_logits(&ids, &logits)?,
                None => py.detach(|| self.feed_until_signal(&ids, None))?,
            }
            self.report(py)
        })
    }
}

impl ModelSequence {
    pub(super) fn new(sequence: Sequence) -> Self {
        Self { sequence, owed: None }
    }

    fn report(&self, py: Python<'_>) -> Result<()> {
        self.sequence.choices().try_for_each(|choice| trace::report(py, choice))
    }

    /// Stops between two pieces if a signal's handler raises.
    fn feed_until_signal(&mut self, ids: &[u32], logits: Option<&mut ViewMut<'_>>) -> Result<()> {
        let mut handled = Ok(());
        self.sequence.feed_while(ids, logits, || {
            handled = Python::attach(|py| py.check_signals());
            handled.is_ok()
        })?;
        Ok(handled?)
    }

    fn feed_with_logits(&mut self, ids: &[u32], logits: &Object<'_>) -> Result<()> {
        let caller = Caller::of("logits", logits)?;
        let mut output = caller.writable("logits", logits)?;
        let (mut view, theirs) = (output.view_mut("logits")?, caller.stream());
        caller.mark_written(logits)?;
        let ours = self.sequence.model().stream().clone();
        logits.py().detach(|| {
            ours.wait_for(theirs)?;
            let outcome = self.feed_until_signal(ids, Some(&mut view));
            outcome.and(theirs.wait_for(&ours).map_err(Error::from))
        })
    }
}
