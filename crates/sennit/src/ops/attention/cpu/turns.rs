//! Lets tasks add to the same sums in a fixed order, with no rounds that all must finish.

use std::sync::{Arc, Condvar, Mutex, PoisonError};

/// The lowest row that a task is done with. Tasks go through their rows from the last to the first.
type Progress = (Mutex<usize>, Condvar);

/// A task's place in a line. Tasks must start in the line's order, so that the one ahead is always running or done.
pub(super) struct Turn {
    ahead: Option<Arc<Progress>>,
    own: Arc<Progress>,
}

/// The end of a line.
#[derive(Clone, Default)]
pub(super) struct Line(Option<Arc<Progress>>);

impl Line {
    pub fn join(&mut self) -> Turn {
        let own = Arc::new((Mutex::new(usize::MAX), Condvar::new()));
        Turn { ahead: self.0.replace(own.clone()), own }
    }
}

impl Turn {
    /// Waits until the task ahead is done with the rows from `row` on.
    pub fn wait_for(&self, row: usize) {
        if let Some((lowest, moved)) = self.ahead.as_deref() {
            drop(moved.wait_while(lowest.lock().unwrap_or_else(PoisonError::into_inner), |lowest| *lowest > row));
        }
    }

    pub fn finish(&self, row: usize) {
        let (lowest, moved) = &*self.own;
        *lowest.lock().unwrap_or_else(PoisonError::into_inner) = row;
        moved.notify_one();
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.finish(0);
    }
}
