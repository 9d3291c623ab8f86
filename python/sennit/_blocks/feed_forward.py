"""The MLP on projections, and the checks of its public function."""

from collections.abc import Sequence

from torch import Tensor

from .._ops.activation import sqrelu, swiglu
from . import plain
from .block import Block
from .linear import Linear
from .operands import check_operands
from .project import project
from .projections import take
from .tuned_mlp import TunedMlp, is_tuned
from .values import bind

# For an activation and the names of the first projections.
_ROWS = {
    ("silu", "gate", "up"): bind("swiglu", x="gate", y="up"),
    ("relu2", "up"): bind("sqrelu", x="up"),
}


def feed_forward(
    x: Tensor, first: Sequence[plain.Projection], down: plain.Projection, activation: str
) -> Tensor:
    """`first` is the gate, if there is one, and then up."""
    names = ("gate", "up") if len(first) > 1 else ("up",)
    linears = plain.read([*first, down], x)
    if linears is not None and (row := _ROWS.get((activation, *names))) is not None:
        *inner, last = linears
        values, parts = (
            {"input": plain.lowered(x, inner)},
            dict.fromkeys(names, last.weight.shape[1:]),
        )
        block = (TunedMlp if is_tuned(x, inner, last) else Block)(
            x.shape[:-1],
            take("first", inner, values),
            parts,
            None,
            row,
            take("last", [last], values),
        )
        return block(values)  # type: ignore[no-any-return]
    u, *others = project(x, first)
    if activation == "silu":
        h = swiglu(u, *(others or [u.new_ones(()).expand_as(u)]))
    else:
        h = sqrelu(u) * others[0] if others else sqrelu(u)
    return project(h, [down])[0]


def checked_mlp(
    x: Tensor, up: Tensor, down: Tensor, gate: Tensor | None, activation: str
) -> Tensor:
    if activation not in ("silu", "relu2"):
        raise ValueError(f"activation is {activation!r}: expected 'silu' or 'relu2'")
    first = {"up_weight": up} if gate is None else {"gate_weight": gate, "up_weight": up}
    check_operands(x=x, **first, down_weight=down)
    if not x.ndim or up.ndim != 2 or up.shape[1] != x.shape[-1]:
        raise ValueError(
            f"up_weight has shape {list(up.shape)}, and x {list(x.shape)}: "
            "expected [I, H] and [..., H]"
        )
    if gate is not None and gate.shape != up.shape:
        raise ValueError(f"gate_weight has shape {list(gate.shape)}: expected {list(up.shape)}")
    if down.ndim != 2 or down.shape[1] != up.shape[0]:
        raise ValueError(f"down_weight has shape {list(down.shape)}: expected [O, {up.shape[0]}]")
    return feed_forward(x, [Linear(each) for each in first.values()], Linear(down), activation)
