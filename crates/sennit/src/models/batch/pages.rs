//! Who holds the pages of keys. A full page never changes, so forks share it.

use super::super::runner::PAGE_TOKENS;
use crate::{Result, error::ensure};

pub(super) struct Pages {
    holders: Vec<u32>,
    free: Vec<u32>,
}

impl Pages {
    pub(super) fn new(count: usize) -> Self {
        Self { holders: vec![0; count], free: (0..count as u32).rev().collect() }
    }

    pub(super) fn check_room(&self, needed: usize) -> Result<()> {
        let (free, all) = (self.free.len(), self.holders.len());
        ensure!(
            needed <= free,
            "the batch's cache is full: {free} of its {all} pages of {PAGE_TOKENS} tokens are free, but this needs {needed}"
        );
        Ok(())
    }

    /// There must be room.
    pub(super) fn take(&mut self) -> u32 {
        let page = self.free.pop().expect("the room was checked");
        self.share(page)
    }

    pub(super) fn share(&mut self, page: u32) -> u32 {
        self.holders[page as usize] += 1;
        page
    }

    pub(super) fn release(&mut self, page: u32) {
        self.holders[page as usize] -= 1;
        if self.holders[page as usize] == 0 {
            self.free.push(page);
        }
    }
}
