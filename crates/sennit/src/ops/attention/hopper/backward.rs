//! The backward: a pass over the keys, and one of three ways to dq.

use super::super::call::{BackwardCall, Call, Rule, Shape};
use super::launcher::{Launcher, result_rows};
use super::passes::{Pass, Side};
use super::scratch::{BackwardScratch, sum_size};
use super::way::{Queries, Way};
use crate::device::Launch;
use crate::kernels::attention::hopper::{HELPER_THREADS, PartParams, PassParams, SlotParams};
use crate::kernels::{ATTENTION_HOPPER_ADD_PARTS, ATTENTION_HOPPER_PREPARE, ATTENTION_HOPPER_ROUND_SUMS};
use crate::ops::params::token_rows;
use crate::tensor::Arena;
use crate::{DeviceProperties, Result, Stream};

pub(in super::super) fn backward_workspace_bytes(
    shape: &Shape,
    rule: &Rule,
    gpu: &DeviceProperties,
    deterministic: bool,
) -> usize {
    let way = Way::choose(shape, rule, gpu, deterministic);
    Arena::measure(|arena| BackwardScratch::carve(arena, shape, &way))
}

/// # Safety
/// The call keeps the promises of [`super::super::call`].
pub(in super::super) unsafe fn backward(
    stream: &Stream,
    gpu: &DeviceProperties,
    call: &Call,
    out: &BackwardCall,
) -> Result<()> {
    let (launcher, Call { shape, rule, .. }) = (Launcher { stream, gpu, call }, call);
    let way = Way::choose(shape, rule, gpu, out.deterministic);
    let BackwardScratch { tickets, tables, shifts, large_shifts, deltas, dq_sums, d_scores, part_sums } =
        BackwardScratch::carve(&mut Arena::new(out.workspace), shape, &way);
    let [dq, dk, dv] = [&out.dq, &out.dk, &out.dv].map(result_rows);

    let slots = SlotParams {
        batch: launcher.batch(tables[0]),
        o: token_rows(&out.o),
        d_o: token_rows(&out.d_o),
        lse: out.lse.ptr,
        shifts,
        large_shifts,
        deltas,
        dq_sums,
        dq,
        tickets,
        ticket_count: way.tickets() as i32,
        sum_size: sum_size(shape) as i32,
        value_size: shape.value_size as i32,
        scale: rule.scale,
    };
    let slot_count = Pass::queries(shape).items(shape);
    let slot_grid = Launch::linear(slot_count, HELPER_THREADS as usize, 0);
    let describe = |launcher: &Launcher<'_>, pass: Pass, results| -> Result<_> {
        let params = PassParams {
            kept: launcher.maps(&pass, pass.kept, Some(out.d_o))?,
            walked: launcher.maps(&pass, pass.kept.other(), Some(out.d_o))?,
            paired: pass.is_paired(shape, rule, way.wave, gpu).into(),
            parts: way.parts as i32,
            runs_beside: (pass.kept == Side::Queries && way.queries == Queries::Repeated).into(),
            slot_count: slot_count as i32,
            ..launcher.params(&pass, tables[usize::from(pass.kept == Side::Keys)])
        };
        Ok((pass, PassParams { results, shifts, large_shifts, deltas, dq_sums, d_scores, part_sums, ..params }))
    };
    let in_parts = Launcher { call: &Call { shape: way.shape, ..*call }, ..launcher };
    let over_keys = describe(&in_parts, Pass::keys(shape, way.queries == Queries::Fused), [dk, dv])?;
    let over_queries = match way.queries {
        Queries::Fused => None,
        Queries::Repeated => Some(describe(&launcher, Pass::queries(shape), [dq; 2])?),
        Queries::Stored => Some(describe(&launcher, Pass::stored(shape), [dq; 2])?),
    };

    // SAFETY: the caller vouches for the call's tensors, and the rest was carved for this shape. The first two kernels
    // fill the tables and zero the tickets. Each overlapped kernel waits for the one before it.
    unsafe {
        if shape.packed {
            launcher.list_tiles(&tables, tickets, out.results())?;
        }
        stream.launch_with(&ATTENTION_HOPPER_PREPARE, slot_grid, &slots, true)?;
        let (all, mut tickets) = (shape.batch * way.shape.key_heads, tickets);
        for first in (0..all).step_by(way.wave) {
            for (pass, params) in std::iter::once(&over_keys).chain(&over_queries) {
                let group = pass.heads(&way.shape) / way.shape.key_heads;
                let [first_head, head_count] = [first, way.wave.min(all - first)].map(|n| (n * group) as i32);
                in_parts.run(pass, &PassParams { tickets, first_head, head_count, ..*params }, true)?;
                tickets = tickets.add_bytes(size_of::<i32>());
            }
        }
        if way.parts > 1 {
            let (rows, threads) = (shape.batch * shape.keys * shape.key_heads, HELPER_THREADS as usize);
            let params = PartParams {
                sums: part_sums,
                results: [dk, dv],
                tile_count: tables[1].count,
                rows: rows as i32,
                heads: shape.key_heads as i32,
                parts: way.parts as i32,
                dtype: shape.dtype.tag(),
            };
            let blocks = (rows * shape.key_size.max(shape.value_size) / 4).div_ceil(threads);
            let launch = Launch { grid: [blocks, 2, 1], block: [threads, 1, 1], shared_bytes: 0 };
            stream.launch_with(&ATTENTION_HOPPER_ADD_PARTS, launch, &params, true)?;
        }
        if way.queries == Queries::Fused {
            stream.launch_with(&ATTENTION_HOPPER_ROUND_SUMS, slot_grid, &slots, true)?;
        }
    }
    Ok(())
}
