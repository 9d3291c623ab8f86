"""How the layers see the sequences of a forward. It is found once, and passed to each of them."""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._core.mode import refuse
from ._checks import may_wait
from ._mask import Tokens
from ._packing import Marks, inner_padding

if TYPE_CHECKING:
    from ..distributed import Context

# Keywords reach a layer again when a checkpoint recomputes it. A global would be stale by then.
KEYWORD = "sennit_batch"


class Shift(NamedTuple):
    """Moves each row's pads to its start, where they come before all that a mixer should read.

    Attributes:
        real: [B, T], after the move.
    """

    order: Tensor
    inverse: Tensor
    real: Tensor

    @staticmethod
    def of(real: Tensor) -> "Shift":
        order = torch.argsort(real.int(), dim=1, stable=True)
        return Shift(order, torch.argsort(order, dim=1), real.gather(1, order))

    def apply(self, x: Tensor) -> Tensor:
        return _reorder(x, self.order)

    def undo(self, x: Tensor) -> Tensor:
        return _reorder(x, self.inverse)


class Batch(NamedTuple):
    """The default is one sequence in each row. `ids`, `offsets` and `restarts` follow the shift.

    Attributes:
        shift: For recurrent layers, if pads would otherwise reach a state that is used.
        ids: int32 [B, T], the number of each token's sequence, if rows are packed.
        offsets: int32 [N + 1], where those sequences lie once the rows are laid end to end.
        restarts: Set in a graph, which cannot count its sequences: N is then B T, and most are
            empty. Attention pays little for those, but a delta rule would keep a state for each.
        longest: At least the length of each sequence.
        tokens: For attention, if a packed batch has pads.
        context: With context parallelism it holds the offsets, and all the above are unset.
        real: With context parallelism, this rank's tokens that are not padding, if some are.
        masks: False if no real token follows a pad in its sequence, so no mixer need zero them.
        strays: The caller's keywords that transformers would hand to the layers and ignore there.
    """

    shift: Shift | None = None
    ids: Tensor | None = None
    offsets: Tensor | None = None
    restarts: Tensor | None = None
    longest: int = 0
    tokens: Tokens | None = None
    context: "Context | None" = None
    real: Tensor | None = None
    masks: bool = True
    strays: tuple[str, ...] = ()

    def sharing(self) -> dict[str, Any]:
        """The keywords with which an operation runs across ranks."""
        return {} if self.context is None else {"cp_context": self.context}


def settle(marks: Marks, restarts: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """The real tokens and the restarts, each None if the host can see that it says nothing."""
    real = marks.real
    flags = [x.any() for x in (None if real is None else ~real, restarts) if x is not None]
    if not flags or not may_wait(flags[0].device):
        return real, restarts
    found = torch.stack(flags).tolist()
    return real if found[0] else None, restarts if found[-1] else None


def find_batch(
    real: Tensor | None,
    restarts: Tensor | None,
    offsets: Tensor | None = None,
    shifted: bool = False,
) -> Batch:
    """`offsets` are the caller's own, which spare a graph the empty sequences."""
    shift = Shift.of(real) if shifted and real is not None else None
    if restarts is None:
        return Batch(shift)
    (rows, length), device = restarts.shape, restarts.device
    if offsets is not None and rows == 1 and real is None and not may_wait(device):
        offsets = offsets.int()
        tokens = torch.arange(length, dtype=torch.int32, device=device)
        ids = torch.searchsorted(offsets[1:-1], tokens, right=True, out_int32=True)
        return Batch(None, ids[None], offsets, None, length)

    restarts = restarts if shift is None else restarts.gather(1, shift.order)
    starts = pad(restarts[:, 1:], (1, 0), value=True)
    ids = starts.flatten().cumsum(0, dtype=torch.int32) - 1
    if may_wait(device):
        offsets = offsets_of(starts)
        restarts, longest = None, int(offsets.diff().max())
    else:
        numbers = torch.arange(rows * length + 1, dtype=torch.int32, device=device)
        offsets, longest = torch.searchsorted(ids, numbers, out_int32=True), length
    order = None
    if real is not None:
        order = Tokens.of(real, Tokens.counts(real if shift is None else shift.real)[offsets])
    return Batch(shift, ids.view(rows, length), offsets, restarts, longest, order)


def find_aligned_batch(
    real: Tensor | None, restarts: Tensor | None, offsets: Tensor | None
) -> Batch:
    """For `batch_invariant`: a scan's chunks count from each sequence's first real token, since the
    pads before that are a sequence of their own."""
    shifted = False
    if real is not None:
        if not may_wait(real.device):
            raise refuse("a CUDA graph cannot count the pads of attention_mask")
        shifted = bool(inner_padding(real, restarts).any())
        if shifted or not real[:, 0].all():
            first = real & (real.cumsum(1) == 1)
            restarts = first if restarts is None else restarts | first
    batch = find_batch(real, restarts, offsets, shifted)
    if batch.restarts is not None:
        raise refuse("a CUDA graph cannot count sequences: pass one row with cu_seq_lens_q")
    return batch._replace(masks=False)


def offsets_of(starts: Tensor) -> Tensor:
    return pad(starts.flatten(), (0, 1), value=True).nonzero()[:, 0].int()


def _reorder(x: Tensor, order: Tensor) -> Tensor:
    rows, length = order.shape
    flat = order + length * torch.arange(rows, device=order.device)[:, None]
    return x.flatten(0, 1).index_select(0, flat.flatten()).view(x.shape)
