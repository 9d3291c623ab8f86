"""The decoder layers in training. The norms' kernels add the residual, and its gradient."""

from typing import Any

import torch
from torch import Tensor, nn

import sennit

from ..._blocks import plain
from .._forward import replacement_of
from ._norm import options_of

_ATTENTION_ONLY = "position_embeddings", "position_ids", "use_cache"


def two_blocks(layer: Any, earlier: Any, /, *args: Any, **keywords: Any) -> Any:
    """A mixer and then an MLP, each after a norm."""
    own = layer._modules  # As attributes, they take several times as long to find.
    mixer = own["linear_attn" if "linear_attn" in own else "self_attn"]
    first, second = own["input_layernorm"], own["post_attention_layernorm"]
    if (norms := _read_norms(layer, args, first, second)) is None or not _is_ours(mixer):
        return earlier(*args, **keywords)
    before_mixer, before_mlp = norms
    h, stream = sennit.rms_norm(*args, **before_mixer)
    h, stream = sennit.rms_norm(stream, residual=_mix(mixer, h, keywords), **before_mlp)
    return stream + _first(own["mlp"](h))


def one_block(layer: Any, earlier: Any, /, *args: Any, **keywords: Any) -> Any:
    """Nemotron-H's, whose mixer may be an MLP."""
    mixer, mixes = layer.mixer, layer.block_type in ("linear_attention", "full_attention")
    if (norms := _read_norms(layer, args, layer.norm)) is None or not _is_ours(mixer):
        return earlier(*args, **keywords)
    h, stream = sennit.rms_norm(*args, **norms[0])
    return stream + (_mix(mixer, h, keywords) if mixes else mixer(h))


def _read_norms(layer: Any, args: tuple[Any, ...], *norms: Any) -> list[dict[str, Any]] | None:
    """None unless the only argument by position wants a gradient, and no norm must be called."""
    if len(args) != 1 or not (torch.is_grad_enabled() and plain.runs_eagerly(x := args[0])):
        return None
    if getattr(layer, "gradient_checkpointing", False):  # That may be in the class's forward.
        return None
    found = []
    for norm in norms:
        options = options_of(norm)
        if options is None or not x.requires_grad:
            return None
        if (weight := plain.parameter(norm, "weight")).dtype != x.dtype:
            return None
        found.append({"weight": weight, "prenorm": True, **options})
    return found


def _is_ours(mixer: nn.Module) -> bool:
    """Ours takes the layer's keywords as they are, and no hook sees the difference."""
    found = replacement_of(mixer)
    return found is not None and found.applies(mixer) and not plain.has_hooks(mixer)


def _mix(mixer: Any, h: Tensor, keywords: dict[str, Any]) -> Tensor:
    if "is_causal" not in vars(mixer):
        keywords = {name: x for name, x in keywords.items() if name not in _ATTENTION_ONLY}
    return _first(mixer(hidden_states=h, **keywords))


def _first(output: Any) -> Tensor:
    return output[0] if isinstance(output, tuple) else output  # type: ignore[no-any-return]
