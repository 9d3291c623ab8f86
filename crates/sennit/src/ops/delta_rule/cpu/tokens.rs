//! A chunk's inputs in fp32, with the norm, the gate and the sigmoid applied.

use std::ops::Range;

use pulp::Simd;

use super::super::call::{Beta, Gate};
use super::activation::LogDecay;
use super::problem::{GateParameters, Problem, Task};
use crate::ops::cpu::math::{exp, sigmoid};
use crate::ops::cpu::matrix::{Matrix, dot, padded, scale};

/// Tokens in a chunk. Work within a chunk grows with its length, and 16 already fills the widest vector.
pub(super) const CHUNK: usize = 16;

const NORM_EPSILON: f32 = 1e-6;

pub(super) struct Tokens {
    /// Which tokens are loaded.
    pub range: Range<usize>,
    /// q in the first CHUNK rows, and -k in the rest.
    pub probes: Matrix,
    /// w = b k.
    pub writes: Matrix,
    pub values: Matrix,
    /// exp(a).
    pub decays: Matrix,
    /// The sum of a over the loaded tokens.
    pub log_decay_sum: Vec<f32>,
    /// b, and its derivative by beta.
    pub steps: [(f32, f32); CHUNK],
    /// What each probe was multiplied by.
    pub probe_factors: [f32; 2 * CHUNK],
    /// The derivative of a by g.
    pub by_gate: Matrix,
    /// The derivative of a by `A_log`.
    pub by_log_rate: Matrix,
}

impl Tokens {
    pub fn new(key_size: usize, value_size: usize) -> Self {
        let per_channel = || Matrix::zeros(CHUNK, key_size);
        Self {
            range: 0..0,
            probes: Matrix::zeros(2 * CHUNK, key_size),
            writes: per_channel(),
            values: Matrix::zeros(CHUNK, value_size),
            decays: per_channel(),
            log_decay_sum: vec![0.0; padded(key_size)],
            steps: Default::default(),
            probe_factors: Default::default(),
            by_gate: per_channel(),
            by_log_rate: per_channel(),
        }
    }

    pub fn load<S: Simd>(
        &mut self,
        simd: S,
        problem: &Problem,
        task: &Task,
        gate: &GateParameters,
        range: Range<usize>,
    ) {
        let key_head = task.head / problem.shape.group();
        for (i, token) in range.clone().enumerate() {
            let (by_key, by_value) = ([task.batch, token, key_head], [task.batch, token, task.head]);
            problem.q.row(&by_key).read(self.probes.row_mut(i));
            problem.k.row(&by_key).read(self.probes.row_mut(CHUNK + i));
            problem.v.row(&by_value).read(self.values.row_mut(i));
            problem.read_gate(&by_value, self.decays.row_mut(i));
            self.steps[i] = step_size(problem.rule.beta, problem.beta.row(&by_value[..2]).get(task.head));
        }
        self.range = range;
        simd.vectorize(
            #[inline(always)]
            || {
                self.activate_probes(simd, problem.rule.normalize);
                let GateParameters { rate, bias } = gate;
                match problem.rule.gate {
                    Gate::Given => self.activate_gates(bias, LogDecay::given),
                    Gate::Unbounded => self.activate_gates(
                        bias,
                        #[inline(always)]
                        |x| LogDecay::unbounded(x, *rate),
                    ),
                    Gate::Bounded(bound) => self.activate_gates(
                        bias,
                        #[inline(always)]
                        |x| LogDecay::bounded(x, *rate, bound),
                    ),
                }
            },
        );
    }

    /// Fills a short chunk with tokens that change nothing.
    pub fn pad(&mut self) {
        for i in self.range.len()..CHUNK {
            self.probes.row_mut(i).fill(0.0);
            self.probes.row_mut(CHUNK + i).fill(0.0);
            self.writes.row_mut(i).fill(0.0);
            self.values.row_mut(i).fill(0.0);
            self.decays.row_mut(i).fill(1.0);
        }
    }

    #[inline(always)]
    fn activate_probes<S: Simd>(&mut self, simd: S, normalize: bool) {
        for i in 0..self.range.len() {
            for (probe, sign) in [(i, 1.0), (CHUNK + i, -1.0)] {
                let row = self.probes.row_mut(probe);
                let norm = if normalize { (dot(simd, row, row) + NORM_EPSILON).sqrt() } else { 1.0 };
                self.probe_factors[probe] = sign / norm;
                scale(simd, row, sign / norm);
            }
            self.writes.row_mut(i).copy_from_slice(self.probes.row(CHUNK + i));
            scale(simd, self.writes.row_mut(i), -self.steps[i].0);
        }
    }

    /// Turns the raw gates in `decays` into decays.
    #[inline(always)]
    fn activate_gates(&mut self, bias: &[f32], activate: impl Fn(f32) -> LogDecay) {
        self.log_decay_sum.fill(0.0);
        for i in 0..self.range.len() {
            let slopes = self.by_gate.row_mut(i).iter_mut().zip(self.by_log_rate.row_mut(i));
            let channels = self.decays.row_mut(i).iter_mut().zip(bias).zip(&mut self.log_decay_sum);
            for (((gate, bias), sum), (by_gate, by_log_rate)) in channels.zip(slopes) {
                let log_decay = activate(*gate + bias);
                *gate = exp(log_decay.value);
                *sum += log_decay.value;
                (*by_gate, *by_log_rate) = (log_decay.by_gate, log_decay.by_log_rate);
            }
        }
    }
}

fn step_size(rule: Beta, beta: f32) -> (f32, f32) {
    let (level, slope) = sigmoid(beta);
    match rule {
        Beta::Given => (beta, 1.0),
        Beta::Sigmoid => (level, slope),
        Beta::DoubledSigmoid => (2.0 * level, 2.0 * slope),
    }
}
