"""Softmax attention in float64, with the whole matrix of scores. All return (out, lse)."""

from itertools import pairwise

import torch


def dense(q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0):
    queries, keys, group = q.shape[1], k.shape[1], q.shape[2] // k.shape[2]
    q = q.double()
    k, v = (x.double().repeat_interleave(group, 2) for x in (k, v))
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    scores = scale * torch.einsum("bihd,bjhd->bhij", q, k)
    if softcap > 0:
        scores = softcap * torch.tanh(scores / softcap)

    place = torch.arange(queries, device=q.device)[:, None] + keys - queries
    ahead = torch.arange(keys, device=q.device) - place
    left, right = window_size[0], 0 if causal else window_size[1]
    hidden = (left >= 0) & (ahead < -left) | (right >= 0) & (ahead > right)
    blind = hidden.all(-1)
    scores = scores.masked_fill(hidden & ~blind[:, None], -torch.inf)
    weights = scores.softmax(-1).masked_fill(hidden, 0)
    lse = scores.detach().logsumexp(-1).masked_fill(blind, torch.inf)
    return torch.einsum("bhij,bjhd->bihd", weights, v), lse


def packed(q, k, v, cu_seqlens_q, cu_seqlens_k, **options):
    out = q.new_zeros((*q.shape[:2], v.shape[2]), dtype=torch.float64)
    lse = out.new_full((q.shape[1], q.shape[0]), torch.inf)
    spans = zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True)
    for (a, b), (c, d) in spans:
        own_out, own_lse = dense(q[None, a:b], k[None, c:d], v[None, c:d], **options)
        out[a:b], lse[:, a:b] = own_out[0], own_lse[0]
    return out, lse


def cached(
    q,
    k_cache,
    v_cache,
    k=None,
    v=None,
    cache_seqlens=None,
    cache_batch_idx=None,
    cache_leftpad=None,
    block_table=None,
    **options,
):
    """Stores k and v in the caches, as the real one does."""
    page, new = k_cache.shape[1], 0 if k is None else k.shape[1]
    room = page if block_table is None else page * block_table.shape[1]
    results = []
    for b in range(len(q)):
        filled = room if cache_seqlens is None else cache_seqlens
        filled = filled if isinstance(filled, int) else int(filled[b])
        slots = torch.arange(filled + new, device=q.device)
        if block_table is None:
            entries = torch.full_like(
                slots, b if cache_batch_idx is None else int(cache_batch_idx[b])
            )
        else:
            entries, slots = block_table[b].long()[slots // page], slots % page
        if new:
            k_cache[entries[filled:], slots[filled:]] = k[b]
            v_cache[entries[filled:], slots[filled:]] = v[b]
        start = 0 if cache_leftpad is None else int(cache_leftpad[b])
        keys, values = (cache[entries[start:], slots[start:]] for cache in (k_cache, v_cache))
        results.append(dense(q[b, None], keys[None], values[None], **options))
    return tuple(map(torch.cat, zip(*results, strict=True)))
