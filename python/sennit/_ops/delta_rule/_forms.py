"""The operators of the delta rules, and which of them takes a call."""

import warnings
from typing import Any

from ..._core.op import run
from ..._core.pools import refuse_8_bits
from ..._core.signature import Signature
from ..._core.tracing import records_gradients
from ..._core.types import Arguments, Array, Buffers, Results

CHUNK = 64

# Keywords that other libraries take. We may ignore the hints, and refuse the rest unless None.
_HINTS = frozenset(
    (
        "chunk_indices",
        "chunk_size",
        "cu_seqlens_cpu",
        "disable_recompute",
        "max_num_seqs",
        "safe_gate",
        "use_graph",
    )
)
_NOT_IMPLEMENTED = frozenset(("cp_context", "gk", "gv", "retrieve_parent_token"))


def _state_sizes(given: dict[str, Any], sizes: dict[str, Any]) -> dict[str, Any]:
    sequences = sizes["B"] if given["cu_seqlens"] is None else max(sizes["OFFSETS"] - 1, 0)
    rows, columns = ("V", "K") if given["state_v_first"] else ("K", "V")
    return {"sequences": sequences, "rows": sizes[rows], "columns": sizes[columns]}


def _chunk_sizes(given: dict[str, Any], sizes: dict[str, Any]) -> dict[str, Any]:
    import torch

    derived, chunks = _state_sizes(given, sizes), (sizes["T"] + CHUNK - 1) // CHUNK
    if given["cu_seqlens"] is not None and given["use_graph"]:
        chunks = torch.sym_max(chunks + derived["sequences"] - 1, 0)
    elif given["cu_seqlens"] is not None:
        chunks = torch.library.get_ctx().new_dynamic_size()
    return derived | {"chunks": chunks}


def _chunk_name(given: dict[str, Any]) -> str:
    return "chunk_gated_delta_rule" if given["scalar_gate"] else "chunk_kda"


def _step_name(given: dict[str, Any]) -> str:
    return _chunk_name(given).replace("chunk", "fused_recurrent")


_LENGTHS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("q", "k", "v", "g", "beta"), ("batch", "tokens")),
    "initial_state": ("sequences",),
    "cu_seqlens": ("offsets",),
}
_ADVICE = ": train with chunk_kda or chunk_gated_delta_rule"

CHUNKED = Signature("chunk_delta_rule", _state_sizes, _chunk_name, lengths=_LENGTHS)
_INITIAL_STATE = [field.name for field in CHUNKED.arguments].index("initial_state")
_WITH_STATES = Signature("chunk_delta_rule_with_states", _chunk_sizes, _chunk_name)
RECURRENT = Signature("recurrent_delta_rule", _state_sizes, _step_name, _ADVICE)
_IN_PLACE = Signature("recurrent_delta_rule_in_place", None, _step_name, _ADVICE)
_WITH_NULL = Signature("recurrent_delta_rule_with_null", None, _step_name, _ADVICE)
_DRAFTS = Signature("recurrent_delta_rule_drafts", None, _step_name, _ADVICE)
_PREFILL = Signature(
    "chunk_delta_rule_prefill", _state_sizes, _chunk_name, " with a pool or checkpoints"
)


def run_chunks(
    call: Arguments,
    output_final_state: bool,
    return_intermediate_states: bool,
    chunk_size: int,
    cu_seqlens_cpu: Array | None,
    use_graph: bool,
) -> Results:
    if not return_intermediate_states:
        return run(CHUNKED, (*call, output_final_state), None)
    if chunk_size != CHUNK:
        raise NotImplementedError(
            f"chunk_size is {chunk_size!r}: return_intermediate_states needs {CHUNK}"
        )
    if records_gradients(call[CHUNKED.first]):
        raise ValueError(
            "return_intermediate_states needs gradients disabled: "
            "call under torch.no_grad() or torch.inference_mode()"
        )
    rest = (output_final_state, None if use_graph else cu_seqlens_cpu, use_graph)
    return run(_WITH_STATES, call + rest, {"intermediate_states": ...})


def prefill(
    call: Arguments,
    prompts: Arguments,
    null_block_id: int | None,
    output_final_state: bool,
    return_intermediate_states: bool,
) -> Results:
    if return_intermediate_states:
        raise NotImplementedError(
            "return_intermediate_states is set beside a pool or checkpoints: "
            "ask for the states that you need with checkpoint_offsets"
        )
    _, indices, has_initial_state, _ = prompts
    if indices is None and has_initial_state is None:
        return run(_PREFILL, (*call, None, *prompts, None, output_final_state), None)
    pool = call[_INITIAL_STATE]
    if pool is None or indices is None:
        raise ValueError(
            f"{'initial_state' if pool is None else 'ssm_state_indices'} is None: a prefill on a "
            "pool needs the pool as initial_state, and the slots as ssm_state_indices"
        )
    refuse_8_bits("initial_state", pool)
    tokens = (*call[:_INITIAL_STATE], None, *call[_INITIAL_STATE + 1 :])
    return run(_PREFILL, (*tokens, pool, *prompts, null_block_id, False), None)[0], pool


def step_pool(
    call: Arguments,
    pool: Any,
    indices: Array | None,
    in_place: bool | None,
    null_block_id: int | None,
    drafts: Arguments | None,
    into: Buffers | None,
) -> Results:
    if not in_place and in_place is not None:
        raise NotImplementedError(
            "ssm_state_indices updates the pool in place: inplace_final_state cannot be False"
        )
    if pool is None:
        raise ValueError(
            "initial_state is None: ssm_state_indices and inplace_final_state need the pool "
            "of states to update"
        )
    shared = call[:-1]  # without output_final_state
    if drafts is not None:
        refuse_8_bits("initial_state", pool)
        (o,) = run(_DRAFTS, (*shared, pool, *drafts), into)
    elif null_block_id is not None:
        (o,) = run(_WITH_NULL, (*shared, pool, indices, null_block_id), into)
    else:
        (o,) = run(_IN_PLACE, (*shared, pool, indices), into)
    return o, pool


def read_keywords(function: str, keywords: dict[str, Any], state_v_first: bool) -> bool:
    """Checks the keywords that are not in the signature, and returns `state_v_first`."""
    for name, value in keywords.items():
        if name == "transpose_state_layout":
            if state_v_first:
                raise ValueError(f"{name} is the old name of state_v_first: pass only the new one")
            message = f"{name} is deprecated: pass state_v_first"
            warnings.warn(message, DeprecationWarning, stacklevel=3)
            state_v_first = value
        elif name in _NOT_IMPLEMENTED:
            if value is not None:
                raise NotImplementedError(f"{function} does not support {name}: expected None")
        elif name not in _HINTS:
            raise TypeError(f"{function}() got an unexpected keyword argument {name!r}")
    return state_v_first
