"""Our forwards for the layers, their parts and the head, in the families that are fused whole."""

import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

from .._forward import Forward
from . import _attention, _experts, _layer, _mlp, _norm, _rotary
from ._attention import rotates_otherwise
from ._head import has_usual_loss, head, loss_function, with_lazy_logits

__all__ = [
    "FUSED",
    "forwards",
    "fused_family",
    "has_usual_loss",
    "head",
    "loss_function",
    "rotates_otherwise",
    "with_lazy_logits",
]

_QWEN: dict[str, Forward] = {
    "RMSNorm": _norm.zero_centered,
    "MLP": _mlp.gated,
    "Attention": _attention.gated,
    "DecoderLayer": _layer.two_blocks,
    "RotaryEmbedding": _rotary.tables,
    "TextRotaryEmbedding": _rotary.tables,
}
_SPARSE_QWEN = _QWEN | {
    "TopKRouter": _experts.softmax_router,
    "SparseMoeBlock": _experts.gated_block,
}
_LLAMA: dict[str, Forward] = {
    "RMSNorm": _norm.scaled,
    "MLP": _mlp.gated,
    "Attention": _attention.ungated,
    "DecoderLayer": _layer.two_blocks,
    "RotaryEmbedding": _rotary.tables,
}
_SIGMOID = _LLAMA | {"TopkRouter": _experts.sigmoid_router}
_NEMOTRON = _SIGMOID | {
    "MLP": _mlp.ungated,
    "MoE": _experts.latent_block,
    "Block": _layer.one_block,
}

# For each family the start of its classes' names, and our forward for each ending.
FUSED: dict[str, tuple[str, dict[str, Forward]]] = {
    "qwen3_5": ("Qwen3_5", _QWEN),
    "qwen3_5_moe": ("Qwen3_5Moe", _SPARSE_QWEN),
    "qwen3_next": ("Qwen3Next", _SPARSE_QWEN),
    "kimi_linear": ("KimiLinear", _SIGMOID | {"Attention": _attention.latent}),
    "nemotron_h": ("NemotronH", _NEMOTRON),
    "llama": ("Llama", _LLAMA),
    "qwen3": ("Qwen3", _LLAMA),
}


def fused_family(backbone: nn.Module) -> str | None:
    homes = {kind.__module__ for kind in type(backbone).__mro__}
    return next((name for name in FUSED if _home(name) in homes), None)


def forwards(backbone: nn.Module, family: str) -> Iterator[tuple[nn.Module, Forward]]:
    prefix, endings = FUSED[family]
    home: Any = sys.modules[_home(family)]
    kinds = {getattr(home, prefix + ending, ()): forward for ending, forward in endings.items()}
    for module in backbone.modules():
        yield from ((module, ours) for kind, ours in kinds.items() if isinstance(module, kind))


def _home(family: str) -> str:
    return f"transformers.models.{family}.modeling_{family}"
