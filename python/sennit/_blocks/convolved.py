"""A short convolution of the value "mixed" [B, T, channels], SiLU, and the scan that reads it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .values import Bound, Values, bind

# The heads and their size for each of a scan's three inputs, in the order of the channels.
Shapes = Sequence[tuple[int, int]]

# Up to here a copy of the gradients costs less than two more launches.
_JOINED_BYTES = 1 << 25

_CONV = bind("causal_conv1d", x="channels", weight="conv_weight", bias="conv_bias", silu=True)


def cut(mixed: Tensor, shapes: Shapes) -> list[Tensor]:
    parts, leading = mixed.split_with_sizes([n * size for n, size in shapes], -1), mixed.shape[:-1]
    return [part.view(*leading, *shape) for part, shape in zip(parts, shapes, strict=True)]


class Scan(NamedTuple):
    """`inputs` names the three, and `heads` are those of the output."""

    bound: Bound
    inputs: tuple[str, ...]
    heads: tuple[int, int]
    shapes: Shapes

    def _convolve(self, values: Values) -> None:
        convolved, _ = _CONV.forward(values | {"channels": values["mixed"].mT})
        values.update(zip(self.inputs, cut(convolved.mT, self.shapes), strict=True))

    def forward(self, values: Values, taped: bool) -> Any:
        """Returns the output, and the final state or None."""
        self._convolve(values)
        outputs: Values = {"tape": ...} if taped else {}
        results = self.bound.forward(values, outputs)
        values |= outputs
        return results

    def backward(self, values: Values, arriving: Sequence[Any], requests: Values) -> Values:
        self._convolve(values)
        tape, places = values["tape"], self.bound.signature.arriving
        incoming = tuple([tape if i is None else arriving[i] for i in places])
        asked = requests | dict.fromkeys(self.inputs, True)
        found = self.bound.backward(values, incoming, asked, route=values["route"])
        for name in self.inputs:
            del values[name]
        return found | _convolve_back(values, [found.pop(name) for name in self.inputs], requests)


def _convolve_back(values: Values, parts: list[Tensor], requests: Values) -> Values:
    """The scans give dense gradients, so each run of channels goes back by itself."""
    parts, found = [part.flatten(2) for part in parts], Values()
    if values["mixed"].nbytes <= _JOINED_BYTES:
        parts = [torch.cat(parts, 2)]
    sizes = [part.shape[2] for part in parts]

    def runs(tensors: Values) -> list[Values]:
        each: list[Values] = [{"seq_idx": values.get("seq_idx")} for _ in parts]
        for name, x in tensors.items():
            key, whole, dim = ("channels", x.mT, 1) if name == "mixed" else (name, x, 0)
            pieces = whole.split_with_sizes(sizes, dim) if len(sizes) > 1 else [whole]
            for run, piece in zip(each, pieces, strict=True):
                run[key] = piece
        return each

    inputs: Values = {x: values[x] for x in ("mixed", "conv_weight", "conv_bias") if x in values}
    for name in inputs.keys() & requests.keys():
        x, into = inputs[name], requests[name]
        found[name] = x.new_empty(x.shape) if into is True else into
    for given, into, part in zip(runs(inputs), runs(found), parts, strict=True):
        _CONV.backward(given, (part.mT, None), into)
    return found


def _settings(options: dict[str, Any], values: Values) -> dict[str, Any]:
    """Moves the tensors among the options to the values."""
    values |= {name: x for name, x in options.items() if isinstance(x, Tensor)}
    return {name: x for name, x in options.items() if not (x is None or name in values)}


def delta_rule(shapes: Shapes, values: Values, **options: Any) -> Scan:
    """With the arguments of `chunk_kda`, and `scalar_gate` for `chunk_gated_delta_rule`."""
    options = {name.removesuffix("_in_kernel"): x for name, x in options.items()}
    return Scan(
        bind("chunk_delta_rule", **_settings(options, values)),
        ("q", "k", "v"),
        shapes[-1],
        (*shapes,),
    )


def mamba(shapes: Shapes, values: Values, return_final_states: bool, **options: Any) -> Scan:
    """With the arguments of `mamba_chunk_scan_combined`."""
    settings = _settings(options, values)
    bound = bind("ssd_scan", with_final_states=return_final_states, **settings)
    return Scan(bound, ("x", "B", "C"), shapes[0], (*shapes,))
