"""The operations as nodes of torch's autograd graph. Imported once a gradient is first wanted."""

from typing import Any, NoReturn, cast

import torch

from . import _native
from ._types import INPUT_NAMES, Inputs, Options, Result


def require_torch(inputs: Inputs) -> None:
    """Autograd can save torch's tensors only, and sees only their changes."""
    for name, x in zip(INPUT_NAMES, inputs, strict=True):
        if x is not None and not isinstance(x, torch.Tensor):
            raise TypeError(
                f"{name} has type {type(x).__name__}: expected a torch tensor, "
                "since another argument requires a gradient"
            )


def require_writable(**outputs: object) -> None:
    """Autograd refuses a write to a leaf too, but only once it has happened."""
    for name, x in outputs.items():
        if isinstance(x, torch.Tensor) and x.requires_grad and torch.is_grad_enabled():
            base = x if x._base is None else x._base
            if base.is_leaf:
                raise ValueError(
                    f"{name} is written in place, but belongs to a leaf that requires a gradient: "
                    "detach it, or call under torch.no_grad()"
                )


class ChunkKDA(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Result, Result]:
        inputs, (options, output_final_state) = arguments[:9], arguments[9:]
        requests = (..., ... if output_final_state else None, None, ...)
        o, final_state, _, tape, _, ctx.route = _native.chunk_forward(
            "chunk_kda", inputs, options, requests
        )
        ctx.options = options
        ctx.save_for_backward(*inputs, tape)
        ctx.set_materialize_grads(False)
        return o, final_state

    @staticmethod
    def backward(ctx: Any, do: Any, dfinal_state: Any) -> tuple[Result, ...]:
        saved = ctx.saved_tensors
        inputs, recorded, incoming = saved[:9], (saved[9], ctx.route), (do, dfinal_state)
        requests = [... if needed else None for needed in ctx.needs_input_grad[:8]]
        gradients = _native.chunk_backward(
            "chunk_kda_backward", inputs, ctx.options, recorded, incoming, requests, False
        )
        if torch.is_grad_enabled():
            # With create_graph=True, a second derivative must fail and not count as zero.
            message = "chunk_kda has no second derivative"
            gradients = refuse_backward(message, gradients, (*inputs, *incoming))
        return *gradients, None, None, None


def chunk_kda(inputs: Inputs, options: Options, output_final_state: bool) -> tuple[Result, Result]:
    require_torch(inputs)
    results = ChunkKDA.apply(*inputs, options, output_final_state)  # type: ignore[no-untyped-call]
    return cast("tuple[Result, Result]", results)


class RefuseBackward(torch.autograd.Function):
    """Makes a result that is already computed depend on its sources, through a node that raises."""

    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, message: str, *sources: object) -> torch.Tensor:
        ctx.message = message
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> NoReturn:
        raise NotImplementedError(ctx.message)


def refuse_backward(
    message: str, results: tuple[Result, ...], sources: tuple[object, ...]
) -> tuple[Result, ...]:
    apply: Any = RefuseBackward.apply
    return tuple(
        apply(result, message, *(x for x in sources if x is not result))
        if isinstance(result, torch.Tensor)
        else result
        for result in results
    )
