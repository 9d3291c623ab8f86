//! The kernels of the routing and the experts against the CPU route.

use fastrand::Rng;
use sennit::DType::{self, BF16, F16, F32, F64, I32, I64};
use sennit::ops::experts::dense::{MlpDownBackwardPlan, MlpDownInputs, MlpOptions, MlpUpInputs, MlpUpPlan};
use sennit::ops::experts::{
    self, ExpertsIncoming, ExpertsInputs, ExpertsOptions, ExpertsPlan, RoutingIncoming, RoutingInputs, RoutingOptions,
    RoutingPlan,
};
use sennit::{Result, Route, Stream, Tensor};
use sennit_emulator::array::{Array, Results, download, view};
use sennit_emulator::{Emulator, compare};

use crate::layer::check;

#[derive(Clone, Copy)]
struct Case {
    dtype: DType,
    /// Tokens, K, E, H and I.
    sizes: [usize; 5],
    gated: bool,
    relu2: bool,
    /// The expert of each pair, by its number.
    choose: fn(usize) -> i64,
}

/// The first expert has two tiles of rows, the second none, and some pairs have no expert.
const RAGGED: Case = Case {
    dtype: BF16,
    sizes: [100, 2, 4, 136, 72],
    gated: true,
    relu2: false,
    choose: |pair| [0, 2, 0, 0, 0, 4, 0, 0, 3, 0][pair % 10],
};

impl Case {
    fn inputs(&self, stream: &Stream) -> Result<[Tensor; 6]> {
        let ([tokens, top_k, count, width, inner], rng) = (self.sizes, &mut Rng::with_seed(0));
        let mut normal = |shape: &[usize], spread| Array::normal(rng, self.dtype, shape, 0.0, spread).upload(stream);
        let index_dtype = if self.gated { I64 } else { I32 };
        Ok([
            normal(&[tokens, width], 1.0)?,
            normal(&[tokens, top_k], 1.0)?,
            normal(&[count, inner << usize::from(self.gated), width], (width as f32).powf(-0.5))?,
            normal(&[count, width, inner], (inner as f32).powf(-0.5))?,
            Array::new(index_dtype, &[tokens, top_k], |pair| (self.choose)(pair) as f32).upload(stream)?,
            normal(&[tokens, width], 1.0)?,
        ])
    }

    fn plan<'a>(&self, stream: &'a Stream, tensors: &'a [Tensor; 6], route: Route) -> Result<ExpertsPlan<'a>> {
        let [x, weights, up, down, index, _] = tensors.each_ref().map(Tensor::view);
        let mut options = ExpertsOptions::default();
        (options.gated, options.relu2, options.route) = (self.gated, self.relu2, Some(route));
        ExpertsPlan::new(stream, &ExpertsInputs::new(x, weights, up, down, index), &options)
    }

    fn run(&self, stream: &Stream, route: Route) -> Result<Results> {
        let tensors = self.inputs(stream)?;
        let plan = self.plan(stream, &tensors, route)?;
        let [out, projected] = plan.results(["out", "projected"])?;
        let d = plan.gradients(&ExpertsIncoming::new(projected.view(), tensors[5].view()))?;
        let names = ["out", "projected", "dx", "dweights", "dup", "ddown"];
        let results = [out, projected, d.hidden_states, d.top_k_weights, d.up_weight, d.down_weight];
        download(names.into_iter().zip(results.map(Some)))
    }

    /// A GPU rounds what lies between its products, and the CPU does not.
    #[track_caller]
    fn check(&self, route: Route) {
        let got = self.run(&Emulator::h100_with(2, 0), route).unwrap();
        let want = self.run(&Stream::cpu(), Route::Cpu).unwrap();
        let limit = match self.dtype {
            BF16 => 7e-3,
            F16 => 1e-3,
            _ => 3e-6,
        };
        let (table, passed) = compare::table(&got, &want, |_| limit);
        println!("{table}");
        assert!(passed, "the kernels differ from the CPU route");
    }
}

#[test]
fn both_routes_take_ragged_idle_and_absent_experts() {
    for route in [Route::Hopper, Route::Portable] {
        RAGGED.check(route);
        Case { dtype: F16, sizes: [20, 2, 4, 24, 264], gated: false, relu2: true, ..RAGGED }.check(route);
    }
}

