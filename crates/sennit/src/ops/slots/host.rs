//! The twin of `kernels/slots/passage.cuh` and its schedule, for the CPU. A fault is an error before anything is written.

use std::collections::HashMap;

use crate::kernels::faults::Fault;
use crate::kernels::slots::{
    CHECKPOINT_TOKENS, FAULT_CHECKPOINT, FAULT_COUNT, FAULT_LAST, FAULT_LENGTH, FAULT_SHARED_ROW, FAULT_SHARED_SLOT,
    FAULT_SOURCE, FAULT_STEP, IndexTable, NOWHERE, OutputRows, Passage, SlotRequest, TimetableParams,
};
use crate::{DType, DevicePtr, Error, Result};

const NO_SLOT: i64 = NOWHERE as i64;

/// A request whose tensors are alive on the host, and whose offsets are valid.
struct Reader<'a>(&'a SlotRequest);

impl Reader<'_> {
    fn entry(&self, table: &IndexTable, row: i64, column: i64, otherwise: i64) -> i64 {
        let at = (row * table.row_stride + column * table.column_stride) * i64::from(table.bytes);
        let ptr = table.data.add_bytes(at as usize);
        // SAFETY: every caller names an element of its table, which is aligned and has this size.
        unsafe {
            match table.bytes {
                0 => otherwise,
                1 => ptr.as_ptr::<u8>().read().into(),
                4 => ptr.as_ptr::<i32>().read().into(),
                _ => ptr.as_ptr::<i64>().read(),
            }
        }
    }

    fn slot(&self, table: &IndexTable, n: i64, column: i64, otherwise: i64) -> i64 {
        let slot = self.entry(table, n, column, otherwise);
        if table.bytes > 0 && slot == i64::from(self.0.null_slot) { NO_SLOT } else { slot.max(NO_SLOT) }
    }

    fn offset(&self, i: i64) -> i32 {
        let offsets = self.0.offsets;
        let size = if offsets.dtype == DType::I32.tag() { 4 } else { 8 };
        let bytes = if offsets.data == DevicePtr::NULL { 0 } else { size };
        let table = IndexTable { data: offsets.data, row_stride: 1, column_stride: 0, bytes };
        self.entry(&table, i, 0, i * i64::from(self.0.tokens)) as i32
    }

    /// The passage, and where the state after each token goes.
    fn look_up(&self, n: i64) -> Result<(Passage, Vec<i32>), Fault> {
        let (r, start, end) = (self.0, self.offset(n), self.offset(n + 1));
        let (idle, length) =
            (Passage { start, end, source: NOWHERE, last: NOWHERE, ..Passage::default() }, end - start);
        let require = |holds, kind, value, low: i32, high: i32| match holds {
            true => Ok(()),
            false => Err(Fault { kind, index: n, value, low: low.into(), high: high.into() }),
        };
        let (count, checkpoint) = (self.entry(&r.counts, n, 0, 1), self.entry(&r.checkpoints, n, 0, 0).max(0));
        let counted = (r.least_count.into()..=r.most_count.into()).contains(&count);
        let column = if counted { (count - 1).max(0) } else { 0 };
        let source = self.slot(&r.sources, n, column, n);
        let last = if r.stores_last != 0 { self.slot(&r.lasts, n, 0, source) } else { NO_SLOT };
        if length == 0 || source < 0 {
            return Ok((idle, Vec::new()));
        }
        require(counted, FAULT_COUNT, count, r.least_count, r.most_count)?;
        require(length <= r.most_tokens, FAULT_LENGTH, length.into(), 0, r.most_tokens)?;
        require(source < r.pool_size.into(), FAULT_SOURCE, source, 0, r.pool_size)?;
        require(last < r.pool_size.into(), FAULT_LAST, last, 0, r.pool_size)?;
        let fits = checkpoint % i64::from(CHECKPOINT_TOKENS) == 0 && checkpoint < length.into();
        require(fits, FAULT_CHECKPOINT, checkpoint, 0, length)?;
        let steps = (0..length.min(r.step_columns)).map(|t| {
            let (step, size) = match r.step_rows {
                ..0 => (self.slot(&r.steps, n, t.into(), n), r.pool_size),
                rows => (self.entry(&r.steps, n, 0, n).max(NO_SLOT), rows),
            };
            require(step < size.into(), FAULT_STEP, step, t, size).map(|()| step as i32)
        });
        let resumed = (self.entry(&r.resumed, n, 0, r.resumes.into()) != 0).into();
        let [source, last, column, checkpoint] = [source, last, column, checkpoint].map(|x| x as i32);
        Ok((Passage { start, end, source, last, column, resumed, checkpoint }, steps.collect::<Result<_, _>>()?))
    }

    /// Of all sequences, once no two of them meet in a slot that one writes.
    fn passages(&self) -> Result<Vec<(Passage, Vec<i32>)>, Fault> {
        let all = (0..self.0.sequences.into()).map(|n| self.look_up(n)).collect::<Result<Vec<_>, _>>()?;
        let step_kind = if self.0.step_rows < 0 { FAULT_SHARED_SLOT } else { FAULT_SHARED_ROW };
        let require_own = |(kind, slot): (i32, i32), n: i64, writer: i64| match n == writer {
            true => Ok(()),
            false => Err(Fault { kind, index: n.max(writer), value: slot.into(), low: n.min(writer), high: 0 }),
        };
        let mut writers = HashMap::new();
        for (n, (own, steps)) in (0..).zip(&all) {
            let written = steps.iter().map(|&step| (step_kind, step)).chain([(FAULT_SHARED_SLOT, own.last)]);
            for place in written.filter(|&(_, slot)| slot >= 0) {
                require_own(place, n, *writers.entry(place).or_insert(n))?;
            }
        }
        for (n, (own, _)) in (0..).zip(&all) {
            let place = (FAULT_SHARED_SLOT, own.source);
            writers.get(&place).map_or(Ok(()), |&writer| require_own(place, n, writer))?;
        }
        Ok(all)
    }
}

