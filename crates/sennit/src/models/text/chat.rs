//! A conversation, and the folder's templates for it.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::jinja;
use crate::models::files::{self, Object};
use crate::{Error, Result, error::ensure};

/// What a chat template is given.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Chat {
    /// Objects with a `role`, a `content`, and whatever else the template reads.
    pub messages: Vec<Value>,
    /// The JSON schemas of functions that the model may call.
    pub tools: Option<Vec<Value>>,
    /// Whether the text ends with the start of the assistant's turn.
    pub add_generation_prompt: bool,
    /// `None` leaves it to the template.
    pub enable_thinking: Option<bool>,
    /// Any other variables of the template.
    #[serde(flatten)]
    pub variables: Map<String, Value>,
}

impl Chat {
    /// No messages yet, and a text that asks for the assistant's reply.
    pub fn for_reply() -> Self {
        Self { add_generation_prompt: true, ..Self::default() }
    }

    /// With one more message. The usual roles are `system`, `user` and `assistant`.
    #[must_use]
    pub fn with(mut self, role: &str, content: &str) -> Self {
        self.messages.push(json!({ "role": role, "content": content }));
        self
    }
}

/// transformers drops a message's nulls, and gives its reasoning under both names that templates read.
fn tidied((index, message): (usize, &Value)) -> Result<Value> {
    let unfit = || Error::Value(format!("messages[{index}] is {}: expected an object", files::brief(message)));
    let mut fields = message.as_object().ok_or_else(unfit)?.clone();
    fields.retain(|_, value| !value.is_null());
    if let Some(text) = ["reasoning_content", "thinking", "reasoning"].iter().find_map(|key| fields.get(*key)).cloned()
    {
        let (first, last) = (("thinking".into(), text.clone()), ("reasoning_content".into(), text));
        fields = [first].into_iter().chain(fields).chain([last]).collect();
    }
    Ok(fields.into())
}

pub(super) struct Templates {
    folder: PathBuf,
    /// By name, each with its file.
    sources: BTreeMap<String, (PathBuf, String)>,
    /// `bos_token` and the like.
    special_tokens: Map<String, Value>,
    /// Whether the folder asks that control tokens in messages be encoded as text.
    sanitizes: bool,
}

impl Templates {
    pub(super) fn load(folder: &Path) -> Result<Self> {
        let path = folder.join("tokenizer_config.json");
        let entries = files::read_json_if_present(&path)?;
        let config = Object::new(&path, &entries);

        let more = fs::read_dir(folder.join("additional_chat_templates")).into_iter().flatten().flatten();
        let more =
            more.filter_map(|file| Some((file.file_name().to_str()?.strip_suffix(".jinja")?.into(), file.path())));
        let own =
            Some(("default".into(), folder.join("chat_template.jinja"))).filter(|(_, path)| files::is_present(path));
        let read = |(name, path): (String, PathBuf)| files::read_text(&path).map(|source| (name, (path, source)));
        let mut sources: BTreeMap<_, _> = own.into_iter().chain(more).map(read).collect::<Result<_>>()?;
        if sources.is_empty() {
            let named = |name: Option<&str>, text: &Value| Some((name?.into(), (path.clone(), text.as_str()?.into())));
            let all = |value: &Value| match value.as_array() {
                Some(list) => list.iter().map(|each| named(each["name"].as_str(), &each["template"])).collect(),
                None => Some([named(Some("default"), value)?].into()),
            };
            sources = config.read("chat_template", "a template, or a list of named ones", all)?.unwrap_or_default();
        }

        // Only older folders have the map, and transformers reads it only for them.
        let map = folder.join("special_tokens_map.json");
        let map = if config.has("added_tokens_decoder") { Map::new() } else { files::read_json_if_present(&map)? };
        let extra = config.get("extra_special_tokens").and_then(Value::as_object).into_iter().flatten();
        let named = entries.iter().chain(&map).filter(|(key, _)| key.ends_with("_token")).chain(extra);
        let text = |token: &Value| token.get("content").unwrap_or(token).as_str().map(Value::from);
        let special_tokens = named.filter_map(|(key, token)| Some((key.clone(), text(token)?))).collect();
        Ok(Self { folder: folder.into(), sources, special_tokens, sanitizes: config.flag("sanitize_control_tokens")? })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.sources.is_empty()
    }

    pub(super) fn check_encoding(&self) -> Result<()> {
        if !self.sanitizes {
            return Ok(());
        }
        let path = self.folder.join("tokenizer_config.json");
        Err(Error::NotImplemented(format!("{}: sanitize_control_tokens is true, which sennit lacks", path.display())))
    }

    pub(super) fn render(&self, chat: &Chat) -> Result<String> {
        let for_tools = self.sources.get("tool_use").filter(|_| chat.tools.is_some());
        let absent =
            || files::broken(&self.folder, "no chat_template.jinja, or default chat_template in tokenizer_config.json");
        let (path, source) = for_tools.or(self.sources.get("default")).ok_or_else(absent)?;
        ensure!(!chat.messages.is_empty(), "messages is empty: expected at least one");
        let mut variables = self.special_tokens.clone();
        variables.insert("documents".into(), Value::Null);
        variables.extend(chat.variables.clone());
        variables.extend(chat.enable_thinking.map(|flag| ("enable_thinking".into(), flag.into())));
        variables.extend([
            ("messages".into(), chat.messages.iter().enumerate().map(tidied).collect::<Result<_>>()?),
            ("tools".into(), chat.tools.clone().into()),
            ("add_generation_prompt".into(), chat.add_generation_prompt.into()),
        ]);
        jinja::render(source, &variables)
            .map_err(|error| files::broken(path, format_args!("the chat template failed: {error}")))
    }
}
