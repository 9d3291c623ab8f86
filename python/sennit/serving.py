"""The convolution and Mamba-2 as a serving engine calls them, under the signatures of vLLM.

States lie in pools, which are updated where they are. A negative slot is padding, and so is slot
`null_block_id`: such a sequence touches no slot, and its output is 0. No call waits for the device
or has a backward. The delta rules take their engines' arguments under their usual names.
"""

from ._core.op import declared
from ._core.pools import has_columns as _has_columns
from ._core.pools import refuse_8_bits as _refuse_8_bits
from ._core.signature import Signature
from ._core.types import Array, Result
from ._ops import ssd as _ssd
from ._ops.layer import is_silu as _is_silu

__all__ = [
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "mamba_chunk_scan_combined_varlen",
    "selective_state_update",
]

_CONV_ADVICE = ": train with sennit.causal_conv1d_fn"
_conv_prefill = declared(Signature("causal_conv1d_prefill", advice=_CONV_ADVICE))
_conv_step = declared(Signature("causal_conv1d_step", advice=_CONV_ADVICE))
_conv_step_into = declared(Signature("causal_conv1d_step_into", advice=_CONV_ADVICE))
_scan_into_pool = declared(Signature("ssd_varlen_scan_into_pool", advice=_ssd.ADVICE))
_update_drafts = declared(Signature("ssd_update_drafts", advice=_ssd.ADVICE))


def _silu(activation: str | bool | None) -> bool:
    return activation if isinstance(activation, bool) else _is_silu(activation)


def causal_conv1d_fn(
    x: Array,
    weight: Array,
    bias: Array | None,
    conv_states: Array,
    query_start_loc: Array,
    cache_indices: Array | None = None,
    has_initial_state: Array | None = None,
    activation: str | bool | None = "silu",
    pad_slot_id: int = -1,
    null_block_id: int | None = 0,
    metadata: object = None,
    validate_data: bool = False,
    *,
    seq_lens_cpu: object = None,
) -> Result:
    """The causal convolution of packed prompts, from and into a pool.

    Args:
        x: [dim, T]. It is fastest with stride 1 along dim.
        weight: [dim, W], with W from 2 to 4.
        bias: [dim].
        conv_states: [slots, dim, L] with L >= W - 1. The first W - 1 columns of a slot are its
            history, oldest first. They become the last W - 1 of that followed by the sequence.
        query_start_loc: The N + 1 offsets of the sequences, from 0.
        cache_indices: [N], their slots. Without it sequence n has slot n.
        has_initial_state: [N] bools. Where it is false or None, the history is zeros.
        activation: None or False, or for SiLU "silu", "swish" or True.
        pad_slot_id: Any negative number, or else `null_block_id`.

    The last three arguments are hints, and change no result.

    Returns:
        A new tensor like x.
    """
    if pad_slot_id >= 0 and null_block_id not in (None, pad_slot_id):
        raise NotImplementedError(
            f"pad_slot_id is {pad_slot_id} and null_block_id {null_block_id}: "
            "only one slot of the pool can stand for padding"
        )
    _refuse_8_bits("conv_states", conv_states)
    inputs = (x, weight, query_start_loc, bias, cache_indices, has_initial_state)
    null = null_block_id if pad_slot_id < 0 else pad_slot_id
    return _conv_prefill(*inputs, conv_states, _silu(activation), null)


def causal_conv1d_update(
    x: Array,
    conv_state: Array,
    weight: Array,
    bias: Array | None = None,
    activation: str | bool | None = None,
    conv_state_indices: Array | None = None,
    num_accepted_tokens: Array | None = None,
    query_start_loc: Array | None = None,
    max_query_len: int = -1,
    null_block_id: int | None = 0,
    validate_data: bool = False,
    out: Array | None = None,
) -> Result:
    """The same convolution of a step's tokens. The result overwrites x unless `out` is given.

    Args:
        x: [N, dim] or [N, dim, T], or [T, dim] with `query_start_loc`.
        conv_state: As `conv_states` of `causal_conv1d_fn`.
        conv_state_indices: [N], the slots. Without it sequence n has slot n.
        num_accepted_tokens: [N], how many tokens of the previous step stand. With a count a the
            history starts at column a - 1, and the slot gets its last W - 2 entries and then all
            new tokens. So steps of up to S tokens need L >= W - 2 + S.
        out: A tensor in x's shape.

    `max_query_len` and `validate_data` are hints, and change no result.

    Returns:
        `out`, or else x.
    """
    _refuse_8_bits("conv_state", conv_state)
    indices = (conv_state_indices, num_accepted_tokens, query_start_loc)
    arguments = (x, conv_state, weight, bias, *indices, _silu(activation), null_block_id)
    if out is None or out is x:
        _conv_step(*arguments)
        return x
    _conv_step_into(*arguments, out)
    return out


