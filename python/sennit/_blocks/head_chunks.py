"""One pass over a head's tokens, in chunks. A product writes a chunk's logits, the row kernel turns
them into their gradient in place, and two more products take that to the input and the weight.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.mode import is_invariant
from .._ops.head import LOGIT_STATISTICS
from .linear import product
from .ordered import ordered_product


class Operands(NamedTuple):
    """A head's tensors, or something of each: a gradient, or whether one is wanted."""

    x: Any
    weight: Any
    bias: Any


class Settings(NamedTuple):
    """`negated` gives -log_probs, and `dtype` is that of the products and the logits."""

    ignore_index: int
    label_smoothing: float = 0.0
    temperature: float = 1.0
    softcap: float | None = None
    negated: bool = False
    dtype: torch.dtype = torch.float32


_CHUNK_BYTES = 1 << 30
# Smaller chunks cost little when none of them adds to the weight's gradient.
_FROZEN_CHUNK_BYTES, _FROZEN_CHUNK_ROWS = 1 << 28, 1024
_MOST_ROUNDINGS = 4  # of a weight's gradient that is summed in 16 bits
_TILE_ROWS = 128

# The dtypes of the fields of `LogProbs`, of which the first two have gradients.
STATISTICS = torch.float32, torch.float32, torch.int32, torch.float32, torch.float32
WITH_GRADIENTS = 2


def _ceil(count: int, unit: int) -> int:
    return -(-count // unit)


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def new_statistics(target: Tensor, with_statistics: bool) -> list[Tensor]:
    dtypes = STATISTICS if with_statistics else STATISTICS[:1]
    return [target.new_empty(target.shape, dtype=dtype) for dtype in dtypes]


def _chunk_rows(tokens: int, weight: Tensor, dtype: torch.dtype, is_trained: bool) -> int:
    row_bytes = len(weight) * dtype.itemsize
    most = max(_CHUNK_BYTES // row_bytes, 1)
    if not is_trained:
        most = min(most, max(_FROZEN_CHUNK_BYTES // row_bytes, _FROZEN_CHUNK_ROWS))
    chunks = _ceil(tokens, most)
    # A sum in fp32 would take as much more memory as H more rows do, and more time.
    if is_trained and weight.itemsize == 2 and tokens <= _MOST_ROUNDINGS * (most + weight.shape[1]):
        chunks = min(chunks, _MOST_ROUNDINGS)
    rows = _ceil(tokens, chunks)
    return rows if rows < _TILE_ROWS else min(_ceil(rows, _TILE_ROWS) * _TILE_ROWS, tokens)


def walk(
    operands: Operands,
    target: Tensor,
    settings: Settings,
    statistics: Sequence[Tensor],
    d_log_probs: Tensor,
    d_entropy: Tensor | None,
    wanted: Operands,
) -> Operands:
    """Fills `statistics`, which are none or `new_statistics`, and returns the wanted gradients.

    x is [N, H], and the target and the upstream gradients are [N]. Only the weight's gradient has
    its operand's dtype. The others are `wide`.
    """
    (x, weight, bias), (*options, dtype) = operands, settings
    native, tokens, classes = LOGIT_STATISTICS.native, len(x), len(weight)
    rows = _chunk_rows(max(tokens, 1), weight, dtype, wanted.weight)
    sum_dtype = wide(weight.dtype) if tokens > _MOST_ROUNDINGS * rows else weight.dtype
    dx: Any = x.new_empty(x.shape, dtype=wide(dtype)) if wanted.x else None
    d_weight: Any = weight.new_empty(weight.shape, dtype=sum_dtype) if wanted.weight else None
    d_bias: Any = weight.new_zeros(classes, dtype=wide(dtype)) if wanted.bias else None
    lowered, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
    # Rows that start at multiples of 16 bytes keep the products and the row kernel fast.
    buffer = x.new_empty(rows, _ceil(classes, 8) * 8, dtype=dtype)[:, :classes]

    # Without tokens one empty chunk checks the options, and clears the weight's gradient.
    for start in range(0, max(tokens, 1), rows):
        span = slice(start, start + rows)
        chunk = x[span].to(dtype)
        if wanted.weight:  # An ignored row may hold NaN, which a gradient of 0 would not remove.
            chunk = chunk.where((target[span] != settings.ignore_index)[:, None], 0)
        logits = buffer[: len(chunk)]
        # With these the row kernel makes the heavy logits again, in fp32.
        factors: tuple[Tensor | None, ...] = chunk, lowered, bias
        if is_invariant():  # The results are those of the logits that a sampler sees.
            ordered_product(logits, chunk, lowered, bias)
            factors = None, None, None
        elif bias is None:
            torch.mm(chunk, lowered.T, out=logits)
        else:
            torch.addmm(bias, chunk, lowered.T, out=logits)

        arguments = logits, target[span], *factors, *options, len(statistics) > 1
        named = zip(LOGIT_STATISTICS.results, statistics, strict=False)
        into: Any = {field.name: each[span] for field, each in named}
        if len(statistics) > 1 or not any(wanted):
            native.forward(arguments, into)
            into = {}
        if any(wanted):
            incoming = d_log_probs[span], None if d_entropy is None else d_entropy[span]
            native.backward(arguments, incoming, (logits,), again=into.get("log_probs"))
        if wanted.x:
            product(dx[span], logits, lowered)
        if wanted.weight:
            product(d_weight, logits.T, chunk, adds=start > 0)
        if wanted.bias:
            d_bias += logits.sum(0, dtype=d_bias.dtype)

    del buffer, logits, arguments
    return Operands(dx, d_weight.to(weight.dtype) if wanted.weight else None, d_bias)
