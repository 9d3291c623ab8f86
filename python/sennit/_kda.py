"""Kimi Delta Attention under the signatures of flash-linear-attention."""

import functools
import warnings
from itertools import pairwise
from typing import Any

from . import _native
from ._types import Array, Result

_CHUNK = 64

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


def chunk_kda(
    q: Array,
    k: Array,
    v: Array,
    g: Array | None,
    beta: Array | None,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Array | None = None,
    cu_seqlens_cpu: Array | None = None,
    cp_context: object = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    A_log: Array | None = None,
    dt_bias: Array | None = None,
    chunk_size: int = 64,
    **kwargs: Any,
) -> tuple[Result, ...]:
    """Kimi Delta Attention over whole sequences, for training and prefill, with autograd.

    With the state S as [V, K], a log decay a and a step size b, each token computes

        S <- S diag(exp(a));    S <- S + b (v - S k) k^T;    o = scale S q

    Args:
        q, k: [B, T, H, K]. The head sizes K and V are multiples of 8 up to 256.
        v: [B, T, HV, V], where HV is a multiple of H.
        g: [B, T, HV, K]. It is a, or with `use_gate_in_kernel` the gate's input.
        beta: [B, T, HV]. It is b, or with `use_beta_sigmoid_in_kernel` its logit.
        scale: K ** -0.5 if None.
        initial_state: [N, HV, K, V], or [N, HV, V, K] with `state_v_first`. Zeros if None.
        output_final_state: Whether to return the state after each sequence, in fp32.
        use_qk_l2norm_in_kernel: Scales q and k to unit length.
        use_gate_in_kernel: a = -exp(A_log) softplus(g + dt_bias), or if `lower_bound` is given,
            a = lower_bound sigmoid(exp(A_log) (g + dt_bias)).
        use_beta_sigmoid_in_kernel: b = sigmoid(beta), doubled with `allow_neg_eigval`.
        return_intermediate_states: Adds a third result, the state entering each chunk of 64 tokens.
            Gradients must be disabled.
        cu_seqlens: The N + 1 offsets of sequences that are packed into B = 1. Without it N = B.
        A_log: [HV].
        dt_bias: [HV, K] or [HV * K].

    The other arguments are hints, and change no result.

    Returns:
        o in v's shape and q's dtype, and the final state or None. They are torch tensors if q is
        one, and otherwise `sennit.Tensor`s.
    """
    if kwargs or cp_context is not None:
        kwargs["cp_context"] = cp_context
        state_v_first = _read_keywords("chunk_kda", kwargs, state_v_first)
    if not use_gate_in_kernel:
        A_log = dt_bias = None
    inputs = (q, k, v, g, beta, A_log, dt_bias, initial_state, cu_seqlens)
    options = (
        scale,
        use_qk_l2norm_in_kernel,
        use_gate_in_kernel,
        use_beta_sigmoid_in_kernel,
        allow_neg_eigval,
        safe_gate,
        lower_bound,
        state_v_first,
    )

    count_chunks = None
    if return_intermediate_states:
        if chunk_size != _CHUNK:
            raise NotImplementedError(
                f"chunk_size is {chunk_size!r}: return_intermediate_states needs {_CHUNK}"
            )
        if _native.records_gradients(q) or _native.wants_gradient(inputs):
            raise ValueError(
                "return_intermediate_states needs gradients disabled: "
                "call under torch.no_grad() or torch.inference_mode()"
            )
        count_chunks = functools.partial(_count_chunks, cu_seqlens, cu_seqlens_cpu, use_graph)
    elif _native.wants_gradient(inputs):
        from . import _kda_autograd

        return _kda_autograd.chunk_kda(inputs, options, output_final_state)

    requests = (..., ... if output_final_state else None, None, None)
    o, final_state, _, _, states, _ = _native.chunk_forward(
        "chunk_kda", inputs, options, requests, count_chunks
    )
    return (o, final_state, states) if return_intermediate_states else (o, final_state)


def fused_recurrent_kda(
    q: Array,
    k: Array,
    v: Array,
    g: Array | None,
    beta: Array | None,
    A_log: Array | None = None,
    dt_bias: Array | None = None,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Array | None = None,
    *,
    ssm_state_indices: Array | None = None,
    inplace_final_state: bool | None = None,
    out: Array | None = None,
    **kwargs: Any,
) -> tuple[Result, Result]:
    """Kimi Delta Attention token by token, for decoding. It has no backward.

    The arguments are those of `chunk_kda`, and three more.

    Args:
        ssm_state_indices: [N], distinct. Makes `initial_state` a pool [slots, HV, K, V], in which
            each sequence reads and updates its slot. A negative index is padding: its o is 0.
        inplace_final_state: Without indices, sequence i updates slot i of `initial_state`.
        out: A tensor like v, which is filled and returned as o.

    Returns:
        o in v's shape and dtype, and the final state: the pool, or else a new fp32 tensor if
        `output_final_state` is set, or else None.
    """
    safe_gate = False
    if kwargs:
        state_v_first = _read_keywords("fused_recurrent_kda", kwargs, state_v_first)
        safe_gate = kwargs.get("safe_gate", False)
    if not use_gate_in_kernel:
        # In chunk_kda's order of arguments this place is the scale's, which must not be dropped.
        if isinstance(A_log, (int, float)):
            raise TypeError(f"A_log is {A_log}: expected a tensor or None. Pass scale by keyword")
        A_log = dt_bias = None

    pool = None
    if inplace_final_state or ssm_state_indices is not None:
        if not inplace_final_state and inplace_final_state is not None:
            raise NotImplementedError(
                "ssm_state_indices updates the pool in place: inplace_final_state cannot be False"
            )
        if initial_state is None:
            raise ValueError(
                "initial_state is None: ssm_state_indices and inplace_final_state need the pool "
                "of states to update"
            )
        pool, initial_state, output_final_state = initial_state, None, False

    inputs = (q, k, v, g, beta, A_log, dt_bias, initial_state, cu_seqlens)
    options = (
        scale,
        use_qk_l2norm_in_kernel,
        use_gate_in_kernel,
        use_beta_sigmoid_in_kernel,
        allow_neg_eigval,
        safe_gate,
        lower_bound,
        state_v_first,
    )
    requests = (... if out is None else out, ... if output_final_state else None)
    sources = (q, k, v, g, beta, A_log, dt_bias, initial_state, pool, out)
    if not _native.wants_gradient(sources):
        return _native.recurrent(inputs, options, requests, pool, ssm_state_indices)

    from . import _autograd

    _autograd.require_writable(initial_state=pool, out=out)
    results = _native.recurrent(inputs, options, requests, pool, ssm_state_indices)
    message = "fused_recurrent_kda has no backward: train with chunk_kda"
    o, final_state = _autograd.refuse_backward(message, results, sources)
    return o, final_state


def _read_keywords(function: str, keywords: dict[str, Any], state_v_first: bool) -> bool:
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


def _count_chunks(cu_seqlens: Any, cu_seqlens_cpu: Any, use_graph: bool) -> int | None:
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
    return sum((length + _CHUNK - 1) // _CHUNK for length in lengths if length > 0)
