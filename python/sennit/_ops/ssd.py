"""Mamba-2 under the signatures of mamba_ssm and megatron-core."""

from typing import Any

from .._core.op import across_ranks, declared
from .._core.signature import Signature
from .._core.types import Array, Result


def _scan_sizes(given: dict[str, Any], sizes: dict[str, Any]) -> dict[str, Any]:
    derived = {"batch": (*sizes[".."], 1)[0], "n": (1, *given["B"].shape)[-1]}
    return derived | ({"sequences": max(sizes["OFFSETS"] - 1, 0)} if "OFFSETS" in sizes else {})


def _states(given: dict[str, Any], sizes: dict[str, Any], **counts: Any) -> dict[str, Any]:
    """The shape and dtype of results that have so many states."""
    import torch

    dtype = getattr(torch, given["state_dtype"] or "", None)
    dtype = dtype if isinstance(dtype, torch.dtype) else given["C"].dtype
    state = (sizes["H"], sizes["P"], _scan_sizes(given, sizes)["n"])
    return {name: ((count, *state), dtype) for name, count in counts.items()}


def _typed_states(given: dict[str, Any], sizes: dict[str, Any]) -> dict[str, Any]:
    derived = _scan_sizes(given, sizes)
    return derived | _states(given, sizes, varlen_states=derived["sequences"])


def _varlen_states(given: dict[str, Any], sizes: dict[str, Any]) -> dict[str, Any]:
    count = _scan_sizes(given, sizes)["sequences"] if given["every_state"] else sizes.get("S", 0)
    return _states(given, sizes, states=count, intermediate_states=sizes.get("I", 0))


_LENGTHS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("x", "dt", "B", "C", "z", "seq_idx"), ("batch", "tokens")),
    "initial_states": ("batch",),
    "cu_seqlens": ("offsets",),
}
USUAL_LIMIT = (0.0, float("inf"))
ADVICE = ": train with mamba_chunk_scan_combined"
_AFTER = " after return_varlen_states"

_scan = declared(Signature("ssd_scan", _scan_sizes, lengths=_LENGTHS))
_packed_scan = declared(Signature("ssd_packed_scan", _scan_sizes, lengths=_LENGTHS))
_with_varlen_states = declared(Signature("ssd_scan_with_varlen_states", _scan_sizes, advice=_AFTER))
_with_typed_states = declared(Signature("ssd_scan_with_typed_states", _typed_states, advice=_AFTER))
_varlen = declared(Signature("ssd_varlen_scan", _varlen_states, advice=ADVICE))
_update = declared(Signature("ssd_update", advice=ADVICE))
_update_with_limit = declared(Signature("ssd_update_with_limit", advice=ADVICE))
update_with_null = declared(Signature("ssd_update_with_null", advice=ADVICE))


def _require_carried(state_dtype: object) -> None:
    """No result has this dtype, so it only says how precisely the state is to be carried."""
    name = state_dtype.__name__ if isinstance(state_dtype, type) else str(state_dtype)
    if name.removeprefix("torch.") not in ("bfloat16", "float16", "float32"):
        raise ValueError(
            f"state_dtype is {name}, but the scan carries its state in float32: "
            "expected bfloat16, float16 or float32"
        )


def mamba_chunk_scan_combined(
    x: Array,
    dt: Array,
    A: Array,
    B: Array,
    C: Array,
    chunk_size: int,
    D: Array | None = None,
    z: Array | None = None,
    dt_bias: Array | None = None,
    initial_states: Array | None = None,
    seq_idx: Array | None = None,
    cu_seqlens: Array | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = USUAL_LIMIT,
    return_final_states: bool = False,
    return_varlen_states: bool = False,
    state_dtype: object = None,
    *,
    cp_context: object = None,
) -> Result:
    """Mamba-2's scan over whole sequences, for training and prefill, with autograd.

    With the state S as [P, N] and the step d = clamp(dt + dt_bias, *dt_limit), each token computes

        S <- exp(d A) S + d x B^T;    out = (S C + D x) silu(z)

    Args:
        x, z: [b, T, H, P]. The head size P and the state size N are at most 256.
        dt: [b, T, H].
        A, dt_bias: [H].
        B, C: [b, T, G, N], where G divides H.
        chunk_size: A hint, which changes no result.
        D: [H] or [H, P].
        initial_states: [b, H, P, N], for the first sequence of each row. Zeros if None.
        seq_idx: [b, T]. The state restarts from zero where it changes. A negative id marks padding,
            which is scanned like a sequence of its own.
        cu_seqlens: The S + 1 offsets of the sequences, for b = 1. Alone they run from 0 to T. With
            `seq_idx` they may stop early, and must agree with it until then.
        dt_softplus: Applies softplus before the clamp.
        return_final_states: Adds the state after each row, fp32 [b, H, P, N].
        return_varlen_states: Adds the state after each sequence, [S, H, P, N]. It needs
            `cu_seqlens`, and there is then no backward.
        state_dtype: Of those states, and C's if None. The scan carries its state in fp32.
        cp_context: A `sennit.distributed.Context`, if the tokens are one rank's shard.

    Returns:
        out in x's shape and dtype: alone, or in a tuple with the states that were asked for. They
        are torch tensors if x is one, and otherwise `sennit.Tensor`s.
    """
    if cp_context is not None:
        return across_ranks(mamba_chunk_scan_combined, locals())
    tensors = (x, dt, A, B, C, D, z, dt_bias, initial_states, seq_idx)
    options = (chunk_size, dt_softplus, dt_limit, return_final_states)
    if return_varlen_states:
        if cu_seqlens is None:
            raise ValueError(
                "cu_seqlens is None: return_varlen_states needs the sequences' offsets"
            )
        if state_dtype is None:
            results = _with_varlen_states(*tensors, *options, cu_seqlens)
        else:
            results = _with_typed_states(*tensors, *options, cu_seqlens, state_dtype)
        return tuple(result for result in results if result is not None)

    if state_dtype is not None:
        _require_carried(state_dtype)
    if cu_seqlens is None:
        out, final_states = _scan(*tensors, *options)
    else:
        out, final_states = _packed_scan(*tensors, cu_seqlens, *options)
    return out if final_states is None else (out, final_states)


