"""Softmax attention behind transformers' `AttentionInterface`."""

import inspect
from typing import Any

import torch
from torch import Tensor

import sennit

from . import _blackwell
from ._batch import KEYWORD, Batch, find_batch, settle
from ._checks import forbid, refuse_unknown
from ._families import has_only_attention
from ._mask import Mask, Tokens, make_mask, prepared_mask_error
from ._packing import find_restarts, read_marks

NAME = "sennit"
# Set on the attention layers of a patched model.
PATCHED = "_sennit_patched"

_OBEYED = KEYWORD, "s_aux", "sliding_window", "softcap"


def register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(NAME, attention)
    AttentionMaskInterface.register(NAME, make_mask)


def keywords_of_others() -> set[str]:
    """The keywords that transformers' own attention functions read."""
    from transformers import AttentionInterface

    functions = AttentionInterface().values()
    return {"sinks"}.union(*(inspect.signature(each).parameters for each in functions))


def attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Takes [B, H, T, D], with the cache in key and value, and returns [B, T, H, Dv]."""
    if kwargs.get("s_aux") is None and module._parameters.get("sinks") is not None:
        raise NotImplementedError(f"{type(module).__name__} has sinks, but does not pass s_aux")
    mask = _checked(attention_mask, kwargs.get("sliding_window"))
    kind = query.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else value.dtype
    q, k, v = (x.to(dtype).transpose(1, 2) for x in (query, key, value))
    if mask.keys not in (None, k.shape[1]) and (mask.span or mask.tokens):
        raise ValueError(
            f"the mask was made for {mask.keys} keys, but a layer has {k.shape[1]}: if layers were "
            "removed, renumber each layer_idx and update the config"
        )
    batch = kwargs.get(KEYWORD, mask.batch)
    refuse_unknown(module, kwargs, _OBEYED if batch is None else _OBEYED + batch.strays)
    is_plain = batch is not None and batch.offsets is None and batch.context is None
    if (cut := mask.queries - q.shape[1]) > 0 and not (is_plain and mask.tokens is None):
        whole = torch.nn.functional.pad(query, (0, 0, cut, 0)), key, value, mask, dropout, scaling
        return attention(module, *whole, **kwargs)[0][:, cut:], None
    if batch is None:
        batch = Batch() if hasattr(module, PATCHED) else _own_batch(module, q, k, mask, kwargs)

    causal = kwargs.get("is_causal")
    options: dict[str, Any] = {
        "softmax_scale": scaling,
        "causal": module.is_causal if causal is None else causal,
        "window_size": mask.window,
        "softcap": kwargs.get("softcap") or 0.0,
        "learnable_sink": kwargs.get("s_aux"),
    }
    step = q.shape[1] == 1 < k.shape[1] and mask.tokens is None and not torch.is_grad_enabled()
    if (step or mask.span is not None) and not (dropout or q.shape[3] % 8 or v.shape[3] % 8):
        if mask.span is not None:
            options["cache_leftpad"], options["cache_seqlens"] = mask.span
        return sennit.flash_attn_with_kvcache(q, k, v, **options), None
    if mask.span is not None:
        mask = mask._replace(tokens=_tokens_in(mask.span, k.shape[1]))
    options["dropout_p"] = dropout or 0.0
    options["deterministic"] = torch.are_deterministic_algorithms_enabled()
    return _differentiable(q, k, v, mask, batch, options), None


def _tokens_in(span: tuple[Tensor, Tensor], keys: int) -> tuple[Tokens, Tokens]:
    """For a step that the cache call cannot take."""
    first, end = (x[:, None] for x in span)
    slots = torch.arange(keys, device=first.device)
    return Tokens.of(torch.ones_like(first, dtype=torch.bool)), Tokens.of(
        (slots >= first) & (slots < end)
    )


def _checked(mask: Any, window: int | None) -> Mask:
    if mask is None:
        return Mask() if window is None else Mask((window - 1, window - 1))
    if not isinstance(mask, Mask):
        raise prepared_mask_error(mask)
    return mask


def _own_batch(module: Any, q: Tensor, k: Tensor, mask: Mask, keywords: dict[str, Any]) -> Batch:
    """For a model that is not patched, but was loaded with our name or shares such a config."""
    rows, length = q.shape[:2]
    if length == 1:
        return Batch()
    marks = read_marks(keywords | {"attention_mask": mask}, q, cached=True)
    real, restarts = settle(marks, find_restarts(marks, rows, length))
    if restarts is not None and not (length == k.shape[1] and has_only_attention(module.config)):
        forbid(
            restarts,
            NotImplementedError,
            f"the rows are packed, but this model only has attn_implementation={NAME!r}, which "
            "does not reach its other layers or its cache: call sennit.hf.patch on it",
        )
        restarts = None
    return find_batch(real, restarts, marks.offsets)


def _differentiable(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, batch: Batch, options: dict[str, Any]
) -> Any:
    rows, length = q.shape[:2]
    if batch.context is not None:
        out = sennit.flash_attn_func(q, k, v, **options, cp_context=batch.context)
        return out if batch.real is None else out * batch.real[..., None, None]

    tokens, longest = mask.tokens, (length, k.shape[1])
    if batch.offsets is not None:
        # Packed rows start on an empty cache, so any further keys are a static one's spare slots.
        k, v, longest = k[:, :length], v[:, :length], (batch.longest, batch.longest)
        if batch.tokens is None:
            q, k, v = (x.flatten(0, 1) for x in (q, k, v))
            offsets = batch.offsets, batch.offsets
            out = sennit.flash_attn_varlen_func(q, k, v, *offsets, *longest, **options)
            return out.unflatten(0, (rows, length))
        tokens = batch.tokens, batch.tokens
    if tokens is None:
        out = _blackwell.attend(q, k, v, options)
        return sennit.flash_attn_func(q, k, v, **options) if out is None else out

    queries, keys = tokens
    inputs = queries.sorted(q), keys.sorted(k), keys.sorted(v), queries.offsets, keys.offsets
    out = sennit.flash_attn_varlen_func(*inputs, *longest, **options)
    return out.index_select(0, queries.inverse).unflatten(0, (rows, length))
