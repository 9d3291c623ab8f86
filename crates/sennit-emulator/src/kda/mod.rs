//! Runs a seeded delta-rule case on an emulated route and on the CPU route, and compares every result.

mod data;
mod limits;
mod passes;

use sennit::ops::delta_rule::Options;
use sennit::{DType, Route, Stream};

pub use crate::array::{Array, Results};
use crate::{Emulator, compare};
pub use data::Data;

/// How gates and keys are drawn.
#[derive(Debug, Clone, Copy)]
pub struct Regime {
    /// The bounded gate's bound, or `None` for the unbounded gate.
    pub lower_bound: Option<f32>,
    /// The mean of `g + dt_bias`.
    pub mean: f32,
    /// The standard deviation of g.
    pub spread: f32,
    /// The share of a key that is its own. Below 1 the rest is common to all.
    pub keys_differ: f32,
    /// The mean of beta before the sigmoid.
    pub beta_mean: f32,
}

impl Regime {
    pub const USUAL: Self = Self { lower_bound: Some(-5.0), mean: -2.5, spread: 1.5, keys_differ: 1.0, beta_mean: 0.0 };
    pub const SLOW: Self = Self { mean: -8.5, spread: 0.7, ..Self::USUAL };
    pub const SATURATED: Self = Self { mean: 6.0, ..Self::USUAL };
    pub const REPEATED_KEYS: Self = Self { keys_differ: 0.1, beta_mean: 5.4, ..Self::SLOW };
    pub const UNBOUNDED: Self = Self { lower_bound: None, ..Self::USUAL };
    pub const RESETS: Self = Self { mean: 0.0, spread: 33.0, ..Self::UNBOUNDED };
    pub const STEADY_STRONG: Self = Self { mean: 20.0, spread: 0.1, ..Self::UNBOUNDED };
    /// Decay that is strong in some chunks and mild in others.
    pub const MIXED: Self = Self { mean: -6.0, spread: 10.0, ..Self::UNBOUNDED };
}

/// The sequences of a case.
#[derive(Debug, Clone, Copy)]
pub enum Batch {
    /// (sequences, tokens of each)
    Dense(usize, usize),
    /// (lengths, rows past the last offset). Those rows hold NaN.
    Packed(&'static [usize], usize),
}

/// What a case runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pass {
    /// The forward with a tape, then the backward.
    Training,
    /// The forward with no tape.
    Forward,
    /// The forward with no tape, which also stores the state that enters each chunk.
    IntermediateStates,
    /// The token-by-token forward.
    Recurrent,
}

/// One problem. Write it as `Case { heads: 2, ..Case::default() }`.
#[derive(Debug, Clone, Copy)]
pub struct Case {
    pub pass: Pass,
    pub batch: Batch,
    pub heads: usize,
    /// Value heads for each key head.
    pub group: usize,
    pub key_size: usize,
    pub value_size: usize,
    /// Of q, k and v.
    pub dtype: DType,
    pub gate_dtype: DType,
    pub beta_dtype: DType,
    pub index_dtype: DType,
    /// GDN in place of KDA. Its gate is unbounded in every regime.
    pub scalar_gate: bool,
    pub regime: Regime,
    /// What is not fused is applied to the inputs beforehand.
    pub fused_norm: bool,
    pub fused_gate: bool,
    pub fused_sigmoid: bool,
    pub allow_neg_eigval: bool,
    pub initial_state: bool,
    /// Whether the final state is asked for, and has a gradient.
    pub final_state: bool,
    pub state_v_first: bool,
    pub multiprocessors: usize,
    pub batch_invariant: bool,
    /// Of the data and of the emulator.
    pub seed: u64,
}

impl Default for Case {
    fn default() -> Self {
        Self {
            pass: Pass::Training,
            batch: Batch::Dense(1, 100),
            heads: 1,
            group: 1,
            key_size: 128,
            value_size: 128,
            dtype: DType::BF16,
            gate_dtype: DType::BF16,
            beta_dtype: DType::BF16,
            index_dtype: DType::I32,
            scalar_gate: false,
            regime: Regime::USUAL,
            fused_norm: true,
            fused_gate: true,
            fused_sigmoid: true,
            allow_neg_eigval: false,
            initial_state: true,
            final_state: true,
            state_v_first: false,
            multiprocessors: 132,
            batch_invariant: false,
            seed: 0,
        }
    }
}

impl Case {
    /// Prints the table of errors against the CPU route.
    ///
    /// # Panics
    /// On a fault, or an error over its limit.
    #[track_caller]
    pub fn check(&self, route: Route) {
        self.check_on(route, &Data::draw(self));
    }

    /// Every output and gradient, by name.
    #[track_caller]
    pub fn results(&self, route: Route, data: &Data) -> Results {
        let mut faults = Vec::new();
        let stream =
            if route == Route::Cpu { Stream::cpu() } else { Emulator::h100_with(self.multiprocessors, self.seed) };
        let results =
            passes::run(self, data, &stream.batch_invariant(self.batch_invariant), &self.options(route), &mut faults);
        assert_eq!(faults, []);
        results.unwrap_or_else(|error| panic!("the {route} route failed: {error}\n{self:?}"))
    }

    /// As [`Case::check`], on data that was drawn for the case and then changed.
    #[track_caller]
    pub fn check_on(&self, route: Route, data: &Data) {
        let (got, want) = (self.results(route, data), self.results(Route::Cpu, data));
        let (table, passed) = compare::table(&got, &want, |name| limits::limit(self, name));
        println!("{table}");
        assert!(passed, "the {route} route differs from the CPU's\n{self:?}");
    }

    /// Gives a packed case these offsets in place of its own.
    ///
    /// # Panics
    /// Unless each emulated pass reports the CPU route's error, and all its results are NaN.
    #[track_caller]
    pub fn check_bad_offsets(&self, route: Route, offsets: &[i64]) {
        let values = offsets.iter().map(|&offset| offset as f32).collect();
        let cu_seqlens = Some(Array { dtype: self.index_dtype, shape: vec![offsets.len()], values });
        let (data, mut faults) = (Data { cu_seqlens, ..Data::draw(self) }, Vec::new());
        let mut run = |stream, route| passes::run(self, &data, &stream, &self.options(route), &mut faults);
        let refusal = run(Stream::cpu(), Route::Cpu).err().expect("the CPU route refuses the offsets").to_string();
        for (name, result) in run(Emulator::h100_with(self.multiprocessors, self.seed), route).unwrap() {
            assert!(result.values.iter().all(|x| x.is_nan()), "{name} is not all NaN");
        }
        assert_eq!(faults.len(), if self.pass == Pass::Training { 2 } else { 1 });
        assert!(faults.iter().all(|fault| fault.to_string().ends_with(&refusal)), "{faults:?}, not {refusal}");
    }

    fn lower_bound(&self) -> Option<f32> {
        self.regime.lower_bound.filter(|_| !self.scalar_gate)
    }

    /// The options that the case runs with.
    pub fn options(&self, route: Route) -> Options {
        let mut options = Options::default();
        options.use_qk_l2norm_in_kernel = self.fused_norm;
        options.use_gate_in_kernel = self.fused_gate;
        options.scalar_gate = self.scalar_gate;
        options.lower_bound = self.lower_bound().filter(|_| self.fused_gate);
        options.use_beta_sigmoid_in_kernel = self.fused_sigmoid;
        options.allow_neg_eigval = self.allow_neg_eigval && self.fused_sigmoid;
        options.state_v_first = self.state_v_first;
        options.route = Some(route);
        options
    }
}
