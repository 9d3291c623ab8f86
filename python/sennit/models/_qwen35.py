"""A dense Qwen3.5 model, whose layers can also run one by one."""

import torch

from ._ids import to_count
from ._model import Model


class Qwen35(Model):
    """A `Model` that also gives its layers, and refuses every other family."""

    _WITH_LAYERS = True

    def layer(self, index: int, capacity: int = 4096) -> "Layer":
        """One decoder layer, with an empty cache of its own for `capacity` tokens."""
        return Layer(self, index, capacity)


class Layer:
    """One decoder layer, from `Qwen35.layer`. Each call continues the text of the calls before.

    `cache` holds "keys" and "values" of which `length` rows are filled, or "state" and "conv".
    """

    def __init__(self, model: Qwen35, index: int, capacity: int) -> None:
        self.model, self.index, self.length = model, to_count("index", index), 0
        specs = model._model.cache_specs(index, to_count("capacity", capacity))
        self.cache = {
            name: torch.zeros(shape, dtype=getattr(torch, dtype), device=model.device)
            for name, dtype, shape in specs
        }
        self.type = model.config.layer_types[index]

    def __call__(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        """Runs x, [T, hidden_size], and returns the scratch buffers. The last, "x_out", is the
        layer's output."""
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"x has type {type(x).__name__}: expected a torch tensor")
        if x.requires_grad and torch.is_grad_enabled():
            raise NotImplementedError("x requires a gradient, but a model's layer has no backward")
        cache = tuple(self.cache.values())
        buffers = self.model._model.run_layer(self.index, x.contiguous(), cache, self.length)
        self.length += len(x)
        return buffers
