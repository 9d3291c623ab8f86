"""The engines' calls in float64, one sequence and one token at a time. They write their pools."""

from itertools import pairwise

import torch
from torch.nn.functional import silu

from ops.delta_rule.reference import kda
from ops.ssd import reference as ssd


def spans(offsets, batch, tokens):
    """Each sequence's row of the batch, and its tokens there."""
    if offsets is None:
        return [(n, range(tokens)) for n in range(batch)]
    return [(0, range(*bounds)) for bounds in pairwise(offsets.tolist())]


def slot(indices, n, null, column=0):
    """None for padding."""
    if indices is None:
        return n
    found = int(indices[n].reshape(-1)[column])
    return None if found < 0 or found == null else found


def column(counts, n):
    return 0 if counts is None else max(int(counts[n]) - 1, 0)


def store(pool, place, state):
    if place is not None:
        pool[place] = state


def _delta_rule(state, row, tokens, arguments):
    part = None, row, slice(tokens.start, tokens.stop)
    rows = {name: arguments[name][part] for name in ("q", "k", "v", "g", "beta")}
    o, state = kda(**arguments | rows, initial_state=state[None])
    return o[0], state[0]


def delta_steps(
    initial_state,
    ssm_state_indices=None,
    cu_seqlens=None,
    null_block_id=None,
    num_accepted_tokens=None,
    intermediate_states_buffer=None,
    intermediate_state_indices=None,
    disable_state_update=False,
    **arguments,
):
    pool, indices, o = initial_state, ssm_state_indices, torch.zeros_like(arguments["v"])
    for n, (row, tokens) in enumerate(spans(cu_seqlens, *o.shape[:2])):
        source = slot(indices, n, null_block_id, column(num_accepted_tokens, n))
        state = None if source is None else pool[source].clone()
        for t, token in enumerate(() if source is None else tokens):
            o[row, token], state = _delta_rule(state, row, range(token, token + 1), arguments)
            if intermediate_states_buffer is not None:
                place = slot(intermediate_state_indices, n, None)
                store(intermediate_states_buffer[:, t], place, state)
            if not disable_state_update:
                has_columns = indices is not None and indices.dim() == 2
                store(pool, slot(indices, n, null_block_id, t * has_columns), state)
    return o


def delta_prefill(
    initial_state,
    ssm_state_indices,
    cu_seqlens=None,
    has_initial_state=None,
    null_block_id=None,
    checkpoint_offsets=None,
    checkpoint_state=None,
    **arguments,
):
    pool, o = initial_state, torch.zeros_like(arguments["v"])
    for n, (row, tokens) in enumerate(spans(cu_seqlens, *o.shape[:2])):
        own = slot(ssm_state_indices, n, null_block_id)
        if own is None or not tokens:
            continue
        resumes = has_initial_state is None or has_initial_state[n]
        state = pool[own].clone() if resumes else torch.zeros_like(pool[own])
        if checkpoint_offsets is not None and checkpoint_offsets[n] > 0:
            head = tokens[: checkpoint_offsets[n]]
            checkpoint_state[n] = _delta_rule(state, row, head, arguments)[1]
        o[row, tokens.start : tokens.stop], pool[own] = _delta_rule(state, row, tokens, arguments)
    return o


def _convolve(x, state, first, weight, bias, activation, has_drafts=False):
    """x is [dim, T]. The history starts at column `first` of the state, or is zeros for None."""
    past = weight.shape[1] - 1
    history = torch.zeros_like(state[:, :past]) if first is None else state[:, first : first + past]
    joined = torch.cat([history, x], 1)
    kept = joined[:, 1:] if has_drafts else joined[:, -past:]
    state[:, : kept.shape[1]] = kept
    y = (joined.unfold(1, past + 1, 1) * weight[:, None]).sum(-1)
    y = y if bias is None else y + bias[:, None]
    return silu(y) if activation else y


def conv_prefill(
    x,
    weight,
    bias,
    conv_states,
    query_start_loc,
    cache_indices=None,
    has_initial_state=None,
    activation="silu",
    null_block_id=0,
):
    y = torch.zeros_like(x)
    for n, (_, tokens) in enumerate(spans(query_start_loc, 1, 0)):
        own, part = slot(cache_indices, n, null_block_id), slice(tokens.start, tokens.stop)
        if own is not None and tokens:
            first = 0 if has_initial_state is not None and has_initial_state[n] else None
            y[:, part] = _convolve(x[:, part], conv_states[own], first, weight, bias, activation)
    return y


def conv_step(
    x,
    conv_state,
    weight,
    bias=None,
    activation=None,
    conv_state_indices=None,
    num_accepted_tokens=None,
    query_start_loc=None,
    null_block_id=0,
    out=None,
):
    def as_batch(x):
        return x.T[None] if query_start_loc is not None else x[..., None] if x.dim() == 2 else x

    y, counts = torch.zeros_like(x), num_accepted_tokens
    for n, (row, tokens) in enumerate(spans(query_start_loc, *as_batch(x).shape[::2])):
        own = slot(conv_state_indices, n, null_block_id)
        if own is not None and tokens:
            part = row, slice(None), slice(tokens.start, tokens.stop)
            rest = column(counts, n), weight, bias, activation, counts is not None
            as_batch(y)[part] = _convolve(as_batch(x)[part], conv_state[own], *rest)
    return (x if out is None else out).copy_(y)


def ssd_steps(
    state,
    state_batch_indices=None,
    dst_state_batch_indices=None,
    null_block_id=0,
    num_accepted_tokens=None,
    cu_seqlens=None,
    **arguments,
):
    y, counts = torch.zeros_like(arguments["x"]), num_accepted_tokens
    targets = state_batch_indices if dst_state_batch_indices is None else dst_state_batch_indices
    has_columns = counts is not None and targets is not None and targets.dim() == 2
    offsets = torch.arange(len(y) + 1) if cu_seqlens is None else cu_seqlens
    names = [name for name in ("x", "dt", "B", "C", "z") if arguments.get(name) is not None]
    for n, (_, tokens) in enumerate(spans(offsets, 1, 0)):
        source = slot(state_batch_indices, n, null_block_id, column(counts, n))
        own = None if source is None else state[None, source].clone()
        for t, token in enumerate(() if source is None else tokens):
            rows = {name: arguments[name][None, token] for name in names}
            y[token], own = ssd.selective_state_update(own, **arguments | rows)
            store(state, slot(targets, n, null_block_id, t * has_columns), own[0])
    return y


def ssd_prefill(
    out, cu_seqlens, last_chunk_indices, final_states_out, final_state_indices, **arguments
):
    y, states = ssd.mamba_chunk_scan_combined_varlen(**arguments)
    for n, (_, tokens) in enumerate(spans(cu_seqlens, 1, 0)):
        own = slot(final_state_indices, n, 0)
        store(final_states_out, own if tokens else None, states[last_chunk_indices[n]])
        y[tokens.start : tokens.stop] *= own is not None
    out.copy_(y)
