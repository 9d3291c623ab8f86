"""The convolution and the norm as their definitions, in the dtype of their arguments."""

import torch
from torch.nn.functional import pad, silu


def conv(
    x,
    weight,
    bias=None,
    seq_idx=None,
    initial_states=None,
    return_final_states=False,
    activation=None,
):
    tokens, history = x.shape[2], weight.shape[1] - 1
    inputs = pad(x, (history, 0)) if initial_states is None else torch.cat([initial_states, x], 2)
    out = 0 if bias is None else bias[:, None]
    for k in range(history + 1):
        tap = inputs[..., k : k + tokens]
        if seq_idx is not None:
            tap = tap.where((pad(seq_idx, (history, 0))[:, k : k + tokens] == seq_idx)[:, None], 0)
        out = out + weight[:, k, None] * tap
    out = silu(out) if activation else out
    out = out if seq_idx is None else out.where(seq_idx[:, None] >= 0, 0)
    return (out, inputs[..., tokens:]) if return_final_states else out


def norm(x, weight, bias, z=None, eps=1e-6, group_size=None, norm_before_gate=True):
    gate = 1 if z is None else silu(z)
    u = (x if norm_before_gate else x * gate).unflatten(-1, (-1, group_size or x.shape[-1]))
    out = (u * (u.square().mean(-1, keepdim=True) + eps).rsqrt()).flatten(-2) * weight
    out = out if bias is None else out + bias
    return out * gate if norm_before_gate else out
