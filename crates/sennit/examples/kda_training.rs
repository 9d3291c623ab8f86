//! One KDA training step without Python, on the first GPU or else on the CPU.
//!
//! The output is compared with a float64 recurrence, and each gradient with a finite difference of that recurrence.

use std::error::Error;

use sennit::ops::delta_rule::{self, Inputs, Options, OutputGradients};
use sennit::{DType, Device, Stream, Tensor, bf16};

const TOKENS: usize = 150;
const HEADS: usize = 2;
const SIZE: usize = 128;
const LOWER_BOUND: f64 = -5.0;
const ROWS: &[usize] = &[1, TOKENS, HEADS, SIZE];

/// Each input's name, shape and dtype, and the middle of the range that its values are drawn from.
const INPUTS: [(&str, &[usize], DType, f64); 8] = [
    ("q", ROWS, DType::BF16, 0.0),
    ("k", ROWS, DType::BF16, 0.0),
    ("v", ROWS, DType::BF16, 0.0),
    ("g", ROWS, DType::BF16, 0.0),
    ("beta", &[1, TOKENS, HEADS], DType::BF16, 0.0),
    ("A_log", &[HEADS], DType::F32, 0.0),
    ("dt_bias", &[HEADS, SIZE], DType::F32, -3.0),
    ("initial_state", &[1, HEADS, SIZE, SIZE], DType::F32, 0.0),
];

fn main() -> Result<(), Box<dyn Error>> {
    let stream = Stream::new(Device::Cuda(0)).unwrap_or_else(|error| {
        println!("running on the CPU: {error}");
        Stream::cpu()
    });
    let mut seed = 1;
    let values = INPUTS.map(|(_, shape, _, middle)| random(&mut seed, shape, middle));
    let d_o_values = random(&mut seed, ROWS, 0.0);
    let tensors =
        INPUTS.iter().zip(&values).map(|(&(_, shape, dtype, _), values)| upload(&stream, values, shape, dtype));
    let tensors = tensors.collect::<Result<Vec<_>, _>>()?;
    let d_o = upload(&stream, &d_o_values, ROWS, DType::BF16)?;

    let [q, k, v, g, beta, a_log, dt_bias, initial_state] = std::array::from_fn(|i| tensors[i].view());
    let mut inputs = Inputs::new(q, k, v, g, beta);
    inputs.a_log = Some(a_log);
    inputs.dt_bias = Some(dt_bias);
    inputs.initial_state = Some(initial_state);
    let options = Options::fused(Some(LOWER_BOUND as f32));

    let (forward, context) = delta_rule::training_forward(&stream, &inputs, &options)?;
    let gradients = delta_rule::training_backward(&context, &OutputGradients::new(d_o.view(), None))?;

    let tape = context.state_checkpoints().spec().bytes();
    println!("{} took the {} route, with a tape of {tape} bytes", stream.device(), context.route());
    let (o, exact) = (download(&forward.o)?, recurrence(&values));
    let miss: Vec<_> = o.iter().zip(&exact).map(|(a, b)| a - b).collect();
    report("o", (dot(&miss, &miss) / dot(&exact, &exact)).sqrt(), 7e-3)?;

    // A small step along a gradient must raise the loss, <o, do>, by the step times that gradient's length.
    let optional = [gradients.g, gradients.beta, gradients.a_log, gradients.dt_bias, gradients.initial_state];
    for (i, gradient) in [gradients.q, gradients.k, gradients.v].iter().chain(optional.iter().flatten()).enumerate() {
        let gradient = download(gradient)?;
        let length = dot(&gradient, &gradient).sqrt();
        let (mut moved, step) = (values.clone(), 1e-6);
        moved[i].iter_mut().zip(&gradient).for_each(|(value, slope)| *value += step * slope / length);
        let rise = dot(&recurrence(&moved), &d_o_values) - dot(&exact, &d_o_values);
        report(&format!("d{}", INPUTS[i].0), (rise / (step * length) - 1.0).abs(), 5e-2)?;
    }
    Ok(())
}

/// The definition, token by token. A head's state is [K, V].
fn recurrence([q, k, v, g, beta, a_log, dt_bias, initial_state]: &[Vec<f64>; 8]) -> Vec<f64> {
    let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
    let unit = |x: &[f64]| {
        let length = (dot(x, x) + 1e-6).sqrt();
        x.iter().map(|value| value / length).collect::<Vec<_>>()
    };
    let (mut states, mut o) = (initial_state.clone(), Vec::new());
    for (row, &beta) in beta.iter().enumerate() {
        let (head, at) = (row % HEADS, row * SIZE);
        let state = &mut states[head * SIZE * SIZE..][..SIZE * SIZE];
        let (q, k) = (unit(&q[at..][..SIZE]), unit(&k[at..][..SIZE]));
        for (i, channel) in state.chunks_mut(SIZE).enumerate() {
            let decay = (LOWER_BOUND * sigmoid(a_log[head].exp() * (g[at + i] + dt_bias[head * SIZE + i]))).exp();
            channel.iter_mut().for_each(|value| *value *= decay);
        }
        for j in 0..SIZE {
            let recalled: f64 = (0..SIZE).map(|i| state[i * SIZE + j] * k[i]).sum();
            let correction = sigmoid(beta) * (v[at + j] - recalled);
            (0..SIZE).for_each(|i| state[i * SIZE + j] += correction * k[i]);
            o.push((0..SIZE).map(|i| state[i * SIZE + j] * q[i]).sum::<f64>() / (SIZE as f64).sqrt());
        }
    }
    o
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn report(name: &str, error: f64, limit: f64) -> Result<(), String> {
    println!("{name:>15}: relative error {error:.1e}");
    if error <= limit { Ok(()) } else { Err(format!("{name} is over its limit of {limit:e}")) }
}

/// Values within 1 of `middle` that bf16 holds exactly.
fn random(seed: &mut u64, shape: &[usize], middle: f64) -> Vec<f64> {
    let next = |_| {
        *seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        bf16::from_f64(middle + (*seed >> 40) as f64 / f64::from(1 << 23) - 1.0).to_f64()
    };
    (0..shape.iter().product()).map(next).collect()
}

fn upload(stream: &Stream, values: &[f64], shape: &[usize], dtype: DType) -> sennit::Result<Tensor> {
    match dtype {
        DType::BF16 => {
            Tensor::from_slice(stream, &values.iter().map(|&x| bf16::from_f64(x)).collect::<Vec<_>>(), shape)
        }
        _ => Tensor::from_slice(stream, &values.iter().map(|&x| x as f32).collect::<Vec<_>>(), shape),
    }
}

fn download(tensor: &Tensor) -> sennit::Result<Vec<f64>> {
    Ok(match tensor.dtype() {
        DType::BF16 => tensor.to_vec::<bf16>()?.into_iter().map(f64::from).collect(),
        _ => tensor.to_vec::<f32>()?.into_iter().map(f64::from).collect(),
    })
}

#[test]
fn every_check_passes() {
    main().unwrap();
}
