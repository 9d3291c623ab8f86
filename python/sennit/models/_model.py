"""A text decoder of any family, and the caches of a single text."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from .. import _native
from ._batch import GREEDY, Batch, Completion, Sampling, checked
from ._ids import Ids, to_count, to_limit, to_tokens


@dataclass(frozen=True)
class Config:
    """What a caller needs of `config.json`."""

    vocab_size: int
    hidden_size: int
    layer_types: list[str]
    eos_token_ids: list[int]
    model_type: str


class Model:
    """The text decoder in a Hugging Face folder, for inference.

    `device` is by default the current GPU, or the CPU if there is none. `dtype` is that of the
    matrices and activations, by default that of the stored embedding. A broken folder raises
    ValueError, and a model of another kind NotImplementedError. Both name the file and the key.
    """

    _WITH_LAYERS = False

    def __init__(
        self,
        folder: str | os.PathLike[str],
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | str | None = None,
    ) -> None:
        device, path = _device(device), Path(folder).expanduser()
        name = None if dtype is None else str(dtype).removeprefix("torch.")
        self._hold(_native.Model(path, device.index, name, self._WITH_LAYERS), device)

    def _hold(self, model: _native.Model, device: torch.device) -> None:
        self._model, self.device = model, device
        self.dtype: torch.dtype = getattr(torch, model.dtype)
        self.weight_bytes = model.weight_bytes
        self.config = Config(**model.config())

    @staticmethod
    def _copy_of(theirs: Any) -> "Model":
        """With the weights of a plain transformers model, which never touch the disk."""
        first, tensors = theirs.get_input_embeddings().weight.detach(), theirs.state_dict().items()
        with tempfile.TemporaryDirectory() as folder:
            theirs.config.save_pretrained(folder)
            model = Model.__new__(Model)
            model._hold(_native.Model.with_tensors(Path(folder), first, [*tensors]), first.device)
        return model

    def __repr__(self) -> str:
        layers = len(self.config.layer_types)
        return f"{type(self).__name__}({layers} layers, {self.dtype}, {self.device})"

    def __call__(self, ids: Ids) -> torch.Tensor:
        """The logits after each token of a text, [T, vocab_size]."""
        tokens = to_tokens("ids", ids)
        return self.sequence(max(len(tokens), 1)).feed(tokens, all_logits=True)

    def sampling(self) -> Sampling:
        """What `generation_config.json` recommends, and else transformers' defaults."""
        return Sampling(**self._model.sampling())

    def generate(
        self, ids: Ids, max_new_tokens: int, *, stop: Ids | None = None, sampling: Sampling = GREEDY
    ) -> list[int]:
        """The tokens that follow a prompt.

        They end with one of `stop`, by default `config.eos_token_ids`, or at `max_new_tokens`.
        Logits that are NaN raise RuntimeError.
        """
        return list(self.stream(ids, max_new_tokens, stop=stop, sampling=sampling))

    def stream(
        self, ids: Ids, max_new_tokens: int, *, stop: Ids | None = None, sampling: Sampling = GREEDY
    ) -> Iterator[int]:
        """Like `generate`, but yields each token as soon as it is known."""
        tokens, count = to_tokens("ids", ids), to_count("max_new_tokens", max_new_tokens, bits=64)
        ends, batch = self._ends(stop), self.batch(1, self._model.capacity_for(len(tokens), count))
        batch.add(tokens, sampling)
        return _until(ends, (batch.step()[0].id for _ in range(count)))

    def generate_batch(
        self,
        prompts: Iterable[Ids],
        max_new_tokens: int,
        *,
        stop: Ids | None = None,
        sampling: Sampling = GREEDY,
    ) -> list[Completion]:
        """Like `generate` for many prompts, with the tokens' log-probabilities.

        Prompt i draws with the seed plus i. Equal prompts in a row are read once, so repeat one for
        several samples.
        """
        texts = [_prompt(f"prompts[{index}]", ids) for index, ids in enumerate(prompts)]
        count = to_count("max_new_tokens", max_new_tokens, bits=64)
        made = self._model.generate_batch(texts, count, checked(sampling), self._ends(stop))
        return list(map(Completion._make, made))

    def batch(
        self,
        max_sequences: int,
        capacity: int,
        *,
        total_tokens: int | None = None,
        piece_tokens: int | None = None,
    ) -> Batch:
        """Empty caches for `max_sequences` texts of up to `capacity` tokens.

        With `total_tokens` they share the keys of so many. Prompts run `piece_tokens` at a time.
        """
        sizes = to_count("max_sequences", max_sequences), to_count("capacity", capacity)
        limits = to_limit("total_tokens", total_tokens), to_limit("piece_tokens", piece_tokens)
        return Batch(self._model.batch(*sizes, limits))

    def sequence(self, capacity: int, *, piece_tokens: int | None = None) -> "Sequence":
        """Empty caches for `capacity` tokens. A long prompt runs `piece_tokens` at a time."""
        return Sequence(self, capacity, piece_tokens)

    def _ends(self, stop: Ids | None) -> list[int]:
        if stop is None:
            return self.config.eos_token_ids
        self._model.check_stop(ends := to_tokens("stop", stop))
        return ends


class Sequence:
    """The caches of one text, from `Model.sequence`. One thread may use it at a time."""

    def __init__(self, model: Model, capacity: int, piece_tokens: int | None) -> None:
        self.model, self.capacity = model, to_count("capacity", capacity)
        self._sequence = model._model.sequence(
            self.capacity, to_limit("piece_tokens", piece_tokens)
        )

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
        """Appends and yields greedy tokens, as `Model.stream`.

        A token for which there is no room raises ValueError. After that, or after Ctrl-C, the
        sequence ends with the last token that was yielded.
        """
        return self._continue(to_count("max_new_tokens", max_new_tokens), self.model._ends(stop))

    def _continue(self, count: int, ends: list[int]) -> Iterator[int]:
        yield from _until(ends, islice(iter(self._sequence.append_greedy, None), count))
        self._sequence.settle()

    def reset(self) -> None:
        """Forgets the text, and keeps the memory and the CUDA graph."""
        self._sequence.reset()


def _until(ends: list[int], tokens: Iterator[int]) -> Iterator[int]:
    # Python handles signals after a call, but not between an iterator's item and its yield.
    for token in tokens:
        yield token
        if token in ends:
            break


def _prompt(name: str, ids: Ids) -> list[int]:
    """A lone id would let one prompt pass for many."""
    if not isinstance(ids, Iterable) or getattr(ids, "ndim", 1) == 0:
        raise TypeError(f"{name} has type {type(ids).__name__}: expected a list of token ids")
    return to_tokens(name, ids)


def _device(given: torch.device | str | int | None) -> torch.device:
    if given is None:
        given = "cuda" if torch.cuda.is_available() else "cpu"
    refusal = f"device is {given}: expected cpu, cuda or cuda:N"
    try:
        device = torch.device("cuda", given) if isinstance(given, int) else torch.device(given)
    except (RuntimeError, TypeError):
        raise ValueError(refusal) from None
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise ValueError(refusal)
    if not torch.cuda.is_available():
        raise RuntimeError(f"device is {device}, but torch sees no GPU")
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device
