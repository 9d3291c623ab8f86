"""The fake kernels of any operation.

They check nothing and never fail, so that a bad call raises the extension's error once it runs.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .signature import Field, Signature
from .types import Arguments

_DTYPES = {"F32": torch.float32, "I32": torch.int32}


def _shown_sizes(signature: Signature, arguments: Arguments) -> dict[str, Any]:
    """Binds the named sizes to those of the inputs, which may be symbolic. ".." has a tuple."""
    sizes: dict[str, Any] = {}
    for field, x in zip(signature.arguments, arguments, strict=True):
        if field.dims is None or x is None:
            continue
        names, shape = field.dims, tuple(x.shape)
        if names[:1] == ("..",):
            names, extra = names[1:], max(len(shape) - len(names) + 1, 0)
            sizes.setdefault("..", shape[:extra])
            shape = shape[extra:]
        for name, size in zip(names, (*shape, *[1] * len(names)), strict=False):
            sizes.setdefault(name, size)
    return sizes


def results(signature: Signature, arguments: Arguments) -> list[Tensor | None]:
    """With None for a result that was not asked for."""
    named = signature.by_name(arguments)
    sizes, first = _shown_sizes(signature, arguments), arguments[signature.first]
    if signature.derive is not None:
        sizes |= signature.derive(named, sizes)

    def result(field: Field) -> Any:
        if field.name in sizes:
            shape, dtype = sizes[field.name]
            return first.new_empty(shape, dtype=dtype)
        if field.rule == "Same":
            return torch.empty_like(named[field.source or ""])
        shape = [
            n for dim in field.dims or () for n in (sizes[dim] if dim == ".." else [sizes[dim]])
        ]
        dtype = named[field.source].dtype if field.source else _DTYPES[field.rule]
        return first.new_empty(shape, dtype=dtype)

    return [
        result(field) if signature.is_asked(place, arguments) else None
        for place, field in enumerate(signature.results)
    ]


def gradients(signature: Signature, arguments: Arguments, wanted: Sequence[bool]) -> list[Tensor]:
    """Those that are wanted."""
    inputs = [x for x, needed in zip(arguments, wanted, strict=False) if needed]
    in_order = signature.gradients_in_order
    return [
        torch.empty_like(x) if in_order else x.new_empty(x.shape) for x in inputs if x is not None
    ]
