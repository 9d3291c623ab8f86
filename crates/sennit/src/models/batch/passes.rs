//! A batch's prefills and steps.

use super::{Batch, Text, Token};
use crate::decoder::Segment;
use crate::kernels::runner::Request;
use crate::models::chooser::{Choosing, IDLE};
use crate::models::runner::{PACKED_PROMPTS, PAGE_TOKENS, rounded};
use crate::{Choice, Error, Result, error::ensure};

impl Text {
    fn needs_page(&self) -> bool {
        self.tokens.len() == self.pages.len() * PAGE_TOKENS
    }
}

impl Batch {
    /// Gives every sequence one more token, and returns them by their handles' order. None ends unless it is removed.
    ///
    /// On a GPU it returns once the tokens are chosen, and the pass that appends them runs while the caller uses them.
    ///
    /// A sequence without room for a token is an error that changes nothing. So is one whose logits are NaN or
    /// infinite, until it is removed: the others then get their tokens of that step.
    pub fn step(&mut self) -> Result<Vec<Token>> {
        self.check_running()?;
        if self.held.is_empty() && !self.is_empty() {
            let capacity = self.capacity();
            for (_, Text { handle, tokens, .. }) in self.texts() {
                ensure!(tokens.len() < capacity, "sequence {} has reached the capacity of {capacity} tokens", handle.0);
            }
            self.pages.check_room(self.texts().filter(|(_, text)| text.needs_page()).count())?;
            self.prefill_while(|| true)?;
            self.guarded(Self::advance)?;
            self.check_running()?;
        }
        Ok(std::mem::take(&mut self.held))
    }

    /// Runs the prompts that wait, packed and in pieces, as [`Self::step`] would. It asks `go_on` between the pieces.
    pub fn prefill_while(&mut self, mut go_on: impl FnMut() -> bool) -> Result<()> {
        let waits = |batch: &Self| batch.texts().any(|(_, text)| text.cached < text.tokens.len());
        self.check_whole()?;
        let mut is_first = true;
        while waits(self) && (std::mem::take(&mut is_first) || go_on()) {
            self.guarded(Self::run_piece)?;
        }
        Ok(())
    }

    /// Another call's fault is raised first, while nothing has changed.
    pub(super) fn guarded<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.model().stream().raise_fault()?;
        self.is_broken = true;
        work(self).inspect(|_| self.is_broken = false)
    }

    fn check_whole(&self) -> Result<()> {
        match self.is_broken {
            true => Err(Error::Runtime("an earlier call on this batch failed halfway: remove its sequences".into())),
            false => Ok(()),
        }
    }

    pub(super) fn check_running(&self) -> Result<()> {
        self.check_whole()?;
        let Some((_, text)) = self.texts().find(|(_, text)| text.has_failed) else { return Ok(()) };
        Err(self.model().without_token(format_args!("of sequence {} after {}", text.handle.0, text.tokens.len())))
    }

    fn note(&mut self, choice: Choice) {
        if !self.choices.contains(&choice) {
            self.choices.push(choice);
        }
    }

    /// Tells the device of the texts that are new or have moved.
    fn place(&mut self) -> Result<()> {
        let Self { runner, rows, .. } = self;
        if rows.iter().flatten().all(|text| text.is_placed) {
            return Ok(());
        }
        for (row, text) in rows.iter_mut().enumerate() {
            let Some(text) = text.as_mut().filter(|text| !text.is_placed) else { continue };
            runner.set_pages(row, &text.pages)?;
            if text.sampling.has_penalties() {
                let (prompt, chosen) = text.tokens.split_at(text.prompt);
                runner.chooser.set_seen(text.slot, prompt, chosen)?;
            }
            text.is_placed = true;
        }
        let choosing =
            |it: &Text| Choosing { sampling: it.sampling, slot: it.slot, length: it.tokens.len(), start: it.start };
        runner.chooser.set(rows.iter().map(|text| text.as_ref().map(choosing)))
    }

    fn run_piece(&mut self) -> Result<()> {
        self.place()?;
        let (mut segments, mut room) = (Vec::new(), self.runner.piece);
        for (row, text) in self.rows.iter().enumerate() {
            let Some(&Text { ref tokens, cached: past, slot, .. }) = text.as_ref() else { continue };
            let ids = &tokens[past..tokens.len().min(past + room)];
            if !ids.is_empty() && segments.len() < PACKED_PROMPTS {
                segments.push(Segment { ids, past, slot, row, logits: (past + ids.len() == tokens.len()).into() });
                room -= ids.len();
            }
        }
        let choice = self.runner.prefill(&segments, None)?;
        for (row, count) in Vec::from_iter(segments.iter().map(|segment| (segment.row, segment.ids.len()))) {
            self.rows[row].iter_mut().for_each(|text| text.cached += count);
        }
        self.note(choice);
        Ok(())
    }

    /// Moves texts into the gaps of the smallest step that holds them all. Returns its rows.
    fn close_gaps(&mut self) -> Result<usize> {
        let count = rounded(self.len()).min(self.rows.len());
        let (inside, outside) = self.rows.split_at_mut(count);
        let gaps = inside.iter_mut().enumerate().filter(|(_, text)| text.is_none());
        for ((from, text), (to, gap)) in (count..).zip(outside).filter(|(_, text)| text.is_some()).zip(gaps) {
            self.runner.copy_logits(from, to)?;
            *gap = text.take().map(|text| Text { is_placed: false, ..text });
        }
        Ok(count)
    }

    fn advance(&mut self) -> Result<()> {
        let count = self.close_gaps()?;
        self.place()?;
        let mut request = |text: &mut Text| {
            if text.needs_page() {
                text.pages.push(self.pages.take());
            }
            let (length, page) = (text.cached as i32, text.pages[text.cached / PAGE_TOKENS] as i32);
            Request { slot: text.slot as i32, length, token: -1, page }
        };
        let requests =
            Vec::from_iter(self.rows[..count].iter_mut().map(|text| text.as_mut().map_or(IDLE, &mut request)));
        let choice = self.runner.step(&requests)?;
        for (text, reply) in self.rows.iter_mut().zip(self.runner.chooser.replies()?) {
            let Some(text) = text else { continue };
            text.has_failed = reply.token < 0;
            if let Ok(id) = reply.token.try_into() {
                text.tokens.push(id);
                text.cached += 1;
                self.held.push(Token { handle: text.handle, id, log_prob: reply.log_prob });
            }
        }
        self.held.sort_unstable_by_key(|token| token.handle);
        self.note(choice);
        Ok(())
    }
}
