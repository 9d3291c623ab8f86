//! Runs a seeded Mamba-2 scan on a route, and compares every result with a float64 recurrence.

mod data;
mod passes;
mod reference;

use sennit::ops::ssd::Options;
use sennit::{DType, Error, Route, Stream};

use crate::array::Results;
use crate::{Emulator, compare};
pub use data::Data;

/// The typical log decay of a token, negated, for each head in turn. A negative rate makes the state grow.
#[derive(Debug, Clone, Copy)]
pub struct Rates(pub &'static [f32]);

impl Rates {
    pub const SLOW: Self = Self(&[1e-3]);
    pub const USUAL: Self = Self(&[0.1]);
    pub const FAST: Self = Self(&[3.0]);
    pub const FASTEST: Self = Self(&[20.0]);
    pub const MIXED: Self = Self(&[0.02, 1.0, 1e-3, 20.0, 0.07, 5.0, 4e-3, 0.3]);
    pub const GROWING: Self = Self(&[-5e-3]);
    pub const ALL: [Self; 6] = [Self::SLOW, Self::USUAL, Self::FAST, Self::FASTEST, Self::MIXED, Self::GROWING];
}

/// The sequences of a case.
#[derive(Debug, Clone, Copy)]
pub enum Batch {
    /// (rows, tokens of each)
    Dense(usize, usize),
    /// The lengths of the sequences in each row, which give `seq_idx`. All rows have the same sum.
    Packed(&'static [&'static [usize]]),
    /// (the lengths of each sequence's chunks, rows past the last chunk). Those rows hold NaN. The ids count down.
    Chunked(&'static [&'static [usize]], usize),
}

/// What a case runs. The last three take [`Batch::Chunked`], and the others do not.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pass {
    /// The forward with a tape, then the backward.
    Training,
    /// The forward with no tape.
    Forward,
    /// The forward of one row, which also stores the state after each sequence.
    VarlenStates,
    /// The varlen scan, which stores the state that leaves each sequence's last chunk.
    LastStates,
    /// The same, and also the states that leave these chunks.
    IntermediateStates(&'static [i64]),
    /// The varlen scan, which stores the state that leaves every chunk.
    EveryState,
}

/// The form of D.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Skip {
    None,
    PerHead,
    PerChannel,
}

/// One problem. Write it as `Case { group: 3, ..Case::default() }`.
#[derive(Debug, Clone, Copy)]
pub struct Case {
    pub pass: Pass,
    pub batch: Batch,
    pub groups: usize,
    /// Heads in each group.
    pub group: usize,
    pub head_size: usize,
    pub state_size: usize,
    /// Of x, z, B and C.
    pub dtype: DType,
    pub dt_dtype: DType,
    /// Of A, D and `dt_bias`.
    pub parameter_dtype: DType,
    /// Of the initial states, and of those that the varlen scan stores.
    pub state_dtype: DType,
    pub index_dtype: DType,
    pub rates: Rates,
    /// What is switched off is applied to dt beforehand.
    pub softplus: bool,
    pub dt_bias: bool,
    pub dt_limit: (f32, f32),
    pub d: Skip,
    pub z: bool,
    pub initial_states: bool,
    /// Whether the final states are asked for, and have a gradient.
    pub final_states: bool,
    /// Columns of NaN on both sides of each token's x, z, B, C, dt and output gradient, as in slices of a projection.
    /// With 8 the views stay aligned, and with 3 they must be staged.
    pub margin: usize,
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
            groups: 1,
            group: 2,
            head_size: 64,
            state_size: 128,
            dtype: DType::BF16,
            dt_dtype: DType::BF16,
            parameter_dtype: DType::F32,
            state_dtype: DType::F32,
            index_dtype: DType::I32,
            rates: Rates::MIXED,
            softplus: true,
            dt_bias: true,
            dt_limit: (0.0, f32::INFINITY),
            d: Skip::PerHead,
            z: false,
            initial_states: true,
            final_states: true,
            margin: 0,
            multiprocessors: 132,
            batch_invariant: false,
            seed: 0,
        }
    }
}

impl Case {
    /// Prints the table of errors. A GPU route runs in the emulator.
    ///
    /// # Panics
    /// On a fault, or an error over its limit.
    #[track_caller]
    pub fn check(&self, route: Route) {
        self.check_edited(route, |_| ());
    }

    /// As [`Case::check`], after `edit` has changed the data.
    #[track_caller]
    pub fn check_edited(&self, route: Route, edit: impl FnOnce(&mut Data)) {
        let mut data = Data::draw(self);
        edit(&mut data);
        let (got, want) = (self.run(route, &data), reference::run(self, &data));
        let outline =
            |results: &Results| Vec::from_iter(results.iter().map(|(name, array)| (*name, array.shape.clone())));
        assert_eq!(outline(&got), outline(&want));
        let is_fp32 = |name: &str| got.iter().any(|(other, array)| *other == name && array.dtype.size() >= 4);
        let (table, passed) =
            compare::table(&got, &want, |name| limit(name, self.dtype == DType::F32 && is_fp32(name)));
        println!("{table}");
        assert!(passed, "the {route} route differs from the recurrence\n{self:?}");
    }

    /// The route's results, for tests that compare two runs.
    #[track_caller]
    pub fn run(&self, route: Route, data: &Data) -> Results {
        match self.try_run(route, data) {
            (results, None) => results,
            (_, Some(error)) => panic!("the {route} route failed: {error}\n{self:?}"),
        }
    }

    /// After `edit`, the CPU refuses the call with these words. A GPU route reports the same, and all results are NaN.
    #[track_caller]
    pub fn check_refused(&self, route: Route, words: &str, edit: impl FnOnce(&mut Data)) {
        let mut data = Data::draw(self);
        edit(&mut data);
        let refusal = self.try_run(Route::Cpu, &data).1.expect("the CPU refuses it").to_string();
        assert!(refusal.contains(words), "{refusal}");
        let (results, fault) = self.try_run(route, &data);
        let fault = fault.expect("a kernel reports it").to_string();
        assert!(fault.starts_with("in an earlier call of mamba_chunk") && fault.ends_with(&refusal), "{fault}");
        assert!(!results.is_empty() && results.iter().all(|(_, array)| array.values.iter().all(|x| x.is_nan())));
    }

    /// With the refusal, or the fault that followed the results.
    fn try_run(&self, route: Route, data: &Data) -> (Results, Option<Error>) {
        let stream =
            if route == Route::Cpu { Stream::cpu() } else { Emulator::h100_with(self.multiprocessors, self.seed) };
        let (stream, mut options) = (stream.batch_invariant(self.batch_invariant), Options::default());
        (options.dt_softplus, options.dt_limit, options.route) = (self.softplus, self.dt_limit, Some(route));
        passes::run(self, data, &stream, &options).unwrap_or_else(|error| (Results::new(), Some(error)))
    }
}

/// The documented accuracy for bf16 inputs. An fp32 result of fp32 inputs gets a hundredth of it.
fn limit(name: &str, is_fp32: bool) -> f64 {
    let limit = match name {
        "ddt" => 1.5e-2,
        "dA" | "ddt_bias" => 3e-2,
        gradient if gradient.starts_with('d') => 1e-2,
        _ => 7e-3,
    };
    if is_fp32 { limit / 100.0 } else { limit }
}
