"""The gated delta rule under the signatures of flash-linear-attention."""

from typing import Any, cast

from ._core.op import across_ranks
from ._core.types import Array, Result
from ._delta_rule import read_keywords, run_chunks, run_tokens


def chunk_gated_delta_rule(
    q: Array,
    k: Array,
    v: Array,
    g: Array | None,
    beta: Array | None,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Array | None = None,
    cu_seqlens_cpu: Array | None = None,
    chunk_indices: Array | None = None,
    cp_context: object = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Array | None = None,
    dt_bias: Array | None = None,
    chunk_size: int = 64,
    **kwargs: Any,
) -> tuple[Result, ...]:
    """The gated delta rule over whole sequences, for training and prefill, with autograd.

    With the state S as [V, K], and one log decay a and step size b for each head, a token computes

        S <- exp(a) S;    S <- S + b (v - S k) k^T;    o = scale S q

    The arguments and results are those of `chunk_kda`, except for the gate's.

    Args:
        g: [B, T, HV]. It is a, or with `use_gate_in_kernel` the gate's input.
        use_gate_in_kernel: a = -exp(A_log) softplus(g + dt_bias). It needs g and A_log.
        A_log: [HV].
        dt_bias: [HV].
    """
    if cp_context is not None:
        return cast("tuple[Result, ...]", across_ranks(chunk_gated_delta_rule, locals()))
    op = "chunk_gated_delta_rule"
    if kwargs:
        state_v_first = read_keywords(op, kwargs, state_v_first)
    if not use_gate_in_kernel:
        A_log = dt_bias = None
    inputs = (q, k, v, g, beta, A_log, dt_bias, initial_state, cu_seqlens)
    fused = (use_qk_l2norm_in_kernel, use_gate_in_kernel, use_beta_sigmoid_in_kernel)
    options = (scale, *fused, allow_neg_eigval, False, None, state_v_first, True)
    counting = (chunk_size, cu_seqlens_cpu, use_graph) if return_intermediate_states else None
    return run_chunks(op, inputs, options, output_final_state, counting)


def fused_recurrent_gated_delta_rule(
    q: Array,
    k: Array,
    v: Array,
    g: Array | None = None,
    gk: None = None,
    gv: None = None,
    beta: Array | None = None,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Array | None = None,
    dt_bias: Array | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Array | None = None,
    *,
    ssm_state_indices: Array | None = None,
    inplace_final_state: bool | None = None,
    out: Array | None = None,
    **kwargs: Any,
) -> tuple[Result, Result]:
    """The gated delta rule token by token, for decoding. It has no backward.

    The gate's arguments are those of `chunk_gated_delta_rule`. The others, and the results, are
    those of `fused_recurrent_kda`. `gk` and `gv` must be None, so pass beta by keyword.
    """
    if kwargs or gk is not None or gv is not None:
        kwargs |= {"gk": gk, "gv": gv}
        state_v_first = read_keywords("fused_recurrent_gated_delta_rule", kwargs, state_v_first)
    if not use_gate_in_kernel:
        A_log = dt_bias = None
    inputs = (q, k, v, g, beta, A_log, dt_bias, initial_state, cu_seqlens)
    fused = (use_qk_l2norm_in_kernel, use_gate_in_kernel, use_beta_sigmoid_in_kernel)
    options = (scale, *fused, allow_neg_eigval, False, None, state_v_first, True)
    return run_tokens(
        inputs, options, output_final_state, ssm_state_indices, inplace_final_state, out
    )