#[test]
fn hopper_takes_several_tiles_of_columns() {
    Case { sizes: [9, 1, 2, 264, 264], choose: |pair| pair as i64 % 2, ..RAGGED }.check(Route::Hopper);
}

#[test]
fn any_dtype_and_width_has_a_route() {
    for (dtype, width) in [(F32, 131), (F64, 8), (BF16, 13)] {
        Case { dtype, sizes: [100, 2, 4, width, 5], ..RAGGED }.check(Route::Portable);
    }
}

#[test]
fn the_sort_takes_many_pairs_and_many_experts() -> Result<()> {
    // The first expert has more than one band of tiles, and the last lies past a block's threads.
    let case = Case { sizes: [1100, 2, 300, 8, 8], choose: |pair| if pair % 31 == 0 { 299 } else { 0 }, ..RAGGED };
    let out = |stream: &Stream, route| {
        let tensors = case.inputs(stream)?;
        download([("out", case.plan(stream, &tensors, route)?.results(["out"])?.into_iter().next())])
    };
    let (got, want) = (out(&Emulator::h100_with(1, 0), Route::Portable)?, out(&Stream::cpu(), Route::Cpu)?);
    let (table, passed) = compare::table(&got, &want, |_| 7e-3);
    assert!(passed, "{table}");
    Ok(())
}

#[test]
fn an_index_that_is_no_expert_gives_the_cpus_error_and_nan() -> Result<()> {
    let choices: [fn(usize) -> i64; 3] = [|i| [0, -1][i], |i| [0, 3][i], |i| [0, 1 << 32][i]];
    for choose in choices {
        let case = Case { sizes: [2, 1, 2, 8, 8], choose, ..RAGGED };
        let run = |stream: &Stream, route| case.plan(stream, &case.inputs(stream)?, route)?.results(["out"]);
        let (expected, gpu) = (run(&Stream::cpu(), Route::Cpu).unwrap_err().to_string(), Emulator::h100_with(1, 0));
        let [out] = run(&gpu, Route::Hopper)?;
        assert!(gpu.synchronize().unwrap_err().to_string().ends_with(&expected));
        assert!(Array::download(&out)?.values.iter().enumerate().all(|(i, x)| x.is_nan() == (i >= 8)));
    }
    Ok(())
}

#[test]
fn the_routing_chooses_and_weighs_as_the_cpu_does() {
    for (dtype, sigmoid, groups, normalize) in
        [(BF16, false, 1, true), (F32, false, 1, false), (F32, true, 5, true), (F16, true, 1, false)]
    {
        check(1, |stream| {
            let (rng, mut options) = (&mut Rng::with_seed(0), RoutingOptions::default());
            (options.top_k, options.sigmoid, options.normalize, options.scale) = (35, sigmoid, normalize, 2.5);
            (options.groups, options.top_groups) = (groups, groups.min(2));
            let mut normal = |dtype, shape: &[usize]| Array::normal(rng, dtype, shape, 0.0, 1.0).upload(stream);
            let (logits, d_weights) = (normal(dtype, &[5, 100])?, normal(dtype, &[5, 35])?);
            let bias = sigmoid.then(|| normal(F32, &[100])).transpose()?;
            let mut inputs = RoutingInputs::new(logits.view());
            inputs.bias = view(&bias);
            let (weights, index) = experts::routing(stream, &inputs, &options)?;
            let incoming = RoutingIncoming::new(index.view(), d_weights.view());
            let d_logits = RoutingPlan::new(stream, &inputs, &options)?.gradients(&incoming)?.logits;
            let (mut results, index) =
                (download([("weights", Some(weights)), ("dlogits", Some(d_logits))])?, index.to_vec::<i64>()?);
            results.push(("index", Array::new(F32, &[5, 35], |i| index[i] as f32)));
            Ok(results)
        });
    }
}

/// `[a, b]` side by side, for matrices of as many rows.
fn joined(a: &Array, b: &Array) -> Array {
    let (left, width) = (a.shape[1], a.shape[1] + b.shape[1]);
    let value = |i: usize| match (i / width, i % width) {
        (row, column) if column < left => a.values[row * left + column],
        (row, column) => b.values[row * b.shape[1] + column - left],
    };
    Array::new(a.dtype, &[a.shape[0], width], value)
}

