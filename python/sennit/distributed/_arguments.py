"""The checks that must come before a shard is cut into pieces. The operations make the rest."""

from typing import Any, TypeAlias

from torch import Tensor

from ._layout import Layout
from ._ranks import Ranks

# All of a call's arguments by name, without `cp_context`.
Arguments: TypeAlias = dict[str, Any]


def tensor(arguments: Arguments, name: str, dimensions: int) -> Tensor:
    x = arguments[name]
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} has type {type(x).__name__}: cp_context needs a torch tensor")
    if x.ndim != dimensions:
        raise ValueError(f"{name} has shape {list(x.shape)}: expected {dimensions} dimensions")
    return x


def shard_layout(context: Ranks, arguments: Arguments, **dimensions: int) -> Layout:
    """The layout of tensors [B, T, ...] with these names and numbers of dimensions."""
    leader = next(iter(dimensions))
    first = tensor(arguments, leader, dimensions[leader])
    for name, count in dimensions.items():
        x = tensor(arguments, name, count)
        if x.shape[:2] != first.shape[:2]:
            raise ValueError(
                f"{name} has shape {list(x.shape)}: "
                f"expected it to start with {list(first.shape[:2])}, as that of {leader} does"
            )
    return context._layout(first.shape[0], first.shape[1], first.device)


def whole_states(
    arguments: Arguments, name: str, shape: tuple[int, ...], device: object
) -> Tensor | None:
    if arguments[name] is None:
        return None
    states = tensor(arguments, name, len(shape))
    if states.shape != shape:
        raise ValueError(
            f"{name} has shape {list(states.shape)}: expected {list(shape)}, for the whole batch"
        )
    if states.device != device or not states.is_floating_point():
        raise ValueError(
            f"{name} is {states.dtype} on {states.device}: expected floats on {device}"
        )
    return states


def refuse_packing(arguments: Arguments, *names: str) -> None:
    for name in names:
        if arguments[name] is not None:
            raise ValueError(
                f"{name} cannot be given with cp_context: "
                "pass the whole batch's offsets to Context(group, cu_seqlens)"
            )


def refuse_flag(arguments: Arguments, name: str) -> None:
    if arguments[name]:
        raise NotImplementedError(f"{name} is not supported with cp_context")
