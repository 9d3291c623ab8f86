//! The kernels of the convolution and the norm against the CPU route.

use fastrand::Rng;
use sennit::DType::{self, BF16, F16, F32, F64, I32, I64};
use sennit::ops::layer::{
    ConvGradients, ConvInputs, ConvOptions, ConvOutputGradients, ConvOutputs, ConvPlan, ConvUpdateInputs,
    ConvUpdateOutputs, ConvUpdatePlan, NormGradients, NormInputs, NormOptions, NormPlan,
};
use sennit::{DeviceProperties, Result, Stream, Tensor, TensorSpec, ViewMut};
use sennit_emulator::array::{Array, Results, download, empty_like, view};
use sennit_emulator::{Emulator, compare};

/// A small GPU, so that each block walks several tiles or rows.
#[track_caller]
pub fn check(multiprocessors: usize, run: impl Fn(&Stream) -> Result<Results>) {
    check_on(&Emulator::h100_with(multiprocessors, 0), run);
}

#[track_caller]
fn check_on(gpu: &Stream, run: impl Fn(&Stream) -> Result<Results>) {
    let (got, want) = (run(gpu).unwrap(), run(&Stream::cpu()).unwrap());
    // Both round nearly the same fp32 values, so only a few 16-bit results differ, and in their last bit.
    let is_short = |name: &str| want.iter().any(|(own, array)| *own == name && array.dtype.size() == 2);
    let (table, passed) = compare::table(&got, &want, |name| if is_short(name) { 1e-3 } else { 3e-6 });
    println!("{table}");
    assert!(passed, "the kernels differ from the CPU route");
}

/// `[b, T, dim]` as `[b, dim, T]`.
fn transposed(tensor: &mut Tensor) -> ViewMut<'_> {
    let &[batch, tokens, dim] = tensor.shape() else { panic!("expected three dimensions") };
    let strides = [(tokens * dim) as i64, 1, dim as i64];
    // SAFETY: these are the tensor's own elements, each once, and the view borrows it.
    unsafe { ViewMut::from_raw(tensor.device(), tensor.ptr(), tensor.dtype(), &[batch, dim, tokens], Some(&strides)) }
        .unwrap()
}

fn indices(stream: &Stream, dtype: DType, shape: &[usize], values: Option<&[i32]>) -> Result<Option<Tensor>> {
    values.map(|values| Array::new(dtype, shape, |i| values[i % values.len()] as f32).upload(stream)).transpose()
}

#[derive(Clone, Copy)]
struct Conv {
    batch: usize,
    tokens: usize,
    dim: usize,
    width: usize,
    dtype: DType,
    weight_dtype: DType,
    /// The bias and the activation.
    options: bool,
    states: bool,
    /// They repeat. Tokens with a negative id hold NaN.
    ids: Option<&'static [i32]>,
}

const CONV: Conv = Conv {
    batch: 2,
    tokens: 37,
    dim: 24,
    width: 4,
    dtype: BF16,
    weight_dtype: F32,
    options: true,
    states: true,
    ids: None,
};

