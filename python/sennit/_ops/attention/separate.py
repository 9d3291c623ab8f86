"""Softmax attention under the signatures of flash-attn, and as a struct."""

from dataclasses import dataclass
from typing import Any

from ... import _native
from ..._core import dynamo
from ..._core.op import across_ranks, declared
from ..._core.signature import Derive, Signature
from ..._core.tracing import autocast_dtype, is_traced
from ..._core.types import Array, Result

_CACHES = "k_cache", "v_cache"


def _sizes(x: Any, rank: int) -> tuple[Any, ...]:
    """The first sizes of a tensor, even of one with too few."""
    return (*x.shape, *[1] * rank)[:rank]


def result_specs(q: Any, rank: int, values: Any) -> dict[str, Any]:
    """For fake kernels: the shapes and dtypes of the results, for a q of this rank."""
    import torch

    *batch, queries, heads, _ = _sizes(q, rank)
    out = (*batch, queries, heads, (1, *values.shape)[-1])
    return {"out": (out, q.dtype), "lse": ((*batch, heads, queries), torch.float32)}


def _results(rank: int, values: str) -> Derive:
    return lambda given, _: result_specs(given["q"], rank, given[values])


def _merged_results(given: dict[str, Any], _: object) -> dict[str, Any]:
    import torch

    q, (batch, queries) = given["q"], _sizes(given["q"], 2)
    return {"out": (q.shape, q.dtype), "lse": ((batch, given["num_heads"], queries), torch.float32)}


def _cached(operator: str, rank: int = 4, caches: tuple[str, str] = _CACHES) -> Signature:
    advice = ": train with flash_attn_func" if rank == 4 else " with a block_table"
    derive = _results(rank, caches[1])
    return Signature(operator, derive, advice=advice, detached=("lse",), dtype_of=caches[0])


_MULTIHEAD = Signature("multihead_attention", _merged_results)
_multihead = declared(_MULTIHEAD)
_whole = declared(Signature("attention", _results(4, "v")))
_packed = declared(Signature("varlen_attention", _results(3, "v")))
_paged = declared(_cached("paged_varlen_attention", 3, ("k", "v")))
_read_cache = declared(_cached("cache_attention"))
_append_to_cache = declared(_cached("cache_attention_append"))


def flash_attn_func(
    q: Array,
    k: Array,
    v: Array,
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
    cp_context: object = None,
) -> Result:
    """softmax(softmax_scale q k^T) v over whole sequences, with autograd.

    Masks are aligned at the end: query i stands at p = i + Tk - Tq. A query that sees no key
    gives zeros.

    Args:
        q: [B, Tq, H, D]. The head sizes D and Dv are 1 to 512.
        k: [B, Tk, Hk, D], where Hk divides H. Query head h reads key head h // (H / Hk).
        v: [B, Tk, Hk, Dv].
        dropout_p: The share of the weights that is dropped after the softmax. The others are
            divided by 1 - dropout_p. The mask's seed comes from torch's generator.
        softmax_scale: D ** -0.5 if None.
        causal: Hides the keys after p.
        window_size: (left, right) hides the keys outside p - left to p + right. A negative side
            is unbounded.
        softcap: If positive, a score s becomes softcap tanh(s / softcap).
        alibi_slopes: fp32 [H] or [B, H]. -slope |p - j| is added to the capped score of key j.
        deterministic: The backward gives the same bits every time, as the forward always does.
        return_attn_probs: Returns (out, lse, S_dmask): the log-sum-exp as fp32 [B, H, Tq], which
            has no gradient, and an empty tensor.
        learnable_sink: [H], one more logit in each query's softmax, which has no value.
        cp_context: A `sennit.distributed.Context`, if the tokens are one rank's shard.

    Returns:
        out, [B, Tq, H, Dv] in q's dtype. It is a torch tensor if q is one, and otherwise a
        `sennit.Tensor`.
    """
    if cp_context is not None:
        return across_ranks(flash_attn_func, locals())
    terms = learnable_sink, alibi_slopes, None if dropout_p == 0 else draw_seed(q, dropout_p)
    options = softmax_scale, causal, window_size, softcap, dropout_p, deterministic
    arguments = (q, k, v, *terms, *options)
    if return_attn_probs:
        return with_mask(*_whole(*arguments, into={"lse": ...}))
    return _whole(*arguments)[0]


