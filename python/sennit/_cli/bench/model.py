"""A whole Qwen3.5 model with random weights, at batch 1: a prompt, then greedy tokens."""

import copy
import importlib
import inspect
import statistics
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from types import SimpleNamespace
from typing import Any, ClassVar
from unittest import mock

import torch
from torch import Tensor

import sennit
from sennit.models import Qwen35

from . import timing
from .implementations import Implementation, ours
from .measure import Floor, WrongResultError
from .reference import relative_error
from .results import Measurement
from .workloads import Call, Case, Random, Tensors

_CHECKED_STEPS = 3
_PREFILL = "causal_conv1d_fn", "torch_chunk_gated_delta_rule"


@dataclass(frozen=True)
class Sizes:
    """By default those of Qwen3.5-0.8B, whose head is its embedding."""

    vocab_size: int = 248320
    hidden_size: int = 1024
    intermediate_size: int = 3584
    num_hidden_layers: int = 24
    num_key_value_heads: int = 2
    linear_num_key_heads: int = 16
    linear_num_value_heads: int = 16


@dataclass(frozen=True)
class Text(Case):
    """A prompt of `tokens`, and `added` more. A call returns the time at which each came."""

    sizes: Sizes = Sizes()
    added: int = 40

    limits: ClassVar[Mapping[str, float]] = {"logits": 4e-2}

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("logits",)

    @property
    def checked(self) -> tuple[int, int]:
        return 1, 1

    def inputs(self, random: Random) -> Tensors:
        return {"ids": (random.uniform(self.tokens) * (self.sizes.vocab_size - 1)).long()[None]}

    def reference(self, x: Tensors) -> Sequence[Tensor]:
        """The last logits, from transformers in fp32."""
        model = copy.deepcopy(_theirs(self, str(x["ids"].device))).float()
        with _plain_prefill():
            return (model(x["ids"], use_cache=False, logits_to_keep=1 + _CHECKED_STEPS).logits[0],)


def _modeling() -> Any:
    return importlib.import_module("transformers.models.qwen3_5.modeling_qwen3_5")


@contextmanager
def _plain_prefill() -> Iterator[None]:
    """Prefill by transformers is not timed, so it need not compile the kernels of other packages.
    Its decode steps use those that are installed."""
    modeling = _modeling()
    plain = {name: inspect.unwrap(getattr(modeling, name)) for name in _PREFILL}
    with mock.patch.multiple(modeling, **plain):
        yield


def _theirs(case: Text, device: str) -> Any:
    return _random_model(case.sizes, case.heads, case.dtype, torch.device(device).type)


@lru_cache(maxsize=1)
def _random_model(sizes: Sizes, heads: int, dtype: torch.dtype, device: str) -> Any:
    config = _modeling().Qwen3_5TextConfig(
        **vars(sizes), num_attention_heads=heads, tie_word_embeddings=True
    )
    torch.manual_seed(0)
    with torch.device(device):
        model = _modeling().Qwen3_5ForCausalLM._from_config(config, dtype=dtype)
    return model.eval().requires_grad_(False)


@lru_cache(maxsize=1)
def _loaded(theirs: Any) -> Qwen35:
    with tempfile.TemporaryDirectory() as folder:
        theirs.save_pretrained(folder)
        return Qwen35(folder, theirs.device)


def _sennit(case: Text, device: str) -> Call:
    model = _loaded(_theirs(case, device))

    def call(x: Tensors) -> tuple[Tensor]:
        times = [time.perf_counter() for _ in model.stream(x["ids"], case.added, stop=[])]
        return (torch.tensor(times, dtype=torch.float64),)

    return call


def _transformers(case: Text, device: str) -> Call:
    model = _theirs(case, device)

    def call(x: Tensors) -> tuple[Tensor]:
        times: list[float] = []
        clock = SimpleNamespace(put=lambda ids: times.append(time.perf_counter()), end=lambda: None)
        with _plain_prefill():
            model.generate(x["ids"], max_new_tokens=case.added, do_sample=False, streamer=clock)
        return (torch.tensor(times[1:], dtype=torch.float64),)  # the prompt comes first

    return call


def _check(case: Text, model: Qwen35, x: Tensors, into: Measurement) -> None:
    """The logits after a prefill and after each of some decode steps."""
    ids, sequence = x["ids"][0].tolist(), model.sequence(case.tokens)
    with sennit.trace() as calls:
        logits = [sequence.feed(ids[:-_CHECKED_STEPS])]
        logits += [sequence.feed([token]) for token in ids[-_CHECKED_STEPS:]]
    error = relative_error(torch.stack(logits), case.reference(x)[0])
    into.routes, into.errors = sorted({call.route for call in calls}), {"logits": f"{error:.1e}"}
    if problem := case.excess({"logits": error}):
        raise WrongResultError(problem)


def generation(case: Case, who: Implementation, device: str, into: Measurement) -> Floor:
    """The median time between two tokens, by the wall clock, and for ours that of the prefill."""
    assert isinstance(case, Text)
    x, floor = case.inputs(Random(device, case.dtype)), {}
    if who.ours:
        model = _loaded(_theirs(case, device))
        _check(case, model, x, into)
        ids, sequence = x["ids"][0].tolist(), model.sequence(case.tokens)

        def prefill() -> None:
            sequence.reset()
            sequence.feed(ids)[0].item()

        into.values["forward_ms"] = 1e3 * timing.on_host(prefill)
        floor["step_us"] = 1e6 * model.weight_bytes / timing.copy_rate()
    times = who.build(case, device)(x)[0].tolist()
    into.values["step_us"] = 1e6 * statistics.median(b - a for a, b in pairwise(times))
    return floor


SENNIT = ours(_sennit)
TRANSFORMERS = Implementation("transformers", "transformers", "transformers", _transformers)
