//! A Qwen3.5 text decoder on a device.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use super::weights::Weights;
use super::{LayerType, Qwen35Config, Sequence};
use crate::layers::{FullAttentionLayer, Head, LinearAttentionLayer};
use crate::{DType, Result, Stream, TensorSpec, View, error::ensure};

/// The config and the weights. It never changes, and its clones and [`Sequence`]s share it.
#[derive(Clone)]
pub struct Qwen35(Arc<(Qwen35Config, Weights)>);

/// One of a model's decoder layers, to run on buffers of your own.
#[allow(clippy::large_enum_variant)] // It is made on the stack for each call.
pub enum Layer<'a> {
    /// Gated softmax attention, then the MLP.
    FullAttention(FullAttentionLayer<'a>),
    /// The gated delta rule, then the MLP.
    LinearAttention(LinearAttentionLayer<'a>),
}

impl Qwen35 {
    /// The most tokens that a sequence runs at once unless it is told otherwise.
    pub const PIECE_TOKENS: usize = 4096;

    /// Reads a Hugging Face folder onto the stream's device, and waits until it is there.
    ///
    /// `dtype` is that of the matrices and activations: bf16, fp16 or fp32, or `None` for that of the stored embedding.
    /// Every tensor is checked before any is read. An error names the file and the key.
    pub fn load(stream: &Stream, folder: impl AsRef<Path>, dtype: Option<DType>) -> Result<Self> {
        if let Some(dtype) = dtype {
            let known = matches!(dtype, DType::BF16 | DType::F16 | DType::F32);
            ensure!(known, "dtype is {dtype}: expected bfloat16, float16 or float32");
        }
        let config = Qwen35Config::load(&folder)?;
        let weights = Weights::load(stream, folder.as_ref(), &config, dtype)?;
        stream.synchronize()?;
        Ok(Self(Arc::new((config, weights))))
    }

    /// The sizes and constants.
    pub fn config(&self) -> &Qwen35Config {
        &self.0.0
    }

    fn weights(&self) -> &Weights {
        &self.0.1
    }

    /// The stream that holds the weights and runs every sequence.
    pub fn stream(&self) -> &Stream {
        self.weights().embedding.stream()
    }

    /// The dtype of the matrices, activations and logits.
    pub fn dtype(&self) -> DType {
        self.weights().embedding.dtype()
    }

    /// The memory that the weights take.
    pub fn weight_bytes(&self) -> usize {
        self.weights().bytes()
    }

    /// An empty sequence with room for `capacity` tokens. This allocates all that it will need.
    pub fn sequence(&self, capacity: usize) -> Result<Sequence> {
        Sequence::new(self, capacity, Self::PIECE_TOKENS)
    }

    /// The table of embeddings, `[vocabulary, hidden]`.
    pub fn embedding(&self) -> View<'_> {
        self.weights().embedding.view()
    }

    /// A decoder layer, counted from 0.
    pub fn layer(&self, index: usize) -> Result<Layer<'_>> {
        let (kind, config) = (self.layer_type(index)?, self.config());
        let weights = &self.weights().layers[index];
        match kind {
            LayerType::FullAttention => {
                let mut layer = FullAttentionLayer::new(&config.full_attention, &weights.full_attention())?;
                layer.yarn = config.yarn;
                Ok(Layer::FullAttention(layer))
            }
            LayerType::LinearAttention => {
                let weights = weights.linear_attention();
                LinearAttentionLayer::new(&config.linear_attention, &weights).map(Layer::LinearAttention)
            }
        }
    }

    /// The names and specs of the two fields of a layer's cache, for `capacity` tokens.
    pub fn cache_specs(&self, index: usize, capacity: usize) -> Result<[(&'static str, TensorSpec); 2]> {
        let (Qwen35Config { full_attention: full, linear_attention: linear, .. }, dtype) =
            (self.config(), self.dtype());
        Ok(match self.layer_type(index)? {
            LayerType::FullAttention => {
                let spec = full.cache_spec(dtype, capacity)?;
                [("keys", spec), ("values", spec)]
            }
            LayerType::LinearAttention => [("state", linear.state_spec()?), ("conv", linear.conv_spec(dtype)?)],
        })
    }

    /// The last norm, and the projection to logits.
    pub fn head(&self) -> Head<'_> {
        let Weights { embedding, norm, head, .. } = self.weights();
        Head { norm: norm.view(), lm_head: head.as_ref().unwrap_or(embedding).view(), eps: self.config().rms_norm_eps }
    }

    fn layer_type(&self, index: usize) -> Result<LayerType> {
        let types = &self.config().layer_types;
        ensure!(index < types.len(), "there is no layer {index}: the model has {}", types.len());
        Ok(types[index])
    }
}

impl fmt::Debug for Qwen35 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Qwen35({} layers, {}, {})", self.config().layer_types.len(), self.dtype(), self.stream().device())
    }
}