def flash_attn_varlen_func(
    q: Array,
    k: Array,
    v: Array,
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
    block_table: Array | None = None,
    *,
    learnable_sink: Array | None = None,
) -> Result:
    """`flash_attn_func` for sequences of any lengths that are packed one after another.

    Args:
        q: [Nq, H, D].
        k: [Nk, Hk, D].
        v: [Nk, Hk, Dv].
        cu_seqlens_q, cu_seqlens_k: S + 1 int32 offsets, which start at 0 and never decrease.
        max_seqlen_q, max_seqlen_k: At least the length of the longest sequence.
        alibi_slopes: fp32 [H] or [S, H].
        block_table: int32 [S, max_pages]. k and v are then pages, as in `flash_attn_with_kvcache`,
            and `cu_seqlens_k` only gives the lengths. There is no backward and no dropout.

    Returns:
        out, [Nq, H, Dv], which is 0 past the last offset. The log-sum-exp is [H, Nq].
    """
    offsets, longest = (cu_seqlens_q, cu_seqlens_k), (max_seqlen_q, max_seqlen_k)
    scores = softmax_scale, causal, window_size, softcap
    into = {"lse": ...} if return_attn_probs else None
    if block_table is None:
        terms = learnable_sink, alibi_slopes, None if dropout_p == 0 else draw_seed(q, dropout_p)
        rest = *scores, dropout_p, deterministic, *longest
        results = _packed(q, k, v, *terms, *offsets, *rest, into=into)
    elif dropout_p != 0:
        raise NotImplementedError(f"dropout_p is {dropout_p}, but a block_table has no dropout")
    else:
        places = None, None, block_table, learnable_sink, alibi_slopes
        results = _paged(q, k, v, *offsets, *places, *scores, *longest, into=into)
    return with_mask(*results) if return_attn_probs else results[0]


def flash_attn_with_kvcache(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    k: Array | None = None,
    v: Array | None = None,
    rotary_cos: Array | None = None,
    rotary_sin: Array | None = None,
    cache_seqlens: Array | int | None = None,
    cache_batch_idx: Array | None = None,
    cache_leftpad: Array | None = None,
    block_table: Array | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Array | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    learnable_sink: Array | None = None,
) -> Result:
    """`flash_attn_func` over a cache, for decoding. It has no backward.

    Args:
        q: [B, Tq, H, D].
        k_cache, v_cache: [Bc, Tmax, Hk, D or Dv], or with `block_table` [pages, P, Hk, D or Dv].
            They are never copied, and need a last stride of 1 and head sizes that 8 divides.
        k, v: [B, Tnew, Hk, D or Dv]. They are stored in place from slot `cache_seqlens` on, and
            take part in this call.
        rotary_cos, rotary_sin: [positions, R / 2], which turn the first R features of q and of the
            new keys. R is a multiple of 16, and each slot has a position. New key t takes position
            cache_seqlens + t. So does query t under a mask, and else all take cache_seqlens.
        cache_seqlens: The slots that are filled before the call, as one integer or int32 [B].
            None means all. The caller advances it. A sequence without room is an error.
        cache_batch_idx: int32 [B], the row of the caches that each sequence uses. A negative one
            is padding, whose output is 0. Sequences that store keys cannot share a row.
        cache_leftpad: int32 [B], the slot at which each sequence's keys start.
        block_table: int32 [B, max_pages]. Slot t of sequence b is slot t % P of page
            block_table[b, t // P]. A page that is written cannot be shared. A sequence with no
            filled slot and a negative first page is padding.
        rotary_interleaved: Features pair up as (2i, 2i + 1), and not as (i, i + R / 2).
        num_splits: The most parts into which a GPU splits the keys, or 0 to leave it to sennit.
        return_softmax_lse: Returns (out, lse), with the log-sum-exp as fp32 [B, H, Tq].

    Returns:
        out, [B, Tq, H, Dv] in q's dtype.
    """
    is_tensor = type(cache_seqlens) is not int and hasattr(type(cache_seqlens), "__dlpack__")
    filled = (cache_seqlens, None) if is_tensor else (None, cache_seqlens)
    places = (*filled, cache_batch_idx, cache_leftpad, block_table, learnable_sink, alibi_slopes)
    rest = (*places, softmax_scale, causal, window_size, softcap, num_splits)
    into = {"lse": ...} if return_softmax_lse else None
    if k is None and v is None and rotary_cos is None and rotary_sin is None:
        results = _read_cache(q, k_cache, v_cache, *rest, into=into)
    else:
        new = k, v, rotary_cos, rotary_sin, rotary_interleaved
        results = _append_to_cache(q, k_cache, v_cache, *new, *rest, into=into)
    return results if return_softmax_lse else results[0]


