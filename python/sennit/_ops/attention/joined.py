"""Attention over tensors that hold q, k and v, or k and v, side by side.

They are read in place, and the gradient is written as one tensor.
"""

from typing import Any

from ..._core.op import declared
from ..._core.signature import Signature
from ..._core.types import Arguments, Array, Result
from .separate import draw_seed, result_specs, with_mask

_WHOLE = None, None, 0, 0


def _results(given: dict[str, Any], _: object) -> dict[str, Any]:
    joined, q, rank = given["joined"], given["q"], 4 if given["cu_seqlens_q"] is None else 3
    if q is None:
        q = joined.new_empty(joined.shape[:-3] + joined.shape[-2:])
    return result_specs(q, rank, joined)


def _function(given: dict[str, Any]) -> str:
    return "flash_attn_func" if given["cu_seqlens_q"] is None else "flash_attn_varlen_func"


_joined = declared(Signature("joined_attention", _results, _function))


def flash_attn_qkvpacked_func(
    qkv: Array,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    learnable_sink: Array | None = None,
) -> Result:
    """`flash_attn_func` of qkv [B, T, 3, H, D]."""
    scores = softmax_scale, causal, window_size, softcap
    options = dropout_p, scores, alibi_slopes, deterministic, return_attn_probs, learnable_sink
    return _attend(qkv, None, _WHOLE, *options)


def flash_attn_kvpacked_func(
    q: Array,
    kv: Array,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    learnable_sink: Array | None = None,
) -> Result:
    """`flash_attn_func` of q and kv [B, T, 2, Hk, D]."""
    scores = softmax_scale, causal, window_size, softcap
    options = dropout_p, scores, alibi_slopes, deterministic, return_attn_probs, learnable_sink
    return _attend(kv, q, _WHOLE, *options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Array,
    cu_seqlens: Array,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    learnable_sink: Array | None = None,
) -> Result:
    """`flash_attn_varlen_func` of qkv [N, 3, H, D]."""
    scores = softmax_scale, causal, window_size, softcap
    options = dropout_p, scores, alibi_slopes, deterministic, return_attn_probs, learnable_sink
    return _attend(qkv, None, (cu_seqlens, cu_seqlens, max_seqlen, max_seqlen), *options)


def flash_attn_varlen_kvpacked_func(
    q: Array,
    kv: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    learnable_sink: Array | None = None,
) -> Result:
    """`flash_attn_varlen_func` of q and kv [Nk, 2, Hk, D]."""
    scores = softmax_scale, causal, window_size, softcap
    options = dropout_p, scores, alibi_slopes, deterministic, return_attn_probs, learnable_sink
    return _attend(kv, q, (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k), *options)


def _attend(
    joined: Array,
    q: Array | None,
    packing: Arguments,
    dropout_p: float,
    scores: Arguments,
    slopes: Array | None,
    deterministic: bool,
    return_attn_probs: bool,
    sink: Array | None,
) -> Result:
    here, there = getattr(q, "device", None), getattr(joined, "device", None)
    if type(q) is type(joined) and here != there:
        raise ValueError(f"kv is on {there}, but q is on {here}")
    terms = sink, slopes, None if dropout_p == 0 else draw_seed(joined, dropout_p)
    arguments = (joined, q, *terms, *packing[:2], *scores, dropout_p, deterministic, *packing[2:])
    if return_attn_probs:
        return with_mask(*_joined(*arguments, into={"lse": ...}))
    return _joined(*arguments)[0]