/// One expert that takes every token is a dense MLP. An adapter is more columns of x and of the first weights.
#[test]
fn a_dense_mlp_with_adapters_is_one_wider_expert() -> Result<()> {
    for (dtype, gated, tokens, inner) in [(BF16, true, 131, 136), (F16, false, 9, 264)] {
        let (rng, gpu, cpu) = (&mut Rng::with_seed(0), Emulator::h100_with(1, 0), Stream::cpu());
        let mut normal = |rows, columns| Array::normal(rng, dtype, &[rows, columns], 0.0, 0.3);
        let [x, low, d_out, d_low] = [72, 8, 72, 8].map(|columns| normal(tokens, columns));
        let [gate, gate_adapter, up, up_adapter] = [72, 8, 72, 8].map(|columns| normal(inner, columns));
        let (down, adapter) = (normal(72, inner), normal(8, inner));

        let stacked = |parts: &[&Array]| {
            let values = Vec::from_iter(parts.iter().flat_map(|part| part.values.clone()));
            Array { dtype, shape: vec![1, values.len() / parts[0].shape[1], parts[0].shape[1]], values }.upload(&cpu)
        };
        let first = [&joined(&gate, &gate_adapter), &joined(&up, &up_adapter)];
        let tensors = [
            joined(&x, &low).upload(&cpu)?,
            Array::new(F32, &[tokens, 1], |_| 1.0).upload(&cpu)?,
            stacked(&first[..1 + usize::from(gated)])?,
            stacked(&[&down, &adapter])?,
            Tensor::zeros(&cpu, I32, &[tokens, 1])?,
            joined(&d_out, &d_low).upload(&cpu)?,
        ];
        let plan = Case { gated, relu2: !gated, ..RAGGED }.plan(&cpu, &tensors, Route::Cpu)?;
        let [out, projected] = plan.results(["out", "projected"])?;
        let dx = plan.gradients(&ExpertsIncoming::new(projected.view(), tensors[5].view()))?.hidden_states;

        let sent = [&x, &low, &d_out, &d_low, &gate, &gate_adapter, &up, &up_adapter, &down, &adapter];
        let sent = sent.map(|array| array.upload(&gpu).unwrap());
        let [x, low, d_out, d_low, gate, gate_adapter, up, up_adapter, down, adapter] =
            sent.each_ref().map(Tensor::view);
        let (mut inputs, mut options) = (MlpUpInputs::new(x, gate), MlpOptions::default());
        (inputs.low, inputs.gate_adapter, options.relu2) = (Some(low), Some(gate_adapter), !gated);
        (inputs.up_weight, inputs.up_adapter) = (gated.then_some(up), gated.then_some(up_adapter));
        let [hidden, projected] = MlpUpPlan::new(&gpu, &inputs, &options)?.results(["hidden", "projected"])?;
        let mut inputs = MlpDownInputs::new(d_out, down, projected.view());
        (inputs.d_low, inputs.adapter) = (Some(d_low), Some(adapter));
        let [d_projected, again] =
            MlpDownBackwardPlan::new(&gpu, &inputs, &options)?.results(["d_projected", "hidden"])?;

        // The products that the library would do.
        let times = |rows: &Tensor, weight: &Tensor, strides: [usize; 2]| -> Result<Array> {
            let (rows, weight) = (Array::download(rows)?, Array::download(weight)?);
            let term = |i: usize, k| {
                rows.values[i / 80 * rows.shape[1] + k] * weight.values[i % 80 * strides[0] + k * strides[1]]
            };
            Ok(Array::new(F32, &[tokens, 80], |i| (0..rows.shape[1]).map(|k| term(i, k)).sum()))
        };
        let got =
            vec![("out", times(&hidden, &tensors[3], [inner, 1])?), ("dx", times(&d_projected, &tensors[2], [1, 80])?)];
        let (table, passed) = compare::table(&got, &download([("out", Some(out)), ("dx", Some(dx))])?, |_| 6e-3);
        assert!(passed, "{table}");
        assert_eq!(Array::download(&again)?.values, Array::download(&hidden)?.values);
    }
    Ok(())
}
