"""The head's checks, and its place in autograd: an eager node, or two operators for a tracer.

Where the upstream gradient can only scale a gradient, the forward makes that one *early*, while it
has the logits. In every other case the backward makes the logits again.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.autograd import refuse_backward
from .head_chunks import RowOptions, new_statistics, walk, wide
from .operands import check_operands
from .plain import product_dtype, runs_eagerly

# What every pass takes first. Its tensors are flat, and the next five are `RowOptions`.
_SHARED = (
    "Tensor x, Tensor weight, Tensor? bias, Tensor target, int ignore_index, "
    "float label_smoothing, float temperature, float? softcap, bool negated, ScalarType dtype"
)
_TENSORS, _SETTINGS = 4, 10


def check_head(x: Tensor, weight: Tensor, bias: Any, target: Tensor, ignore_index: int) -> None:
    if not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active():
        raise NotImplementedError("a linear head does not work under the transforms of torch.func")
    check_operands(input=x, linear_weight=weight, **({} if bias is None else {"linear_bias": bias}))
    if not isinstance(target, Tensor):
        raise TypeError(f"target is {type(target).__name__}: expected a torch tensor")
    if not isinstance(ignore_index, (int, torch.SymInt)):
        raise TypeError(f"ignore_index is {type(ignore_index).__name__}: expected an integer")
    if target.dtype not in (torch.int32, torch.int64):
        error = NotImplementedError if target.is_floating_point() else ValueError
        raise error(f"target has dtype {target.dtype}: expected classes, as int32 or int64")
    if target.device != x.device:
        raise ValueError(f"target is on {target.device}, but input is on {x.device}")
    if not x.ndim or weight.ndim != 2 or weight.shape[1] != x.shape[-1] or not weight.shape[0]:
        raise ValueError(
            f"linear_weight has shape {list(weight.shape)}, and input {list(x.shape)}: "
            "expected [V, H] and [..., H], with at least one class"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"linear_bias has shape {list(bias.shape)}: expected [{len(weight)}]")
    if target.shape != x.shape[:-1]:
        raise ValueError(f"target has shape {list(target.shape)}: expected {list(x.shape[:-1])}")


def shifted(target: Tensor, ignore_index: int) -> Tensor:
    """The last token is ignored and not cut off, which would copy the input."""
    if not target.ndim:
        raise ValueError("shift needs a dimension of tokens, but target has shape []")
    last = torch.full_like(target[..., :1], ignore_index, dtype=torch.int64)
    return torch.cat([target[..., 1:], last], -1)


def head(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    options: RowOptions,
    summed: bool = False,
    with_statistics: bool = False,
) -> list[Tensor]:
    """log_probs or their sum, and then perhaps the other statistics."""
    dtype, tensors = product_dtype(x), (x, weight, bias)
    wanted = [torch.is_grad_enabled() and t is not None and t.requires_grad for t in tensors]
    # In fp16 a gradient needs its upstream scale, or it underflows.
    is_early = dtype != torch.float16 and (summed or not (wanted[1] or wanted[2]))
    early = [is_early and each for each in wanted]
    # An int32 target would wrap a wider ignore_index when it is compared.
    flat = x.reshape(target.numel(), x.shape[-1]), weight, bias, target.reshape(-1).long()
    is_eager = all(t is None or runs_eagerly(t) for t in flat)
    run: Any = _Head.apply if is_eager else _forward_operator
    results = list(run(*flat, *options, dtype, summed, with_statistics, early))
    if summed:
        return results[:1]
    results = [each.view(target.shape) for each in results[: 5 if with_statistics else 1]]
    return [each.bool() if each.dtype == torch.int32 else each for each in results]


def _forward(*arguments: Any) -> list[Tensor]:
    """The statistics, and then the early gradients."""
    x, weight, bias, target, *options, dtype, summed, with_statistics, early = arguments
    statistics, rows = new_statistics(target, with_statistics), (*options,)
    gradients = walk(x, weight, bias, target, rows, dtype, statistics, (None, None), early)
    return ([statistics[0].sum()] if summed else statistics) + _present(gradients)


def _backward(*arguments: Any) -> list[Tensor]:
    x, weight, bias, target, *options, dtype, d_log_probs, d_entropy, wanted = arguments
    upstream = d_log_probs.expand(len(x)), d_entropy
    return _present(walk(x, weight, bias, target, (*options,), dtype, (), upstream, wanted))


def _present(tensors: Sequence[Tensor | None]) -> list[Tensor]:
    return [each for each in tensors if each is not None]


def _save(ctx: Any, inputs: Sequence[Any], statistics: Sequence[Tensor], *more: Tensor) -> None:
    ctx.settings = inputs[_TENSORS:_SETTINGS]
    ctx.save_for_backward(*inputs[:_TENSORS], *more)
    ctx.mark_non_differentiable(*statistics[2:], *more)
    ctx.set_materialize_grads(False)


def _go_back(
    ctx: Any,
    saved: Sequence[Any],
    arriving: Sequence[Any],
    early: Sequence[Tensor],
    scale: Callable[[Tensor, Tensor], Tensor],
    again: Callable[..., list[Tensor]],
) -> tuple[Any, ...]:
    """`arriving` has a gradient or None for each statistic."""
    x, _, _, target = saved
    wanted, (ignore_index, *_, negated, _) = list(ctx.needs_input_grad[:3]), ctx.settings
    d_log_probs, d_entropy = (*arriving, None)[:2]
    with torch.no_grad():
        if d_log_probs is None:
            d_log_probs = x.new_zeros((), dtype=torch.float32)
        if early and d_entropy is None:
            # A factor without dimensions would be rounded to the gradient's dtype.
            per_token = torch.where(target == ignore_index, 0, d_log_probs)[:, None]
            factors = [per_token] * wanted[0] + [d_log_probs[None]] * sum(wanted[1:])
            found = map(scale, early, factors)
        else:
            found = map(torch.detach, again(*saved, *ctx.settings, d_log_probs, d_entropy, wanted))
        gradients = [
            next(found).to(each.dtype) if needed else None
            for each, needed in zip(saved, wanted, strict=False)
        ]
    if torch.is_grad_enabled():
        message = f"linear_{'cross_entropy' if negated else 'log_probs'} has no second derivative"
        gradients = [refuse_backward(message, each, (*saved, *arriving)) for each in gradients]
    return (*gradients, *[None] * len(ctx.needs_input_grad[3:]))


class _Head(torch.autograd.Function):
    """Its first backward scales the early gradients in place and gives them away."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        results = _forward(*arguments)
        count = len(results) - sum(arguments[-1])
        ctx.early = results[count:]
        _save(ctx, arguments, results[:count])
        return tuple(results[:count])

    @staticmethod
    def backward(ctx: Any, *arriving: Any) -> tuple[Any, ...]:
        saved, early, ctx.early = ctx.saved_tensors, ctx.early, ()
        again = _backward if runs_eagerly(saved[0]) else _backward_operator
        return _go_back(ctx, saved, arriving, early, Tensor.mul_, again)


