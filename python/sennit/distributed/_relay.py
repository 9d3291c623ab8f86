"""Turns each shard's summary into the state that enters the next shard.

A shard maps a state S to M S + H. The heads are dealt out among the ranks, each of which composes
all shards' maps for its own heads, so a rank's traffic does not grow with the number of ranks.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ._collectives import Group, all_to_all
from ._layout import Layout


def carry(transition: Tensor, state: Tensor) -> Tensor:
    """M S, where M is a matrix or, as [..., 1, 1], a number."""
    if transition.shape[-1] == 1:
        return transition * state
    with torch.autocast(state.device.type, enabled=False):
        if _rounds_factors(state.device):
            return (transition.double() @ state.double()).float()
        return transition @ state


def _rounds_factors(device: torch.device) -> bool:
    """Whether torch was told to multiply fp32 in TF32 or bf16. The switch is the whole process's,
    so turning it off for a moment would change other threads' products."""
    if not hasattr(torch.backends, "fp32_precision"):  # before torch 2.9
        return torch.get_float32_matmul_precision() != "highest"
    backend: Any = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return backend.matmul.fp32_precision not in ("none", "ieee")


def deal(x: Tensor, layout: Layout, group: Group) -> Tensor:
    """From this shard's [B, H, ...] to every shard's [size, share, ...], for a share of B * H."""
    heads = x.flatten(0, 1)
    if spare := -len(heads) % layout.size:
        heads = pad(heads, (0, 0, 0, 0, 0, spare))
    return all_to_all(torch.unflatten(heads, 0, (layout.size, -1)), group)


def relay(
    own: Tensor, transitions: Tensor | None, layout: Layout, group: Group, *, backward: bool
) -> Tensor:
    """What reaches this shard from its neighbour, in the rows where a sequence crosses that edge.

    Args:
        own: [B, H, ...]. H of the summary, or in the backward its counterpart for the gradient.
        transitions: The dealt M, if any sequence spans a shard.
    """
    batch, heads = own.shape[:2]
    states = deal(own, layout, group)
    if transitions is not None:
        share = states.shape[1]
        dealt = torch.arange(layout.rank * share, (layout.rank + 1) * share, device=own.device)
        spanned = layout.spanned[:, (dealt // heads).clamp_(max=batch - 1), None, None]
        if backward:
            maps = transitions.mT.flip(0), states.flip(0), spanned.flip(0)
            states = _compose(*maps, layout.longest_span).flip(0)
        else:
            states = _compose(transitions, states, spanned, layout.longest_span)
    passed = all_to_all(states.roll(-1 if backward else 1, 0), group)
    return passed.flatten(0, 1)[: batch * heads].view(own.shape)


def _compose(transitions: Tensor, states: Tensor, spanned: Tensor, longest: int) -> Tensor:
    """The state that leaves each shard, by doubling. It overwrites `states`.

    Sequences are kept apart by choosing, and not by a zero M, which would let NaN through.
    """
    step = 1
    while step <= longest:
        joined = states[step:] + carry(transitions[step:], states[:-step])
        states[step:] = joined.where(spanned[step:], states[step:])
        if 2 * step <= longest:
            products = carry(transitions[step:], transitions[:-step])
            transitions = torch.cat([transitions[:step], products])
            spanned = torch.cat([spanned[:step], spanned[step:] & spanned[:-step]])
        step *= 2
    return states
