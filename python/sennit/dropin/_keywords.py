"""The keywords beyond their signatures that FLA's functions take."""

from typing import Any

# These choose among FLA's kernels or spare it some work, and change no result.
HINTS = frozenset(
    (
        "autotune_interval",
        "backend",
        "chunk_indices",
        "chunk_size",
        "cu_seqlens_cpu",
        "use_fast_conv1d",
    )
)


def ignore_hints(function: str, keywords: dict[str, Any]) -> None:
    """Refuses every other keyword."""
    for name, value in keywords.items():
        if name == "head_first":
            refuse_head_first(function, value)
        elif name not in HINTS:
            raise TypeError(f"{function}() got an unexpected keyword argument {name!r}")


def refuse_head_first(function: str, head_first: object) -> None:
    if head_first:
        raise NotImplementedError(
            f"{function} does not support head_first=True: pass tensors as [B, T, H, ...]"
        )
