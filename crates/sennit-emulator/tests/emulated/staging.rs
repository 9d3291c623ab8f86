//! Whatever a GPU route cannot take is copied by `tensor_copy`, and the results do not show it.

use sennit::ops::delta_rule::{
    ChunkPlan, ForwardOutputs, GradientOutputs, Inputs, Options, OutputGradients, RecurrentOutputs, RecurrentPlan,
};
use sennit::{DType, Result, Stream, Tensor, TensorSpec, View, ViewMut, bf16, f16};
use sennit_emulator::Emulator;

/// Fills the bytes between elements. In every float dtype it is NaN.
const GAP: u8 = 0xff;

#[derive(Debug, Clone, Copy)]
enum Layout {
    Dense,
    /// Rows with this many spare elements before each.
    Padded(usize),
    ColumnMajor,
    Reversed,
    /// Dense, from an odd address.
    Misaligned,
}

/// A tensor that lies somewhere in a buffer of bytes.
struct Placed {
    buffer: Tensor,
    spec: TensorSpec,
    strides: Vec<i64>,
    /// The first byte of each element, in row-major order.
    places: Vec<usize>,
}

impl Placed {
    fn new(stream: &Stream, layout: Layout, spec: TensorSpec, value: impl Fn(usize) -> f32) -> Result<Self> {
        let (shape, size) = (spec.shape(), spec.dtype().size());
        let mut order: Vec<_> = (0..shape.len()).rev().collect();
        if let Layout::ColumnMajor = layout {
            order.reverse();
        }
        let padding = if let Layout::Padded(padding) = layout { padding } else { 0 };
        let (mut strides, mut span) = (vec![0; shape.len()], 1);
        for (nth, dimension) in order.into_iter().enumerate() {
            strides[dimension] = span as i64;
            span *= shape[dimension] + if nth == 0 { padding } else { 0 };
        }
        let mut first = padding * size + usize::from(matches!(layout, Layout::Misaligned));
        if let Layout::Reversed = layout {
            strides.iter_mut().for_each(|stride| *stride = -*stride);
            first = (span - 1) * size;
        }
        let places = shape.iter().zip(&strides).fold(vec![first], |places, (&count, &stride)| {
            let step = move |place: usize, i| (place as i64 + i as i64 * stride * size as i64) as usize;
            places.into_iter().flat_map(|place| (0..count).map(move |i| step(place, i))).collect()
        });
        let mut bytes = vec![GAP; span * size + 1];
        for (i, &place) in places.iter().enumerate() {
            bytes[place..place + size].copy_from_slice(&encode(spec.dtype(), value(i)));
        }
        Ok(Self { buffer: Tensor::from_slice(stream, &bytes, &[bytes.len()])?, spec, strides, places })
    }

    fn view(&self) -> View<'_> {
        let (device, ptr) = (self.buffer.device(), self.buffer.ptr().add_bytes(self.places[0]));
        // SAFETY: every place is in the buffer, which is borrowed.
        unsafe { View::from_raw(device, ptr, self.spec.dtype(), self.spec.shape(), Some(&self.strides)) }.unwrap()
    }

    fn view_mut(&mut self) -> ViewMut<'_> {
        let (device, ptr) = (self.buffer.device(), self.buffer.ptr().add_bytes(self.places[0]));
        // SAFETY: every place is in the buffer, which is borrowed exclusively.
        unsafe { ViewMut::from_raw(device, ptr, self.spec.dtype(), self.spec.shape(), Some(&self.strides)) }.unwrap()
    }

    /// The elements. Each must have been written, and no gap.
    fn read(&self) -> Result<Vec<f32>> {
        let mut bytes = self.buffer.to_vec::<u8>()?;
        let take = |&place: &usize| {
            let element = &mut bytes[place..place + self.spec.dtype().size()];
            let value = decode(self.spec.dtype(), element);
            element.fill(GAP);
            value
        };
        let values: Vec<_> = self.places.iter().map(take).collect();
        assert!(values.iter().all(|value| value.is_finite()) && bytes.iter().all(|&byte| byte == GAP));
        Ok(values)
    }
}

