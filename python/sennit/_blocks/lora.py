"""The LoRA adapters of projections that share an input x [N, H].

Their `down` matrices are stacked, and `low` is [N, the sum of their ranks]. Without dropout one
product makes it. With dropout each adapter has a mask of its own, as in PEFT.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._core import mode
from .linear import Member, Piece, product
from .ordered import ordered_product
from .values import Values

# With a beta of 1, cuBLAS may round its product before it adds, and so round the sum twice.
BETA = 0.5
# The ranks that a tensor core takes at a time.
_STEP = 16


class _Group(NamedTuple):
    """Adapters that read the same values of x. `ranks` is None if that is all of them."""

    ranks: slice | None
    dropout: float = 0.0
    mask: str = ""

    def rows(self, stacked: Tensor) -> Tensor:
        return stacked if self.ranks is None else stacked[self.ranks]

    def columns(self, low: Tensor) -> Tensor:
        return low if self.ranks is None else low[:, self.ranks]

    def dropped(self, x: Tensor, values: Values) -> Tensor:
        """The same elements as in the forward."""
        if not self.dropout:
            return x
        factor = 1 / (1 - self.dropout) if self.dropout < 1 else 0.0
        return torch.ops.aten.native_dropout_backward(x, values[self.mask], factor)  # type: ignore[no-any-return]


class Adapters:
    def __init__(self, name: str, members: Sequence[Member]) -> None:
        self.members, self.rows = [each for each in members if each.rank], [x.rows for x in members]
        self.places = [i for i, each in enumerate(members) if each.rank]
        self.sizes = [each.rank for each in self.members]
        self.down, self.low = f"{name} down", f"{name} low"
        self.ups = {each: f"{each.up} lowered" for each in self.members}
        self.groups = [_Group(None)]
        if any(each.dropout for each in self.members):
            spans = zip(self.members, pairwise([0, *accumulate(self.sizes)]), strict=True)
            self.groups = [_Group(slice(*span), x.dropout, f"{x.down} mask") for x, span in spans]

    def _apart(self, stacked: Tensor, dim: int) -> dict[Member, Tensor]:
        parts = stacked.split_with_sizes(self.sizes, dim) if len(self.sizes) > 1 else [stacked]
        return dict(zip(self.members, parts, strict=True))

    def prepare(self, values: Values, x: Tensor) -> None:
        """Adds all that the backward needs to the values."""
        downs = [values[each.down] for each in self.members]
        down = values[self.down] = (torch.cat(downs) if len(downs) > 1 else downs[0]).to(x.dtype)
        low = values[self.low] = x.new_empty(x.shape[0], down.shape[0])
        for each, name in self.ups.items():
            values[name] = values[each.up].to(x.dtype)
        if mode.is_invariant():
            if any(group.dropout for group in self.groups):
                raise mode.refuse("an adapter's dropout is active")
            ordered_product(low, x, down)
            return
        for group in self.groups:
            seen = x
            if group.dropout:
                seen, values[group.mask] = torch.native_dropout(x, group.dropout, True)
            product(group.columns(low), seen, group.rows(down).T)

    def term(self, values: Values) -> tuple[Tensor, Tensor]:
        """`low` and what takes it to all outputs, as more columns of the base product.

        Each adapter begins a step, so its sum is the same beside any others.
        """
        low, sizes = values[self.low], [size + -size % _STEP for size in self.sizes]
        if sizes != self.sizes:
            parts = self._apart(low, 1).values()
            low = torch.cat([pad(part, (0, -part.shape[1] % _STEP)) for part in parts], 1)
        is_full = len(self.rows) == 1 and sizes == self.sizes
        ups = (low.new_empty if is_full else low.new_zeros)(sum(self.rows), low.shape[1])
        tops, lefts = [0, *accumulate(self.rows)], accumulate([0, *sizes])
        for each, place, left in zip(self.members, self.places, lefts, strict=False):
            own = ups[tops[place] : tops[place + 1], left : left + each.rank]
            torch.mul(values[each.up], each.scale, out=own)
        return low, ups

    def forward(self, values: Values, outputs: dict[Member, Tensor]) -> None:
        """Fills the outputs with their share over `BETA`. The base products then add to that."""
        lows = self._apart(values[self.low], 1)
        for member, y in outputs.items():
            if member.rank:
                product(y, lows[member], values[self.ups[member]].T, scale=member.scale / BETA)
            else:
                y.zero_()

    def low_gradient(self, values: Values, pieces: Sequence[Piece]) -> Tensor:
        d_low = torch.empty_like(values[self.low])
        parts = self._apart(d_low, 1)
        for piece in pieces:
            member, dy, rows = piece
            if member.rank:
                up, adds = piece.of(values[self.ups[member]]), rows is not None and rows.start > 0
                product(parts[member], dy, up, adds, member.scale)
        return d_low

    def input_gradient(self, values: Values, d_low: Tensor) -> Tensor:
        dx: Any = None
        for group in self.groups:
            share = group.dropped(group.columns(d_low).mm(group.rows(values[self.down])), values)
            dx = share if dx is None else dx.add_(share)
        return dx  # type: ignore[no-any-return]

    def weight_gradients(
        self, values: Values, x: Tensor, pieces: Sequence[Piece], d_low: Tensor, wanted: Values
    ) -> Values:
        """Each is in its adapter's dtype, straight from the product."""
        lows, found = self._apart(values[self.low], 1), Values()
        for piece in pieces:
            if (name := piece.member.up) in wanted:
                if name not in found:
                    found[name] = values[name].new_empty(values[name].shape)
                low, scale = lows[piece.member], piece.member.scale
                product(piece.of(found[name]), piece.gradient.T, low, scale=scale)
        if trained := [each.down for each in self.members if each.down in wanted]:
            d_down = values[trained[0]].new_empty(values[self.down].shape)
            for group in self.groups:
                product(group.rows(d_down), group.columns(d_low).T, group.dropped(x, values))
            found |= {each.down: part for each, part in self._apart(d_down, 0).items()}
        return found
