"""What a function must know of a pool and its indices before it picks an operation."""

from typing import Any


def has_columns(indices: Any) -> bool:
    """Whether there is a row of slots for each sequence. `ndim` costs far less than `shape`."""
    return (getattr(indices, "ndim", None) or len(getattr(indices, "shape", ()))) == 2


def refuse_8_bits(name: str, pool: Any) -> None:
    dtype = getattr(pool, "dtype", None)
    if getattr(dtype, "itemsize", None) == 1 and "8" in str(dtype):
        raise NotImplementedError(f"{name} has dtype {dtype}: states of 8 bits are not supported")
