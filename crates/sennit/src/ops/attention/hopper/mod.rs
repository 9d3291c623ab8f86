//! Launches the kernels tuned for H100: one persistent pass forward, and one or two backward.

mod passes;
mod scratch;

use std::f32::consts::LOG2_E;

use self::passes::{HEAD_SIZES, Pass, Side, most_tiles};
use self::scratch::{BackwardScratch, ForwardScratch, padded_queries};
use super::call::{BackwardCall, Call, ForwardCall, Shape};
use super::portable;
use crate::device::{Launch, Swizzle, TensorMap, TensorMapSpec};
use crate::kernels::attention::hopper::{
    Batch, FORWARD_ROWS64, HELPER_THREADS, PANEL_COLUMNS, PART_ROWS, PassParams, SHARED_BYTES, SLOT_ROWS, SlotParams,
    THREE_WORKERS, TWO_WORKERS, TileTable, TileTableParams, UNBOUNDED,
};
use crate::kernels::{ATTENTION_HOPPER_PREPARE, ATTENTION_HOPPER_ROUND_SUMS, ATTENTION_HOPPER_TABLE};
use crate::ops::params::token_rows;
use crate::tensor::{Arena, RawView};
use crate::{DType, DeviceProperties, DevicePtr, Result, Stream};

/// Why these kernels cannot serve a call on a GPU of compute capability 9.0.
pub(super) fn why_untuned(shape: &Shape) -> Option<&'static str> {
    // Rows are numbered in 32 bits. A tensor with this many has at least 64 GiB, unless they are mostly padding.
    let too_many =
        |tokens, heads| most_tiles(shape, tokens, SLOT_ROWS as usize) * heads >= (UNBOUNDED / SLOT_ROWS) as usize;
    if shape.dtype == DType::F32 {
        Some("the tuned kernels take bf16 and fp16")
    } else if !HEAD_SIZES.contains(&(shape.key_size, shape.value_size)) {
        Some("the tuned kernels take head sizes 64, 128, 256, and 192 with values of 128")
    } else if too_many(shape.queries, shape.heads) || too_many(shape.keys, shape.key_heads) {
        Some("the tuned kernels take under 2^22 tiles of 128 tokens, over all sequences and heads")
    } else {
        None
    }
}

/// A decode step is bound by memory. It runs on the cache call's kernels, which split the keys over the SMs.
fn is_decode(shape: &Shape) -> bool {
    !shape.packed && portable::is_decode(shape)
}

pub(super) fn forward_workspace_bytes(shape: &Shape, gpu: &DeviceProperties) -> usize {
    if is_decode(shape) {
        return portable::forward_workspace_bytes(shape, gpu);
    }
    Arena::measure(|arena| ForwardScratch::carve(arena, shape))
}

pub(super) fn backward_workspace_bytes(shape: &Shape, _gpu: &DeviceProperties, deterministic: bool) -> usize {
    Arena::measure(|arena| BackwardScratch::carve(arena, shape, deterministic))
}

struct Launcher<'a> {
    stream: &'a Stream,
    gpu: &'a DeviceProperties,
    call: &'a Call,
}

impl Launcher<'_> {
    /// The last coordinate picks a sequence. In a packed batch it is the offset and steps by one token, so that rows
    /// before a sequence's start have negative coordinates there too, and load as zeros.
    fn map(&self, rows: &RawView, box_rows: usize) -> Result<TensorMap> {
        let (shape, last) = (rows.shape(), usize::from(self.call.shape.packed));
        self.stream.tensor_map(&TensorMapSpec {
            dtype: rows.dtype(),
            base: rows.ptr,
            sizes: [3, 2, 1, last].map(|axis| shape[axis]),
            stride_bytes: [2, 1, last].map(|axis| rows.strides()[axis] as usize * rows.dtype().size()),
            box_sizes: [PANEL_COLUMNS as usize, 1, box_rows, 1],
            swizzle: Swizzle::Bytes128,
        })
    }

    fn batch(&self, table: TileTable) -> Batch {
        let shape = &self.call.shape;
        Batch {
            table,
            sequences: shape.sequences as i32,
            queries: shape.queries as i32,
            keys: shape.keys as i32,
            heads: shape.heads as i32,
            key_heads: shape.key_heads as i32,
            group: shape.group() as i32,
            padded_queries: padded_queries(shape) as i32,
        }
    }

    /// All of a pass's parameters but its buffers.
    fn params(&self, pass: &Pass, table: TileTable, d_o: Option<RawView>) -> Result<PassParams> {
        let Call { rule, q, k, v, .. } = *self.call;
        let maps = |side, box_rows| -> Result<_> {
            let (first, second) = if side == Side::Queries { (q, d_o) } else { (k, Some(v)) };
            let second = second.map(|rows| self.map(&rows, box_rows)).transpose()?;
            Ok([self.map(&first, box_rows)?, second.unwrap_or_default()])
        };
        let walked = if pass.kept == Side::Queries { Side::Keys } else { Side::Queries };
        // A factor of 0 would turn a hidden score, which is -inf, into NaN.
        let normal = |factor: f32| factor.clamp(f32::MIN_POSITIVE, f32::MAX);
        // Beyond these bounds a cap acts no differently, and the factors would overflow.
        let softcap = rule.softcap.map(|cap| cap.clamp(1e-20, 1e20));
        Ok(PassParams {
            kept: maps(pass.kept, PART_ROWS as usize)?,
            walked: maps(walked, pass.step)?,
            batch: self.batch(table),
            paired: pass.is_paired(self.call, self.gpu).into(),
            left: rule.left.map_or(UNBOUNDED, |left| left as i32),
            right: rule.right.map_or(UNBOUNDED, |right| right as i32),
            cap_scale: softcap.map_or(0.0, |cap| normal(rule.scale / cap)),
            exp_scale: normal(softcap.unwrap_or(rule.scale) * LOG2_E),
            scale: rule.scale,
            ..Default::default()
        })
    }

    /// # Safety
    /// The parameters are for this pass, the table is filled, and the tickets are 0.
    unsafe fn run(&self, pass: &Pass, params: &PassParams) -> Result<()> {
        let blocks = pass.items(&self.call.shape).min(self.gpu.multiprocessors);
        let threads = if pass.rows == FORWARD_ROWS64 as usize { THREE_WORKERS } else { TWO_WORKERS };
        let launch = Launch::linear(blocks, threads as usize, SHARED_BYTES as usize);
        // SAFETY: the caller vouches for the buffers, and every item lies inside the shape.
        unsafe { self.stream.launch(pass.kernel, launch, params) }
    }

    /// Fills a packed batch's table of query tiles, and that of key tiles if there is one. Zeroes the first ticket.
    /// Bad offsets leave the tables empty, and NaN in the `results`.
    ///
    /// # Safety
    /// The batch is packed, and the tables and tickets were carved for it.
    unsafe fn list_tiles(&self, tables: &[TileTable], tickets: DevicePtr, results: [Option<RawView>; 3]) -> Result<()> {
        let batch = self.call.packed(results).params(self.stream)?;
        let mut params = TileTableParams { batch, tickets, ..Default::default() };
        params.tables[..tables.len()].copy_from_slice(tables);
        let threads = HELPER_THREADS as usize;
        let launch = Launch::linear(tables.len(), threads, threads * size_of::<i32>());
        // SAFETY: the kernel clamps the offsets, and stops at each table's capacity.
        unsafe { self.stream.launch(&ATTENTION_HOPPER_TABLE, launch, &params) }
    }
}

