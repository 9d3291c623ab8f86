//! What the calls of serving engines share: they lead each sequence through a pool of states by indices.
//!
//! A [`Request`] says what the indices mean. Its [`Schedule`] checks them on their device, and leaves a [`Passage`] for
//! each sequence, which is all that a route reads.

mod host;
mod moves;
mod words;

pub(crate) use moves::{Move, ReachedPool};
pub(crate) use words::Words;

use crate::device::Launch;
use crate::kernels::SLOTS_SCHEDULE;
use crate::kernels::faults::{Fault, FaultSite};
use crate::kernels::slots::{IndexTable, OutputRows, Passage, SLOT_THREADS, SlotRequest, Timetable, TimetableParams};
use crate::op::check;
use crate::op::stage::{Need, Staging};
use crate::ops::params::dense_array;
use crate::tensor::{RawView, Source, copy};
use crate::{DType, DevicePtr, Result, Stream, View, error::ensure};

const MAX_SEQUENCES: usize = 1 << 24;
const MAX_TOKENS: usize = 1 << 30;

/// The slot that stands for padding beside the negative ones, or -1.
#[derive(Debug, Clone, Copy)]
pub(crate) struct NullSlot(pub i32);

impl NullSlot {
    pub const NONE: Self = Self(-1);

    /// Negative slots are padding anyway.
    pub fn new(null_block_id: Option<i64>) -> Result<Self> {
        let id = null_block_id.unwrap_or(-1).max(-1);
        ensure!(id <= i32::MAX.into(), "null_block_id is {id}: expected a slot below 2^31");
        Ok(Self(id as i32))
    }

    /// Without indices no sequence is padding.
    pub fn among(self, indices: &Option<impl Sized>) -> Self {
        if indices.is_some() { self } else { Self::NONE }
    }

    /// `None` for padding.
    pub fn slot(self, index: i64) -> Option<usize> {
        usize::try_from(index).ok().filter(|_| index != i64::from(self.0))
    }
}

/// Where the state after each token goes.
#[derive(Clone, Copy, Default)]
pub(crate) enum Steps<'a> {
    #[default]
    None,
    /// To these slots `[N, S]` of the pool.
    Slots(View<'a>),
    /// To a buffer with this `[rows, S]`, in each sequence's row: its own number without indices.
    Rows(Option<View<'a>>, [usize; 2]),
}

/// A call's indices. Their dtypes have been checked, except that of `resumed`.
#[derive(Clone, Copy, Default)]
pub(crate) struct Request<'a> {
    pub sequences: usize,
    /// Of all sequences with `offsets`, and else of each.
    pub tokens: usize,
    pub offsets: Option<View<'a>>,
    pub pool_size: usize,
    pub null_block_id: Option<i64>,
    /// `[N]` or `[N, S]`. Without them sequence n has slot n.
    pub sources: Option<View<'a>>,
    /// One more than the column of `sources` to start from.
    pub counts: Option<View<'a>>,
    /// Whether a count of 0 is one of 1.
    pub zero_counts: bool,
    /// S, where all steps share one slot.
    pub columns: Option<usize>,
    /// Whether each sequence reads its slot. Without them `restarts` says it for all.
    pub resumed: Option<View<'a>>,
    pub restarts: bool,
    /// Whether the last state is stored, in column 0 of `lasts` or else in the source.
    pub stores_last: bool,
    pub lasts: Option<View<'a>>,
    pub steps: Steps<'a>,
    pub checkpoints: Option<View<'a>>,
}

/// How many slots a table `[N]` or `[N, S]` has for each sequence.
fn columns(view: &View<'_>) -> usize {
    view.shape().get(1).copied().unwrap_or(1)
}

/// The number of sequences that `offsets` has.
pub(crate) fn count_sequences(name: &str, offsets: &View<'_>) -> Result<usize> {
    let count = check::indices(name, &offsets.raw)?;
    ensure!(count > 0, "{name} is empty: expected N + 1 offsets for N sequences");
    Ok(count - 1)
}

