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

        self.signature = None
        if block is not None and tokens.is_cuda:
            self.signature = Signature(tokens.device, model, inputs, counters, block.contents)
            if (found := _kept.take(self.signature)) is not None:
                self.graph, self.logits = found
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

    def __call__(self, tokens: Tensor, finished: Tensor | None) -> Tensor:
        self.tokens.copy_(tokens.clamp(min=0)[:, None])
        self.graph()
        return self.logits[0]

    def close(self, steps: int, keep: bool) -> None:
        if keep and self.block is not None:
            self.block.give_back()
        if self.signature is None:
            self.logits.clear()
            self.graph.close()
        else:
            _kept.keep(self.signature, self.graph, self.logits)
