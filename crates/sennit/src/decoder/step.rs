//! One token for each row of a batch.

use std::iter;

use super::batch::{self, Batch, Indices, in_rows, require};
use super::caches::Pools;
use super::space::Space;
use super::{Decoder, Pass, checks};
use crate::kernels::DECODER_BEGIN;
use crate::kernels::decoder::batch::{BeginParams, FAULT_ROOM, FAULT_START, FAULT_TOKEN};
use crate::kernels::faults::Fault;
use crate::op::check::{self, raw};
use crate::ops::layer::embed;
use crate::ops::params::dense_array;
use crate::tensor::RawView;
use crate::{Choice, DType, Device, Result, Stream, TensorSpec, View, ViewMut, error::ensure};

const OP: &str = "decode_step";
/// What a grid has room for.
const MAX_ROWS: usize = u16::MAX as usize;

/// What a step reads of each of its N rows. But for the table, each is a dense `[N]` of int32 or int64 on the device.
#[derive(Debug, Clone, Copy)]
pub struct Rows<'a> {
    /// The new tokens.
    pub tokens: View<'a>,
    /// The keys that each row holds, pads included. The new one goes after them.
    pub lengths: View<'a>,
    /// The new tokens' rotary positions. `None` means `lengths - starts`.
    pub positions: Option<View<'a>>,
    /// Each row's first key that is no pad. `None` means 0. It excludes a table.
    pub starts: Option<View<'a>>,
    /// Each row's own slot in the pools of states. A row with a negative one is padding: it touches no cache, and its
    /// logits mean nothing. Without them, row n has slot n.
    pub slots: Option<View<'a>>,
    /// Dense int32 `[N or more, pages]`: each row's pages in order. The page that takes its new key is its own. Without a
    /// table, row n has entry n of the keys' pools.
    pub table: Option<View<'a>>,
}

impl<'a> Rows<'a> {
    /// Row n has slot n, and entry n of the keys' pools.
    pub fn new(tokens: View<'a>, lengths: View<'a>) -> Self {
        Self { tokens, lengths, positions: None, starts: None, slots: None, table: None }
    }

    fn named(&self) -> [check::Named<'_>; 5] {
        [
            ("tokens", Some(&self.tokens.raw)),
            ("lengths", Some(&self.lengths.raw)),
            ("positions", raw(&self.positions)),
            ("starts", raw(&self.starts)),
            ("slots", raw(&self.slots)),
        ]
    }

    /// Returns N.
    fn check(&self, pools: &Pools) -> Result<usize> {
        let count = self.tokens.spec().elements();
        checks::size("the number of rows", count, MAX_ROWS)?;
        for (name, view) in self.named().into_iter().filter_map(|(name, view)| Some((name, view?))) {
            check::indices(name, view)?;
            checks::dense(name, view, TensorSpec::of(view.dtype(), &[count]))?;
        }
        ensure!(self.starts.is_none() || self.table.is_none(), "starts cannot be given together with a table");
        let slots = pools.slots.filter(|_| self.slots.is_none()).unwrap_or(count);
        ensure!(slots >= count, "tokens has {count} rows, but the pools of states have {slots} slots");
        let (homes, owner) = (pools.homes().unwrap_or(count), pools.table.map_or("each pool of keys", |_| "table"));
        ensure!(homes >= count, "tokens has {count} rows, but {owner} has {homes}");
        Ok(count)
    }

    /// What `decoder_begin` does on a GPU, for the CPU. The last array is the tokens.
    fn checked_on_host(&self, pools: &Pools, vocabulary: usize) -> Result<Indices> {
        if let Some((slots, count)) = self.slots.zip(pools.slots) {
            check::slots("slots", &slots, "each pool of states", count)?;
        }
        let given = self.named().map(|(_, view)| view.map(batch::on_host));
        let rows = (0..self.tokens.spec().elements()).map(|row| {
            let [token, length, position, start, slot] = given.each_ref().map(|values| Some(values.as_ref()?[row]));
            let ([token, length, start], index) = ([token, length, start].map(Option::unwrap_or_default), row as i64);
            if slot.is_some_and(|slot| slot < 0) {
                return Ok([-1, 0, 0, 0, index, 0, 0]);
            }
            let below =
                |kind, value, end, high| require((0..end).contains(&value), Fault { kind, index, value, low: 0, high });
            below(FAULT_TOKEN, token, vocabulary as i64, vocabulary as i64)?;
            below(FAULT_ROOM, length, pools.capacity() as i64, pools.capacity() as i64)?;
            below(FAULT_START, start, length + 1, length)?;
            batch::check_pages(pools, row, length as usize + 1)?;
            let slot = slot.filter(|_| pools.slots.is_some()).unwrap_or(index);
            Ok([slot, length, length + 1, start, index, position.unwrap_or(length - start), token])
        });
        let (rows, mut indices) = (rows.collect::<Result<Vec<_>>>()?, Indices::default());
        (0..7).for_each(|array| indices.push(rows.iter().map(|row| row[array] as i32)));
        Ok(indices)
    }
}

