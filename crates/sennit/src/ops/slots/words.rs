//! The words for bad indices, whether the host finds them or a kernel reports them.

use crate::kernels::faults::{FAULT_OFFSET, Fault};
use crate::kernels::slots::{
    CHECKPOINT_TOKENS, FAULT_COUNT, FAULT_LAST, FAULT_LENGTH, FAULT_SHARED_ROW, FAULT_SHARED_SLOT, FAULT_SOURCE,
    FAULT_STEP,
};

/// What a function calls its arguments.
pub(crate) struct Words {
    pub offsets: &'static str,
    /// The tensor whose tokens the offsets count.
    pub tokens: &'static str,
    pub pool: &'static str,
    pub sources: &'static str,
    /// The slots that are written.
    pub targets: &'static str,
    /// Whether sources and targets may be `[N, S]`.
    pub has_columns: bool,
    /// What gets the state after each token, and its indices: the pool and the targets, or else a buffer and its rows.
    pub buffer: &'static str,
    pub rows: &'static str,
}

impl Words {
    /// For a function with one slot for each sequence.
    pub const fn new(offsets: &'static str, tokens: &'static str, pool: &'static str, slots: &'static str) -> Self {
        Self { offsets, tokens, pool, sources: slots, targets: slots, has_columns: false, buffer: pool, rows: slots }
    }

    pub fn explain(&self, fault: &Fault) -> String {
        let (Self { pool, sources, targets, buffer, rows, .. }, Fault { index, value, low, high, .. }) = (self, fault);
        let outside =
            |indices, stack| format!("{indices} gives sequence {index} slot {value}, but {stack} has {high} slots");
        match fault.kind {
            FAULT_OFFSET => fault.of_offsets(self.offsets, self.tokens),
            FAULT_COUNT => format!(
                "num_accepted_tokens[{index}] is {value}: expected {low} to {high}, the most tokens that a step can have"
            ),
            FAULT_LENGTH => format!("sequence {index} has {value} tokens, but {buffer} keeps a step of at most {high}"),
            FAULT_SOURCE => outside(sources, pool),
            FAULT_LAST => outside(targets, pool),
            FAULT_STEP => outside(rows, buffer),
            FAULT_SHARED_SLOT => format!(
                "{targets} gives slot {value} to sequences {low} and {index}: a slot that one writes must be its own"
            ),
            FAULT_SHARED_ROW => format!("{rows} gives row {value} to sequences {low} and {index}: each needs its own"),
            _ => format!(
                "checkpoint_offsets[{index}] is {value}: expected a multiple of {CHECKPOINT_TOKENS} below {high}, the \
                 sequence's length, or 0 for none"
            ),
        }
    }
}
