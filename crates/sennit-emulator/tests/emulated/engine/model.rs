//! Small decoders with seeded weights.

use std::cell::RefCell;

use fastrand::Rng;
use sennit::decoder::*;
use sennit::{DType, Route, Stream, Tensor, View};
use sennit_emulator::array::Array;

use super::families::Sparse;

#[derive(Debug, Clone, Copy)]
pub enum Kind {
    /// As in Qwen3.5: gated, with norms, and partly rotated. The query heads, the key heads and their size.
    Gated(usize, usize, usize),
    /// As in Llama, with frequencies on the host.
    Plain(usize, usize, usize),
    /// The key heads, the value heads, K and V.
    Delta(usize, usize, usize, usize),
    Interleaved(usize, usize, usize, usize),
    Swiglu(usize),
    Squared(usize),
    /// H, P, G and N.
    Mamba(usize, usize, usize, usize),
    /// KDA's heads and their size.
    Channels(usize, usize),
    /// H, R, D and S.
    Latent(usize, usize, usize, usize),
    /// All experts, those of a token, and their width.
    Routed(Sparse, usize, usize, usize),
}

#[derive(Debug, Clone, Copy)]
pub struct Sizes {
    pub dtype: DType,
    /// The dtype of the adapters, and of the weights that are not matrices.
    pub small: DType,
    pub hidden: usize,
    pub vocabulary: usize,
    pub kinds: &'static [Kind],
    pub biases: bool,
    /// Of the adapters, which two of every three projections have.
    pub rank: usize,
    pub taps: usize,
}

impl Sizes {
    pub fn new(dtype: DType, hidden: usize, kinds: &'static [Kind]) -> Self {
        Self { dtype, small: dtype, hidden, vocabulary: 22, kinds, biases: false, rank: 0, taps: 4 }
    }
}

/// Each weight is an allocation of its own, so that the emulator sees an overrun.
pub struct Weights {
    stream: Stream,
    pub sizes: Sizes,
    rng: RefCell<Rng>,
    tensors: RefCell<Vec<Tensor>>,
}

impl Weights {
    pub fn new(stream: &Stream, sizes: Sizes) -> Self {
        Self { stream: stream.clone(), sizes, rng: Rng::with_seed(5).into(), tensors: RefCell::default() }
    }

