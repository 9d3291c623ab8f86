"""The activations and gates, under the signatures of flash-linear-attention.

The backwards at the end serve fused layers, as those of `norm` do.
"""

from .._core.op import declared
from .._core.signature import Signature
from .._core.types import Arguments, Array, Result, Results

_SWIGLU, _SIGMOIDGLU, _SQRELU = Signature("swiglu"), Signature("sigmoidglu"), Signature("sqrelu")
_swiglu, _sigmoidglu, _sqrelu = declared(_SWIGLU), declared(_SIGMOIDGLU), declared(_SQRELU)


def swiglu(x: Array, y: Array) -> Result:
    """silu(x) y, with autograd. x, y and the result have one shape and dtype."""
    return _swiglu(x, y)


def sigmoidglu(x: Array, y: Array) -> Result:
    """sigmoid(x) y, with autograd. x, y and the result have one shape and dtype."""
    return _sigmoidglu(x, y)


def sqrelu(x: Array) -> Result:
    """relu(x)^2, in x's shape and dtype, with autograd."""
    return _sqrelu(x, False)


def swiglu_backward(
    d_out: Array, x: Array, y: Array, *, into: Arguments = (True, True), out: Array | None = None
) -> Results:
    """The gradients of x and y."""
    return _SWIGLU.native.backward((x, y), (d_out,), into, again=out)


def sigmoidglu_backward(
    d_out: Array, x: Array, y: Array, *, into: Arguments = (True, True), out: Array | None = None
) -> Results:
    """The gradients of x and y."""
    return _SIGMOIDGLU.native.backward((x, y), (d_out,), into, again=out)


def sqrelu_backward(
    d_out: Array,
    x: Array,
    *,
    squared: bool = False,
    into: Arguments = (True,),
    out: Array | None = None,
) -> Results:
    """The gradient of the forward's input. With `squared`, x is the forward's result instead."""
    return _SQRELU.native.backward((x, squared), (d_out,), into, again=out)
