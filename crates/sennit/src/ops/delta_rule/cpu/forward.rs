//! The chunked forward pass.

use pulp::{Simd, WithSimd};

use super::super::call::{Call, ForwardCall};
use super::buffers;
use super::chunk::Chunk;
use super::problem::{Problem, Task};
use super::tokens::CHUNK;
use crate::ops::cpu::matrix::Matrix;
use crate::ops::cpu::pieces;
use crate::ops::cpu::state::{load_state, store_state};
use crate::tensor::{HostView, RawView};
use crate::{DType, Device, Result, TensorSpec};

pub(super) struct Forward {
    problem: Problem,
    o: HostView,
    final_state: Option<HostView>,
    intermediate_states: Option<HostView>,
    beta_active: Option<HostView>,
    checkpoints: Option<HostView>,
}

struct Scratch {
    state: Matrix,
    chunk: Chunk,
    outputs: Matrix,
}

impl WithSimd for Forward {
    type Output = Result<()>;

    fn with_simd<S: Simd>(self, simd: S) -> Result<()> {
        let (key_size, value_size) = (self.problem.shape.key_size, self.problem.shape.value_size);
        let scratch = || Scratch {
            state: Matrix::zeros(key_size, value_size),
            chunk: Chunk::new(key_size, value_size),
            outputs: Matrix::zeros(CHUNK, value_size),
        };
        self.problem.for_each_task(scratch, |scratch, task| self.scan(simd, scratch, &task))?;
        self.problem.clear_spare_rows(self.o);
        if let Some(beta_active) = self.beta_active {
            self.problem.clear_spare_steps(beta_active);
        }
        Ok(())
    }
}

impl Forward {
    /// # Safety
    /// The terms of [`super::forward`] hold while the result lives.
    pub unsafe fn new(call: &Call, out: &ForwardCall) -> Self {
        // SAFETY: the caller keeps the memory alive, no output overlaps anything, and tasks write disjoint elements.
        let (problem, host) = unsafe { (Problem::new(call), |view| HostView::new(view)) };
        let dense = |ptr, spec| host(RawView::dense(Device::Cpu, ptr, spec));
        let steps = TensorSpec::of(DType::F32, call.beta.shape());
        Self {
            problem,
            o: host(out.o),
            final_state: out.final_state.map(host),
            intermediate_states: out.intermediate_states.map(host),
            beta_active: out.beta_active.map(|view| dense(view.ptr, steps)),
            checkpoints: out.tape.map(|tape| dense(tape, buffers::checkpoints(&call.shape))),
        }
    }

    fn scan<S: Simd>(&self, simd: S, Scratch { state, chunk, outputs }: &mut Scratch, task: &Task) {
        let problem = &self.problem;
        let gate = problem.gate_parameters(task.head);
        load_state(problem.initial_state, &[task.sequence, task.head], state);
        for (index, span) in task.spans() {
            store_state(self.checkpoints, &index, state);
            store_state(self.intermediate_states.filter(|states| index[1] < states.shape()[1]), &index, state);
            for range in pieces(span, CHUNK) {
                chunk.tokens.load(simd, problem, task, &gate, range.clone());
                chunk.solve(simd, state);
                chunk.outputs(simd, state, problem.rule.scale, outputs);
                chunk.advance(simd, state);
                for (i, token) in range.enumerate() {
                    self.o.row(&[task.batch, token, task.head]).write(outputs.row(i));
                    if let Some(beta_active) = self.beta_active {
                        beta_active.row(&[task.batch, token]).set(task.head, chunk.tokens.steps[i].0);
                    }
                }
            }
        }
        store_state(self.final_state, &[task.sequence, task.head], state);
    }
}
