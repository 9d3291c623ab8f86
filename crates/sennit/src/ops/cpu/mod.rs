//! What the CPU routes of all families are built from.

pub(crate) mod math;
pub(crate) mod matrix;
pub(crate) mod ordered;
mod pairs;
pub(crate) mod product;
pub(crate) mod state;

use std::ops::Range;

/// `range` in pieces of `size`, of which the last may be shorter.
pub(crate) fn pieces(
    range: Range<usize>,
    size: usize,
) -> impl DoubleEndedIterator<Item = Range<usize>> + ExactSizeIterator {
    range.clone().step_by(size).map(move |start| start..range.end.min(start + size))
}
