//! The tokenizer and its chat template. A conversation arrives as JSON.

use std::path::PathBuf;

use pyo3::prelude::*;
use sennit::models::{self, Chat};

use crate::error::{Error, Result, guard};

#[pyclass(frozen, module = "sennit._native")]
pub struct Tokenizer(models::Tokenizer);

fn chat(json: &str) -> Result<Chat> {
    serde_json::from_str(json)
        .map_err(|error| Error::value(format!("the messages, tools or options are unfit: {error}")))
}

#[pymethods]
impl Tokenizer {
    #[new]
    fn new(py: Python<'_>, folder: PathBuf) -> Result<Self> {
        guard(|| Ok(Self(py.detach(|| models::Tokenizer::load(folder))?)))
    }

    #[getter]
    fn has_chat_template(&self) -> bool {
        self.0.has_chat_template()
    }

    fn encode(&self, py: Python<'_>, text: &str) -> Result<Vec<u32>> {
        guard(|| Ok(py.detach(|| self.0.encode(text))?))
    }

    fn decode(&self, ids: Vec<u32>) -> Result<String> {
        guard(|| Ok(self.0.decode(&ids)?))
    }

    fn apply_chat_template(&self, py: Python<'_>, json: &str) -> Result<String> {
        guard(|| py.detach(|| Ok(self.0.apply_chat_template(&chat(json)?)?)))
    }

    fn encode_chat(&self, py: Python<'_>, json: &str) -> Result<Vec<u32>> {
        guard(|| py.detach(|| Ok(self.0.encode_chat(&chat(json)?)?)))
    }

    fn text_stream(&self) -> TextStream {
        TextStream(self.0.text_stream())
    }
}

#[pyclass(module = "sennit._native")]
pub struct TextStream(models::TextStream);

#[pymethods]
impl TextStream {
    fn push(&mut self, token: u32) -> Result<String> {
        guard(|| Ok(self.0.push(token)?))
    }

    fn finish(&mut self) -> Result<String> {
        guard(|| Ok(self.0.finish()?))
    }
}
