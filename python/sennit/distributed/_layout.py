"""Where a batch's sequences meet one rank's shard. All of it is worked out on the host."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor


@dataclass(frozen=True)
class Piece:
    """This rank's part of sequences that cross one edge of its shard."""

    rows: slice
    tokens: slice
    slots: slice  # their places among the local call's states
    states: slice | None  # among the whole batch's, if their other end is in this shard

    def of(self, x: Tensor) -> Tensor:
        return x[self.rows, self.tokens]


@dataclass
class Crossings:
    """What a scan needs to know. Pairs are of local slots and the whole batch's states."""

    slots: int = 0
    states: int = 0
    heads: list[Piece] = field(default_factory=list)  # enter from the rank before
    tails: list[Piece] = field(default_factory=list)  # leave for the rank after
    starts: list[tuple[slice, slice]] = field(default_factory=list)
    ends: list[tuple[slice, slice]] = field(default_factory=list)


class Layout:
    """A shard of [batch, length] tokens, in a whole of [batch, size * length].

    An empty sequence belongs to the shard that holds the next token, or else to the last one.
    """

    def __init__(
        self,
        cu_seqlens: tuple[int, ...] | None,
        rank: int,
        size: int,
        shape: tuple[int, int],
        device: torch.device,
    ) -> None:
        self.rank, self.size, self.device = rank, size, device
        self.batch, self.length = shape
        if min(shape) < 1:
            raise ValueError(f"the shard has shape {list(shape)}: expected at least one token")
        self.width, self.packed = size * self.length, cu_seqlens is not None
        # Rows without packing are all alike, so one band of them stands for the batch.
        self._bands, self._depth = (self.batch, 1) if self.packed else (1, self.batch)
        self._offsets = cu_seqlens or (0, self.width)
        self._ids: dict[tuple[int, int], Tensor] = {}
        self._links: dict[int, Tensor] = {}
        if self._offsets[-1] != self._bands * self.width:
            raise ValueError(
                f"cu_seqlens ends at {self._offsets[-1]}, but {size} shards of {list(shape)} hold "
                f"{self.batch * self.width} tokens: expected the offsets of the whole batch"
            )
        for start in range(0, self._offsets[-1], self.width):
            if self._offsets[bisect_left(self._offsets, start)] != start:
                raise ValueError(
                    f"cu_seqlens lacks {start}: expected every row to start a sequence"
                )

    @cached_property
    def by_sequence(self) -> Crossings:
        """For a scan with a state for each sequence."""
        found, offsets = Crossings(states=(len(self._offsets) - 1) * self._depth), self._offsets
        for band in range(self._bands):
            low, high, first, stop = self._window(band, self.rank)
            enters, leaves = offsets[first] < low, offsets[stop] > high
            rows, shift = self._span(band, band + 1), found.slots // self._depth - first

            def pair(start: int, end: int, shift: int = shift) -> tuple[slice, slice]:
                return self._span(start + shift, end + shift), self._span(start, end)

            if enters:
                slots, states = pair(first, first + 1)
                end = offsets[first + 1]
                tokens = slice(0, min(end, high) - low)
                found.heads.append(Piece(rows, tokens, slots, states if end <= high else None))
            if leaves:
                slots, states = pair(stop - 1, stop)
                start = offsets[stop - 1]
                tokens = slice(max(start, low) - low, self.length)
                found.tails.append(Piece(rows, tokens, slots, states if start >= low else None))
            found.starts.append(pair(first + enters, stop))
            found.ends.append(pair(first, stop - leaves))
            found.slots += (stop - first) * self._depth
        return found

    @cached_property
    def by_row(self) -> Crossings:
        """For a scan with a state for each row: of its first sequence, and then of its last."""
        is_first, is_last = self.rank == 0, self.rank == self.size - 1

        def moved(piece: Piece, at_edge: bool) -> Piece:
            reaches = at_edge and piece.tokens == slice(0, self.length)
            return replace(piece, slots=piece.rows, states=piece.rows if reaches else None)

        heads = [moved(piece, is_last) for piece in self.by_sequence.heads]
        tails = [moved(piece, is_first) for piece in self.by_sequence.tails]
        starts, ends = slice(0, self.batch * is_first), slice(0, self.batch * is_last)
        return Crossings(self.batch, self.batch, heads, tails, [(starts, starts)], [(ends, ends)])

    @cached_property
    def _spanned(self) -> list[list[bool]]:
        def is_spanned(band: int, rank: int) -> bool:
            low, high, _, _ = self._window(band, rank)
            return bisect_left(self._offsets, low) == bisect_right(self._offsets, high)

        return [[is_spanned(band, r) for r in range(self.size)] for band in range(self._bands)]

    def links(self, heads: int) -> Tensor:
        """[size, share]: whether one sequence enters that shard and leaves it too, in the rows of
        this rank's share of batch * heads."""
        if heads not in self._links:
            share = -(-self.batch * heads // self.size)
            dealt = range(self.rank * share, (self.rank + 1) * share)
            bands = [self._spanned[min(each // heads, self._bands - 1)] for each in dealt]
            self._links[heads] = self._upload([*zip(*bands, strict=True)], torch.int32)
        return self._links[heads]

    @cached_property
    def has_spans(self) -> bool:
        """Whether some sequence enters a shard and leaves it too."""
        return any(map(any, self._spanned))

    @cached_property
    def is_inside(self) -> bool:
        """Whether this shard is one piece, whose sequences all enter it and leave it."""
        return self._bands == 1 and self._spanned[0][self.rank]

    @cached_property
    def longest_sequence(self) -> int:
        return max(end - start for start, end in pairwise(self._offsets))

    @cached_property
    def offsets(self) -> Tensor:
        """The whole batch's `cu_seqlens`."""
        return self._upload(self._offsets, torch.int32)

    @cached_property
    def local_offsets(self) -> Tensor:
        """The `cu_seqlens` of this shard's rows, laid end to end."""
        local = [0]
        for band in range(self._bands):
            low, high, first, stop = self._window(band, self.rank)
            ends = self._offsets[first + 1 : stop + 1]
            local += [band * self.length + min(end, high) - low for end in ends]
        return self._upload(local, torch.int32)

    def ids(self, start: int, stop: int) -> Tensor:
        """A packed batch's `seq_idx` for these columns of the shard, which may start before it."""
        if (start, stop) not in self._ids:
            with torch.inference_mode(False):
                places, ends = self._places(start, stop), self.offsets[1:]
                self._ids[start, stop] = torch.bucketize(places, ends, right=True, out_int32=True)
        return self._ids[start, stop]

    def positions(self) -> Tensor:
        places = self._places(0, self.length).long()
        if self.packed:
            return places - self.offsets[self.ids(0, self.length)]
        return places.repeat(self.batch, 1)

    def _places(self, start: int, stop: int) -> Tensor:
        firsts = [[self._window(band, self.rank)[0]] for band in range(self._bands)]
        columns = torch.arange(start, stop, dtype=torch.int32, device=self.device)
        return self._upload(firsts, torch.int32) + columns

    def _window(self, band: int, rank: int) -> tuple[int, int, int, int]:
        """A shard's range of tokens in the whole batch, and its range of sequences."""
        offsets, low = self._offsets, band * self.width + rank * self.length
        high, first = low + self.length, bisect_left(offsets, low)
        stop = len(offsets) - 1 if high == offsets[-1] else bisect_left(offsets, high)
        return low, high, first - (offsets[first] > low), stop

    def _span(self, start: int, stop: int) -> slice:
        return slice(start * self._depth, stop * self._depth)

    def _upload(self, values: object, dtype: torch.dtype) -> Tensor:
        with torch.inference_mode(False):  # a later call may save it for a backward
            return torch.tensor(values, dtype=dtype, device="cpu").to(
                self.device, non_blocking=True
            )
