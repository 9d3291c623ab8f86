"""The operators of Mamba-2's scans and its decode step."""

from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._core.types import SsdOptions
from . import _tape
from ._library import (
    composite,
    count,
    fake_gradients,
    operator,
    or_nothing,
    present,
    sizes,
    spread,
    wants_gradient,
)
from ._refusal import without_backward

_TOKENS = "Tensor x, Tensor dt, Tensor A, Tensor B, Tensor C, Tensor? D, Tensor? z, Tensor? dt_bias"
OPTIONS = "int chunk_size, bool dt_softplus, float[] dt_limit"
# The ten inputs and three options with which a scan's schema starts.
_CALL = f"{_TOKENS}, Tensor? initial_states, Tensor? seq_idx, {OPTIONS}"
_ROWS = ("batch", "tokens")
_LEADING = (_ROWS, _ROWS, (), _ROWS, _ROWS, (), _ROWS, (), ("batch",), _ROWS)


def _split(arguments: tuple[Any, ...]) -> tuple[Any, Any, tuple[Any, ...]]:
    """The inputs, the options and the rest."""
    return arguments[:10], arguments[10:13], arguments[13:]


def _fake_states(inputs: Any, rank: int, states: int, dtype: torch.dtype) -> Any:
    """`rank` is that of x."""
    x, B = inputs[0], inputs[3]
    return x.new_empty(states, *sizes(x, rank)[-2:], sizes(B, rank)[-1], dtype=dtype)


def _fake_results(arguments: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
    inputs, _, (with_final_states, *_) = _split(arguments)
    out = inputs[0].new_empty(inputs[0].shape)
    if not with_final_states:
        return out, or_nothing(None, out)
    return out, _fake_states(inputs, 4, sizes(out, 1)[0], torch.float32)


@operator(
    f"ssd_scan_backward({_CALL}, Tensor tape, Tensor? d_out, Tensor? d_final_states, "
    "bool[] wanted, str route_setting) -> Tensor[]",
    lambda *arguments: fake_gradients(arguments, arguments[-2]),
)
def _scan_backward(*arguments: Any) -> list[Tensor]:
    inputs, options, (tape, d_out, d_final_states, wanted, route_setting) = _split(arguments)
    _tape.require_route_setting(route_setting)

    def run(tape: Tensor) -> list[Tensor]:
        incoming = (d_out, d_final_states)
        return present(_native.ssd_backward(inputs, options, (tape, None), incoming, wanted))

    return _tape.if_it_fits(
        lambda: run(tape), lambda: run(_native.ssd_forward(inputs, options, None, False, ...)[3])
    )


def _setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    tensors, ctx.options, (with_final_states, _, ctx.route_setting) = _split(inputs)
    ctx.save_for_backward(*tensors, output[2])
    ctx.set_materialize_grads(False)
    if not with_final_states:
        ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, d_out: Tensor | None, d_final_states: Tensor | None, _: None) -> Any:
    *inputs, tape = ctx.saved_tensors
    rest = (tape, d_out, d_final_states, ctx.needs_input_grad[:9], ctx.route_setting)
    gradients = _scan_backward(*inputs, *ctx.options, *rest)
    return spread(ctx, "mamba_chunk_scan_combined", gradients, *inputs, d_out, d_final_states)


def _fake_forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    return *_fake_results(arguments), arguments[0].new_empty(arguments[-2], dtype=torch.uint8)


