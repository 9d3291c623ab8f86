"""Compares a model's buffers and logits with transformers', for a text that comes in pieces."""

import copy
from collections import defaultdict
from itertools import accumulate

import torch

from models.cases import buffers_of, checkpoint, logits_of, tokens
from sennit._cli.bench.reference import relative_error
from sennit.models import Qwen35
from support.checks import assert_within, poisoned_allocations

# Relative L2 errors against transformers in fp32. In 16 bits, a few roundings for each layer.
MODEL_LIMITS = {torch.float32: 1e-4, torch.bfloat16: 4e-2, torch.float16: 5e-3}
PIECES = 70, 1, 1, 2, 75, 1


def within(got, want, limit):
    assert_within(got, want, defaultdict(lambda: limit))


def in_pieces(whole, sizes):
    return [whole[end - size : end] for size, end in zip(sizes, accumulate(sizes), strict=True)]


def check_buffers(name, index, device, dtype, sizes=PIECES):
    """Within 2e-5, or in 16 bits twice the worst error of transformers in that dtype."""
    folder, reference = checkpoint(name)
    layer = Qwen35(folder, device, dtype).layer(index, capacity=sum(sizes))
    shape = sum(sizes), layer.model.config.hidden_size
    x = torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(dtype)
    want = buffers_of(reference, index, x.float())
    rounded = buffers_of(copy.deepcopy(reference).to(dtype), index, x)
    for rows in in_pieces(torch.arange(len(x)), sizes):
        with poisoned_allocations():
            got = layer(x[rows].to(device))
        assert list(got) == list(want)
        assert {buffer.dtype for buffer in got.values()} == {dtype}
        limit = max(2e-5, *(2 * relative_error(rounded[n][rows], want[n][rows]) for n in want))
        within(got, {name: buffer[rows] for name, buffer in want.items()}, limit)
    if layer.type == "full_attention":
        assert len(want) == 16
        within(layer.cache, {"keys": want["k_norm_out"], "values": want["v"]}, limit)


def check_logits(name, device, dtype, sizes=PIECES, piece_tokens=33):
    folder, reference = checkpoint(name)
    model, ids = Qwen35(folder, device, dtype), tokens(sum(sizes))
    sequence = model.sequence(len(ids), piece_tokens=piece_tokens)
    with poisoned_allocations():
        pieces = [sequence.feed(piece, all_logits=True) for piece in in_pieces(ids, sizes)]
        got = {"whole": model(ids), **{f"piece {i}": each for i, each in enumerate(pieces)}}
    want = logits_of(reference, ids)
    within(got, dict(zip(got, [want, *in_pieces(want, sizes)], strict=True)), MODEL_LIMITS[dtype])
