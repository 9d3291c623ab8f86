"""Every module that we serve, and its names."""

from typing import Any

from .._ops import attention, layer, norm, ssd
from . import _conv, _fla, _mamba, _norm, _padding, _rotary, _simple_gla


def _named(*objects: Any) -> dict[str, object]:
    return {each.__name__: each for each in objects}


def _recurrence(module: str, chunk: object, recurrent: object) -> dict[str, dict[str, object]]:
    return {
        module: _named(chunk, recurrent),
        f"{module}.chunk": _named(chunk),
        f"{module}.fused_recurrent": _named(recurrent),
    }


_KDA = _fla.chunk_kda, _fla.fused_recurrent_kda
_GATED = _fla.chunk_gated_delta_rule, _fla.fused_recurrent_gated_delta_rule
_GLA = _simple_gla.chunk_simple_gla, _simple_gla.fused_recurrent_simple_gla
_GATED_NORMS = _norm.FusedRMSNormGated, _norm.FusedRMSNormSwishGate
_GATED_NORM = _named(_norm.rms_norm_gated, *_GATED_NORMS)
_SHORT_CONV = _named(_conv.ShortConvolution, _conv.causal_conv1d, _conv.causal_conv1d_update)
_MASKS = _named(_padding.prepare_lens_from_mask, _padding.prepare_cu_seqlens_from_mask)
_ROWS = _named(_padding.get_unpad_data, _padding.index_first_axis, _fla.pad_input)
_CAUSAL_CONV = _named(_mamba.causal_conv1d_fn, layer.causal_conv1d_update)
_ATTENTION = _named(
    attention.flash_attn_func,
    attention.flash_attn_varlen_func,
    attention.flash_attn_with_kvcache,
    attention.flash_attn_qkvpacked_func,
    attention.flash_attn_kvpacked_func,
    attention.flash_attn_varlen_qkvpacked_func,
    attention.flash_attn_varlen_kvpacked_func,
)

MODULES: dict[str, dict[str, object]] = {
    "fla": {},
    "fla.ops": _named(*_KDA, *_GATED, *_GLA),
    **_recurrence("fla.ops.kda", *_KDA),
    **_recurrence("fla.ops.gated_delta_rule", *_GATED),
    **_recurrence("fla.ops.simple_gla", *_GLA),
    "fla.ops.kda.gate": _named(_fla.fused_kda_gate),
    "fla.ops.utils": _MASKS,
    "fla.ops.utils.index": _MASKS,
    "fla.ops.utils.padding": _ROWS,
    "fla.modules": _named(_conv.ShortConvolution, _norm.RMSNorm, *_GATED_NORMS),
    "fla.modules.convolution": _SHORT_CONV,
    "fla.modules.causal_conv1d": _SHORT_CONV,
    "fla.modules.fused_norm_gate": _GATED_NORM,
    "fla.modules.l2norm": _named(_norm.l2norm),
    "fla.modules.layernorm": _named(_norm.RMSNorm),
    "fla.modules.norm": _named(_norm.RMSNorm, *_GATED_NORMS),
    "fla.modules.norm.fused_norm_gate": _GATED_NORM,
    "fla.modules.norm.l2norm": _named(_norm.l2norm),
    "fla.modules.norm.layernorm": _named(_norm.RMSNorm),
    "fla.layers": {},
    "fla.layers.utils": _ROWS,
    "fla.utils": _named(_padding.tensor_cache),
    "mamba_ssm": {},
    "mamba_ssm.ops": {},
    "mamba_ssm.ops.triton": {},
    "mamba_ssm.ops.triton.ssd_combined": _named(
        ssd.mamba_chunk_scan_combined, _mamba.mamba_split_conv1d_scan_combined
    ),
    "mamba_ssm.ops.triton.selective_state_update": _named(_mamba.selective_state_update),
    "mamba_ssm.ops.triton.layernorm_gated": _named(norm.rmsnorm_fn, _mamba.RMSNorm),
    "causal_conv1d": _CAUSAL_CONV,
    "causal_conv1d.causal_conv1d_interface": _CAUSAL_CONV,
    "causal_conv1d.causal_conv1d_varlen": _named(_conv.causal_conv1d_varlen_states),
    "flash_attn": _ATTENTION,
    "flash_attn.flash_attn_interface": _ATTENTION,
    "flash_attn.bert_padding": _named(
        _padding.index_first_axis, _padding.pad_input, _padding.unpad_input
    ),
    "flash_attn.layers": {},
    "flash_attn.layers.rotary": _named(_rotary.apply_rotary_emb),
}
