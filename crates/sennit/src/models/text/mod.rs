//! Text to tokens and back, and conversations to text, as a Hugging Face folder prescribes.

mod chat;
mod jinja;
mod json;

use std::fmt::{self, Display};
use std::path::Path;
use std::sync::Arc;

pub use chat::Chat;

use super::files::{self, Object};
use crate::{Error, Result, error::ensure};

/// Qwen3.5's has 20 MB.
pub(super) const MAX_TOKENIZER_BYTES: u64 = 256 << 20;

/// A folder's `tokenizer.json` and its chat template. Its clones share them.
#[derive(Clone)]
pub struct Tokenizer(Arc<(tokenizers::Tokenizer, chat::Templates, u64)>);

/// The vocabulary of the folder's model, whatever its family, or 0. It is often padded past the tokenizer's.
fn models_vocabulary(folder: &Path) -> Result<u64> {
    let path = folder.join("config.json");
    let entries = files::read_json_if_present(&path)?;
    let top = Object::new(&path, &entries);
    let size = |object: &Object<'_>| object.read("vocab_size", "a whole number", |it| it.as_u64());
    let nested = top.object("text_config")?.as_ref().map(size).transpose()?.flatten();
    Ok(nested.max(size(&top)?).unwrap_or(0))
}

fn failed(error: impl Display) -> Error {
    Error::Value(format!("the tokenizer failed: {error}"))
}

impl Tokenizer {
    /// Reads them. An error names the file.
    pub fn load(folder: impl AsRef<Path>) -> Result<Self> {
        let path = folder.as_ref().join("tokenizer.json");
        let mut inner: tokenizers::Tokenizer = files::read_as(&path, MAX_TOKENIZER_BYTES)?;
        // transformers saves the truncation and padding of a tokenizer's latest call, and ignores them when it loads.
        inner.with_truncation(None).map_err(failed)?.with_padding(None);
        Ok(Self(Arc::new((inner, chat::Templates::load(folder.as_ref())?, models_vocabulary(folder.as_ref())?))))
    }

    /// The tokens of a text, with any that the tokenizer puts around every text.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.tokens(text, true)
    }

    fn tokens(&self, text: &str, framed: bool) -> Result<Vec<u32>> {
        Ok(self.0.0.encode_fast(text, framed).map_err(failed)?.get_ids().to_vec())
    }

    /// The text of tokens, special ones included. An id that only pads the model's vocabulary has none.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        ids.iter().try_for_each(|&id| self.check_id(id))?;
        self.0.0.decode(ids, false).map_err(failed)
    }

    fn check_id(&self, id: u32) -> Result<()> {
        ensure!(
            u64::from(id) < self.0.2 || self.0.0.id_to_token(id).is_some(),
            "token {id} is outside the vocabulary: tokenizer.json lacks it, and config.json has no vocab_size above it"
        );
        Ok(())
    }

    /// Decodes tokens as they come.
    pub fn text_stream(&self) -> TextStream {
        TextStream { tokenizer: self.clone(), ids: Vec::new(), shown: String::new(), shown_ids: 0 }
    }

    /// Whether the folder has a chat template.
    pub fn has_chat_template(&self) -> bool {
        !self.0.1.is_empty()
    }

    /// The text of a conversation, as transformers' `apply_chat_template` gives it.
    pub fn apply_chat_template(&self, chat: &Chat) -> Result<String> {
        self.0.1.render(chat)
    }

    /// The tokens of that text.
    pub fn encode_chat(&self, chat: &Chat) -> Result<Vec<u32>> {
        self.0.1.check_encoding()?;
        self.tokens(&self.apply_chat_template(chat)?, false)
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tokenizer({} tokens)", self.0.0.get_vocab_size(true))
    }
}

/// Turns tokens into pieces of text. A token may hold part of a character, which is kept back until it is whole.
#[derive(Debug, Clone)]
pub struct TextStream {
    tokenizer: Tokenizer,
    /// The latest tokens. The first `shown_ids` give the context, and their text is `shown`.
    ids: Vec<u32>,
    shown: String,
    shown_ids: usize,
}

impl TextStream {
    /// The text that this token completes, which may be none.
    pub fn push(&mut self, token: u32) -> Result<String> {
        self.tokenizer.check_id(token)?;
        let Self { tokenizer, ids, shown, shown_ids } = self;
        let piece = tokenizers::step_decode_stream(&tokenizer.0.0, vec![token], false, ids, shown, shown_ids);
        Ok(piece.map_err(failed)?.unwrap_or_default())
    }

    /// What was kept back, with U+FFFD for an unfinished character. The stream then starts anew.
    pub fn finish(&mut self) -> Result<String> {
        let Self { tokenizer, ids, shown, .. } = std::mem::replace(self, self.tokenizer.text_stream());
        Ok(tokenizer.decode(&ids)?.get(shown.len()..).unwrap_or_default().into())
    }
}
