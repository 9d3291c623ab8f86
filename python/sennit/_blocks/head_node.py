"""The head's checks, and its place in autograd: an eager node, or two operators for a tracer.

Where the upstream gradient can only scale a gradient, the forward makes that one *early*, while it
has the logits. In every other case the backward makes the logits again.
"""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from .._core.autograd import refuse_backward
from .._core.mode import is_invariant
from .._ops.head import rescale
from .head_chunks import (
    STATISTICS,
    WITH_GRADIENTS,
    Operands,
    Settings,
    has_few_classes,
    input_gradient_dtype,
    new_statistics,
    walk,
    wide,
)
from .operands import check_operands
from .plain import product_dtype, runs_eagerly, wants_gradient

# What every pass takes first: flat `Operands`, the target, the weight of a token, and `Settings`.
_SHARED = (
    "Tensor x, Tensor weight, Tensor? bias, Tensor target, Tensor unit, int ignore_index, "
    "float label_smoothing, float temperature, float? softcap, bool negated, ScalarType dtype"
)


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
    reduction: str = "none",
    with_statistics: bool = False,
    **options: Any,
) -> list[Tensor]:
    """log_probs, reduced, and then perhaps the other statistics. `options` are `Settings`."""
    settings, summed = Settings(**options, dtype=product_dtype(x)), reduction != "none"
    operands = Operands(x.reshape(target.numel(), x.shape[-1]), weight, bias)
    wanted = Operands(*[torch.is_grad_enabled() and wants_gradient(x) for x in operands])
    # In fp16 a gradient needs its upstream scale, or it underflows.
    is_early = settings.dtype != torch.float16 and (summed or not (wanted.weight or wanted.bias))
    is_early = is_early and not has_few_classes(weight)  # Those cost less to make again.
    # An int32 target would wrap a wider ignore_index when it is compared.
    flat, unit = target.reshape(-1).long(), x.new_ones((), dtype=torch.float32)
    if reduction == "mean":  # Early gradients take this factor, so that the backward's is often 1.
        count = (flat != settings.ignore_index).sum()
        unit = unit / count.clamp(min=1)
    is_eager = all(each is None or runs_eagerly(each) for each in (*operands, flat))
    is_invariant()  # The question is a guard, so each mode gets its own CUDA graphs.
    run: Any = _Head.apply if is_eager else _forward_operator
    early = [is_early and each for each in wanted]
    first, *others = run(*operands, flat, unit, *settings, summed, with_statistics, early)
    if summed:
        return [first.masked_fill(count == 0, torch.nan) if reduction == "mean" else first]
    statistics = (first, *others)[: len(STATISTICS) if with_statistics else 1]
    return [(x.bool() if x.dtype == torch.int32 else x).view(target.shape) for x in statistics]


def _forward(x: Tensor, weight: Tensor, bias: Any, target: Tensor, unit: Tensor, *rest: Any) -> Any:
    """The statistics, and then the early gradients."""
    *settings, summed, with_statistics, early = rest
    statistics, operands = new_statistics(target, with_statistics), Operands(x, weight, bias)
    upstream = unit.repeat(len(x)), None
    found = walk(operands, target, Settings(*settings), statistics, *upstream, Operands(*early))
    return ([statistics[0].sum() * unit] if summed else statistics) + _present(found)


def _backward(
    x: Tensor, weight: Tensor, bias: Any, target: Tensor, unit: Tensor, *rest: Any
) -> Any:
    *settings, d_log_probs, d_entropy, wanted = rest
    operands, upstream = Operands(x, weight, bias), ((d_log_probs * unit).expand(len(x)), d_entropy)
    return _present(walk(operands, target, Settings(*settings), (), *upstream, Operands(*wanted)))


def _present(tensors: Sequence[Tensor | None]) -> list[Tensor]:
    return [each for each in tensors if each is not None]


