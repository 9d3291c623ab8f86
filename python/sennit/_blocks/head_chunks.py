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


def has_few_classes(weight: Tensor) -> bool:
    """Whether logits in fp32 take no more memory than the hidden states in 16 bits."""
    return 2 * weight.shape[0] <= weight.shape[1]


def input_gradient_dtype(weight: Tensor, dtype: torch.dtype) -> torch.dtype:
    """One that is made early is yet to be scaled. With few classes, none is."""
    return dtype if has_few_classes(weight) else wide(dtype)


def _class_spans(weight: Tensor) -> list[slice]:
    """cuBLAS is several times slower on a size that is no multiple of 8, so the rest go apart."""
    whole = len(weight) // 8 * 8
    is_slow = weight.is_cuda and weight.itemsize == 2 and whole < len(weight)
    is_ragged = is_slow and whole > 0 and not has_few_classes(weight)
    return [slice(whole), slice(whole, None)] if is_ragged else [slice(None)]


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

    x is [N, H], and the target and the upstream gradients are [N]. The weight's gradient has its
    operand's dtype, and the bias's is `wide`.
    """
    (x, weight, bias), (*options, dtype) = operands, settings
    native, tokens, classes = LOGIT_STATISTICS.native, len(x), len(weight)
    rows = _chunk_rows(max(tokens, 1), weight, dtype, wanted.weight)
    sum_dtype = wide(weight.dtype) if tokens > _MOST_ROUNDINGS * rows else weight.dtype
    dx: Any = x.new_empty(x.shape, dtype=input_gradient_dtype(weight, dtype)) if wanted.x else None
    d_weight: Any = weight.new_empty(weight.shape, dtype=sum_dtype) if wanted.weight else None
    d_bias: Any = weight.new_zeros(classes, dtype=wide(dtype)) if wanted.bias else None
    lowered, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
    # Rows that start at multiples of 16 bytes keep the products and the row kernel fast.
    is_wide = has_few_classes(weight) and not is_invariant()
    buffer = x.new_empty(rows, _ceil(classes, 8) * 8, dtype=wide(dtype) if is_wide else dtype)
    buffer, spans = buffer[:, :classes], _class_spans(lowered)

    # Without tokens one empty chunk checks the options, and clears the weight's gradient.
    for start in range(0, max(tokens, 1), rows):
        span = slice(start, start + rows)
        chunk = x[span].to(dtype)
        logits = buffer[: len(chunk)]
        # With these the row kernel makes the heavy logits again, in fp32.
        factors: tuple[Tensor | None, ...] = chunk, lowered, bias
        if is_invariant():  # The results are those of the logits that a sampler sees.
            ordered_product(logits, chunk, lowered, bias)
            factors = None, None, None
        elif is_wide:
            product(logits, chunk, lowered.T)
            logits, factors = logits if bias is None else logits.add_(bias), (None, None, None)
        else:
            for some in spans:
                if bias is None:
                    torch.mm(chunk, lowered[some].T, out=logits[:, some])
                else:
                    torch.addmm(bias[some], chunk, lowered[some].T, out=logits[:, some])

        arguments = logits, target[span], *factors, *options, len(statistics) > 1
        named = zip(LOGIT_STATISTICS.results, statistics, strict=False)
        into: Any = {field.name: each[span] for field, each in named}
        if len(statistics) > 1 or not any(wanted):
            native.forward(arguments, into)
            into = {}
        if any(wanted):
            incoming = d_log_probs[span], None if d_entropy is None else d_entropy[span]
            native.backward(arguments, incoming, (logits,), again=into.get("log_probs"))
        if wanted.weight:
            # An ignored row may hold NaN, which a gradient of 0 would not remove. Any other such
            # row has put it into the logits.
            chunk = chunk.nan_to_num()
        for index, some in enumerate(spans if wanted.x or wanted.weight else ()):
            gradient = logits[:, some].to(dtype)
            if wanted.x:
                product(dx[span], gradient, lowered[some], adds=index > 0)
            if wanted.weight:
                product(d_weight[some], gradient.T, chunk, adds=start > 0)
            del gradient
        if wanted.bias:
            d_bias += logits.sum(0, dtype=d_bias.dtype)

    del buffer, logits, arguments
    return Operands(dx, d_weight.to(weight.dtype) if wanted.weight else None, d_bias)
