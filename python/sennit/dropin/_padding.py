"""Between padded batches and packed tokens. These only move rows and count them."""

import functools
from collections import deque
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad

_P = ParamSpec("_P")
_R = TypeVar("_R")

_CACHED_CALLS = 4


def tensor_cache(fn: Callable[_P, _R]) -> Callable[_P, _R]:
    """Remembers the last few results, for calls with the very same, unchanged arguments."""
    recent: deque[tuple[Any, Any, _R]] = deque(maxlen=_CACHED_CALLS)

    @functools.wraps(fn)
    def call(*arguments: _P.args, **keywords: _P.kwargs) -> _R:
        given = (*arguments, *keywords.values())
        tensors = [x for x in given if isinstance(x, Tensor)]
        # Inference tensors do not count their changes, and must not reach a later training step.
        if torch.compiler.is_compiling() or torch.is_inference_mode_enabled():
            return fn(*arguments, **keywords)
        if any(x.is_inference() for x in tensors):
            return fn(*arguments, **keywords)
        key = list(map(id, given)), list(keywords), [x._version for x in tensors]
        for known, _, result in tuple(recent):
            if known == key:
                return result
        result = fn(*arguments, **keywords)
        recent.append((key, given, result))  # The arguments stay alive, and so keep their ids.
        return result

    return call


def prepare_lens_from_mask(mask: Tensor) -> Tensor:
    """The int32 count of tokens in each row of a mask [B, T]."""
    return mask.sum(-1, dtype=torch.int32)


def prepare_cu_seqlens_from_mask(mask: Tensor, dtype: torch.dtype | None = torch.int32) -> Tensor:
    """The B + 1 offsets of the rows' tokens, once they are packed."""
    return pad(prepare_lens_from_mask(mask).cumsum(0, dtype=dtype), (1, 0))


def get_unpad_data(attention_mask: Tensor) -> tuple[Tensor, Tensor, int]:
    """The tokens' places in the flattened batch, their int32 offsets, and the longest length."""
    offsets = prepare_cu_seqlens_from_mask(attention_mask)
    longest = max(offsets.diff().tolist(), default=0)
    return attention_mask.flatten().nonzero().flatten(), offsets, longest


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """These rows of the input."""
    return input.index_select(0, indices)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Puts packed tokens in their places in [batch, seqlen, ...], which has zeros elsewhere."""
    padded = hidden_states.new_zeros(batch * seqlen, *hidden_states.shape[1:])
    padded.index_copy_(0, indices.long(), hidden_states)
    return padded.view(batch, seqlen, *padded.shape[1:])


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Packs the tokens of [B, T, ...] that either mask has.

    Returns:
        The tokens, the results of `get_unpad_data`, and the lengths in `attention_mask` alone.
    """
    kept = attention_mask if unused_mask is None else attention_mask + unused_mask
    indices, offsets, longest = get_unpad_data(kept)
    tokens = index_first_axis(hidden_states.flatten(0, 1), indices)
    return tokens, indices, offsets, longest, prepare_lens_from_mask(attention_mask)
