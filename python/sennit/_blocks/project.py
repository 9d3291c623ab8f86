"""The two ends of a block, for the blocks that are not one node."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import plain
from .block import Block
from .linear import Linear
from .projections import find_overlaps, take
from .values import Bound, Values


def project(
    x: Tensor,
    projections: Sequence[plain.Projection],
    widths: Sequence[int] | None = None,
    fuse: bool = True,
) -> Sequence[Tensor]:
    """Each projection of x, or all of them side by side and cut into outputs of these widths.

    Fused, they are views of one buffer, and no gradient is joined or summed outside a product.
    """
    linears = plain.read(projections, x) if fuse else None
    if linears is not None:
        return project_linears(x, linears, widths)
    results = [plain.call(each, x) for each in projections]
    if widths is None:
        return results
    overlaps = find_overlaps([y.shape[-1] for y in results], widths)
    parts: list[list[Tensor]] = [[] for _ in widths]
    for i, y in enumerate(results):
        own = [each for each in overlaps if each.member == i]
        sizes = [each.rows.stop - each.rows.start for each in own]
        for j, part in enumerate(y.split(sizes, -1) if len(own) > 1 else [y]):
            parts[own[j].part].append(part)
    return [torch.cat(each, -1) if len(each) > 1 else each[0] for each in parts]


def project_linears(
    x: Tensor, linears: Sequence[Linear], widths: Sequence[int] | None
) -> Sequence[Tensor]:
    """For projections that `plain.read` gave."""
    values = {"input": plain.lowered(x, linears)}
    first = take("first", linears, values)
    parts = {str(i): (width,) for i, width in enumerate(widths or first.rows)}
    outputs: Sequence[Tensor] = Block(x.shape[:-1], first, parts)(values)
    return outputs


def finish(row: Bound, values: Values, projection: plain.Projection, merged: int) -> Tensor | None:
    """The projection of the row operation's result, with so many last dimensions merged.

    It is None if the projection must be called.
    """
    x = values[row.names[0]]
    linears = plain.read([projection], x) if plain.are_plain(*values.values()) else None
    if linears is None or linears[0].weight.dtype != x.dtype:
        return None
    out: Tensor = Block(x.shape[:-merged], row=row, last=take("last", linears, values))(values)
    return out
