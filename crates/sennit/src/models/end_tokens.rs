//! The tokens that end a text. A chat model's configs often name only the end of a document, and it is the tokenizer
//! that knows the end of a turn.

use std::path::Path;

use serde::Deserialize;
use serde_json::Value;

use super::files::{self, Object};
use super::text::MAX_TOKENIZER_BYTES;
use crate::Result;

const QWENS: [&str; 2] = ["<|endoftext|>", "<|im_end|>"];

/// What one of the configs lists.
pub(super) fn listed(object: &Object<'_>) -> Result<Option<Vec<u32>>> {
    object.read("eos_token_id", "a token id, or a list of them", |value| {
        value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice).iter().map(token_id).collect()
    })
}

/// Those of `generation_config.json`, or else `configs`, and then the tokenizer's.
pub(super) fn load(folder: &Path, configs: Vec<u32>) -> Result<Vec<u32>> {
    let path = folder.join("generation_config.json");
    let mut ids = listed(&Object::new(&path, &files::read_json_if_present(&path)?))?.unwrap_or(configs);
    for id in tokenizers(folder)? {
        if !ids.contains(&id) {
            ids.push(id);
        }
    }
    Ok(ids)
}

fn tokenizers(folder: &Path) -> Result<Vec<u32>> {
    let path = folder.join("tokenizer_config.json");
    let entries = files::read_json_if_present(&path)?;
    let config = Object::new(&path, &entries);
    let named = config.read("eos_token", "a token's text", |value| value.get("content").unwrap_or(value).as_str())?;
    let mut tokens = Tokens::listed_in(&config)?;
    let path = folder.join("tokenizer.json");
    if named.and_then(|name| tokens.id(name)).is_none() && files::is_present(&path) {
        tokens = files::read_as(&path, MAX_TOKENIZER_BYTES)?;
    }
    let unknown = || config.invalid("eos_token", "a token that added_tokens_decoder or tokenizer.json lists");
    let own = named.map(|name| tokens.id(name).ok_or_else(unknown)).transpose()?;
    Ok(own.into_iter().chain(QWENS.into_iter().filter_map(|name| tokens.id(name))).collect())
}

/// The parts of `tokenizer.json` that give a token its id.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Tokens {
    added_tokens: Vec<Added>,
    model: Model,
}

#[derive(Deserialize)]
struct Added {
    id: u32,
    content: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Model {
    vocab: Value,
}

impl Tokens {
    /// Up to version 4, transformers repeats the added tokens in `tokenizer_config.json`.
    fn listed_in(config: &Object<'_>) -> Result<Self> {
        let added = |(id, token): (&String, &Value)| {
            Some(Added { id: id.parse().ok()?, content: token["content"].as_str()?.into() })
        };
        let all = |tokens: &Value| tokens.as_object()?.iter().map(added).collect();
        let added_tokens = config.read("added_tokens_decoder", "tokens under their ids", all)?.unwrap_or_default();
        Ok(Self { added_tokens, ..Self::default() })
    }

    fn id(&self, name: &str) -> Option<u32> {
        let added = self.added_tokens.iter().find(|token| token.content == name);
        added.map(|token| token.id).or_else(|| token_id(&self.model.vocab[name]))
    }
}

fn token_id(value: &Value) -> Option<u32> {
    value.as_u64()?.try_into().ok()
}
