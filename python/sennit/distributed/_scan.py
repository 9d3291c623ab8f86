"""A linear recurrence across ranks, whatever its rule.

Over a piece of a sequence, S_out = M S_in + H and dS_in = M^T dS_out + J. The ranks relay these
summaries, and then each runs the ordinary operation once: the forward from the state that enters
its shard, and the backward from the gradient of the state that leaves it. So no gradient flows
through the summaries themselves, and they keep no tape.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from .._core.autograd import first_order
from ._arguments import Arguments
from ._collectives import Group
from ._layout import Crossings, Layout, Piece
from ._ranks import Ranks
from ._relay import carry, deal, relay

Kept = tuple[Tensor | None, ...]
# From the gradient of the state that leaves a shard to those of the states that leave its parts.
Spread = Callable[[Tensor], Tensor]
Placed = list[tuple[slice, Tensor]]


class Rule(Protocol):
    """One call of a scan. Making it checks the arguments."""

    layout: Layout
    crossings: Crossings
    state_shape: tuple[int, int, int]
    transition_shape: tuple[int, int, int]
    initial: Tensor | None
    wants_final: bool

    def advance(self, piece: Piece, initial: Tensor | None) -> Tensor:
        """H: the state after the piece."""

    def respond(self, piece: Piece) -> tuple[Tensor, Kept]:
        """M, and what `pull` needs."""

    @staticmethod
    def pull(dout: Tensor, kept: Kept) -> tuple[Tensor, Spread | None]:
        """J: the gradient that a piece's outputs give the state that enters it. The second result
        is for a `run` that goes in parts."""

    def run(self, initial: Tensor | None, wants_final: bool) -> tuple[Tensor, Tensor | None]:
        """The operation on the whole shard. If that is inside its sequences, the final states may
        be those of parts."""


def scan(
    context: Ranks, name: str, arguments: Arguments, make_rule: Callable[[], Rule]
) -> tuple[Tensor, Tensor | None]:
    """Returns this shard's output, and the whole batch's final states if they are wanted."""
    with context.agree(name, **arguments):
        rule = make_rule()
        leaving, transition, kept = _summarize(rule)

    layout, crossings, group = rule.layout, rule.crossings, context.group
    transitions = deal(transition, layout, group) if layout.has_spans else None
    entering = relay(leaving, transitions, layout, group, backward=False)

    wants_final = rule.wants_final or bool(crossings.tails)
    out, final = rule.run(_local_initial(rule, entering), wants_final)
    sizes = [len(tensors) for tensors in kept]
    plan = _Plan(group, layout, crossings, rule.state_shape, rule.wants_final, rule.pull, sizes)
    apply: Any = _Join.apply
    out, final = apply(plan, out, final, transition, transitions, *(x for xs in kept for x in xs))
    context._agree_on_backward(name, out)
    return out, final


@torch.no_grad()
def _summarize(rule: Rule) -> tuple[Tensor, Tensor, list[Kept]]:
    layout, kept = rule.layout, []
    leaving: Placed = []
    transition: Placed = []
    for piece in rule.crossings.tails:
        start = None
        if rule.initial is not None and piece.states is not None:
            start = rule.initial[piece.states]
        leaving.append((piece.rows, rule.advance(piece, start)))
    for piece in rule.crossings.heads:
        own, tensors = rule.respond(piece)
        transition.append((piece.rows, own))
        kept.append(tensors)
    return (
        _place(leaving, layout.batch, rule.state_shape, layout.device),
        _place(transition, layout.batch, rule.transition_shape, layout.device),
        kept,
    )


def _local_initial(rule: Rule, entering: Tensor) -> Tensor | None:
    crossings = rule.crossings
    placed = [(piece.slots, entering[piece.rows]) for piece in crossings.heads]
    if rule.initial is not None:
        # Empty slices too, so that every rank has a backward and gives the states a gradient.
        placed += [(slots, rule.initial[states]) for slots, states in crossings.starts]
    return _place(placed, crossings.slots, rule.state_shape, entering.device) if placed else None


def _place(placed: Placed, count: int, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """`count` states in fp32, which are zeros where none is placed."""
    if len(placed) == 1 and len(placed[0][1]) == count:
        return placed[0][1].float()
    states = torch.zeros(count, *shape, dtype=torch.float32, device=device)
    for where, some in placed:
        states[where] = some
    return states


@dataclass(frozen=True)
class _Plan:
    """What the backward needs besides tensors. Autograd holds those, for checkpointing's sake."""

    group: Group
    layout: Layout
    crossings: Crossings
    state_shape: tuple[int, int, int]
    wants_final: bool
    pull: Callable[[Tensor, Kept], tuple[Tensor, Spread | None]]
    kept_sizes: list[int]


class _Join(torch.autograd.Function):
    """Follows the local operation, and so precedes its backward, to which it hands dS_out.

    Both results come from this one node, so that a rank joins the backward's collectives whichever
    of them its loss uses.
    """

    @staticmethod
    def forward(
        ctx: Any, plan: _Plan, out: Tensor, final: Any, *summaries: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        ctx.plan = plan
        ctx.save_for_backward(*summaries)
        whole = None
        if plan.wants_final:
            whole = _place([], plan.crossings.states, plan.state_shape, out.device)
            for slots, states in plan.crossings.ends:
                whole[states] = final[slots]
            dist.all_reduce(whole, group=plan.group)
        return out.detach(), whole  # `out` itself would count as a view, which may not be changed

    @staticmethod
    @first_order("a scan across ranks")
    def backward(
        ctx: Any, saved: Any, dout: Tensor, dwhole: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        plan: _Plan = ctx.plan
        transition, transitions, *kept = saved
        layout, crossings, remaining = plan.layout, plan.crossings, iter(kept)
        if dwhole is not None:
            dwhole = dwhole.clone(memory_format=torch.contiguous_format)
            dist.all_reduce(dwhole, group=plan.group)

        pulled: Placed = []
        spread = None
        for piece, size in zip(crossings.heads, plan.kept_sizes, strict=True):
            own, spread = plan.pull(piece.of(dout), tuple(islice(remaining, size)))
            if dwhole is not None and piece.states is not None:
                steps = transition[piece.rows, None], own[:, None]
                own = carry(*steps, dwhole[piece.states], backward=True)
            pulled.append((piece.rows, own))
        dentering = _place(pulled, layout.batch, plan.state_shape, dout.device)
        dleaving = relay(dentering, transitions, layout, plan.group, backward=True)

        dfinal = None
        if spread is not None:
            dfinal = spread(dleaving)
        elif dwhole is not None or crossings.tails:
            placed = [(piece.slots, dleaving[piece.rows]) for piece in crossings.tails]
            if dwhole is not None:
                placed += [(slots, dwhole[states]) for slots, states in crossings.ends]
            dfinal = _place(placed, crossings.slots, plan.state_shape, dout.device)
        return None, dout, dfinal, None, None, *(None for _ in kept)
