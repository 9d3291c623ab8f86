"""Fast kernels for the sequence mixers of hybrid language models."""

import importlib as _importlib
import typing as _typing

from . import kda_training, serving, ssd_chunk_state
from ._blocks.head import linear_cross_entropy, linear_log_probs
from ._blocks.mlp import mlp
from ._core.mode import batch_invariant
from ._core.trace import trace
from ._native import VERSION as __version__
from ._native import Tensor, synchronize
from ._ops.activation import sigmoidglu, sqrelu, swiglu
from ._ops.attention import (
    FlashAttention,
    FlashAttentionGrads,
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)
from ._ops.delta_rule import (
    chunk_gated_delta_rule,
    chunk_kda,
    fused_recurrent_gated_delta_rule,
    fused_recurrent_kda,
)
from ._ops.experts import moe_experts, moe_routing
from ._ops.head import cross_entropy, selective_log_softmax
from ._ops.layer import causal_conv1d_fn, causal_conv1d_update
from ._ops.norm import rms_norm, rms_norm_gated, rmsnorm_fn
from ._ops.rotary import apply_rotary_pos_emb
from ._ops.sample import sample
from ._ops.ssd import (
    mamba_chunk_scan_combined,
    mamba_chunk_scan_combined_varlen,
    selective_state_update,
)

__all__ = [
    "FlashAttention",
    "FlashAttentionGrads",
    "Tensor",
    "__version__",
    "apply_rotary_pos_emb",
    "batch_invariant",
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "chunk_gated_delta_rule",
    "chunk_kda",
    "cross_entropy",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_kda",
    "kda_training",
    "linear_cross_entropy",
    "linear_log_probs",
    "mamba_chunk_scan_combined",
    "mamba_chunk_scan_combined_varlen",
    "mlp",
    "moe_experts",
    "moe_routing",
    "rms_norm",
    "rms_norm_gated",
    "rmsnorm_fn",
    "sample",
    "selective_log_softmax",
    "selective_state_update",
    "serving",
    "sigmoidglu",
    "sqrelu",
    "ssd_chunk_state",
    "swiglu",
    "synchronize",
    "trace",
]

# These import torch or more, so each waits until it is first named.
_LAZY_MODULES = ("distributed", "dropin", "hf", "layers", "models", "operators")

if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _LAZY_MODULES:
            return _importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