/// # Safety
/// The call keeps the promises of [`super::call`].
pub(super) unsafe fn forward(stream: &Stream, gpu: &DeviceProperties, call: &Call, out: &ForwardCall) -> Result<()> {
    if is_decode(&call.shape) {
        // SAFETY: the caller's promises, and the workspace has the size that those kernels ask for.
        return unsafe { portable::forward(stream, gpu, call, out) };
    }
    let (launcher, shape) = (Launcher { stream, gpu, call }, &call.shape);
    let ForwardScratch { tickets, table } = ForwardScratch::carve(&mut Arena::new(out.workspace), shape);
    let pass = Pass::forward(shape);
    let needs_tickets = pass.items(shape) > gpu.multiprocessors;
    let params = PassParams {
        tickets: if needs_tickets { tickets } else { DevicePtr::NULL },
        results: [out.o.ptr, DevicePtr::NULL],
        lse: RawView::ptr_or_null(&out.lse),
        ..launcher.params(&pass, table, None)?
    };
    // SAFETY: the caller vouches for the call's tensors, and the rest was carved for this shape.
    unsafe {
        if shape.packed {
            launcher.list_tiles(&[table], tickets, out.results())?;
        } else if needs_tickets {
            stream.zero(tickets, size_of::<i32>())?;
        }
        launcher.run(&pass, &params)
    }
}

/// # Safety
/// The call keeps the promises of [`super::call`].
pub(super) unsafe fn backward(stream: &Stream, gpu: &DeviceProperties, call: &Call, out: &BackwardCall) -> Result<()> {
    let (launcher, shape) = (Launcher { stream, gpu, call }, &call.shape);
    let BackwardScratch { tickets, tables, shifts, large_shifts, deltas, dq_sums } =
        BackwardScratch::carve(&mut Arena::new(out.workspace), shape, out.deterministic);
    // Unless blocks walk in step, dq's sums leave the L2 cache between additions, and two passes are faster.
    let unmasked = (call.rule.left, call.rule.right) == (None, None);
    let fused = dq_sums.filter(|_| unmasked || Pass::keys(shape, true).is_paired(call, gpu));
    let dq_sums = fused.unwrap_or(DevicePtr::NULL);

    let slots = SlotParams {
        batch: launcher.batch(tables[0]),
        o: token_rows(&out.o),
        d_o: token_rows(&out.d_o),
        lse: out.lse.ptr,
        shifts,
        large_shifts,
        deltas,
        dq_sums,
        dq: out.dq.ptr,
        tickets,
        value_size: shape.value_size as i32,
        scale: call.rule.scale,
    };
    let slot_count = Pass::queries(shape).items(shape);
    let slot_grid = Launch::linear(slot_count, HELPER_THREADS as usize, 0);
    let run = |pass: Pass, results| {
        let side = usize::from(pass.kept == Side::Keys);
        let tickets = tickets.add_bytes(side * size_of::<i32>());
        let params = launcher.params(&pass, tables[side], Some(out.d_o))?;
        let params = PassParams { large_shifts, slot_count: slot_count as i32, ..params };
        // SAFETY: it is called below, after the kernels that fill the tables and zero the tickets.
        unsafe { launcher.run(&pass, &PassParams { tickets, results, shifts, deltas, dq_sums, ..params }) }
    };

    // SAFETY: the caller vouches for the call's tensors, and the rest was carved for this shape.
    unsafe {
        if shape.packed {
            launcher.list_tiles(&tables, tickets, out.results())?;
        }
        stream.launch(&ATTENTION_HOPPER_PREPARE, slot_grid, &slots)?;
        run(Pass::keys(shape, fused.is_some()), [out.dk.ptr, out.dv.ptr])?;
        match fused {
            Some(_) => stream.launch(&ATTENTION_HOPPER_ROUND_SUMS, slot_grid, &slots),
            None => run(Pass::queries(shape), [out.dq.ptr, DevicePtr::NULL]),
        }
    }
}
