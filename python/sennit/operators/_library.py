"""How an operator is defined, and what the families' operators share.

A kernel takes its arguments in its schema's order, and calls the extension. Its fake kernel checks
nothing and never fails, so that a bad call raises the extension's error once it runs. A schema
cannot return None, so a result that was not asked for has no elements.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._autograd import refuse_second_derivative

Kernel: TypeAlias = Callable[..., Any]
Tensors: TypeAlias = Sequence[Tensor | None]

_LIBRARY: Any = torch.library.Library("sennit", "FRAGMENT")  # type: ignore[no-untyped-call]
# Some results take their order of axes from an input, so the compiler must not change that.
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)


def _define(schema: str, kernel: Kernel, key: str) -> Any:
    name = _LIBRARY.define(schema, tags=_TAGS)
    _LIBRARY.impl(name, kernel, key)
    return getattr(torch.ops.sennit, name).default


def operator(
    schema: str, fake: Kernel, autograd: tuple[Kernel, Kernel] | None = None
) -> Callable[[Kernel], Any]:
    """Makes an operator of a kernel. `autograd` is the setup of a context, and the backward.

    Without it the results require no gradient.
    """

    def register(kernel: Kernel) -> Any:
        op = _define(schema, kernel, "CompositeExplicitAutograd")
        torch.library.register_fake(op, fake, lib=_LIBRARY)
        if autograd is None:
            _LIBRARY.impl(op, torch.library.fallthrough_kernel, "Autograd")
        else:
            setup, backward = autograd
            torch.library.register_autograd(op, backward, setup_context=setup, lib=_LIBRARY)
        return op

    return register


def composite(schema: str) -> Callable[[Kernel], Any]:
    """Makes an operator of a function that calls others. Tracing runs it as plain Python."""
    return lambda function: _define(schema, function, "CompositeImplicitAutograd")


def sizes(x: Tensor, rank: int) -> tuple[int, ...]:
    """The shape, cut or filled up to `rank` dimensions."""
    return (*x.shape, 1, 1, 1, 1)[:rank]


def count(indices: Tensor, less: int = 0) -> int:
    """How many indices there are, or with `less=1` how many spans they bound."""
    return sizes(indices, 1)[0] - less if indices.numel() else 0


def or_nothing(result: Tensor | None, beside: Tensor) -> Tensor:
    return beside.new_empty(0) if result is None else result


def present(results: Iterable[Tensor | None]) -> list[Tensor]:
    return [result for result in results if result is not None]


def fake_gradients(inputs: Tensors, wanted: Sequence[bool], in_order: bool = False) -> list[Tensor]:
    """A backward's results: row-major, or with their inputs' order of axes."""
    chosen = present(x for x, needed in zip(inputs, wanted, strict=False) if needed)
    return [torch.empty_like(x) if in_order else x.new_empty(x.shape) for x in chosen]


def spread(ctx: Any, op: str, gradients: Sequence[Tensor], *sources: Tensor | None) -> Any:
    """Puts the wanted gradients in the places of their arguments. `sources` gave them."""
    remaining = iter(refuse_second_derivative(op, (*gradients,), sources))
    return tuple(next(remaining) if needed else None for needed in ctx.needs_input_grad)


def wants_gradient(inputs: Iterable[Any]) -> bool:
    return torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in inputs)


def fill(name: str, buffer: Any, result: Tensor) -> Any:
    """Copies a result into the caller's buffer, which `copy_` alone would broadcast and convert."""
    if (buffer.dtype, buffer.device) != (result.dtype, result.device) or (
        buffer.shape != result.shape
    ):
        raise ValueError(
            f"{name} is {buffer.dtype} {list(buffer.shape)} on {buffer.device}: "
            f"expected {result.dtype} {list(result.shape)} on {result.device}"
        )
    return buffer.copy_(result)
