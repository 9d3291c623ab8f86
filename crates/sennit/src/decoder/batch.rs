//! The sequences of a pass, and the moves between them and their pools.
//!
//! The unsafe functions ask for the promises of [`super::pass`].

use std::ops::Range;

use super::Pass;
use super::caches::Pools;
use super::open::CHUNK;
use crate::device::Launch;
use crate::kernels::decoder::ROW_THREADS;
use crate::kernels::decoder::batch::*;
use crate::kernels::faults::{FAULT_SLOT, Fault};
use crate::kernels::{DECODER_MOVE_STATES, DECODER_STORE_KEYS};
use crate::op::check::host_indices;
use crate::ops::params::token_rows;
use crate::tensor::RawView;
use crate::{DType, Device, DevicePtr, Error, Result, TensorSpec, View};

/// Checked int32 indices on the pass's device, with an entry for each sequence. The CPU may read them in an imagined
/// pass too.
#[derive(Clone, Copy)]
pub(crate) struct Batch {
    pub count: usize,
    /// A sequence with a negative one is skipped, and has zeros in the next three.
    pub slots: RawView,
    /// Before the pass.
    pub lengths: RawView,
    /// After it.
    pub ends: RawView,
    /// The first key that counts.
    pub starts: RawView,
    /// The row of the table, or else of the pools.
    pub homes: RawView,
    /// One for each token.
    pub positions: RawView,
    /// In a prefill, where each sequence's tokens start, and where the last one's end.
    pub offsets: Option<RawView>,
    /// In a prefill, each token's sequence.
    pub owners: Option<RawView>,
    pub table: Option<RawView>,
    /// The most keys of a sequence.
    pub capacity: usize,
    pub page_size: usize,
    pub pages: usize,
}

/// Arrays of int32 that the host fills, and that lie one after another in one buffer.
#[derive(Default)]
pub(super) struct Indices {
    pub values: Vec<i32>,
    arrays: Vec<Range<usize>>,
}

impl Indices {
    pub fn push(&mut self, values: impl IntoIterator<Item = i32>) {
        let start = self.values.len();
        self.values.extend(values);
        self.arrays.push(start..self.values.len());
        self.values.resize(self.values.len().next_multiple_of(4), 0);
    }

    /// The arrays where the pass can read them. A GPU's are in its workspace, and the caller fills them.
    pub fn place<const N: usize>(&self, pass: &mut Pass<'_>) -> [RawView; N] {
        let spec = TensorSpec::of(DType::I32, &[self.values.len()]);
        let all = match pass.stream.device() {
            Device::Cpu => RawView::dense(Device::Cpu, DevicePtr::from_host(self.values.as_ptr()), spec),
            Device::Cuda(_) => pass.take(spec),
        };
        std::array::from_fn(|i| all.narrowed(0, self.arrays[i].clone()))
    }
}

pub(crate) fn explain(fault: &Fault) -> String {
    let Fault { kind, index, value, low, high } = *fault;
    match kind {
        FAULT_SLOT => fault.of_slots("slots", "each pool of states"),
        FAULT_TOKEN => format!("tokens[{index}] is {value}, but the vocabulary has {high} tokens"),
        FAULT_ROOM => {
            format!("lengths[{index}] is {value}: expected 0 to {}, as a row has room for {high} keys", high - 1)
        }
        FAULT_START => format!("starts[{index}] is {value}: expected 0 to the row's length, which is {high}"),
        _ => format!("table[{index}, {low}] is {value}, but the keys' pools have {high} pages"),
    }
}

pub(super) fn require(holds: bool, fault: Fault) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::Value(explain(&fault))) }
}

/// On the CPU, checks the pages that hold a row's first `keys` keys.
pub(super) fn check_pages(pools: &Pools, row: usize, keys: usize) -> Result<()> {
    let (Some(table), Some([pages, page_size])) = (pools.table, pools.keys) else { return Ok(()) };
    let (own, high) =
        (View::new(table.narrowed(0, row..row + 1).narrowed(1, 0..keys.div_ceil(page_size))), pages as i64);
    (0..).zip(host_indices(&own)).try_for_each(|(low, value)| {
        require((0..high).contains(&value), Fault { kind: FAULT_TABLE, index: row as i64, value, low, high })
    })
}

/// The values of one of a batch's arrays on the CPU.
pub(crate) fn on_host(array: &RawView) -> Vec<i64> {
    host_indices(&View::new(*array)).collect()
}

impl Batch {
    pub(super) fn empty(nothing: RawView) -> Self {
        let pools = Pools { views: Vec::new(), slots: None, keys: None, table: None };
        Self::new([nothing; 6], &pools)
    }

    pub(super) fn new([slots, lengths, ends, starts, homes, positions]: [RawView; 6], pools: &Pools) -> Self {
        let (count, capacity, table) = (slots.shape()[0], pools.capacity(), pools.table);
        let ([pages, page_size], offsets, owners) = (pools.keys.unwrap_or([1; 2]), None, None);
        Self {
            count,
            slots,
            lengths,
            ends,
            starts,
            homes,
            positions,
            offsets,
            owners,
            table,
            capacity,
            page_size,
            pages,
        }
    }

    pub fn describe(&self) -> BatchRows {
        BatchRows {
            slots: self.slots.ptr,
            lengths: self.lengths.ptr,
            ends: self.ends.ptr,
            starts: self.starts.ptr,
            homes: self.homes.ptr,
            positions: self.positions.ptr,
            offsets: RawView::ptr_or_null(&self.offsets),
            owners: RawView::ptr_or_null(&self.owners),
            table: RawView::ptr_or_null(&self.table),
            count: self.count as i32,
            table_pitch: self.table.map_or(0, |table| table.shape()[1] as i32),
            page_size: self.page_size as i32,
            pages: self.pages as i32,
        }
    }

