//! The backward: a pass over the keys, and one of three ways to dq.

use super::super::call::{BackwardCall, Call, Rule, Shape};
use super::launcher::{Launcher, result_rows};
use super::passes::{Pass, Side};
use super::scratch::{BackwardScratch, Queries, sum_size};
use crate::device::Launch;
use crate::kernels::attention::hopper::{HELPER_THREADS, PassParams, SlotParams};
use crate::kernels::{ATTENTION_HOPPER_PREPARE, ATTENTION_HOPPER_ROUND_SUMS};
use crate::ops::params::token_rows;
use crate::tensor::Arena;
use crate::{DeviceProperties, Result, Stream};

pub(in super::super) fn backward_workspace_bytes(
    shape: &Shape,
    rule: &Rule,
    gpu: &DeviceProperties,
    deterministic: bool,
) -> usize {
    let way = Queries::choose(shape, rule, gpu, deterministic);
    Arena::measure(|arena| BackwardScratch::carve(arena, shape, way))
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
    let way = Queries::choose(shape, rule, gpu, out.deterministic);
    let BackwardScratch { tickets, tables, shifts, large_shifts, deltas, dq_sums, d_scores } =
        BackwardScratch::carve(&mut Arena::new(out.workspace), shape, way);
    let [dq, dk, dv] = [&out.dq, &out.dk, &out.dv].map(result_rows);
    let (all_heads, wave_heads) = (shape.batch * shape.key_heads, way.wave_heads(shape));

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
        ticket_count: way.tickets(shape) as i32,
        sum_size: sum_size(shape) as i32,
        value_size: shape.value_size as i32,
        scale: rule.scale,
    };
    let slot_count = Pass::queries(shape).items(shape);
    let slot_grid = Launch::linear(slot_count, HELPER_THREADS as usize, 0);
    let describe = |pass: Pass, results| -> Result<_> {
        let params = PassParams {
            kept: launcher.maps(&pass, pass.kept, Some(out.d_o))?,
            walked: launcher.maps(&pass, pass.kept.other(), Some(out.d_o))?,
            paired: pass.is_paired(shape, rule, wave_heads, gpu).into(),
            slot_count: slot_count as i32,
            ..launcher.params(&pass, tables[usize::from(pass.kept == Side::Keys)])
        };
        Ok((pass, PassParams { results, shifts, large_shifts, deltas, dq_sums, d_scores, ..params }))
    };
    let over_queries = match way {
        Queries::Fused => None,
        Queries::Repeated => Some(describe(Pass::queries(shape), [dq; 2])?),
        Queries::Stored { .. } => Some(describe(Pass::stored(shape), [dq; 2])?),
    };
    let passes = [Some(describe(Pass::keys(shape, way == Queries::Fused), [dk, dv])?), over_queries];

    // SAFETY: the caller vouches for the call's tensors, and the rest was carved for this shape. The first two kernels
    // fill the tables and zero the tickets.
    unsafe {
        if shape.packed {
            launcher.list_tiles(&tables, tickets, out.results())?;
        }
        stream.launch(&ATTENTION_HOPPER_PREPARE, slot_grid, &slots)?;
        let mut tickets = tickets;
        for first in (0..all_heads).step_by(wave_heads) {
            for (pass, params) in passes.iter().flatten() {
                let group = pass.heads(shape) / shape.key_heads;
                let [first_head, head_count] = [first, wave_heads.min(all_heads - first)].map(|n| (n * group) as i32);
                launcher.run(pass, &PassParams { tickets, first_head, head_count, ..*params })?;
                tickets = tickets.add_bytes(size_of::<i32>());
            }
        }
        if way == Queries::Fused { stream.launch(&ATTENTION_HOPPER_ROUND_SUMS, slot_grid, &slots) } else { Ok(()) }
    }
}
