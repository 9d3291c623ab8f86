//! A fault that only a kernel can see reaches the host, once, in the words of the CPU route.

use sennit::ops::layer::packing::{PackingInputs, PackingOptions, PackingOutputs, PackingPlan};
use sennit::ops::layer::{ConvOptions, ConvUpdateInputs, ConvUpdateOutputs, ConvUpdatePlan};
use sennit::{DType, Error, Graph, Result, Stream, Tensor};
use sennit_emulator::Emulator;

const CHANNELS: usize = 3;

/// A convolution's step with ones for inputs and weights, from states of zeros.
struct Step {
    x: Tensor,
    weight: Tensor,
    slots: Tensor,
    pool: Tensor,
    out: Tensor,
}

impl Step {
    fn new(stream: &Stream, slots: &[i64], pool: usize) -> Result<Self> {
        let ones = |rows: usize, columns| Tensor::from_slice(stream, &vec![1f32; rows * columns], &[rows, columns]);
        Ok(Self {
            x: ones(slots.len(), CHANNELS)?,
            weight: ones(CHANNELS, 2)?,
            slots: Tensor::from_slice(stream, slots, &[slots.len()])?,
            pool: Tensor::zeros(stream, DType::F32, &[pool, CHANNELS, 1])?,
            out: Tensor::zeros(stream, DType::F32, &[slots.len(), CHANNELS])?,
        })
    }

    fn run(&mut self, stream: &Stream) -> Result<()> {
        let mut inputs = ConvUpdateInputs::new(self.x.view(), self.weight.view());
        inputs.conv_state_indices = Some(self.slots.view());
        let mut outputs = ConvUpdateOutputs::new(self.pool.view_mut(), self.out.view_mut());
        ConvUpdatePlan::new(stream, &inputs, &ConvOptions::default())?.run(&mut outputs, None)
    }
}

fn rows_where(tensor: &Tensor, holds: fn(f32) -> bool) -> Result<Vec<usize>> {
    let values = tensor.to_vec::<f32>()?;
    Ok(values.chunks(CHANNELS).enumerate().filter(|(_, row)| row.iter().all(|&x| holds(x))).map(|(i, _)| i).collect())
}

#[test]
fn bad_slots_give_the_cpus_error_and_store_nothing() -> Result<()> {
    let many: Vec<i64> = (0..399).chain([270]).collect();
    let cases: [(&[i64], &[usize]); 4] =
        [(&[400], &[0]), (&[5, -1, 5, -1, 2], &[0, 2]), (&[1, 1 << 32 | 1], &[1]), (&many, &[270, 399])];
    for (slots, faulty) in cases {
        let (cpu, gpu) = (Stream::cpu(), Emulator::h100(0));
        let refusal = Step::new(&cpu, slots, 400)?.run(&cpu).unwrap_err();
        let mut step = Step::new(&gpu, slots, 400)?;
        step.run(&gpu)?;
        let expected = format!("in an earlier call of causal_conv1d_update on cuda:0, {refusal}");
        assert_eq!(gpu.synchronize(), Err(Error::Value(expected)));
        assert_eq!(rows_where(&step.out, f32::is_nan)?, faulty);
        let valid = slots.iter().enumerate().filter(|&(row, &slot)| slot >= 0 && !faulty.contains(&row));
        assert_eq!(rows_where(&step.pool, |x| x != 0.0)?, Vec::from_iter(valid.map(|(_, &slot)| slot as usize)));
    }
    Ok(())
}

#[test]
fn the_next_call_raises_a_fault_in_place_of_running() -> Result<()> {
    let gpu = Emulator::h100(0);
    let (mut bad, mut good) = (Step::new(&gpu, &[1], 1)?, Step::new(&gpu, &[0], 1)?);
    bad.run(&gpu)?;
    assert!(matches!(good.run(&gpu), Err(Error::Value(_))));
    assert_eq!(good.pool.to_vec::<f32>()?, [0.0; CHANNELS]);
    good.run(&gpu)?;
    assert_eq!(good.pool.to_vec::<f32>()?, [1.0; CHANNELS]);
    bad.run(&gpu)?;
    assert!(matches!(bad.out.to_vec::<f32>(), Err(Error::Value(_))));
    Ok(())
}

#[test]
fn every_replay_reports_though_the_first_call_was_captured() -> Result<()> {
    let gpu = Emulator::h100(0);
    let mut step = Step::new(&gpu, &[1], 1)?;
    // SAFETY: the step outlives the graph, and nothing else uses it.
    let graph = unsafe { Graph::capture(&gpu, |recording| step.run(recording)) }?;
    gpu.synchronize()?;
    graph.launch()?;
    assert!(matches!(graph.launch(), Err(Error::Value(_))));
    graph.launch()?;
    assert!(matches!(gpu.synchronize(), Err(Error::Value(_))));
    gpu.synchronize()
}

/// The offsets and the ids in one list, the verdict, and what a kernel reported.
fn pack(stream: &Stream, given: &[i64], rows: usize) -> Result<(Vec<i32>, f32, Result<()>)> {
    let (given, mut options) = (Tensor::from_slice(stream, given, &[given.len()])?, PackingOptions::default());
    (options.rows, options.length) = (rows, 600 / rows);
    let plan = PackingPlan::new(stream, &PackingInputs::new(given.view()), &options)?;
    let empty = |name| Tensor::empty(stream, plan.spec(name)?);
    let (mut offsets, mut ids, mut verdict) = (empty("offsets")?, empty("ids")?, empty("verdict")?);
    plan.run(&mut PackingOutputs::new(offsets.view_mut(), ids.view_mut(), verdict.view_mut()), None)?;
    let reported = stream.synchronize();
    Ok(([offsets.to_vec()?, ids.to_vec()?].concat(), verdict.to_vec()?[0], reported))
}

#[test]
fn a_layers_offsets_are_judged_as_on_the_cpu() -> Result<()> {
    let (cpu, gpu) = (Stream::cpu(), Emulator::h100_with(2, 0));
    let many = Vec::from_iter((0..=300).map(|i| 2 * i));
    for (given, rows) in [(&[0, 0, 7, 7, 590][..], 1), (&[0], 1), (&many, 2)] {
        assert_eq!(pack(&gpu, given, rows)?, pack(&cpu, given, rows)?);
    }
    for given in [&[0, 300][..], &[1, 600], &[0, 9, 8, 600], &[0, 1 << 32 | 600]] {
        let (refusal, (_, verdict, reported)) = (pack(&cpu, given, 2).unwrap_err(), pack(&gpu, given, 2)?);
        assert!(verdict.is_nan() && reported.is_err_and(|fault| fault.to_string().ends_with(&refusal.to_string())));
    }
    Ok(())
}
