//! Runs a seeded attention case on a route, and compares every result with float64.

mod data;
mod passes;
mod reference;

use sennit::ops::attention::Options;
use sennit::{DType, Error, Result, Route, Stream};

use crate::array::Results;
use crate::{Emulator, compare};
pub use data::Data;

/// The sequences of a case.
#[derive(Debug, Clone, Copy)]
pub enum Batch {
    /// (sequences, queries of each, keys of each)
    Dense(usize, usize, usize),
    /// (the queries and keys of each sequence, rows past the last offsets). Those rows hold NaN.
    Packed(&'static [(usize, usize)], usize),
    /// A forward over a cache, whose results include the caches.
    Cached(Cache),
}

/// A cache whose unused slots hold NaN. Write it as `Cache { new: 1, ..Cache::default() }`.
#[derive(Debug, Clone, Copy)]
pub struct Cache {
    /// Of each sequence.
    pub queries: usize,
    /// Keys that the call appends to each sequence.
    pub new: usize,
    /// The slots of each sequence that are filled before the call.
    pub filled: &'static [usize],
    /// Whether `filled`, which is then the same for all, is passed as one number.
    pub uniform: bool,
    /// Slots beyond what the longest sequence needs.
    pub spare: usize,
    pub placement: Placement,
    /// A pad for each sequence, or none.
    pub leftpad: &'static [usize],
    pub splits: usize,
    /// The features that are turned, and whether pairs are interleaved. Such a case needs [`Case::check_against_cpu`].
    pub rotary: Option<(usize, bool)>,
    /// Whether the queries are passed as a packed batch. It needs pages, and no new keys.
    pub packed: bool,
    /// If not, rows start at odd addresses.
    pub aligned: bool,
}

/// Where sequences lie in a cache.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Placement {
    /// Sequence b has row b.
    InOrder,
    /// `cache_batch_idx` picks from shuffled rows.
    Indexed,
    /// Shuffled pages of this size. The table holds -1 past a sequence's end.
    Paged(usize),
}

impl Default for Cache {
    fn default() -> Self {
        Self {
            queries: 1,
            new: 0,
            filled: &[100],
            uniform: false,
            spare: 7,
            placement: Placement::InOrder,
            leftpad: &[],
            splits: 0,
            rotary: None,
            packed: false,
            aligned: true,
        }
    }
}

/// What a case without a cache runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pass {
    /// The forward, then the backward.
    Training,
    /// The forward alone.
    Forward,
    /// The forward with no log-sum-exp, which also applies with a cache.
    Output,
    /// The forward with no log-sum-exp, then a backward that computes it again.
    Recompute,
}

/// One problem. Write it as `Case { causal: true, ..Case::default() }`.
#[derive(Debug, Clone, Copy)]
pub struct Case {
    pub pass: Pass,
    pub batch: Batch,
    pub key_heads: usize,
    /// Query heads for each key head.
    pub group: usize,
    pub key_size: usize,
    pub value_size: usize,
    pub dtype: DType,
    pub causal: bool,
    /// (left, right)
    pub window: (Option<usize>, Option<usize>),
    pub softcap: Option<f32>,
    pub scale: Option<f32>,
    pub sinks: bool,
    /// Whether it has ALiBi, with slopes for each sequence.
    pub slopes: bool,
    /// The reference has none, so such a case needs [`Case::check_against_cpu`].
    pub dropout: f32,
    pub deterministic: bool,
    /// Whether the stream is batch invariant.
    pub invariant: bool,
    /// The standard deviation of q. That of k, v and the output's gradient is 1.
    pub spread: f32,
    pub multiprocessors: usize,
    /// Of the data and of the emulator.
    pub seed: u64,
}

impl Default for Case {
    fn default() -> Self {
        Self {
            pass: Pass::Training,
            batch: Batch::Dense(1, 100, 100),
            key_heads: 1,
            group: 1,
            key_size: 128,
            value_size: 128,
            dtype: DType::BF16,
            causal: false,
            window: (None, None),
            softcap: None,
            scale: None,
            sinks: false,
            slopes: false,
            dropout: 0.0,
            deterministic: false,
            invariant: false,
            spread: 1.0,
            multiprocessors: 132,
            seed: 0,
        }
    }
}