def _fake_gradients(arguments: Sequence[Any]) -> list[Tensor]:
    x, weight, dtype, wanted = *arguments[:2], wide(arguments[_SETTINGS - 1]), arguments[-1]
    specs = (x.shape, dtype), (weight.shape, weight.dtype), (weight.shape[:1], dtype)
    kept = [spec for spec, needed in zip(specs, wanted, strict=True) if needed]
    return [x.new_empty(shape, dtype=dtype) for shape, dtype in kept]


def _fake_forward(*arguments: Any) -> list[Tensor]:
    summed, with_statistics = arguments[_SETTINGS:-1]
    statistics = new_statistics(arguments[_TENSORS - 1], with_statistics)
    return ([statistics[0].new_empty(())] if summed else statistics) + _fake_gradients(arguments)


def _set_up_operator(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
    ctx.count = len(output) - sum(inputs[-1])
    _save(ctx, inputs, output[: ctx.count], *output[ctx.count :])


def _operator_goes_back(ctx: Any, arriving: list[Any]) -> tuple[Any, ...]:
    saved = ctx.saved_tensors
    inputs, early = saved[:_TENSORS], saved[_TENSORS:]
    return _go_back(ctx, inputs, arriving[: ctx.count], early, torch.mul, _backward_operator)


def _operator(name: str, kernel: Callable[..., Any], more: str) -> Any:
    schema = f"({_SHARED}, {more}) -> Tensor[]"
    return torch.library.custom_op(f"sennit::{name}", kernel, mutates_args=(), schema=schema)


_forward_operator = _operator(
    "linear_head", _forward, "bool summed, bool with_statistics, bool[] early"
)
_forward_operator.register_fake(_fake_forward)
_forward_operator.register_autograd(_operator_goes_back, setup_context=_set_up_operator)
_backward_operator = _operator(
    "linear_head_backward", _backward, "Tensor d_log_probs, Tensor? d_entropy, bool[] wanted"
)
_backward_operator.register_fake(lambda *arguments: _fake_gradients(arguments))
