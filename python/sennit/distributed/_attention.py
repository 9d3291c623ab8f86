"""Attention across ranks. Each trades some tokens of all heads for all tokens of some heads."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._ops.attention import draw_seed, flash_attn_varlen_func
from ._arguments import Arguments, refuse_flag, shard_layout, tensor
from ._collectives import all_to_all
from ._ranks import Ranks


def attention(context: Ranks, function: Callable[..., Any], arguments: Arguments) -> Tensor:
    with context.agree(function.__name__, **arguments):
        refuse_flag(arguments, "return_attn_probs")
        layout = shard_layout(context, arguments, q=4, k=4, v=4)
        q, k, v = (arguments[name] for name in "qkv")
        deal = Deal.choose(q.shape[2], _key_heads(q, k, v), context.size)
        options = {name: x for name, x in arguments.items() if name not in ("q", "k", "v")}
        for name, ranks in ("learnable_sink", (1,)), ("alibi_slopes", (1, 2)):
            if (x := options[name]) is None:
                continue
            if (
                tensor(arguments, name, getattr(x, "ndim", 1)).ndim not in ranks
                or x.shape[-1] != q.shape[2]
            ):
                raise ValueError(f"{name} has shape {list(x.shape)}, but q has {q.shape[2]} heads")
            options[name] = deal.queries(x[..., None])[..., 0].chunk(context.size, -1)[context.rank]
    # Ranks that share a seed must not share a mask, since each numbers its heads from 0.
    skip_seeds = functools.partial(_skip_seeds, q, options["dropout_p"])
    skip_seeds(context.rank)

    dealt = deal.queries(q), deal.keys(k), deal.keys(v)
    q, k, v = (_to_heads(x, context) for x in dealt)
    if layout.packed:
        offsets, longest = layout.offsets, layout.longest_sequence
        tokens = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
        out = flash_attn_varlen_func(*tokens, offsets, offsets, longest, longest, **options)
        out = out.unflatten(0, q.shape[:2])
    else:
        out = function(q, k, v, **options)
    skip_seeds(context.size - 1 - context.rank)
    return deal.results(_to_tokens(out, context))


@dataclass(frozen=True)
class Deal:
    """Evens out the heads, so that every rank has whole groups of one size.

    Each key head appears `copies` times, and each copy serves `readers` of its query heads. Heads
    of zeros fill up the last copy's readers, and then the ranks' `slots` for key heads.
    """

    key_heads: int
    group: int
    copies: int
    readers: int
    slots: int

    @staticmethod
    def choose(heads: int, key_heads: int, ranks: int) -> "Deal":
        """The deal with the fewest query heads for a rank, and then the fewest copies."""
        group = heads // key_heads
        deals = (
            Deal(key_heads, group, n, -(-group // n), -(-key_heads * n // ranks) * ranks)
            for n in range(1, min(group, ranks) + 1)
        )
        return min(deals, key=lambda deal: deal.slots * deal.readers)

    def queries(self, q: Tensor) -> Tensor:
        groups = torch.unflatten(q, -2, (self.key_heads, self.group))
        groups = _fill(groups, self.copies * self.readers)
        return _fill(groups.flatten(-3, -2), self.slots * self.readers)

    def keys(self, x: Tensor) -> Tensor:
        copies = x.unsqueeze(3).expand(-1, -1, -1, self.copies, -1)
        return _fill(copies.flatten(2, 3), self.slots)

    def results(self, out: Tensor) -> Tensor:
        """Undoes `queries`."""
        width = self.copies * self.readers
        groups = torch.unflatten(_trim(out, self.key_heads * width), 2, (self.key_heads, width))
        return _trim(groups, self.group).flatten(2, 3).contiguous()


def _skip_seeds(q: Tensor, dropout_p: float, count: int) -> None:
    for _ in range(count if dropout_p else 0):
        draw_seed(q, dropout_p)


def _key_heads(q: Tensor, k: Tensor, v: Tensor) -> int:
    heads, key_heads = q.shape[2], k.shape[2]
    if not heads or not key_heads or heads % key_heads or v.shape[2] != key_heads:
        raise ValueError(
            f"q, k and v have {heads}, {key_heads} and {v.shape[2]} heads: "
            "expected k and v to have the same number, which divides that of q"
        )
    return key_heads


def _fill(x: Tensor, heads: int) -> Tensor:
    return x if x.shape[-2] == heads else pad(x, (0, 0, 0, heads - x.shape[-2]))


def _trim(x: Tensor, heads: int) -> Tensor:
    return x if x.shape[-2] == heads else x[..., :heads, :]


def _to_heads(x: Tensor, context: Ranks) -> Tensor:
    """From [B, T, size * h, D] to [B, size * T, h, D]."""
    batch, length, heads, size = x.shape
    parts = x.view(batch, length, context.size, heads // context.size, size).movedim(2, 0)
    return all_to_all(parts, context.group).movedim(0, 1).flatten(1, 2)


def _to_tokens(x: Tensor, context: Ranks) -> Tensor:
    """The inverse of `_to_heads`. The backward begins here."""
    batch, length, heads, size = x.shape
    parts = x.view(batch, context.size, length // context.size, heads, size).movedim(1, 0)
    received = all_to_all(parts, context.group)
    context._agree_on_backward("flash_attn_func", received)
    return received.movedim(0, 2).flatten(2, 3)
