"""A stack of all four layers, with real head sizes on a GPU and small ones on the CPU."""

import torch
from torch import nn

from sennit import layers

HIDDEN = 64


def make_layer(kind, device="cpu", **options):
    """On a GPU it is bf16, and has the sizes that the tuned kernels take."""
    tuned = device == "cuda"
    size, options["device"] = 128 if tuned else 16, device
    options["dtype"] = torch.bfloat16 if tuned else torch.float32
    if kind is layers.Mamba2:
        return kind(HIDDEN, 4, size // 2, state_size=size, num_groups=2, **options)
    if kind is layers.GatedAttention:
        return kind(HIDDEN, 4, size, num_kv_heads=2, deterministic=True, **options)
    return kind(HIDDEN, 2, size, **{"num_v_heads": 4} | options)


KINDS = (layers.KDA, layers.GatedDeltaRule, layers.Mamba2, layers.GatedAttention)


def tokens(batch, length, device="cpu"):
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    return torch.randn(batch, length, HIDDEN).to(device, dtype)


class Hybrid(nn.Module):
    def __init__(self, device="cpu"):
        super().__init__()
        torch.manual_seed(0)
        self.mixers = nn.ModuleList(make_layer(kind, device) for kind in KINDS)

    def new_caches(self, batch, max_length):
        return [mixer.new_cache(batch, max_length) for mixer in self.mixers]

    def forward(self, x, cu_seqlens=None, caches=(None,) * 4, cp_context=None):
        for mixer, cache in zip(self.mixers, caches, strict=True):
            x = x + mixer(x, cu_seqlens, cache=cache, cp_context=cp_context)
        return x


def step(call, module, x, *arguments):
    """The output, and the gradients of x and of every parameter, by name."""
    leaves = {"x": x.detach().requires_grad_(), **dict(module.named_parameters())}
    out = call(leaves["x"], *arguments)
    weights = torch.arange(HIDDEN, device=x.device).cos()
    gradients = torch.autograd.grad((out * weights).square().sum(), list(leaves.values()))
    return {"out": out.detach(), **dict(zip(leaves, gradients, strict=True))}
