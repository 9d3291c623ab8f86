//! What the steps of a decoder layer share. They have no declaration, and only decoders and layers call them.
//!
//! Every unsafe function of theirs asks the same: its views are alive on the stream's device, dense, and of the shapes
//! that the step implies, and those that it writes overlap no others.

/// The elements that are worth waking a thread for.
pub(super) const TASK: usize = 1 << 13;
/// Room for a value from each warp of any block.
pub(crate) const SHARES_BYTES: usize = 32 * size_of::<u64>();