@operator(
    f"ssd_scan_forward({_CALL}, bool with_final_states, SymInt tape_bytes, str route_setting) "
    "-> (Tensor, Tensor, Tensor)",
    _fake_forward,
    (_setup, _backward),
)
def _scan_forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    inputs, options, (with_final_states, tape_bytes, route_setting) = _split(arguments)
    tape = inputs[0].new_empty(tape_bytes, dtype=torch.uint8)

    def run(into: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        out, final_states, *_ = _native.ssd_forward(inputs, options, None, with_final_states, into)
        return out, or_nothing(final_states, out), tape

    if not tape_bytes:
        return run(None)
    _tape.require_route_setting(route_setting)
    return _tape.if_it_fits(lambda: run(tape), lambda: run(None))


def describe(inputs: Any, options: SsdOptions) -> _tape.Scan:
    hashable = (*options[:2], tuple(options[2]))
    return _tape.describe(_native.ssd_tape_bytes, inputs, _LEADING, hashable)


@composite(f"ssd_scan({_CALL}, bool with_final_states, str route_setting) -> (Tensor, Tensor)")
def _scan(*arguments: Any) -> tuple[Tensor, Tensor]:
    inputs, options, (with_final_states, route_setting) = _split(arguments)
    size = 0
    if wants_gradient(inputs):
        batch, tokens = sizes(inputs[0], 2)
        size = _tape.tape_bytes(describe(inputs, options), batch, tokens, batch)
    out, final_states, _ = _scan_forward(*inputs, *options, with_final_states, size, route_setting)
    return out, final_states


def _fake_with_varlen_states(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    sequences, C = count(arguments[-1], less=1), arguments[4]
    return *_fake_results(arguments), _fake_states(arguments, 4, sequences, C.dtype)


@operator(
    f"ssd_scan_with_varlen_states({_CALL}, bool with_final_states, Tensor cu_seqlens) "
    "-> (Tensor, Tensor, Tensor)",
    _fake_with_varlen_states,
)
def _scan_with_varlen_states(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    inputs, options, (with_final, cu_seqlens) = _split(arguments)
    out, final, varlen, _, _ = _native.ssd_forward(inputs, options, cu_seqlens, with_final, None)
    return out, or_nothing(final, out), varlen


def _fake_varlen(*arguments: Any) -> tuple[Tensor, Tensor]:
    inputs, _, (offsets, last, others, _, every_state, dtype_name) = _split(arguments)
    dtype = getattr(torch, dtype_name or "", None)
    dtype = dtype if isinstance(dtype, torch.dtype) else inputs[4].dtype
    wanted = count(offsets, less=1) if every_state or last is None else count(last)
    states = _fake_states(inputs, 3, wanted, dtype)
    if every_state or others is None:
        return states, or_nothing(None, states)
    return states, _fake_states(inputs, 3, count(others), dtype)


@operator(
    f"ssd_varlen_scan({_CALL}, Tensor cu_chunk_seqlens, Tensor? last_chunk_indices, "
    "Tensor? intermediate_chunk_indices, Tensor(a!) out, bool every_state, str? state_dtype) "
    "-> (Tensor, Tensor)",
    _fake_varlen,
)
def _varlen(*arguments: Any) -> tuple[Tensor, Tensor]:
    inputs, options, (offsets, last, others, *rest) = _split(arguments)
    states, intermediate = _native.ssd_varlen(inputs, options, (offsets, last, others), *rest)
    return states, or_nothing(intermediate, states)


@operator(
    f"ssd_update(Tensor(a!) state, {_TOKENS}, Tensor? state_batch_indices, bool dt_softplus) "
    "-> Tensor",
    lambda state, x, *_: x.new_empty(x.shape),
)
def update(state: Tensor, *arguments: Any) -> Any:
    return _native.ssd_update(state, arguments[:-1], arguments[-1])


def typed(options: SsdOptions) -> SsdOptions:
    return options[0], bool(options[1]), options[2]


def scan(inputs: Any, options: SsdOptions, with_final_states: bool) -> Any:
    return _scan(*inputs, *typed(options), with_final_states, _tape.route_setting())


def scan_with_varlen_states(
    inputs: Any, options: SsdOptions, with_final: bool, cu_seqlens: Any, message: str
) -> tuple[Any, ...]:
    out, final, varlen = _scan_with_varlen_states(*inputs, *typed(options), with_final, cu_seqlens)
    results = (out, final, varlen) if with_final else (out, varlen)
    return tuple(without_backward(message, result, inputs) for result in results)


def varlen(
    inputs: Any, options: SsdOptions, chunks: Any, out: Any, every_state: bool, state_dtype: Any
) -> tuple[Any, Any]:
    if isinstance(state_dtype, type):  # one of NumPy's scalar types
        state_dtype = state_dtype.__name__
    name = None if state_dtype is None else str(state_dtype).removeprefix("torch.")
    states, intermediate = _varlen(*inputs, *typed(options), *chunks, out, every_state, name)
    return states, None if every_state or chunks[2] is None else intermediate