fn encode(dtype: DType, value: f32) -> Vec<u8> {
    match dtype {
        DType::F16 => f16::from_f32(value).to_ne_bytes().into(),
        DType::BF16 => bf16::from_f32(value).to_ne_bytes().into(),
        DType::F64 => f64::from(value).to_ne_bytes().into(),
        DType::I32 => (value as i32).to_ne_bytes().into(),
        DType::I64 => (value as i64).to_ne_bytes().into(),
        _ => value.to_ne_bytes().into(),
    }
}

fn decode(dtype: DType, bytes: &[u8]) -> f32 {
    match dtype {
        DType::F16 => f16::from_ne_bytes(bytes.try_into().unwrap()).to_f32(),
        DType::BF16 => bf16::from_ne_bytes(bytes.try_into().unwrap()).to_f32(),
        DType::F64 => f64::from_ne_bytes(bytes.try_into().unwrap()) as f32,
        _ => f32::from_ne_bytes(bytes.try_into().unwrap()),
    }
}

/// Of q, k, v, g, beta, A_log, dt_bias, the initial state and the offsets.
type DTypes = [DType; 9];

const PLAIN: DTypes = {
    use DType::*;
    [BF16, BF16, BF16, F32, BF16, F32, F32, F32, I32]
};
const MIXED: DTypes = {
    use DType::*;
    [F16, BF16, F32, F64, F64, BF16, F16, BF16, I64]
};
const SHAPES: [&[usize]; 8] =
    [&[1, 9, 2, 8], &[1, 9, 2, 8], &[1, 9, 2, 16], &[1, 9, 2, 8], &[1, 9, 2], &[2], &[2, 8], &[2, 2, 16, 8]];

/// Every result of every pass, with each tensor that is read or written in one layout.
fn run(stream: &Stream, layout: Layout, dtypes: DTypes, with_gates: bool) -> Result<Vec<Vec<f32>>> {
    let waves = |spec, phase: usize| Placed::new(stream, layout, spec, |i| (1.7 * i as f32 + phase as f32).sin());
    let blank = |spec| Placed::new(stream, layout, spec, |_| f32::NAN);
    let tensors = (0..8).map(|i| waves(TensorSpec::new(dtypes[i], SHAPES[i])?, i)).collect::<Result<Vec<_>>>()?;
    let offsets = Placed::new(stream, layout, TensorSpec::new(dtypes[8], &[3])?, |i| [0.0, 4.0, 9.0][i])?;
    let [q, k, v, g, beta, a_log, dt_bias, state] = std::array::from_fn(|i| tensors[i].view());
    let mut inputs = Inputs::new(q, k, v, with_gates.then_some(g), with_gates.then_some(beta));
    (inputs.a_log, inputs.dt_bias) = (Some(a_log), Some(dt_bias));
    (inputs.initial_state, inputs.cu_seqlens) = (Some(state), Some(offsets.view()));
    let mut options = Options::fused(Some(-5.0));
    options.state_v_first = true;

    let plan = ChunkPlan::new(stream, &inputs, &options)?;
    let (mut o, mut final_state) = (blank(plan.o_spec())?, blank(plan.final_state_spec())?);
    let (mut beta_active, mut tape) = (blank(plan.beta_active_spec())?, Tensor::empty(stream, plan.tape_spec())?);
    let mut outputs = ForwardOutputs::new(o.view_mut());
    outputs.final_state = Some(final_state.view_mut());
    (outputs.beta_active, outputs.tape) = (Some(beta_active.view_mut()), Some(tape.view_mut()));
    plan.forward(&mut outputs, None)?;

    let mut results = tensors.iter().map(|tensor| blank(tensor.spec)).collect::<Result<Vec<_>>>()?;
    let (mut wanted, mut views) = (GradientOutputs::default(), results.iter_mut().map(Placed::view_mut));
    (wanted.q, wanted.k, wanted.v) = (views.next(), views.next(), views.next());
    (wanted.g, wanted.beta) = (views.next().filter(|_| with_gates), views.next().filter(|_| with_gates));
    (wanted.a_log, wanted.dt_bias, wanted.initial_state) = (views.next(), views.next(), views.next());
    let (d_o, d_state) = (waves(o.spec, 8)?, waves(final_state.spec, 9)?);
    let incoming = OutputGradients::new(with_gates.then(|| d_o.view()), d_state.view());
    // SAFETY: this plan just wrote the tape.
    unsafe { plan.backward(tape.view(), &incoming, &mut wanted, None) }?;
    if !with_gates {
        results.drain(3..5);
    }

    let mut states = blank(plan.intermediate_states_spec(None)?)?;
    let mut outputs = ForwardOutputs::new(o.view_mut());
    outputs.intermediate_states = Some(states.view_mut());
    plan.forward(&mut outputs, None)?;

    let plan = RecurrentPlan::new(stream, &inputs, &options)?;
    let (mut stepped, mut last) = (blank(plan.o_spec())?, blank(plan.final_state_spec())?);
    let mut outputs = RecurrentOutputs::new(stepped.view_mut());
    outputs.final_state = Some(last.view_mut());
    plan.run(&mut outputs, None)?;

    results.iter().chain(&[o, final_state, beta_active, states, stepped, last]).map(Placed::read).collect()
}

