"""Names for what the annotations accept and return."""

from typing import Any, Protocol, TypeAlias


class Array(Protocol):
    """A tensor of torch, NumPy, CuPy, JAX or sennit: anything that exports DLPack."""

    def __dlpack__(self) -> Any: ...


# A torch.Tensor if the call's first tensor is one, and otherwise a sennit.Tensor. A buffer that was
# passed in is returned as it is.
Result: TypeAlias = Any

# A call's arguments and results, in the order of its signature.
Arguments: TypeAlias = tuple[Any, ...]
Results: TypeAlias = tuple[Result, ...]

# For outputs by name: a tensor to fill, or `...` for a new one.
Buffers: TypeAlias = dict[str, Any]
