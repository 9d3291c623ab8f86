"""Whether a module may be read in place of being called. It is asked at every call."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules

from .._core import mode
from .._core.tracing import autocast_dtype, is_traced
from .linear import Linear
from .ordered import ordered_linear

_TENSORS = frozenset((Tensor, nn.Parameter, type(None)))

# Twice as quick as the class itself, which fills in its defaults in Python.
_linear = functools.partial(tuple.__new__, Linear)

Projection = nn.Module | Linear


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or modules._global_forward_pre_hooks
        or modules._global_forward_hooks
        or modules._global_backward_pre_hooks
        or modules._global_backward_hooks
    )


def is_plain(module: Any, kind: Any) -> bool:
    """A parametrization changes the class, and an offloading library sets a `forward`."""
    if type(module) is not kind or "forward" in module.__dict__ or has_hooks(module):
        return False
    return torch.compiler.is_compiling() or _is_as_written(kind)


def _is_as_written(kind: Any) -> bool:
    """Whether nobody has assigned to the class's `forward`."""
    return bool(getattr(kind.forward, "__globals__", {}).get("__name__") == kind.__module__)


def parameter(module: Any, name: str) -> Any:
    """The attribute, which a module finds only after a slow search elsewhere."""
    own = module._parameters
    return own[name] if name in own else getattr(module, name)


def are_plain(*tensors: object) -> bool:
    return _TENSORS.issuperset(map(type, tensors))


def wants_gradient(x: Tensor | None) -> bool:
    return x is not None and x.requires_grad


def runs_eagerly(x: Tensor) -> bool:
    """Whether our own nodes may take x."""
    return not (
        torch.compiler.is_compiling()
        or type(x) not in _TENSORS
        or is_traced(x)
        or torch._C._are_functorch_transforms_active()
    )


def product_dtype(x: Tensor) -> torch.dtype:
    """That in which `nn.Linear` would now multiply x."""
    lowered: torch.dtype | None = None if x.dtype == torch.float64 else autocast_dtype(x)
    return lowered or x.dtype


def read(projections: Sequence[Projection], x: Tensor) -> list[Linear] | None:
    """With weights and biases in the products' dtype. None if any must be called."""
    if not runs_eagerly(x):
        return None
    dtype, device, linears = product_dtype(x), x.device, []
    for projection in projections:
        linear = projection if isinstance(projection, Linear) else read_module(projection)
        if linear is None:
            return None
        weight, bias, down, up, _, _ = linear
        if not {type(weight), type(bias), type(down), type(up)} <= _TENSORS:
            return None
        if weight.device != device:
            return None
        if weight.dtype != dtype or (bias is not None and bias.dtype != dtype):
            if autocast_dtype(x) != dtype or weight.dtype not in (torch.float32, dtype):
                return None
            bias = None if bias is None else bias.to(dtype)
            linear = linear._replace(weight=weight.to(dtype), bias=bias)
        linears.append(linear)
    return linears


def lowered(x: Tensor, linears: Sequence[Linear]) -> Tensor:
    """The input of projections that `read` gave."""
    dtype = linears[0].weight.dtype
    return x if x.dtype == dtype else x.to(dtype)


def call(projection: Projection, x: Tensor) -> Tensor:
    """A `Linear` that was given as such has no adapter."""
    if mode.is_invariant():
        return _call_in_order(projection, x)
    if isinstance(projection, Linear):
        return nn.functional.linear(x, projection.weight, projection.bias)
    out: Tensor = projection(x)
    return out


def _call_in_order(projection: Projection, x: Tensor) -> Tensor:
    linear = projection if isinstance(projection, Linear) else read_module(projection)
    if linear is None or linear.down is not None:
        raise mode.refuse(
            f"a {type(projection).__name__} must be called, as it is traced or has a hook, another "
            "forward, or other adapters than one plain LoRA"
        )
    weight, bias, dtype = linear.weight, linear.bias, product_dtype(x)
    if product_dtype(weight) != dtype:
        raise ValueError(f"a weight has dtype {weight.dtype}, but its input has {x.dtype}")
    return ordered_linear(x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))


def _read_linear(module: Any) -> Linear:
    own = module._parameters
    if "weight" in own and "bias" in own:
        return _linear((own["weight"], own["bias"], None, None, 1.0, 0.0))
    return Linear(module.weight, module.bias)


def read_module(module: Any) -> Linear | None:
    if is_plain(module, nn.Linear):
        return _read_linear(module)
    lora = getattr(sys.modules.get("peft.tuners.lora.layer"), "Linear", None)
    if not is_plain(module, lora) or not is_plain(module.base_layer, nn.Linear):
        return None
    base = _read_linear(module.base_layer)
    if module.disable_adapters:  # The call itself takes a merged adapter out.
        return None if module.merged else base
    names = [] if module.merged else [x for x in module.active_adapters if x in module.lora_A]
    if not names:
        return base
    name = names[0]
    down, up, dropout = module.lora_A[name], module.lora_B[name], module.lora_dropout[name]
    drops = is_plain(dropout, nn.Dropout) and not dropout.inplace
    if (
        len(names) > 1
        or name in module.lora_variant
        or isinstance(module.scaling[name], Tensor)  # It may want a gradient.
        or not (drops or is_plain(dropout, nn.Identity))
    ):
        return None
    if not (is_plain(down, nn.Linear) and is_plain(up, nn.Linear) and up.bias is None):
        return None
    scale, share = float(module.scaling[name]), dropout.p if drops and dropout.training else 0.0
    return Linear(base.weight, base.bias, down.weight, up.weight, scale, share)
