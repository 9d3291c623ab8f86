"""The activations and gates, under the signatures of flash-linear-attention."""

from .._core.op import declared
from .._core.signature import Signature
from .._core.types import Array, Result

_swiglu, _sigmoidglu = declared(Signature("swiglu")), declared(Signature("sigmoidglu"))
_sqrelu = declared(Signature("sqrelu"))
_kda_gate = declared(Signature("kda_gate"))


def swiglu(x: Array, y: Array) -> Result:
    """silu(x) y, with autograd. x, y and the result have one shape and dtype."""
    return _swiglu(x, y)


def sigmoidglu(x: Array, y: Array) -> Result:
    """sigmoid(x) y, with autograd. x, y and the result have one shape and dtype."""
    return _sigmoidglu(x, y)


def sqrelu(x: Array) -> Result:
    """relu(x)^2, in x's shape and dtype, with autograd."""
    return _sqrelu(x, False)


def kda_gate(
    g: Array,
    a_log: Array | None = None,
    dt_bias: Array | None = None,
    lower_bound: float | None = None,
) -> Result:
    """The log decays of g [..., M] in fp32, with autograd. `a_log` and `dt_bias` are [M].

    -exp(a_log) softplus(g + dt_bias), or lower_bound sigmoid(exp(a_log) (g + dt_bias))
    """
    return _kda_gate(g, a_log, dt_bias, lower_bound)
