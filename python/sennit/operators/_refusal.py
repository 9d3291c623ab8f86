"""A backward that raises when it runs. The compiler traces it whether or not it ever will."""

from collections.abc import Iterable
from typing import Any, NoReturn

from torch import Tensor

from ._library import operator, wants_gradient


@operator(
    "refuse_backward(Tensor gradient, str message) -> Tensor",
    lambda gradient, message: gradient.new_empty(()),
)
def _refuse(gradient: Tensor, message: str) -> NoReturn:
    raise NotImplementedError(message)


def _setup(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, sources, ctx.message = inputs
    ctx.sources = [(x.shape, x.dtype) for x in sources]


def _backward(ctx: Any, gradient: Tensor) -> tuple[None, list[Tensor], None]:
    never = _refuse(gradient, ctx.message)
    return None, [never.to(dtype).expand(shape) for shape, dtype in ctx.sources], None


def _copy(result: Tensor, sources: list[Tensor], message: str) -> Tensor:
    return result.clone()


_without_backward = operator(
    "without_backward(Tensor result, Tensor[] sources, str message) -> Tensor",
    _copy,
    (_setup, _backward),
)(_copy)


def without_backward(message: str, result: Any, sources: Iterable[Any]) -> Any:
    """Makes a result depend on those of its sources that require a gradient, if any does."""
    sources = [x for x in sources if wants_gradient((x,))]
    if result is None or not sources:
        return result
    return _without_backward(result.detach(), sources, message)
