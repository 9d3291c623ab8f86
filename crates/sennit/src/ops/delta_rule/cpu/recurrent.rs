//! The token-by-token pass, for decode. The state is held as [K, V], so that no bit depends on the caller's layout.

use pulp::{Simd, WithSimd};

use super::super::call::{Call, DraftCall, RecurrentCall};
use super::problem::{Problem, Task};
use super::tokens::{CHUNK, Tokens};
use crate::Result;
use crate::ops::cpu::matrix::{Matrix, add_scaled, padded, scale};
use crate::ops::cpu::pieces;
use crate::ops::cpu::state::{load_state, store_state};
use crate::ops::slots::NullSlot;
use crate::tensor::{HostRow, HostView};

pub(super) struct Recurrent {
    problem: Problem,
    o: HostView,
    final_state: Option<HostView>,
    slots: Option<HostRow>,
    null_slot: NullSlot,
    drafts: Option<(DraftCall, HostView)>,
}

struct Scratch {
    state: Matrix,
    /// A [V, K] stop on the way to and from states of that layout, which is faster than striding through them.
    flipped: Option<Matrix>,
    tokens: Tokens,
    error: Vec<f32>,
    output: Vec<f32>,
}

impl WithSimd for Recurrent {
    type Output = Result<()>;

    fn with_simd<S: Simd>(self, simd: S) -> Result<()> {
        let (key_size, value_size) = (self.problem.shape.key_size, self.problem.shape.value_size);
        let value_first = self.problem.initial_state.is_some_and(|states| states.is_column_major());
        let scratch = || Scratch {
            state: Matrix::zeros(key_size, value_size),
            flipped: value_first.then(|| Matrix::zeros(value_size, key_size)),
            tokens: Tokens::new(key_size, value_size),
            error: vec![0.0; padded(value_size)],
            output: vec![0.0; padded(value_size)],
        };
        self.problem.for_each_task(scratch, |scratch, task| self.scan(simd, scratch, &task))?;
        self.problem.clear_spare_rows(self.o);
        Ok(())
    }
}

impl Recurrent {
    /// # Safety
    /// The terms of [`super::recurrent`] hold while the result lives.
    pub unsafe fn new(call: &Call, out: &RecurrentCall, drafts: Option<&DraftCall>) -> Self {
        // SAFETY: the caller keeps the memory alive, and tasks write disjoint elements. Only a state that is updated in
        // place is both read and written, by one task.
        let (problem, host) = unsafe { (Problem::new(call), |view| HostView::new(view)) };
        let slots = out.slots.map(|view| host(view).flat());
        let drafts = drafts.map(|drafts| (*drafts, host(drafts.steps)));
        Self {
            problem,
            o: host(out.o),
            final_state: out.final_state.map(host),
            slots,
            null_slot: out.null_slot,
            drafts,
        }
    }

    fn scan<S: Simd>(&self, simd: S, scratch: &mut Scratch, task: &Task) {
        let problem = &self.problem;
        let o = |token| self.o.row(&[task.batch, token, task.head]);
        let Some((slot, last)) = self.slots(task.sequence) else {
            scratch.output.fill(0.0);
            return task.tokens.clone().for_each(|token| o(token).write(&scratch.output));
        };
        let gate = problem.gate_parameters(task.head);
        scratch.load(problem.initial_state, &[slot, task.head]);
        for range in pieces(task.tokens.clone(), CHUNK) {
            scratch.tokens.load(simd, problem, task, &gate, range.clone());
            for (i, token) in range.enumerate() {
                scratch.step(simd, i, problem.rule.scale);
                o(token).write(&scratch.output);
                let (Some((drafts, steps)), t) = (&self.drafts, token - task.tokens.start) else { continue };
                // SAFETY: the timetable is filled, and the sequence has a source and this token.
                if let Some(entry) = unsafe { drafts.table.step(task.sequence, t) } {
                    scratch.store(Some(*steps), &[entry, if drafts.in_pool { 0 } else { t }, task.head]);
                }
            }
        }
        last.into_iter().for_each(|last| scratch.store(self.final_state, &[last, task.head]));
    }

    /// Where a sequence starts and where it leaves its last state, or `None` if it is padding.
    fn slots(&self, sequence: usize) -> Option<(usize, Option<usize>)> {
        if let Some((drafts, _)) = &self.drafts {
            // SAFETY: the timetable is filled for every sequence.
            let own = unsafe { drafts.table.passage(sequence) };
            return Some((own.source.try_into().ok()?, own.last.try_into().ok()));
        }
        let slot = self.slots.map_or(Some(sequence), |slots| self.null_slot.slot(slots.index(sequence)))?;
        self.final_state.is_none_or(|states| slot < states.shape()[0]).then_some((slot, Some(slot)))
    }
}

impl Scratch {
    fn load(&mut self, states: Option<HostView>, index: &[usize]) {
        let Some(flipped) = &mut self.flipped else { return load_state(states, index, &mut self.state) };
        load_state(states.map(HostView::transposed), index, flipped);
        self.state.transpose_from(flipped);
    }

    fn store(&mut self, states: Option<HostView>, index: &[usize]) {
        let Some(flipped) = &mut self.flipped else { return store_state(states, index, &self.state) };
        flipped.transpose_from(&self.state);
        store_state(states.map(HostView::transposed), index, flipped);
    }

    /// Applies loaded token `i` to the state, and fills `output`.
    fn step<S: Simd>(&mut self, simd: S, i: usize, output_scale: f32) {
        let Self { state, tokens, error, output, .. } = self;
        let (query, minus_key) = (tokens.probes.row(i), tokens.probes.row(CHUNK + i));
        let (decay, write, value) = (tokens.decays.row(i), tokens.writes.row(i), tokens.values.row(i));
        simd.vectorize(
            #[inline(always)]
            || {
                error.copy_from_slice(value);
                for row in 0..state.rows() {
                    scale(simd, state.row_mut(row), decay[row]);
                    add_scaled(simd, error, minus_key[row], state.row(row));
                }
                output.fill(0.0);
                for row in 0..state.rows() {
                    add_scaled(simd, state.row_mut(row), write[row], error);
                    add_scaled(simd, output, query[row], state.row(row));
                }
                scale(simd, output, output_scale);
            },
        );
    }
}
