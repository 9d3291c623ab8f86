//! Seeded fp32 inputs, and the three passes run on them.

use pulp::Arch;

use super::super::{Backward, Forward, Recurrent, backward_workspace_bytes, tape_bytes};
use crate::ops::delta_rule::call::{BackwardCall, Beta, Call, ForwardCall, Gate, RecurrentCall, Rule, Shape};
use crate::tensor::RawView;
use crate::{DType, Device, DevicePtr, TensorSpec};

/// The differentiable inputs, in the order of [`Case::inputs`].
pub const NAMES: [&str; 8] = ["q", "k", "v", "g", "beta", "A_log", "dt_bias", "initial_state"];
pub const G: usize = 3;

#[derive(Clone)]
pub struct Case {
    pub shape: Shape,
    pub rule: Rule,
    pub offsets: Vec<i32>,
    pub inputs: [Vec<f32>; 8],
    /// The gradients of the output and of the final state.
    pub seeds: [Vec<f32>; 2],
}

pub fn random(seed: u64, len: usize) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| 2.0 * rng.f32() - 1.0).collect()
}

/// Every instruction set that this processor has.
pub fn arches() -> Vec<Arch> {
    let mut arches = vec![Arch::Scalar, Arch::new()];
    #[cfg(target_arch = "x86_64")]
    arches.extend(pulp::x86::V3::try_new().map(Arch::V3));
    arches
}

impl Case {
    /// Sequences packed at `offsets`, with 3 spare tokens after them. Two key heads serve `2 * group` value heads.
    pub fn new(offsets: &[i32], group: usize, [key_size, value_size]: [usize; 2], gate: Gate) -> Self {
        let shape = Shape {
            batch: 1,
            tokens: offsets[offsets.len() - 1] as usize + 3,
            sequences: offsets.len() - 1,
            key_heads: 2,
            value_heads: 2 * group,
            key_size,
            value_size,
            packed: true,
            dtype: DType::F32,
            gate_dtype: DType::F32,
            scalar_gate: false,
            large_beta: false,
            batch_invariant: false,
            brief_tokens: 0,
        };
        let mut inputs = [0, 1, 2, 3, 4, 5, 6, 7].map(|i| random(i as u64, specs(&shape)[i].elements()));
        inputs[G].iter_mut().for_each(|g| *g = if gate == Gate::Given { -0.2 * g.abs() } else { 3.0 * *g - 3.0 });
        let seeds = [random(8, inputs[2].len()), random(9, inputs[7].len())];
        let rule = Rule { scale: 0.3, normalize: true, gate, beta: Beta::Sigmoid };
        Self { shape, rule, offsets: offsets.to_vec(), inputs, seeds }
    }

    /// The same case with one decay for each head.
    pub fn with_scalar_gate(mut self) -> Self {
        self.shape.scalar_gate = true;
        self.inputs.iter_mut().zip(specs(&self.shape)).for_each(|(input, spec)| input.truncate(spec.elements()));
        self
    }

    /// The output and the final state, then the gradients of the inputs.
    pub fn train(&self, arch: Arch) -> ([Vec<f32>; 2], [Vec<f32>; 8]) {
        let specs = specs(&self.shape);
        let mut results = [garbage(specs[2].bytes()), garbage(specs[7].bytes())];
        let mut gradients = specs.map(|spec| garbage(spec.bytes()));
        let mut buffers = [tape_bytes(&self.shape), backward_workspace_bytes(&self.shape)].map(garbage);
        let [tape, workspace] = buffers.each_mut().map(|data| DevicePtr::from_host(data.as_mut_ptr()));
        let forward = ForwardCall {
            pool: None,
            o: view(results[0].as_mut_ptr(), specs[2]),
            final_state: Some(view(results[1].as_mut_ptr(), specs[7])),
            intermediate_states: None,
            beta_active: None,
            tape: Some(tape),
            workspace,
        };
        let [dq, dk, dv, dg, d_beta, d_a_log, d_dt_bias, d_initial_state] =
            std::array::from_fn(|i| view(gradients[i].as_mut_ptr(), specs[i]));
        let backward = BackwardCall {
            tape,
            d_o: view(self.seeds[0].as_ptr(), specs[2]),
            d_final_state: Some(view(self.seeds[1].as_ptr(), specs[7])),
            dq,
            dk,
            dv,
            dg,
            d_beta,
            d_a_log: self.call().a_log.and(Some(d_a_log)),
            d_dt_bias: self.call().dt_bias.and(Some(d_dt_bias)),
            d_initial_state: Some(d_initial_state),
            workspace,
        };
        // SAFETY: every view is of a live vector of its size.
        unsafe {
            arch.dispatch(Forward::new(&self.call(), &forward)).unwrap();
            arch.dispatch(Backward::new(&self.call(), &backward)).unwrap();
        }
        (results, gradients)
    }

    /// The output and the final state, token by token and in place. V first needs K = V.
    pub fn decode(&self, arch: Arch, value_first: bool) -> [Vec<f32>; 2] {
        let (specs, size) = (specs(&self.shape), self.shape.key_size);
        let mirror = |i| if value_first { i - i % (size * size) + i % size * size + i / size % size } else { i };
        let relaid = |states: &[f32]| (0..states.len()).map(|i| states[mirror(i)]).collect::<Vec<_>>();
        let (mut o, mut states) = (garbage(specs[2].bytes()), relaid(&self.inputs[7]));
        let pool = view(states.as_mut_ptr(), specs[7]);
        let pool = Some(if value_first { pool.transposed() } else { pool });
        let out = RecurrentCall::new(view(o.as_mut_ptr(), specs[2]), pool);
        // SAFETY: every view is of a live vector of its size.
        arch.dispatch(unsafe { Recurrent::new(&Call { initial_state: pool, ..self.call() }, &out, None) }).unwrap();
        [o, relaid(&states)]
    }

    fn call(&self) -> Call {
        let [q, k, v, g, beta, a_log, dt_bias, initial_state] =
            std::array::from_fn(|i| view(self.inputs[i].as_ptr(), specs(&self.shape)[i]));
        let fused = self.rule.gate != Gate::Given;
        Call {
            shape: self.shape,
            rule: self.rule,
            q,
            k,
            v,
            g,
            beta,
            a_log: fused.then_some(a_log),
            dt_bias: fused.then_some(dt_bias),
            initial_state: Some(initial_state),
            cu_seqlens: Some(view(self.offsets.as_ptr(), TensorSpec::of(DType::I32, &[self.offsets.len()]))),
        }
    }
}

fn specs(shape: &Shape) -> [TensorSpec; 8] {
    let Shape { tokens: t, sequences: n, key_heads: h, value_heads: hv, key_size: k, value_size: v, .. } = *shape;
    let g = &[1, t, hv, k][..if shape.scalar_gate { 3 } else { 4 }];
    let shapes: [&[usize]; 8] =
        [&[1, t, h, k], &[1, t, h, k], &[1, t, hv, v], g, &[1, t, hv], &[hv], &g[2..], &[n, hv, k, v]];
    shapes.map(|shape| TensorSpec::of(DType::F32, shape))
}

fn view<T>(data: *const T, spec: TensorSpec) -> RawView {
    RawView::dense(Device::Cpu, DevicePtr::from_host(data), spec)
}

fn garbage(bytes: usize) -> Vec<f32> {
    vec![f32::NAN; bytes / size_of::<f32>()]
}
