"""Kimi Delta Attention under the signatures of flash-linear-attention."""

from typing import Any, cast

from ._core.op import across_ranks
from ._core.types import Array, Result
from ._delta_rule import read_keywords, run_chunks, run_tokens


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
        cp_context: A `sennit.distributed.Context`, if the tokens are one rank's shard.
        A_log: [HV].
        dt_bias: [HV, K] or [HV * K].

    The other arguments are hints, and change no result.

    Returns:
        o in v's shape and q's dtype, and the final state or None. They are torch tensors if q is
        one, and otherwise `sennit.Tensor`s.
    """
    if cp_context is not None:
        return cast("tuple[Result, ...]", across_ranks(chunk_kda, locals()))
    if kwargs:
        state_v_first = read_keywords("chunk_kda", kwargs, state_v_first)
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
        False,
    )
    counting = (chunk_size, cu_seqlens_cpu, use_graph) if return_intermediate_states else None
    return run_chunks("chunk_kda", inputs, options, output_final_state, counting)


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
        state_v_first = read_keywords("fused_recurrent_kda", kwargs, state_v_first)
        safe_gate = kwargs.get("safe_gate", False)
    if not use_gate_in_kernel:
        # In chunk_kda's order of arguments this place is the scale's, which must not be dropped.
        if isinstance(A_log, (int, float)):
            raise TypeError(f"A_log is {A_log}: expected a tensor or None. Pass scale by keyword")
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
        False,
    )
    return run_tokens(
        inputs, options, output_final_state, ssm_state_indices, inplace_final_state, out
    )
