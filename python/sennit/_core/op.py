"""The call of any operation."""

from collections.abc import Callable
from typing import Any

from .signature import DECLARED, Signature
from .tracing import is_compiling
from .types import Buffers, Result


def declared(signature: Signature) -> Callable[..., Result]:
    """The call of an operation. It takes the signature's arguments by position, and returns the one
    result or a tuple of them, with None for those that were not asked for.

    Its keyword `into` maps names of results to tensors that are filled and returned. A result that
    no argument asks for, such as a statistic, may be None unless it is mapped to `...`.

    A call takes one of three ways. If it is traced it takes the operator, and if a gradient is
    wanted, a node of autograd. Any other enters the extension once, and never meets the dispatcher.
    """
    DECLARED[signature.operator] = signature
    plain, is_single = signature.native.plain, len(signature.results) == 1

    def call(*arguments: Any, into: Buffers | None = None) -> Result:
        results = None if is_compiling() else plain(arguments, into)
        if results is None:
            from . import with_torch

            results = with_torch.call(signature, arguments, into)
        return results[0] if is_single else results

    return call


def across_ranks(function: Callable[..., Result], arguments: dict[str, Any]) -> Result:
    """Has a call's `cp_context` run `function` on its shard. `arguments` are all of the call's."""
    arguments = dict(arguments)
    context = arguments.pop("cp_context")
    if not hasattr(context, "_run_on_shard"):
        raise NotImplementedError(
            f"cp_context has type {type(context).__name__}: "
            "only a sennit.distributed.Context is supported"
        )
    return context._run_on_shard(function, arguments)
