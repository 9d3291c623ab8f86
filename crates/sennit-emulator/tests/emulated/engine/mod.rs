//! A decoder's two passes against the CPU route, which the Python tests hold to transformers.

mod families;
mod invariant;
mod model;
mod rows;

use fastrand::Rng;
use model::{Kind::*, Sizes, Weights};
use sennit::DType::{BF16, F16, F32};
use sennit::decoder::{Decoder, Rows, Segment};
use sennit::{DType, Device, Result, Route, Stream, Tensor, TensorSpec, ViewMut};
use sennit_emulator::array::{Array, Results};
use sennit_emulator::{Emulator, compare};

const PAGE: usize = 8;

/// Pools with random contents for `rows` sequences. Row n has slot `rows - n`, and its pages are scattered.
struct Memory {
    pools: Vec<Tensor>,
    table: Option<Tensor>,
    rows: usize,
    capacity: usize,
}

fn ints(stream: &Stream, values: impl IntoIterator<Item = i64>, dtype: DType) -> Tensor {
    let values = Vec::from_iter(values);
    Array::new(dtype, &[values.len()], |i| values[i] as f32).upload(stream).unwrap()
}

fn views(pools: &mut [Tensor]) -> Vec<ViewMut<'_>> {
    pools.iter_mut().map(Tensor::view_mut).collect()
}

impl Memory {
    fn new(stream: &Stream, decoder: &Decoder<'_>, rows: usize, capacity: usize, paged: bool) -> Result<Self> {
        let (mut rng, columns) = (Rng::with_seed(3), capacity.div_ceil(PAGE));
        let (pages, page_size) = if paged { (rows * columns, PAGE) } else { (rows, capacity) };
        let pools = decoder.caches_on(stream).iter().map(|cache| {
            let spec = cache.pool(rows + 1, pages, page_size)?;
            Array::normal(&mut rng, spec.dtype(), spec.shape(), 0.0, 0.3).upload(stream)
        });
        let (pools, mut table) = (pools.collect::<Result<_>>()?, Vec::from_iter(0..(rows * columns) as i32));
        rng.shuffle(&mut table);
        let table = paged.then(|| Tensor::from_slice(stream, &table, &[rows, columns])).transpose()?;
        Ok(Self { pools, table, rows, capacity: if paged { columns * PAGE } else { capacity } })
    }

    fn contents(&self, decoder: &Decoder<'_>) -> Result<Results> {
        decoder.caches().iter().zip(&self.pools).map(|(cache, pool)| Ok((cache.name, Array::download(pool)?))).collect()
    }

    /// The logits of every token of `pieces`, each of which is a row, its past and its new tokens.
    fn prefill(&mut self, stream: &Stream, decoder: &Decoder<'_>, pieces: &[[usize; 3]]) -> Result<Array> {
        let ids = Vec::from_iter(
            pieces.iter().map(|&[row, past, count]| Vec::from_iter((past..past + count).map(|at| token(row, at)))),
        );
        let segments = Vec::from_iter(pieces.iter().zip(&ids).map(|(&[row, past, logits], ids)| Segment {
            ids,
            past,
            slot: self.rows - row,
            row,
            logits,
        }));
        let shape = [ids.iter().map(Vec::len).sum(), decoder.vocabulary()];
        let mut logits = Tensor::empty(stream, TensorSpec::new(decoder.dtype(), &shape)?)?;
        let table = self.table.as_ref().map(Tensor::view);
        decoder.prefill(stream, &segments, table, &mut views(&mut self.pools), Some(&mut logits.view_mut()), None)?;
        Array::download(&logits)
    }

