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
    def pull(dout: Tensor, kept: Kept) -> Tensor:
        """J: the gradient that a piece's outputs give the state that enters it."""

    def run(self, initial: Tensor | None, wants_final: bool) -> tuple[Tensor, Tensor | None]:
        """The operation on the whole shard."""


def scan(
    context: Ranks, name: str, arguments: Arguments, make_rule: Callable[[], Rule]
) -> tuple[Tensor, Tensor | None]:
    """Returns this shard's output, and the whole batch's final states if they are wanted."""
    with context.agree(name, **arguments):
        rule = make_rule()
        leaving, transition, kept = _summarize(rule)

    layout, crossings, group = rule.layout, rule.crossings, context.group
    transitions = deal(transition, layout, group) if layout.longest_span else None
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
    leaving = _zeros(layout.batch, rule.state_shape, layout.device)
    transition = _zeros(layout.batch, rule.transition_shape, layout.device)
    for piece in rule.crossings.tails:
        start = None
        if rule.initial is not None and piece.states is not None:
            start = rule.initial[piece.states]
        leaving[piece.rows] = rule.advance(piece, start)
    for piece in rule.crossings.heads:
        transition[piece.rows], tensors = rule.respond(piece)
        kept.append(tensors)
    return leaving, transition, kept


def _local_initial(rule: Rule, entering: Tensor) -> Tensor | None:
    crossings = rule.crossings
    if rule.initial is None and not crossings.heads:
        return None
    initial = _zeros(crossings.slots, rule.state_shape, entering.device)
    for piece in crossings.heads:
        initial[piece.slots] = entering[piece.rows]
    if rule.initial is not None:
        # Empty slices too, so that every rank has a backward and gives the states a gradient.
        for slots, states in crossings.starts:
            initial[slots] = rule.initial[states]
    return initial


def _zeros(count: int, shape: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.zeros(count, *shape, dtype=torch.float32, device=device)


@dataclass(frozen=True)
class _Plan:
    """What the backward needs besides tensors. Autograd holds those, for checkpointing's sake."""

    group: Group
    layout: Layout
    crossings: Crossings
    state_shape: tuple[int, int, int]
    wants_final: bool
    pull: Callable[[Tensor, Kept], Tensor]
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
            whole = _zeros(plan.crossings.states, plan.state_shape, out.device)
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

        dentering = _zeros(layout.batch, plan.state_shape, dout.device)
        for piece, size in zip(crossings.heads, plan.kept_sizes, strict=True):
            dentering[piece.rows] = plan.pull(piece.of(dout), tuple(islice(remaining, size)))
            if dwhole is not None and piece.states is not None:
                dentering[piece.rows] += carry(transition[piece.rows].mT, dwhole[piece.states])
        dleaving = relay(dentering, transitions, layout, plan.group, backward=True)

        dfinal = None
        if dwhole is not None or crossings.tails:
            dfinal = _zeros(crossings.slots, plan.state_shape, dout.device)
            for piece in crossings.tails:
                dfinal[piece.slots] = dleaving[piece.rows]
            if dwhole is not None:
                for slots, states in crossings.ends:
                    dfinal[slots] = dwhole[states]
        return None, dout, dfinal, None, None, *(None for _ in kept)
