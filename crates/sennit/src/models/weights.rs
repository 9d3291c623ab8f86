//! A checkpoint's tensors on a device, and the decoder that they make.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use super::Config;
use super::checkpoint::{Checkpoint, name_of};
use super::module::{Module, Source, Wanted};
use crate::decoder::{Decoder, Linear};
use crate::tensor::{self, RawView, copy};
use crate::{DType, Error, Result, Stream, Tensor, TensorSpec, View, ViewMut, error::ensure};

const HEAD: &str = "lm_head.weight";
const EMBEDDING: &str = "embed_tokens.weight";

pub(super) struct Weights {
    /// It borrows from the other fields, which never change.
    decoder: Decoder<'static>,
    tensors: BTreeMap<String, Tensor>,
    _constants: Vec<Vec<f32>>,
}

impl Weights {
    /// Checks every tensor before it allocates any. Without a `dtype`, the model takes that of its embedding.
    pub(super) fn load(stream: &Stream, folder: &Path, config: &Config, dtype: Option<DType>) -> Result<Self> {
        dtype.map_or(Ok(()), check_dtype)?;
        let (checkpoint, tied) = (Checkpoint::open(folder)?, config.tie_word_embeddings);
        // Of a tied pair, either may be stored, or both.
        let embedding = if tied && !checkpoint.has(EMBEDDING) && checkpoint.has(HEAD) { HEAD } else { EMBEDDING };
        let head = if tied && !checkpoint.has(HEAD) { EMBEDDING } else { HEAD };
        let wanted = wanted(config, [embedding, head])?;
        let stored = wanted.iter().map(|wanted| check(&checkpoint, wanted)).collect::<Result<Vec<_>>>()?;
        refuse_others(&checkpoint, config, stored.iter().flatten().map(String::as_str).collect())?;

        let shared = embedding == head || tied && checkpoint.get(embedding)?.equals(&checkpoint.get(head)?)?;
        let found = checkpoint.get(embedding)?.dtype()?;
        let dtype = dtype.unwrap_or(if found == DType::F64 { DType::F32 } else { found });
        let is_twin = |wanted: &Wanted| shared && wanted.name == head && head != embedding;
        let tensors =
            wanted.iter().zip(&stored).filter(|(wanted, _)| !is_twin(wanted)).map(|(wanted, names)| {
                Ok((wanted.name.clone(), read(stream, &checkpoint, names, wanted.spec(dtype)?)?))
            });
        Self::new(stream, config, tensors.collect::<Result<_>>()?, [embedding, if shared { embedding } else { head }])
    }

    /// Takes whole tensors that are on the device, and waits for the copies.
    pub(super) fn copied(stream: &Stream, config: &Config, dtype: DType, given: &[(&str, View<'_>)]) -> Result<Self> {
        check_dtype(dtype)?;
        let given: BTreeMap<_, _> = given.iter().filter_map(|(key, view)| Some((name_of(key)?, view.raw))).collect();
        let tables = [EMBEDDING, if config.tie_word_embeddings { EMBEDDING } else { HEAD }];
        let copied = |wanted: Wanted| {
            let (name, mut tensor) = (&wanted.name, Tensor::empty(stream, wanted.spec(dtype)?)?);
            let fits = |it: &&RawView| it.shape() == wanted.shape && it.device == stream.device() && it.is_aligned();
            let absent =
                || Error::Value(format!("expected {name} on {}, of shape {:?}", stream.device(), wanted.shape));
            let source = *given.get(name).filter(fits).filter(|it| it.dtype().is_float()).ok_or_else(absent)?;
            // SAFETY: the source is borrowed, and the new tensor has its shape.
            unsafe { copy(stream, tensor::Source::View(source), tensor.view_mut().raw) }?;
            Ok((wanted.name, tensor))
        };
        Self::new(stream, config, wanted(config, tables)?.into_iter().map(copied).collect::<Result<_>>()?, tables)
    }

    /// `tables` are the names of the embedding and of the head.
    fn new(stream: &Stream, config: &Config, tensors: BTreeMap<String, Tensor>, tables: [&str; 2]) -> Result<Self> {
        let source = Source { tensors, ..Source::default() };
        let (parts, [embedding, head]) = (config.parts(&source)?, tables.map(|name| table(config, &source, name)));
        assert!(source.wanted.borrow().is_empty());
        let decoder = Decoder::new(embedding?, parts.layers.concat(), parts.norm, Linear::new(head?))?;
        stream.synchronize()?;
        Ok(Self { decoder, tensors: source.tensors, _constants: source.constants.into_inner() })
    }

    pub(super) fn description(&self) -> &Decoder<'_> {
        &self.decoder
    }

    pub(super) fn bytes(&self) -> usize {
        self.tensors.values().map(|tensor| tensor.spec().bytes()).sum()
    }
}

fn check_dtype(dtype: DType) -> Result<()> {
    let known = matches!(dtype, DType::BF16 | DType::F16 | DType::F32);
    ensure!(known, "dtype is {dtype}: expected bfloat16, float16 or float32");
    Ok(())
}

fn table(config: &Config, source: &Source, name: &str) -> Result<View<'static>> {
    Module::new(source, config.hidden_size).matrix(name, [config.vocab_size, config.hidden_size])
}

/// Each of the model's tensors, once.
fn wanted(config: &Config, [embedding, head]: [&str; 2]) -> Result<Vec<Wanted>> {
    let source = Source::default();
    table(config, &source, embedding)?;
    if head != embedding {
        table(config, &source, head)?;
    }
    config.parts(&source)?;
    Ok(source.wanted.into_inner())
}

/// The names under which a tensor is stored, whole or in pieces, each with the shape that it must have.
fn check(checkpoint: &Checkpoint, wanted: &Wanted) -> Result<Vec<String>> {
    let pieces = wanted.pieces.as_ref().filter(|pieces| pieces.names().any(|name| checkpoint.has(&name)));
    match pieces.filter(|_| !checkpoint.has(&wanted.name)) {
        Some(pieces) => pieces.names().map(|name| checkpoint.check(&name, &pieces.shape).map(|()| name)).collect(),
        None => checkpoint.check(&wanted.name, &wanted.shape).map(|()| vec![wanted.name.clone()]),
    }
}

/// A tensor that a module would ignore, such as a bias, a scale or an adapter's, means that this is some other model.
fn refuse_others(checkpoint: &Checkpoint, config: &Config, used: BTreeSet<&str>) -> Result<()> {
    let is_past_the_last = |name: &str| {
        let number = name.strip_prefix("layers.").and_then(|rest| rest.split('.').next()?.parse::<usize>().ok());
        number.is_some_and(|number| number >= config.layer_types.len())
    };
    match checkpoint.names().find(|name| !used.contains(name) && !is_past_the_last(name)) {
        Some(name) => Err(checkpoint.get(name)?.broken("has no place in the model that config.json describes")),
        None => Ok(()),
    }
}

fn read(stream: &Stream, checkpoint: &Checkpoint, names: &[String], spec: TensorSpec) -> Result<Tensor> {
    let mut tensor = Tensor::empty(stream, spec)?;
    let pieces = tensor.view_mut().raw.reshaped(&[names.len(), spec.elements() / names.len()]);
    for (index, name) in names.iter().enumerate() {
        checkpoint.get(name)?.read(stream, ViewMut::new(pieces.narrowed(0, index..index + 1)))?;
    }
    Ok(tensor)
}
