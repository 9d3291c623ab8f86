"""The end of a block: an activation or a gated norm, and then the last projection."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.autograd import first_order
from .._ops import activation, norm
from . import plain
from .linear import TENSORS, Linear, Piece, Products


class Activation(NamedTuple):
    """Its result has the shape of its first input.

    Attributes:
        backward: Takes the result's gradient and the inputs, and returns the inputs' gradients. It
            writes the result again into `out`, unless that is None.
    """

    forward: Callable[..., Tensor]
    backward: Callable[..., Sequence[Any]]


SWIGLU = Activation(activation.swiglu, activation.swiglu_backward)
SIGMOIDGLU = Activation(activation.sigmoidglu, activation.sigmoidglu_backward)
SQRELU = Activation(activation.sqrelu, activation.sqrelu_backward)


def gated_norm(kind: str, eps: float) -> Activation:
    """`norm(x) kind(gate)`, of x, the weight and the gate."""

    def forward(x: Tensor, weight: Tensor, gate: Tensor) -> Any:
        return norm.rms_norm_gated(x, gate, weight, None, kind, eps=eps)

    def backward(d_out: Tensor, x: Tensor, weight: Tensor, gate: Tensor, out: Any) -> Any:
        found = norm.rms_norm_gated_backward(d_out, x, gate, weight, None, kind, eps=eps, out=out)
        return found[0], found[1], found[3]

    return Activation(forward, backward)


def mamba_norm(eps: float, group_size: int | None, norm_before_gate: bool) -> Activation:
    """`rmsnorm_fn`, of the same three."""
    options = eps, group_size, norm_before_gate

    def forward(x: Tensor, weight: Tensor, gate: Tensor) -> Any:
        return norm.rmsnorm_fn(x, weight, None, gate, *options)

    def backward(d_out: Tensor, x: Tensor, weight: Tensor, gate: Tensor, out: Any) -> Any:
        found = norm.rmsnorm_fn_backward(d_out, x, weight, None, gate, *options, out=out)
        return found[0], found[1], found[3]

    return Activation(forward, backward)


def finish(
    step: Activation,
    inputs: Sequence[Tensor],
    projection: plain.Projection,
    merged: int = 1,
    fuse: bool = True,
) -> Tensor:
    """`projection(step(*inputs))`, with so many last dimensions merged. Only `inputs` are saved."""
    first = inputs[0]
    linears = plain.read([projection], first) if fuse and plain.are_plain(*inputs) else None
    if linears is None or linears[0].weight.dtype != first.dtype:
        return plain.call(projection, step.forward(*inputs).flatten(-merged))
    linear = linears[0]
    shape = (*first.shape[:-merged], len(linear.weight))
    compute = functools.partial(_compute, step, inputs, linear, shape)
    tensors: Sequence[Any] = (*linear[:TENSORS], *inputs)
    if not (torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)):
        return compute()
    save: Any = _Save.apply
    fill: Any = _Fill.apply
    out: Tensor = fill(save(step, linear.scale, shape, *tensors), compute)
    return out


def _compute(
    step: Activation, inputs: Sequence[Tensor], linear: Linear, shape: tuple[int, ...]
) -> Tensor:
    h = step.forward(*inputs).reshape(-1, linear.weight.shape[1])
    out, products = h.new_empty(shape), Products([linear], h.dtype)
    products.forward(h, products.low(h), [out.view(-1, shape[-1])])
    return out


class _Save(torch.autograd.Function):
    """Saves for the backward, and computes nothing. A checkpoint's second forward stops after the
    last tensor is saved, so it never runs a layer's last product."""

    @staticmethod
    def forward(
        ctx: Any, step: Activation, scale: float, shape: tuple[int, ...], *tensors: Any
    ) -> Any:
        ctx.step, ctx.scale = step, scale
        ctx.save_for_backward(*tensors)
        return tensors[0].new_empty_strided(shape, (0,) * len(shape))

    @staticmethod
    @first_order("a fused activation")
    def backward(ctx: Any, saved: Any, dy: Tensor) -> Any:
        needed = ctx.needs_input_grad[3:]
        linear, inputs = Linear._make((*saved[:TENSORS], ctx.scale)), saved[TENSORS:]
        products = Products([linear], dy.dtype)
        pieces = [Piece(0, slice(None), dy.reshape(-1, dy.shape[-1]))]
        d_low = products.low_gradient(pieces)
        dh = products.input_gradient(pieces, d_low)
        # The kernel leaves the activation's result where its gradient was.
        again, shaped = needed[0] or needed[2] or needed[3], dh.view(inputs[0].shape)
        gradients = ctx.step.backward(shaped, *inputs, out=shaped if again else None)
        low = products.low(dh) if needed[3] else None
        weights = products.weight_gradients(pieces, dh, low, d_low, needed[:TENSORS])
        return None, None, None, *weights, *gradients


class _Fill(torch.autograd.Function):
    """Computes the result that `_Save` stands for, and hands it the gradient."""

    @staticmethod
    def forward(ctx: Any, stand_in: Tensor, compute: Callable[[], Tensor]) -> Tensor:
        return compute()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        return dy, None
