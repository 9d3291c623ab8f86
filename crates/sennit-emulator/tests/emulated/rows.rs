//! The kernels of the stream's norm, the activations and the rotation against the CPU route.

use fastrand::Rng;
use sennit::DType::{self, BF16, F16, F32, F64};
use sennit::ops::layer::{
    self, Activation, DecayInputs, DecayOptions, DecayPlan, GluGradients, GluInputs, GluOptions, GluPlan,
    NormGradients, NormInputs, NormOptions, NormOutputGradients, NormPlan, RotaryInputs, RotaryOptions,
    RotaryOutputGradients,
};
use sennit::{Result, Stream, Tensor, View, ViewMut};
use sennit_emulator::array::{Array, download, empty_like, view};

use crate::layer::check;

fn draws(stream: &Stream) -> impl FnMut(DType, &[usize]) -> Result<Tensor> {
    let mut rng = Rng::with_seed(0);
    move |dtype, shape| Array::normal(&mut rng, dtype, shape, 0.3, 1.0).upload(stream)
}

/// The start of a tensor along every dimension, whose rows are therefore not evenly spaced.
fn corner<'a>(tensor: &'a Tensor, shape: &[usize]) -> View<'a> {
    // SAFETY: these are some of the tensor's own elements, and the view borrows it.
    unsafe { View::from_raw(tensor.device(), tensor.ptr(), tensor.dtype(), shape, Some(tensor.view().strides())) }
        .unwrap()
}

/// For a gradient that takes the place of what is read.
pub fn over(tensor: &Tensor) -> Option<ViewMut<'_>> {
    // SAFETY: the backwards allow this, and nothing else uses the tensor meanwhile.
    unsafe { ViewMut::from_raw(tensor.device(), tensor.ptr(), tensor.dtype(), tensor.shape(), None) }.ok()
}

/// The dtypes are those of x, the residual and the output.
fn check_stream(rows: usize, channels: usize, (dtype, residual, out): (DType, Option<DType>, DType), has_bias: bool) {
    check(2, |stream| {
        let (mut normal, shape) = (draws(stream), [rows, 2, channels]);
        let (x, weight) = (normal(dtype, &[rows, 3, channels])?, normal(F32, &[channels])?);
        let (residual, bias) = (residual.map(|dtype| normal(dtype, &shape)).transpose()?, normal(dtype, &[channels])?);
        let (mut inputs, mut options) = (NormInputs::new(corner(&x, &shape), weight.view()), NormOptions::default());
        (inputs.residual, inputs.bias) = (view(&residual), has_bias.then(|| bias.view()));
        (options.out_dtype, options.zero_centered) = (Some(out), !has_bias);
        let (out, sum) = layer::prenorm(stream, &inputs, &options)?;

        let (d_out, d_sum) = (normal(out.dtype(), &shape)?, normal(sum.dtype(), &shape)?);
        let mut incoming = NormOutputGradients::new(d_out.view());
        incoming.sum = Some(d_sum.view());
        let new = layer::norm_backward(stream, &inputs, &options, incoming)?;

        let [mut narrow] = empty_like(stream, [Some(out.view())])?;
        (inputs.x, inputs.residual) = (sum.view(), None);
        let mut to = NormGradients::default();
        (to.x, to.out, to.residual) = (over(&d_sum), over(&d_out), narrow.as_mut().map(Tensor::view_mut));
        NormPlan::new(stream, &inputs, &options)?.backward(incoming, &mut to, None)?;
        let dense =
            [("out", out), ("sum", sum), ("dx", new.x), ("dweight", new.weight), ("dsum", d_sum), ("again", d_out)];
        let optional = [("dbias", new.bias), ("dresidual", new.residual), ("narrow", narrow)];
        download(dense.map(|(name, tensor)| (name, Some(tensor))).into_iter().chain(optional))
    });
}

#[test]
fn the_streams_norm_takes_every_mix_of_dtypes() {
    let narrow = [(BF16, Some(BF16), BF16), (F16, Some(F16), F16), (BF16, None, BF16), (BF16, Some(F16), BF16)];
    let wide = [(BF16, Some(F32), BF16), (F32, None, BF16), (F32, Some(F32), F32), (F64, Some(BF16), F64)];
    for (i, dtypes) in narrow.into_iter().chain(wide).enumerate() {
        check_stream(5, 136, dtypes, i % 2 == 0);
    }
}

