//! The kernels that choose tokens against the CPU route, which draws with the same variates.

use fastrand::Rng;
use sennit::DType::{self, BF16, F16, F32, F64};
use sennit::ops::sample::{SampleInputs, SampleOptions, SampleOutputs, SamplePlan};
use sennit::{Result, Stream, Tensor};
use sennit_emulator::Emulator;
use sennit_emulator::array::Array;

/// A row's temperature, top-k, top-p, min-p, repetition penalty and presence penalty.
type Row = (f32, i32, f32, f32, f32, f32);

const ROWS: [Row; 9] = [
    (0.0, 0, 1.0, 0.0, 1.0, 0.0),
    (0.0, 0, 1.0, 0.0, 1.5, 0.5),
    (1.0, 0, 1.0, 0.0, 1.0, 0.0),
    (0.7, 3, 1.0, 0.0, 1.0, 0.0),
    (3.0, 40, 0.6, 0.0, 1.3, 0.0),
    (1.5, 0, 0.1, 0.0, 1.0, 0.2),
    (2.0, 0, 0.9, 0.3, 1.0, 0.0),
    (1.0, 0, 0.0, 0.0, 1.0, 0.0),
    (9.0, 900, 1.0, 0.0, 1.0, 0.0),
];

/// The tokens, their log-probabilities and what is seen. Odd rows have bans, and slots count down to padding.
fn run(stream: &Stream, logits: &Array, rows: &[Row], reports: bool) -> Result<(Vec<i32>, Vec<f32>, Vec<u8>)> {
    let (count, vocabulary) = (rows.len() + 1, logits.values.len() / (rows.len() + 1));
    let rows: Vec<Row> = rows.iter().chain(&ROWS[..1]).copied().collect();
    let floats = |pick: fn(&Row) -> f32| Tensor::from_slice(stream, &Vec::from_iter(rows.iter().map(pick)), &[count]);
    let integers =
        |pick: &dyn Fn(i64) -> i64| Tensor::from_slice(stream, &Vec::from_iter((0..count as i64).map(pick)), &[count]);
    let floats = [floats(|r| r.0)?, floats(|r| r.2)?, floats(|r| r.3)?, floats(|r| r.4)?, floats(|r| r.5)?];
    let (top_k, seeds) = (integers(&|i| rows[i as usize].1.into())?, integers(&|i| i - vocabulary as i64)?);
    let (positions, slots) = (integers(&|i| 7 - i % 2)?, integers(&|i| count as i64 - 2 - i)?);
    let (banned, until) = (integers(&|i| 2 * i - 1)?, integers(&|_| 7)?);
    let marks = Vec::from_iter((0..count * vocabulary).map(|i| (i % 7 % 3) as u8));
    let (logits, mut seen) = (logits.upload(stream)?, Tensor::from_slice(stream, &marks, &[count, vocabulary])?);

    let (mut i, mut options) = (SampleInputs::new(logits.view()), SampleOptions::default());
    [i.temperature, i.top_p, i.min_p, i.repetition_penalty, i.presence_penalty] =
        floats.each_ref().map(|x| Some(x.view()));
    [i.top_k, i.seeds, i.positions, i.slots, i.banned, i.banned_until] =
        [&top_k, &seeds, &positions, &slots, &banned, &until].map(|x| Some(x.view()));
    options.reports = reports;
    let plan = SamplePlan::new(stream, &i, &options)?;
    let (mut tokens, mut log_probs) =
        (Tensor::empty(stream, plan.spec("tokens")?)?, Tensor::empty(stream, plan.spec("log_probs")?)?);
    let mut outputs = SampleOutputs::new(tokens.view_mut());
    (outputs.log_probs, outputs.seen) = (Some(log_probs.view_mut()), Some(seen.view_mut()));
    plan.run(&mut outputs, None)?;
    Ok((tokens.to_vec()?, log_probs.to_vec()?, seen.to_vec()?))
}

fn assert_same(logits: &Array, rows: &[Row]) -> Result<Vec<i32>> {
    let (want, got) = (run(&Stream::cpu(), logits, rows, false)?, run(&Emulator::h100(3), logits, rows, false)?);
    assert_eq!(got.0, want.0);
    assert!(got.1.iter().zip(&want.1).all(|(a, b)| (a - b).abs() < 1e-5 || a.is_nan() && b.is_nan()), "{:?}", got.1);
    assert!(got.2 == want.2);
    Ok(got.0)
}

fn logits(dtype: DType, rows: usize, vocabulary: usize, mean: f32) -> Array {
    Array::normal(&mut Rng::with_seed(vocabulary as u64), dtype, &[rows + 1, vocabulary], mean, 2.0)
}

#[test]
fn every_filter_gives_the_cpus_token() -> Result<()> {
    for (dtype, vocabulary, mean) in
        [(BF16, 1, 0.0), (BF16, 12_000, -40.0), (F16, 1003, 0.0), (F32, 2056, 9.0), (F64, 30, 0.0)]
    {
        assert_same(&logits(dtype, ROWS.len(), vocabulary, mean), &ROWS)?;
    }
    Ok(())
}

#[test]
fn ties_and_masked_segments_give_the_cpus_token() -> Result<()> {
    let mut logits = logits(BF16, ROWS.len(), 1000, 0.0);
    for (i, logit) in logits.values.iter_mut().enumerate() {
        *logit = if (200..600).contains(&(i % 1000)) { f32::NEG_INFINITY } else { logit.round().min(0.0) };
    }
    assert_same(&logits, &ROWS).map(drop)
}

#[test]
fn a_row_may_have_more_segments_than_a_block_has_threads() -> Result<()> {
    let mut logits = logits(BF16, 1, 270_000, 0.0);
    logits.values[269_990] = 60.0;
    assert_eq!(assert_same(&logits, &ROWS[4..5])?, [269_990, 0]);
    Ok(())
}

#[test]
fn a_row_at_fault_gives_the_cpus_error_or_no_token() -> Result<()> {
    let (usual, all) = (ROWS[2], 300..600);
    for (place, value, row) in [
        (301..302, f32::NAN, usual),
        (301..302, f32::INFINITY, ROWS[0]),
        (all, f32::NEG_INFINITY, usual),
        (0..0, 0.0, (-1.0, 0, 1.0, 0.0, 1.0, 0.0)),
        (0..0, 0.0, (1.0, 0, 1.5, 0.0, 1.0, 0.0)),
        (0..0, 0.0, (1.0, 0, 1.0, f32::NAN, 1.0, 0.0)),
        (0..0, 0.0, (1.0, 0, 1.0, 0.0, 0.0, 0.0)),
        (0..0, 0.0, (1.0, 0, 1.0, 0.0, 1.0, f32::INFINITY)),
    ] {
        let (mut logits, rows) = (logits(F32, 2, 300, 0.0), [usual, row]);
        logits.values[place].fill(value);
        assert_eq!(assert_same(&logits, &rows)?[1], -1);
        let [want, got] =
            [Stream::cpu(), Emulator::h100(0)].map(|on| run(&on, &logits, &rows, true).unwrap_err().to_string());
        assert!(got.ends_with(&want), "{got}");
    }
    Ok(())
}
