"""Texts that a model continues together."""

from dataclasses import dataclass
from typing import NamedTuple, SupportsFloat

from .. import _native
from ._ids import Ids, to_count, to_limit, to_tokens


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How one sequence's tokens are chosen, as in `sennit.sample`. The default is greedy.

    Without a temperature, any of `top_k`, `top_p`, `min_p` and `seed` samples at 1. The model's end
    tokens are not chosen before `min_new_tokens` others. A draw depends only on `seed` and its
    position, and without a seed each sequence takes a new one.
    """

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    min_new_tokens: int = 0
    seed: int | None = None

    def __post_init__(self) -> None:
        for name in "temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty":
            given = getattr(self, name)
            if not isinstance(given, SupportsFloat) and given is not getattr(Sampling, name):
                raise TypeError(f"{name} has type {type(given).__name__}: expected a number")
        to_limit("top_k", self.top_k)
        to_count("min_new_tokens", self.min_new_tokens)
        to_count("seed", 0 if self.seed is None else self.seed, bits=64)


GREEDY = Sampling()


def checked(sampling: Sampling) -> Sampling:
    if not isinstance(sampling, Sampling):
        raise TypeError(f"sampling has type {type(sampling).__name__}: expected a Sampling")
    return sampling


class Token(NamedTuple):
    """What a step gave a sequence. `log_prob` is the model's, before any setting of sampling."""

    handle: int
    id: int
    log_prob: float


class Completion(NamedTuple):
    """What was generated after one prompt."""

    tokens: list[int]
    log_probs: list[float]


class Batch:
    """Sequences that join and leave between steps, from `Model.batch`.

    A full batch or cache raises ValueError and changes nothing. One thread may use it at a time.
    """

    def __init__(self, batch: _native.ModelBatch) -> None:
        self._batch = batch

    def __len__(self) -> int:
        return len(self._batch)

    def add(self, ids: Ids, sampling: Sampling = GREEDY) -> int:
        """Adds a sequence, and returns its handle. Its prompt runs in the next `step`."""
        return self._batch.add(to_tokens("ids", ids), checked(sampling))

    def fork(self, handle: int, sampling: Sampling | None = None) -> int:
        """Adds a sequence that goes on from where another stands, and shares its keys so far.

        By default it samples as its parent does, with draws of its own that repeat for a seed.
        """
        return self._batch.fork(_handle(handle), None if sampling is None else checked(sampling))

    def step(self) -> list[Token]:
        """Gives every sequence one more token. None ends unless it is removed."""
        return list(map(Token._make, self._batch.step()))

    def remove(self, handle: int) -> None:
        """Frees a sequence's place and pages."""
        self._batch.remove(_handle(handle))

    def tokens(self, handle: int) -> list[int]:
        """A sequence's prompt, and the tokens that steps have added."""
        return self._batch.tokens(_handle(handle))


def _handle(given: int) -> int:
    return to_count("handle", given, bits=64)