    /// A step of the first rows, which have these lengths. A negative one stands for padding, whose logits become 0.
    fn step(
        &mut self,
        stream: &Stream,
        decoder: &Decoder<'_>,
        lengths: &[i64],
        starts: Option<&[i64]>,
    ) -> Result<Array> {
        let each = || lengths.iter().copied().enumerate();
        let tokens = ints(stream, each().map(|(row, at)| token(row, at.max(0) as usize).into()), DType::I64);
        let slots =
            ints(stream, each().map(|(row, at)| if at < 0 { -3 } else { (self.rows - row) as i64 }), DType::I32);
        let (held, starts) =
            (ints(stream, lengths.to_vec(), DType::I32), starts.map(|it| ints(stream, it.to_vec(), DType::I64)));
        let [starts, table] = [&starts, &self.table].map(|tensor| tensor.as_ref().map(Tensor::view));
        let rows = Rows { slots: Some(slots.view()), starts, table, ..Rows::new(tokens.view(), held.view()) };
        let mut logits =
            Tensor::empty(stream, TensorSpec::new(decoder.dtype(), &[lengths.len(), decoder.vocabulary()])?)?;
        let bytes = decoder.step_workspace_bytes(stream, lengths.len(), self.capacity)?;
        let mut workspace = Tensor::empty(stream, TensorSpec::new(DType::U8, &[bytes])?)?;
        decoder.step(stream, &rows, &mut views(&mut self.pools), &mut logits.view_mut(), Some(workspace.view_mut()))?;
        let mut logits = Array::download(&logits)?;
        assert!(logits.values.iter().all(|logit| logit.is_finite()), "{:?}", logits.values);
        let rows = logits.values.chunks_mut(decoder.vocabulary()).zip(lengths);
        rows.filter(|(_, length)| **length < 0).for_each(|(row, _)| row.fill(0.0));
        Ok(logits)
    }
}

fn token(row: usize, at: usize) -> u32 {
    ((row * 7 + at * at + 3 * at) % 22) as u32
}

fn assert_close(got: &Results, want: &Results, dtype: DType, case: impl std::fmt::Debug) {
    let limit = match dtype {
        BF16 => 2e-2,
        F16 => 3e-3,
        _ => 2e-5,
    };
    let (table, passed) = compare::table(got, want, |_| limit);
    assert!(passed, "{case:?}\n{table}");
}

/// Prefills, and then a step of rows with these lengths.
#[derive(Debug, Clone, Copy, Default)]
struct Case<'a> {
    prefills: &'a [&'a [[usize; 3]]],
    lengths: &'a [i64],
    starts: Option<&'a [i64]>,
    paged: bool,
}

impl Case<'_> {
    fn run(&self, stream: &Stream, sizes: Sizes, route: Option<Route>) -> Result<Results> {
        let weights = Weights::new(stream, sizes);
        let (decoder, longest) = (weights.decoder(route), *self.lengths.iter().max().unwrap() as usize);
        let (mut memory, mut results) =
            (Memory::new(stream, &decoder, self.lengths.len(), longest + 1, self.paged)?, Vec::new());
        for pieces in self.prefills {
            results.push(("prefill", memory.prefill(stream, &decoder, pieces)?));
        }
        results.push(("step", memory.step(stream, &decoder, self.lengths, self.starts)?));
        Ok([results, memory.contents(&decoder)?].concat())
    }

    fn check(&self, stream: &Stream, sizes: Sizes, route: Route) {
        let (got, want) =
            (self.run(stream, sizes, Some(route)).unwrap(), self.run(&Stream::cpu(), sizes, None).unwrap());
        assert_close(&got, &want, sizes.dtype, (route, self, sizes));
    }
}

fn step(lengths: &[i64]) -> Case<'_> {
    Case { lengths, ..Case::default() }
}

fn lengths(rows: i64) -> Vec<i64> {
    (0..rows).map(|row| row * 5 % 7 - 1).collect()
}

