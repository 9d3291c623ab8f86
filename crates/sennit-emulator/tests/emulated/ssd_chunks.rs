//! The kernels of Mamba-2's three chunk functions against the CPU route.

use fastrand::Rng;
use sennit::DType::{self, BF16, F16, F32, F64, I32, I64};
use sennit::ops::ssd::{self, ChunkInputs, ChunkStatePlan, CumsumInputs, Options, Sequences};
use sennit::{Error, Result, Stream, Tensor};
use sennit_emulator::array::{Array, Results, download, view};
use sennit_emulator::{Emulator, compare};

/// All three functions in a row, on 300 tokens.
#[derive(Debug, Clone, Copy)]
struct Case {
    chunk_size: usize,
    chunk_offsets: &'static [i32],
    cu_seqlens: &'static [i32],
    /// Given in indexed mode.
    last_chunks: Option<&'static [i32]>,
    heads: usize,
    groups: usize,
    head_size: usize,
    state_size: usize,
    dtype: DType,
    dt_dtype: DType,
    state_dtype: DType,
    index_dtype: DType,
    /// The bias, the softplus, a clamp and initial states.
    options: bool,
}

const TOKENS: usize = 300;

const FIXED: Case = Case {
    chunk_size: 128,
    chunk_offsets: &[0, 128, 256, 290],
    cu_seqlens: &[0, 5, 5, 9, 128, 280, 290],
    last_chunks: None,
    heads: 2,
    groups: 1,
    head_size: 64,
    state_size: 128,
    dtype: BF16,
    dt_dtype: BF16,
    state_dtype: F32,
    index_dtype: I32,
    options: true,
};

const INDEXED: Case = Case {
    chunk_size: 150,
    chunk_offsets: &[0, 3, 3, 153, 290],
    cu_seqlens: &[0, 3, 160, 170, 170, 290],
    last_chunks: Some(&[0, 3, 3, 3, 3]),
    head_size: 8,
    state_size: 8,
    ..FIXED
};

impl Case {
    /// Also returns the fault that each function reported.
    fn run(&self, stream: &Stream) -> Result<(Results, [Option<Error>; 3])> {
        let Self { heads, head_size, state_size, .. } = *self;
        let (chunks, sequences) = (self.chunk_offsets.len() - 1, self.cu_seqlens.len() - 1);
        let mut rng = Rng::with_seed(0);
        let mut normal =
            |dtype, shape: &[usize], mean, spread| Array::normal(&mut rng, dtype, shape, mean, spread).upload(stream);
        let indices = |list: &[i32]| Array::new(self.index_dtype, &[list.len()], |i| list[i] as f32).upload(stream);
        let x = normal(self.dtype, &[TOKENS, heads, head_size], 0.0, 1.0)?;
        let b = normal(self.dtype, &[TOKENS, self.groups, state_size], 0.0, 1.0)?;
        let dt = normal(self.dt_dtype, &[TOKENS, heads], 0.0, if self.options { 1.0 } else { 0.1 })?;
        let bias = self.options.then(|| normal(self.dt_dtype, &[heads], -3.0, 1.0)).transpose()?;
        let entering = normal(self.state_dtype, &[chunks, heads, head_size, state_size], 0.0, 1.0)?;
        let initial =
            self.options.then(|| normal(F32, &[sequences, heads, head_size, state_size], 0.0, 1.0)).transpose()?;
        // Every third head grows.
        let a = Array::new(F32, &[heads], |head| [-0.2, 0.1, -3.0][head % 3]).upload(stream)?;
        let (offsets, cu_seqlens) = (indices(self.chunk_offsets)?, indices(self.cu_seqlens)?);
        let last_chunks = self.last_chunks.map(indices).transpose()?;
        let mut options = Options::default();
        if self.options {
            (options.dt_softplus, options.dt_limit) = (true, (0.01, 0.3));
        }

        let mut inputs = CumsumInputs::new(dt.view(), a.view(), self.chunk_size, offsets.view());
        inputs.dt_bias = view(&bias);
        let sums = ssd::chunk_cumsum(stream, &inputs, &options)?;
        let of_sums = stream.synchronize().err();
        let inputs = ChunkInputs::new(b.view(), x.view(), sums.dt_out.view(), sums.da_cumsum.view());
        let plan = ChunkStatePlan::new(stream, &inputs, offsets.view(), &options)?;
        let mut own = Tensor::empty(stream, plan.states_spec(self.state_dtype)?)?;
        plan.run(&mut own.view_mut(), None)?;
        let of_own = stream.synchronize().err();
        let mut ends = Sequences::new(cu_seqlens.view(), entering.view());
        (ends.initial_states, ends.last_chunk_indices) = (view(&initial), view(&last_chunks));
        ends.cu_chunk_seqlens = self.last_chunks.map(|_| offsets.view());
        let last = ssd::chunk_state_varlen(stream, &inputs, &ends, &options)?;
        let faults = [of_sums, of_own, stream.synchronize().err()];
        let named =
            [("dA_cumsum", sums.da_cumsum), ("dt_out", sums.dt_out), ("chunk states", own), ("last states", last)];
        Ok((download(named.map(|(name, tensor)| (name, Some(tensor))))?, faults))
    }