#[track_caller]
fn assert_close(got: &[Vec<f32>], want: &[Vec<f32>], limit: f32) {
    for (index, (got, want)) in got.iter().zip(want).enumerate() {
        let miss: f32 = got.iter().zip(want).map(|(a, b)| (a - b).powi(2)).sum();
        let size: f32 = want.iter().map(|b| b * b).sum();
        assert!(miss.sqrt() <= limit * size.sqrt(), "result {index} is off by {}", (miss / size).sqrt());
    }
}

#[test]
fn every_layout_gives_the_dense_results() -> Result<()> {
    for dtypes in [PLAIN, MIXED] {
        let want = run(&Emulator::h100(0), Layout::Dense, dtypes, true)?;
        for layout in [Layout::Padded(1), Layout::Padded(8), Layout::ColumnMajor, Layout::Reversed, Layout::Misaligned]
        {
            let got = run(&Emulator::h100(0), layout, dtypes, true)?;
            // Decode takes states in any strides, and sums in an order that follows them.
            let chunked = want.len() - 2;
            assert_eq!(got[..chunked], want[..chunked], "{layout:?} {dtypes:?}");
            assert_close(&got[chunked..], &want[chunked..], 1e-3);
        }
    }
    Ok(())
}

#[test]
fn mixed_dtypes_and_missing_tensors_match_the_cpu() -> Result<()> {
    for (dtypes, with_gates) in [(MIXED, true), (PLAIN, false)] {
        let [got, want] =
            [Emulator::h100(0), Stream::cpu()].map(|stream| run(&stream, Layout::Padded(1), dtypes, with_gates));
        assert_close(&got?, &want?, 7e-3);
    }
    Ok(())
}

#[test]
fn a_clone_keeps_every_bit() -> Result<()> {
    // Every pattern of 16 bits, so NaNs of all kinds, and then an odd byte.
    let bytes: Vec<u8> = (0..=u16::MAX).flat_map(u16::to_le_bytes).chain([GAP]).collect();
    for stream in [Emulator::h100(0), Stream::cpu()] {
        assert!(Tensor::from_slice(&stream, &bytes, &[bytes.len()])?.try_clone()?.to_vec::<u8>()? == bytes);
    }
    Ok(())
}
