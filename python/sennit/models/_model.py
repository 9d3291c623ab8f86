"""Whole language models from Hugging Face folders, run by the Rust crate: Qwen3.5's decoder."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import torch

from .. import _native
from ._ids import Ids, to_count, to_tokens


@dataclass(frozen=True)
class Config:
    """What a caller needs of `config.json`."""

    vocab_size: int
    hidden_size: int
    layer_types: list[str]
    eos_token_ids: list[int]


class Qwen35:
    """The text decoder in a Hugging Face folder, for inference on one text at a time.

    `device` is by default the current GPU, or the CPU if there is none. `dtype` is that of the
    matrices and activations, by default that of the stored embedding. A broken folder raises
    ValueError, and a model of another kind NotImplementedError. Both name the file and the key.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | str | None = None,
    ) -> None:
        self.device = _device(device)
        name = None if dtype is None else str(dtype).removeprefix("torch.")
        self._model = _native.Model(Path(folder).expanduser(), self.device.index, name)
        self.dtype: torch.dtype = getattr(torch, self._model.dtype)
        self.weight_bytes = self._model.weight_bytes
        self.config = Config(**self._model.config())

    def __repr__(self) -> str:
        return f"Qwen35({len(self.config.layer_types)} layers, {self.dtype}, {self.device})"

    def __call__(self, ids: Ids) -> torch.Tensor:
        """The logits after each token of a text, [T, vocab_size]."""
        tokens = to_tokens("ids", ids)
        return self.sequence(max(len(tokens), 1)).feed(tokens, all_logits=True)

    def generate(self, ids: Ids, max_new_tokens: int, *, stop: Ids | None = None) -> list[int]:
        """The tokens that follow a prompt, chosen greedily.

        They end with one of `stop`, by default `config.eos_token_ids`, or at `max_new_tokens`.
        Logits that are NaN raise RuntimeError.
        """
        return list(self.stream(ids, max_new_tokens, stop=stop))

    def stream(self, ids: Ids, max_new_tokens: int, *, stop: Ids | None = None) -> Iterator[int]:
        """Like `generate`, but yields each token as soon as it is known."""
        tokens, count = to_tokens("ids", ids), to_count("max_new_tokens", max_new_tokens)
        ends = self._ends(stop)
        sequence = self.sequence(max(len(tokens) + count, 1))
        sequence._sequence.feed(tokens, None)
        return sequence.stream(count, stop=ends)

    def sequence(self, capacity: int, *, piece_tokens: int | None = None) -> "Sequence":
        """Empty caches for `capacity` tokens. A long prompt runs `piece_tokens` at a time."""
        return Sequence(self, capacity, piece_tokens)

    def layer(self, index: int, capacity: int = 4096) -> "Layer":
        """One decoder layer, with an empty cache of its own for `capacity` tokens."""
        return Layer(self, index, capacity)

    def _ends(self, stop: Ids | None) -> list[int]:
        return self.config.eos_token_ids if stop is None else to_tokens("stop", stop)


class Sequence:
    """The caches of one text, from `Qwen35.sequence`. One thread may use it at a time."""

    def __init__(self, model: Qwen35, capacity: int, piece_tokens: int | None) -> None:
        self.model, self.capacity = model, to_count("capacity", capacity)
        piece = None if piece_tokens is None else to_count("piece_tokens", piece_tokens)
        self._sequence = model._model.sequence(self.capacity, piece)

    def __len__(self) -> int:
        return len(self._sequence)

    def feed(self, ids: Ids, *, all_logits: bool = False) -> torch.Tensor:
        """Appends tokens. Returns the logits after the last, [vocab_size], or after each.

        Ctrl-C stops a prompt between its pieces, and `len` then says how many tokens were taken.
        """
        tokens, model = to_tokens("ids", ids), self.model
        shape = len(tokens) if all_logits else 1, model.config.vocab_size
        logits = torch.empty(shape, dtype=model.dtype, device=model.device)
        self._sequence.feed(tokens, logits)
        return logits if all_logits else logits[0]

    def stream(self, max_new_tokens: int, *, stop: Ids | None = None) -> Iterator[int]:
        """Appends and yields greedy tokens, as `Qwen35.stream`.

        A token for which there is no room raises ValueError. After that, or after Ctrl-C, the
        sequence ends with the last token that was yielded.
        """
        return self._continue(to_count("max_new_tokens", max_new_tokens), self.model._ends(stop))

    def _continue(self, count: int, ends: list[int]) -> Iterator[int]:
        # Python handles signals after a call, but not between an iterator's item and its yield.
        for token in islice(iter(self._sequence.append_greedy, None), count):
            yield token
            if token in ends:
                break
        self._sequence.settle()

    def reset(self) -> None:
        """Forgets the text, and keeps the memory and the CUDA graph."""
        self._sequence.reset()


class Layer:
    """One decoder layer, from `Qwen35.layer`. Each call continues the text of the calls before.

    `cache` holds "keys" and "values" of which `length` rows are filled, or "state" and "conv".
    """

    def __init__(self, model: Qwen35, index: int, capacity: int) -> None:
        self.model, self.index, self.length = model, to_count("index", index), 0
        self.cache = {
            name: torch.zeros(shape, dtype=getattr(torch, dtype), device=model.device)
            for name, dtype, shape in model._model.cache_specs(
                index, to_count("capacity", capacity)
            )
        }
        self.type = model.config.layer_types[index]

    def __call__(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        """Runs x, [T, hidden_size], and returns the scratch buffers. The last, "x_out", is the
        layer's output."""
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"x has type {type(x).__name__}: expected a torch tensor")
        if x.requires_grad and torch.is_grad_enabled():
            raise NotImplementedError("x requires a gradient, but a model's layer has no backward")
        cache = tuple(self.cache.values())
        buffers = self.model._model.run_layer(self.index, x.contiguous(), cache, self.length)
        self.length += len(x)
        return buffers


def _device(given: torch.device | str | int | None) -> torch.device:
    if given is None:
        given = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(given)
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise ValueError(f"device is {device}: expected cpu or cuda")
    if not torch.cuda.is_available():
        raise RuntimeError(f"device is {device}, but torch sees no GPU")
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device