impl Case {
    /// Prints the table of errors against float64.
    ///
    /// # Panics
    /// On a fault, or an error over its limit.
    #[track_caller]
    pub fn check(&self, route: Route) {
        self.check_with(route, |_| {});
    }

    /// As [`Case::check`], after `change` has edited the inputs. Offsets and indices must stay valid.
    #[track_caller]
    pub fn check_with(&self, route: Route, change: impl FnOnce(&mut Data)) {
        let mut data = Data::draw(self);
        change(&mut data);
        self.compare(route, &data, self.run(route, &data));
    }

    /// As [`Case::check_with`], for a softmax so sharp that dq and dk are 0 but for rounding. Those must be finite.
    #[track_caller]
    pub fn check_sharp(&self, route: Route, change: impl FnOnce(&mut Data)) {
        let mut data = Data::draw(self);
        change(&mut data);
        let (noise, got): (Results, Results) =
            self.run(route, &data).into_iter().partition(|(name, _)| ["dq", "dk"].contains(name));
        for (name, array) in noise {
            assert!(array.values.iter().all(|x| x.is_finite()), "{name} is not finite on the {route} route\n{self:?}");
        }
        self.compare(route, &data, got);
    }

    /// Compares with the CPU route, which Python's tests hold to float64.
    #[track_caller]
    pub fn check_against_cpu(&self, route: Route) {
        let data = Data::draw(self);
        let (table, passed) =
            compare::table(&self.run(route, &data), &self.run(Route::Cpu, &data), |name| self.limit(name));
        assert!(passed, "the {route} route differs from the CPU's\n{table}\n{self:?}");
    }

    #[track_caller]
    fn compare(&self, route: Route, data: &Data, got: Results) {
        let want = reference::results(self, data, got.iter().map(|(name, _)| *name));
        let (table, passed) = compare::table(&got, &want, |name| self.limit(name));
        println!("{table}");
        assert!(passed, "the {route} route differs from float64\n{self:?}");
    }

    /// Those of o, lse, dq, dk, dv, d_sinks, k_cache and v_cache that the case has, in that order.
    ///
    /// # Panics
    /// On a fault.
    #[track_caller]
    pub fn run(&self, route: Route, data: &Data) -> Results {
        match self.attempt(route, data) {
            Ok((results, faults)) if faults.is_empty() => results,
            outcome => panic!("the {route} route failed: {:?}\n{self:?}", outcome.map(|(_, faults)| faults)),
        }
    }

    /// The results, and the fault of each pass whose kernels reported one.
    pub fn attempt(&self, route: Route, data: &Data) -> Result<(Results, Vec<Error>)> {
        let stream =
            if route == Route::Cpu { Stream::cpu() } else { Emulator::h100_with(self.multiprocessors, self.seed) };
        let (stream, mut faults) = (stream.batch_invariant(self.invariant), Vec::new());
        Ok((passes::run(self, data, &stream, &self.options(route), &mut faults)?, faults))
    }

    /// The options that the case runs with.
    pub fn options(&self, route: Route) -> Options {
        let mut options = Options::default();
        (options.window_left, options.window_right) = self.window;
        options.softmax_scale = self.scale;
        options.causal = self.causal;
        options.softcap = self.softcap;
        options.dropout_p = self.dropout;
        options.deterministic = self.deterministic;
        options.route = Some(route);
        options
    }

    /// The documented accuracy.
    fn limit(&self, name: &str) -> f64 {
        match (name, self.dtype) {
            ("k_cache" | "v_cache", _) => 0.0,
            (_, DType::F32) => 2e-5,
            ("lse", _) => 1e-3,
            (_, DType::F16) => 2e-3,
            _ => 6e-3,
        }
    }
}
