//! One operation's forward as a part of another's, whose checks cover the outputs and whose workspace it shares.

use super::{Op, Plan, Work};
use crate::{DevicePtr, Result};

impl<O: Op> Plan<'_, O> {
    /// The workspace of [`Self::queue_inside`]. No tensor is read.
    pub(crate) fn bytes_inside(&self, outputs: &O::Outputs<'_>) -> Result<usize> {
        // SAFETY: a pass that is measured queues nothing.
        Work::measure(self.stream, |work| unsafe { O::forward(self, outputs, work) })
    }

    /// Raises no earlier fault, so the outer pass is never left half done.
    ///
    /// # Safety
    /// That of [`Op::forward`], and `workspace` has the bytes that were measured.
    pub(crate) unsafe fn queue_inside(&self, outputs: &O::Outputs<'_>, workspace: DevicePtr) -> Result<()> {
        // SAFETY: the caller's promises.
        unsafe { O::forward(self, outputs, Work::inside(self.stream, workspace)) }
    }
}
