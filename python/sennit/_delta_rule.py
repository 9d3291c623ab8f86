"""What the functions of KDA and of the gated delta rule share, once their arguments are sorted."""

import functools
import warnings
from itertools import pairwise
from typing import Any

from . import _native
from ._core.tracing import is_traced
from ._core.types import Array, DeltaRuleOptions, Inputs, Result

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
_NOT_IMPLEMENTED = frozenset(("cp_context", "gk", "gv", "num_accepted_tokens"))


def run_chunks(
    op: str,
    inputs: Inputs,
    options: DeltaRuleOptions,
    output_final_state: bool,
    counting: tuple[int, Array | None, bool] | None,
) -> tuple[Result, ...]:
    """`counting` asks for intermediate states. It is chunk_size, cu_seqlens_cpu and use_graph."""
    if counting and counting[0] != CHUNK:
        raise NotImplementedError(
            f"chunk_size is {counting[0]!r}: return_intermediate_states needs {CHUNK}"
        )
    if is_traced(inputs[0]):
        from .operators import _delta_rule as operators

        return operators.run_chunks(inputs, options, output_final_state, counting)

    count = None
    if counting:
        require_no_gradients(_native.records_gradients(inputs[0]) or _native.wants_gradient(inputs))
        count = functools.partial(count_chunks, inputs[8], *counting[1:])
    elif _native.wants_gradient(inputs):
        from . import _delta_rule_autograd

        return _delta_rule_autograd.chunk(op, inputs, options, output_final_state)

    requests = (..., ... if output_final_state else None, None, None)
    o, final_state, _, _, states, _ = _native.chunk_forward(op, inputs, options, requests, count)
    return (o, final_state, states) if counting else (o, final_state)


def run_tokens(
    inputs: Inputs,
    options: DeltaRuleOptions,
    output_final_state: bool,
    indices: Array | None,
    in_place: bool | None,
    out: Array | None,
) -> tuple[Result, Result]:
    sources = inputs if out is None else (*inputs, out)
    pool = None
    if in_place or indices is not None:
        if not in_place and in_place is not None:
            raise NotImplementedError(
                "ssm_state_indices updates the pool in place: inplace_final_state cannot be False"
            )
        pool = inputs[7]
        if pool is None:
            raise ValueError(
                "initial_state is None: ssm_state_indices and inplace_final_state need the pool "
                "of states to update"
            )
        inputs, output_final_state = (*inputs[:7], None, inputs[8]), False

    if is_traced(inputs[0]):
        from .operators import _delta_rule as operators

        return operators.run_tokens(inputs, options, output_final_state, pool, indices, out)

    requests = (... if out is None else out, ... if output_final_state else None)
    if not _native.wants_gradient(sources):
        return _native.recurrent(inputs, options, requests, pool, indices)

    from . import _autograd

    _autograd.require_writable(initial_state=pool, out=out)
    results = _native.recurrent(inputs, options, requests, pool, indices)
    o, final_state = _autograd.refuse_backward(no_backward(options), results, sources)
    return o, final_state


def no_backward(options: DeltaRuleOptions) -> str:
    rule = "gated_delta_rule" if options[8] else "kda"
    return f"fused_recurrent_{rule} has no backward: train with chunk_{rule}"


def require_no_gradients(enabled: bool) -> None:
    if enabled:
        raise ValueError(
            "return_intermediate_states needs gradients disabled: "
            "call under torch.no_grad() or torch.inference_mode()"
        )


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


def count_chunks(cu_seqlens: Any, cu_seqlens_cpu: Any, use_graph: bool) -> int | None:
    """The chunks of a packed batch, or None to leave room for the most that it could have.

    Without `cu_seqlens_cpu`, this waits for the GPU.
    """
    if cu_seqlens is None or use_graph:
        return None
    offsets = cu_seqlens if cu_seqlens_cpu is None else cu_seqlens_cpu
    if not hasattr(offsets, "tolist"):
        raise TypeError(
            "cu_seqlens_cpu must be a tensor of torch or NumPy, to count the intermediate states"
        )
    if tuple(offsets.shape) != tuple(cu_seqlens.shape):
        raise ValueError(
            f"cu_seqlens_cpu has shape {list(offsets.shape)}: "
            f"expected that of cu_seqlens, {list(cu_seqlens.shape)}"
        )
    lengths = (int(end - start) for start, end in pairwise(offsets.tolist()))
    return sum((length + CHUNK - 1) // CHUNK for length in lengths if length > 0)