    /// On the CPU, the sequences that are not skipped.
    pub fn running(&self) -> Vec<Running> {
        let [slots, lengths, homes] = [&self.slots, &self.lengths, &self.homes].map(on_host);
        let offsets = self.offsets.as_ref().map(on_host);
        let first = |index: usize| offsets.as_ref().map_or(index, |offsets| offsets[index] as usize);
        let running = (0..self.count).filter(|&index| slots[index] >= 0).map(|index| {
            let [slot, past, home] = [slots[index], lengths[index], homes[index]].map(|value| value as usize);
            Running { index, slot, past, home, tokens: first(index)..first(index + 1) }
        });
        running.collect()
    }

    /// On the CPU, the page and the place in it of a sequence's key.
    pub fn place(&self, home: usize, key: usize) -> [usize; 2] {
        let column = key / self.page_size;
        let page = |table: RawView| on_host(&table.narrowed(0, home..home + 1).narrowed(1, column..column + 1))[0];
        [self.table.map_or(home, |table| page(table) as usize), key % self.page_size]
    }
}

/// A sequence as the CPU sees it.
pub(crate) struct Running {
    pub index: usize,
    pub slot: usize,
    pub past: usize,
    pub home: usize,
    pub tokens: Range<usize>,
}

impl Pass<'_> {
    /// The sequences' states from a pool of fp32, `[N, ..]`. Those of sequences without a past are zero.
    pub unsafe fn gather(&mut self, pool: RawView) -> Result<RawView> {
        let states = self.take(TensorSpec::new(pool.dtype(), &[&[self.batch.count], &pool.shape()[1..]].concat())?);
        // SAFETY: the caller's promise.
        unsafe { self.move_states(states, pool, true, false) }.map(|()| states)
    }

    /// Puts dense states into their slots.
    pub unsafe fn scatter(&mut self, states: RawView, pool: RawView) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.move_states(states, pool, false, false) }
    }

    /// With `at_edges`, only those of the sequences whose last chunk the pass fills.
    pub(super) unsafe fn move_states(
        &self,
        states: RawView,
        pool: RawView,
        gathers: bool,
        at_edges: bool,
    ) -> Result<()> {
        let bytes = states.spec().bytes() / self.batch.count;
        if !self.is_real() {
            return Ok(());
        }
        if self.route == crate::Route::Cpu {
            let [starts, ends] = [&self.batch.starts, &self.batch.ends].map(on_host);
            let moves = |it: &Running| !at_edges || (ends[it.index] - starts[it.index]) % CHUNK as i64 == 0;
            return self.batch.running().into_iter().filter(moves).try_for_each(
                |Running { index, slot, past, .. }| {
                    let (own, pooled) =
                        (states.narrowed(0, index..index + 1).ptr, pool.narrowed(0, slot..slot + 1).ptr);
                    // SAFETY: the caller's promise, and a slot is dense.
                    unsafe {
                        match (gathers, past) {
                            (true, 0) => self.stream.zero(own, bytes),
                            (true, _) => self.stream.copy_bytes(own, pooled, bytes),
                            (false, _) => self.stream.copy_bytes(pooled, own, bytes),
                        }
                    }
                },
            );
        }
        let (rows, words) = (self.batch.describe(), bytes / 4);
        let slot_pitch = pool.strides()[0] * pool.dtype().size() as i64 / 4;
        let params = MoveStatesParams {
            rows,
            pool: pool.ptr,
            states: states.ptr,
            slot_pitch,
            words: words as i32,
            gathers,
            at_edges,
        };
        let launch = in_rows(self.batch.count, words.div_ceil(MOVE_WORDS as usize));
        // SAFETY: the caller's promise, and the slots are checked.
        unsafe { self.stream.launch(&DECODER_MOVE_STATES, launch, &params) }
    }

    /// Stores `new`, `[T, heads, size]` with a last stride of 1, after each sequence's keys.
    pub unsafe fn store_keys(&mut self, new: RawView, pool: RawView) -> Result<()> {
        if !self.is_real() {
            return Ok(());
        }
        if self.route == crate::Route::Cpu {
            for Running { past, home, tokens, .. } in self.batch.running() {
                for (key, token) in (past..).zip(tokens) {
                    let [page, place] = self.batch.place(home, key);
                    let target = pool.narrowed(0, page..page + 1).narrowed(1, place..place + 1);
                    // SAFETY: the caller's promise, and the pages are checked.
                    unsafe { self.copy(new.narrowed(0, token..token + 1).with_unit_dimension(0), target) }?;
                }
            }
            return Ok(());
        }
        let params = StoreKeysParams {
            rows: self.batch.describe(),
            fresh: token_rows(&new.with_unit_dimension(0)),
            pool: token_rows(&pool),
            faults: self.stream.fault_site(self.choice.op, explain)?,
            heads: new.shape()[1] as i32,
            size: new.shape()[2] as i32,
        };
        // SAFETY: the caller's promise. The lengths are checked, and the kernel follows no page outside the pool.
        unsafe { self.stream.launch(&DECODER_STORE_KEYS, in_rows(self.tokens, 1), &params) }
    }
}

/// A grid of blocks that have the usual number of threads and no shared memory.
pub(super) fn in_rows(rows: usize, parts: usize) -> Launch {
    Launch { grid: [rows, parts, 1], block: [ROW_THREADS as usize, 1, 1], shared_bytes: 0 }
}
