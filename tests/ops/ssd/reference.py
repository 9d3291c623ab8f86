"""Mamba-2 in float64, under the signatures of sennit's functions. Autograd gives the gradients."""

import math
from itertools import pairwise

import torch
from torch.nn.functional import pad, silu, softplus


def recurrence(x, d, A, B, C, fresh, S):
    """Takes x [b,T,H,P], d [b,T,H], B, C [b,T,H,N] and S [b,H,P,N]. Returns y and S.

    `fresh` [b,T] is true for the tokens before which the state is cleared.
    """
    y = [x[:, :0]]
    for x_t, d_t, B_t, C_t, clear in zip(*(v.unbind(1) for v in (x, d, B, C, fresh)), strict=True):
        decay = (d_t * A).exp() * ~clear[:, None]
        S = decay[..., None, None] * S + (d_t[..., None] * x_t)[..., None] * B_t[..., None, :]
        y.append((S @ C_t[..., None])[:, None, ..., 0])
    return torch.cat(y, 1), S


def blocked(x, d, A, B, C, fresh, S, size=128):
    """The same, a block of tokens at a time, which is far quicker. A test holds it to the above."""
    y = [x[:, :0]]
    rows = (v.transpose(1, 2) for v in (d[..., None] * x, d * A, B, C, fresh[..., None]))
    blocks = zip(*(v.split(size, 2) for v in rows), strict=True) if x.shape[1] else ()
    for u, log_decay, B_c, C_c, clear in blocks:
        a, restarts = log_decay.cumsum(2)[..., None], clear.cumsum(2)[..., None]
        between = (a - a.mT).where((restarts == restarts.mT).tril(), -math.inf).exp()
        entering = a.exp() * (restarts == 0)
        y.append((entering * (C_c @ S.mT) + (between * (C_c @ B_c.mT)) @ u).transpose(1, 2))
        S = entering[:, :, -1:] * S + (between[:, :, -1:] * u.mT) @ B_c
    return torch.cat(y, 1), S


def step_sizes(dt, dt_bias, dt_softplus, dt_limit):
    v = dt if dt_bias is None else dt + dt_bias
    return (softplus(v, threshold=20) if dt_softplus else v).clamp(*dt_limit)


def for_each_head(grouped, heads):
    return grouped.repeat_interleave(heads // grouped.shape[-2], -2)


def skip_and_gate(y, x, D, z):
    y = y if D is None else y + (D if D.dim() == 2 else D[:, None]) * x
    return y if z is None else y * silu(z)


def mamba_chunk_scan_combined(
    x,
    dt,
    A,
    B,
    C,
    chunk_size,
    D=None,
    z=None,
    dt_bias=None,
    initial_states=None,
    seq_idx=None,
    cu_seqlens=None,
    dt_softplus=False,
    dt_limit=(0.0, math.inf),
    return_final_states=False,
    state_dtype=None,
    scan=recurrence,
):
    batch, tokens, heads, P = x.shape
    d = step_sizes(dt, dt_bias, dt_softplus, dt_limit)
    B, C = for_each_head(B, heads), for_each_head(C, heads)
    fresh = x.new_zeros(batch, tokens, dtype=torch.bool)
    if seq_idx is not None:
        fresh[:, 1:] = seq_idx[:, 1:] != seq_idx[:, :-1]
    elif cu_seqlens is not None:
        fresh[0, [t for t in cu_seqlens.tolist() if 0 < t < tokens]] = True
    S = x.new_zeros(batch, heads, P, B.shape[3]) if initial_states is None else initial_states
    y, S = scan(x, d, A, B, C, fresh, S)
    out = skip_and_gate(y, x, D, z)
    return (out, S) if return_final_states else out


def mamba_chunk_scan_combined_varlen(
    x, dt, B, C, cu_chunk_seqlens, seq_idx, z=None, initial_states=None, **shared
):
    """Returns y, and the state that leaves each chunk."""
    ids, y, states = seq_idx.tolist(), [], []
    for c, (start, end) in enumerate(pairwise(cu_chunk_seqlens.tolist())):
        if c == 0 or ids[c] != ids[c - 1]:
            S = None if initial_states is None or ids[c] < 0 else initial_states[None, ids[c]]
        rows = {"x": x, "dt": dt, "B": B, "C": C, "z": z}
        rows = {name: v[None, start:end] for name, v in rows.items() if v is not None}
        out, S = mamba_chunk_scan_combined(
            **rows, **shared, initial_states=S, return_final_states=True
        )
        y.append(out[0])
        states.append(S[0])
    return torch.cat(y), torch.stack(states)


def selective_state_update(
    state, x, dt, A, B, C, D=None, z=None, dt_bias=None, dt_softplus=False, dt_limit=(0.0, math.inf)
):
    """Returns y and the new state, for a state [b,H,P,N] that it leaves alone."""
    d = step_sizes(dt, dt_bias, dt_softplus, dt_limit)[..., None]
    B, C = (for_each_head(v, x.shape[1])[:, :, None] for v in (B, C))
    state = (d * A).exp() * state + d * x[..., None] * B
    return skip_and_gate((state * C).sum(-1), x, D, z), state


def chunk_cumsum_fwd(
    dt, A, chunk_size, cu_chunk_seqlens, dt_bias=None, dt_softplus=False, dt_limit=(0.0, math.inf)
):
    d = step_sizes(dt, dt_bias, dt_softplus, dt_limit).T
    bounds = pairwise(cu_chunk_seqlens.tolist())
    d = torch.stack(
        [pad(d[:, start:end], (0, chunk_size - end + start)) for start, end in bounds], 1
    )
    return (d * A[:, None, None]).cumsum(2), d


def written(B, x, weights):
    """The sum over tokens of weights [H,T] times x B^T."""
    return torch.einsum("thp,thn->hpn", weights.T[..., None] * x, for_each_head(B, x.shape[1]))


def chunk_state_fwd(B, x, dt, dA_cumsum, cu_chunk_seqlens, states=None, states_in_fp32=True):
    weights = torch.exp(dA_cumsum[..., -1:] - dA_cumsum) * dt
    return torch.stack(
        [
            written(B[start:end], x[start:end], weights[:, c, : end - start])
            for c, (start, end) in enumerate(pairwise(cu_chunk_seqlens.tolist()))
        ]
    )


def chunk_state_varlen(
    B,
    x,
    dt,
    dA_cumsum,
    cu_seqlens,
    chunk_states,
    initial_states=None,
    last_chunk_indices=None,
    cu_chunk_seqlens=None,
):
    indexed = last_chunk_indices is not None and cu_chunk_seqlens is not None
    states = []
    for s, (start, end) in enumerate(pairwise(cu_seqlens.tolist())):
        S = torch.zeros_like(chunk_states[0]) if initial_states is None else initial_states[s]
        if end > start:
            c = int(last_chunk_indices[s]) if indexed else (end - 1) // dt.shape[2]
            first = int(cu_chunk_seqlens[c]) if indexed else c * dt.shape[2]
            if start < first:
                start, S = first, chunk_states[c]
            # a[j] is the log decay over the chunk's first j tokens.
            a, low, high = pad(dA_cumsum[:, c], (1, 0)), start - first, end - first
            decay = torch.exp(a[:, high, None] - a[:, low : high + 1])
            own = written(B[start:end], x[start:end], decay[:, 1:] * dt[:, c, low:high])
            S = decay[:, :1, None] * S + own
        states.append(S)
    return torch.stack(states)
