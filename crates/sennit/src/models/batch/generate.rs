//! Many prompts through one batch, which takes the next as soon as a text ends.

use std::collections::HashMap;

use super::{Batch, BatchOptions};
use crate::models::runner::PAGE_TOKENS;
use crate::models::{Model, Sampling};
use crate::{Error, Result};

/// More rows than this hardly make a token cheaper.
const MOST_ROWS: usize = 256;

/// What was generated after one prompt.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct Completion {
    /// They end with a stop token, unless there are as many as were allowed.
    pub tokens: Vec<u32>,
    /// Each one's log-probability under the model, before any penalty, temperature or filter.
    pub log_probs: Vec<f32>,
}

impl Model {
    /// Continues each prompt until one of `stop`, or for `max_new_tokens`.
    ///
    /// Prompt i draws with the seed plus i. Equal prompts in a row are read once, so repeat one for several samples. Up to
    /// 256 run at a time, or fewer if memory is short.
    pub fn generate_batch(
        &self,
        prompts: &[impl AsRef<[u32]>],
        max_new_tokens: usize,
        sampling: &Sampling,
        stop: &[u32],
    ) -> Result<Vec<Completion>> {
        self.generate_batch_while(prompts, max_new_tokens, sampling, stop, |_| true)
    }

    /// The same, but asks `go_on` after each pass. If that says no, the completions are those so far.
    pub fn generate_batch_while(
        &self,
        prompts: &[impl AsRef<[u32]>],
        max_new_tokens: usize,
        sampling: &Sampling,
        stop: &[u32],
        mut go_on: impl FnMut(&[crate::Choice]) -> bool,
    ) -> Result<Vec<Completion>> {
        let (prompts, sampling) = (Vec::from_iter(prompts.iter().map(AsRef::as_ref)), sampling.settled(self)?);
        self.check_stop(stop)?;
        for (index, ids) in prompts.iter().enumerate() {
            self.check_ids(format_args!("prompts[{index}]"), ids)?;
            self.capacity_for(ids.len(), max_new_tokens)?;
        }
        let mut completions = vec![Completion::default(); prompts.len()];
        if prompts.is_empty() || max_new_tokens == 0 {
            return Ok(completions);
        }
        let mut batch = self.batch_for(prompts.iter().map(|ids| ids.len() + max_new_tokens).collect())?;
        let (mut owners, mut next) = (HashMap::new(), 0);
        let of =
            |index: usize| Sampling { seed: sampling.seed.map(|seed| seed.wrapping_add(index as u64)), ..sampling };
        while next < prompts.len() || !batch.is_empty() {
            let (end, mut forks, mut parent) =
                (prompts.len().min(next + batch.max_sequences() - batch.len()), vec![], None);
            for index in next..end {
                match parent.filter(|_| prompts[index] == prompts[index - 1]) {
                    Some(parent) => forks.push((parent, index)),
                    None => _ = owners.insert(*parent.insert(batch.add(prompts[index], &of(index))?), index),
                }
            }
            let mut goes_on = true;
            batch.prefill_while(|| {
                goes_on = go_on(&[]);
                goes_on
            })?;
            if !goes_on {
                break;
            }
            for (parent, index) in forks {
                owners.insert(batch.fork(parent, Some(&of(index)))?, index);
            }
            for token in batch.step()? {
                let completion = &mut completions[owners[&token.handle]];
                completion.tokens.push(token.id);
                completion.log_probs.push(token.log_prob);
                if stop.contains(&token.id) || completion.tokens.len() == max_new_tokens {
                    batch.remove(token.handle)?;
                }
            }
            if !go_on(&batch.take_choices()) {
                break;
            }
            next = end;
        }
        Ok(completions)
    }

    /// The largest batch that fits, with room for the longest of the texts all at once.
    fn batch_for(&self, mut lengths: Vec<usize>) -> Result<Batch> {
        lengths.sort_unstable_by(|a, b| b.cmp(a));
        let mut rows = lengths.len().min(MOST_ROWS);
        loop {
            let total = lengths[..rows].iter().map(|length| length.next_multiple_of(PAGE_TOKENS)).sum();
            match Batch::new(self, rows, lengths[0], &BatchOptions { total_tokens: Some(total), piece_tokens: None }) {
                Err(Error::Memory(_)) if rows > 1 => rows /= 2,
                outcome => return outcome,
            }
        }
    }
}
