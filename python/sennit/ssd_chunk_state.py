"""Mamba-2's chunk functions, as in `megatron.core.ssm.ops.ssd_chunk_state`. They have no autograd.

There are K chunks of at most Q tokens. Below, a is `dA_cumsum` and E(u) = exp(min(u, 0)).
"""

from . import _native
from ._core.tracing import is_traced
from ._core.types import Array, Result

__all__ = [
    "_chunk_cumsum_fwd",
    "_chunk_state_fwd",
    "chunk_cumsum_fwd",
    "chunk_state_fwd",
    "chunk_state_varlen",
]


def chunk_cumsum_fwd(
    dt: Array,
    A: Array,
    chunk_size: int,
    cu_chunk_seqlens: Array,
    dt_bias: Array | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, float("inf")),
) -> tuple[Result, Result]:
    """The steps d = clamp(dt + dt_bias, *dt_limit), and the running sums of d A in each chunk.

    Args:
        dt: [T, H].
        A, dt_bias: [H].
        chunk_size: Q, which need not be a power of two.
        cu_chunk_seqlens: The K + 1 offsets of the chunks.
        dt_softplus: Applies softplus before the clamp.

    Returns:
        The sums `dA_cumsum` and the steps, both fp32 [H, K, Q]. Past a chunk's end the steps are 0.
    """
    options = (chunk_size, dt_softplus, dt_limit)
    if is_traced(dt):
        from .operators import _ssd_chunks as operators

        return operators.cumsum(dt, A, cu_chunk_seqlens, dt_bias, options)
    return _native.ssd_cumsum(dt, A, cu_chunk_seqlens, dt_bias, options)


def chunk_state_fwd(
    B: Array,
    x: Array,
    dt: Array,
    dA_cumsum: Array,
    cu_chunk_seqlens: Array,
    states: Array | None = None,
    states_in_fp32: bool = True,
) -> Result:
    """What each chunk adds to the state: the sum of E(a[Q - 1] - a[j]) dt[j] x_j B_j^T.

    Args:
        B: [T, G, N], where G divides H.
        x: [T, H, P].
        dt, dA_cumsum: [H, K, Q], from `chunk_cumsum_fwd`.
        cu_chunk_seqlens: The K + 1 offsets of the chunks.
        states: A tensor to fill and return.
        states_in_fp32: If false, a new result has B's dtype.

    Returns:
        [K, H, P, N].
    """
    tokens = (B, x, dt, dA_cumsum)
    if is_traced(x):
        from .operators import _ssd_chunks as operators

        return operators.chunk_state(tokens, cu_chunk_seqlens, states, bool(states_in_fp32))
    request = ... if states is None else states
    return _native.ssd_chunk_state(tokens, cu_chunk_seqlens, request, bool(states_in_fp32))


def chunk_state_varlen(
    B: Array,
    x: Array,
    dt: Array,
    dA_cumsum: Array,
    cu_seqlens: Array,
    chunk_states: Array,
    initial_states: Array | None = None,
    last_chunk_indices: Array | None = None,
    cu_chunk_seqlens: Array | None = None,
) -> Result:
    """Each sequence's final state, from the state that enters its last chunk.

    Args:
        B, x, dt, dA_cumsum: As for `chunk_state_fwd`.
        cu_seqlens: The S + 1 offsets of the sequences. Any number may share a chunk.
        chunk_states: [K, H, P, N], the state that enters each chunk.
        initial_states: [S, H, P, N], for sequences that start in their last chunk. Zeros if None.
        last_chunk_indices, cu_chunk_seqlens: [S] and [K + 1], which may be on the CPU. Unless both
            are given, chunk c starts at token c Q.

    Returns:
        [S, H, P, N] in the dtype of `chunk_states`.
    """
    indexed = None
    if last_chunk_indices is not None and cu_chunk_seqlens is not None:
        indexed = (last_chunk_indices, cu_chunk_seqlens)
    tokens = (B, x, dt, dA_cumsum)
    if is_traced(x):
        from .operators import _ssd_chunks as operators

        sequences = (cu_seqlens, chunk_states, initial_states)
        return operators.varlen_state(*tokens, *sequences, *(indexed or (None, None)))
    return _native.ssd_varlen_state(tokens, cu_seqlens, chunk_states, initial_states, indexed)


# Megatron's names.
_chunk_cumsum_fwd = chunk_cumsum_fwd
_chunk_state_fwd = chunk_state_fwd