fn blank_indices(rows: usize) -> Indices {
    let mut indices = Indices::default();
    (0..7).for_each(|array| indices.push(iter::repeat_n(if array == 0 { -1 } else { 0 }, rows)));
    indices
}

impl Decoder<'_> {
    /// The workspace of a step with this many rows, each of which has room for `capacity` keys.
    pub fn step_workspace_bytes(&self, stream: &Stream, rows: usize, capacity: usize) -> Result<usize> {
        checks::size("the number of rows", rows, MAX_ROWS)?;
        let mut arguments = Space::imagined_arguments(stream);
        let pools = Pools::imagined(self.caches_on(stream), &mut arguments, rows, capacity)?;
        let logits = arguments.take(TensorSpec::of(self.dtype(), &[rows, self.vocabulary()]));
        let unread = View::new(arguments.take(TensorSpec::of(DType::I32, &[rows])));
        let (given, indices) = (Rows::new(unread, unread), blank_indices(rows));
        // SAFETY: nothing runs in an imagined pass.
        self.pass(OP, stream, rows)?.measure(|pass| unsafe { self.run_step(pass, &given, &indices, &pools, logits) })
    }

    /// Queues one token of each row, advances the rows' caches, and writes the dense `logits`, `[N, vocabulary]`.
    ///
    /// With a `workspace` of [`Self::step_workspace_bytes`] it only launches kernels, and can be captured. Without one
    /// it allocates in stream order. The caller advances the lengths and the positions.
    ///
    /// A bad token, slot, start or page, or a row without room, is an error on the CPU, which changes nothing. On a GPU
    /// that row touches no cache and its logits are NaN, and the next call returns the error.
    pub fn step(
        &self,
        stream: &Stream,
        rows: &Rows<'_>,
        caches: &mut [ViewMut<'_>],
        logits: &mut ViewMut<'_>,
        workspace: Option<ViewMut<'_>>,
    ) -> Result<Choice> {
        stream.raise_fault()?;
        let pools = Pools::new(self.caches_on(stream), caches, rows.table)?;
        let pass = self.pass(OP, stream, rows.check(&pools)?)?;
        self.check_logits(logits, pass.tokens)?;
        let written = [("logits", Some(&logits.raw)), ("workspace", raw(&workspace))];
        pools.check_apart(&written, &rows.named(), stream.device())?;
        let indices = match stream.device() {
            Device::Cpu => rows.checked_on_host(&pools, self.embedding().shape()[0])?,
            Device::Cuda(_) => blank_indices(pass.tokens),
        };
        // SAFETY: all is borrowed, and passed the checks of device, shape and overlap.
        pass.run(workspace, |pass| unsafe { self.run_step(pass, rows, &indices, &pools, logits.raw) })?;
        Ok(pass.choice)
    }

    unsafe fn run_step(
        &self,
        pass: &mut Pass<'_>,
        rows: &Rows<'_>,
        indices: &Indices,
        pools: &Pools,
        logits: RawView,
    ) -> Result<()> {
        let [arrays @ .., ids] = indices.place::<7>(pass);
        pass.batch = Batch::new(arrays, pools);
        let x = pass.start_stream(self.hidden_size());
        // SAFETY: the caller's promises, which are those of `super::pass`.
        unsafe {
            match pass.stream.device() {
                _ if !pass.is_real() => {}
                Device::Cpu => embed::forward(pass.stream, self.embedding().raw, &View::new(ids), x)?,
                Device::Cuda(_) => self.begin(pass, rows, pools, x)?,
            }
            self.run_blocks(pass, pools)?;
            self.run_head(pass, logits)
        }
    }

    unsafe fn begin(&self, pass: &Pass<'_>, rows: &Rows<'_>, pools: &Pools, x: RawView) -> Result<()> {
        let [tokens, lengths, positions, starts, slots] = rows.named().map(|(_, view)| dense_array(&view.copied()));
        let params = BeginParams {
            rows: pass.batch.describe(),
            tokens,
            lengths,
            positions,
            starts,
            slots,
            faults: pass.stream.fault_site(OP, batch::explain)?,
            embedding: self.embedding().ptr(),
            x: x.ptr,
            slot_count: pools.slots.unwrap_or(0) as i32,
            capacity: pools.capacity() as i32,
            vocabulary: self.embedding().shape()[0] as i32,
            columns: self.hidden_size() as i32,
            dtype: self.dtype().tag(),
        };
        // SAFETY: the caller's promises, and the kernel follows only the indices that it has checked.
        unsafe { pass.stream.launch(&DECODER_BEGIN, in_rows(pass.tokens, 1), &params) }
    }
}
