//! The backward pass: each span of 64 tokens is replayed from its checkpoint, then walked in reverse.

use std::ops::Range;

use pulp::{Simd, WithSimd};

use super::super::call::{BackwardCall, CHUNK as SPAN, Call, Shape};
use super::buffers::{self, Shares};
use super::chunk::Chunk;
use super::chunk_gradients::ChunkGradients;
use super::problem::{GateParameters, Problem, Task, gate_rows};
use super::token_gradients::TokenGradients;
use super::tokens::CHUNK;
use crate::device::pool;
use crate::ops::cpu::matrix::{Matrix, scale};
use crate::ops::cpu::pieces;
use crate::ops::cpu::state::{load_state, store_state};
use crate::tensor::{Arena, HostRow, HostView, RawView};
use crate::{Device, Result};

pub(super) struct Backward {
    problem: Problem,
    checkpoints: HostView,
    d_o: HostView,
    d_final_state: Option<HostView>,
    dq: HostView,
    dk: HostView,
    dv: HostView,
    dg: HostView,
    d_beta: HostView,
    d_a_log: Option<HostRow>,
    d_dt_bias: Option<HostRow>,
    d_initial_state: Option<HostView>,
    probe_shares: Option<[HostView; 2]>,
    gate_shares: HostView,
}

struct Scratch {
    /// The chunks of a span, and the state that enters each.
    chunks: [Chunk; SPAN / CHUNK],
    states: [Matrix; SPAN / CHUNK],
    dstate: Matrix,
    gradients: ChunkGradients,
}

impl WithSimd for Backward {
    type Output = Result<()>;

    fn with_simd<S: Simd>(self, simd: S) -> Result<()> {
        let Shape { key_size, value_size, .. } = self.problem.shape;
        let scratch = || Scratch {
            chunks: std::array::from_fn(|_| Chunk::new(key_size, value_size)),
            states: std::array::from_fn(|_| Matrix::zeros(key_size, value_size)),
            dstate: Matrix::zeros(key_size, value_size),
            gradients: ChunkGradients::new(key_size, value_size),
        };
        self.problem.for_each_task(scratch, |scratch, task| self.scan(simd, scratch, &task))?;
        if let Some([dq, dk]) = self.probe_shares {
            self.sum_groups(dq, self.dq)?;
            self.sum_groups(dk, self.dk)?;
        }
        self.sum_gate_shares();
        for gradient in [self.dq, self.dk, self.dv, self.dg] {
            self.problem.clear_spare_rows(gradient);
        }
        self.problem.clear_spare_steps(self.d_beta);
        Ok(())
    }
}

impl Backward {
    /// # Safety
    /// The terms of [`super::backward`] hold while the result lives.
    pub unsafe fn new(call: &Call, out: &BackwardCall) -> Self {
        // SAFETY: the caller keeps the memory alive, no output overlaps anything, and tasks write disjoint elements.
        let (problem, host) = unsafe { (Problem::new(call), |view| HostView::new(view)) };
        let shares = Shares::carve(&mut Arena::new(out.workspace), &call.shape);
        Self {
            problem,
            checkpoints: host(RawView::dense(Device::Cpu, out.tape, buffers::checkpoints(&call.shape))),
            d_o: host(out.d_o),
            d_final_state: out.d_final_state.map(host),
            dq: host(out.dq),
            dk: host(out.dk),
            dv: host(out.dv),
            dg: host(gate_rows(out.dg)),
            d_beta: host(out.d_beta),
            d_a_log: out.d_a_log.map(|view| host(view).flat()),
            d_dt_bias: out.d_dt_bias.map(|view| host(view).flat()),
            d_initial_state: out.d_initial_state.map(host),
            gate_shares: host(shares.gates),
            probe_shares: shares.probes.map(|views| views.map(host)),
        }
    }

