//! The words for bad offsets and slots, whether the host finds them or a kernel reports them.

use crate::kernels::faults::Fault;

impl Fault {
    /// For `FAULT_OFFSET`. The offsets in `name` count the tokens of `owner`.
    pub(crate) fn of_offsets(&self, name: &str, owner: &str) -> String {
        let Self { index, value, low, high, .. } = self;
        if (*index, *high) == (0, 0) {
            return format!("{name}[0] is {value}: expected 0, where the first sequence starts");
        }
        format!(
            "{name}[{index}] is {value}: expected {low} to {high}, as offsets never decrease and {owner} has {high} tokens"
        )
    }

    /// For `FAULT_SLOT`. The indices in `name` are slots of `owner`.
    pub(crate) fn of_slots(&self, name: &str, owner: &str) -> String {
        let Self { index, value, high, .. } = self;
        if value >= high {
            return format!("{name}[{index}] is {value}, but {owner} has {high} slots");
        }
        format!("{name}[{index}] is {value} again: each sequence needs a slot of its own")
    }
}
