//! What only a batch invariant stream runs: the ordered product, and the scans' own ways.

use fastrand::Rng;
use sennit::DType::{self, BF16, F16, F32};
use sennit::Route::{self, Cpu, Hopper, Portable};
use sennit::ops::delta_rule;
use sennit::ops::experts::{LinearInputs, LinearOptions, LinearPlan};
use sennit::{Result, Stream};
use sennit_emulator::Emulator;
use sennit_emulator::array::{Array, Results, download, view};
use sennit_emulator::kda;
use sennit_emulator::ssd::{Batch, Case, Data, Pass, Rates};

use crate::layer::check;

/// `dtypes` are those of x and the weight, and the sizes are T, N, K and R.
fn linear(stream: &Stream, route: Route, dtypes: [DType; 2], sizes: [usize; 4], extras: bool) -> Result<Results> {
    let ([tokens, rows, columns, rank], rng) = (sizes, &mut Rng::with_seed(0));
    let mut normal = |dtype, shape: &[usize]| Array::normal(rng, dtype, shape, 0.0, 1.0).upload(stream);
    let (x, weight) = (normal(dtypes[0], &[tokens, columns])?, normal(dtypes[1], &[rows, columns])?);
    let [low, adapter] = [tokens, rows].map(|count| (rank > 0).then(|| normal(dtypes[0], &[count, rank])));
    let (low, adapter) = (low.transpose()?, adapter.transpose()?);
    let bias = extras.then(|| normal(BF16, &[rows])).transpose()?;
    let (mut inputs, mut options) = (LinearInputs::new(x.view(), weight.view()), LinearOptions::default());
    (inputs.bias, inputs.low, inputs.adapter) = (view(&bias), view(&low), view(&adapter));
    (options.wide, options.route) = (extras, stream.properties().map(|_| route));
    let [out] = LinearPlan::new(stream, &inputs, &options)?.results(["out"])?;
    download([("out", Some(out))])
}

#[test]
fn the_product_matches_the_cpu() {
    for (route, dtypes, sizes, extras) in [
        (Hopper, [BF16; 2], [131, 264, 72, 16], false),
        (Hopper, [BF16; 2], [1, 8, 136, 0], false),
        (Hopper, [BF16; 2], [3, 1, 24, 8], true),
        (Portable, [BF16; 2], [130, 131, 72, 16], false),
        (Portable, [F16; 2], [5, 9, 200, 0], true),
        (Portable, [F32; 2], [9, 130, 19, 3], true),
        (Hopper, [BF16, F32], [4, 8, 16, 0], true),
        (Hopper, [BF16; 2], [2, 8, 0, 0], true),
    ] {
        check(2, |stream| linear(stream, route, dtypes, sizes, extras));
    }
}

fn scan(pass: Pass, batch: Batch) -> Case {
    let small = Case { group: 1, head_size: 8, state_size: 64, multiprocessors: 1, ..Case::default() };
    Case { pass, batch, rates: Rates::SLOW, batch_invariant: true, ..small }
}

#[test]
fn aligned_chunks_match_the_recurrence() {
    for route in [Portable, Hopper] {
        scan(Pass::Training, Batch::Packed(&[&[3, 130, 1, 6], &[77, 63]])).check(route);
        scan(Pass::VarlenStates, Batch::Packed(&[&[0, 37, 0, 95, 11]])).check(route);
        scan(Pass::EveryState, Batch::Chunked(&[&[41], &[64, 0, 30], &[0, 9]], 4)).check(route);
    }
}

#[test]
fn what_comes_before_a_sequence_changes_none_of_its_bits() {
    for route in [Cpu, Portable, Hopper] {
        let case = Case { initial_states: false, ..scan(Pass::Forward, Batch::Packed(&[&[37, 100], &[100, 37]])) };
        let mut data = Data::draw(&case);
        for array in [&mut data.x, &mut data.dt, &mut data.b, &mut data.c] {
            let width = array.values.len() / 274;
            array.values.copy_within(37 * width..137 * width, 137 * width);
        }
        let out = &case.run(route, &data)[0].1.values;
        assert_eq!(out[37 * 8..137 * 8], out[137 * 8..237 * 8], "{route}");
    }
}

#[test]
fn a_given_beta_above_one_is_a_fault_that_spoils_its_head() -> Result<()> {
    let stream = Emulator::h100(0).batch_invariant(true);
    let rows = Array::new(F32, &[1, 3, 2, 8], |_| 0.25).upload(&stream)?;
    let beta = Array::new(F32, &[1, 3, 2], |i| if i == 3 { 1.5 } else { 1.0 }).upload(&stream)?;
    let inputs = delta_rule::Inputs::new(rows.view(), rows.view(), rows.view(), None, Some(beta.view()));
    let o = delta_rule::forward(&stream, &inputs, &delta_rule::Options::default())?.o;
    assert!(stream.synchronize().unwrap_err().to_string().contains("beta has a value above 1"));
    assert!(o.to_vec::<f32>()?.iter().enumerate().all(|(i, x)| x.is_nan() == (i / 8 % 2 == 1)));
    Ok(())
}

#[test]
fn reflections_take_the_precise_kernels_in_all_but_empty_sequences() {
    let case =
        kda::Case { batch: kda::Batch::Packed(&[0, 70, 0, 3], 0), batch_invariant: true, ..kda::Case::default() };
    for route in [Portable, Hopper] {
        kda::Case { allow_neg_eigval: true, ..case }.check(route);
    }
}

#[test]
fn a_long_sequence_is_cut_for_its_tape_and_whole_for_its_results() {
    let batch = kda::Batch::Dense(1, 1030);
    let case = kda::Case { batch, scalar_gate: true, batch_invariant: true, ..kda::Case::default() };
    let (data, untaped) = (kda::Data::draw(&case), kda::Case { pass: kda::Pass::Forward, ..case });
    case.check_on(Hopper, &data);
    assert_eq!(case.results(Hopper, &data)[0].1.values, untaped.results(Hopper, &data)[0].1.values);
}
