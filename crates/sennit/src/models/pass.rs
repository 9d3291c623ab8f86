//! The memory of one sequence, and the passes over it. Nothing here allocates once it is made.

use std::ops::Range;

use super::{Layer, LayerType, Qwen35};
use crate::layers::{self, FullAttentionCache, LinearAttentionCache, Past, Scratch};
use crate::tensor::{RawView, Source, copy};
use crate::{Choice, DType, Result, Stream, Tensor, TensorSpec, View, ViewMut};

/// The routes of the full-attention layers and of the linear ones.
pub(super) type Choices = [Option<Choice>; 2];

pub(super) struct Buffers {
    /// Keys and values, or the state and the convolution's past.
    caches: Vec<[Tensor; 2]>,
    scratch: Scratch,
    /// The tokens of a pass. After it, the first is the likeliest next one.
    ids: Tensor,
    /// The tokens in the caches, for a pass that is replayed.
    position: Tensor,
    /// Those of the latest token, `[1, vocabulary]`.
    pub(super) logits: Tensor,
}

impl Buffers {
    pub(super) fn new(model: &Qwen35, capacity: usize, piece: usize) -> Result<Self> {
        let (stream, dtype, config) = (model.stream(), model.dtype(), model.config());
        let caches = (0..config.layer_types.len()).map(|index| {
            let [(_, first), (_, second)] = model.cache_specs(index, capacity)?;
            Ok([Tensor::empty(stream, first)?, Tensor::empty(stream, second)?])
        });
        let mut buffers = Self {
            caches: caches.collect::<Result<_>>()?,
            scratch: Scratch::new(stream, dtype, piece, capacity, config.full(), config.linear())?,
            ids: Tensor::zeros(stream, DType::I32, &[piece])?,
            position: Tensor::zeros(stream, DType::I32, &[1])?,
            logits: Tensor::zeros(stream, dtype, &[1, config.vocab_size])?,
        };
        buffers.clear(model)?;
        Ok(buffers)
    }

    /// Keys and values past the position are never read, so they may stay.
    pub(super) fn clear(&mut self, model: &Qwen35) -> Result<()> {
        let layers = self.caches.iter().zip(&model.config().layer_types);
        let linear = layers.filter(|&(_, &kind)| kind == LayerType::LinearAttention).flat_map(|(cache, _)| cache);
        // SAFETY: these are the bytes of our own tensors.
        linear.chain([&self.position]).try_for_each(|it| unsafe { it.stream().zero(it.ptr(), it.spec().bytes()) })
    }

    pub(super) fn set_ids(&mut self, ids: &[u32]) -> Result<()> {
        upload(&mut self.ids, ids)
    }

    pub(super) fn set_position(&mut self, position: usize) -> Result<()> {
        upload(&mut self.position, &[position as u32])
    }

    /// Waits for the device. `None` if the largest logit is not finite.
    pub(super) fn likeliest(&self) -> Result<Option<u32>> {
        let mut bytes = [0; 4];
        // SAFETY: there is at least one id.
        unsafe { self.ids.stream().download(&mut bytes, self.ids.ptr()) }?;
        Ok(i32::from_ne_bytes(bytes).try_into().ok())
    }

    /// Runs the first `tokens` ids through every layer. Without `past`, the position is read on the device.
    pub(super) fn run(
        &mut self,
        model: &Qwen35,
        stream: &Stream,
        tokens: usize,
        past: Option<usize>,
    ) -> Result<Choices> {
        let x = self.hidden(model, 0..tokens);
        let ids = View::new(self.ids.view().raw.narrowed(0, 0..tokens));
        layers::embed(stream, model.embedding(), ids, &mut ViewMut::new(x))?;
        let (x, past) = (View::new(x), past.map_or(Past::Device(self.position.view()), Past::Host));
        let (full, linear) = (self.scratch.full_attention(), self.scratch.linear_attention());
        let mut choices = [None; 2];
        for (index, cache) in self.caches.iter_mut().enumerate() {
            let ([first, second], workspace) = (cache.each_mut().map(Tensor::view_mut), Some(self.scratch.workspace()));
            match model.layer(index)? {
                Layer::FullAttention(layer) => {
                    let mut cache = FullAttentionCache { keys: first, values: second };
                    // SAFETY: the scratch is ours, and was made for these sizes and as many tokens as there are ids.
                    let output = unsafe { layer.forward(stream, x, &mut cache, past, &full, workspace) }?;
                    choices[0] = Some(output.choice);
                }
                Layer::LinearAttention(layer) => {
                    let mut cache = LinearAttentionCache { state: first, conv: second };
                    // SAFETY: likewise.
                    choices[1] = Some(unsafe { layer.forward(stream, x, &mut cache, &linear, workspace) }?.choice);
                }
            }
        }
        Ok(choices)
    }

    /// The logits of some rows of the latest pass.
    pub(super) fn project(&mut self, model: &Qwen35, rows: Range<usize>, logits: &mut ViewMut<'_>) -> Result<()> {
        let x = View::new(self.hidden(model, rows));
        model.head().forward(model.stream(), x, logits, Some(self.scratch.workspace()))
    }

    /// Keeps the logits of a row of the latest pass and the likeliest token, and adds one to the position.
    pub(super) fn choose(&mut self, model: &Qwen35, stream: &Stream, row: usize) -> Result<()> {
        let x = View::new(self.hidden(model, row..row + 1));
        model.head().forward(stream, x, &mut self.logits.view_mut(), Some(self.scratch.workspace()))?;
        let mut token = ViewMut::new(self.ids.view_mut().raw.narrowed(0, 0..1));
        layers::greedy_if_finite(stream, self.logits.view(), &mut token, Some(&mut self.position.view_mut()))
    }

    pub(super) fn copy_logits(&self, target: ViewMut<'_>) -> Result<()> {
        assert_eq!((target.spec(), target.device()), (self.logits.spec(), self.logits.device()));
        // SAFETY: the two are alike, and the target is borrowed for writing, so it is not ours.
        unsafe { copy(self.logits.stream(), Source::View(self.logits.view().raw), target.raw) }
    }

    /// Rows of the residual stream. It lives in `x_out`, which both types of layer share.
    fn hidden(&self, model: &Qwen35, rows: Range<usize>) -> RawView {
        let spec = TensorSpec::of(model.dtype(), &[self.ids.shape()[0], model.config().hidden_size]);
        let ptr = match model.config().layer_types[0] {
            LayerType::FullAttention => self.scratch.full_attention().x_out,
            LayerType::LinearAttention => self.scratch.linear_attention().x_out,
        };
        RawView::dense(self.ids.device(), ptr, spec).narrowed(0, rows)
    }
}

/// Fills the start of an int32 tensor with values below 2^31.
fn upload(target: &mut Tensor, values: &[u32]) -> Result<()> {
    assert!(size_of_val(values) <= target.spec().bytes());
    // SAFETY: the tensor has room, and is borrowed for writing.
    unsafe { target.stream().upload(target.ptr(), bytemuck::cast_slice(values)) }
}
