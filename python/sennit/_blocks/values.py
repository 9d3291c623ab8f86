"""The parts of a block pass tensors to each other by name, and hold none themselves."""

import functools
from typing import Any, NamedTuple, TypeAlias

from .._core.signature import DECLARED, Signature

# Tensors, or for each a gradient. In a request for gradients each is True, or a tensor to fill.
Values: TypeAlias = dict[str, Any]


class Bound(NamedTuple):
    """A declared operation, with the names of its tensors and the rest of its arguments."""

    signature: Signature
    names: tuple[str, ...]
    settings: tuple[Any, ...]

    def arguments(self, values: Values) -> tuple[Any, ...]:
        return (*map(values.get, self.names), *self.settings)

    def forward(self, values: Values, outputs: Values | None = None) -> Any:
        return self.signature.native.forward(self.arguments(values), outputs)

    def backward(self, values: Values, incoming: Any, requests: Values, **options: Any) -> Values:
        names = self.names[: len(self.signature.gradients)]
        wanted = tuple([requests.get(name, False) for name in names])
        found = self.signature.native.backward(self.arguments(values), incoming, wanted, **options)
        return dict(zip(names, found, strict=True))


@functools.lru_cache(256)
def bind(operator: str, **given: Any) -> Bound:
    """A tensor that is not given keeps its own name. Another argument is None or else False."""
    signature = DECLARED[operator]
    names = [given.pop(f.name, f.name) for f in signature.arguments if f.is_tensor]
    others = [f for f in signature.arguments if not f.is_tensor]
    settings = [given.pop(f.name, None if f.optional else False) for f in others]
    if given:
        raise TypeError(f"{operator} has no argument {given.popitem()[0]}")
    return Bound(signature, tuple(names), tuple(settings))


def present(**values: Any) -> Values:
    return {name: x for name, x in values.items() if x is not None}
