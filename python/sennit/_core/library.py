"""Registers every declared operation under `torch.ops.sennit`, and calls it there.

A schema cannot return None, so a result that was not asked for has no elements.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, TypeAlias

import torch
from torch import Tensor

from . import autograd, fake, mode, tape
from .signature import DECLARED, Field, Signature
from .types import Arguments, Buffers, Results

Kernel: TypeAlias = Callable[..., Any]

_LIBRARY: Any = torch.library.Library("sennit", "DEF")  # type: ignore[no-untyped-call]
# Some results take their order of axes from an input, so the compiler must not change that.
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
_TYPES = {
    "Read": "Tensor",
    "Flag": "bool",
    "Number": "float",
    "Integer": "int",
    "Size": "SymInt",
    "Numbers": "float[]",
    "Integers": "int[]",
    "DType": "str",
}


def _define(schema: str, kernel: Kernel, key: str) -> Any:
    name = _LIBRARY.define(schema, tags=_TAGS)
    _LIBRARY.impl(name, kernel, key)
    return getattr(torch.ops.sennit, name).default


def _operator(
    schema: str, kernel: Kernel, fake_kernel: Kernel, pair: tuple[Kernel, Kernel] | None = None
) -> Any:
    """`pair` is the setup of a context, and the backward. Without it no result has a gradient."""
    op = _define(schema, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(op, fake_kernel, lib=_LIBRARY)
    if pair is None:
        _LIBRARY.impl(op, torch.library.fallthrough_kernel, "Autograd")
    else:
        torch.library.register_autograd(op, pair[1], setup_context=pair[0], lib=_LIBRARY)
    return op


def _schema(name: str, fields: Iterable[Field], more: str, results: int | str) -> str:
    letters = iter("abcdefgh")
    parameters = ", ".join(
        f"{_TYPES.get(f.kind) or f'Tensor({next(letters)}!)'}{'?' * f.optional} {f.name}"
        for f in fields
    )
    if isinstance(results, int):
        results = "Tensor" if results == 1 else f"({', '.join(['Tensor'] * results)})"
    return f"{name}({parameters}{more}) -> {results}"


def _returned(results: Sequence[Any], beside: Tensor) -> Any:
    filled = tuple(beside.new_empty(0) if x is None else x for x in results)
    return filled if len(filled) > 1 else next(iter(filled), None)


def _as_tuple(returned: Any) -> Results:
    return (returned,) if isinstance(returned, Tensor) else tuple(returned or ())


def _wants_gradient(x: Any) -> bool:
    return torch.is_grad_enabled() and isinstance(x, Tensor) and x.requires_grad


def _define_forward(signature: Signature) -> Any:
    """With a tape there are two more arguments and one more result, which a composite hides."""
    name, count, outputs = signature.operator, len(signature.arguments), len(signature.results)

    def run(arguments: Arguments, **buffers: Any) -> Results:
        buffers |= dict.fromkeys(signature.always_kept, ...)
        return signature.native.forward(arguments, buffers)

    def kernel(*given: Any) -> Any:
        first, arguments = given[signature.first], given[:count]
        if not signature.has_tape:
            return _returned(run(arguments), first)
        size, route_setting = given[count:]
        kept = first.new_empty(size, dtype=torch.uint8)
        if not size:
            return _returned((*run(arguments), kept), first)
        tape.require_route_setting(route_setting)
        results = tape.if_it_fits(lambda: run(arguments, tape=kept), lambda: run(arguments))
        return _returned((*results, kept), first)

    def fake_kernel(*given: Any) -> Any:
        first, results = given[signature.first], fake.results(signature, given[:count])
        if signature.has_tape:
            results.append(first.new_empty(given[count], dtype=torch.uint8))
        return _returned(results, first)

    def setup(ctx: Any, inputs: Arguments, output: Any) -> None:
        results = _as_tuple(output)
        ctx.route_setting = inputs[-1] if signature.has_tape else ""
        autograd.save(ctx, signature, inputs[:count], results[:outputs], results[-1])

    def go_back(ctx: Any, *arriving: Any) -> Results:
        return autograd.go_back(
            ctx,
            signature,
            arriving[:outputs],
            lambda ctx, *given: backward(signature, *given, ctx.route_setting),  # type: ignore[call-arg]
        )

    pair = (setup, go_back) if signature.gradients else None
    if not signature.has_tape:
        return _operator(_schema(name, signature.arguments, "", outputs), kernel, fake_kernel, pair)

    more = ", SymInt tape_bytes, str route_setting"
    schema = _schema(f"{name}_forward", signature.arguments, more, outputs + 1)
    forward = _operator(schema, kernel, fake_kernel, pair)

    def composite(*given: Any) -> Any:
        arguments = given[:count]
        size = tape.tape_bytes(signature, arguments) if any(map(_wants_gradient, arguments)) else 0
        return _returned(forward(*arguments, size, given[count])[:outputs], given[signature.first])

    schema = _schema(name, signature.arguments, ", str route_setting", outputs)
    return _define(schema, composite, "CompositeImplicitAutograd")


def _define_backward(signature: Signature) -> Any:
    flags, native = signature.flags, signature.native
    fields = signature.arguments[: len(signature.arguments) - flags]
    end = len(fields) + len(signature.incoming)

    def kernel(*given: Any) -> list[Tensor]:
        arguments, incoming = given[: len(fields)] + (False,) * flags, given[len(fields) : end]

        def run(route: str | None, *incoming: Any) -> list[Tensor]:
            gradients = native.backward(arguments, incoming, tuple(given[end]), route)
            return [x for x in gradients if x is not None]

        def with_new_tape() -> list[Tensor]:
            buffers: Buffers = {"tape": ...}
            native.forward(arguments, buffers)
            return run(buffers["route"], buffers["tape"], *incoming[1:])

        if not signature.has_tape:
            return run(None, *incoming)
        tape.require_route(given[-1])
        mark = mode.MARK * given[-1].endswith(mode.MARK)
        return tape.if_it_fits(lambda: run(mark, *incoming), with_new_tape)

    more = ", bool[] wanted" + ", str route_setting" * signature.has_tape
    schema = _schema(
        f"{signature.operator}_backward", fields + signature.incoming, more, "Tensor[]"
    )
    return _operator(schema, kernel, lambda *given: fake.gradients(signature, given, given[end]))


_FORWARD = {name: _define_forward(signature) for name, signature in DECLARED.items()}
_BACKWARD = {name: _define_backward(s) for name, s in DECLARED.items() if s.gradients}


def _typed(field: Field, x: Any) -> Any:
    """The functions take more kinds of values than a schema does."""
    if field.kind == "Flag":
        return bool(x)
    if field.kind in ("Size", "Integer", "Integers") and isinstance(x, Tensor):
        return x.tolist()
    if field.kind == "Integers" and isinstance(x, (tuple, list)):
        return [n.tolist() if isinstance(n, Tensor) else n for n in x]
    if field.kind == "DType" and x is not None:
        # A type is one of NumPy's scalar types.
        return x.__name__ if isinstance(x, type) else str(x).removeprefix("torch.")
    return x


def _require_all_meta_or_none(fields: Sequence[Field], given: Arguments) -> None:
    """One meta tensor selects the fake kernel, which would leave real results unwritten."""
    tensors = [(f, x) for f, x in zip(fields, given, strict=False) if isinstance(x, Tensor)]
    meta = [field.label for field, x in tensors if x.is_meta]
    for field, x in tensors if meta else ():
        if not x.is_meta and field.rule != "Uploaded":
            raise ValueError(f"{field.label} is on {x.device}, but {meta[0]} is on meta")


def call(signature: Signature, arguments: Arguments, buffers: Buffers) -> Results:
    """Calls the operator. `buffers` are the tensors to which the results will be copied."""
    autograd.require_writable(signature, arguments, buffers)
    _require_all_meta_or_none(signature.arguments, arguments)
    given = [_typed(field, x) for field, x in zip(signature.arguments, arguments, strict=True)]
    if signature.has_tape:
        given.append(tape.route_setting())
    mode.is_invariant()  # The question is a guard, so each mode gets its own CUDA graphs.
    returned = _as_tuple(_FORWARD[signature.operator](*given))
    results = [x if signature.is_asked(i, arguments) else None for i, x in enumerate(returned)]
    sources = tuple([x for x in (*arguments, *buffers.values()) if _wants_gradient(x)])
    if sources and not signature.gradients:
        message = autograd.no_backward(signature, arguments)
        for i, field in enumerate(signature.results):
            if (result := results[i]) is not None and field.name not in signature.detached:
                results[i] = refuse_backward(message, result, sources)
        for i in signature.written:
            if arguments[i] is not None:
                arguments[i].copy_(refuse_backward(message, arguments[i], sources))
    return tuple(results)


def backward(
    signature: Signature,
    arguments: Arguments,
    incoming: Results,
    wanted: Arguments,
    route_setting: str = "",
) -> Results:
    """Calls the backward's operator, and returns None for each gradient that is not wanted."""
    _require_all_meta_or_none(signature.arguments + signature.incoming, arguments + incoming)
    given = [_typed(field, x) for field, x in zip(signature.arguments, arguments, strict=True)]
    given = [*given[: len(given) - signature.flags], *incoming, list(wanted)]
    if signature.has_tape:
        given.append(route_setting)
    gradients = iter(_BACKWARD[signature.operator](*given))
    return tuple([next(gradients) if needed else None for needed in wanted])


