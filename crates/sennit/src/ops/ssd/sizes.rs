//! The limits of size, and the checks that several of the operations share.

use super::Options;
use super::call::Rule;
use super::faults::require;
use crate::kernels::ssd::FAULT_LONG_CHUNK;
use crate::op::check;
use crate::{DType, Error, Result, View, error::ensure};

pub(super) const MAX_ROWS: usize = 1 << 30;
/// Of rows in a batch, of sequences and of chunks.
pub(super) const MAX_COUNT: usize = 1 << 24;
pub(super) const MAX_HEADS: usize = 1 << 15;
/// Of the head size and the state size.
pub(super) const MAX_SIZE: usize = 256;
pub(super) const MAX_CHUNK_SIZE: usize = 1 << 16;

/// The sizes of a tensor that must have `RANK` dimensions.
pub(super) fn dimensions<const RANK: usize>(name: &str, view: &View<'_>, layout: &str) -> Result<[usize; RANK]> {
    let shape = view.shape();
    shape.try_into().map_err(|_| Error::Value(format!("{name} has shape {shape:?}: expected {layout}")))
}

/// `name` has `size` of `what`, which is from 1 to `limit`.
pub(super) fn within(name: &str, what: &str, size: usize, limit: usize) -> Result<()> {
    ensure!((1..=limit).contains(&size), "{name} has {size} {what}: expected 1 to {limit}");
    Ok(())
}

/// The sizes that x and B have in their last two dimensions.
pub(super) fn heads([heads, head_size]: [usize; 2], [groups, state_size]: [usize; 2], widest: usize) -> Result<()> {
    within("x", "heads", heads, MAX_HEADS)?;
    within("x", "channels in a head", head_size, widest)?;
    within("B", "channels of state", state_size, MAX_SIZE)?;
    ensure!(
        heads.is_multiple_of(groups),
        "B has {groups} groups, but x has {heads} heads: expected a divisor of {heads}"
    );
    Ok(())
}

/// The dtype in which routes get float tensors that are multiplied with each other: their own if they share it.
pub(super) fn operand_dtype(views: &[(&str, Option<&View<'_>>)]) -> Result<DType> {
    let mut shared = None;
    for (name, dtype) in views.iter().filter_map(|&(name, view)| Some((name, view?.dtype()))) {
        ensure!(dtype != DType::F64, "{name} has dtype {dtype}: expected bfloat16, float16 or float32");
        shared = Some(if shared.is_none_or(|shared| shared == dtype) { dtype } else { DType::F32 });
    }
    Ok(shared.unwrap_or(DType::F32))
}

/// The dtype in which GPU kernels read and write states of this float dtype.
pub(super) fn stored(dtype: DType) -> DType {
    if dtype == DType::F64 { DType::F32 } else { dtype }
}

/// A dtype that the caller chose for states.
pub(super) fn state_dtype(dtype: DType) -> Result<DType> {
    ensure!(dtype.is_float(), "the states' dtype is {dtype}: expected bfloat16, float16, float32 or float64");
    Ok(dtype)
}

/// Returns how many runs of tokens the offsets describe.
pub(super) fn runs(name: &str, offsets: &View<'_>) -> Result<usize> {
    let count = check::indices(name, &offsets.raw)?;
    ensure!(count > 0, "{name} is empty: expected at least the offset at which it starts");
    ensure!(count <= MAX_COUNT + 1, "{name} has {count} offsets: the limit is 2^24 + 1");
    Ok(count - 1)
}

/// The same, for runs that may start at any of the `tokens` of `owner`.
pub(super) fn offsets(name: &str, view: &View<'_>, owner: &str, tokens: usize) -> Result<usize> {
    let count = runs(name, view)?;
    check::offsets(name, view, owner, tokens).map(|()| count)
}

/// Returns how many chunks there are. On the CPU none may be longer than `chunk_size`.
pub(super) fn chunks(view: &View<'_>, owner: &str, tokens: usize, chunk_size: usize) -> Result<usize> {
    let count = offsets("cu_chunk_seqlens", view, owner, tokens)?;
    for (i, (start, end)) in check::host_indices(view).zip(check::host_indices(view).skip(1)).enumerate() {
        require(end - start <= chunk_size as i64, FAULT_LONG_CHUNK, i, end - start, [0, chunk_size])?;
    }
    Ok(count)
}

pub(super) fn rule(options: &Options) -> Result<Rule> {
    let (low, high) = options.dt_limit;
    ensure!(low <= high, "dt_limit is ({low}, {high}): expected two numbers, of which the first is not the larger");
    Ok(Rule { softplus: options.dt_softplus, low, high })
}
