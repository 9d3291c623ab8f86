"""Runs each kind of mixer on a few zeros, so that the library itself says what it can serve."""

import os
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from .. import flash_attn_func, trace
from . import _mixers
from ._families import Parts, refusal

_TOKENS = 2

# A kind of mixer, its sizes, and the device and dtype of its activations.
_Probe = tuple[str, tuple[Any, ...], torch.device, torch.dtype]


def slow_mixers(parts: Parts) -> list[str]:
    """Why mixers on a GPU will leave the tuned route. Raises if one cannot run at all."""
    reasons = []
    for probe in dict.fromkeys(_probes(parts)):
        try:
            with torch.no_grad(), warnings.catch_warnings(), trace() as calls:
                warnings.filterwarnings("ignore", "sennit runs")
                _run(*probe)
        except (NotImplementedError, ValueError) as error:
            raise refusal(parts.top, f"in its {probe[0]}, {error}") from error
        reasons += [f"{call.op}: {call.reason}" for call in calls if call.route == "portable"]
    return [] if os.environ.get("SENNIT_ROUTE") else list(dict.fromkeys(reasons))


def _probes(parts: Parts) -> Iterator[_Probe]:
    rule = parts.family and parts.family.rule
    for mixer in parts.mixers:
        where = _placement(mixer)
        yield "convolution", (mixer.conv_kernel_size, mixer.activation), *where
        if rule == "gdn":
            yield "gated delta rule", (mixer.head_k_dim, mixer.head_v_dim), *where
        elif rule == "kda":
            yield "KDA", (mixer.head_dim, mixer.head_dim), *where
        else:
            yield "Mamba-2 scan", (mixer.head_dim, mixer.ssm_state_size), *where
    for layer in parts.attentions:
        names = "qk_head_dim", "head_dim", "head_size"
        if size := next((getattr(layer, name) for name in names if hasattr(layer, name)), None):
            yield "attention", (size, getattr(layer, "v_head_dim", size)), *_placement(layer)


def _placement(layer: nn.Module) -> tuple[torch.device, torch.dtype]:
    """Those of its largest float weight: small ones are often fp32, and quantised ones integers."""
    floats = [p for p in layer.parameters() if p.is_floating_point() and p.element_size() > 1]
    weight = max(floats, key=torch.Tensor.numel, default=torch.empty(0))
    device = weight.device if weight.is_cuda else torch.device("cpu")
    autocast = torch.is_autocast_enabled(device.type)
    return device, torch.get_autocast_dtype(device.type) if autocast else weight.dtype


def _run(kind: str, sizes: tuple[Any, ...], device: torch.device, dtype: torch.dtype) -> None:
    zeros = partial(torch.zeros, device=device, dtype=dtype)
    if kind == "convolution":
        _mixers.convolve(zeros(1, _TOKENS, 8).mT, zeros(8, sizes[0]), activation=sizes[1])
        return
    first, second = (zeros(1, _TOKENS, 1, size) for size in sizes)
    each_head = zeros(1, _TOKENS, 1)
    if kind == "gated delta rule":
        _mixers.gdn_scan(first, first, second, each_head.float(), each_head)
    elif kind == "KDA":
        _mixers.kda_scan(first, first, second, first.float(), each_head)
    elif kind == "Mamba-2 scan":
        _mixers.ssd_scan(first, each_head, zeros(1).float(), second, second, _TOKENS)
    else:
        flash_attn_func(first, first, second, causal=True)
