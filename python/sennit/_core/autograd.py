"""How any operation saves for its backward and goes back, in the eager node and in the operator."""

from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias

import torch
from torch import Tensor

from .signature import Signature
from .types import Arguments, Buffers, Result, Results

# From the context, the arguments, what comes in and which gradients are wanted, to the gradients.
Backward: TypeAlias = Callable[[Any, Arguments, Results, Arguments], Results]


def save(ctx: Any, signature: Signature, arguments: Arguments, results: Results, tape: Any) -> None:
    count = len(signature.tensors)
    ctx.settings, saved = arguments[count:], arguments[:count]
    if signature.has_tape:
        saved += (tape,)
    for place in signature.saved:
        saved += (results[place],)
    ctx.save_for_backward(*saved)
    ctx.set_materialize_grads(signature.needs_zeros)

    ctx.constant = constant = []
    for place in signature.may_be_constant:
        if results[place] is not None and not (
            place in signature.arriving and signature.is_asked(place, arguments)
        ):
            constant.append(place)
    if constant:
        ctx.mark_non_differentiable(*(results[place] for place in constant))


def go_back(ctx: Any, signature: Signature, arriving: Results, run: Backward) -> Results:
    """Returns a gradient or None for each argument, from those of the results."""
    needed, arrived = ctx.needs_input_grad, list(arriving)
    for place in ctx.constant:
        arrived[place] = None
    for x in arrived:
        if x is not None:
            break
    else:
        return (None,) * len(needed)

    saved, count = ctx.saved_tensors, len(signature.tensors)
    arguments, kept = saved[:count] + ctx.settings, iter(saved[count:])
    incoming = tuple([next(kept) if i is None else arrived[i] for i in signature.arriving])
    gradients = run(ctx, arguments, incoming, needed[: len(signature.gradients)])
    if torch.is_grad_enabled():
        # With create_graph=True, a second derivative must fail and not count as zero.
        message = f"{signature.function_of(arguments)} has no second derivative"
        gradients = tuple(refuse_backward(message, x, (*arguments, *arrived)) for x in gradients)
    return gradients + (None,) * (len(needed) - len(gradients))


def require_torch(name: str, x: object) -> None:
    """Autograd can save torch's tensors only, and sees only their changes."""
    if x is not None and not isinstance(x, Tensor):
        raise TypeError(
            f"{name} has type {type(x).__name__}: expected a torch tensor, "
            "since the call is traced or another argument requires a gradient"
        )


def require_writable(signature: Signature, arguments: Arguments, buffers: Buffers) -> None:
    """Autograd refuses a write to a leaf too, but only once it has happened."""
    written = [(signature.arguments[i].label, arguments[i]) for i in signature.written]
    if buffers:
        written += [(f.label, buffers[f.name]) for f in signature.results if f.name in buffers]
    for name, x in written:
        if isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled():
            base = x if x._base is None else x._base
            if base.is_leaf:
                raise ValueError(
                    f"{name} is written in place, but belongs to a leaf that requires a gradient: "
                    "detach it, or call under torch.no_grad()"
                )


def no_backward(signature: Signature, arguments: Arguments) -> str:
    return f"{signature.function_of(arguments)} has no backward{signature.advice}"


class RefuseBackward(torch.autograd.Function):
    """Makes a result that is already computed depend on its sources, through a node that raises."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, message: str, *sources: object) -> Tensor:
        ctx.message = message
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> NoReturn:
        raise NotImplementedError(ctx.message)


def allow_history(written: Any) -> None:
    """Torch lets no node into the history of some views: one of several from `unbind`, say, or one
    that was made under `no_grad`. It could not give them right gradients, but ours only raises."""
    if isinstance(written, Tensor) and written._is_view():
        core: Any = torch._C._autograd
        core._set_creation_meta(written, core.CreationMeta.DEFAULT)


def refuse_backward(message: str, result: Result, sources: Arguments) -> Result:
    """Makes a backward through a tensor that a call has just written raise."""
    if not isinstance(result, Tensor) or result.is_inference():
        return result
    allow_history(result)
    apply: Any = RefuseBackward.apply
    return apply(result, message, *(x for x in sources if x is not result))


def bare_apply(node: Any) -> Any:
    """`node.apply` without its support of torch.func, which takes several microseconds."""
    return super(torch.autograd.Function, node).apply  # type: ignore[attr-defined, misc, unused-ignore]


def first_order(name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """For the backward of a node that is written by hand, which gets its saved tensors too.

    It runs outside autocast, and a second derivative raises. torch's `once_differentiable` would
    let `autograd.grad` count that as zero.
    """

    def decorate(backward: Callable[..., Any]) -> Callable[..., Any]:
        def run(ctx: Any, *arriving: Any) -> Any:
            saved, records = ctx.saved_tensors, torch.is_grad_enabled()
            if not (records or torch._C._is_any_autocast_enabled()):
                return backward(ctx, saved, *arriving)
            with torch.no_grad(), torch._C._DisableAutocast():
                gradients = backward(ctx, saved, *arriving)
            if not records:
                return gradients
            message, sources = f"{name} has no second derivative", (*saved, *arriving)
            return tuple(
                x if x is None else refuse_backward(message, x.clone(), sources) for x in gradients
            )

        return run

    return decorate
