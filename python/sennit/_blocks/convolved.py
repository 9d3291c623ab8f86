"""A short convolution and the scan that reads it. The convolution's result is never saved."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.autograd import first_order
from .._core.signature import DECLARED, Signature
from .._ops.layer import causal_conv1d_fn
from . import plain

# The heads and their size for each of a scan's three inputs, in the order of the channels.
Shapes = Sequence[tuple[int, int]]


class Convolution(NamedTuple):
    """A causal convolution of x [B, T, channels], and then SiLU. `ids` is a `seq_idx`."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    ids: Tensor | None

    def run(self) -> Tensor:
        out: Tensor = causal_conv1d_fn(self.x.mT, *self[1:], activation="silu")
        return out.mT


def cut(mixed: Tensor, shapes: Shapes) -> list[Tensor]:
    parts = mixed.split_with_sizes([heads * size for heads, size in shapes], -1)
    return [part.unflatten(-1, shapes[i]) for i, part in enumerate(parts)]


def pays(conv: Convolution, *others: Tensor | None) -> bool:
    """Whether the functions below may run, and there is a backward for them to save on."""
    tensors = (conv.x, conv.weight, conv.bias, *others)
    if not (torch.is_grad_enabled() and plain.runs_eagerly(conv.x) and plain.are_plain(*tensors)):
        return False
    return conv.x.dtype == plain.product_dtype(conv.x) and conv.x.requires_grad


def delta_rule(conv: Convolution, shapes: Shapes, g: Tensor, **options: Any) -> Any:
    """`chunk_kda`, or with a g of three dimensions `chunk_gated_delta_rule`, of q, k and v."""
    given = {name.removesuffix("_in_kernel"): x for name, x in options.items()}
    given |= {"g": g, "scalar_gate": g.ndim == 3}
    return _scan(DECLARED["chunk_delta_rule"], ("q", "k", "v"), conv, shapes, given)


def mamba(conv: Convolution, shapes: Shapes, return_final_states: bool, **options: Any) -> Any:
    """`mamba_chunk_scan_combined` of x, B and C. The final states may be None."""
    given = {"with_final_states": return_final_states, **options}
    return _scan(DECLARED["ssd_scan"], ("x", "B", "C"), conv, shapes, given)


def _scan(
    signature: Signature,
    names: tuple[str, ...],
    conv: Convolution,
    shapes: Shapes,
    given: dict[str, Any],
) -> Any:
    """Of the arguments that are not given, those that are optional are None and the rest False."""
    fields = [field.name for field in signature.arguments]
    if unknown := given.keys() - fields:
        raise TypeError(f"{signature.operator} has no argument {unknown.pop()}")
    arguments = [given.get(f.name, None if f.optional else False) for f in signature.arguments]
    places = [fields.index(name) for name in names]
    apply: Any = _Convolved.apply
    return apply(_Layout(signature, places, shapes), *conv, *arguments)


class _Layout(NamedTuple):
    signature: Signature
    places: list[int]
    shapes: Shapes

    def filled(self, values: Sequence[Any], mixed: Tensor) -> tuple[Any, ...]:
        """One value for each argument of the scan, with the parts of `mixed` in their places."""
        filled = list(values)
        for place, part in zip(self.places, cut(mixed, self.shapes), strict=True):
            filled[place] = part
        return tuple(filled)


class _Convolved(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layout: _Layout, *values: Any) -> Any:
        conv, signature = Convolution._make(values[:4]), layout.signature
        arguments, count = values[4:], len(signature.tensors)
        outputs: dict[str, Any] = {"tape": ...}
        results = signature.native.forward(layout.filled(arguments, conv.run()), outputs)
        ctx.layout, ctx.route, ctx.settings = layout, outputs["route"], arguments[count:]
        tensors = [None if i in layout.places else x for i, x in enumerate(arguments[:count])]
        ctx.save_for_backward(outputs["tape"], *conv, *tensors)
        ctx.set_materialize_grads(signature.needs_zeros)
        return results

    @staticmethod
    @first_order("a fused scan")
    def backward(ctx: Any, saved: Any, *arriving: Any) -> Any:
        (tape, *saved), layout, needed = saved, ctx.layout, ctx.needs_input_grad
        conv, signature = Convolution._make(saved[:4]), layout.signature
        wanted = needed[5 : 5 + len(signature.gradients)]
        gradients = signature.native.backward(
            layout.filled((*saved[4:], *ctx.settings), conv.run()),
            tuple(tape if i is None else arriving[i] for i in signature.arriving),
            tuple(flag or i in layout.places for i, flag in enumerate(wanted)),
            ctx.route,
        )
        parts = [gradients[i].flatten(2) for i in layout.places]
        others = [None if i in layout.places else x for i, x in enumerate(gradients)]
        unused = [None] * (len(needed) - 5 - len(others))
        return None, *_convolve_back(conv, parts, needed[1:4]), None, *others, *unused


def _convolve_back(conv: Convolution, parts: list[Tensor], needed: Sequence[bool]) -> list[Any]:
    """The scans give dense gradients, so each run of channels goes back by itself, not joined."""
    tensors: Sequence[Any] = conv[:3]
    results = [x.new_empty(x.shape) if needed[i] else None for i, x in enumerate(tensors)]
    sizes, backward = [part.shape[2] for part in parts], DECLARED["causal_conv1d"].native.backward

    def runs(three: Sequence[Any], absent: Any) -> Any:
        rest = (3 * [absent] if y is None else y.split_with_sizes(sizes) for y in three[1:])
        return zip(three[0].mT.split_with_sizes(sizes, 1), *rest, strict=True)

    for inputs, into, part in zip(runs(tensors, None), runs(results, False), parts, strict=True):
        # No initial states, SiLU, and no final states.
        backward((*inputs, None, conv.ids, True, False), (part.mT, None), (*into, False))
    return results