def _save(ctx: Any, inputs: Sequence[Any], results: list[Tensor], saves: bool) -> list[Tensor]:
    """Returns the statistics. The early gradients are saved too, or else only held."""
    x, weight, bias, target, unit, *settings, _, _, early = inputs
    ctx.settings, ctx.count = Settings(*settings), len(results) - sum(early)
    ctx.wanted = Operands(*map(wants_gradient, (x, weight, bias)))
    statistics, gradients = results[: ctx.count], results[ctx.count :]
    saved, ctx.held = (gradients, []) if saves else ([], gradients)
    ctx.save_for_backward(x, weight, bias, target, unit, *saved)
    ctx.mark_non_differentiable(*statistics[WITH_GRADIENTS:], *saved)
    ctx.set_materialize_grads(False)
    return statistics


def _scaled(gradient: Tensor, like: Tensor, factor: Tensor, in_place: bool) -> Tensor:
    """The factor has a dimension, or it would be rounded to the gradient's dtype."""
    if in_place and gradient.ndim == 2 and factor.ndim == 1:
        rescale(factor, gradient := gradient.to(like.dtype))
        return gradient
    return gradient.mul_(factor) if in_place else gradient * factor


def _go_back(ctx: Any, arriving: Sequence[Any]) -> tuple[Any, ...]:
    """Gradients that are only held are scaled in place, and given away."""
    x, weight, bias, target, unit, *kept = ctx.saved_tensors
    operands, settings, early, ctx.held = (x, weight, bias), ctx.settings, kept or ctx.held, []
    d_log_probs, d_entropy, *_ = *arriving[: ctx.count], None
    with torch.no_grad():
        if d_log_probs is None:
            d_log_probs = torch.zeros_like(unit)
        if early and d_entropy is None:
            factor = d_log_probs.reshape(-1)
            if d_log_probs.ndim:  # Only x has an early gradient then.
                factor = torch.where(target == settings.ignore_index, 0, factor)[:, None]
            pairs = zip(early, compress(operands, ctx.wanted), strict=True)
            found: Any = (_scaled(*pair, factor, in_place=not kept) for pair in pairs)
        else:
            again = _backward if runs_eagerly(x) else _backward_operator
            upstream = d_log_probs, d_entropy, list(ctx.wanted)
            found = map(torch.detach, again(*operands, target, unit, *settings, *upstream))
        gradients = [
            next(found).to(each.dtype) if needed else None
            for each, needed in zip(operands, ctx.wanted, strict=True)
        ]
    if torch.is_grad_enabled():
        name = "linear_cross_entropy" if settings.negated else "linear_log_probs"
        message, sources = f"{name} has no second derivative", (*operands, *arriving)
        gradients = [refuse_backward(message, each, sources) for each in gradients]
    return (*gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients)))


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        return tuple(_save(ctx, arguments, _forward(*arguments), saves=False))

    @staticmethod
    def backward(ctx: Any, *arriving: Any) -> tuple[Any, ...]:
        return _go_back(ctx, arriving)


def _fake_gradients(x: Tensor, weight: Tensor, *rest: Any) -> list[Tensor]:
    *_, dtype, _, _, wanted = rest
    dx = x.shape, input_gradient_dtype(weight, dtype)
    specs = dx, (weight.shape, weight.dtype), (weight.shape[:1], wide(dtype))
    kept = [spec for spec, needed in zip(specs, wanted, strict=True) if needed]
    return [x.new_empty(shape, dtype=dtype) for shape, dtype in kept]


def _fake_forward(
    x: Tensor, weight: Tensor, bias: Any, target: Tensor, unit: Any, *rest: Any
) -> Any:
    *_, summed, with_statistics, _ = rest
    statistics = [torch.empty_like(unit)] if summed else new_statistics(target, with_statistics)
    return statistics + _fake_gradients(x, weight, *rest)


def _set_up_operator(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
    _save(ctx, inputs, output, saves=True)


def _operator(name: str, kernel: Callable[..., Any], more: str) -> Any:
    schema = f"({_SHARED}, {more}) -> Tensor[]"
    return torch.library.custom_op(f"sennit::{name}", kernel, mutates_args=(), schema=schema)


_forward_operator = _operator(
    "linear_head", _forward, "bool summed, bool with_statistics, bool[] early"
)
_forward_operator.register_fake(_fake_forward)
_forward_operator.register_autograd(_go_back, setup_context=_set_up_operator)
_backward_operator = _operator(
    "linear_head_backward", _backward, "Tensor d_log_probs, Tensor? d_entropy, bool[] wanted"
)
_backward_operator.register_fake(_fake_gradients)
