//! The forward of both scans, with one task for each head of each walk.

use pulp::{Simd, WithSimd};

use super::super::call::{Call, ForwardCall, Shape, SpanRequest};
use super::piece::{Group, Head, gate};
use super::problem::{CHUNK, Problem, checkpoints};
use super::spans::{Spans, Walk};
use crate::device::pool;
use crate::ops::cpu::matrix::Matrix;
use crate::ops::cpu::pieces;
use crate::ops::cpu::state::{load_state, store_state};
use crate::tensor::{HostView, RawView};
use crate::{Device, Result};

pub(super) struct Forward {
    problem: Problem,
    spans: Spans,
    out: HostView,
    /// Shown as [b, H, N, P].
    final_states: Option<HostView>,
    tape: Option<HostView>,
    is_aligned: bool,
}

struct Scratch {
    state: Matrix,
    group: Group,
    head: Head,
    y: Matrix,
    z: Matrix,
}

impl WithSimd for Forward {
    type Output = Result<()>;

    fn with_simd<S: Simd>(self, simd: S) -> Result<()> {
        let shape @ Shape { batch, tokens, heads, head_size, state_size, .. } = self.problem.shape;
        let scratch = || Scratch {
            state: Matrix::zeros(state_size, head_size),
            group: Group::new(&shape),
            head: Head::new(&shape),
            y: Matrix::zeros(CHUNK, head_size),
            z: Matrix::zeros(CHUNK, head_size),
        };
        let walks = self.spans.walks(batch);
        let count = walks.len() * heads;
        pool::for_each(0..count, count, scratch, |scratch, i| self.scan(simd, scratch, &walks[i / heads], i % heads))?;

        let zeros = Matrix::zeros(state_size, head_size);
        for head in 0..heads {
            self.spans.store(None, head, &zeros);
            self.spans.spare_tokens(tokens).for_each(|token| self.out.row(&[0, token, head]).write(zeros.row(0)));
        }
        Ok(())
    }
}

impl Forward {
    /// # Safety
    /// The terms of [`super::forward`] hold while the result lives.
    pub unsafe fn new(call: &Call, out: &ForwardCall, request: Option<&SpanRequest>) -> Self {
        // SAFETY: the caller keeps the memory alive, no output overlaps anything, and tasks write disjoint elements.
        unsafe {
            Self {
                problem: Problem::new(call),
                spans: Spans::new(call, out, request),
                out: HostView::new(out.out),
                final_states: out.final_states.map(|view| HostView::new(view).transposed()),
                tape: out.tape.map(|tape| HostView::new(RawView::dense(Device::Cpu, tape, checkpoints(&call.shape)))),
                is_aligned: out.is_aligned(&call.shape),
            }
        }
    }

    fn scan<S: Simd>(&self, simd: S, Scratch { state, group, head, y, z }: &mut Scratch, walk: &Walk, h: usize) {
        let (problem, skip) = (&self.problem, self.problem.skip(h));
        load_state(walk.initial.and(problem.initial_states), &[walk.initial.unwrap_or(0), h], state);
        for span in walk.spans.clone() {
            let tokens = self.spans.tokens(span);
            let between_checkpoints = if self.is_aligned { tokens.len().max(1) } else { CHUNK };
            for (index, chunk) in pieces(tokens, between_checkpoints).enumerate() {
                store_state(self.tape, &[walk.batch, index, h], state);
                for piece in problem.pieces(walk.batch, chunk) {
                    if piece.restarts {
                        state.clear();
                    }
                    group.load(simd, problem, &piece, h / problem.shape.group());
                    head.load(simd, problem, &piece, h, group);
                    head.outputs(simd, group, state, skip.as_deref(), y);
                    head.advance(simd, group, state);
                    if let Some(gates) = problem.z {
                        piece.load(gates, h, z);
                        gate(simd, y, z);
                    }
                    piece.store(self.out, h, y);
                }
            }
            self.spans.store(Some(span), h, state);
        }
        store_state(self.final_states, &[walk.batch, h], state);
    }
}
