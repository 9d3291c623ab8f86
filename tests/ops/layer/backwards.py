"""The row operations' backwards as fused blocks call them, under their functions' argument names.

For each gradient, `into` has a tensor to fill, True for a new one, or False. `out` receives the
forward's result again.
"""

from sennit._core.signature import DECLARED


def backward(operator, arguments, incoming, into, out=None):
    return DECLARED[operator].native.backward(tuple(arguments), incoming, tuple(into), again=out)


def rms_norm_backward(
    d_out, x, weight, bias=None, eps=1e-5, *, zero_centered=False, d_sum=None, into=None, out=None
):
    """If the forward had a residual, x is the sum. The last gradient is x's in `d_out`'s dtype."""
    arguments = x, weight, bias, None, eps, zero_centered, False, d_out.dtype, False
    into = into or (True, True, False, False)
    return backward("rms_norm_residual", arguments, (d_out, d_sum), into, out)


def rms_norm_gated_backward(
    d_out, x, g, weight, bias=None, activation="swish", *, eps=1e-6, into=None, out=None
):
    arguments = x, weight, bias, g, eps, activation == "sigmoid"
    return backward("rms_norm_gated", arguments, (d_out,), into or (True, True, False, True), out)


def rmsnorm_fn_backward(
    d_out, x, weight, bias, z=None, eps=1e-6, group_size=None, norm_before_gate=True, **where
):
    arguments = x, weight, bias, z, eps, group_size, norm_before_gate
    return backward("rms_norm", arguments, (d_out,), **{"into": (True, True, False, True)} | where)


def rotary_backward(dq, dk, q, k, cos, sin, unsqueeze_dim=1, into=(True,) * 4, **norms):
    weights, eps = map(norms.get, ("q_weight", "k_weight")), norms.get("eps", 1e-6)
    arguments = q, k, *weights, cos, sin, unsqueeze_dim, eps, norms.get("zero_centered", False)
    return backward("rotary", arguments, (dq, dk), into)
