//! A Qwen3.5 text decoder on a device.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use super::weights::Weights;
use super::{Config, LayerType, Qwen35Config, Sequence};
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
        let general = Config::load(&folder)?;
        let (config, weights) =
            (Qwen35Config::new(&general)?, Weights::load(stream, folder.as_ref(), &general, dtype)?);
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
        self.weights().stream()
    }

    /// The dtype of the matrices, activations and logits.
    pub fn dtype(&self) -> DType {
        self.weights().description().dtype()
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
        self.weights().description().embedding()
    }

    /// A decoder layer, counted from 0.
    pub fn layer(&self, index: usize) -> Result<Layer<'_>> {
        let (kind, config) = (self.layer_type(index)?, self.config());
        let (weights, fits) = (self.weights(), "the config is that of dense Qwen3.5");
        match kind {
            LayerType::FullAttention => {
                let mut layer =
                    FullAttentionLayer::new(&config.full_attention, &weights.full_attention(index).expect(fits))?;
                layer.yarn = config.yarn;
                Ok(Layer::FullAttention(layer))
            }
            LayerType::LinearAttention => {
                let weights = weights.linear_attention(index).expect(fits);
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
        let decoder = self.weights().description();
        Head { norm: decoder.norm().weight, lm_head: decoder.head().weight, eps: self.config().rms_norm_eps }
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
