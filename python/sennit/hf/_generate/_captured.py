"""The captured tier: the model's own forward, replayed on fixed buffers."""

from typing import Any

import torch
from torch import Tensor

from .. import _cache
from .._cache.fixed import Fixed
from .._mask import Carrier
from .._parts import Parts
from ._graph import CaptureError, Graph


class Captured:
    """`inputs` are those of the plain loop's next forward."""

    halts = False

    def __init__(self, model: Any, parts: Parts, fixed: Fixed, inputs: dict[str, Any]) -> None:
        if parts.attentions and inputs.get("position_ids") is None:
            raise CaptureError("the model takes no position_ids")
        if "cache_position" in inputs:
            raise CaptureError("the model takes cache_position")
        self.tokens = tokens = inputs["input_ids"].clone()
        length = torch.full((), fixed.length, device=tokens.device)
        counters = [length]
        inputs = inputs | {"input_ids": tokens, "attention_mask": None, "return_dict": True}
        if inputs.get("position_ids") is not None:
            counters.append(inputs["position_ids"].clone())
            inputs["position_ids"] = counters[1]
        if parts.attentions:
            shape = len(tokens), 1, 1, fixed.length + fixed.room
            inputs["attention_mask"] = Carrier(None, shape, fixed.pads)
        keyword = next(name for name in _cache.KEYWORDS if name in inputs)
        logits: list[Tensor] = []

        def step() -> None:
            logits[:] = [model(**inputs | {keyword: fixed.stand_in(length)}).logits[:, -1]]
            for counter in counters:
                counter.add_(1)

        self.logits, self.graph = logits, Graph(tokens, step, allocates=True)

    def __call__(self, tokens: Tensor, finished: Tensor | None) -> Tensor:
        self.tokens.copy_(tokens.clamp(min=0)[:, None])
        self.graph()
        return self.logits[0]

    def close(self, steps: int, keep: bool) -> None:
        self.logits.clear()
        self.graph.close()
