"""A call that torch has a part in: one that is autocast, traced or differentiated."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _native
from . import autograd
from .memory import is_wrapper
from .signature import Signature
from .tracing import autocast_dtype, is_traced
from .types import Arguments, Buffers, Results

_PLAIN = frozenset((Tensor, torch.nn.Parameter, type(None)))
_LOWERED = (torch.float32, torch.float16, torch.bfloat16)


# Before 2.10 the compiler cannot trace all of our operators, and gets some strides wrong.
WHOLE_GRAPHS = torch.__version__ >= "2.10"


def call(signature: Signature, arguments: Arguments, into: Buffers | None) -> Results:
    if not WHOLE_GRAPHS and torch.compiler.is_dynamo_compiling():
        return _outside_the_graph(signature, arguments, into)
    first = arguments[signature.first]
    buffers = {name: x for name, x in into.items() if x is not ...} if into else {}
    # As in torch, a call that fills a buffer keeps its dtypes.
    if not buffers:
        arguments = autocast(signature, arguments)
    traced = is_traced(first)
    is_plain = traced or {type(arguments[i]) for i in signature.tensors} <= _PLAIN
    if traced or (not is_plain and isinstance(first, Tensor) and any(map(is_wrapper, arguments))):
        from . import library

        return _filled(signature, library.call(signature, arguments, buffers), buffers)
    if not _native.wants_gradient((*arguments, *buffers.values())):
        return signature.native.forward(arguments, into)
    if signature.gradients and not is_plain:
        for i in signature.tensors:
            autograd.require_torch(signature.arguments[i].label, arguments[i])
    return record(signature, arguments, into, buffers)


def record(
    signature: Signature,
    arguments: Arguments,
    into: Buffers | None = None,
    buffers: Buffers | None = None,
) -> Results:
    """An eager call that wants a gradient. `buffers` are the tensors among `into`."""
    if torch._C._are_functorch_transforms_active():
        raise NotImplementedError(
            f"{signature.function_of(arguments)} does not work under the transforms of torch.func"
        )
    buffers = buffers or {}
    if buffers or signature.written:
        autograd.require_writable(signature, arguments, buffers)
    if not signature.gradients:
        return _without_backward(signature, arguments, into, tuple(buffers.values()))
    results = None if signature.node is None else signature.node(arguments)
    # Autograd looks into each input of a node, so the settings go as one.
    results = results or _node(signature)(*arguments[: len(signature.tensors)], arguments)
    return _filled(signature, results, buffers) if buffers else results


# This form of `torch.compiler.disable` imports the compiler only when it is called.
_outside_the_graph: Callable[..., Results] = torch._disable_dynamo(call)  # type: ignore[attr-defined]


def autocast(signature: Signature, arguments: Arguments) -> Arguments:
    """Lowers the activations as autocast now would those of torch's attention."""
    dtype = autocast_dtype(arguments[signature.first]) if signature.lowered else None
    if dtype is None:
        return arguments
    if signature.dtype_of is not None and isinstance(arguments[signature.dtype_of], Tensor):
        dtype = arguments[signature.dtype_of].dtype
    cast = list(arguments)
    for i in signature.lowered:
        cast[i] = lowered(cast[i], dtype)
    return tuple(cast)


def lowered(x: Any, dtype: torch.dtype) -> Any:
    return x.to(dtype) if isinstance(x, Tensor) and x.dtype != dtype and x.dtype in _LOWERED else x


def _filled(signature: Signature, results: Results, buffers: Buffers) -> Results:
    """A node with two results may not write into a view, and a cache's slot usually is one."""
    if not buffers:
        return results
    return tuple(
        _fill(field.label, buffers[field.name], result) if field.name in buffers else result
        for field, result in zip(signature.results, results, strict=True)
    )


def _fill(name: str, buffer: Any, result: Tensor) -> Any:
    """`copy_` alone would broadcast and convert."""
    autograd.require_torch(name, buffer)
    if (buffer.dtype, buffer.device) != (result.dtype, result.device) or (
        buffer.shape != result.shape
    ):
        raise ValueError(
            f"{name} is {buffer.dtype} {list(buffer.shape)} on {buffer.device}: "
            f"expected {result.dtype} {list(result.shape)} on {result.device}"
        )
    return buffer.copy_(result)


def _without_backward(
    signature: Signature, arguments: Arguments, into: Buffers | None, buffers: Arguments
) -> Results:
    message, sources = autograd.no_backward(signature, arguments), arguments + buffers
    written = [arguments[i] for i in signature.written if arguments[i] is not None]
    results = signature.native.forward(arguments, into)
    # All before any node, since they may be views of one tensor.
    for x in (*written, *buffers):
        autograd.allow_history(x)
    for x in written:
        autograd.refuse_backward(message, x, sources)
    return tuple(
        x if field.name in signature.detached else autograd.refuse_backward(message, x, sources)
        for field, x in zip(signature.results, results, strict=True)
    )


def run_backward(
    signature: Signature, ctx: Any, arguments: Arguments, incoming: Results, wanted: Arguments
) -> Results:
    """That of an eager node, whose context has the forward's route and its setting."""
    if not is_traced(arguments[signature.first]):
        return signature.native.backward(arguments, incoming, wanted, ctx.route)
    from . import library

    return library.backward(signature, arguments, incoming, wanted, ctx.route_setting)


@functools.cache
def _node(signature: Signature) -> Any:
    """The `apply` of an operation's node in eager autograd."""
    native, run = signature.native, functools.partial(run_backward, signature)
    kept: Buffers = dict.fromkeys(signature.always_kept + ("tape",) * signature.has_tape, ...)

    def forward(ctx: Any, *given: Any) -> Results:
        arguments, outputs = given[-1], kept.copy()
        results = native.forward(arguments, outputs)
        ctx.route = outputs["route"]
        ctx.route_setting = _native.route_setting() if signature.has_tape else ""
        autograd.save(ctx, signature, arguments, results, outputs.get("tape"))
        return results

    def backward(ctx: Any, *arriving: Any) -> Results:
        return autograd.go_back(ctx, signature, arriving, run)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    node = type(signature.operator.title().replace("_", ""), (torch.autograd.Function,), methods)
    return autograd.bare_apply(node)