def selective_state_update(
    state: Array,
    x: Array,
    dt: Array,
    A: Array,
    B: Array,
    C: Array,
    D: Array | None,
    dt_bias: Array | None,
    z: Array | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Array | None = None,
    dst_state_batch_indices: Array | None = None,
    null_block_id: int | None = 0,
    out: Array | None = None,
    num_accepted_tokens: Array | None = None,
    cu_seqlens: Array | None = None,
    *,
    enable_stochastic_rounding: bool = False,
    cache_philox_rounds: int = 0,
) -> Result:
    """A step of Mamba-2 or Mamba-1, with or without drafts.

    The tensors are those of `sennit.selective_state_update`, but `dt_bias` comes before `z`.

    Args:
        state_batch_indices: [N] or [N, S], the slots that are read. Without it, slot n.
        dst_state_batch_indices: The same for the slots that are written. None means the sources.
        out: A tensor like x, which is filled and returned.
        num_accepted_tokens: [N], how many tokens of the previous step stand. A sequence starts from
            the source in the column before its count, or in column 0, and the state after token t
            goes to the destination in column t. Without counts column 0 gets the last state.
        cu_seqlens: The N + 1 offsets of the sequences in the rows of x, dt, z, B and C. Without it
            each row is a sequence.

    Returns:
        The output, in x's shape and dtype.
    """
    if enable_stochastic_rounding:
        raise NotImplementedError("enable_stochastic_rounding is set: states round to nearest")
    _refuse_8_bits("state", state)
    tensors = (state, x, dt, A, B, C, D, z, dt_bias, state_batch_indices)
    arguments = (*tensors, dt_softplus, _ssd.USUAL_LIMIT, null_block_id)
    into = None if out is None else {"out": out}
    is_plain = (
        cu_seqlens is None and dst_state_batch_indices is None and num_accepted_tokens is None
    )
    if is_plain and not _has_columns(state_batch_indices):
        return _ssd.update_with_null(*arguments, into=into)
    drafts = (cu_seqlens, dst_state_batch_indices, num_accepted_tokens)
    return _update_drafts(*arguments, *drafts, into=into)


def mamba_chunk_scan_combined_varlen(
    x: Array,
    dt: Array,
    A: Array,
    B: Array,
    C: Array,
    chunk_size: int,
    cu_seqlens: Array,
    cu_chunk_seqlens: Array,
    last_chunk_indices: Array,
    seq_idx: Array,
    out: Array,
    D: Array | None = None,
    z: Array | None = None,
    dt_bias: Array | None = None,
    initial_states: Array | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = _ssd.USUAL_LIMIT,
    return_intermediate_states: bool = False,
    state_dtype: object = None,
    final_states_out: Array | None = None,
    final_state_indices: Array | None = None,
    *,
    null_block_id: int | None = 0,
) -> Result:
    """Mamba-2's scan over packed chunks, whose final states may go straight into a pool.

    The arguments are those of `sennit.mamba_chunk_scan_combined_varlen`, and these.

    Args:
        cu_seqlens: The S + 1 offsets of the sequences.
        final_states_out: The pool [slots, H, P, N]. Its dtype takes the place of `state_dtype`.
        final_state_indices: [S], the slots. Without it sequence n has slot n.

    Returns:
        None with a pool, and otherwise the states.
    """
    if final_states_out is None:
        if final_state_indices is not None:
            raise ValueError("final_states_out is None: final_state_indices needs the pool")
        return _ssd.mamba_chunk_scan_combined_varlen(
            *(x, dt, A, B, C, chunk_size, cu_chunk_seqlens, last_chunk_indices, seq_idx, out, D, z),
            *(dt_bias, initial_states, dt_softplus, dt_limit, return_intermediate_states),
            state_dtype=state_dtype,
        )
    if return_intermediate_states:
        raise ValueError(
            "final_states_out is given, but return_intermediate_states returns every chunk's "
            "state: expected only one of them"
        )
    _refuse_8_bits("final_states_out", final_states_out)
    _scan_into_pool(
        *(x, dt, A, B, C, D, z, dt_bias, initial_states, seq_idx),
        *(chunk_size, dt_softplus, dt_limit),
        *(cu_chunk_seqlens, last_chunk_indices, cu_seqlens, final_state_indices),
        *(out, final_states_out, null_block_id),
    )
    return None