impl Conv {
    fn run(&self, stream: &Stream) -> Result<Results> {
        let (Self { batch, tokens, dim, width, dtype, .. }, mut rng) = (*self, Rng::with_seed(0));
        let mut of_tokens = || {
            let mut array = Array::normal(&mut rng, dtype, &[batch, tokens, dim], 0.0, 1.0);
            let is_padding = |token: usize| self.ids.is_some_and(|ids| ids[token % ids.len()] < 0);
            array
                .values
                .chunks_mut(dim)
                .enumerate()
                .filter(|(i, _)| is_padding(*i))
                .for_each(|(_, x)| x.fill(f32::NAN));
            array.upload(stream)
        };
        let (mut x, mut d_out) = (of_tokens()?, of_tokens()?);
        let mut normal = |wanted: bool, dtype, shape: &[usize]| {
            wanted.then(|| Array::normal(&mut rng, dtype, shape, 0.0, 0.5).upload(stream)).transpose()
        };
        let weight = normal(true, self.weight_dtype, &[dim, width])?.unwrap();
        let bias = normal(self.options, self.weight_dtype, &[dim])?;
        let initial = normal(self.states, dtype, &[batch, dim, width - 1])?;
        let d_final = normal(self.states, dtype, &[batch, dim, width - 1])?;
        let ids = indices(stream, if width == 4 { I32 } else { I64 }, &[batch, tokens], self.ids)?;
        let [mut out, mut dx, mut last, mut d_weight, mut d_bias, mut d_initial] = empty_like(
            stream,
            [Some(x.view()), Some(x.view()), view(&initial), Some(weight.view()), view(&bias), view(&initial)],
        )?;

        let (x, d_out, mut options) = (transposed(&mut x), transposed(&mut d_out), ConvOptions::default());
        let mut inputs = ConvInputs::new(x.view(), weight.view());
        (inputs.bias, inputs.seq_idx, inputs.initial_states) = (view(&bias), view(&ids), view(&initial));
        options.silu = self.options;
        let plan = ConvPlan::new(stream, &inputs, &options)?;
        let mut outputs = ConvOutputs::new(out.as_mut().map(transposed).unwrap());
        outputs.final_states = last.as_mut().map(Tensor::view_mut);
        plan.forward(&mut outputs, None)?;

        let (mut incoming, mut gradients) = (ConvOutputGradients::new(d_out.view()), ConvGradients::default());
        (incoming.final_states, gradients.x) = (view(&d_final), dx.as_mut().map(transposed));
        [gradients.weight, gradients.bias, gradients.initial_states] =
            [&mut d_weight, &mut d_bias, &mut d_initial].map(|tensor| tensor.as_mut().map(Tensor::view_mut));
        plan.backward(incoming, &mut gradients, None)?;
        let names = ["out", "final_states", "dx", "dweight", "dbias", "dinitial_states"];
        download(names.into_iter().zip([out, last, dx, d_weight, d_bias, d_initial]))
    }

    #[track_caller]
    fn check(self) {
        check(1, |stream| self.run(stream));
    }
}

#[test]
fn convolutions_take_every_dtype_and_width() {
    for (dtype, weight_dtype, dim) in [(BF16, BF16, 24), (F16, F16, 8), (F32, F32, 8), (BF16, F32, 5), (F64, F64, 3)] {
        (2..=4).for_each(|width| Conv { dtype, weight_dtype, dim, width, options: width != 3, ..CONV }.check());
    }
}

#[test]
fn convolutions_take_every_size() {
    for (batch, tokens, dim) in [(0, 5, 8), (2, 0, 8), (7, 1, 8), (2, 2, 8), (1, 17, 1032), (1, 33, 131), (1, 2100, 8)]
    {
        Conv { batch, tokens, dim, ..CONV }.check();
    }
    Conv { batch: 1, tokens: 70, ..CONV }.check();
}

#[test]
fn nan_stays_in_its_sequence() {
    let packed = Conv { ids: Some(&[0, 0, 0, 0, 0, -1, 0, 1, 2, 2, -1, -1, 3]), states: false, batch: 1, ..CONV };
    for case in [packed, Conv { width: 2, batch: 3, ..packed }, Conv { dtype: F32, ..packed }] {
        case.check();
    }
}

#[test]
fn updates_shift_or_wrap_their_states() {
    let (batch, dim) = (3, 1300);
    let forms = [(None, None), (Some(&[0, 7, -2][..]), Some(&[3, -1, 0][..]))];
    for (tokens, width, length, dtype) in
        [(1, 4, 4, BF16), (1, 4, 3, F32), (2, 3, 7, F16), (6, 2, 1, F64), (5, 4, 4, F32)]
    {
        for (seen, slots) in forms {
            check(1, |stream| {
                let mut rng = Rng::with_seed(0);
                let mut normal = |shape: &[usize]| Array::normal(&mut rng, dtype, shape, 0.0, 1.0).upload(stream);
                let (x, weight, bias) = (normal(&[batch, dim, tokens])?, normal(&[dim, width])?, normal(&[dim])?);
                let (mut state, mut out) = (normal(&[4, dim, length])?, Tensor::empty(stream, x.spec())?);
                let (seen, slots) = (indices(stream, I32, &[batch], seen)?, indices(stream, I64, &[batch], slots)?);
                let (mut inputs, mut options) =
                    (ConvUpdateInputs::new(x.view(), weight.view()), ConvOptions::default());
                (inputs.cache_seqlens, inputs.conv_state_indices) = (view(&seen), view(&slots));
                (inputs.bias, options.silu) = ((width == 4).then(|| bias.view()), width == 4);
                let plan = ConvUpdatePlan::new(stream, &inputs, &options)?;
                plan.run(&mut ConvUpdateOutputs::new(state.view_mut(), out.view_mut()), None)?;
                download([("out", Some(out)), ("state", Some(state))])
            });
        }
    }
}

