//! A dense Qwen3.5 model, whose layers can also run one by one.

use std::fmt;
use std::ops::Deref;
use std::path::Path;
use std::sync::Arc;

use super::{Config, LayerType, Model, Qwen35Config};
use crate::layers::{FullAttentionLayer, Head, LinearAttentionLayer};
use crate::{DType, Result, Stream, TensorSpec, View, error::ensure};

/// A [`Model`] that also gives its parts as [`crate::layers`].
#[derive(Clone)]
pub struct Qwen35 {
    model: Model,
    config: Arc<Qwen35Config>,
}

impl Deref for Qwen35 {
    type Target = Model;

    fn deref(&self) -> &Model {
        &self.model
    }
}

/// One of a model's decoder layers, to run on buffers of your own.
#[allow(clippy::large_enum_variant)] // It is made on the stack for each call.
pub enum Layer<'a> {
    /// Gated softmax attention, then the MLP.
    FullAttention(FullAttentionLayer<'a>),
    /// The gated delta rule, then the MLP.
    LinearAttention(LinearAttentionLayer<'a>),
}

impl Qwen35 {
    /// Like [`Model::load`], but it refuses every other family.
    pub fn load(stream: &Stream, folder: impl AsRef<Path>, dtype: Option<DType>) -> Result<Self> {
        let general = Config::load(&folder)?;
        let config = Arc::new(Qwen35Config::new(&general)?);
        Ok(Self { model: Model::load_as(stream, folder.as_ref(), general, dtype)?, config })
    }

    /// The sizes and constants.
    pub fn config(&self) -> &Qwen35Config {
        &self.config
    }

    /// The table of embeddings, `[vocabulary, hidden]`.
    pub fn embedding(&self) -> View<'_> {
        self.decoder().embedding()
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
        let decoder = self.decoder();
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