def mamba_chunk_scan_combined_varlen(
    x: Array,
    dt: Array,
    A: Array,
    B: Array,
    C: Array,
    chunk_size: int,
    cu_chunk_seqlens: Array,
    last_chunk_indices: Array,
    seq_idx: Array,
    out: Array,
    D: Array | None = None,
    z: Array | None = None,
    dt_bias: Array | None = None,
    initial_states: Array | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = USUAL_LIMIT,
    return_intermediate_states: bool = False,
    intermediate_chunk_indices: Array | None = None,
    state_dtype: object = None,
) -> Result:
    """Mamba-2's scan over packed chunks, for an inference engine's prefill. It has no backward.

    The arguments are those of `mamba_chunk_scan_combined` without the batch dimension, and these.

    Args:
        chunk_size: A power of two, which changes no result.
        cu_chunk_seqlens: The K + 1 offsets of chunks that each lie in one sequence.
        last_chunk_indices: [S], the chunks whose leaving states are returned.
        seq_idx: [K]. Where it changes, the state restarts from `initial_states[seq_idx[c]]`, or
            from zero for a negative id, which marks padding.
        out: [T, H, P], which is filled.
        initial_states: [S, H, P, N]. Zeros if None.
        return_intermediate_states: Returns the state that leaves every chunk instead.
        intermediate_chunk_indices: More chunks, whose leaving states are a second result. It
            excludes `return_intermediate_states`.
        state_dtype: A float dtype of torch or NumPy, or its name. C's if None.

    Returns:
        The states [S, H, P, N], or a pair with `intermediate_chunk_indices`.
    """
    states, intermediate_states = _varlen(
        *(x, dt, A, B, C, D, z, dt_bias, initial_states, seq_idx),
        *(chunk_size, dt_softplus, dt_limit),
        *(cu_chunk_seqlens, last_chunk_indices, intermediate_chunk_indices),
        *(out, return_intermediate_states, state_dtype),
    )
    return states if intermediate_states is None else (states, intermediate_states)


def selective_state_update(
    state: Array,
    x: Array,
    dt: Array,
    A: Array,
    B: Array,
    C: Array,
    D: Array | None = None,
    z: Array | None = None,
    dt_bias: Array | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Array | None = None,
    *,
    dt_limit: tuple[float, float] | None = None,
    null_block_id: int | None = None,
) -> Result:
    """One token of Mamba-2 or Mamba-1, for decoding. It has no backward.

    For Mamba-2, expand dt, A, D and dt_bias from one value for each head, without copying them.
    With a state of three dimensions, every argument lacks its H or G dimension.

    Args:
        state: [slots, H, P, N], which is updated in place.
        x, dt, z: [b, H, P].
        A: [H, P, N].
        B, C: [b, G, N], where G divides H.
        D, dt_bias: [H, P].
        dt_softplus: Applies softplus to dt + dt_bias.
        state_batch_indices: [b], the distinct slots of the rows. A negative one is padding, whose
            output is 0. Without it row i has slot i.
        dt_limit: The step is then clamped to these limits. None means the scan's default, (0, inf).
        null_block_id: One more slot that means padding.

    Returns:
        The output, in x's shape and dtype.
    """
    arguments = (state, x, dt, A, B, C, D, z, dt_bias, state_batch_indices, dt_softplus)
    if null_block_id is not None:
        return update_with_null(*arguments, dt_limit or USUAL_LIMIT, null_block_id)
    return _update(*arguments) if dt_limit is None else _update_with_limit(*arguments, dt_limit)
