"""Softmax attention in float64, with the whole matrix of scores. All return (out, lse)."""

from itertools import pairwise

import torch


def dense(
    q,
    k,
    v,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    alibi_slopes=None,
    learnable_sink=None,
    kept=1.0,
):
    """`kept` multiplies the weights, as dropout does."""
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
    if alibi_slopes is not None:
        scores = scores - alibi_slopes.double()[..., None, None] * ahead.abs()
    sink = q.new_full(q.shape[2:3], -torch.inf) if learnable_sink is None else learnable_sink
    sink = sink.double()[:, None, None].expand(*scores.shape[:3], 1)
    logits = torch.cat([scores.masked_fill(hidden, -torch.inf), sink], -1)
    blind = (logits == -torch.inf).all(-1)
    logits = logits.masked_fill(blind[..., None], 0)
    weights = logits.softmax(-1)[..., :-1].masked_fill(hidden, 0) * kept
    lse = logits.detach().logsumexp(-1).masked_fill(blind, torch.inf)
    return torch.einsum("bhij,bjhd->bihd", weights, v), lse


def _of_sequence(options, n):
    slopes = options.get("alibi_slopes")
    return options if slopes is None or slopes.ndim == 1 else options | {"alibi_slopes": slopes[n]}


def packed(q, k, v, cu_seqlens_q, cu_seqlens_k, block_table=None, **options):
    out = q.new_zeros((*q.shape[:2], v.shape[-1]), dtype=torch.float64)
    lse = out.new_full((q.shape[1], q.shape[0]), torch.inf)
    if options.get("learnable_sink") is not None:
        lse[:] = options["learnable_sink"].detach()[:, None]
    spans = zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True)
    for n, ((a, b), (c, d)) in enumerate(spans):
        if block_table is None:
            keys, values = k[c:d], v[c:d]
        else:
            keys, values = (x[block_table[n].long()].flatten(0, 1)[: d - c] for x in (k, v))
        own = dense(q[None, a:b], keys[None], values[None], **_of_sequence(options, n))
        out[a:b], lse[:, a:b] = own[0][0], own[1][0]
    return out, lse


def turned(x, cos, sin, positions, interleaved):
    """x is [T, H, D]. The result is rounded to its dtype."""
    half, result = cos.shape[1], x.double().clone()
    pairs = torch.arange(2 * half, device=x.device)
    first, second = pairs.view(half, 2).T if interleaved else pairs.view(2, half)
    cos, sin = (table[positions, None].double() for table in (cos, sin))
    a, b = result[..., first], result[..., second]
    result[..., first], result[..., second] = a * cos - b * sin, b * cos + a * sin
    return result.to(x.dtype)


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
    rotary_cos=None,
    rotary_sin=None,
    rotary_interleaved=True,
    dtype=None,
    **options,
):
    """Stores k and v in the caches, as the real one does. What is turned is rounded to `dtype`."""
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
        queries, keys = q[b], k[b] if new else None
        if rotary_cos is not None:
            masked = options.get("causal") or max(options.get("window_size", [-1])) >= 0
            queries, keys = (
                turned(
                    x.to(dtype or x.dtype),
                    rotary_cos,
                    rotary_sin,
                    filled + step * torch.arange(len(x), device=x.device),
                    rotary_interleaved,
                ).to(x.dtype)
                for x, step in ((queries, int(masked)), (keys, 1))
            )
        if new:
            k_cache[entries[filled:], slots[filled:]] = keys
            v_cache[entries[filled:], slots[filled:]] = v[b]
        start = 0 if cache_leftpad is None else int(cache_leftpad[b])
        keys, values = (cache[entries[start:], slots[start:]] for cache in (k_cache, v_cache))
        results.append(dense(queries[None], keys[None], values[None], **_of_sequence(options, b)))
    return tuple(map(torch.cat, zip(*results, strict=True)))