#[derive(Clone, Copy)]
struct Norm {
    rows: usize,
    groups: usize,
    group_size: usize,
    dtype: DType,
    bias: bool,
    /// `norm_before_gate`, if there is a gate.
    gate: Option<bool>,
}

const NORM: Norm = Norm { rows: 5, groups: 3, group_size: 128, dtype: BF16, bias: true, gate: Some(true) };

impl Norm {
    fn run(&self, stream: &Stream) -> Result<Results> {
        let (channels, mut rng) = (self.groups * self.group_size, Rng::with_seed(0));
        let mut normal = |dtype, shape: &[usize]| Array::normal(&mut rng, dtype, shape, 0.3, 1.0).upload(stream);
        let shape = [self.rows, channels];
        let (x, d_out, weight) = (normal(self.dtype, &shape)?, normal(self.dtype, &shape)?, normal(F32, &[channels])?);
        let z = self.gate.map(|_| normal(self.dtype, &shape)).transpose()?;
        let bias = self.bias.then(|| normal(self.dtype, &[channels])).transpose()?;
        let (mut inputs, mut options) = (NormInputs::new(x.view(), weight.view()), NormOptions::default());
        (inputs.bias, inputs.z) = (view(&bias), view(&z));
        (options.group_size, options.norm_before_gate) = (Some(self.group_size), self.gate.unwrap_or(false));
        let plan = NormPlan::new(stream, &inputs, &options)?;
        let mut out = Tensor::empty(stream, plan.out_spec())?;
        plan.forward(&mut out.view_mut(), None)?;

        let mut results = empty_like(stream, [Some(inputs.x), Some(inputs.weight), inputs.bias, inputs.z])?;
        let mut gradients = NormGradients::default();
        [gradients.x, gradients.weight, gradients.bias, gradients.z] =
            results.each_mut().map(|tensor| tensor.as_mut().map(Tensor::view_mut));
        let bytes = plan.backward_workspace_bytes(d_out.view(), &gradients)?;
        let mut workspace = Tensor::empty(stream, TensorSpec::new(DType::U8, &[bytes])?)?;
        plan.backward(d_out.view(), &mut gradients, Some(workspace.view_mut()))?;
        download(["dx", "dweight", "dbias", "dz"].into_iter().zip(results).chain([("out", Some(out))]))
    }

    #[track_caller]
    fn check(self) {
        check(1, |stream| self.run(stream));
    }
}

#[test]
fn norms_take_every_dtype_and_gate() {
    Norm { gate: None, bias: false, ..NORM }.check();
    for dtype in [BF16, F16, F32] {
        for gate in [None, Some(true), Some(false)] {
            Norm { dtype, gate, bias: gate != Some(false), ..NORM }.check();
        }
    }
}

#[test]
fn a_gpu_that_cannot_overlap_kernels_adds_up_the_gradients_of_weights() {
    let mut properties = DeviceProperties::h100();
    properties.compute_capability = (8, 0);
    let gpu = Emulator::stream(properties, 0);
    check_on(&gpu, |stream| Norm { rows: 70, ..NORM }.run(stream));
    check_on(&gpu, |stream| CONV.run(stream));
}

#[test]
fn norms_take_every_size() {
    let in_pieces = [(0, 1, 8), (70, 3, 128), (2, 70, 136), (9, 2, 1048), (4, 1, 8192), (600, 1, 8)];
    for (rows, groups, group_size) in in_pieces.into_iter().chain([(3, 1, 8200), (70, 2, 75), (400, 1, 3)]) {
        Norm { rows, groups, group_size, ..NORM }.check();
    }
}
