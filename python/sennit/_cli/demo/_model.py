"""A byte-level language model whose mixers are those of `sennit.layers`."""

from collections.abc import Callable, Sequence
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from sennit import layers, swiglu

VOCABULARY = 256

# From the width, the heads, their size and the length of a training window.
MIXERS: dict[str, Callable[[int, int, int, int], layers.Mixer[Any]]] = {
    "kda": lambda width, heads, size, _: layers.KDA(width, heads, size),
    "gdn": lambda width, heads, size, _: layers.GatedDeltaRule(width, heads, size),
    "mamba2": lambda width, heads, size, _: layers.Mamba2(
        width, 2 * heads, size // 2, state_size=size
    ),
    # The window lets a sample grow longer than anything that was trained on.
    "attention": lambda width, heads, size, length: layers.GatedAttention(
        width, heads, size, rotary_dim=size // 2, window=length, deterministic=True
    ),
}


def _normalize(x: Tensor) -> Tensor:
    return functional.rms_norm(x, [x.shape[-1]], eps=1e-5)


class Block(nn.Module):
    """A mixer and a gated feed-forward layer, each added to the residual stream."""

    def __init__(self, mixer: layers.Mixer[Any]) -> None:
        super().__init__()
        self.mixer, width = mixer, mixer.hidden_size
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(2 * width, width, bias=False)

    def forward(self, x: Tensor, cache: layers.Cache | None) -> Tensor:
        x = x + self.mixer(_normalize(x), cache=cache)
        gate, value = self.up(_normalize(x)).chunk(2, dim=-1)
        out: Tensor = x + self.down(swiglu(gate, value))
        return out


class Model(nn.Module):
    """Maps bytes to the next bytes' logits. `mixer` is a key of MIXERS, or "hybrid" for all."""

    def __init__(self, mixer: str, depth: int, heads: int, head_size: int, length: int) -> None:
        super().__init__()
        width = heads * head_size
        self.kinds = list(islice(cycle(MIXERS if mixer == "hybrid" else [mixer]), depth))
        self.embed = nn.Embedding(VOCABULARY, width)
        self._mixers = [MIXERS[kind](width, heads, head_size, length) for kind in self.kinds]
        self.blocks = nn.ModuleList(map(Block, self._mixers))
        self.unembed = nn.Linear(width, VOCABULARY)

    def new_caches(self, max_length: int) -> list[layers.Cache]:
        """For one text."""
        with self._autocast():
            return [mixer.new_cache(1, max_length) for mixer in self._mixers]

    def forward(self, tokens: Tensor, caches: Sequence[layers.Cache] | None = None) -> Tensor:
        with self._autocast():
            x = self.embed(tokens.long())
            for layer, block in enumerate(self.blocks):
                x = block(x, None if caches is None else caches[layer])
            logits: Tensor = self.unembed(_normalize(x))
        return logits.float()

    def _autocast(self) -> torch.autocast:
        return torch.autocast("cuda", torch.bfloat16, enabled=self.embed.weight.is_cuda)
