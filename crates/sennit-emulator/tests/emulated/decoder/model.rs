//! One layer of each kind with seeded weights, and their caches.

use fastrand::Rng;
use sennit::layers::*;
use sennit::{DType, Result, Route, Stream, Tensor, TensorSpec, View, ViewMut};
use sennit_emulator::array::Array;

#[derive(Debug, Clone, Copy)]
pub struct Sizes {
    pub dtype: DType,
    /// The dtype of the weights that are not matrices.
    pub vectors: DType,
    pub full: FullAttentionConfig,
    pub yarn: Option<Yarn>,
    pub linear: LinearAttentionConfig,
    pub capacity: usize,
}

impl Sizes {
    pub fn new(dtype: DType, hidden_size: usize, intermediate_size: usize) -> Self {
        let (rope_theta, eps) = (100.0, 1e-2);
        Self {
            dtype,
            vectors: dtype,
            full: FullAttentionConfig {
                hidden_size,
                intermediate_size,
                heads: 4,
                key_value_heads: 2,
                head_dim: 24,
                rotary_dim: 10,
                rope_theta,
                eps,
            },
            yarn: None,
            linear: LinearAttentionConfig {
                hidden_size,
                intermediate_size,
                key_heads: 1,
                value_heads: 2,
                key_head_dim: 16,
                value_head_dim: 24,
                conv_width: 4,
                eps,
            },
            capacity: 24,
        }
    }
}

pub struct Model {
    pub sizes: Sizes,
    pub route: Option<Route>,
    pub full: Vec<Tensor>,
    linear: Vec<Tensor>,
    mlp: Vec<Tensor>,
    /// Keys, values, state and conv.
    pub caches: [Tensor; 4],
}

impl Model {
    pub fn new(stream: &Stream, sizes: Sizes, route: Option<Route>) -> Result<Self> {
        let Sizes { dtype, vectors, full, linear, capacity, .. } = sizes;
        let mut rng = Rng::with_seed(5);
        let mut weights = |shapes: &[&[usize]]| -> Result<Vec<Tensor>> {
            let weight = |shape: &&[usize]| match shape {
                [_, columns] => Array::normal(&mut rng, dtype, shape, 0.0, (*columns as f32).powf(-0.5)),
                _ => Array::normal(&mut rng, vectors, shape, -0.3, 0.5),
            };
            shapes.iter().map(weight).map(|array| array.upload(stream)).collect()
        };
        let (e, i, d, n, v) =
            (full.hidden_size, full.intermediate_size, full.head_dim, linear.value_heads, linear.value_head_dim);
        let (q, k, c) = (full.heads * d, full.key_value_heads * d, linear.conv_spec(dtype)?.shape()[1]);
        let zeros = |spec: TensorSpec| Tensor::zeros(stream, spec.dtype(), spec.shape());
        let cache = full.cache_spec(dtype, capacity)?;
        Ok(Self {
            sizes,
            route,
            full: weights(&[&[e], &[2 * q, e], &[k, e], &[k, e], &[e, q], &[d], &[d]])?,
            linear: weights(&[
                &[e],
                &[c, e],
                &[n * v, e],
                &[n, e],
                &[n, e],
                &[c, 1, linear.conv_width],
                &[n],
                &[n],
                &[v],
                &[e, n * v],
            ])?,
            mlp: weights(&[&[e], &[i, e], &[i, e], &[e, i]])?,
            caches: [zeros(cache)?, zeros(cache)?, zeros(linear.state_spec()?)?, zeros(linear.conv_spec(dtype)?)?],
        })
    }

    /// # Safety
    /// That of the layer.
    pub unsafe fn full<'s>(
        &mut self,
        stream: &Stream,
        x: View<'_>,
        past: Past<'_>,
        scratch: &'s FullAttentionScratch,
        workspace: Option<ViewMut<'_>>,
    ) -> Result<LayerOutput<'s>> {
        let ([input_layernorm, q_proj, k_proj, v_proj, o_proj, q_norm, k_norm], mlp) =
            (views(&self.full), mlp(&self.mlp));
        let weights = FullAttentionWeights { input_layernorm, q_proj, k_proj, v_proj, o_proj, q_norm, k_norm, mlp };
        let mut layer = FullAttentionLayer::new(&self.sizes.full, &weights)?;
        (layer.route, layer.yarn) = (self.route, self.sizes.yarn);
        let [keys, values, ..] = self.caches.each_mut().map(Tensor::view_mut);
        // SAFETY: the caller's promise.
        unsafe { layer.forward(stream, x, &mut FullAttentionCache { keys, values }, past, scratch, workspace) }
    }

    /// # Safety
    /// That of the layer.
    pub unsafe fn linear<'s>(
        &mut self,
        stream: &Stream,
        x: View<'_>,
        scratch: &'s LinearAttentionScratch,
        workspace: Option<ViewMut<'_>>,
    ) -> Result<LayerOutput<'s>> {
        let [input_layernorm, in_proj_qkv, in_proj_z, in_proj_a, in_proj_b, conv1d, a_log, dt_bias, norm, out_proj] =
            views(&self.linear);
        let mlp = mlp(&self.mlp);
        let weights = LinearAttentionWeights {
            input_layernorm,
            in_proj_qkv,
            in_proj_z,
            in_proj_a,
            in_proj_b,
            conv1d,
            a_log,
            dt_bias,
            norm,
            out_proj,
            mlp,
        };
        let mut layer = LinearAttentionLayer::new(&self.sizes.linear, &weights)?;
        layer.route = self.route;
        let [.., state, conv] = self.caches.each_mut().map(Tensor::view_mut);
        // SAFETY: the caller's promise.
        unsafe { layer.forward(stream, x, &mut LinearAttentionCache { state, conv }, scratch, workspace) }
    }
}

fn views<const N: usize>(tensors: &[Tensor]) -> [View<'_>; N] {
    std::array::from_fn(|i| tensors[i].view())
}

fn mlp(tensors: &[Tensor]) -> MlpWeights<'_> {
    let [post_attention_layernorm, gate_proj, up_proj, down_proj] = views(tensors);
    MlpWeights { post_attention_layernorm, gate_proj, up_proj, down_proj }
}
