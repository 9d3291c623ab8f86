"""A whole Qwen3.5 model with random weights: prompts, then greedy tokens."""

import copy
import importlib
import inspect
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice, pairwise
from typing import Any, ClassVar
from unittest import mock

import torch
from torch import Tensor

import sennit
from sennit.models import Model, Token

from . import timing
from .implementations import Implementation, ours
from .measure import Floor, judge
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


SIZES_4B = Sizes(248320, 2560, 9216, 32, 4, 16, 32)


@dataclass(frozen=True)
class Text(Case):
    """Prompts of `tokens`, and `added` more. A call returns the time at which each step ended."""

    sizes: Sizes = Sizes()
    added: int = 40

    limits: ClassVar[Mapping[str, float]] = {"logits": 4e-2, "log_probs": 2e-2}

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("logits",)

    @property
    def checked(self) -> tuple[int, int]:
        return 1, 1

    def inputs(self, random: Random) -> Tensors:
        ids = random.uniform(self.batch * self.tokens) * (self.sizes.vocab_size - 1)
        return {"ids": ids.long().view(self.batch, self.tokens)}

    def reference(self, x: Tensors) -> Sequence[Tensor]:
        """The last logits, from transformers in fp32."""
        model = copy.deepcopy(theirs(self, str(x["ids"].device))).float()
        with plain_prefill():
            return (model(x["ids"], use_cache=False, logits_to_keep=1 + _CHECKED_STEPS).logits[0],)


def _modeling() -> Any:
    return importlib.import_module("transformers.models.qwen3_5.modeling_qwen3_5")


@contextmanager
def plain_prefill() -> Iterator[None]:
    """Prefill by transformers is not timed, so it need not compile the kernels of other packages.
    Its decode steps use those that are installed."""
    modeling = _modeling()
    plain = {name: inspect.unwrap(getattr(modeling, name)) for name in _PREFILL}
    with mock.patch.multiple(modeling, **plain):
        yield


def theirs(case: Text, device: str) -> Any:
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
def _loaded(plain: Any) -> Model:
    return Model._copy_of(plain)


def _steps(case: Text, model: Model, x: Tensors) -> Iterator[list[Token]]:
    batch = model.batch(case.batch, case.tokens + case.added)
    for ids in x["ids"].tolist():
        batch.add(ids)
    return (batch.step() for _ in range(case.added))


def _sennit(case: Text, device: str) -> Call:
    model = _loaded(theirs(case, device))

    def call(x: Tensors) -> tuple[Tensor]:
        times = [time.perf_counter() for _ in _steps(case, model, x)]
        return (torch.tensor(times, dtype=torch.float64),)

    return call


def _check(case: Text, model: Model, x: Tensors, into: Measurement) -> None:
    """The logits after a prefill and after each of some decode steps."""
    ids, sequence = x["ids"][0].tolist(), model.sequence(case.tokens)
    with sennit.trace() as calls:
        logits = [sequence.feed(ids[:-_CHECKED_STEPS])]
        logits += [sequence.feed([token]) for token in ids[-_CHECKED_STEPS:]]
    into.routes = sorted({call.route for call in calls})
    want = case.reference({"ids": x["ids"][:1]})[0]
    judge({"logits": relative_error(torch.stack(logits), want)}, case, SENNIT, into)


def _check_batch(case: Text, model: Model, x: Tensors, into: Measurement) -> None:
    """The log-probabilities of the last row's first tokens, in the batch that is timed."""
    with sennit.trace() as calls:
        chosen = [step[-1] for step in islice(_steps(case, model, x), 1 + _CHECKED_STEPS)]
    into.routes = sorted({call.route for call in calls})
    ids = x["ids"].new_tensor([token.id for token in chosen])
    logits = case.reference({"ids": torch.cat([x["ids"][-1], ids[:-1]])[None]})[0]
    want = logits.log_softmax(-1).gather(1, ids[:, None])[:, 0]
    got = want.new_tensor([token.log_prob for token in chosen])
    judge({"log_probs": relative_error(got, want)}, case, SENNIT, into)


def _step_bytes(case: Text, plain: Any) -> int:
    """A step reads the weights and the keys and values, and reads and writes the fp32 states."""
    config, size = plain.config, case.dtype.itemsize
    keys = 2 * case.tokens * config.num_key_value_heads * config.head_dim * size
    state = (
        config.linear_num_value_heads * config.linear_key_head_dim * config.linear_value_head_dim
    )
    row = sum(keys if kind == "full_attention" else 2 * 4 * state for kind in config.layer_types)
    return int(size * plain.num_parameters() + case.batch * row)


def _step_us(case: Text, who: Implementation, device: str, x: Tensors) -> float:
    times = who.build(case, device)(x)[0].tolist()
    return 1e6 * float(statistics.median(b - a for a, b in pairwise(times)))


def decoding(case: Case, who: Implementation, device: str, into: Measurement) -> Floor:
    """The median time between two steps of a batch, by the wall clock."""
    assert isinstance(case, Text)
    x, plain = case.inputs(Random(device, case.dtype)), theirs(case, device)
    if who is SENNIT:
        _check_batch(case, _loaded(plain), x, into)
        torch.cuda.empty_cache()
    into.values["step_us"] = _step_us(case, who, device, x)
    return {"step_us": 1e6 * _step_bytes(case, plain) / timing.copy_rate()}


def generation(case: Case, who: Implementation, device: str, into: Measurement) -> Floor:
    """The median time between two tokens, by the wall clock, and for ours that of the prefill."""
    assert isinstance(case, Text)
    x, floor = case.inputs(Random(device, case.dtype)), {}
    if who.ours:
        model = _loaded(theirs(case, device))
        _check(case, model, x, into)
        ids, sequence = x["ids"][0].tolist(), model.sequence(case.tokens)

        def prefill() -> None:
            sequence.reset()
            sequence.feed(ids)[0].item()

        into.values["forward_ms"] = 1e3 * timing.on_host(prefill)
        floor["step_us"] = 1e6 * model.weight_bytes / timing.copy_rate()
    into.values["step_us"] = _step_us(case, who, device, x)
    return floor


SENNIT = ours(_sennit)