#[test]
fn the_streams_norm_takes_every_size() {
    for (rows, channels) in [(0, 8), (300, 8), (2, 24), (19, 1048), (6, 8192), (1, 8200), (9, 75)] {
        check_stream(rows, channels, (BF16, Some(BF16), BF16), false);
        check_stream(rows, channels, (BF16, Some(F32), BF16), true);
    }
}

#[test]
fn a_norm_without_a_sum_takes_every_size() {
    for shape in [[300, 8], [19, 1048], [3, 8192]] {
        check(1, |stream| {
            let mut normal = draws(stream);
            let (x, weight) = (normal(BF16, &shape)?, normal(BF16, &shape[1..])?);
            let out = layer::norm(stream, &NormInputs::new(x.view(), weight.view()), &NormOptions::default())?;
            download([("out", Some(out))])
        });
    }
}

#[test]
fn a_sigmoid_gate_takes_a_slice_and_works_in_place() {
    for size in [128, 75] {
        check(1, |stream| {
            let (mut normal, shape) = (draws(stream), [50, 3, size]);
            let (x, z, d_out) = (normal(BF16, &shape)?, normal(BF16, &[50, 4, size])?, normal(BF16, &shape)?);
            let weight = normal(BF16, &[size])?;
            let (mut inputs, mut options) = (NormInputs::new(x.view(), weight.view()), NormOptions::default());
            (inputs.z, options.sigmoid, options.zero_centered) = (Some(corner(&z, &shape)), true, true);
            let (out, dz) = (layer::norm(stream, &inputs, &options)?, normal(BF16, &shape)?);
            let mut to = NormGradients::default();
            (to.x, to.z, to.out) = (over(&x), over(&dz), over(&d_out));
            NormPlan::new(stream, &inputs, &options)?.backward(d_out.view(), &mut to, None)?;
            download([("out", out), ("dx", x), ("dz", dz), ("again", d_out)].map(|(name, each)| (name, Some(each))))
        });
    }
}

fn check_glu(activation: Activation, dtype: DType, shape: [usize; 3]) {
    check(1, |stream| {
        let mut normal = draws(stream);
        let (x, y, d_out) =
            (normal(dtype, &shape)?, normal(dtype, &shape.map(|size| size + 8))?, normal(dtype, &shape)?);
        let (mut inputs, mut options) = (GluInputs::new(x.view()), GluOptions::default());
        let is_gate = activation != Activation::SquaredRelu;
        (inputs.y, options.activation) = (is_gate.then(|| corner(&y, &shape)), activation);
        let (out, new) =
            (layer::glu(stream, &inputs, &options)?, layer::glu_backward(stream, &inputs, &options, d_out.view())?);
        if !is_gate {
            (inputs.x, options.activation) = (out.view(), Activation::AfterSquaredRelu);
        }
        let mut to = GluGradients::default();
        (to.x, to.out) = (over(&x), over(&d_out));
        GluPlan::new(stream, &inputs, &options)?.backward(d_out.view(), &mut to, None)?;
        download([
            ("out", Some(out)),
            ("dx", Some(new.x)),
            ("dy", new.y),
            ("in place", Some(x)),
            ("again", Some(d_out)),
        ])
    });
}

#[test]
fn activations_take_every_dtype_and_size() {
    for activation in [Activation::Silu, Activation::Sigmoid, Activation::SquaredRelu] {
        for dtype in [BF16, F16, F32, F64] {
            check_glu(activation, dtype, [3, 2, 136]);
        }
    }
    for shape in [[0, 2, 8], [2, 2, 0], [1, 1, 4104], [9, 3, 75]] {
        check_glu(Activation::Silu, BF16, shape);
    }
}

#[derive(Clone, Copy)]
struct Rotation {
    tokens: usize,
    key_heads: usize,
    size: usize,
    width: usize,
    dtype: DType,
    angles: (DType, usize),
    /// Of q and of k.
    weights: [bool; 2],
}

