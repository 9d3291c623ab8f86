"""KDA and the gated delta rule in float64, one token at a time. Autograd gives the gradients."""

from itertools import pairwise

import torch


def recurrence(q, k, v, a, b, S):
    """Takes q, k, a [B,T,H,K], v [B,T,H,V], b [B,T,H,1] and S [B,H,V,K]. Returns o and S."""
    o = [v[:, :0]]
    for q_t, k_t, v_t, a_t, b_t in zip(*(x.unbind(1) for x in (q, k, v, a, b)), strict=True):
        S = S * a_t.exp()[..., None, :]
        error = v_t - (S @ k_t[..., None])[..., 0]
        S = S + (b_t * error)[..., None] @ k_t[..., None, :]
        o.append((S @ q_t[..., None])[:, None, ..., 0])
    return torch.cat(o, 1), S


def unit(x):
    return x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt()


def log_decay(g, A_log, dt_bias, lower_bound):
    rate = 1.0 if A_log is None else A_log.reshape(-1, 1).exp()
    x = g if dt_bias is None else g + dt_bias.reshape(g.shape[-2:])
    if lower_bound is None:
        return -rate * torch.logaddexp(x, torch.zeros_like(x))
    return lower_bound * (rate * x).sigmoid()


def kda(
    q,
    k,
    v,
    g,
    beta,
    *,
    A_log=None,
    dt_bias=None,
    scale=None,
    initial_state=None,
    output_final_state=True,
    use_qk_l2norm_in_kernel=False,
    use_gate_in_kernel=False,
    use_beta_sigmoid_in_kernel=False,
    allow_neg_eigval=False,
    lower_bound=None,
    state_v_first=False,
    cu_seqlens=None,
    scan=recurrence,
):
    """What `sennit.chunk_kda` computes for float64 arguments, or GDN if g has no channels."""
    (batch, tokens, heads, _), K = v.shape, k.shape[-1]
    g = g if g.dim() == 4 else g[..., None]
    if use_qk_l2norm_in_kernel:
        q, k = unit(q), unit(k)
    q, k = (x.repeat_interleave(heads // x.shape[2], 2) for x in (q, k))
    q = q * (K**-0.5 if scale is None else scale)
    a = log_decay(g, A_log, dt_bias, lower_bound) if use_gate_in_kernel else g
    b = beta.sigmoid() * (2 if allow_neg_eigval else 1) if use_beta_sigmoid_in_kernel else beta
    rows = q, k, v, a, b[..., None]

    if initial_state is None:
        S = v.new_zeros(batch if cu_seqlens is None else len(cu_seqlens) - 1, heads, v.shape[3], K)
    else:
        S = initial_state if state_v_first else initial_state.mT

    if cu_seqlens is None:
        o, S = scan(*rows, S)
    else:
        offsets = cu_seqlens.tolist()
        sequences = [
            scan(*(x[:, start:end] for x in rows), state[None])
            for (start, end), state in zip(pairwise(offsets), S, strict=True)
        ]
        o = torch.cat([v[:, :0], *(o for o, _ in sequences)], 1)
        o = torch.nn.functional.pad(o, (0, 0, 0, 0, offsets[0], tokens - offsets[-1]))
        S = torch.cat([S[:0], *(S for _, S in sequences)])
    return o, (S if state_v_first else S.mT) if output_final_state else None