    fn keep(&self, tensor: Tensor) -> View<'_> {
        // SAFETY: the tensor is kept as long as `self`, and nothing writes it.
        let view = unsafe { View::from_raw(tensor.device(), tensor.ptr(), tensor.dtype(), tensor.shape(), None) };
        self.tensors.borrow_mut().push(tensor);
        view.unwrap()
    }

    pub fn normal(&self, dtype: DType, shape: &[usize], mean: f32, spread: f32) -> View<'_> {
        self.keep(Array::normal(&mut self.rng.borrow_mut(), dtype, shape, mean, spread).upload(&self.stream).unwrap())
    }

    pub fn vector(&self, shape: &[usize]) -> View<'_> {
        self.normal(self.sizes.small, shape, 0.2, 0.3)
    }

    pub fn norm(&self, width: usize, zero_centered: bool) -> Norm<'_> {
        Norm {
            weight: self.normal(self.sizes.small, &[width], f32::from(!zero_centered), 0.2),
            eps: 1e-2,
            zero_centered,
        }
    }

    pub fn linear(&self, rows: usize, columns: usize) -> Linear<'_> {
        let Sizes { dtype, small, biases, rank, .. } = self.sizes;
        let matrix =
            |dtype, rows, columns: usize| self.normal(dtype, &[rows, columns], 0.0, (columns as f32).powf(-0.5));
        let is_adapted = rank > 0 && self.rng.borrow_mut().u8(0..3) > 0;
        Linear {
            weight: matrix(dtype, rows, columns),
            bias: biases.then(|| self.vector(&[rows])),
            lora: is_adapted.then(|| Lora {
                a: matrix(small, rank, columns),
                b: matrix(small, rows, rank),
                scale: 0.5,
            }),
        }
    }

    fn attention(&self, [heads, key_heads, size]: [usize; 3], gated: bool) -> Attention<'_> {
        let (hidden, pairs) = (self.sizes.hidden, if gated { size / 8 } else { size / 2 });
        let frequencies = Array::new(DType::F32, &[pairs], |pair| 100f32.powf(-(pair as f32) / pairs as f32));
        let place = if gated { self.stream.clone() } else { Stream::cpu() };
        Attention {
            q: self.linear((heads * size) << usize::from(gated), hidden),
            k: self.linear(key_heads * size, hidden),
            v: self.linear(key_heads * size, hidden),
            o: self.linear(hidden, heads * size),
            head_dim: size,
            gated,
            q_norm: gated.then(|| self.norm(size, true)),
            k_norm: gated.then(|| self.norm(size, size == 128)),
            rotary: Some(Rotary { inv_freq: self.keep(frequencies.upload(&place).unwrap()), scale: 1.1 }),
            scale: gated.then_some(0.1),
        }
    }

    pub fn convolution(&self, channels: usize) -> Convolution<'_> {
        let weight = self.vector(&[channels, 1, self.sizes.taps]);
        Convolution { weight, bias: self.sizes.biases.then(|| self.vector(&[channels])) }
    }

    fn delta(&self, [key_heads, heads, key_dim, values]: [usize; 4], interleaved: bool) -> GatedDelta<'_> {
        let (hidden, width) = (self.sizes.hidden, heads * values);
        let (channels, linear) = (2 * key_heads * key_dim + width, |rows| self.linear(rows, hidden));
        GatedDelta {
            projections: match interleaved {
                true => DeltaProjections::Interleaved { qkvz: linear(channels + width), ba: linear(2 * heads) },
                false => DeltaProjections::Separate {
                    qkv: linear(channels),
                    z: linear(width),
                    a: linear(heads),
                    b: linear(heads),
                },
            },
            conv: self.convolution(channels),
            a_log: self.normal(self.sizes.small, &[heads], -2.0, 0.5),
            dt_bias: self.vector(&[heads]),
            norm: self.norm(values, false),
            out: self.linear(hidden, width),
            key_heads,
            key_dim,
        }
    }

    pub fn mlp(&self, width: usize, gated: bool) -> Mlp<'_> {
        let up = || self.linear(width, self.sizes.hidden);
        Mlp { gate: gated.then(up), up: up(), down: self.linear(self.sizes.hidden, width) }
    }

    pub fn decoder(&self, route: Option<Route>) -> Decoder<'_> {
        let Sizes { dtype, hidden, vocabulary, kinds, .. } = self.sizes;
        let block = |(index, kind): (usize, &Kind)| Block {
            norm: self.norm(hidden, index % 2 == 0),
            mixer: match *kind {
                Kind::Gated(heads, key_heads, size) => Mixer::Attention(self.attention([heads, key_heads, size], true)),
                Kind::Plain(heads, key_heads, size) => {
                    Mixer::Attention(self.attention([heads, key_heads, size], false))
                }
                Kind::Delta(key_heads, heads, k, v) => Mixer::GatedDelta(self.delta([key_heads, heads, k, v], false)),
                Kind::Interleaved(key_heads, heads, k, v) => {
                    Mixer::GatedDelta(self.delta([key_heads, heads, k, v], true))
                }
                Kind::Swiglu(width) => Mixer::Mlp(self.mlp(width, true)),
                Kind::Squared(width) => Mixer::Mlp(self.mlp(width, false)),
                Kind::Mamba(heads, size, groups, state) => Mixer::Mamba2(self.mamba([heads, size, groups, state])),
                Kind::Channels(heads, size) => Mixer::Kda(self.kda(heads, size)),
                Kind::Latent(heads, rank, own, shared) => {
                    Mixer::LatentAttention(self.latent([heads, rank, own, shared]))
                }
                Kind::Routed(family, count, top_k, width) => {
                    Mixer::Experts(self.experts(family, [count, top_k, width]))
                }
            },
        };
        let (embedding, blocks) =
            (self.normal(dtype, &[vocabulary, hidden], 0.0, 1.0), kinds.iter().enumerate().map(block).collect());
        let mut decoder =
            Decoder::new(embedding, blocks, self.norm(hidden, true), self.linear(vocabulary, hidden)).unwrap();
        decoder.route = route;
        decoder
    }
}
