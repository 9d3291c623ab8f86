"""Softmax attention: its inputs, and how sennit and torch's back ends are called."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

import sennit

from .implementations import Builder, Implementation, ours
from .reference import blocked_attention
from .workloads import Call, Case, Random, Tensors

PAGE_SIZE = 256


@dataclass(frozen=True)
class Attention(Case):
    """k and v need a whole group of query heads to be checked."""

    key_heads: int = 8
    size: int = 128
    value_size: int | None = None  # if not `size`
    causal: bool = True

    limits: ClassVar[Mapping[str, float]] = dict.fromkeys(("o", "dq", "dk", "dv"), 6e-3)

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("o",)

    @property
    def checked(self) -> tuple[int, int]:
        return 1, self.key_heads

    @property
    def has_floor(self) -> bool:
        return False

    @property
    def flops(self) -> tuple[int, int] | None:
        """Two products forward and five more backward, of which a causal mask leaves half."""
        pairs = self.batch * self.heads * sum((span.stop - span.start) ** 2 for span in self.spans)
        each = pairs if self.causal else 2 * pairs
        d, dv = self.size, self.value_size or self.size
        return each * (d + dv), each * (4 * d + 3 * dv)

    def inputs(self, random: Random) -> Tensors:
        rows = self.batch, self.tokens
        return {
            "q": random.normal(*rows, self.heads, self.size),
            "k": random.normal(*rows, self.key_heads, self.size),
            "v": random.normal(*rows, self.key_heads, self.value_size or self.size),
        }

    def output_gradients(self, random: Random) -> Sequence[Tensor]:
        return (random.normal(self.batch, self.tokens, self.heads, self.value_size or self.size),)

    def reference(self, x: Tensors) -> Sequence[Tensor]:
        parts = [
            blocked_attention(x["q"][:, s], x["k"][:, s, 0], x["v"][:, s, 0], causal=self.causal)
            for s in self.spans
        ]
        return (torch.cat(parts, 1),)


@dataclass(frozen=True)
class Step(Attention):
    """One token, whose key and value go to the last slot of a cache of `keys` slots."""

    keys: int = 8192

    @property
    def has_floor(self) -> bool:
        return True

    def inputs(self, random: Random) -> Tensors:
        x = super().inputs(random)
        slots = self.batch, self.keys, self.key_heads
        return x | {f"{name}_cache": random.normal(*slots, x[name].shape[-1]) for name in "kv"}

    def output_gradients(self, random: Random) -> Sequence[Tensor]:
        return ()

    def reference(self, x: Tensors) -> Sequence[Tensor]:
        k, v = (torch.cat([x[f"{name}_cache"][:, :-1], x[name]], 1)[:, :, 0] for name in "kv")
        return (blocked_attention(x["q"], k, v, causal=False),)


def _sennit(case: Attention, device: str, *, deterministic: bool = False) -> Call:
    options: dict[str, Any] = {"causal": case.causal, "deterministic": deterministic}
    if case.lengths is None:
        return lambda x: (sennit.flash_attn_func(x["q"], x["k"], x["v"], **options),)
    offsets = torch.tensor(case.offsets, dtype=torch.int32, device=device)
    longest = max(case.lengths)

    def call(x: Tensors) -> Sequence[Tensor]:
        # Indexing in place of `squeeze` would add a copy to each gradient.
        q, k, v = (x[name].squeeze(0) for name in "qkv")
        o = sennit.flash_attn_varlen_func(q, k, v, offsets, offsets, longest, longest, **options)
        return (o.unsqueeze(0),)

    return call


def _sennit_step(case: Step, device: str, *, paged: bool = False) -> Call:
    filled = torch.full((case.batch,), case.keys - 1, dtype=torch.int32, device=device)
    table = None
    if paged:
        pages = torch.arange(case.batch * case.keys // PAGE_SIZE, dtype=torch.int32, device=device)
        table = pages.view(case.batch, -1)

    def call(x: Tensors) -> Sequence[Tensor]:
        keys, values = (
            cache.view(-1, PAGE_SIZE, *cache.shape[2:]) if paged else cache
            for cache in (x["k_cache"], x["v_cache"])
        )
        o = sennit.flash_attn_with_kvcache(
            x["q"], keys, values, x["k"], x["v"], cache_seqlens=filled, block_table=table
        )
        return (o,)

    return call


def _torch(backend: SDPBackend) -> Builder:
    def build(case: Attention, device: str) -> Call:
        # The flash back end needs one size for q, k and v, so its users pad v.
        padding = case.size - (case.value_size or case.size)
        padding *= backend == SDPBackend.FLASH_ATTENTION

        def call(x: Tensors) -> Sequence[Tensor]:
            values = pad(x["v"], (0, padding)) if padding else x["v"]
            q, k, v = (each.transpose(1, 2) for each in (x["q"], x["k"], values))
            with sdpa_kernel(backend):
                o = scaled_dot_product_attention(
                    q, k, v, is_causal=case.causal, enable_gqa=case.heads != case.key_heads
                ).transpose(1, 2)
            return (o[..., :-padding] if padding else o,)

        return call

    return build


SENNIT = ours(_sennit)
SENNIT_DETERMINISTIC = ours(partial(_sennit, deterministic=True))
CUDNN = Implementation("torch-cudnn", "torch", "torch", _torch(SDPBackend.CUDNN_ATTENTION))
FLASH = Implementation("torch-flash", "torch", "torch", _torch(SDPBackend.FLASH_ATTENTION))
DECODERS = ours(_sennit_step), ours(partial(_sennit_step, paged=True), "sennit-paged")
