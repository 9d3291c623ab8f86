//! A call's inputs as the host reads them, and its division into tasks.

use std::ops::Range;

use super::super::call::{CHUNK as SPAN, Call, Rule, Shape};
use crate::Result;
use crate::device::pool;
use crate::ops::cpu::{matrix::padded, pieces};
use crate::tensor::{HostRow, HostView, RawView};

pub(super) struct Problem {
    pub shape: Shape,
    pub rule: Rule,
    pub q: HostView,
    pub k: HostView,
    pub v: HostView,
    g: HostView,
    pub beta: HostView,
    pub initial_state: Option<HostView>,
    a_log: Option<HostRow>,
    dt_bias: Option<HostRow>,
    offsets: Option<HostRow>,
}

/// One value head of one sequence. Tasks write disjoint elements, and each is summed in a fixed order by one thread,
/// so results do not depend on the number of threads.
pub(super) struct Task {
    pub sequence: usize,
    pub batch: usize,
    pub head: usize,
    pub tokens: Range<usize>,
    /// How many spans the sequences before this one have in its row of the batch.
    first_span: usize,
}

/// The gate's parameters for one head.
pub(super) struct GateParameters {
    pub rate: f32,
    pub bias: Vec<f32>,
}

impl Problem {
    /// # Safety
    /// The call's tensors meet the terms of [`HostView::new`] while the result lives.
    pub unsafe fn new(call: &Call) -> Self {
        // SAFETY: the caller promises it.
        let host = |view| unsafe { HostView::new(view) };
        let flat = |view| host(view).flat();
        Self {
            shape: call.shape,
            rule: call.rule,
            q: host(call.q),
            k: host(call.k),
            v: host(call.v),
            g: host(gate_rows(call.g)),
            beta: host(call.beta),
            initial_state: call.initial_state.map(host),
            a_log: call.a_log.map(flat),
            dt_bias: call.dt_bias.map(flat),
            offsets: call.cu_seqlens.map(flat),
        }
    }

    pub fn for_each_task<Scratch>(
        &self,
        scratch: impl Fn() -> Scratch + Sync,
        work: impl Fn(&mut Scratch, Task) + Sync,
    ) -> Result<()> {
        let Shape { sequences, value_heads, packed, .. } = self.shape;
        let mut spans = 0;
        let tasks = (0..sequences).flat_map(move |sequence| {
            let tokens = self.tokens_of(sequence..sequence + 1);
            let (batch, first_span) = if packed { (0, spans) } else { (sequence, 0) };
            spans += tokens.len().div_ceil(SPAN);
            (0..value_heads).map(move |head| Task { sequence, batch, head, tokens: tokens.clone(), first_span })
        });
        pool::for_each(tasks, sequences * value_heads, scratch, work)
    }

    /// The tokens, in each row of the batch, that belong to a sequence.
    pub fn covered_tokens(&self) -> Range<usize> {
        self.tokens_of(0..self.shape.sequences)
    }

    /// The others, which only a packed batch has.
    fn spare_tokens(&self) -> impl Iterator<Item = usize> {
        self.covered_tokens().end..self.shape.tokens
    }

    /// Zeroes the spare tokens of a [B, T, heads, size] output.
    pub fn clear_spare_rows(&self, output: HostView) {
        let zeros = vec![0.0; output.shape()[3]];
        for token in self.spare_tokens() {
            (0..output.shape()[2]).for_each(|head| output.row(&[0, token, head]).write(&zeros));
        }
    }

    /// The same for a [B, T, HV] output.
    pub fn clear_spare_steps(&self, output: HostView) {
        let zeros = vec![0.0; self.shape.value_heads];
        self.spare_tokens().for_each(|token| output.row(&[0, token]).write(&zeros));
    }

    pub fn gate_parameters(&self, head: usize) -> GateParameters {
        let size = self.shape.gate_size();
        let mut bias = vec![0.0; padded(self.shape.key_size)];
        if let Some(dt_bias) = self.dt_bias {
            self.read_channels(dt_bias.part(head * size..(head + 1) * size), &mut bias);
        }
        GateParameters { rate: self.a_log.map_or(1.0, |a_log| a_log.get(head).exp()), bias }
    }

    /// Reads g at [batch, token, head], for every key channel.
    pub fn read_gate(&self, index: &[usize; 3], channels: &mut [f32]) {
        self.read_channels(self.g.row(index), channels);
    }

    fn read_channels(&self, row: HostRow, channels: &mut [f32]) {
        if self.shape.scalar_gate { channels.fill(row.get(0)) } else { row.read(channels) }
    }

    /// Writes a head's row of dg or `ddt_bias`, given the gradient of every key channel.
    pub fn write_gate_gradient(&self, row: HostRow, channels: &[f32]) {
        let channels = &channels[..self.shape.key_size];
        if self.shape.scalar_gate { row.set(0, channels.iter().sum()) } else { row.write(channels) }
    }

    fn tokens_of(&self, sequences: Range<usize>) -> Range<usize> {
        match self.offsets {
            Some(offsets) => offsets.index(sequences.start) as usize..offsets.index(sequences.end) as usize,
            None => 0..self.shape.tokens,
        }
    }
}

/// g or dg, with a scalar gate shown as rows of one number.
pub(super) fn gate_rows(gate: RawView) -> RawView {
    if gate.shape().len() == 3 { gate.with_unit_dimension(3) } else { gate }
}

impl Task {
    /// The runs of 64 tokens between checkpoints, each with the index of its entering state in [B, NT, HV].
    pub fn spans(&self) -> impl DoubleEndedIterator<Item = ([usize; 3], Range<usize>)> {
        let index = |i| [self.batch, self.first_span + i, self.head];
        pieces(self.tokens.clone(), SPAN).enumerate().map(move |(i, span)| (index(i), span))
    }
}
