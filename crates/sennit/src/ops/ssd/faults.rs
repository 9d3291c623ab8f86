//! The words for bad indices, whether the host finds them or a kernel reports them.

use crate::kernels::faults::{FAULT_OFFSET, Fault};
use crate::kernels::ssd::{
    FAULT_CHUNK_ID, FAULT_CHUNK_OFFSET, FAULT_INTERMEDIATE_PICK, FAULT_LAST_PICK, FAULT_LONG_CHUNK,
    FAULT_MISSING_CHANGE, FAULT_PADDED_END, FAULT_PADDED_START, FAULT_STRAY_CHANGE, FAULT_TAIL, FAULT_UNCOVERED,
    FAULT_WRONG_CHUNK,
};
use crate::{Error, Result};

/// Offsets count the tokens of `owner`.
pub(super) fn words(fault: &Fault, owner: &str) -> String {
    let Fault { kind, index, value, low, high } = *fault;
    match kind {
        FAULT_OFFSET => fault.of_offsets("cu_seqlens", owner),
        FAULT_CHUNK_OFFSET => fault.of_offsets("cu_chunk_seqlens", owner),
        FAULT_LONG_CHUNK => {
            format!("cu_chunk_seqlens gives chunk {index} {value} tokens, but the chunk size is {high}")
        }
        FAULT_UNCOVERED => format!(
            "cu_seqlens[{index}] is {value}, but the {low} chunks of {high} in dt cover only {} tokens",
            low * high
        ),
        FAULT_WRONG_CHUNK => format!(
            "last_chunk_indices[{index}] is {value}: expected the chunk that holds token {high}, the sequence's last"
        ),
        FAULT_LAST_PICK | FAULT_INTERMEDIATE_PICK => {
            let name = if kind == FAULT_LAST_PICK { "last" } else { "intermediate" };
            format!("{name}_chunk_indices[{index}] is {value}, but cu_chunk_seqlens has {high} chunks")
        }
        FAULT_CHUNK_ID => format!("seq_idx[{index}] is {value}, but initial_states has {high} states"),
        FAULT_TAIL => format!(
            "cu_seqlens[{index}] is {value}, but x has {high} tokens: expected {high}, or a seq_idx that marks the rest"
        ),
        FAULT_STRAY_CHANGE => {
            format!("seq_idx changes at token {index}, but cu_seqlens starts no sequence there: expected them to agree")
        }
        FAULT_MISSING_CHANGE => {
            format!("cu_seqlens[{index}] is {value}, but seq_idx does not change at that token: expected them to agree")
        }
        FAULT_PADDED_START => format!(
            "seq_idx[{index}, 0] is {value}, so initial_states would feed padding: expected the row to start with a sequence"
        ),
        FAULT_PADDED_END => format!(
            "seq_idx[{index}, {high}] is {value}, so the final states would be those of padding: ask for varlen states instead"
        ),
        _ => unreachable!("no kernel of Mamba-2 reports kind {kind}"),
    }
}

/// The host's refusal of what a kernel would report, unless `holds`.
pub(super) fn require(holds: bool, kind: i32, index: usize, value: i64, [low, high]: [usize; 2]) -> Result<()> {
    let fault = Fault { kind, index: index as i64, value, low: low as i64, high: high as i64 };
    if holds { Ok(()) } else { Err(Error::Value(words(&fault, "x"))) }
}
