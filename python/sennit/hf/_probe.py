"""Runs each kind of mixer on a few zeros, so that the library itself says what it can serve."""

import os
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import sennit

from ._parts import Parts, refusal

_TOKENS = 2

Zeros = Callable[..., Tensor]


def slow_mixers(parts: Parts) -> list[str]:
    """Why mixers on a GPU will leave the tuned route. Raises if one cannot run at all."""
    reasons = []
    for kind, layer, probe in _probes(parts):
        device, dtype = _placement(layer)
        try:
            with torch.no_grad(), warnings.catch_warnings(), sennit.trace() as calls:
                warnings.filterwarnings("ignore", "sennit runs")
                probe(layer, partial(torch.zeros, 1, _TOKENS, device=device, dtype=dtype))
        except (NotImplementedError, ValueError) as error:
            raise refusal(parts.top, f"in its {kind}, {error}") from error
        reasons += [f"{call.op}: {call.reason}" for call in calls if call.route == "portable"]
    return [] if os.environ.get("SENNIT_ROUTE") else list(dict.fromkeys(reasons))


def _probes(parts: Parts) -> Iterator[tuple[str, nn.Module, Callable[[Any, Zeros], Any]]]:
    if parts.family is not None:
        mixer = parts.family.mixer
        for layer in parts.mixers:
            yield "convolution", layer, partial(_convolve, mixer.conv)
            if mixer.probe is not None:
                yield "scan", layer, mixer.probe
    for layer in parts.attentions:
        yield "attention", layer, _attend


def _placement(layer: nn.Module) -> tuple[torch.device, torch.dtype]:
    """Those of its largest float weight: small ones are often fp32, and quantised ones integers."""
    floats = [p for p in layer.parameters() if p.is_floating_point() and p.element_size() > 1]
    weight = max(floats, key=torch.Tensor.numel, default=torch.empty(0))
    device = weight.device if weight.is_cuda else torch.device("cpu")
    autocast = torch.is_autocast_enabled(device.type)
    return device, torch.get_autocast_dtype(device.type) if autocast else weight.dtype


def _convolve(name: str, mixer: Any, zeros: Zeros) -> Any:
    conv, x = getattr(mixer, name), zeros(8)
    weight = x.new_zeros(8, getattr(conv, "base_layer", conv).kernel_size[0])
    return sennit.causal_conv1d_fn(x.mT, weight, activation=getattr(mixer, "activation", None))


def _attend(layer: Any, zeros: Zeros) -> None:
    names = "qk_head_dim", "head_dim", "head_size"
    if size := next((getattr(layer, name) for name in names if hasattr(layer, name)), None):
        k, v = zeros(1, size), zeros(1, getattr(layer, "v_head_dim", size))
        sennit.flash_attn_func(k, k, v, causal=True)
