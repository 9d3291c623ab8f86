"""The way from an operation to `sennit.distributed`, which is imported only once it is needed."""

from collections.abc import Callable
from typing import Any

from ._types import Result


def across_ranks(function: Callable[..., Result], arguments: dict[str, Any]) -> Result:
    """Runs `function` on a shard. `arguments` are all of the call's, `cp_context` among them."""
    from .distributed._dispatch import run

    return run(function, dict(arguments))