const ROTATION: Rotation =
    Rotation { tokens: 5, key_heads: 1, size: 128, width: 32, dtype: BF16, angles: (BF16, 1), weights: [true; 2] };

impl Rotation {
    #[track_caller]
    fn check(self) {
        let Self { tokens, key_heads, size, width, dtype, angles: (angles, batch), weights } = self;
        check(2, |stream| {
            let (mut normal, q_shape, k_shape) = (draws(stream), [2, 3, tokens, size], [2, key_heads, tokens, size]);
            let (q, k) = (normal(dtype, &[2, 3, tokens, 2 * size])?, normal(dtype, &k_shape)?);
            let (cos, sin) = (normal(angles, &[batch, tokens, width])?, normal(angles, &[batch, tokens, width])?);
            let (q_weight, k_weight) = (normal(F32, &[size])?, normal(dtype, &[size])?);
            let (d_q, d_k) = (normal(dtype, &q_shape)?, normal(dtype, &k_shape)?);
            let mut inputs = RotaryInputs::new(corner(&q, &q_shape), k.view(), cos.view(), sin.view());
            (inputs.q_weight, inputs.k_weight) =
                (weights[0].then(|| q_weight.view()), weights[1].then(|| k_weight.view()));
            let mut options = RotaryOptions::default();
            (options.heads_first, options.zero_centered) = (true, weights[1]);
            let (q_out, k_out) = layer::rotary(stream, &inputs, &options)?;
            let d =
                layer::rotary_backward(stream, &inputs, &options, &RotaryOutputGradients::new(d_q.view(), d_k.view()))?;
            let dense = [("q", q_out), ("k", k_out), ("dq", d.q), ("dk", d.k)].map(|(name, each)| (name, Some(each)));
            download(dense.into_iter().chain([("dq_weight", d.q_weight), ("dk_weight", d.k_weight)]))
        });
    }
}

#[test]
fn rotations_take_every_dtype_with_and_without_norms() {
    for (dtype, angles) in [(BF16, (BF16, 2)), (BF16, (F64, 1)), (F16, (F32, 2)), (F32, (F16, 1))] {
        for weights in [[true; 2], [false; 2], [true, false]] {
            Rotation { dtype, angles, weights, ..ROTATION }.check();
        }
    }
}

#[test]
fn rotations_take_every_size() {
    for (size, width) in [(16, 16), (72, 48), (256, 64), (128, 0), (1048, 528), (24, 8), (75, 10), (300, 300)] {
        Rotation { size, width, ..ROTATION }.check();
    }
    for (tokens, key_heads) in [(0, 1), (3, 0), (2, 5), (150, 1)] {
        Rotation { tokens, key_heads, ..ROTATION }.check();
        Rotation { tokens, key_heads, size: 20, width: 6, ..ROTATION }.check();
    }
}

#[test]
fn the_gate_takes_every_dtype_and_size() {
    let sizes = [(BF16, [21, 2, 136]), (F16, [3, 1, 1032]), (F32, [5, 2, 8]), (F64, [5, 2, 8]), (BF16, [9, 3, 75])];
    for (i, (dtype, shape)) in sizes.into_iter().chain([(BF16, [0, 2, 8])]).enumerate() {
        check(1, |stream| {
            let mut normal = draws(stream);
            let (g, d_out) = (normal(dtype, &shape.map(|size| size + 8))?, normal(F32, &shape)?);
            let (a_log, dt_bias) = (normal(F32, &shape[2..])?, normal(dtype, &shape[2..])?);
            let (mut inputs, mut options) = (DecayInputs::new(corner(&g, &shape)), DecayOptions::default());
            (inputs.a_log, inputs.dt_bias) = ((i != 1).then(|| a_log.view()), (i != 2).then(|| dt_bias.view()));
            options.lower_bound = (i % 2 == 1).then_some(-5.0);
            let plan = DecayPlan::new(stream, &inputs, &options)?;
            let ([out], new) = (plan.results(["out"])?, plan.gradients(&d_out.view())?);
            download([("out", Some(out)), ("dg", Some(new.g)), ("da_log", new.a_log), ("ddt_bias", new.dt_bias)])
        });
    }
}