    fn scan<S: Simd>(&self, simd: S, scratch: &mut Scratch, task: &Task) {
        let Problem { shape, rule, .. } = self.problem;
        let gate = self.problem.gate_parameters(task.head);
        let mut gate_share = vec![0.0; shape.key_size + 1];
        load_state(self.d_final_state, &[task.sequence, task.head], &mut scratch.dstate);
        for (index, span) in task.spans().rev() {
            load_state(Some(self.checkpoints), &index, &mut scratch.states[0]);
            self.replay(simd, scratch, task, &gate, span.clone());
            let Scratch { chunks, states, dstate, gradients } = scratch;
            for (i, range) in pieces(span, CHUNK).enumerate().rev() {
                self.load_seeds(simd, task, range.clone(), &mut gradients.tokens.seeds);
                gradients.compute(simd, &chunks[i], &states[i], dstate);
                let found = &mut gradients.tokens;
                found.undo_activations(simd, &chunks[i].tokens, rule.normalize);
                self.store(task, range, found);
                add(&mut gate_share[..shape.key_size], &found.bias);
                gate_share[shape.key_size] += found.log_rate;
            }
        }
        store_state(self.d_initial_state, &[task.sequence, task.head], &scratch.dstate);
        self.gate_shares.row(&[task.sequence, task.head]).write(&gate_share);
    }

    /// Solves the chunks of a span, starting from the first of the scratch's states.
    fn replay<S: Simd>(&self, simd: S, scratch: &mut Scratch, task: &Task, gate: &GateParameters, span: Range<usize>) {
        let Scratch { chunks, states, .. } = scratch;
        for (i, range) in pieces(span, CHUNK).enumerate() {
            if let ([.., previous], [state, ..]) = states.split_at_mut(i) {
                state.copy_from(previous);
                chunks[i - 1].advance(simd, state);
            }
            chunks[i].tokens.load(simd, &self.problem, task, gate, range);
            chunks[i].solve(simd, &states[i]);
        }
    }

    fn load_seeds<S: Simd>(&self, simd: S, task: &Task, range: Range<usize>, seeds: &mut Matrix) {
        (range.len()..CHUNK).for_each(|i| seeds.row_mut(i).fill(0.0));
        for (i, token) in range.enumerate() {
            self.d_o.row(&[task.batch, token, task.head]).read(seeds.row_mut(i));
            simd.vectorize(
                #[inline(always)]
                || scale(simd, seeds.row_mut(i), self.problem.rule.scale),
            );
        }
    }

    fn store(&self, task: &Task, range: Range<usize>, found: &TokenGradients) {
        let [dq, dk] = self.probe_shares.unwrap_or([self.dq, self.dk]);
        for (i, token) in range.enumerate() {
            let at = [task.batch, token, task.head];
            dq.row(&at).write(found.probes.row(i));
            dk.row(&at).write(found.probes.row(CHUNK + i));
            self.dv.row(&at).write(found.seeds.row(CHUNK + i));
            self.problem.write_gate_gradient(self.dg.row(&at), found.log_decays.row(i));
            self.d_beta.row(&at[..2]).set(task.head, found.betas[i]);
        }
    }

    /// Adds up the value heads of each key head.
    fn sum_groups(&self, shares: HostView, total: HostView) -> Result<()> {
        let shape @ Shape { batch, key_heads, key_size, .. } = self.problem.shape;
        let spans = || pieces(self.problem.covered_tokens(), SPAN);
        let tasks = (0..batch).flat_map(|batch| spans().map(move |span| (batch, span)));
        let scratch = || (vec![0.0; key_size], vec![0.0; key_size]);
        pool::for_each(tasks, batch * spans().len(), scratch, |(sum, share), (batch, span)| {
            for (token, key_head) in span.flat_map(|token| (0..key_heads).map(move |head| (token, head))) {
                sum.fill(0.0);
                for head in key_head * shape.group()..(key_head + 1) * shape.group() {
                    shares.row(&[batch, token, head]).read(share);
                    add(sum, share);
                }
                total.row(&[batch, token, key_head]).write(sum);
            }
        })
    }

    /// Adds up the sequences' shares of the gate parameters' gradients.
    fn sum_gate_shares(&self) {
        let Shape { sequences, value_heads, key_size, .. } = self.problem.shape;
        let (mut sum, mut share) = (vec![0.0; key_size + 1], vec![0.0; key_size + 1]);
        for head in 0..value_heads {
            sum.fill(0.0);
            for sequence in 0..sequences {
                self.gate_shares.row(&[sequence, head]).read(&mut share);
                add(&mut sum, &share);
            }
            if let Some(d_dt_bias) = self.d_dt_bias {
                let size = self.problem.shape.gate_size();
                self.problem.write_gate_gradient(d_dt_bias.part(head * size..(head + 1) * size), &sum);
            }
            if let Some(d_a_log) = self.d_a_log {
                d_a_log.set(head, sum[key_size]);
            }
        }
    }
}

fn add(sum: &mut [f32], share: &[f32]) {
    sum.iter_mut().zip(share).for_each(|(sum, share)| *sum += share);
}
