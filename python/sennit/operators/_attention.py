"""The operators of softmax attention."""

from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._autograd import require_writable
from .._core.types import AttentionOptions
from ._library import fake_gradients, operator, present, sizes, spread
from ._refusal import without_backward

_OPTIONS = "float? softmax_scale, bool causal, int[] window_size, float softcap"
_QKV = "Tensor q, Tensor k, Tensor v"
_PLACES = (
    "Tensor? cache_seqlens, SymInt? cache_seqlen, Tensor? cache_batch_idx, Tensor? cache_leftpad, "
    f"Tensor? block_table, {_OPTIONS}, int num_splits"
)


def _fake_results(q: Tensor, v: Tensor, rank: int = 4) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp. `rank` is that of q."""
    *batch, queries, heads, _ = sizes(q, rank)
    out = q.new_empty(*batch, queries, heads, sizes(v, rank)[-1])
    return out, q.new_empty(*batch, heads, queries, dtype=torch.float32)


def _fake_dense(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _fake_results(q, v)


def _fake_packed(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _fake_results(q, v, 3)


def _fake_struct(q: Tensor, k: Tensor, v: Tensor, *fields: Any) -> tuple[Tensor, Tensor]:
    batch, queries = sizes(q, 2)
    return q.new_empty(q.shape), q.new_empty(batch, fields[1], queries, dtype=torch.float32)


def _define_pair(name: str, op: str, tensors: int, call: str, fake: Any) -> tuple[Any, Any]:
    """The forward and backward of the function `op`. `call` starts with that many `tensors`."""

    @operator(
        f"{name}_backward({call}, Tensor out, Tensor? lse, Tensor d_out, bool[] wanted) "
        "-> Tensor[]",
        lambda *arguments: fake_gradients(arguments, arguments[-1]),
    )
    def backward(*arguments: Any) -> list[Tensor]:
        inputs, options, given = arguments[:tensors], arguments[tensors:-4], arguments[-4:-1]
        requests = [... if needed else None for needed in arguments[-1]]
        return present(
            _native.attention_backward(f"{op}_backward", inputs, options, given, requests, None)
        )

    def setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.options = inputs[tensors:]
        ctx.save_for_backward(*inputs[:tensors], *output)
        ctx.mark_non_differentiable(output[1])
        ctx.set_materialize_grads(False)

    def differentiate(ctx: Any, d_out: Tensor | None, _: None) -> Any:
        if d_out is None:
            return (None,) * len(ctx.needs_input_grad)
        *inputs, out, lse = ctx.saved_tensors
        gradients = backward(*inputs, *ctx.options, out, lse, d_out, ctx.needs_input_grad[:3])
        return spread(ctx, op, gradients, *inputs, d_out)

    @operator(f"{name}({call}) -> (Tensor, Tensor)", fake, (setup, differentiate))
    def forward(*arguments: Any) -> Any:
        return _native.attention_forward(op, arguments[:tensors], arguments[tensors:], True)[:2]

    return forward, backward


_dense, _ = _define_pair(
    "attention", "flash_attn_func", 3, f"{_QKV}, {_OPTIONS}, bool deterministic", _fake_dense
)
_packed, _ = _define_pair(
    "varlen_attention",
    "flash_attn_varlen_func",
    5,
    f"{_QKV}, Tensor cu_seqlens_q, Tensor cu_seqlens_k, {_OPTIONS}, bool deterministic, "
    "SymInt max_seqlen_q, SymInt max_seqlen_k",
    _fake_packed,
)
_struct, _struct_backward = _define_pair(
    "multihead_attention",
    "FlashAttention",
    3,
    f"{_QKV}, SymInt dim, SymInt num_heads, bool causal",
    _fake_struct,
)


def _with_cache(inputs: tuple[Any, ...], rest: tuple[Any, ...]) -> Any:
    of_each, of_all, *tables = rest[:5]
    places: Any = (of_all if of_each is None else of_each, *tables)
    return _native.attention_with_cache(inputs, places, rest[5:9], rest[9], True)


@operator(
    f"cache_attention(Tensor q, Tensor k_cache, Tensor v_cache, {_PLACES}) -> (Tensor, Tensor)",
    _fake_dense,
)
def _read_cache(*arguments: Any) -> Any:
    return _with_cache((*arguments[:3], None, None), arguments[3:])


@operator(
    "cache_attention_append(Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor? k, "
    f"Tensor? v, {_PLACES}) -> (Tensor, Tensor)",
    _fake_dense,
)
def _append_to_cache(*arguments: Any) -> Any:
    return _with_cache(arguments[:5], arguments[5:])


def _typed(options: AttentionOptions) -> tuple[Any, ...]:
    scale, causal, window_size, softcap = options[:4]
    return scale, bool(causal), window_size, softcap


def attend(op: str, inputs: Any, options: AttentionOptions) -> Any:
    if op == "FlashAttention":
        return _struct(*inputs, *options[:2], bool(options[2]))
    if op == "flash_attn_func":
        return _dense(*inputs, *_typed(options), bool(options[4]))
    longest = [size.item() if isinstance(size, Tensor) else size for size in options[5:]]
    return _packed(*inputs, *_typed(options), bool(options[4]), *longest)


def differentiate_struct(inputs: Any, fields: AttentionOptions, out: Any, d_out: Any) -> Any:
    return _struct_backward(*inputs, *fields[:2], bool(fields[2]), out, None, d_out, [True] * 3)


def attend_with_cache(
    inputs: Any, places: Any, options: AttentionOptions, num_splits: int, message: str
) -> tuple[Any, Any]:
    filled, *tables = places
    counts = (filled, None) if isinstance(filled, Tensor) else (None, filled)
    rest = (*counts, *tables, *_typed(options), num_splits)
    if inputs[3] is None and inputs[4] is None:
        out, lse = _read_cache(*inputs[:3], *rest)
    else:
        require_writable(k_cache=inputs[1], v_cache=inputs[2])
        out, lse = _append_to_cache(*inputs, *rest)
    return without_backward(message, out, inputs), lse