fn check_mixers(stream: &Stream) {
    let paged = Case { paged: true, ..step(&[150, -1, 0]) };
    let padded = Case { starts: Some(&[9, 3]), ..step(&[30, 3]) };
    paged.check(stream, Sizes::new(BF16, 24, &[Gated(2, 1, 256), Plain(10, 1, 40)]), Route::Hopper);
    padded.check(stream, Sizes::new(BF16, 24, &[Plain(4, 2, 128), Delta(1, 2, 128, 128)]), Route::Hopper);
    paged.check(stream, Sizes::new(F16, 16, &[Gated(3, 1, 72), Interleaved(2, 4, 16, 24)]), Route::Portable);
    padded.check(
        stream,
        Sizes { taps: 2, ..Sizes::new(BF16, 16, &[Plain(1, 1, 136), Gated(2, 2, 8), Delta(2, 6, 8, 8)]) },
        Route::Portable,
    );
    for case in [paged, padded] {
        case.check(
            stream,
            Sizes { taps: 3, biases: true, ..Sizes::new(F32, 13, &[Gated(2, 1, 16), Delta(1, 1, 8, 16)]) },
            Route::Portable,
        );
    }
    // This state does not fit a block's registers.
    step(&[-1, 2]).check(stream, Sizes::new(F32, 8, &[Interleaved(1, 1, 136, 128)]), Route::Portable);
}

fn check_products(stream: &Stream) {
    let adapted =
        |dtype, hidden, kinds| Sizes { small: F32, biases: true, rank: 20, ..Sizes::new(dtype, hidden, kinds) };
    for (dtype, route) in [(BF16, Route::Hopper), (F16, Route::Portable)] {
        step(&[1]).check(stream, adapted(dtype, 1096, &[Swiglu(8)]), route);
        step(&lengths(3)).check(stream, Sizes::new(dtype, 72, &[Swiglu(40), Squared(24)]), route);
        step(&[0]).check(stream, Sizes::new(dtype, 8, &[Squared(6664)]), route);
        step(&[0]).check(stream, Sizes::new(dtype, 4104, &[Swiglu(8)]), route);
        step(&[0]).check(stream, Sizes::new(dtype, 56, &[Squared(6664)]), route);
        step(&lengths(7)).check(stream, Sizes::new(dtype, 2056, &[Swiglu(56)]), route);
        step(&lengths(16)).check(stream, adapted(dtype, 16, &[Swiglu(72), Squared(2568), Delta(1, 2, 8, 8)]), route);
    }
    step(&lengths(17)).check(stream, adapted(BF16, 136, &[Swiglu(40), Squared(200), Delta(1, 2, 8, 8)]), Route::Hopper);
    step(&lengths(130)).check(
        stream,
        Sizes { rank: 4, ..Sizes::new(BF16, 16, &[Swiglu(520), Squared(8)]) },
        Route::Hopper,
    );
    step(&lengths(17)).check(stream, adapted(BF16, 16, &[Swiglu(24), Squared(24)]), Route::Portable);
    step(&[1, 2]).check(stream, Sizes { rank: 3, ..adapted(BF16, 16, &[Swiglu(20)]) }, Route::Hopper);
}

fn check_prefill(stream: &Stream) {
    let prefills: &[&[_]] = &[&[[2, 0, 9], [0, 0, 2]], &[[0, 2, 1], [1, 0, 12], [2, 9, 5]]];
    let case = Case { prefills, ..step(&[3, 12, 14]) };
    let sizes = Sizes::new(F32, 16, &[Delta(1, 2, 16, 8), Gated(2, 1, 16), Interleaved(2, 2, 8, 8), Swiglu(8)]);
    case.check(stream, sizes, Route::Portable);
    Case { paged: true, ..case }.check(stream, Sizes::new(BF16, 16, &[Plain(2, 1, 16), Squared(16)]), Route::Hopper);
    let long = Case { prefills: &[&[[0, 0, 2]], &[[0, 2, 257]]], ..step(&[259]) };
    long.check(stream, Sizes::new(BF16, 8, &[Plain(1, 1, 8)]), Route::Portable);
}