def refuse_backward(message: str, result: Tensor, sources: Arguments) -> Any:
    """`autograd.refuse_backward` for a traced call. It returns a copy."""
    wanting = [x for x in sources if _wants_gradient(x)]
    return _without_backward(result.detach(), wanting, message) if wanting else result


# A backward that raises when it runs. The compiler traces it whether or not it ever will.
def _raise(gradient: Tensor, message: str) -> NoReturn:
    raise NotImplementedError(message)


_refuse = _operator(
    "refuse_backward(Tensor gradient, str message) -> Tensor",
    _raise,
    lambda gradient, message: gradient.new_empty(()),
)


def _note_sources(ctx: Any, inputs: Arguments, output: Tensor) -> None:
    _, sources, ctx.message = inputs
    ctx.sources = [(x.shape, x.dtype) for x in sources]


def _refuse_sources(ctx: Any, gradient: Tensor) -> tuple[None, list[Tensor], None]:
    never = _refuse(gradient, ctx.message)
    return None, [never.to(dtype).expand(shape) for shape, dtype in ctx.sources], None


def _copy(result: Tensor, sources: list[Tensor], message: str) -> Tensor:
    return result.clone()


_without_backward = _operator(
    "without_backward(Tensor result, Tensor[] sources, str message) -> Tensor",
    _copy,
    _copy,
    (_note_sources, _refuse_sources),
)
