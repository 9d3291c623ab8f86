//! What `config.json` says of a model of any family.

use std::fmt;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};

use super::end_tokens;
use super::families::{FAMILIES, Family, MAX_WIDTH, Parts};
use super::files::{self, Object, broken};
use super::module::{Module, Source};
use crate::decoder::Mixer;
use crate::{Error, Result};

const MAX_VOCABULARY: usize = 1 << 24;

/// A text decoder's family, sizes and end tokens.
#[derive(Clone)]
#[non_exhaustive]
pub struct Config {
    /// The family, such as `"llama"`. A text decoder alone has the name of its whole model.
    pub model_type: &'static str,
    /// The rows of the embedding, and the logits of a token.
    pub vocab_size: usize,
    /// The width of the residual stream.
    pub hidden_size: usize,
    /// How each layer begins: `"full_attention"`, `"linear_attention"`, `"mlp"` or `"moe"`.
    pub layer_types: Vec<&'static str>,
    /// Whether the embedding and the head are one matrix in a checkpoint that stores only one of them.
    pub tie_word_embeddings: bool,
    /// The tokens that end a text or a turn: those of `generation_config.json`, or else those of `config.json`, and then
    /// the tokenizer's.
    pub eos_token_ids: Vec<u32>,
    family: &'static Family,
    path: PathBuf,
    entries: Map<String, Value>,
}

impl Config {
    /// Reads a folder's `config.json`, and the end tokens in its generation config and tokenizer if it has them.
    pub fn load(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        if !folder.is_dir() {
            return Err(broken(folder, "expected a folder that holds config.json and the weights"));
        }
        let path = folder.join("adapter_config.json");
        if files::is_present(&path) {
            let advice =
                "sennit runs no adapter: merge it with PEFT's merge_and_unload(), and save that to a new folder";
            return Err(Error::NotImplemented(broken(&path, advice).to_string()));
        }
        let path = folder.join("config.json");
        let entries = files::read_json(&path)?;
        let top = Object::new(&path, &entries);
        let family = family_of(&top)?;
        let text = text_of(family, &top)?;
        refuse_other_models(&top, &text)?;
        let listed = end_tokens::listed(&top)?.or(end_tokens::listed(&text)?).unwrap_or_default();
        let mut config = Self {
            model_type: family.model_type,
            vocab_size: text.size("vocab_size", None, MAX_VOCABULARY)?,
            hidden_size: text.size("hidden_size", None, MAX_WIDTH)?,
            layer_types: Vec::new(),
            tie_word_embeddings: top.flag("tie_word_embeddings")? || text.flag("tie_word_embeddings")?,
            eos_token_ids: end_tokens::load(folder, listed)?,
            family,
            path,
            entries,
        };
        let layers = config.parts(&Source::default())?.layers;
        config.layer_types = layers.iter().map(|blocks| layer_type(&blocks[0].mixer)).collect();
        Ok(config)
    }

    pub(super) fn top(&self) -> Object<'_> {
        Object::new(&self.path, &self.entries)
    }

    /// The object that describes the text decoder.
    pub(super) fn text(&self) -> Result<Object<'_>> {
        text_of(self.family, &self.top())
    }

    /// The layers and the last norm, on the source's tensors.
    pub(super) fn parts(&self, source: &Source) -> Result<Parts> {
        (self.family.parts)(&self.text()?, &Module::new(source, self.hidden_size))
    }
}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Config({}, {} layers, from {})", self.model_type, self.layer_types.len(), self.path.display())
    }
}

fn family_of(top: &Object<'_>) -> Result<&'static Family> {
    let name = top.text("model_type")?.unwrap_or_default();
    let is_named =
        |it: &&Family| name == it.model_type || it.nested && name.strip_suffix("_text") == Some(it.model_type);
    let names = || FAMILIES.iter().map(|family| family.model_type).collect::<Vec<_>>().join(", ");
    FAMILIES.iter().find(is_named).ok_or_else(|| top.unsupported("model_type", names()))
}

fn text_of<'a>(family: &Family, top: &Object<'a>) -> Result<Object<'a>> {
    Ok(if family.nested { top.object("text_config")? } else { None }.unwrap_or_else(|| top.clone()))
}

/// Every key that changes what transformers computes is read by the family, or is here with the values that we run.
fn refuse_other_models(top: &Object<'_>, text: &Object<'_>) -> Result<()> {
    let allowed: [(&str, &[Value], &str); 7] = [
        ("is_causal", &[json!(true)], "causal attention"),
        ("is_encoder_decoder", &[json!(false), Value::Null], "decoders"),
        ("quantization_config", &[Value::Null], "models that are not quantized"),
        ("per_layer_config", &[json!({}), Value::Null], "layers that share one config"),
        ("kv_sharing_modes", &[Value::Null], "layers that each have a cache"),
        ("configuration_files", &[Value::Null], "the model that config.json itself describes"),
        ("transformers_weights", &[json!("model.safetensors"), Value::Null], "weights under their usual names"),
    ];
    allowed.into_iter().try_for_each(|(key, values, supported)| {
        [top, text].into_iter().try_for_each(|object| object.allow(key, values, supported))
    })
}

fn layer_type(mixer: &Mixer<'_>) -> &'static str {
    match mixer {
        Mixer::Attention(_) | Mixer::LatentAttention(_) => "full_attention",
        Mixer::GatedDelta(_) | Mixer::Kda(_) | Mixer::Mamba2(_) => "linear_attention",
        Mixer::Mlp(_) => "mlp",
        Mixer::Experts(_) => "moe",
    }
}
