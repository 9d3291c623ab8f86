"""The captured tier: the model's own forward, replayed on fixed buffers."""

from typing import Any

import torch
from torch import Tensor

from .. import _cache
from .._cache.block import Block
from .._cache.fixed import Fixed
from .._mask import Carrier
from .._parts import Parts
from . import _kept
from ._graph import CaptureError, Graph
from ._signature import Signature


class Captured:
    """`inputs` are those of the plain loop's next forward."""

    halts = False
    graph: Graph
    logits: list[Tensor]

    def __init__(self, model: Any, parts: Parts, fixed: Fixed, inputs: dict[str, Any]) -> None:
        if parts.attentions and inputs.get("position_ids") is None:
            raise CaptureError("the model takes no position_ids")
        if "cache_position" in inputs:
            raise CaptureError("the model takes cache_position")
        tokens = inputs["input_ids"]
        moving = [tokens, torch.full((), fixed.length, device=tokens.device)]
        moving += [inputs["position_ids"]] if inputs.get("position_ids") is not None else []
        self.block = block = Block.of(fixed, moving)
        self.tokens, *counters = block.tensors if block else map(torch.clone, moving)
        keyword = next(name for name in _cache.KEYWORDS if name in inputs)
        inputs = inputs | {"input_ids": self.tokens, "attention_mask": None, keyword: None}
        inputs |= {"position_ids": counters[1]} if counters[1:] else {}

        self.kept: _kept.Recording | None = None
        self.is_ahead, signatures = False, None
        if block is not None and tokens.is_cuda:
            call = Signature(tokens.device, id(model), inputs, counters, block.contents)
            signatures = call, self._find(call, model, block)
        if self.kept is not None:
            self.graph, self.logits = self.kept.graph, self.kept.logits
            return
        fixed = block.for_recording() if block else fixed
        if parts.attentions:
            shape = len(tokens), 1, 1, fixed.length + fixed.room
            inputs["attention_mask"] = Carrier(None, shape, fixed.pads)
        logits: list[Tensor] = []

        def step() -> None:
            cache = fixed.stand_in(counters[0])
            logits[:] = [model(**inputs | {keyword: cache, "return_dict": True}).logits[:, -1]]
            for counter in counters:
                counter.add_(1)

        self.logits, self.graph = logits, Graph(tokens, step, allocates=True)
        if signatures is not None:
            call, now = (each.let_go() for each in signatures)
            self.kept = _kept.Recording(call, now, self.graph, logits)

    def _find(self, call: Signature, model: Any, block: Block) -> Signature:
        """Looks for a kept graph, and returns the model's signature.

        That takes about as long as a step. So the likeliest graph takes the first step meanwhile,
        which changes only the block.
        """
        if (guess := _kept.take(call, Signature.is_readable)) is not None:
            guess.graph()
        now = Signature(call.device, model)
        if guess is not None and guess.model.still_is(now):
            self.kept, self.is_ahead = guess, True
            return now
        if guess is not None:
            block.fill()
            _kept.keep(guess)
        self.kept = _kept.take(call, lambda known: known.still_is(now))
        return now

    def __call__(self, tokens: Tensor, finished: Tensor | None) -> Tensor:
        if not self.is_ahead:
            self.tokens.copy_(tokens.clamp(min=0)[:, None])
            self.graph()
        self.is_ahead = False
        return self.logits[0]

    def close(self, steps: int, keep: bool) -> None:
        if keep and self.block is not None and not self.is_ahead:
            self.block.give_back()
        if self.kept is None:
            self.logits.clear()
            self.graph.close()
        else:
            _kept.keep(self.kept)