    #[track_caller]
    fn check(&self) {
        let ((got, faults), (want, _)) = (self.run(&Emulator::h100(0)).unwrap(), self.run(&Stream::cpu()).unwrap());
        assert_eq!(faults, [None, None, None]);
        let states = match (self.dtype, self.state_dtype) {
            (F32, F32) => 1e-5,
            (BF16, _) | (_, BF16) => 4e-3,
            _ => 5e-4,
        };
        let (table, passed) = compare::table(&got, &want, |name| if name.ends_with("states") { states } else { 2e-6 });
        println!("{table}");
        assert!(passed, "the kernels differ from the CPU route\n{self:?}");
    }

    /// The functions that are `reporting` give the CPU's refusal. NaN fills exactly these chunks and sequences.
    #[track_caller]
    fn check_refused(&self, reporting: [bool; 3], chunks: &[usize], sequences: &[usize]) {
        let refusal = self.run(&Stream::cpu()).err().unwrap().to_string();
        let (results, faults) = self.run(&Emulator::h100(0)).unwrap();
        assert_eq!(faults.each_ref().map(Option::is_some), reporting);
        let first = faults.iter().flatten().next().unwrap().to_string();
        assert!(first.ends_with(&refusal), "{first}");
        for ((name, array), axis) in results.iter().zip([1, 1, 0, 0]) {
            let spoiled = if *name == "last states" { sequences } else { chunks };
            for (i, part) in array.values.chunks(array.shape[axis + 1..].iter().product()).enumerate() {
                assert!(part.iter().all(|x| x.is_nan() == spoiled.contains(&(i % array.shape[axis]))), "{name} {i}");
            }
        }
    }
}

#[test]
fn sequences_may_share_a_chunk() {
    FIXED.check();
    INDEXED.check();
    Case { options: false, ..INDEXED }.check();
}

#[test]
fn every_dtype_is_read_and_written() {
    for (dtype, dt_dtype, state_dtype) in [(F16, F16, F16), (F32, F32, F32), (BF16, F64, BF16), (F32, BF16, F16)] {
        Case { dtype, dt_dtype, state_dtype, index_dtype: I64, ..INDEXED }.check();
    }
}

#[test]
fn every_size_is_covered() {
    for (dtype, head_size, state_size) in [(BF16, 80, 200), (F16, 65, 3), (F32, 5, 131)] {
        Case { dtype, head_size, state_size, heads: 1, ..INDEXED }.check();
    }
    let short = Case { chunk_size: 7, chunk_offsets: &[0, 7, 12], cu_seqlens: &[0, 12], last_chunks: None, ..INDEXED };
    Case { heads: 18, groups: 3, ..short }.check();
}

#[test]
fn padding_repeats_the_last_sum() {
    let (results, _) = INDEXED.run(&Emulator::h100(0)).unwrap();
    let [sums, steps] = [0, 1].map(|i| results[i].1.values.chunks(INDEXED.chunk_size));
    for ((sums, steps), length) in sums.zip(steps).zip([3, 0, 150, 137].into_iter().cycle()) {
        let last = sums[..length].last().unwrap_or(&0.0);
        assert!(sums[length..].iter().all(|sum| sum == last) && steps[length..].iter().all(|&step| step == 0.0));
    }
}

#[test]
fn a_bad_index_is_reported_and_spoils_what_depends_on_it() {
    let valid =
        Case { chunk_offsets: &[0, 150, 300], cu_seqlens: &[0, 100, 300], last_chunks: Some(&[0, 1]), ..INDEXED };
    let (all, last) = ([true; 3], [false, false, true]);
    Case { chunk_offsets: &[-9, 150, 300], ..valid }.check_refused(all, &[0], &[0]);
    Case { chunk_offsets: &[0, 150, 999], ..valid }.check_refused(all, &[1], &[1]);
    Case { chunk_offsets: &[0, 150, 149], ..valid }.check_refused(all, &[1], &[1]);
    Case { chunk_offsets: &[0, 151, 300], ..valid }.check_refused(all, &[0], &[0]);
    Case { cu_seqlens: &[-1, 100, 300], ..valid }.check_refused(last, &[], &[0]);
    Case { cu_seqlens: &[0, 100, 99], ..valid }.check_refused(last, &[], &[1]);
    for last_chunks in [&[0, -1], &[0, 0], &[0, 2]] {
        Case { last_chunks: Some(last_chunks), ..valid }.check_refused(last, &[], &[1]);
    }
    Case { chunk_offsets: &[0, 150], last_chunks: None, ..valid }.check_refused(last, &[], &[1]);
}
