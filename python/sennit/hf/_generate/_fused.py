"""The fused tier: the Rust decoder's step, on the model's own parameters."""

import contextlib
from collections import deque
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ... import _native
from .._cache.fixed import Fixed
from .._cache.open_chunk import OpenChunk, catch_up
from .._fused._attention import expand_latents
from .._parts import Parts
from ._describe import describe
from ._graph import ATTEMPTS, CaptureError, Graph
from ._parts import Part, Reader, UnfusableError


class Decoder:
    """The model as it is now. It lasts for one call of `generate`."""

    def __init__(self, parts: Parts, family: str, dtype: torch.dtype) -> None:
        reader = Reader(parts.backbone, family, dtype)
        try:
            description = describe(reader, parts.wrappers)
        except (KeyError, AttributeError) as error:
            raise UnfusableError(f"a module lacks one of its usual parts: {error}") from None
        self.caches, self.dtype, self.is_invariant = reader.caches, dtype, reader.is_invariant
        self.vocabulary = len(description["head"]["weight"])
        try:
            self.native = _bind(description)
        except (NotImplementedError, ValueError) as error:
            raise UnfusableError(str(error)) from None


def _bind(description: Part) -> _native.Decoder:
    def tidied(weight: Tensor) -> Tensor:
        is_tidy = weight.is_contiguous() and not weight.data_ptr() % 16
        return weight if is_tidy else weight.clone(memory_format=torch.contiguous_format)

    try:
        return _native.Decoder(description)
    except ValueError:  # Some weight may be a view that the kernels cannot read. That is rare.
        return _native.Decoder(tree_map_only(Tensor, tidied, description))


class _Windows:
    """The convolutions' last inputs. transformers keeps them by channel, and with one more
    column, which no step reads."""

    def __init__(self, columns: list[Tensor]) -> None:
        self.columns = columns
        self.pools = torch.stack(columns)[..., 1:].mT.contiguous() if columns else None
        self.oldest: deque[Tensor] = deque(maxlen=2)

    def note_oldest(self) -> None:
        if self.pools is not None:
            self.oldest.append(self.pools[:, :, :1].clone())

    def give_back(self, halted: bool) -> None:
        if self.pools is not None:
            oldest = self.oldest[-1 - halted] if self.oldest else self.pools[:, :, :1]
            for columns, new in zip(self.columns, torch.cat([oldest, self.pools], 2), strict=True):
                columns.copy_(new.mT)


class Fused:
    """`inputs` are the plain loop's for the next step. A cache that is `seen` outlasts the call."""

    halts = True

    def __init__(self, decoder: Decoder, fixed: Fixed, inputs: dict[str, Any], seen: bool) -> None:
        tokens, self.fixed, self.seen, self.runs = inputs["input_ids"][:, 0], fixed, seen, 0
        rows, device = len(tokens), tokens.device
        self.tokens = tokens.int()
        self.slots = torch.arange(rows, dtype=torch.int32, device=device)
        counters = torch.full((2, rows), fixed.length, dtype=torch.int32, device=device)
        counters[1] = _positions(inputs)
        self.logits: Tensor = tokens.new_empty(rows, decoder.vocabulary, dtype=decoder.dtype)

        convolutions = [mixer.layer_idx for mixer, name in decoder.caches if name == "conv"]
        self.windows = _Windows([fixed.states(layer)[0] for layer in convolutions])
        self.chunks = {
            index: OpenChunk.of(fixed.cache.layers[index])
            for index in (convolutions if decoder.is_invariant else ())
        }
        if self.chunks and not fixed.keys:  # The decoder finds the edges from the lengths.
            counters[0] = self.chunks[convolutions[0]].counts
        caches = self._pools(decoder)
        size = decoder.native.workspace_bytes(tokens, fixed.length + fixed.room)
        workspace = tokens.new_empty(size, dtype=torch.uint8)
        indices, logits = (self.tokens, *counters, fixed.pads, self.slots), self.logits

        def step() -> None:
            decoder.native.step(indices, caches, logits, workspace)
            counters.add_(1)

        self.step = step
        self.graph: Graph | None = None

    def _pools(self, decoder: Decoder) -> list[Tensor]:
        windows, pools = iter(() if self.windows.pools is None else self.windows.pools), []
        for mixer, name in decoder.caches:
            chunk = self.chunks.get(index := mixer.layer_idx)
            if name == "conv":
                pools += [next(windows), *(x.flatten(2) for x in (chunk.inputs if chunk else ()))]
            elif name == "state":
                pools.append(chunk.edge if chunk else self.fixed.states(index)[1])
            elif name == "expanded":
                pools += [
                    x.contiguous() for x in expand_latents(mixer, *self.fixed.keys[index][:2])
                ]
            else:
                pools.append(_keys(self.fixed, index, name))
        return pools

    def __call__(self, tokens: Tensor, finished: Tensor | None) -> Tensor:
        torch.clamp(tokens, min=0, out=self.tokens)
        if finished is not None:
            self.slots.masked_fill_(finished.all(), -1)
        if self.seen:
            self.windows.note_oldest()
        if self.graph is None and 0 < self.runs <= ATTEMPTS:  # The first step hides the recording.
            with contextlib.suppress(CaptureError):  # The step works without a graph too.
                self.graph = Graph(self.tokens, self.step, allocates=False)
        (self.graph or self.step)()
        self.runs += 1
        return self.logits

    def close(self, steps: int, keep: bool) -> None:
        self.graph = None
        if keep:
            self.windows.give_back(halted=self.runs > steps)
            self.fixed.count(steps)
            for index, chunk in self.chunks.items():
                catch_up(self.fixed.cache.layers[index], chunk, steps)


def _keys(fixed: Fixed, layer: int, name: str) -> Tensor:
    if fixed.keys[layer].window is not None:
        raise UnfusableError("the cache has a sliding window")
    keys: Tensor = getattr(fixed.keys[layer], name)
    return keys.transpose(1, 2)


def _positions(inputs: dict[str, Any]) -> Tensor:
    """Of the next token in each row. Images have three planes, which agree for text."""
    positions: Tensor | None = inputs.get("position_ids")
    if positions is None or positions.is_floating_point():
        raise UnfusableError("position_ids are not given as integers")
    if positions.ndim == 3:
        planes = positions[-3:]
        if not (planes == planes[0]).all():
            raise UnfusableError("the planes of position_ids differ")
        positions = planes[0]
    return positions[:, -1]