impl Request<'_> {
    /// What needs no value, and the offsets on the CPU.
    pub fn check(&self, words: &Words) -> Result<()> {
        let (count, pool, pool_size) = (self.sequences, words.pool, self.pool_size);
        let rows = if self.offsets.is_some() { self.tokens } else { count * self.tokens };
        ensure!(count <= MAX_SEQUENCES, "{} has {count} sequences: the limit is 2^24", words.tokens);
        ensure!(rows <= MAX_TOKENS, "{} has {rows} tokens: the limit is 2^30", words.tokens);
        NullSlot::new(self.null_block_id)?;
        let (step_slots, step_rows) = match self.steps {
            Steps::None => (None, None),
            Steps::Slots(slots) => (Some(slots), None),
            Steps::Rows(indices, [rows, columns]) => {
                let (name, least) = (words.buffer, if indices.is_some() { 0 } else { count });
                ensure!(rows >= least, "{name} has {rows} rows, but there are {count} sequences");
                ensure!((1..=MAX_SEQUENCES).contains(&columns), "{name} has {columns} steps: expected 1 to 2^24");
                (None, indices)
            }
        };
        let most_rank = if words.has_columns { 2 } else { 1 };
        for (name, view, most_rank) in [
            (words.sources, self.sources, most_rank),
            (words.targets, self.lasts.or(step_slots), most_rank),
            (words.rows, step_rows, 1),
            ("num_accepted_tokens", self.counts, 1),
            ("has_initial_state", self.resumed, 1),
            ("checkpoint_offsets", self.checkpoints, 1),
        ] {
            let Some(view) = view else { continue };
            let (shape, fits) = (view.shape(), (1..=MAX_SEQUENCES).contains(&columns(&view)));
            let other =
                if most_rank == 2 { format_args!(", or a row of 1 to 2^24 slots for each") } else { format_args!("") };
            ensure!(
                (1..=most_rank).contains(&shape.len()) && shape[0] == count && fits,
                "{name} has shape {shape:?}, but there are {count} sequences: expected [{count}]{other}"
            );
        }
        if let Some(dtype) = self.resumed.map(|flags| flags.dtype()) {
            ensure!(!dtype.is_float(), "has_initial_state has dtype {dtype}: expected bool");
        }
        ensure!(
            self.sources.is_some() || pool_size >= count,
            "{pool} has {pool_size} slots, but there are {count} sequences"
        );
        self.offsets.map_or(Ok(()), |offsets| check::sequences(words.offsets, &offsets, words.tokens, self.tokens))
    }

    /// As kernels read it, without a site for its faults. It has passed [`Self::check`].
    pub fn stage(&self, staging: &mut Staging<'_>) -> SlotRequest {
        let offsets = dense_array(&self.offsets.map(|view| staging.input(view.raw, Need::Flat)));
        let mut table = |view: Option<View<'_>>| {
            view.map_or_else(IndexTable::default, |view| {
                let view = staging.input(view.raw, Need::Any);
                let (row_stride, column_stride) = (view.strides()[0], view.strides().get(1).copied().unwrap_or(0));
                IndexTable { data: view.ptr, row_stride, column_stride, bytes: view.dtype().size() as i32 }
            })
        };
        let narrow = |count: usize| i32::try_from(count).unwrap_or(i32::MAX);
        let (steps, step_columns, step_rows) = match self.steps {
            Steps::None => (None, None, -1),
            Steps::Slots(slots) => (Some(slots), Some(columns(&slots)), -1),
            Steps::Rows(indices, [rows, columns]) => (indices, Some(columns), narrow(rows)),
        };
        SlotRequest {
            offsets,
            sources: table(self.sources),
            counts: table(self.counts),
            lasts: table(self.lasts),
            steps: table(steps),
            resumed: table(self.resumed),
            checkpoints: table(self.checkpoints),
            faults: FaultSite::default(),
            sequences: self.sequences as i32,
            tokens: self.tokens as i32,
            pool_size: narrow(self.pool_size),
            null_slot: NullSlot::new(self.null_block_id).unwrap_or(NullSlot::NONE).0,
            least_count: (!self.zero_counts).into(),
            most_count: narrow(self.columns.or(self.sources.as_ref().map(columns)).unwrap_or(1)),
            most_tokens: step_columns.or(self.columns).map_or(i32::MAX, narrow),
            resumes: (!self.restarts).into(),
            stores_last: self.stores_last.into(),
            step_columns: step_columns.map_or(0, narrow),
            step_rows,
        }
    }

    /// With room for the timetable.
    pub fn schedule(&self, staging: &mut Staging<'_>) -> Schedule {
        let request = self.stage(staging);
        let table = Timetable {
            passages: staging.reserve(self.sequences * size_of::<Passage>()),
            steps: staging.reserve(self.sequences * request.step_columns as usize * size_of::<i32>()),
            step_columns: request.step_columns,
        };
        Schedule { request, table, out: None, cut_offsets: None }
    }
}

