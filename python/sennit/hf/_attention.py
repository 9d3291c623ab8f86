"""Softmax attention behind transformers' `AttentionInterface`, and the mask that goes with it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from ._batch import KEYWORD, Batch, find_batch, may_wait

NAME = "sennit"

_UNBOUNDED = -1, -1
# With any of these the scores are not q.k alone.
_UNSUPPORTED = "s_aux", "position_bias", "alibi", "indices", "head_mask"


class _Tokens(NamedTuple):
    """A reordering of rows laid end to end, which puts the padding last.

    Its shapes depend on no value, so it needs no wait for the GPU. The kernel gives zeros past the
    last offset.
    """

    order: Tensor
    inverse: Tensor
    offsets: Tensor

    @staticmethod
    def of(real: Tensor, offsets: Tensor | None = None) -> "_Tokens":
        order = torch.argsort(real.flatten().int(), descending=True, stable=True)
        before = pad(real.flatten().cumsum(0, dtype=torch.int32), (1, 0))
        kept = before[:: real.shape[1]].contiguous() if offsets is None else before[offsets]
        return _Tokens(order, torch.argsort(order), kept)

    def sorted(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1).index_select(0, self.order)


class Mask(NamedTuple):
    """The keys that count. By default all do, and the queries are the last of them.

    Attributes:
        span: For one query in each row, int32 [B]: its first key, and the end of its keys.
        tokens: In any other case, the real queries and the real keys.
    """

    window: tuple[int, int] = _UNBOUNDED
    span: tuple[Tensor, Tensor] | None = None
    tokens: tuple[_Tokens, _Tokens] | None = None

    @property
    def ndim(self) -> int:
        """`generate` may build a mask ahead. Models pass on one of four dimensions untouched."""
        return 4

    def contiguous(self) -> "Mask":
        return self


class Witness:
    """Tells attention layers that get no `Batch` whether the latest forward needed one."""

    ATTRIBUTE = "_sennit_witness"

    def __init__(self, layers: list[Any]) -> None:
        self.layers, self.saw_boundaries = layers, False
        for layer in layers:
            setattr(layer, self.ATTRIBUTE, self)

    def remove(self) -> None:
        for layer in self.layers:
            delattr(layer, self.ATTRIBUTE)


def register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(NAME, attention)
    AttentionMaskInterface.register(NAME, make_mask)


def make_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor,
    kv_offset: int,
    mask_function: Any,
    attention_mask: Tensor | Mask | None,
    device: torch.device,
    local_size: int | None = None,
    use_vmap: bool = False,
    **kwargs: Any,
) -> Mask:
    """Called once in a forward for each kind of layer. Packing comes from the `Batch` instead."""
    if isinstance(attention_mask, Mask):
        return attention_mask
    if use_vmap or mask_function.__name__ == "or_mask":
        raise NotImplementedError(
            "the model adds a pattern of its own to the attention mask: "
            "sennit takes only causality, a sliding window, padding and packing"
        )
    causal = "allow_is_bidirectional_skip" not in kwargs
    window = _UNBOUNDED
    if local_size is not None:
        window = (local_size - 1, 0) if causal else (local_size, local_size)

    # A static cache has slots past the queries, and may count its tokens on the device.
    first_query = q_offset - kv_offset
    flush = not isinstance(first_query, Tensor) and first_query + q_length == kv_length
    if flush and attention_mask is None:
        return Mask(window)
    slots = torch.arange(kv_length, device=device)
    keys = (slots < first_query + q_length).expand(batch_size, -1)
    if attention_mask is not None:
        seen = attention_mask[:, kv_offset : kv_offset + kv_length]
        keys = keys & pad(seen, (0, kv_length - seen.shape[1]))

    decoding = q_length == 1 and not torch.is_grad_enabled()
    if decoding or (flush and may_wait(device)):
        runs = (keys[:, 1:] & ~keys[:, :-1]).sum(1) + keys[:, 0]
        if flush and may_wait(device):
            # No real query sees the padding on its right.
            needless = (runs == keys[:, 0]).all() if causal and q_length > 1 else keys.all()
            if needless:
                return Mask(window)
        if decoding and (attention_mask is None or (may_wait(device) and (runs <= 1).all())):
            first = keys.int().argmax(1).int()
            return Mask(window, span=(first, first + keys.sum(1, dtype=torch.int32)))
    queries = keys.index_select(1, slots[:q_length] + first_query)
    return Mask(window, tokens=(_Tokens.of(queries), _Tokens.of(keys)))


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
    mask = _checked(attention_mask, dropout, kwargs)
    kind = query.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else value.dtype
    q, k, v = (x.to(dtype).transpose(1, 2) for x in (query, key, value))
    causal = kwargs.get("is_causal")
    options = {
        "softmax_scale": scaling,
        "causal": module.is_causal if causal is None else causal,
        "window_size": mask.window,
        "softcap": kwargs.get("softcap") or 0.0,
    }
    batch = kwargs.get(KEYWORD)
    if batch is None:
        batch = _own_batch(module, q, k, mask, kwargs)

    if mask.span is not None:
        first, end = mask.span
        out = flash_attn_with_kvcache(q, k, v, cache_seqlens=end, cache_leftpad=first, **options)
    elif q.shape[1] == 1 < k.shape[1] and mask.tokens is None and not torch.is_grad_enabled():
        out = flash_attn_with_kvcache(q, k, v, **options)
    else:
        options["deterministic"] = torch.are_deterministic_algorithms_enabled()
        out = _differentiable(q, k, v, mask, batch, options)
    return out, None


def _checked(mask: Any, dropout: float, keywords: dict[str, Any]) -> Mask:
    if dropout:
        raise NotImplementedError(
            f"the attention dropout is {dropout}, but sennit has none: "
            "load the model with it set to 0, or call model.eval()"
        )
    for name in _UNSUPPORTED:
        if keywords.get(name) is not None:
            raise NotImplementedError(f"sennit's attention does not support {name}")
    if mask is None:
        window = keywords.get("sliding_window")
        return Mask() if window is None else Mask((window - 1, window - 1))
    if not isinstance(mask, Mask):
        raise prepared_mask_error(mask)
    return mask


def _own_batch(module: Any, q: Tensor, k: Tensor, mask: Mask, keywords: dict[str, Any]) -> Batch:
    """For a model that drops keywords, or one that only shares its config with a patched one."""
    witness = getattr(module, Witness.ATTRIBUTE, None)
    if witness is None:
        whole = mask.tokens is None and q.shape[1] == k.shape[1]
        return find_batch(len(q), q.shape[1], q.device, keywords) if whole else Batch()
    if witness.saw_boundaries:
        raise NotImplementedError(
            f"this model does not pass its keywords on to {type(module).__name__}, "
            "so it can take neither packed rows nor context parallelism"
        )
    return Batch()


def prepared_mask_error(mask: Tensor) -> NotImplementedError:
    return NotImplementedError(
        f"attention_mask has shape {list(mask.shape)}, but sennit cannot apply a prepared mask: "
        "pass a [batch, tokens] mask for padding, and position_ids for packing"
    )


def _differentiable(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask, batch: Batch, options: dict[str, Any]
) -> Any:
    rows, length = q.shape[:2]
    if batch.context is not None:
        out = flash_attn_func(q, k, v, **options, cp_context=batch.context)
        return out if batch.real is None else out * batch.real[..., None, None]

    tokens, longest = mask.tokens, (length, k.shape[1])
    if batch.offsets is not None:
        # Packed rows start on an empty cache, so any further keys are a static one's spare slots.
        k, v, longest = k[:, :length], v[:, :length], (batch.longest, batch.longest)
        if batch.real is None:
            q, k, v = (x.flatten(0, 1) for x in (q, k, v))
            offsets = batch.offsets.to(q.device)
            out = flash_attn_varlen_func(q, k, v, offsets, offsets, *longest, **options)
            return out.unflatten(0, (rows, length))
        tokens = (_Tokens.of(batch.real, batch.offsets),) * 2
    if tokens is None:
        return flash_attn_func(q, k, v, **options)

    queries, keys = tokens
    inputs = queries.sorted(q), keys.sorted(k), keys.sorted(v)
    out = flash_attn_varlen_func(*inputs, queries.offsets, keys.offsets, *longest, **options)
    return out.index_select(0, queries.inverse).unflatten(0, (rows, length))
