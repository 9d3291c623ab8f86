//! The convolution, with one task for each block of channels. The forward and the update also share out the rows.
//!
//! Gradients of weights are summed in an order that does not depend on the threads. Each pass is `unsafe` on the same
//! terms: its arguments keep the promises of [`super::call`].

use std::ops::Range;

use super::call::{BackwardCall, ConvCall, ConvShape, ConvSlotCall, ConvUpdateCall, Weights};
use crate::device::pool;
use crate::kernels::layer::TAPS;
use crate::kernels::slots::{Passage, Timetable};
use crate::ops::cpu::pieces;
use crate::ops::layer::rows::silu;
use crate::tensor::{HostRow, HostView, RawView, vectorized};
use crate::{DevicePtr, Result};

const BLOCK: usize = 128;
type Block = [f32; BLOCK];
/// Entry k is for the token k back.
type Window<T> = [T; TAPS as usize];

/// Some channels of one row of the batch, on their way through its tokens.
struct Walker {
    shape: ConvShape,
    channels: Range<usize>,
    weights: Window<Block>,
    bias: Block,
    /// A ring, in which `newest` is the current token.
    inputs: Window<Block>,
    newest: usize,
}

#[inline(always)]
fn add_products(sums: &mut Block, a: &Block, b: &Block) {
    for i in 0..BLOCK {
        sums[i] += a[i] * b[i];
    }
}

impl Walker {
    /// # Safety
    /// While it lives, every view that it is given keeps the promises of a call, and no other thread writes these
    /// channels of the rows that it uses.
    unsafe fn new(shape: ConvShape, weights: &Weights, channels: Range<usize>) -> Self {
        let zeros = [[0.0; BLOCK]; TAPS as usize];
        let mut walker = Self { shape, channels, weights: zeros, bias: zeros[0], inputs: zeros, newest: 0 };
        for back in 0..shape.width {
            walker.weights[back] = walker.read(Some(weights.weight), &[shape.width - 1 - back]);
        }
        walker.bias = walker.read(weights.bias, &[]);
        walker
    }

    #[inline]
    fn row(&self, view: RawView, index: &[usize]) -> HostRow {
        // SAFETY: the terms of `new`.
        unsafe { HostView::new(view) }.row(index).part(self.channels.clone())
    }

    /// Zeros for a view that is absent.
    #[inline]
    fn read(&self, view: Option<RawView>, index: &[usize]) -> Block {
        let mut values = [0.0; BLOCK];
        view.into_iter().for_each(|view| self.row(view, index).read(&mut values));
        values
    }

    #[inline]
    fn write(&self, view: Option<RawView>, index: &[usize], values: &Block) {
        view.into_iter().for_each(|view| self.row(view, index).write(values));
    }

    #[inline]
    fn push(&mut self, view: Option<RawView>, index: &[usize]) {
        self.newest = (self.newest + self.inputs.len() - 1) % self.inputs.len();
        self.inputs[self.newest] = self.read(view, index);
    }

    #[inline(always)]
    fn input(&self, back: usize) -> &Block {
        &self.inputs[(self.newest + back) % self.inputs.len()]
    }

    /// How far back each tap that counts for token `t` lies. There is none for a token with a negative id.
    #[inline(always)]
    fn taps(&self, ids: Option<HostRow>, t: usize) -> impl Iterator<Item = usize> + Clone + use<> {
        let counts = move |ids: HostRow, back| ids.index(t) >= 0 && ids.index(t.saturating_sub(back)) == ids.index(t);
        (0..self.shape.width).take_while(move |&back| ids.is_none_or(|ids| counts(ids, back)))
    }

    /// The output before its activation.
    #[inline(always)]
    fn convolve(&self, taps: impl Iterator<Item = usize> + Clone) -> Block {
        let mut sums = if taps.clone().next().is_some() { self.bias } else { [0.0; BLOCK] };
        for back in taps {
            add_products(&mut sums, &self.weights[back], self.input(back));
        }
        sums
    }

