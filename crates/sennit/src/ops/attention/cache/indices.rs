//! Checks the values of a cache's indices on the CPU, and words their faults for every route.

use std::collections::{HashMap, HashSet};

use super::super::cached::CacheInputs;
use super::super::call::{Rule, Shape};
use super::super::problem::Problem;
use crate::kernels::attention::cache::{
    FAULT_FILLED, FAULT_PAD, FAULT_PAGE, FAULT_ROW, FAULT_SHARED_PAGE, FAULT_SHARED_ROW,
};
use crate::kernels::faults::Fault;
use crate::op::check::host_indices;
use crate::{Error, Result, View};

pub(in super::super) fn room_for(room: i64, new: i64) -> String {
    format!("expected 0 to {}, as a sequence has {room} slots in the cache and the call adds {new}", room - new)
}

pub(super) fn explain(&Fault { kind, index, value, low, high }: &Fault) -> String {
    match kind {
        FAULT_FILLED => format!("cache_seqlens[{index}] is {value}: {}", room_for(high, low)),
        FAULT_PAD => format!("cache_leftpad[{index}] is {value}: expected 0 or more"),
        FAULT_ROW => format!("cache_batch_idx[{index}] is {value}, but k_cache has a batch of {high}"),
        FAULT_PAGE => format!("block_table[{index}, {low}] is {value}, but k_cache has {high} pages"),
        FAULT_SHARED_ROW => format!("cache_batch_idx has {value} twice: to store keys, a sequence needs its own row"),
        _ => format!("block_table has {value} twice: to store keys in a page, a sequence needs it for itself"),
    }
}

/// The same for packed queries, whose counts come from offsets.
pub(super) fn explain_packed(fault @ &Fault { kind, index, value, high, .. }: &Fault) -> String {
    match kind {
        FAULT_FILLED => {
            format!("cu_seqlens_k gives sequence {index} {value} keys, but block_table has room for {high}")
        }
        _ => explain(fault),
    }
}

/// How many of a sequence's last slots its queries may see.
pub(super) fn reach(shape: &Shape, rule: &Rule) -> usize {
    rule.left.map_or(shape.keys, |left| shape.keys.min(left + shape.max_queries))
}

/// `all_filled` stands in for `cache_seqlens`.
pub(in super::super) fn check_on_host(inputs: &CacheInputs<'_>, all_filled: usize, problem: &Problem) -> Result<()> {
    let values = |view: &Option<View<'_>>| view.as_ref().map(|view| host_indices(view).collect::<Vec<_>>());
    let [counts, rows, pads, table] =
        [&inputs.cache_seqlens, &inputs.cache_batch_idx, &inputs.cache_leftpad, &inputs.block_table].map(values);
    let lengths =
        values(&inputs.cu_seqlens_k).map(|offsets| offsets.windows(2).map(|ends| ends[1] - ends[0]).collect());
    let (counts, explain) = (counts.or(lengths), if problem.shape.packed { explain_packed } else { explain });
    let (shape, new) = (&problem.shape, inputs.new_tokens());
    let (entries, page_size, room) = (inputs.k_cache.shape()[0] as i64, inputs.k_cache.shape()[1].max(1), shape.keys);
    // For each row or page that is needed, how often. And those that are written.
    let (mut uses, mut written) = (HashMap::<i64, usize>::new(), HashSet::new());
    for b in 0..shape.sequences {
        let require = |holds: bool, kind, value, low, high| match holds {
            true => Ok(()),
            false => Err(Error::Value(explain(&Fault { kind, index: b as i64, value, low, high }))),
        };
        let [filled, row, pad] = [&counts, &rows, &pads].map(|values| values.as_ref().map(|values| values[b]));
        let filled = filled.unwrap_or(all_filled as i64);
        let pages = table.as_ref().map(|table| &table[table.len() / shape.sequences * b..]);
        if row.is_some_and(|row| row < 0) || new > 0 && filled == 0 && pages.is_some_and(|pages| pages[0] < 0) {
            continue;
        }
        row.map_or(Ok(()), |row| require(row < entries, FAULT_ROW, row, 0, entries))?;
        pad.map_or(Ok(()), |pad| require(pad >= 0, FAULT_PAD, pad, 0, 0))?;
        require((0..=(room - new) as i64).contains(&filled), FAULT_FILLED, filled, new as i64, room as i64)?;
        if let Some(row) = row.filter(|_| new > 0) {
            require(written.insert(row), FAULT_SHARED_ROW, row, 0, 0)?;
        }
        let Some(pages) = pages else { continue };
        let (filled, end) = (filled as usize, filled as usize + new);
        let first = end.saturating_sub(reach(shape, &problem.rule)).min(filled) / page_size;
        for (column, &page) in pages[..end.div_ceil(page_size)].iter().enumerate().skip(first) {
            require((0..entries).contains(&page), FAULT_PAGE, page, column as i64, entries)?;
            if new > 0 {
                written.extend((column >= filled / page_size).then_some(page));
                let count = *uses.entry(page).and_modify(|count| *count += 1).or_insert(1);
                require(count == 1 || !written.contains(&page), FAULT_SHARED_PAGE, page, 0, 0)?;
            }
        }
    }
    Ok(())
}
