//! Moves states between a pool and a scan that has one state for each sequence.

use super::{Schedule, host};
use crate::device::Launch;
use crate::kernels::SLOTS_MOVE;
use crate::kernels::slots::{AT_CHECKPOINTS, FROM_SOURCES, MoveParams, SLOT_THREADS, StateStack, TO_LASTS};
use crate::tensor::{RawView, Source, copy};
use crate::{DType, Device, DevicePtr, Result, Stream};

/// A block's part of a state: four runs of four for each thread.
const PART_ELEMENTS: usize = 16 * SLOT_THREADS as usize;
const MOST_PARTS: usize = 1 << 12;
/// The blocks that fill one sequence's rows.
const FILLING_PARTS: usize = 16;

/// Which entries move, for sequence n.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Move {
    /// Its source, or zeros, to entry n.
    FromSources,
    /// Entry n to its last slot, unless the int32 at this address, if it is not null, holds 0 on a GPU.
    ToLasts(DevicePtr),
    /// Entry n to entry n, if it has a checkpoint.
    AtCheckpoints,
}

fn stack(view: &RawView) -> StateStack {
    StateStack { data: view.ptr, strides: std::array::from_fn(|axis| view.strides()[axis]), dtype: view.dtype().tag() }
}

fn has_runs(view: &RawView) -> bool {
    let first = view.narrowed(0, 0..view.shape()[0].min(1));
    let is_whole = view.shape()[1..].iter().product::<usize>().is_multiple_of(4) && view.strides()[0] % 4 == 0;
    is_whole && first.is_dense() && view.dtype() != DType::F64 && view.ptr.is_aligned_to(4 * view.dtype().size())
}

/// A pool on a GPU whose slots a scan reaches by itself. Each is dense, and aligned to 16 bytes.
#[derive(Debug, Clone, Copy)]
pub(crate) struct ReachedPool {
    pub states: RawView,
    pub passages: DevicePtr,
}

impl Schedule {
    /// `None` if the states have to be moved.
    pub fn reach(&self, states: RawView) -> Option<ReachedPool> {
        let is_aligned = states.ptr.is_aligned_to(16) && states.strides()[0] * states.dtype().size() as i64 % 16 == 0;
        (states.device != Device::Cpu && has_runs(&states) && is_aligned)
            .then_some(ReachedPool { states, passages: self.table.passages })
    }

    /// What is left of [`Self::move_states`] for a pool that is reached.
    ///
    /// # Safety
    /// As for that.
    pub unsafe fn fill_rows(&self, stream: &Stream, out: RawView) -> Result<()> {
        let params = MoveParams { passages: self.table.passages, out: self.rows(Some(out)), ..Default::default() };
        // SAFETY: the caller's promises, and without a target nothing moves.
        unsafe { stream.launch(&SLOTS_MOVE, self.launch(FILLING_PARTS), &params) }
    }

    fn launch(&self, parts: usize) -> Launch {
        let grid = [self.request.sequences as usize, parts, 1];
        Launch { grid, block: [SLOT_THREADS as usize, 1, 1], shared_bytes: 0 }
    }

    /// Both stacks have four dimensions, the same but for the first. In `out`, which is like [`Self::out`], the rows of
    /// padding and of faults are filled.
    ///
    /// # Safety
    /// The schedule has run. The stacks and `out` are alive on the stream's device, are aligned, overlap nothing, and have
    /// the entries that it names.
    pub unsafe fn move_states(
        &self,
        stream: &Stream,
        way: Move,
        [from, to]: [RawView; 2],
        out: Option<RawView>,
    ) -> Result<()> {
        let (sequences, out) = (self.request.sequences as usize, self.rows(out));
        if stream.properties().is_none() {
            // SAFETY: the caller's promises.
            return (0..sequences).try_for_each(|n| unsafe {
                let own = self.table.passage(n);
                if own.source < 0 {
                    host::zero_rows(&out, own.start, own.end);
                }
                let entry = |stack: RawView, i: usize| stack.narrowed(0, i..i + 1);
                let (source, target) = match way {
                    Move::FromSources => ((own.resumed != 0).then_some(own.source as usize), Some(n)),
                    Move::ToLasts(_) => (Some(n), own.last.try_into().ok()),
                    Move::AtCheckpoints => (Some(n), (own.checkpoint > 0).then_some(n)),
                };
                let source = Source::or_zero(source.map(|i| entry(from, i)));
                target.map_or(Ok(()), |i| copy(stream, source, entry(to, i)))
            });
        }
        let (way, scanned) = match way {
            Move::FromSources => (FROM_SOURCES, DevicePtr::NULL),
            Move::ToLasts(scanned) => (TO_LASTS, scanned),
            Move::AtCheckpoints => (AT_CHECKPOINTS, DevicePtr::NULL),
        };
        let elements: usize = to.shape()[1..].iter().product();
        let params = MoveParams {
            passages: self.table.passages,
            from: stack(&from),
            to: stack(&to),
            out,
            scanned,
            elements: elements as i64,
            rows: to.shape()[2] as i32,
            columns: to.shape()[3] as i32,
            way,
            in_runs: (has_runs(&from) && has_runs(&to)).into(),
        };
        let launch = self.launch(elements.div_ceil(PART_ELEMENTS).min(MOST_PARTS));
        // SAFETY: the caller's promises.
        unsafe { stream.launch(&SLOTS_MOVE, launch, &params) }
    }
}
