"""Text to tokens and back, and conversations to text."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from .. import _native
from ._ids import Ids, to_count, to_tokens

_Objects = Sequence[Mapping[str, Any]]


class Tokenizer:
    """The `tokenizer.json` and the chat template of a Hugging Face folder."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._tokenizer = _native.Tokenizer(Path(folder).expanduser())
        self.has_chat_template = self._tokenizer.has_chat_template

    def encode(self, text: str) -> list[int]:
        """The tokens of a text, with any that the tokenizer puts around every text."""
        return self._tokenizer.encode(text)

    def decode(self, ids: Ids) -> str:
        """The text of tokens, special ones included."""
        return self._tokenizer.decode(to_tokens("ids", ids))

    def decode_stream(self, tokens: Iterable[int]) -> Iterator[str]:
        """The same text in pieces, as the tokens come. No piece splits a character."""
        stream = self._tokenizer.text_stream()
        yield from filter(None, (stream.push(to_count("a token", token)) for token in tokens))
        if rest := stream.finish():
            yield rest

    def apply_chat_template(
        self,
        messages: _Objects,
        *,
        tools: _Objects | None = None,
        add_generation_prompt: bool = False,
        **variables: Any,
    ) -> str:
        """The text of a conversation, as transformers gives it with `tokenize=False`.

        `tools` are JSON schemas, and `variables`, such as `enable_thinking`, go to the template.
        """
        chat = _chat(messages, tools, add_generation_prompt, variables)
        return self._tokenizer.apply_chat_template(chat)

    def encode_chat(
        self,
        messages: _Objects,
        *,
        tools: _Objects | None = None,
        add_generation_prompt: bool = True,
        **variables: Any,
    ) -> list[int]:
        """The tokens of that text, which here by default asks for the assistant's reply."""
        return self._tokenizer.encode_chat(_chat(messages, tools, add_generation_prompt, variables))


def _chat(messages: _Objects, tools: _Objects | None, prompt: bool, more: dict[str, Any]) -> str:
    if more.pop("continue_final_message", False) or more.pop("chat_template", None):
        raise NotImplementedError("continue_final_message and chat_template are not supported")
    if more.pop("tokenize", False):
        raise ValueError("tokenize is true: call encode_chat for the tokens")
    own = {"messages": messages, "tools": tools, "add_generation_prompt": bool(prompt)}
    return json.dumps(more | own, allow_nan=False)