    /// Writes the outputs of a row, whose history has been pushed.
    fn forward(&mut self, x: RawView, ids: Option<HostRow>, out: RawView, row: usize, tokens: Range<usize>) {
        vectorized(
            #[inline(always)]
            || {
                for t in tokens {
                    self.push(Some(x), &[row, t]);
                    let mut values = self.convolve(self.taps(ids, t));
                    if self.shape.silu {
                        for value in &mut values {
                            *value = silu(*value).0;
                        }
                    }
                    self.write(Some(out), &[row, t], &values);
                }
            },
        );
    }

    /// Pushes the row's initial states, and returns its ids.
    fn start(&mut self, call: &ConvCall, row: usize) -> Option<HostRow> {
        (0..self.shape.width - 1).for_each(|i| self.push(call.initial_states, &[row, i]));
        // SAFETY: the terms of `new`.
        call.seq_idx.map(|ids| unsafe { HostView::new(ids) }.row(&[row]))
    }

    /// Writes the gradients of a row's inputs, and adds its share to those of the taps and, last, of the bias.
    #[inline(always)]
    fn backward(&mut self, call: &ConvCall, to: &BackwardCall, row: usize, sums: &mut [[f64; BLOCK]]) {
        let (ids, tokens, history) = (self.start(call, row), self.shape.tokens, self.shape.width - 1);
        let mut pending: Window<Block> = [[0.0; BLOCK]; TAPS as usize];
        for t in 0..tokens + history {
            if t < tokens {
                self.push(Some(call.x), &[row, t]);
                let mut gradient = self.read(Some(call.out), &[row, t]);
                if self.shape.silu {
                    let values = self.convolve(self.taps(ids, t));
                    for i in 0..BLOCK {
                        gradient[i] *= silu(values[i]).1;
                    }
                }
                for back in self.taps(ids, t) {
                    add_products(&mut pending[back], &self.weights[back], &gradient);
                    add_wide(&mut sums[back], &gradient, self.input(back));
                    if back == 0 {
                        add_wide(&mut sums[history + 1], &gradient, &[1.0; BLOCK]);
                    }
                }
            } else {
                let passed = self.read(to.d_final_states, &[row, t - tokens]);
                add_products(&mut pending[history], &passed, &[1.0; BLOCK]);
            }
            match t.checked_sub(history) {
                Some(token) => self.write(to.dx, &[row, token], &pending[history]),
                None => self.write(to.d_initial_states, &[row, t], &pending[history]),
            }
            pending.copy_within(..history, 1);
            pending[0] = [0.0; BLOCK];
        }
    }

    fn update(&mut self, call: &ConvUpdateCall, row: usize) {
        let (tokens, length, state) = (self.shape.tokens, call.state.shape()[1], Some(call.state));
        // SAFETY: the terms of `new`.
        let entry = |indices: Option<RawView>| indices.map(|view| unsafe { HostView::new(view) }.flat().index(row));
        let Some(slot) = call.null_slot.slot(entry(call.slots).unwrap_or(row as i64)) else {
            return (0..tokens).for_each(|t| self.write(Some(call.out), &[row, t], &[0.0; BLOCK]));
        };
        let ring = entry(call.cache_seqlens).map(|seen| seen.rem_euclid(length as i64) as usize);
        for back in (1..self.shape.width).rev() {
            self.push(state, &[slot, (ring.unwrap_or(0) + length - back) % length]);
        }
        self.forward(call.x, None, call.out, row, 0..tokens);
        if ring.is_none() {
            (tokens..length).for_each(|i| self.write(state, &[slot, i - tokens], &self.read(state, &[slot, i])));
        }
        for t in tokens.saturating_sub(length)..tokens {
            let place = ring.map_or(length + t - tokens, |first| (first + t) % length);
            self.write(state, &[slot, place], &self.read(Some(call.x), &[row, t]));
        }
    }

