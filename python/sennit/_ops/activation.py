"""The activations and gates, under the signatures of flash-linear-attention."""

from .._core.op import declared
from .._core.signature import Signature
from .._core.types import Array, Result

_swiglu, _sigmoidglu = declared(Signature("swiglu")), declared(Signature("sigmoidglu"))
_sqrelu = declared(Signature("sqrelu"))


def swiglu(x: Array, y: Array) -> Result:
    """silu(x) y, with autograd. x, y and the result have one shape and dtype."""
    return _swiglu(x, y)


def sigmoidglu(x: Array, y: Array) -> Result:
    """sigmoid(x) y, with autograd. x, y and the result have one shape and dtype."""
    return _sigmoidglu(x, y)


def sqrelu(x: Array) -> Result:
    """relu(x)^2, in x's shape and dtype, with autograd."""
    return _sqrelu(x, False)
