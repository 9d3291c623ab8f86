//! Batches of sequences, and the generation that wraps them.

use std::time::{Duration, Instant};

use pyo3::prelude::*;
use sennit::Choice;
use sennit::models::{self, Batch, Handle};

use crate::error::{Result, guard};
use crate::trace;

/// Taking the GIL may keep the GPU waiting, so a long call looks at the signals only so often.
const SIGNAL_PERIOD: Duration = Duration::from_millis(50);

/// The fields of `sennit.models.Sampling`.
#[derive(FromPyObject, IntoPyObject)]
pub struct Sampling {
    temperature: Option<f32>,
    top_k: Option<u32>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repetition_penalty: f32,
    presence_penalty: f32,
    min_new_tokens: u32,
    seed: Option<u64>,
}

macro_rules! conversions {
    ($($field:ident),+) => {
        impl From<Sampling> for models::Sampling {
            fn from(given: Sampling) -> Self {
                let mut sampling = Self::default();
                $(sampling.$field = given.$field;)+
                sampling
            }
        }

        impl From<models::Sampling> for Sampling {
            fn from(given: models::Sampling) -> Self {
                Self { $($field: given.$field),+ }
            }
        }
    };
}
conversions!(temperature, top_k, top_p, min_p, repetition_penalty, presence_penalty, min_new_tokens, seed);

/// Runs `work` without the GIL. Its callback says whether to go on, which it does until a signal's handler raises.
fn interruptible<T: Send>(
    py: Python<'_>,
    work: impl FnOnce(&mut dyn FnMut() -> bool) -> sennit::Result<T> + Send,
) -> Result<T> {
    let (mut handled, mut looked) = (Ok(()), Instant::now());
    let result = py.detach(|| {
        work(&mut || {
            if handled.is_ok() && looked.elapsed() > SIGNAL_PERIOD {
                (handled, looked) = (Python::attach(|py| py.check_signals()), Instant::now());
            }
            handled.is_ok()
        })
    });
    handled?;
    Ok(result?)
}

fn report(py: Python<'_>, choices: Vec<Choice>) -> Result<()> {
    choices.into_iter().try_for_each(|choice| trace::report(py, choice))
}

/// Each prompt's tokens and their log-probabilities.
pub(super) type Completions = Vec<(Vec<u32>, Vec<f32>)>;

pub(super) fn generate(
    py: Python<'_>,
    model: &models::Model,
    prompts: &[Vec<u32>],
    (max_new_tokens, sampling, stop): (usize, Sampling, &[u32]),
) -> Result<Completions> {
    let mut choices = Vec::new();
    let completions = interruptible(py, |go_on| {
        model.generate_batch_while(prompts, max_new_tokens, &sampling.into(), stop, |latest| {
            let fresh = Vec::from_iter(latest.iter().copied().filter(|choice| !choices.contains(choice)));
            choices.extend(fresh);
            go_on()
        })
    })?;
    report(py, choices)?;
    Ok(completions.into_iter().map(|completion| (completion.tokens, completion.log_probs)).collect())
}

#[pyclass(module = "sennit._native")]
pub struct ModelBatch(pub(super) Batch);

#[pymethods]
impl ModelBatch {
    fn __len__(&self) -> usize {
        self.0.len()
    }

    fn add(&mut self, ids: Vec<u32>, sampling: Sampling) -> Result<u64> {
        guard(|| Ok(self.0.add(&ids, &sampling.into())?.0))
    }

    fn fork(&mut self, py: Python<'_>, handle: u64, sampling: Option<Sampling>) -> Result<u64> {
        let sampling = sampling.map(models::Sampling::from);
        self.prefill(py)?;
        guard(|| Ok(py.detach(|| self.0.fork(Handle(handle), sampling.as_ref()))?.0))
    }

    fn remove(&mut self, handle: u64) -> Result<()> {
        guard(|| Ok(self.0.remove(Handle(handle))?))
    }

    fn tokens(&self, handle: u64) -> Result<Vec<u32>> {
        Ok(self.0.tokens(Handle(handle))?.into())
    }

    /// Each sequence's handle, token and log-probability.
    fn step(&mut self, py: Python<'_>) -> Result<Vec<(u64, u32, f32)>> {
        guard(|| {
            let batch = &mut self.0;
            super::check_mode(py, batch.model(), "batch")?;
            let tokens = interruptible(py, |go_on| {
                batch.prefill_while(&mut *go_on)?;
                go_on().then(|| batch.step()).transpose()
            })?;
            report(py, batch.take_choices())?;
            Ok(tokens.into_iter().flatten().map(|token| (token.handle.0, token.id, token.log_prob)).collect())
        })
    }
}

impl ModelBatch {
    fn prefill(&mut self, py: Python<'_>) -> Result<()> {
        super::check_mode(py, self.0.model(), "batch")?;
        guard(|| interruptible(py, |go_on| self.0.prefill_while(go_on)))
    }
}
