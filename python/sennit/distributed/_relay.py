"""Turns each shard's summary into the state that enters the next shard.

A shard maps a state S to M S + H. The heads are dealt out among the ranks, each of which composes
all shards' maps for its own heads, so a rank's traffic does not grow with the number of ranks.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._ops.carry import carry_states
from ._collectives import Group, all_to_all
from ._layout import Layout


def carry(
    transitions: Tensor,
    added: Tensor,
    first: Tensor | None = None,
    links: Tensor | None = None,
    *,
    backward: bool = False,
    each: bool = False,
) -> Tensor:
    """S <- M S + H for each step, or backwards dS <- M^T dS + J from the last step to the first.

    Args:
        transitions: [B, steps, H, K, K], or numbers as [B, steps, H, 1, 1].
        added: [B, steps, H, K, V].
        first: [B, H, K, V]. Zeros if None.
        links: [steps, H]. Where it is 0 the step drops the state, which a zero M would not do to
            a NaN.

    Returns:
        The state after all steps, or with `each` the one before each step.
    """
    steps = transitions.mT if backward else transitions
    entering, leaving = carry_states(steps, added, first, links, backward, each, not each)
    states: Tensor = entering if each else leaving
    return states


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
    if transitions is None:
        states = states.roll(-1 if backward else 1, 0)
    else:
        links = layout.links(heads)
        states = carry(transitions[None], states[None], links=links, backward=backward, each=True)[
            0
        ]
    return all_to_all(states, group).flatten(0, 1)[: batch * heads].view(own.shape)
