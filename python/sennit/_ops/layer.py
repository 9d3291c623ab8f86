"""The convolution of a layer, under the signatures of causal-conv1d."""

from .._core.op import across_ranks, declared
from .._core.signature import Signature
from .._core.types import Array, Result

_conv = declared(Signature("causal_conv1d", lambda _, sizes: {"history": sizes["W"] - 1}))
_ADVICE = ": train with causal_conv1d_fn"
_conv_update = declared(Signature("causal_conv1d_update", advice=_ADVICE))
_update_with_null = declared(Signature("causal_conv1d_update_with_null", advice=_ADVICE))
_packing = declared(
    Signature("packing", lambda given, _: {"tokens": given["rows"] * given["length"], "one": 1})
)


def is_silu(activation: str | None) -> bool:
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
        seq_idx: [b, T]. A sequence is a run of tokens with one id, and a token with a negative
            id gives 0. It excludes initial and final states.
        initial_states: [b, dim, W - 1], oldest first, in any float dtype. Zeros if None.
        return_final_states: Adds the last W - 1 inputs, in that shape and x's dtype.
        final_states_out: Where those are written, whether or not they are returned.
        activation: None, or "silu", which is also called "swish".
        cp_context: A `sennit.distributed.Context`, if the tokens are one rank's shard.

    Returns:
        out in x's shape and dtype: alone, or in a tuple with the final states.
    """
    if cp_context is not None:
        return across_ranks(causal_conv1d_fn, locals())
    arguments = (x, weight, bias, initial_states, seq_idx, is_silu(activation))
    into = None if final_states_out is None else {"final_states": final_states_out}
    results = _conv(*arguments, return_final_states or into is not None, into=into)
    return results if return_final_states else results[0]


def causal_conv1d_update(
    x: Array,
    conv_state: Array,
    weight: Array,
    bias: Array | None = None,
    activation: str | None = None,
    cache_seqlens: Array | None = None,
    conv_state_indices: Array | None = None,
    *,
    null_block_id: int | None = None,
) -> Result:
    """The same convolution of a few new tokens, for decoding. It has no backward.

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
        null_block_id: One more slot that means padding.

    Returns:
        The output, in x's shape and dtype.
    """
    silu = is_silu(activation)
    if null_block_id is not None:
        inputs = (x, weight, bias, cache_seqlens, conv_state_indices)
        return _update_with_null(*inputs, conv_state, silu, null_block_id)
    return _conv_update(x, weight, bias, cache_seqlens, conv_state_indices, conv_state, silu)


def packing(cu_seqlens: Array, rows: int, length: int) -> Result:
    """Checks a layer's offsets. Returns them as int32, each token's sequence, and a number to add
    to the results, which is NaN if a GPU finds the offsets invalid."""
    return _packing(cu_seqlens, rows, length)