/// # Safety
/// The rows are null, or alive on the host and at least `end`.
pub(super) unsafe fn zero_rows(out: &OutputRows, start: i32, end: i32) {
    let bytes = |rows: i32| 2 * rows as usize * out.row_halves as usize;
    if out.data != DevicePtr::NULL {
        // SAFETY: the caller's promise.
        unsafe { out.data.add_bytes(bytes(start)).as_ptr::<u8>().write_bytes(0, bytes(end - start)) };
    }
}

/// # Safety
/// All that `p` names is alive on the host, and the offsets are valid.
pub(super) unsafe fn schedule(p: &TimetableParams, explain: fn(&Fault) -> String) -> Result<()> {
    let reader = Reader(&p.request);
    let all = reader.passages().map_err(|fault| Error::Value(explain(&fault)))?;
    // SAFETY: the caller's promises, and each table has these entries for each sequence.
    unsafe {
        for (n, (own, steps)) in all.iter().enumerate() {
            p.table.passages.as_ptr::<Passage>().add(n).write(*own);
            for (t, &step) in steps.iter().enumerate() {
                p.table.steps.as_ptr::<i32>().add(n * p.table.step_columns as usize + t).write(step);
            }
            if p.cut_offsets != DevicePtr::NULL {
                let cuts = p.cut_offsets.as_ptr::<i32>().add(2 * n).cast::<[i32; 3]>();
                cuts.write([own.start, own.start + own.checkpoint, own.end]);
            }
            if own.source < 0 {
                zero_rows(&p.out, own.start, own.end);
            }
        }
        zero_rows(&p.out, reader.offset(p.request.sequences.into()).min(p.request.tokens), p.request.tokens);
    }
    Ok(())
}
