//! What the steps of a decoder layer share. They have no declaration, and only [`crate::layers`] calls them.
//!
//! Every unsafe function of theirs asks the same: its views are alive on the stream's device, dense, and of the shapes
//! that the step implies, and those that it writes overlap no others.

use crate::device::{Kernel, Launch};
use crate::{Result, Route, Stream};

/// The elements that are worth waking a thread for.
pub(super) const TASK: usize = 1 << 13;
/// Room for a value from each warp of any block.
pub(crate) const SHARES_BYTES: usize = 32 * size_of::<u64>();

/// Launches the portable kernel, or else the tuned one, which overlaps its predecessors.
pub(crate) unsafe fn launch<P>(
    stream: &Stream,
    route: Route,
    [portable, tuned]: [&'static Kernel<P>; 2],
    launch: Launch,
    params: &P,
) -> Result<()> {
    let overlapped = route == Route::Hopper;
    // SAFETY: the caller's promise. The tuned kernels wait before they write, or read anything but weights.
    unsafe { stream.launch_with(if overlapped { tuned } else { portable }, launch, params, overlapped) }
}
