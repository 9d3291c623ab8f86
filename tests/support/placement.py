"""Tensors in random layouts, with a guard around them that shows a stray read or write."""

from dataclasses import dataclass

import torch

_GUARD = 256  # elements on each side
_STYLES = ["dense", "dense", "dense", "aligned", "aligned", "odd", "permuted", "stepped"]


@dataclass(frozen=True)
class Placed:
    """`tensor` lies in `storage`, whose other elements are NaN or a wild index."""

    tensor: torch.Tensor
    storage: torch.Tensor
    before: torch.Tensor

    def is_untouched(self, *, outside_only):
        after = self.storage.clone()
        if outside_only:
            layout = self.tensor.shape, self.tensor.stride(), self.tensor.storage_offset()
            after.as_strided(*layout).copy_(self.before.as_strided(*layout))
        return torch.equal(after.view(torch.uint8), self.before.view(torch.uint8))


def place(x, random, device, *, dense_rows=False):
    """A copy of x. Expanded axes stay so, and with `dense_rows` the last axis has stride 1."""
    style = random.choice(_STYLES[:-2] if dense_rows else _STYLES)
    sizes = [
        min(n, 1) if stride == 0 and x.numel() else n
        for n, stride in zip(x.shape, x.stride(), strict=True)
    ]
    inner_first = sorted(range(x.dim()), key=lambda axis: (x.stride(axis), -axis))
    if style == "permuted":
        random.shuffle(inner_first)
    gap = {"aligned": 8, "odd": 1}.get(style, 0)
    strides, span = [0] * x.dim(), 2 if style == "stepped" else 1
    for axis in inner_first:
        strides[axis] = span
        span = span * max(sizes[axis], 1) + gap * random.randrange(3) * (sizes[axis] > 1)

    filler = torch.nan if x.is_floating_point() else 2**30 if x.itemsize >= 4 else 1
    start = _GUARD + gap * random.randrange(4)
    storage = torch.full((start + span + _GUARD,), filler, dtype=x.dtype)
    storage.as_strided(sizes, strides, start).copy_(x[tuple(slice(n) for n in sizes)])
    storage = storage.to(device)
    tensor = storage.as_strided(sizes, strides, start).expand(x.shape)
    return Placed(tensor, storage, storage.clone())
