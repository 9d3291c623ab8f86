"""A backward that raises when it runs. The compiler traces it whether or not it ever will."""

from collections.abc import Iterable
from typing import Any

from .._core.library import _without_backward
from ._library import wants_gradient


def without_backward(message: str, result: Any, sources: Iterable[Any]) -> Any:
    """Makes a result depend on those of its sources that require a gradient, if any does."""
    sources = [x for x in sources if wants_gradient((x,))]
    if result is None or not sources:
        return result
    return _without_backward(result.detach(), sources, message)
