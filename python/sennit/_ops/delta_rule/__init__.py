"""Kimi Delta Attention and the gated delta rule, under the signatures of flash-linear-attention."""

from typing import Any, cast

from ..._core.op import across_ranks, run
from ..._core.pools import has_columns
from ..._core.types import Array, Result, Results
from ._forms import CHUNKED as CHUNKED
from ._forms import RECURRENT, prefill, run_chunks, step_pool
from ._forms import read_keywords as read_keywords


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
    ssm_state_indices: Array | None = None,
    has_initial_state: Array | None = None,
    null_block_id: int | None = None,
    checkpoint_offsets: Array | None = None,
    checkpoint_state: Array | None = None,
    **kwargs: Any,
) -> Results:
    """Kimi Delta Attention over whole sequences, for training and prefill, with autograd.

    With the state S as [V, K], a log decay a and a step size b, each token computes

        S <- S diag(exp(a));    S <- S + b (v - S k) k^T;    o = scale S q

    Args:
        q, k: [B, T, H, K]. The head size K is 1 to 256, and V is 1 to 512.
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
        cu_seqlens: The N + 1 offsets, from 0, of sequences packed into B = 1. Without it N = B.
        cp_context: A `sennit.distributed.Context`, if the tokens are one rank's shard.
        A_log: [HV]. Like `dt_bias` and `lower_bound`, it needs `use_gate_in_kernel`.
        dt_bias: [HV, K] or [HV * K].
        ssm_state_indices: [N], distinct. Makes `initial_state` a pool, from and into whose slots
            the sequences run. A negative slot is padding, as is `null_block_id`: its o is 0.
        has_initial_state: [N] bools. Where it is false, the slot is not read. None means all are.
        checkpoint_offsets: [N]. Row n of `checkpoint_state` gets the state after that many tokens:
            a multiple of 64 below the length, or 0 for none. As with a pool, there is no backward.

    The other arguments are hints, and change no result.

    Returns:
        o in v's shape and q's dtype, and the pool, the final state or None. They are torch tensors
        if q is one, and otherwise `sennit.Tensor`s.
    """
    if cp_context is not None:
        return cast("Results", across_ranks(chunk_kda, locals()))
    if kwargs:
        state_v_first = read_keywords("chunk_kda", kwargs, state_v_first)
    inputs = (q, k, v, g, beta, A_log, dt_bias, initial_state, cu_seqlens)
    fused = (use_qk_l2norm_in_kernel, use_gate_in_kernel, use_beta_sigmoid_in_kernel)
    call = (*inputs, scale, *fused, allow_neg_eigval, safe_gate, lower_bound, state_v_first, False)
    if (
        ssm_state_indices is not None
        or has_initial_state is not None
        or checkpoint_offsets is not None
        or checkpoint_state is not None
    ):
        prompts = (checkpoint_state, ssm_state_indices, has_initial_state, checkpoint_offsets)
        return prefill(call, prompts, null_block_id, output_final_state, return_intermediate_states)
    counting = (chunk_size, None if cu_seqlens is None else cu_seqlens_cpu, use_graph)
    return run_chunks(call, output_final_state, return_intermediate_states, *counting)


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
    null_block_id: int | None = None,
    num_accepted_tokens: Array | None = None,
    intermediate_states_buffer: Array | None = None,
    intermediate_state_indices: Array | None = None,
    disable_state_update: bool = False,
    **kwargs: Any,
) -> tuple[Result, Result]:
    """Kimi Delta Attention token by token, for decoding. It has no backward.

    The arguments are those of `chunk_kda`, and these.

    Args:
        ssm_state_indices: [N], distinct. Makes `initial_state` a pool [slots, HV, K, V], in which
            each sequence reads and updates its slot. A negative index is padding: its o is 0.
            With [N, S], for drafts, the state after token t goes to the slot in column t.
        inplace_final_state: Without indices, sequence i updates slot i of `initial_state`.
        out: A tensor like v, which is filled and returned as o.
        null_block_id: One more slot that means padding.
        num_accepted_tokens: [N], from 1 to S: how many tokens of the previous step stand. A
            sequence starts from the column before its count. None means column 0.
        intermediate_states_buffer: [rows, S, HV, K, V] or V first, SGLang's place for drafts. It
            gets the state after token t at [intermediate_state_indices[n], t], or at [n, t].
        disable_state_update: The pool is only read.

    Returns:
        o in v's shape and dtype, and the final state: the pool, or else a new fp32 tensor if
        `output_final_state` is set, or else None.
    """
    safe_gate = False
    if kwargs:
        state_v_first = read_keywords("fused_recurrent_kda", kwargs, state_v_first)
        safe_gate = kwargs.get("safe_gate", False)
    # In chunk_kda's order of arguments this place is the scale's.
    if not use_gate_in_kernel and isinstance(A_log, (int, float)):
        raise TypeError(f"A_log is {A_log}: expected a tensor or None. Pass scale by keyword")
    has_drafts = (
        disable_state_update
        or num_accepted_tokens is not None
        or intermediate_states_buffer is not None
        or intermediate_state_indices is not None
    )
    is_pooled = has_drafts or inplace_final_state or ssm_state_indices is not None
    call = (
        q, k, v, g, beta, A_log, dt_bias, None if is_pooled else initial_state, cu_seqlens, scale,
        use_qk_l2norm_in_kernel, use_gate_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval,
        safe_gate, lower_bound, state_v_first, False, output_final_state,
    )  # fmt: skip
    into = None if out is None else {"o": out}
    if not is_pooled:
        return run(RECURRENT, call, into)
    drafts = (
        intermediate_states_buffer, ssm_state_indices, num_accepted_tokens,
        intermediate_state_indices, null_block_id, disable_state_update,
    ) if has_drafts or has_columns(ssm_state_indices) else None  # fmt: skip
    return step_pool(
        call, initial_state, ssm_state_indices, inplace_final_state, null_block_id, drafts, into
    )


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
    ssm_state_indices: Array | None = None,
    has_initial_state: Array | None = None,
    null_block_id: int | None = None,
    checkpoint_offsets: Array | None = None,
    checkpoint_state: Array | None = None,
    **kwargs: Any,
) -> Results:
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
        return cast("Results", across_ranks(chunk_gated_delta_rule, locals()))
    if kwargs:
        state_v_first = read_keywords("chunk_gated_delta_rule", kwargs, state_v_first)
    inputs = (q, k, v, g, beta, A_log, dt_bias, initial_state, cu_seqlens)
    fused = (use_qk_l2norm_in_kernel, use_gate_in_kernel, use_beta_sigmoid_in_kernel)
    call = (*inputs, scale, *fused, allow_neg_eigval, False, None, state_v_first, True)
    if (
        ssm_state_indices is not None
        or has_initial_state is not None
        or checkpoint_offsets is not None
        or checkpoint_state is not None
    ):
        prompts = (checkpoint_state, ssm_state_indices, has_initial_state, checkpoint_offsets)
        return prefill(call, prompts, null_block_id, output_final_state, return_intermediate_states)
    counting = (chunk_size, None if cu_seqlens is None else cu_seqlens_cpu, use_graph)
    return run_chunks(call, output_final_state, return_intermediate_states, *counting)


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
    null_block_id: int | None = None,
    num_accepted_tokens: Array | None = None,
    intermediate_states_buffer: Array | None = None,
    intermediate_state_indices: Array | None = None,
    disable_state_update: bool = False,
    **kwargs: Any,
) -> tuple[Result, Result]:
    """The gated delta rule token by token, for decoding. It has no backward.

    The gate's arguments are those of `chunk_gated_delta_rule`. The others, and the results, are
    those of `fused_recurrent_kda`. `gk` and `gv` must be None, so pass beta by keyword.
    """
    if kwargs or gk is not None or gv is not None:
        kwargs |= {"gk": gk, "gv": gv}
        state_v_first = read_keywords("fused_recurrent_gated_delta_rule", kwargs, state_v_first)
    has_drafts = (
        disable_state_update
        or num_accepted_tokens is not None
        or intermediate_states_buffer is not None
        or intermediate_state_indices is not None
    )
    is_pooled = has_drafts or inplace_final_state or ssm_state_indices is not None
    call = (
        q, k, v, g, beta, A_log, dt_bias, None if is_pooled else initial_state, cu_seqlens, scale,
        use_qk_l2norm_in_kernel, use_gate_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval,
        False, None, state_v_first, True, output_final_state,
    )  # fmt: skip
    into = None if out is None else {"o": out}
    if not is_pooled:
        return run(RECURRENT, call, into)
    drafts = (
        intermediate_states_buffer, ssm_state_indices, num_accepted_tokens,
        intermediate_state_indices, null_block_id, disable_state_update,
    ) if has_drafts or has_columns(ssm_state_indices) else None  # fmt: skip
    return step_pool(
        call, initial_state, ssm_state_indices, inplace_final_state, null_block_id, drafts, into
    )