    fn in_slot(&mut self, call: &ConvSlotCall, sequence: usize, own: Passage) {
        let (past, state, length) = (self.shape.width - 1, Some(call.state), (own.end - own.start) as usize);
        let is_packed = call.request.offsets.data != DevicePtr::NULL;
        let (row, start) = if is_packed { (0, own.start as usize) } else { (sequence, 0) };
        let zero = |t| self.write(Some(call.out), &[row, t], &[0.0; BLOCK]);
        if sequence + 1 == call.request.sequences as usize {
            (start + length..self.shape.tokens).for_each(zero);
        }
        let Ok(slot) = usize::try_from(own.source) else { return (start..start + length).for_each(zero) };
        for i in 0..past {
            self.push(state.filter(|_| own.resumed != 0), &[slot, own.column as usize + i]);
        }
        // Of the history followed by the tokens, so many are dropped. The output may then overwrite the tokens.
        let dropped = if call.request.counts.bytes > 0 { 1 } else { length };
        for i in dropped..past + length {
            let kept = match i.checked_sub(past) {
                Some(t) => self.read(Some(call.x), &[row, start + t]),
                None => *self.input(past - 1 - i),
            };
            self.write(state, &[slot, i - dropped], &kept);
        }
        self.forward(call.x, None, call.out, row, start..start + length);
    }
}

#[inline(always)]
fn add_wide(sums: &mut [f64; BLOCK], a: &Block, b: &Block) {
    for i in 0..BLOCK {
        sums[i] += f64::from(a[i] * b[i]);
    }
}

/// # Safety
/// `work` uses its walker only for the views of a call, and writes only the row, or its slot, that it is given.
unsafe fn for_rows(shape: ConvShape, weights: &Weights, work: impl Fn(&mut Walker, usize) + Sync) -> Result<()> {
    let tasks = (0..shape.batch).flat_map(|row| pieces(0..shape.channels, BLOCK).map(move |channels| (row, channels)));
    let count = shape.batch * shape.channels.div_ceil(BLOCK);
    // SAFETY: no two tasks share both row and channels.
    pool::for_each(
        tasks,
        count,
        || (),
        |(), (row, channels)| work(&mut unsafe { Walker::new(shape, weights, channels) }, row),
    )
}

pub unsafe fn forward(call: &ConvCall) -> Result<()> {
    let work = |walker: &mut Walker, row| {
        let ids = walker.start(call, row);
        walker.forward(call.x, ids, call.out, row, 0..call.shape.tokens);
    };
    // SAFETY: the caller's promises.
    unsafe { for_rows(call.shape, &call.weights, work) }
}

pub unsafe fn update(call: &ConvUpdateCall) -> Result<()> {
    // SAFETY: the caller's promises, by which each row has a slot of its own.
    unsafe { for_rows(call.shape, &call.weights, |walker, row| walker.update(call, row)) }
}

/// The timetable is that of the call's request.
pub unsafe fn in_slots(call: &ConvSlotCall, table: &Timetable) -> Result<()> {
    let shape = ConvShape { batch: call.request.sequences as usize, ..call.shape };
    // SAFETY: the caller's promises, by which each sequence has a passage, and tokens and a slot of its own.
    unsafe { for_rows(shape, &call.weights, |walker, n| walker.in_slot(call, n, table.passage(n))) }
}

pub unsafe fn backward(call: &ConvCall, to: &BackwardCall) -> Result<()> {
    let ConvShape { batch, channels, width, .. } = call.shape;
    let work = |(): &mut (), channels| {
        // SAFETY: the caller's promises, and no two tasks share a channel.
        let mut walker = unsafe { Walker::new(call.shape, &call.weights, channels) };
        let mut sums = vec![[0.0; BLOCK]; width + 1];
        for row in 0..batch {
            vectorized(
                #[inline(always)]
                || walker.backward(call, to, row, &mut sums),
            );
        }
        let rounded = |plane: usize| sums[plane].map(|sum| sum as f32);
        (0..width).for_each(|back| walker.write(to.d_weight, &[width - 1 - back], &rounded(back)));
        walker.write(to.d_bias, &[], &rounded(width));
    };
    pool::for_each(pieces(0..channels, BLOCK), channels.div_ceil(BLOCK), || (), work)
}
