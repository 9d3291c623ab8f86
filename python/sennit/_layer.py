"""The convolution and the norm of a layer, under the signatures of causal-conv1d and mamba_ssm."""

from . import _native
from ._across_ranks import across_ranks
from ._tracing import is_traced
from ._types import Array, Result


def _is_silu(activation: str | None) -> bool:
    if activation not in (None, "silu", "swish"):
        raise NotImplementedError(f"activation is {activation!r}: expected None, 'silu' or 'swish'")
    return activation is not None


def causal_conv1d_fn(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    seq_idx: Array | None = None,
    initial_states: Array | None = None,
    return_final_states: bool = False,
    final_states_out: Array | None = None,
    activation: str | None = None,
    *,
    cp_context: object = None,
) -> Result:
    """A short causal convolution of each channel, for training and prefill, with autograd.

        out[t] = activation(bias + sum_k weight[k] x[t - W + 1 + k])

    Args:
        x: [b, dim, T]. It is fastest with stride 1 along dim, as a transposed projection has.
        weight: [dim, W], with W from 2 to 4.
        bias: [dim].
        seq_idx: [b, T]. A token reads only those with its own id, and one with a negative id
            gives 0. It excludes initial and final states.
        initial_states: [b, dim, W - 1] in x's dtype, oldest first. Zeros if None.
        return_final_states: Adds the last W - 1 inputs, in the same form.
        final_states_out: Where those are written, instead of a new tensor.
        activation: None, or "silu", which is also called "swish".
        cp_context: A `sennit.distributed.Context`, if the tokens are one rank's shard.

    Returns:
        out in x's shape and dtype: alone, or in a tuple with the final states.
    """
    if cp_context is not None:
        return across_ranks(causal_conv1d_fn, locals())
    inputs, silu = (x, weight, bias, initial_states, seq_idx), _is_silu(activation)
    wanted = ... if final_states_out is None else final_states_out
    request = wanted if return_final_states else None
    if is_traced(x):
        from .operators import _layer as operators

        out, final_states = operators.convolve(inputs, silu, request is not None, final_states_out)
    elif _native.wants_gradient((*inputs, request)):
        from . import _layer_autograd

        out, final_states = _layer_autograd.convolve(inputs, silu, request)
    else:
        out, final_states, _ = _native.conv_forward(inputs, silu, request)
    return (out, final_states) if return_final_states else out


def causal_conv1d_update(
    x: Array,
    conv_state: Array,
    weight: Array,
    bias: Array | None = None,
    activation: str | None = None,
    cache_seqlens: Array | None = None,
    conv_state_indices: Array | None = None,
) -> Result:
    """The same convolution of a few new tokens, for decoding. It has no autograd.

    Args:
        x: [b, dim] or [b, dim, T].
        conv_state: [slots, dim, L] with L >= W - 1. In place, it becomes the last L entries of
            itself followed by x.
        weight: [dim, W], with W from 2 to 4.
        bias: [dim].
        activation: None, or "silu", which is also called "swish".
        cache_seqlens: [b]. It makes each state a ring, in which token t goes to
            (cache_seqlens[i] + t) mod L. It is not changed.
        conv_state_indices: [b], the distinct slots of the rows. A negative one is padding, whose
            output is 0. Without it row i has slot i.

    Returns:
        The output, in x's shape and dtype.
    """
    inputs = (x, weight, bias, cache_seqlens, conv_state_indices)
    if is_traced(x):
        from .operators import _layer as operators

        return operators.conv_update(*inputs, conv_state, _is_silu(activation))
    return _native.conv_update(conv_state, inputs, _is_silu(activation))


def rmsnorm_fn(
    x: Array,
    weight: Array,
    bias: Array | None,
    z: Array | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
) -> Result:
    """The RMS norm with an optional gate, with autograd.

        norm(u) = u rsqrt(mean(u^2) + eps) weight + bias

    Args:
        x, z: [..., M].
        weight, bias: [M]. The bias may be None.
        eps: Added to the mean square.
        group_size: The channels that share a mean. It divides M, which is the default.
        norm_before_gate: With z, the result is norm(x) silu(z) if true, and else norm(x silu(z)).

    Returns:
        The output, in x's shape and dtype.
    """
    inputs, options = (x, weight, bias, z), (eps, group_size, norm_before_gate)
    if is_traced(x):
        from .operators import _layer as operators

        return operators.norm(*inputs, eps, group_size, bool(norm_before_gate))
    if not _native.wants_gradient(inputs):
        return _native.norm_forward(inputs, options)[0]

    from . import _layer_autograd

    return _layer_autograd.normalize(inputs, options)
