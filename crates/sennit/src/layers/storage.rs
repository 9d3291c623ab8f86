//! The one allocation from which all layers' scratch is carved.

use std::iter;

use super::{FullAttentionConfig, FullAttentionScratch, LinearAttentionConfig, LinearAttentionScratch};
use crate::decoder::checks;
use crate::tensor::Arena;
use crate::{DType, DevicePtr, Result, Stream, Tensor, TensorSpec, ViewMut};

/// Scratch buffers and a workspace in one allocation, which every layer of a model uses in turn.
#[derive(Debug)]
pub struct Scratch {
    memory: Tensor,
    full: FullAttentionScratch,
    linear: LinearAttentionScratch,
    /// The workspace is the start of `memory`.
    workspace_bytes: usize,
}

impl Scratch {
    /// Room for calls of up to `max_tokens` tokens to the kinds of layer that are given, and to the [`Head`](super::Head).
    /// `capacity` is that of the full-attention caches.
    pub fn new(
        stream: &Stream,
        dtype: DType,
        max_tokens: usize,
        capacity: usize,
        full: Option<&FullAttentionConfig>,
        linear: Option<&LinearAttentionConfig>,
    ) -> Result<Self> {
        checks::size("max_tokens", max_tokens, checks::MAX_SIZE)?;
        let full_specs = full.map(|config| FullAttentionScratch::specs(config, dtype, max_tokens)).transpose()?;
        let linear_specs = linear.map(|config| LinearAttentionScratch::specs(config, dtype, max_tokens)).transpose()?;

        // A short call can need more than a long one, because it splits its work further.
        let lengths = iter::successors(Some(1), |&n| (n < max_tokens).then(|| max_tokens.min(n + 1 + n / 32)));
        let mut workspace_bytes = 0;
        for tokens in lengths {
            if let Some(config) = full {
                workspace_bytes =
                    config.workspace_bytes(stream, dtype, tokens.min(capacity), capacity)?.max(workspace_bytes);
            }
            if let Some(config) = linear {
                workspace_bytes = config.workspace_bytes(stream, dtype, tokens)?.max(workspace_bytes);
            }
        }

        // Buffers of the same name are one buffer.
        let mut sizes: Vec<(&str, usize)> = Vec::new();
        for (name, spec) in full_specs.iter().flatten().chain(linear_specs.iter().flatten()) {
            match sizes.iter_mut().find(|(known, _)| known == name) {
                Some((_, bytes)) => *bytes = spec.bytes().max(*bytes),
                None => sizes.push((name, spec.bytes())),
            }
        }
        let carve = |arena: &mut Arena| {
            arena.take_bytes(workspace_bytes);
            sizes.iter().map(|&(name, bytes)| (name, arena.take_bytes(bytes))).collect::<Vec<_>>()
        };
        let memory = Tensor::empty(stream, TensorSpec::new(DType::U8, &[Arena::measure(carve)])?)?;
        let buffers = carve(&mut Arena::new(memory.ptr()));
        let find =
            |(name, _)| buffers.iter().find(|(known, _)| *known == name).map_or(DevicePtr::NULL, |found| found.1);
        let full = full_specs.map(|specs| FullAttentionScratch::from_pointers(specs.map(find))).unwrap_or_default();
        let linear =
            linear_specs.map(|specs| LinearAttentionScratch::from_pointers(specs.map(find))).unwrap_or_default();
        Ok(Self { memory, full, linear, workspace_bytes })
    }

    /// The buffers of the full-attention layers, which live as long as this. They are null if it was made without them.
    pub fn full_attention(&self) -> FullAttentionScratch {
        self.full
    }

    /// Likewise for the linear-attention layers. A buffer that both structs name is the same in both.
    pub fn linear_attention(&self) -> LinearAttentionScratch {
        self.linear
    }

    /// The workspace, which overlaps none of the buffers.
    pub fn workspace(&mut self) -> ViewMut<'_> {
        ViewMut::new(self.memory.view_mut().raw.narrowed(0, 0..self.workspace_bytes))
    }

    /// The size of the allocation.
    pub fn bytes(&self) -> usize {
        self.memory.spec().bytes()
    }
}
