"""Softmax attention under the signatures of flash-attn, and as a struct."""

from dataclasses import dataclass

from . import _native
from ._core.op import across_ranks
from ._core.tracing import is_compiling, is_traced
from ._core.types import Array, AttentionOptions, Inputs, Result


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
    cp_context: object = None,
) -> Result:
    """softmax(softmax_scale q k^T) v over whole sequences, with autograd.

    Masks are aligned at the end: query i stands at p = i + Tk - Tq. A query that sees no key
    gives zeros.

    Args:
        q: [B, Tq, H, D]. The head sizes D and Dv are multiples of 8 up to 256.
        k: [B, Tk, Hk, D], where Hk divides H. Query head h reads key head h // (H / Hk).
        v: [B, Tk, Hk, Dv].
        softmax_scale: D ** -0.5 if None.
        causal: Hides the keys after p.
        window_size: (left, right) hides the keys outside p - left to p + right. A negative side
            is unbounded.
        softcap: If positive, a score s becomes softcap tanh(s / softcap).
        deterministic: The backward gives the same bits every time, as the forward always does.
        return_attn_probs: Returns (out, lse, S_dmask): the log-sum-exp as fp32 [B, H, Tq], which
            has no gradient, and an empty tensor.
        dropout_p, alibi_slopes: Not supported, and refused unless left as they are.
        cp_context: A `sennit.distributed.Context`, if the tokens are one rank's shard.

    Returns:
        out, [B, Tq, H, Dv] in q's dtype. It is a torch tensor if q is one, and otherwise a
        `sennit.Tensor`.
    """
    if cp_context is not None:
        return across_ranks(flash_attn_func, locals())
    if dropout_p != 0 or alibi_slopes is not None:
        _refuse(dropout_p, alibi_slopes=alibi_slopes)
    options = (softmax_scale, causal, window_size, softcap, deterministic)
    return _attend("flash_attn_func", (q, k, v), options, bool(return_attn_probs))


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
) -> Result:
    """`flash_attn_func` for sequences of any lengths that are packed one after another.

    Args:
        q: [Nq, H, D].
        k: [Nk, Hk, D].
        v: [Nk, Hk, Dv].
        cu_seqlens_q, cu_seqlens_k: S + 1 int32 offsets, which start at 0 and never decrease.
        max_seqlen_q, max_seqlen_k: At least the length of the longest sequence.
        block_table: Not supported here. `flash_attn_with_kvcache` takes paged caches.

    Returns:
        out, [Nq, H, Dv], which is 0 past the last offset. The log-sum-exp is [H, Nq].
    """
    if dropout_p != 0 or alibi_slopes is not None or block_table is not None:
        _refuse(dropout_p, alibi_slopes=alibi_slopes, block_table=block_table)
    inputs = (q, k, v, cu_seqlens_q, cu_seqlens_k)
    options = (
        softmax_scale,
        causal,
        window_size,
        softcap,
        deterministic,
        max_seqlen_q,
        max_seqlen_k,
    )
    return _attend("flash_attn_varlen_func", inputs, options, bool(return_attn_probs))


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
) -> Result:
    """`flash_attn_func` over a cache, for decoding. It has no backward.

    Args:
        q: [B, Tq, H, D].
        k_cache, v_cache: [Bc, Tmax, Hk, D or Dv], or with `block_table` [pages, P, Hk, D or Dv].
            They are never copied, and need a last stride of 1.
        k, v: [B, Tnew, Hk, D or Dv]. They are stored in place from slot `cache_seqlens` on, and
            take part in this call.
        cache_seqlens: The slots that are filled before the call, as one integer or int32 [B].
            None means all. The caller advances it.
        cache_batch_idx: int32 [B], the row of the caches that each sequence uses.
        cache_leftpad: int32 [B], the slot at which each sequence's keys start.
        block_table: int32 [B, max_pages]. Slot t of sequence b is slot t % P of page
            block_table[b, t // P].
        num_splits: The most parts into which a GPU splits the keys, or 0 to leave it to sennit.
        return_softmax_lse: Returns (out, lse), with the log-sum-exp as fp32 [B, H, Tq].
        rotary_cos, rotary_sin, alibi_slopes: Not supported, and refused unless None.

    Returns:
        out, [B, Tq, H, Dv] in q's dtype.
    """
    if rotary_cos is not None or rotary_sin is not None or alibi_slopes is not None:
        _refuse(0.0, rotary_cos=rotary_cos, rotary_sin=rotary_sin, alibi_slopes=alibi_slopes)
    inputs = (q, k_cache, v_cache, k, v)
    places = (cache_seqlens, cache_batch_idx, cache_leftpad, block_table)
    options, wants_lse = (softmax_scale, causal, window_size, softcap), bool(return_softmax_lse)
    message = "flash_attn_with_kvcache has no backward: train with flash_attn_func"
    if is_traced(q):
        from .operators import _attention as operators

        out, lse = operators.attend_with_cache(inputs, places, options, num_splits, message)
    elif not _native.wants_gradient(inputs):
        out, lse = _native.attention_with_cache(inputs, places, options, num_splits, wants_lse)
    else:
        from . import _autograd

        if k is not None:
            _autograd.require_writable(k_cache=k_cache, v_cache=v_cache)
        out, lse = _native.attention_with_cache(inputs, places, options, num_splits, wants_lse)
        (out,) = _autograd.refuse_backward(message, (out,), inputs)
    return (out, lse) if wants_lse else out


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
        if not is_compiling():  # every call checks the fields again
            _native.attention_check_layer(self._fields())

    def _fields(self) -> AttentionOptions:
        return self.dim, self.num_heads, self.causal

    def forward(self, q: Array, k: Array, v: Array) -> Result:
        """Returns a tensor shaped like q. Torch's autograd can differentiate it."""
        return _attend("FlashAttention", (q, k, v), self._fields(), False)

    def backward(
        self, q: Array, k: Array, v: Array, output: Array, grad_output: Array
    ) -> FlashAttentionGrads:
        """Needs no earlier call and no autograd, and gives the same bits every time."""
        if is_traced(q):
            from .operators import _attention as operators

            return FlashAttentionGrads(
                *operators.differentiate_struct((q, k, v), self._fields(), output, grad_output)
            )
        given, requests = (output, None, grad_output), (..., ..., ...)
        gradients = _native.attention_backward(
            "FlashAttention_backward", (q, k, v), self._fields(), given, requests, None
        )
        return FlashAttentionGrads(*gradients)


def _attend(op: str, inputs: Inputs, options: AttentionOptions, with_lse: bool) -> Result:
    if is_traced(inputs[0]):
        from .operators import _attention as operators

        out, lse = operators.attend(op, inputs, options)
        return (out, lse, out.new_empty(0)) if with_lse else out
    if _native.wants_gradient(inputs):
        from . import _attention_autograd

        out, lse = _attention_autograd.attend(op, inputs, options)
    else:
        out, lse, _ = _native.attention_forward(op, inputs, options, with_lse)
    return (out, lse, _native.attention_empty_mask(out)) if with_lse else out


def _refuse(dropout_p: float, **unsupported: object) -> None:
    if not isinstance(dropout_p, (int, float)) and not hasattr(dropout_p, "__float__"):
        raise TypeError(f"dropout_p has type {type(dropout_p).__name__}: expected a number")
    if dropout_p > 0:
        raise NotImplementedError(f"dropout_p is {dropout_p}, but dropout is not supported")
    if dropout_p != 0:
        raise ValueError(f"dropout_p is {dropout_p}: expected 0")
    for name, value in unsupported.items():
        if value is not None:
            raise NotImplementedError(f"{name} is not supported in this function: expected None")
