"""Whole language models from Hugging Face folders, run by the Rust crate."""

from ._batch import Batch, Completion, Sampling, Token
from ._model import Config, Model, Sequence
from ._qwen35 import Layer, Qwen35
from ._text import Tokenizer

__all__ = [
    "Batch",
    "Completion",
    "Config",
    "Layer",
    "Model",
    "Qwen35",
    "Sampling",
    "Sequence",
    "Token",
    "Tokenizer",
]
