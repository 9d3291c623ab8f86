"""The operators of the convolution and the norm."""

from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._autograd import require_writable
from ._library import fake_gradients, fill, operator, or_nothing, present, sizes, spread

_CONV = "Tensor x, Tensor weight, Tensor? bias, Tensor? initial_states, Tensor? seq_idx, bool silu"
_NORM = (
    "Tensor x, Tensor weight, Tensor? bias, Tensor? z, float eps, SymInt? group_size, "
    "bool norm_before_gate"
)


def _fake_gradients(*arguments: Any) -> list[Tensor]:
    return fake_gradients(arguments, arguments[-1], in_order=True)


@operator(
    f"causal_conv1d_backward({_CONV}, Tensor d_out, Tensor? d_final_states, bool[] wanted) "
    "-> Tensor[]",
    _fake_gradients,
)
def _conv_backward(*arguments: Any) -> list[Tensor]:
    silu, d_out, d_final_states, wanted = arguments[5:]
    incoming = (d_out, d_final_states)
    return present(_native.conv_backward(arguments[:5], silu, None, incoming, wanted))


def _setup_conv(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.silu, ctx.with_final_states = inputs[5:]
    ctx.save_for_backward(*inputs[:5])
    if not ctx.with_final_states:
        ctx.mark_non_differentiable(output[1])


def _differentiate_conv(ctx: Any, d_out: Tensor, d_final_states: Tensor) -> Any:
    inputs, incoming = ctx.saved_tensors, (d_out, d_final_states if ctx.with_final_states else None)
    gradients = _conv_backward(*inputs, ctx.silu, *incoming, ctx.needs_input_grad[:4])
    return spread(ctx, "causal_conv1d_fn", gradients, *inputs, *incoming)


def _fake_conv(x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    shape = (*sizes(x, 2), sizes(weight, 2)[1] - 1) if rest[-1] else (0,)
    return torch.empty_like(x), x.new_empty(shape)


@operator(
    f"causal_conv1d({_CONV}, bool with_final_states) -> (Tensor, Tensor)",
    _fake_conv,
    (_setup_conv, _differentiate_conv),
)
def _conv(*arguments: Any) -> tuple[Tensor, Tensor]:
    request = ... if arguments[6] else None
    out, final_states, _ = _native.conv_forward(arguments[:5], arguments[5], request)
    return out, or_nothing(final_states, out)


@operator(
    "causal_conv1d_update(Tensor x, Tensor weight, Tensor? bias, Tensor? cache_seqlens, "
    "Tensor? conv_state_indices, Tensor(a!) conv_state, bool silu) -> Tensor",
    lambda x, *_: torch.empty_like(x),
)
def conv_update(*arguments: Any) -> Any:
    return _native.conv_update(arguments[5], arguments[:5], arguments[6])


@operator(f"rms_norm_backward({_NORM}, Tensor d_out, bool[] wanted) -> Tensor[]", _fake_gradients)
def _norm_backward(*arguments: Any) -> list[Tensor]:
    return present(_native.norm_backward(arguments[:4], arguments[4:7], None, *arguments[7:]))


def _setup_norm(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.options = inputs[4:]
    ctx.save_for_backward(*inputs[:4])


def _differentiate_norm(ctx: Any, d_out: Tensor) -> Any:
    inputs = ctx.saved_tensors
    gradients = _norm_backward(*inputs, *ctx.options, d_out, ctx.needs_input_grad[:4])
    return spread(ctx, "rmsnorm_fn", gradients, *inputs, d_out)


@operator(
    f"rms_norm({_NORM}) -> Tensor",
    lambda x, *_: x.new_empty(x.shape),
    (_setup_norm, _differentiate_norm),
)
def norm(*arguments: Any) -> Any:
    return _native.norm_forward(arguments[:4], arguments[4:])[0]


def convolve(inputs: Any, silu: bool, with_final_states: bool, buffer: Any) -> tuple[Any, Any]:
    out, final_states = _conv(*inputs, silu, with_final_states)
    if not with_final_states or buffer is None:
        return out, final_states
    require_writable(final_states_out=buffer)
    return out, fill("final_states_out", buffer, final_states)
