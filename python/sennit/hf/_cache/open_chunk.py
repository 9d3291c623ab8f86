"""What a cache keeps in batch-invariant mode, so that a scan's chunks never move.

A recurrent layer has its usual state, with which anyone can continue. Beside it lie the fp32 state
at the last multiple of 64 tokens, and the scan's inputs since. A forward puts its tokens after
those, and runs the training forward's scan from that state.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._core.mode import refuse
from .._checks import may_wait

CHUNK = 64
_KEPT, _SCAN = "sennit_open_chunk", "sennit_scan"


class PackedScan(NamedTuple):
    """`run` takes packed tokens [T, ...], their offsets, the states before them or None, and the
    options. It returns the outputs and the states after them."""

    run: Callable[..., tuple[Tensor, Tensor]]
    options: dict[str, Any]


class OpenChunk(NamedTuple):
    """
    Attributes:
        edge: The state before the chunk.
        counts: int64 [B], its tokens.
        inputs: Each [B, 64, ...]. What follows a row's tokens means nothing.
    """

    edge: Tensor
    counts: Tensor
    inputs: Sequence[Tensor]

    @staticmethod
    def of(layer: Any) -> "OpenChunk":
        """A cache's methods move only the usual states, so each row is found by its state."""
        kept = getattr(layer, _KEPT, None)
        if kept is not None and may_wait(kept["edge"].device):
            same = _marks(layer)[:, None] == kept["marks"]
            if not (len(same) == len(kept["marks"]) and same.diagonal().all()):
                rows = same.int().argmax(1)
                kept = {name: x[rows] for name, x in kept.items()} if same.any(1).all() else None
                setattr(layer, _KEPT, kept)
        if kept is None:
            raise refuse("the cache was changed outside the block, or filled by a training forward")
        edge, counts, *inputs, _ = kept.values()
        return OpenChunk(edge, counts, inputs)

    def store(self, layer: Any, scan: PackedScan, in_place: bool) -> None:
        """The layer has its usual state."""
        tensors = self.edge, self.counts, *self.inputs, _marks(layer)
        if in_place:
            torch._foreach_copy_([*getattr(layer, _KEPT).values()], tensors)
        else:
            names = "edge", "counts", *range(len(self.inputs)), "marks"
            setattr(layer, _KEPT, dict(zip(names, tensors, strict=True)))
        options = {k: x.detach() if isinstance(x, Tensor) else x for k, x in scan.options.items()}
        setattr(layer, _SCAN, scan._replace(options=options))


def advance(
    scan: PackedScan, old: OpenChunk | None, tokens: Sequence[Tensor], pads: Tensor | None
) -> tuple[Tensor, Tensor, OpenChunk]:
    """The outputs, the state after them and the new open chunk. `pads` [B] start the rows.

    No shape depends on a value, so a graph can hold it.
    """
    (rows, length), device = tokens[0].shape[:2], tokens[0].device
    zeros = torch.zeros(rows, dtype=torch.int64, device=device)
    held, pads = zeros if old is None else old.counts, zeros if pads is None else pads
    counts = (held + length - pads) % CHUNK
    closed = held + length - pads - counts
    sources = [x.flatten(0, 1) for x in tokens]
    if old is not None:
        sources = [
            torch.cat([x, y.flatten(0, 1)]) for x, y in zip(sources, old.inputs, strict=True)
        ]

    def window(row: Tensor, place: Tensor) -> list[Tensor]:
        """A row's window is its old chunk, and then its real tokens."""
        new = row * length + (place - held[row] + pads[row]).clamp(max=length - 1)
        index = torch.where(place < held[row], rows * length + row * CHUNK + place, new)
        return [x[index] for x in sources]

    first, most = None if old is None else old.edge, length + (old is not None) * (CHUNK - 1)
    starts, *places = _packing(closed, max(most - most % CHUNK, 1))
    early, edge = scan.run(window(*places), starts.int(), first, **scan.options)
    row = torch.arange(rows, device=device)[:, None]
    inputs = window(row, closed[:, None] + torch.arange(CHUNK, device=device))
    chunk = OpenChunk(edge, counts, inputs)
    late, state = _scan_open(scan, chunk)

    place = (torch.arange(length, device=device) + (held - pads)[:, None]).clamp(min=0)
    later = len(early) + (counts.cumsum(0) - counts - closed)[:, None]
    index = place + torch.where(place < closed[:, None], starts[:-1, None], later)
    return torch.cat([early, late])[index], state, chunk


def catch_up(layer: Any, chunk: OpenChunk, steps: int) -> None:
    """For steps that changed the chunk's state and inputs in place."""
    scan = getattr(layer, _SCAN)
    chunk = chunk._replace(counts=(chunk.counts + steps) % CHUNK)
    layer.recurrent_states[0].copy_(_scan_open(scan, chunk)[1])
    chunk.store(layer, scan, in_place=False)


def _scan_open(scan: PackedScan, chunk: OpenChunk) -> tuple[Tensor, Tensor]:
    starts, row, place = _packing(chunk.counts, CHUNK)
    tokens = [x[row, place.clamp(max=CHUNK - 1)] for x in chunk.inputs]
    return scan.run(tokens, starts.int(), chunk.edge, **scan.options)


def _packing(counts: Tensor, most: int) -> tuple[Tensor, Tensor, Tensor]:
    """The offsets of rows that lie end to end, and each entry's row and place. There is room for
    `most` of each row, and the spare entries go on after the last row's."""
    starts = pad(counts.cumsum(0), (1, 0))
    entries = torch.arange(len(counts) * most, device=counts.device)
    row = torch.searchsorted(starts[1:-1], entries, right=True)
    return starts, row, entries - starts[row]


def _marks(layer: Any) -> Tensor:
    """A number for each row's usual state."""
    state: Tensor = layer.recurrent_states[0].detach().float().contiguous()
    return state.flatten(1).view(torch.int32).sum(1)
