"""Whole language models from Hugging Face folders, run by the Rust crate."""

from ._model import Config, Layer, Qwen35, Sequence
from ._text import Tokenizer

__all__ = ["Config", "Layer", "Qwen35", "Sequence", "Tokenizer"]
