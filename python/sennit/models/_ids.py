"""Token ids and counts, in the forms that callers have them."""

import operator
from collections.abc import Iterable
from typing import SupportsIndex, TypeAlias

# A token id, a list of them, or a tensor or an array of shape [], [T] or [1, T].
Ids: TypeAlias = Iterable[SupportsIndex] | SupportsIndex


def to_count(name: str, given: SupportsIndex, bits: int = 32) -> int:
    """The extension knows the real limits."""
    if not isinstance(given, SupportsIndex):
        raise TypeError(f"{name} has type {type(given).__name__}: expected an integer")
    value = operator.index(given)
    if not 0 <= value < 2**bits:
        raise ValueError(f"{name} is {value}: expected an integer from 0 to 2^{bits} - 1")
    return value


def to_limit(name: str, given: SupportsIndex | None) -> int | None:
    return None if given is None else to_count(name, given)


def to_tokens(name: str, ids: Ids) -> list[int]:
    if hasattr(ids, "shape") and hasattr(ids, "tolist"):
        shape = list(ids.shape)
        if shape[:-1] not in ([], [1]):
            raise ValueError(f"{name} has shape {shape}: expected [T] or [1, T], a single text")
        ids = ids.tolist()[0] if len(shape) == 2 else ids.tolist()
    if isinstance(ids, int):
        ids = [ids]
    if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
        raise TypeError(f"{name} has type {type(ids).__name__}: expected a list of token ids")
    return [
        token if type(token) is int and 0 <= token < 2**32 else to_count(f"{name}[{place}]", token)
        for place, token in enumerate(ids)
    ]