/// The making of a timetable.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Schedule {
    request: SlotRequest,
    pub table: Timetable,
    /// A dense result with a row for each token. Those of padding and past the last offset get 0, and of a fault NaN.
    pub out: Option<RawView>,
    /// 2N + 1 dense int32 offsets, which cut each sequence in two at its checkpoint or else at its start.
    pub cut_offsets: Option<RawView>,
}

impl Schedule {
    pub const CUT_DTYPE: DType = DType::I32;

    fn rows(&self, out: Option<RawView>) -> OutputRows {
        let SlotRequest { offsets, sequences, tokens, .. } = self.request;
        let rows = tokens as usize * if offsets.data == DevicePtr::NULL { sequences as usize } else { 1 };
        let describe = |out: RawView| OutputRows { data: out.ptr, row_halves: (out.spec().bytes() / 2 / rows) as i64 };
        out.filter(|_| rows > 0).map(describe).unwrap_or_default()
    }

    /// Fills the timetable. Returns whether there may be tokens to run. `explain` is the caller's [`Words::explain`].
    ///
    /// # Safety
    /// The request's tensors, the timetable and the results are alive on the stream's device, and overlap nothing.
    pub unsafe fn run(&self, stream: &Stream, function: &'static str, explain: fn(&Fault) -> String) -> Result<bool> {
        let (sequences, tokens) = (self.request.sequences as usize, self.request.tokens);
        let (request, out, cut_offsets) = (self.request, self.rows(self.out), RawView::ptr_or_null(&self.cut_offsets));
        let mut params = TimetableParams { request, table: self.table, out, cut_offsets };
        // SAFETY: the caller's promises. Both twins use no index before they have checked it.
        unsafe {
            if sequences == 0 {
                self.out.map_or(Ok(()), |out| copy(stream, Source::ZERO, out))?;
            } else if stream.properties().is_none() {
                host::schedule(&params, explain)?;
            } else {
                params.request.faults = stream.fault_site(function, explain)?;
                stream.launch(&SLOTS_SCHEDULE, Launch::linear(sequences, SLOT_THREADS as usize, 0), &params)?;
            }
        }
        Ok(sequences > 0 && tokens > 0)
    }
}

impl Timetable {
    /// # Safety
    /// It was filled on the CPU for more sequences than `sequence`, and is still alive.
    pub(crate) unsafe fn passage(&self, sequence: usize) -> Passage {
        // SAFETY: the caller's promise.
        unsafe { self.passages.as_ptr::<Passage>().add(sequence).read() }
    }

    /// Where the state after token `t` of a sequence goes.
    ///
    /// # Safety
    /// As for [`Self::passage`]. The sequence has a source and that token.
    pub(crate) unsafe fn step(&self, sequence: usize, t: usize) -> Option<usize> {
        let columns = self.step_columns as usize;
        // SAFETY: the caller's promise, and a sequence has no more tokens than there are columns.
        (columns > 0).then(|| unsafe { self.steps.as_ptr::<i32>().add(sequence * columns + t).read() })?.try_into().ok()
    }
}
