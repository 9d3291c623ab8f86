"""Attention over tensors that hold q, k and v, or k and v, side by side. They are read in place."""

from collections.abc import Callable
from typing import Any

from .._core.types import Arguments, Array, Result
from .._ops.attention import flash_attn_func, flash_attn_varlen_func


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
    **keywords: Any,
) -> Result:
    """`flash_attn_func` of qkv [B, T, 3, H, D]."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    rest = *options, deterministic, return_attn_probs
    return _attend(flash_attn_func, (), qkv, 5, rest, keywords)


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
    **keywords: Any,
) -> Result:
    """`flash_attn_func` of q and kv [B, T, 2, Hk, D]."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    rest = *options, deterministic, return_attn_probs
    return _attend(flash_attn_func, (q,), kv, 5, rest, keywords)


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
    **keywords: Any,
) -> Result:
    """`flash_attn_varlen_func` of qkv [N, 3, H, D]."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    lengths = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    rest = *lengths, *options, deterministic, return_attn_probs
    return _attend(flash_attn_varlen_func, (), qkv, 4, rest, keywords)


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
    **keywords: Any,
) -> Result:
    """`flash_attn_varlen_func` of q and kv [Nk, 2, Hk, D]."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    rest = *lengths, *options, deterministic, return_attn_probs
    return _attend(flash_attn_varlen_func, (q,), kv, 4, rest, keywords)


def _attend(
    function: Callable[..., Result],
    before: Arguments,
    packed: Any,
    rank: int,
    rest: Arguments,
    keywords: dict[str, Any],
) -> Result:
    name, count = ("kv", 2) if before else ("qkv", 3)
    if not hasattr(packed, "__dlpack__") or not hasattr(packed, "__getitem__"):
        raise TypeError(f"{name} has type {type(packed).__name__}: expected a tensor with slices")
    if len(packed.shape) != rank or packed.shape[-3] != count:
        tokens = "B, T" if rank == 5 else "N"
        raise ValueError(
            f"{name} has shape {list(packed.shape)}: expected [{tokens}, {count}, H, D]"
        )
    if hasattr(packed, "unbind"):  # whose backward joins the gradients in one pass
        return function(*before, *packed.unbind(-3), *rest, **keywords)
    return function(*before, *(packed[..., i, :, :] for i in range(count)), *rest, **keywords)
