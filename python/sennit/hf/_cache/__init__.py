"""transformers' versions and its cache. Nothing else knows the cache's keyword or its methods."""

import inspect
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.mode import refuse
from .._checks import forbid

OLDEST, NEWEST = (5, 17, 0), (5, 27, 1)

# It has been `cache` since 5.24.
KEYWORDS = "cache", "past_key_values", "cache_params"

_PACKED, _INVARIANT = "sennit_packed", "sennit_invariant"

# From tokens, the state before them and whether they are a decode step, which may overwrite that
# state, to the output and the state after them.
Scan = Callable[[Sequence[Tensor], Tensor | None, bool], tuple[Tensor, Any]]


def is_tested_version() -> bool:
    """Raises for a transformers that is too old."""
    import transformers

    text = transformers.__version__
    version = tuple(int(part) for part in re.findall(r"\d+", text)[:3])
    if version < OLDEST:
        raise NotImplementedError(
            f"transformers is version {text}: sennit.hf needs {OLDEST[0]}.{OLDEST[1]} or later"
        )
    return version <= NEWEST and text.replace(".", "").isdigit()


def given_cache(keywords: dict[str, Any]) -> Any:
    for name in KEYWORDS:
        if keywords.get(name) is not None:
            return keywords[name]
    return None


def keyword_of(model: Any) -> str:
    parameters = inspect.signature(type(model).forward).parameters
    return next(name for name in KEYWORDS if name in parameters)


def returned_cache(output: Any) -> Any:
    values: Iterable[Any] = output.values() if isinstance(output, dict) else output
    for value in values:
        if hasattr(value, "get_seq_length"):
            return value
    return None


def with_past(keywords: dict[str, Any], k: Tensor, v: Tensor, layer: int) -> tuple[Tensor, Tensor]:
    """Adds [B, heads, T, D] to the cache among the keywords, if any, and returns all it holds."""
    cache = given_cache(keywords)
    return (k, v) if cache is None else cache.update(k, v, layer)


def will_cache(model: Any, keywords: dict[str, Any]) -> bool:
    """Whether a forward with these keywords has a cache, or makes one."""
    if given_cache(keywords) is not None:
        return True
    wanted = keywords.get("use_cache")
    if wanted is None:
        wanted = getattr(model.config, "use_cache", False)
    checkpoints = getattr(model, "gradient_checkpointing", False) and model.training
    return bool(wanted) and not (checkpoints and torch.is_grad_enabled())


def checkpoints_drop_it() -> bool:
    """Whether a checkpointed layer drops its cache in training mode even without gradients."""
    from transformers.modeling_layers import GradientCheckpointingLayer

    return "__call__" in vars(GradientCheckpointingLayer)


def has_past(cache: Any, recurrent_layer: int | None) -> bool | Tensor:
    """A static cache of keys alone counts its tokens on the device."""
    if cache is None:
        return False
    if recurrent_layer is not None:
        return bool(cache.has_previous_state(recurrent_layer, state_idx=0))
    past: bool | Tensor = cache.get_seq_length() > 0
    return past


def mark_packed(cache: Any, packed: bool | Tensor) -> None:
    if cache is not None and (packed is not False or hasattr(cache, _PACKED)):
        setattr(cache, _PACKED, packed)


def refuse_after_packed(cache: Any, past: bool | Tensor) -> None:
    if (packed := getattr(cache, _PACKED, False)) is not False:
        forbid(
            packed & past,
            NotImplementedError,
            "the cache was filled by a packed row, so it holds several sequences and cannot be "
            "continued: give each sequence a row of its own",
        )


def mark_mode(cache: Any, is_invariant: bool) -> None:
    if cache is not None and (is_invariant or hasattr(cache, _INVARIANT)):
        setattr(cache, _INVARIANT, is_invariant)


def refuse_other_mode(cache: Any, past: bool | Tensor) -> None:
    if not getattr(cache, _INVARIANT, False):
        forbid(past, NotImplementedError, str(refuse("the cache was filled outside the block")))


class Memory:
    """One recurrent layer's part of a cache, and whether that held tokens before this forward."""

    def __init__(self, cache: Any, layer: int) -> None:
        self.cache, self.index, self.past = cache, layer, has_past(cache, layer) is True
        # A cache that is to be cropped keeps each state, so that no step may overwrite one.
        self.records = layer < len(cache.layers) and cache.layers[layer].record_past
        self.in_place = self.past and not self.records

    @property
    def layer(self) -> Any:
        return self.cache.layers[self.index]

    def columns(self) -> Tensor:
        """The convolution's last inputs, [B, channels, L]."""
        columns: Tensor = self.layer.conv_states[0]
        return columns

    def append(self, x: Tensor, width: int) -> None:
        self.cache.update_conv_state(x, self.index, conv_kernel_size=width)

    def count_step(self) -> None:
        """For a step that changed the columns in place."""
        if hasattr(self.cache, "increase_count"):
            self.cache.increase_count(self.index, 0)

    def recur(self, scan: Scan, tokens: Sequence[Tensor], differentiable: bool) -> Tensor:
        """Runs `scan` from the cached state, and stores the states that the cache wants."""
        length = tokens[0].shape[1]
        state = self.layer.recurrent_states[0] if self.past else None
        differentiable |= torch.is_grad_enabled() and state is not None and state.requires_grad
        if length == 1 and self.in_place and not differentiable:
            return scan(tokens, state, True)[0]

        kept = 0
        if hasattr(self.cache, "get_recurrent_states_to_keep"):
            kept = min(self.cache.get_recurrent_states_to_keep(self.index), length - 1)
        pieces = (
            zip(*(x.split([length - kept] + kept * [1], 1) for x in tokens), strict=True)
            if kept
            else [tokens]
        )
        outputs, states = [], []
        for piece in pieces:
            step = piece[0].shape[1] == 1 and state is not None and not differentiable
            # A step overwrites its state, and the cache overwrites the one that a backward needs.
            if state is not None and (step or differentiable):
                state = state.clone()
            output, state = scan(piece, state, step)
            outputs.append(output)
            states.append(state)
        self.cache.update_recurrent_state(states if kept else state, self.index)
        return torch.cat(outputs, 1) if kept else outputs[0]
