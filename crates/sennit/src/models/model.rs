//! A text decoder of any family on a device.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use super::runner::MAX_CAPACITY;
use super::weights::Weights;
use super::{Batch, BatchOptions, Config, Sampling, Sequence};
use crate::decoder::Decoder;
use crate::{DType, Error, Result, Stream, View, error::ensure};

/// The config and the weights. It never changes, and its clones, [`Batch`]es and [`Sequence`]s share it.
#[derive(Clone)]
pub struct Model(Arc<(Config, Weights, Result<Sampling>)>, Stream);

impl Model {
    /// The most tokens of prompts that run at once unless a batch or a sequence is told otherwise.
    pub const PIECE_TOKENS: usize = 4096;

    /// Reads a Hugging Face folder onto the stream's device, and waits until it is there.
    ///
    /// `dtype` is that of the matrices and activations: bf16, fp16 or fp32, or `None` for that of the stored embedding.
    /// Every tensor is checked before any is read. An error names the file and the key.
    pub fn load(stream: &Stream, folder: impl AsRef<Path>, dtype: Option<DType>) -> Result<Self> {
        Self::load_as(stream, folder.as_ref(), Config::load(&folder)?, dtype)
    }

    pub(super) fn load_as(stream: &Stream, folder: &Path, config: Config, dtype: Option<DType>) -> Result<Self> {
        let weights = Weights::load(stream, folder, &config, dtype)?;
        Ok(Self(Arc::new((config, weights, Sampling::load(folder))), stream.clone()))
    }

    /// The folder's model with copies of these tensors, which have a checkpoint's keys. Not a stable interface.
    #[doc(hidden)]
    pub fn with_tensors(stream: &Stream, folder: &Path, dtype: DType, tensors: &[(&str, View<'_>)]) -> Result<Self> {
        let config = Config::load(folder)?;
        let weights = Weights::copied(stream, &config, dtype, tensors)?;
        Ok(Self(Arc::new((config, weights, Sampling::load(folder))), stream.clone()))
    }

    /// The family, sizes and end tokens.
    pub fn config(&self) -> &Config {
        &self.0.0
    }

    pub(super) fn weights(&self) -> &Weights {
        &self.0.1
    }

    /// The blocks, to run on pools of your own.
    pub fn decoder(&self) -> &Decoder<'_> {
        self.weights().description()
    }

    /// The stream that holds the weights and runs every batch and sequence.
    pub fn stream(&self) -> &Stream {
        &self.1
    }

    /// The same weights on a stream with [that setting](Stream::batch_invariant). With it on, a text's logits have the
    /// same bits alone or in any batch, and however it is cut into prompts, pieces and steps.
    #[must_use]
    pub fn batch_invariant(&self, is_on: bool) -> Self {
        Self(self.0.clone(), self.1.clone().batch_invariant(is_on))
    }

    /// The dtype of the matrices, activations and logits.
    pub fn dtype(&self) -> DType {
        self.decoder().dtype()
    }

    /// The memory that the weights take.
    pub fn weight_bytes(&self) -> usize {
        self.weights().bytes()
    }

    /// The sampling that `generation_config.json` recommends. What it leaves out is as in transformers: a temperature of
    /// 1, and the 50 likeliest tokens.
    pub fn sampling(&self) -> Result<Sampling> {
        self.0.2.clone()
    }

    /// An empty batch for up to `max_sequences` texts of up to `capacity` tokens. This allocates all that it will need.
    pub fn batch(&self, max_sequences: usize, capacity: usize) -> Result<Batch> {
        Batch::new(self, max_sequences, capacity, &BatchOptions::default())
    }

    /// An empty sequence with room for `capacity` tokens. This allocates all that it will need.
    pub fn sequence(&self, capacity: usize) -> Result<Sequence> {
        Sequence::new(self, capacity, Self::PIECE_TOKENS)
    }

    /// The capacity that a prompt and its reply need, or an error if no sequence holds so many tokens.
    pub fn capacity_for(&self, prompt_tokens: usize, max_new_tokens: usize) -> Result<usize> {
        ensure!(prompt_tokens <= MAX_CAPACITY, "the prompt has {prompt_tokens} tokens: expected at most 2^24");
        let room = MAX_CAPACITY - prompt_tokens;
        ensure!(
            max_new_tokens <= room,
            "max_new_tokens is {max_new_tokens}: expected at most {room} after a prompt of {prompt_tokens} tokens"
        );
        Ok((prompt_tokens + max_new_tokens).max(1))
    }

    /// Refuses stop tokens outside the vocabulary. The config's own end tokens pass wherever they lie.
    pub fn check_stop(&self, stop: &[u32]) -> Result<()> {
        let mut others = stop.iter().enumerate().filter(|(_, id)| !self.config().eos_token_ids.contains(id));
        others.try_for_each(|(index, &id)| self.check_id(&"stop", index, id))
    }

    /// `place` is followed by "tokens".
    pub(super) fn without_token(&self, place: impl fmt::Display) -> Error {
        let dtype = self.dtype();
        Error::Runtime(format!(
            "the logits {place} tokens are NaN or infinite: a weight is not finite, or {dtype} overflowed"
        ))
    }

    pub(super) fn check_ids(&self, name: impl fmt::Display, ids: &[u32]) -> Result<()> {
        ensure!(!ids.is_empty(), "{name} is empty: expected at least one token");
        ids.iter().enumerate().try_for_each(|(index, &id)| self.check_id(&name, index, id))
    }

    fn check_id(&self, name: &dyn fmt::Display, index: usize, id: u32) -> Result<()> {
        let vocabulary = self.config().vocab_size;
        ensure!((id as usize) < vocabulary, "{name}[{index}] is {id}: expected 0 to {}", vocabulary - 1);
        Ok(())
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Config { model_type, layer_types, .. }, device) = (self.config(), self.stream().device());
        write!(f, "Model({model_type}, {} layers, {}, {device})", layer_types.len(), self.dtype())
    }
}
