"""The scans of a forward that has a cache, in batch-invariant mode."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

import sennit

from ..._blocks.convolved import Shapes, cut
from ..._core.mode import is_invariant, refuse
from .._cache import open_chunk
from .._cache.open_chunk import OpenChunk, PackedScan
from ._conv import convolve
from ._frame import Call, wants_gradient


def replays(mixer: Any, call: Call) -> bool:
    """No one continues the cache of packed rows, or that which training makes unasked."""
    if (memory := call.memory) is None or not is_invariant():
        return False
    is_aligned = call.real is None and not memory.past
    return call.batch.ids is None and not (
        is_aligned and mixer.training and torch.is_grad_enabled()
    )


def replay(
    mixer: Any, scan: PackedScan, mixed: Tensor, others: Sequence[Tensor], call: Call
) -> Tensor:
    """Convolves `mixed`, and scans it and the `others` after the cache's open chunk."""
    memory: Any = call.memory
    if memory.records:
        raise refuse("the cache records its past, as it does for an assistant's drafts")
    old = OpenChunk.of(memory.layer) if memory.past else None
    tokens = convolve(mixer.conv1d, mixed, mixer.activation, call), *others
    pads = None if call.real is None else (call.real == 0).sum(1)
    out, state, new = open_chunk.advance(scan, old, tokens, pads)
    memory.cache.update_recurrent_state(state, memory.index)
    new.store(memory.layer, scan, in_place=old is not None and not torch.is_grad_enabled())
    return out


def delta_rule(
    tokens: Sequence[Tensor], offsets: Tensor, states: Tensor | None, shapes: Shapes, **options: Any
) -> Any:
    mixed, g, beta = (x[None] for x in tokens)
    chunks: Any = sennit.chunk_kda if g.ndim == 4 else sennit.chunk_gated_delta_rule
    options |= {"initial_state": states, "output_final_state": True, "cu_seqlens": offsets}
    out, states = chunks(*cut(mixed, shapes), g, beta, **options)
    return out[0], states


def mamba(
    tokens: Sequence[Tensor], offsets: Tensor, states: Tensor | None, shapes: Shapes, **options: Any
) -> Any:
    """Only a row has a state of its own and a backward too."""
    x, B, C = cut(tokens[0][None], shapes)
    inputs: dict[str, Any] = {"x": x[0], "dt": tokens[1], "B": B[0], "C": C[0]}
    if not wants_gradient(*tokens, states, *(options[name] for name in ("A", "D", "dt_bias"))):
        rows, out = torch.arange(len(offsets) - 1, device=x.device), x.new_empty(x.shape[1:])
        options |= {"cu_chunk_seqlens": offsets, "last_chunk_indices": rows, "seq_idx": rows}
        options |= {"initial_states": states, "state_dtype": torch.float32, "chunk_size": 64}
        return out, sennit.mamba_chunk_scan_combined_varlen(**inputs, out=out, **options)
    results, ends = [], offsets.tolist()
    for row, (first, end) in enumerate(pairwise(ends)):
        own = {name: each[None, first:end] for name, each in inputs.items()}
        own["initial_states"] = states if states is None else states[row, None]
        results += [sennit.mamba_chunk_scan_combined(**own, **options, return_final_states=True)]
    outs, lasts = zip(*results, strict=True)
    return torch.cat([*outs, x[:, ends[-1] :]], 1)[0], torch.cat(lasts)
