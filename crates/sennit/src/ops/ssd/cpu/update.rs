//! The update of the states token by token, with one task for each block of a head's channels.

use std::ops::Range;

use pulp::{Simd, WithSimd};

use super::super::call::UpdateCall;
use super::steps::activate;
use crate::Result;
use crate::device::pool;
use crate::ops::cpu::math::{exp, sigmoid};
use crate::ops::cpu::matrix::{add_scaled, dot, padded, scale};
use crate::tensor::{HostRow, HostView};

const BLOCK: usize = 64;

pub(super) struct Update<'a> {
    call: &'a UpdateCall,
    state: HostView,
    x: HostView,
    dt: HostView,
    a: HostView,
    b: HostView,
    c: HostView,
    d: Option<HostView>,
    z: Option<HostView>,
    dt_bias: Option<HostView>,
    slots: Option<HostRow>,
    out: HostView,
}

impl WithSimd for Update<'_> {
    type Output = Result<()>;

    fn with_simd<S: Simd>(self, simd: S) -> Result<()> {
        let UpdateCall { batch, heads, head_size, state_size, .. } = *self.call;
        let scratch = || (std::array::from_fn(|_| vec![0.0; padded(state_size)]), Vec::new());
        let blocks = head_size.div_ceil(BLOCK);
        let count = batch * heads * blocks;
        pool::for_each(0..count, count, scratch, |(scratch, carried), i| {
            let (sequence, head, first) = (i / blocks / heads, i / blocks % heads, i % blocks * BLOCK);
            let channels = first..head_size.min(first + BLOCK);
            let (rows, source) = self.start(sequence);
            carried.resize(if rows.len() > 1 { BLOCK * padded(state_size) } else { 0 }, 0.0);
            for row in rows.clone() {
                let y = source.map_or([0.0; BLOCK], |source| {
                    let slots = [(row == rows.start).then_some(source), self.target(sequence, row, source)];
                    simd.vectorize(
                        #[inline(always)]
                        || self.advance(simd, scratch, carried, [row, head], slots, channels.clone()),
                    )
                });
                self.out.row(&[row, head]).part(channels.clone()).write(&y);
            }
        })
    }
}

impl<'a> Update<'a> {
    /// # Safety
    /// The terms of [`super::update`] hold while the result lives.
    pub unsafe fn new(call: &'a UpdateCall) -> Self {
        // SAFETY: the caller keeps the memory alive, no output overlaps anything, and tasks write disjoint elements.
        let host = |view| unsafe { HostView::new(view) };
        let [state, x, dt, a, b, c, out] = [call.state, call.x, call.dt, call.a, call.b, call.c, call.out].map(host);
        let [d, z, dt_bias, slots] = [call.d, call.z, call.dt_bias, call.slots].map(|view| view.map(host));
        Self { call, state, x, dt, a, b, c, d, z, dt_bias, slots: slots.map(HostView::flat), out }
    }

    /// A sequence's rows, and the slot that it starts from unless it is padding.
    fn start(&self, sequence: usize) -> (Range<usize>, Option<usize>) {
        let Some(table) = self.call.table else {
            let index = self.slots.map_or(sequence as i64, |slots| slots.index(sequence));
            return (sequence..sequence + 1, self.call.null_slot.slot(index));
        };
        // SAFETY: the timetable is filled for every sequence.
        let own = unsafe { table.passage(sequence) };
        (own.start as usize..own.end as usize, own.source.try_into().ok())
    }

    /// Where the state after one of those rows goes.
    fn target(&self, sequence: usize, row: usize, source: usize) -> Option<usize> {
        let Some(table) = self.call.table else { return Some(source) };
        // SAFETY: the timetable is filled, and the sequence has a source and this row.
        unsafe {
            let own = table.passage(sequence);
            let last = usize::try_from(own.last).ok().filter(|_| row + 1 == own.end as usize);
            table.step(sequence, row - own.start as usize).or(last)
        }
    }

    /// Returns the channels' outputs. Without a source their states are `carried`, which is empty for a single token.
    #[inline(always)]
    fn advance<S: Simd>(
        &self,
        simd: S,
        [alone, a, b, c]: &mut [Vec<f32>; 4],
        carried: &mut [f32],
        [row, head]: [usize; 2],
        [source, target]: [Option<usize>; 2],
        channels: Range<usize>,
    ) -> [f32; BLOCK] {
        let call = self.call;
        let read = |view: Option<HostView>, index: &[usize]| {
            let mut values = [0.0; BLOCK];
            view.into_iter().for_each(|view| view.row(index).part(channels.clone()).read(&mut values));
            values
        };
        let [x, mut steps, z] = [Some(self.x), Some(self.dt), self.z].map(|view| read(view, &[row, head]));
        let [d, bias] = [self.d, self.dt_bias].map(|view| read(view, &[head]));
        for (step, bias) in steps.iter_mut().zip(bias) {
            *step = activate(call.rule, *step + bias).0;
        }
        let group = head / (call.heads / call.groups);
        self.b.row(&[row, group]).read(b);
        self.c.row(&[row, group]).read(c);

        let mut y = [0.0; BLOCK];
        for (i, channel) in channels.clone().enumerate() {
            let (stored, rates) = (|slot| self.state.row(&[slot, head, channel]), self.a.row(&[head, channel]));
            let state = carried.get_mut(i * b.len()..(i + 1) * b.len()).unwrap_or(alone);
            source.into_iter().for_each(|slot| stored(slot).read(state));
            if call.a.strides()[2] == 0 {
                scale(simd, state, exp(steps[i] * rates.get(0)));
            } else {
                rates.read(a);
                for (state, a) in state.iter_mut().zip(&*a) {
                    *state *= exp(steps[i] * a);
                }
            }
            add_scaled(simd, state, steps[i] * x[i], b);
            target.into_iter().for_each(|slot| stored(slot).write(state));
            y[i] = dot(simd, state, c) + d[i] * x[i];
        }
        if self.z.is_some() {
            for (y, z) in y.iter_mut().zip(z) {
                *y *= z * sigmoid(z).0;
            }
        }
        y
    }
}
