"""The call of any operation."""

import functools
from collections.abc import Callable
from typing import Any

from . import dynamo, mode
from .signature import Signature
from .types import Arguments, Buffers, Result, Results


def declared(signature: Signature) -> Callable[..., Result]:
    """The call of an operation. It takes the signature's arguments by position, and returns the one
    result or a tuple of them, with None for those that were not asked for.

    Its keyword `into` maps names of results to tensors that are filled and returned. A result that
    no argument asks for, such as a statistic, may be None unless it is mapped to `...`.
    """
    is_single = len(signature.results) == 1

    def call(*arguments: Any, into: Buffers | None = None) -> Result:
        results = run(signature, arguments, into)
        return results[0] if is_single else results

    return call


def run(signature: Signature, arguments: Arguments, into: Buffers | None) -> Results:
    """Takes one of three ways. A traced call takes the operator, and one that wants a gradient a
    node of autograd. Any other enters the extension once, and never meets torch's dispatcher.
    """
    results = False if dynamo.is_compiling() else signature.plain(arguments, into)
    if results is True:
        return _recorder()(signature, arguments)
    if results is not False:
        return results
    from . import with_torch

    return with_torch.call(signature, arguments, into)


@functools.cache
def _recorder() -> Callable[[Signature, Arguments], Results]:
    """An import in every call would show in its time."""
    from .with_torch import record

    return record


def across_ranks(function: Callable[..., Result], arguments: dict[str, Any]) -> Result:
    """Has a call's `cp_context` run `function` on its shard. `arguments` are all of the call's."""
    mode.forbid("cp_context is given, and shards are joined through summaries")
    arguments = dict(arguments)
    context = arguments.pop("cp_context")
    if not hasattr(context, "_run_on_shard"):
        raise NotImplementedError(
            f"cp_context has type {type(context).__name__}: "
            "only a sennit.distributed.Context is supported"
        )
    return context._run_on_shard(function, arguments)