@dataclass(frozen=True, eq=False)
class FlashAttentionGrads:
    """The gradients of q, k and v, each in its input's shape and dtype."""

    grad_q: Result
    grad_k: Result
    grad_v: Result


@dataclass(frozen=True)
class FlashAttention:
    """Multi-head attention with the scale D ** -0.5, where D = dim / num_heads.

    It holds no weights, and keeps nothing between calls. q, k and v are each [B, T, dim] or
    [B, T, H, D]. In the second form k and v may have fewer heads than q.
    """

    dim: int
    num_heads: int
    causal: bool

    def __post_init__(self) -> None:
        if not dynamo.is_compiling():  # every call checks the fields again
            _native.check_flash_attention(self.dim, self.num_heads)

    def forward(self, q: Array, k: Array, v: Array) -> Result:
        """Returns a tensor shaped like q. Torch's autograd can differentiate it."""
        return _multihead(q, k, v, self.dim, self.num_heads, self.causal)[0]

    def backward(
        self, q: Array, k: Array, v: Array, output: Array, grad_output: Array
    ) -> FlashAttentionGrads:
        """Needs no earlier call and no autograd, and gives the same bits every time."""
        given: tuple[Any, ...] = (q, k, v, output, grad_output)
        if (dtype := autocast_dtype(q)) is None:
            return FlashAttentionGrads(*self._gradients(*given))
        from ..._core.with_torch import lowered

        gradients = self._gradients(*(lowered(x, dtype) for x in given))
        return FlashAttentionGrads(
            *(lowered(d, x.dtype) for d, x in zip(gradients, given, strict=False))
        )

    def _gradients(self, q: Any, k: Any, v: Any, output: Any, grad_output: Any) -> Any:
        arguments = (q, k, v, self.dim, self.num_heads, self.causal)
        incoming, wanted = (output, None, grad_output), (True, True, True)
        message, sources = "FlashAttention has no second derivative", (q, k, v, output, grad_output)
        if is_traced(q):
            from ..._core import library

            gradients = library.backward(_MULTIHEAD, arguments, incoming, wanted)
            return [library.refuse_backward(message, d, sources) for d in gradients]
        gradients = _MULTIHEAD.native.backward(arguments, incoming, wanted)
        if not _native.wants_gradient(sources):
            return gradients
        from ..._core import autograd

        return [autograd.refuse_backward(message, d, sources) for d in gradients]


def with_mask(out: Result, lse: Result) -> Result:
    return out, lse, out.new_empty(0) if hasattr(out, "new_empty") else _native.empty_mask(out)


def draw_seed(beside: Any, dropout_p: float) -> Array | None:
    """Dropout's seed. It is drawn on the device, so each replay of a graph has its own."""
    if not isinstance(dropout_p, (int, float)) and not hasattr(dropout_p, "__float__"):
        raise TypeError(f"dropout_p has type {type(dropout_p).__name__}: expected a number")
    if not 0 < dropout_p < 1:
        return None  # and the call refuses it
    if not hasattr(beside, "new_empty"):
        raise NotImplementedError(
            f"dropout_p is {dropout_p}, which draws from torch's generator: "
            f"expected torch tensors, not {type(beside).__name__}"
        )
    import torch

    return torch.randint(1 << 62, (1,), device=beside.device)
