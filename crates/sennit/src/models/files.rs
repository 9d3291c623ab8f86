//! Opens a folder's files and reads its JSON. Every error names the file, and the key if there is one.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::Read;
use std::ops::RangeInclusive;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::{Error, Result};

/// The most JSON in a file or a header. The index of 100,000 experts' matrices needs a fifth of it.
pub(super) const MAX_JSON_BYTES: u64 = 64 << 20;

pub(super) fn broken(path: &Path, problem: impl Display) -> Error {
    Error::Value(format!("{}: {problem}", path.display()))
}

/// The file and its length. Links are followed, since Hugging Face's cache is made of them.
pub(super) fn open(path: &Path) -> Result<(File, u64)> {
    let metadata = fs::metadata(path).map_err(|error| broken(path, error))?;
    // Opening a pipe would wait for a writer.
    if !metadata.is_file() {
        return Err(broken(path, "this is not a regular file"));
    }
    Ok((File::open(path).map_err(|error| broken(path, error))?, metadata.len()))
}

/// A link that leads nowhere counts, so that reading it fails by name.
pub(super) fn is_present(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

pub(super) fn read_json(path: &Path) -> Result<Map<String, Value>> {
    read_as(path, MAX_JSON_BYTES)
}

/// An absent file has no entries.
pub(super) fn read_json_if_present(path: &Path) -> Result<Map<String, Value>> {
    if is_present(path) { read_json(path) } else { Ok(Map::new()) }
}

/// Without a byte-order mark.
fn read_bytes(path: &Path, most_bytes: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    open(path)?.0.take(most_bytes + 1).read_to_end(&mut bytes).map_err(|error| broken(path, error))?;
    if bytes.len() as u64 > most_bytes {
        return Err(broken(path, format_args!("the file is larger than the limit of {most_bytes} bytes")));
    }
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).map(Vec::from).unwrap_or(bytes))
}

pub(super) fn read_text(path: &Path) -> Result<String> {
    String::from_utf8(read_bytes(path, MAX_JSON_BYTES)?).map_err(|error| broken(path, error))
}

pub(super) fn read_as<T: DeserializeOwned>(path: &Path, most_bytes: u64) -> Result<T> {
    let text = quote_infinities(&read_bytes(path, most_bytes)?);
    serde_json::from_slice(&text)
        .map_err(|error| broken(path, format_args!("expected a JSON object in UTF-8: {}", brief(error))))
}

/// Python writes three numbers that JSON lacks. As strings they pass in a key that we ignore, and fail in one that we read.
fn quote_infinities(mut text: &[u8]) -> Vec<u8> {
    let (mut quoted, mut in_string) = (Vec::with_capacity(text.len()), false);
    while let [first, ..] = text {
        let words = ["Infinity", "-Infinity", "NaN"].map(str::as_bytes);
        if !in_string && let Some(word) = words.into_iter().find(|word| text.starts_with(word)) {
            quoted.extend([b"\"", word, b"\""].concat());
            text = &text[word.len()..];
            continue;
        }
        in_string ^= *first == b'"';
        let (taken, rest) = text.split_at(if *first == b'\\' { text.len().min(2) } else { 1 });
        quoted.extend_from_slice(taken);
        text = rest;
    }
    quoted
}

/// The start of something that a file says, for a message.
pub(super) fn brief(text: impl Display) -> String {
    let text = text.to_string();
    match text.char_indices().nth(200) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text,
    }
}

/// A JSON object that knows where it is. A null counts as absent, except where a method says otherwise.
#[derive(Clone)]
pub(super) struct Object<'a> {
    path: &'a Path,
    /// The keys that lead here, each with a dot after it.
    prefix: String,
    pub(super) entries: &'a Map<String, Value>,
}

impl<'a> Object<'a> {
    pub(super) fn new(path: &'a Path, entries: &'a Map<String, Value>) -> Self {
        Self { path, prefix: String::new(), entries }
    }

    pub(super) fn get(&self, key: &str) -> Option<&'a Value> {
        self.entries.get(key).filter(|value| !value.is_null())
    }

    /// Whether the key is there, be it with a null.
    pub(super) fn has(&self, key: &str) -> bool {
        self.entries.contains_key(key)
    }

    fn describe(&self, key: &str) -> String {
        let found = self.entries.get(key).map_or("missing".into(), brief);
        format!("{}: {}{} is {found}", self.path.display(), self.prefix, brief(key))
    }

    pub(super) fn invalid(&self, key: &str, expected: impl Display) -> Error {
        Error::Value(format!("{}: expected {expected}", self.describe(key)))
    }

    pub(super) fn unsupported(&self, key: &str, supported: impl Display) -> Error {
        Error::NotImplemented(format!("{}, but sennit runs only {supported}", self.describe(key)))
    }

    /// What `convert` makes of the value, if there is one. `expected` says in words what it takes.
    pub(super) fn read<T>(
        &self,
        key: &str,
        expected: impl Display,
        convert: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        self.get(key).map(|value| convert(value).ok_or_else(|| self.invalid(key, expected))).transpose()
    }

    pub(super) fn object(&self, key: &str) -> Result<Option<Self>> {
        let inner = |entries| Self { path: self.path, prefix: format!("{}{key}.", self.prefix), entries };
        Ok(self.read(key, "an object", Value::as_object)?.map(inner))
    }

    pub(super) fn text(&self, key: &str) -> Result<Option<&'a str>> {
        self.read(key, "a string", Value::as_str)
    }

    pub(super) fn flag(&self, key: &str) -> Result<bool> {
        self.flag_or(key, false)
    }

    /// The default stands for a key that is not there. A null is false, as in Python.
    pub(super) fn flag_or(&self, key: &str, default: bool) -> Result<bool> {
        Ok(self.read(key, "true or false", Value::as_bool)?.unwrap_or(default && !self.has(key)))
    }

    /// Refuses a key that is there with a value other than these.
    pub(super) fn allow(&self, key: &str, values: &[Value], supported: &str) -> Result<()> {
        match self.entries.get(key) {
            Some(value) if !values.contains(value) => Err(self.unsupported(key, supported)),
            _ => Ok(()),
        }
    }

    pub(super) fn number(&self, key: &str, range: RangeInclusive<f64>) -> Result<Option<f64>> {
        let expected = format!("a number from {:?} to {:?}", range.start(), range.end());
        self.read(key, expected, |value| value.as_f64().filter(|number| range.contains(number)))
    }

    /// The default stands for a key that is not there. A null is an error.
    pub(super) fn number_or(&self, key: &str, range: RangeInclusive<f64>, default: f64) -> Result<f64> {
        self.number(key, range)?.or((!self.has(key)).then_some(default)).ok_or_else(|| self.invalid(key, "a number"))
    }

    /// A whole number from 1 to `most`.
    pub(super) fn size(&self, key: &str, default: Option<usize>, most: usize) -> Result<usize> {
        let expected = format!("a whole number from 1 to {most}");
        let convert = |value: &Value| value.as_u64()?.try_into().ok().filter(|size| (1..=most).contains(size));
        self.read(key, &expected, convert)?.or(default).ok_or_else(|| self.invalid(key, &expected))
    }
}
