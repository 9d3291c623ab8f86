"""The MLP on projections, and the checks of its public function."""

from collections.abc import Sequence

from torch import Tensor

from .._ops.activation import sqrelu, swiglu
from .finish import SQRELU, SWIGLU, finish
from .linear import Linear
from .operands import check_operands
from .plain import Projection, call
from .project import project


def feed_forward(
    x: Tensor, first: Sequence[Projection], down: Projection, activation: str
) -> Tensor:
    """`first` is the gate, if there is one, and then up."""
    inputs = project(x, first)
    if (activation, len(first)) in (("silu", 2), ("relu2", 1)):
        return finish(SWIGLU if activation == "silu" else SQRELU, inputs, down)
    if activation == "silu":
        return call(down, swiglu(inputs[0], inputs[0].new_ones(()).expand_as(inputs[0])))
    return call(down, sqrelu(inputs[0]) * inputs[1])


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
