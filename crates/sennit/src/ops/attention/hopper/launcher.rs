//! What the launches of all passes share.

use std::f32::consts::LOG2_E;

use super::super::call::{Call, Rule, Shape};
use super::passes::{Pass, Side};
use super::scratch::padded_queries;
use crate::device::{Launch, Swizzle, TensorMap, TensorMapSpec};
use crate::kernels::ATTENTION_HOPPER_TABLE;
use crate::kernels::attention::hopper::{
    Batch, FORWARD_ROWS64, HELPER_THREADS, PANEL_COLUMNS, PART_ROWS, PassParams, ResultRows, SHARED_BYTES,
    THREE_WORKERS, TWO_WORKERS, TileTable, TileTableParams, UNBOUNDED,
};
use crate::tensor::RawView;
use crate::{DeviceProperties, DevicePtr, Result, Stream};

pub(super) fn result_rows(view: &RawView) -> ResultRows {
    let &[batch, tokens, heads, size] = view.shape() else { unreachable!("routes get four dimensions") };
    // The stride of a dimension of size 1 is arbitrary.
    let pitch = if batch * tokens == 1 { (heads * size) as i64 } else { view.strides()[usize::from(tokens > 1)] };
    ResultRows { data: view.ptr, pitch: pitch as i32, size: size as i32 }
}

pub(super) struct Launcher<'a> {
    pub stream: &'a Stream,
    pub gpu: &'a DeviceProperties,
    pub call: &'a Call,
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

    pub fn batch(&self, table: TileTable) -> Batch {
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

    /// The maps of one side of a pass: of q and dO if there is one, or of k and v.
    pub fn maps(&self, pass: &Pass, side: Side, d_o: Option<RawView>) -> Result<[TensorMap; 2]> {
        let Call { q, k, v, .. } = *self.call;
        let (first, second) = if side == Side::Queries { (q, d_o) } else { (k, Some(v)) };
        let box_rows = if side == pass.kept { PART_ROWS as usize } else { pass.step };
        let second = second.map(|rows| self.map(&rows, box_rows)).transpose()?;
        Ok([self.map(&first, box_rows)?, second.unwrap_or_default()])
    }

    /// All of a pass's parameters but its maps and buffers.
    pub fn params(&self, pass: &Pass, table: TileTable) -> PassParams {
        let Call { shape, rule, .. } = self.call;
        // A factor of 0 would turn a hidden score, which is -inf, into NaN.
        let normal = |factor: f32| factor.clamp(f32::MIN_POSITIVE, f32::MAX);
        // Beyond these bounds a cap acts no differently, and the factors would overflow.
        let softcap = rule.softcap.map(|cap| cap.clamp(1e-20, 1e20));
        PassParams {
            batch: self.batch(table),
            parts: 1,
            head_count: (shape.batch * pass.heads(shape)) as i32,
            left: rule.left.map_or(UNBOUNDED, |left| left as i32),
            right: rule.right.map_or(UNBOUNDED, |right| right as i32),
            cap_scale: softcap.map_or(0.0, |cap| normal(rule.scale / cap)),
            exp_scale: normal(softcap.unwrap_or(rule.scale) * LOG2_E),
            scale: rule.scale,
            ..Default::default()
        }
    }

    /// # Safety
    /// The parameters are for this pass, the table is filled, and the tickets are 0.
    pub unsafe fn run(&self, pass: &Pass, params: &PassParams, overlapped: bool) -> Result<()> {
        let blocks = pass.items(&self.call.shape).min(self.gpu.multiprocessors);
        let threads = if pass.rows == FORWARD_ROWS64 as usize { THREE_WORKERS } else { TWO_WORKERS };
        let launch = Launch::linear(blocks, threads as usize, SHARED_BYTES as usize);
        // SAFETY: the caller vouches for the buffers, every item lies inside the shape, and a pass waits for its inputs.
        unsafe { self.stream.launch_with(pass.kernel, launch, params, overlapped) }
    }

    /// Fills a packed batch's table of query tiles, and that of key tiles if there is one. Zeroes the first ticket.
    /// Bad offsets leave the tables empty, and NaN in the `results`.
    ///
    /// # Safety
    /// The batch is packed, and the tables and tickets were carved for it.
    pub unsafe fn list_tiles(
        &self,
        tables: &[TileTable],
        tickets: DevicePtr,
        results: [Option<RawView>; 3],
    ) -> Result<()> {
        // Over a cache the keys have no offsets, and the queries' stand in for them.
        let Call { shape, rule, cu_seqlens_q, .. } = *self.call;
        let own_keys = || Call {
            shape: Shape { keys: shape.queries, max_keys: shape.max_queries, ..shape },
            rule: Rule { longest: [rule.longest[0]; 2], ..rule },
            cu_seqlens_k: cu_seqlens_q,
            ..*self.call
        };
        let call = self.call.cu_seqlens_k.map_or_else(own_keys, |_| *self.call);
        let batch = call.packed(results).params(self.stream)?;
        let mut params = TileTableParams { batch, tickets, ..Default::default() };
        params.tables[..tables.len()].copy_from_slice(tables);
        let threads = HELPER_THREADS as usize;
        let launch = Launch::linear(tables.len(), threads, threads * size_of::<i32>());
        // SAFETY: the kernel clamps the offsets, and stops at each table's capacity.
        unsafe { self.stream.launch(&ATTENTION_HOPPER_TABLE, launch, &params) }
    }
}
