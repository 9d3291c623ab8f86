"""The served names in plain torch, for float64."""

from itertools import pairwise

import torch
from torch.nn.functional import linear, pad, silu

from ops.delta_rule.reference import kda, log_decay
from ops.layer.test_conv import reference as causal_conv1d_fn
from ops.ssd.reference import mamba_chunk_scan_combined

chunk_kda = kda


def fused_kda_gate(g, A_log=None, dt_bias=None, lower_bound=None):
    return log_decay(g, A_log, dt_bias, lower_bound)


def each_sequence(function, rows, states, cu_seqlens):
    """`function` takes some tokens of each of `rows` and a state, and returns two tensors."""
    if cu_seqlens is None:
        return function(*rows, states)
    spans = enumerate(pairwise(cu_seqlens.tolist()))
    outs, finals = zip(
        *(function(*(x[:, a:b] for x in rows), states[i, None]) for i, (a, b) in spans), strict=True
    )
    out = torch.cat(outs, 1)
    return torch.cat([out, 0 * rows[0][:, out.shape[1] :]], 1), torch.cat(finals)


def count_sequences(x, cu_seqlens):
    return len(x) if cu_seqlens is None else len(cu_seqlens) - 1


def simple_gla(
    q,
    k,
    v,
    g=None,
    g_gamma=None,
    scale=None,
    initial_state=None,
    output_final_state=False,
    state_v_first=False,
    cu_seqlens=None,
):
    def walk(v, q, k, g, S):
        o = [v[:, :0]]
        for t in range(v.shape[1]):
            S = g[:, t, :, None, None].exp() * S + k[:, t, :, :, None] * v[:, t, :, None]
            o.append((q[:, t, :, None] @ S)[:, None, :, 0])
        return torch.cat(o, 1), S

    g = sum((x for x in (g, g_gamma) if x is not None), q.new_zeros(q.shape[:3]))
    S = q.new_zeros(count_sequences(q, cu_seqlens), *q.shape[2:], v.shape[3])
    if initial_state is not None:
        S = initial_state.mT if state_v_first else initial_state
    o, S = each_sequence(walk, (v, q * (scale or q.shape[3] ** -0.5), k, g), S, cu_seqlens)
    return o, (S.mT if state_v_first else S) if output_final_state else None


def causal_conv1d(
    x,
    weight,
    bias=None,
    residual=None,
    initial_state=None,
    output_final_state=False,
    activation=None,
    cu_seqlens=None,
):
    def convolve(x, cache):
        inputs, width = torch.cat([cache, x.mT], 2), weight.shape[1]
        out = causal_conv1d_fn(inputs, weight, bias, activation=activation)
        return out[..., width:].mT, inputs[..., -width:]

    if initial_state is None:
        initial_state = x.new_zeros(count_sequences(x, cu_seqlens), *weight.shape)
    out, state = each_sequence(convolve, (x,), initial_state, cu_seqlens)
    return out if residual is None else out + residual, state if output_final_state else None


def rms(x, eps):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def rms_norm_gated(x, g, weight, bias, activation="swish", residual=None, prenorm=False, eps=1e-6):
    x = x if residual is None else x + residual
    out = rms(x, eps) * (1 if weight is None else weight) + (0 if bias is None else bias)
    out = out * (g.sigmoid() if activation == "sigmoid" else silu(g))
    return (out, x) if prenorm else out


def mamba_split_conv1d_scan_combined(
    zxbcdt,
    conv1d_weight,
    conv1d_bias,
    dt_bias,
    A,
    D,
    chunk_size,
    headdim,
    ngroups,
    seq_idx=None,
    rmsnorm_weight=None,
    rmsnorm_eps=1e-6,
    outproj_weight=None,
    outproj_bias=None,
    norm_before_gate=True,
    **scan,
):
    inner, channels = len(A) * headdim, len(conv1d_weight)
    extra = zxbcdt.shape[2] - inner - channels - len(A)
    ab, z, xBC, dt = zxbcdt.split([extra, inner, channels, len(A)], 2)
    xBC = causal_conv1d_fn(xBC.mT, conv1d_weight, conv1d_bias, seq_idx, activation="silu").mT
    x, (B, C) = xBC[..., :inner], xBC[..., inner:].unflatten(2, (2, ngroups, -1)).unbind(2)
    found = mamba_chunk_scan_combined(
        *(x.unflatten(2, (-1, headdim)), dt, A, B, C, chunk_size, D),
        **{"dt_bias": dt_bias, "seq_idx": seq_idx, "dt_softplus": True} | scan,
    )
    y, *states = found if isinstance(found, tuple) else (found,)
    y, is_gated_first = y.flatten(2), rmsnorm_weight is None or not norm_before_gate
    y = y * silu(z) if is_gated_first else y
    if rmsnorm_weight is not None:
        y = rms(y.unflatten(2, (ngroups, -1)), rmsnorm_eps).flatten(2) * rmsnorm_weight
    y = y if is_gated_first else y * silu(z)
    y = torch.cat([silu(ab[..., : extra // 2]) * ab[..., extra // 2 :], y], 2)
    y = y if outproj_weight is None else linear(y, outproj_weight, outproj_bias)
    return (y, *states) if states else y


def apply_rotary_emb(x, cos, sin, interleaved=False, seqlen_offsets=0, cu_seqlens=None):
    half = cos.shape[1]
    a = torch.arange(half) * (2 if interleaved else 1)
    b = a + (1 if interleaved else half)
    sequences = x.unbind() if cu_seqlens is None else x.split(cu_seqlens.diff().tolist())
    starts, outs = torch.as_tensor(seqlen_offsets).expand(len(sequences)).tolist(), []
    for start, own in zip(starts, sequences, strict=True):
        c, s = (y[start : start + len(own), None] for y in (cos, sin))
        outs.append(out := own.clone())
        out[..., a], out[..., b] = (
            own[..., a] * c - own[..., b] * s,
            own[..., b] * c + own[..., a] * s,
        )
    return torch.cat(outs).view(x.shape)


def causal_conv1d_varlen_states(x, cu_seqlens, state_len):
    sequences = x.split(cu_seqlens.diff().tolist())
    return torch.stack([pad(own.T, (state_len, 0))[:, -state_len:] for own in sequences])
