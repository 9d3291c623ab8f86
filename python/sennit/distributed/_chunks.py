"""Sums over all of a piece's tokens, by the kernels of `ssd_chunk_state`."""

import torch
from torch import Tensor

from ..ssd_chunk_state import chunk_cumsum_fwd, chunk_state_fwd

# Long enough that the chunks' states are small beside the tokens, and short enough to fill a GPU.
CHUNK = 1024


def decays(dt: Tensor, A: Tensor, **steps: object) -> Tensor:
    """Mamba-2's decay from each row's start through each token, as [H, rows, padded length]."""
    rows, length, heads = dt.shape
    size = min(length, CHUNK)
    offsets = cut(rows, length, size, dt.device)
    sums, _ = chunk_cumsum_fwd(dt.flatten(0, 1), A, size, offsets, **steps)  # type: ignore[arg-type]
    sums = sums.view(heads, rows, -1, size)
    if length > size:
        sums[:, :, 1:] += sums[:, :, :-1, -1:].cumsum(2)
    return torch.exp_(sums).flatten(2)


def outer_sums(left: Tensor, right: Tensor, weights: Tensor | None = None) -> Tensor:
    """The sum over each chunk of weight * left right^T, as fp32 [rows, chunks, H, P, N].

    Args:
        left: [rows, T, H, P].
        right: [rows, T, G, N], where G divides H.
        weights: In the form that `decays` returns. Ones if None.
    """
    rows, length, heads, _ = left.shape
    size = min(length, CHUNK)
    offsets = cut(rows, length, size, left.device)
    no_decay = left.new_zeros(heads, len(offsets) - 1, size, dtype=torch.float32)
    weights = torch.ones_like(no_decay) if weights is None else weights.view_as(no_decay)
    left, right = left.flatten(0, 1), right.flatten(0, 1)
    sums: Tensor = chunk_state_fwd(right, left, weights, no_decay, offsets)
    return sums.view(rows, -1, *sums.shape[1:])


def cut(rows: int, length: int, size: int, device: torch.device) -> Tensor:
    """The offsets of runs of `size` tokens that restart with each of the rows, laid end to end."""
    if rows == 1 or length % size == 0:
        total = rows * length
        return torch.arange(0, total + size, size, device=device).clamp_(max=total)
    count = -(-length // size)
    runs = torch.arange(rows * count + 1, device=device)
    return runs // count * length + runs % count * size