#[test]
fn a_step_mixes_as_on_the_cpu() {
    check_mixers(&Emulator::h100_with(4, 1));
}

#[test]
fn products_of_any_batch_agree_with_the_cpu() {
    check_products(&Emulator::h100_with(4, 2));
}

#[test]
fn packed_prompts_in_pieces_agree_with_the_cpu() {
    check_prefill(&Emulator::h100_with(2, 3));
}

#[test]
fn a_text_has_the_same_logits_whole_in_pieces_and_token_by_token() -> Result<()> {
    let cpu = Stream::cpu();
    let kinds = &[
        Delta(1, 2, 16, 8),
        Gated(4, 2, 16),
        Interleaved(2, 4, 8, 8),
        Plain(2, 1, 8),
        Swiglu(8),
        Mamba(4, 8, 2, 16),
        Channels(2, 8),
        Latent(3, 24, 8, 16),
        Routed(families::Sparse::Qwen, 6, 2, 8),
    ];
    let weights = Weights::new(&cpu, Sizes { biases: true, rank: 3, ..Sizes::new(F32, 16, kinds) });
    let decoder = weights.decoder(None);
    let whole = Memory::new(&cpu, &decoder, 1, 20, false)?.prefill(&cpu, &decoder, &[[0, 0, 20]])?;
    let mut memory = Memory::new(&cpu, &decoder, 3, 20, true)?;
    let mut values = memory.prefill(&cpu, &decoder, &[[1, 0, 4], [0, 0, 1]])?.values.split_off(4 * 22);
    values.extend(&memory.prefill(&cpu, &decoder, &[[0, 1, 9], [2, 0, 2]])?.values[..9 * 22]);
    for at in 10..20 {
        values.extend(&memory.step(&cpu, &decoder, &[at, -1, at - 8], None)?.values[..22]);
    }
    assert_close(&vec![("logits", Array { values, ..whole.clone() })], &vec![("logits", whole)], F32, "on the CPU");
    Ok(())
}

#[test]
#[ignore = "needs an H100"]
fn the_decoder_matches_the_cpu_on_a_gpu() {
    let gpu = Stream::new(Device::Cuda(0)).expect("a GPU");
    for check in [
        check_mixers,
        check_products,
        check_prefill,
        rows::check_faults,
        rows::check_graph,
        families::check_recurrences,
        families::check_latents,
        families::check_experts,
    ] {
        check(&gpu);
    }
    let sizes = Sizes::new(BF16, 1024, &[Delta(4, 8, 128, 128), Swiglu(3584), Gated(8, 2, 256)]);
    for (rows, rank, route) in
        [(1, 16, Route::Hopper), (9, 0, Route::Portable), (16, 0, Route::Hopper), (70, 16, Route::Hopper)]
    {
        let lengths = Vec::from_iter((0..rows).map(|row| 900 / rows + row));
        step(&lengths).check(&gpu, Sizes { rank, ..sizes }, route);
    }
}

#[test]
fn real_sizes_fit_the_gpu_with_the_least_shared_memory() -> Result<()> {
    use model::Kind::{Channels, Latent, Mamba};
    let stream = &Emulator::smallest_and_idle();
    let mixers = &[Gated(8, 1, 256), Delta(1, 2, 128, 128), Channels(2, 128), Mamba(2, 128, 1, 256)];
    let wide = |dtype| Sizes { rank: 16, ..Sizes::new(dtype, 16384, &[Swiglu(16)]) };
    let latent = Sizes::new(BF16, 32, &[Latent(32, 512, 16, 64)]);
    for sizes in [Sizes::new(BF16, 32, mixers), Sizes::new(F32, 32, mixers), wide(BF16), wide(F32), latent] {
        for rows in [1, 8, 70] {
            Case { prefills: &[&[[0, 0, 3]]], ..step(&vec![3; rows]) }.run(stream, sizes, None)?;
        }
    }
    Ok(())
}
