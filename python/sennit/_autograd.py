"""What every node of torch's autograd graph needs. Imported once a gradient is first wanted."""

from collections.abc import Sequence
from types import EllipsisType
from typing import Any, NoReturn

import torch

from ._core.types import Inputs, Result


def require_torch(names: Sequence[str], inputs: Inputs) -> None:
    """Autograd can save torch's tensors only, and sees only their changes."""
    for name, x in zip(names, inputs, strict=True):
        if x is not None and not isinstance(x, torch.Tensor):
            raise TypeError(
                f"{name} has type {type(x).__name__}: expected a torch tensor, "
                "since another argument requires a gradient"
            )


def require_writable(**outputs: object) -> None:
    """Autograd refuses a write to a leaf too, but only once it has happened."""
    for name, x in outputs.items():
        if isinstance(x, torch.Tensor) and x.requires_grad and torch.is_grad_enabled():
            base = x if x._base is None else x._base
            if base.is_leaf:
                raise ValueError(
                    f"{name} is written in place, but belongs to a leaf that requires a gradient: "
                    "detach it, or call under torch.no_grad()"
                )


def gradient_requests(ctx: Any, count: int) -> list[EllipsisType | None]:
    """Asks the extension for the gradients that autograd needs, of the first `count` inputs."""
    return [... if needed else None for needed in ctx.needs_input_grad[:count]]


class RefuseBackward(torch.autograd.Function):
    """Makes a result that is already computed depend on its sources, through a node that raises."""

    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, message: str, *sources: object) -> torch.Tensor:
        ctx.message = message
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> NoReturn:
        raise NotImplementedError(ctx.message)


def refuse_backward(
    message: str, results: tuple[Result, ...], sources: tuple[object, ...]
) -> tuple[Result, ...]:
    apply: Any = RefuseBackward.apply
    return tuple(
        apply(result, message, *(x for x in sources if x is not result))
        if isinstance(result, torch.Tensor)
        else result
        for result in results
    )


def refuse_second_derivative(
    op: str, gradients: tuple[Result, ...], sources: tuple[object, ...]
) -> tuple[Result, ...]:
    """With create_graph=True, a second derivative must fail and not count as zero."""
    if not torch.is_grad_enabled():
        return gradients
    return refuse_backward(f"{op} has no second derivative", gradients, sources)
