"""A small checkpoint of each family, as transformers writes it."""

import copy
import functools
import tempfile
from pathlib import Path

import torch
import transformers

from models.cases import SMALL_HEADS, VISION

COMMON = {
    "vocab_size": 301,
    "hidden_size": 48,
    "intermediate_size": 40,
    "num_attention_heads": 4,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": 300,
}
DENSE = COMMON | {"num_hidden_layers": 2, "num_key_value_heads": 2, "rms_norm_eps": 1e-2}
DENSE |= {"head_dim": 16, "rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}
SPARSE = SMALL_HEADS | {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
SPARSE |= {"shared_expert_intermediate_size": 16}
SIGMOID = {"n_group": 4, "topk_group": 2, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
NEMOTRON = COMMON | SIGMOID
NEMOTRON |= {
    "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp", "linear_attention"],
    "num_key_value_heads": 2,
    "head_dim": 16,
    "mamba_num_heads": 6,
    "mamba_head_dim": 8,
    "ssm_state_size": 16,
    "n_groups": 2,
    "conv_kernel": 3,
    "chunk_size": 16,
    "time_step_min": 1e-9,  # transformers 5.17 clamps a prompt's steps to it
    "layer_norm_epsilon": 1e-2,
    "n_routed_experts": 8,
    "moe_shared_expert_intermediate_size": 16,
    "routed_scaling_factor": 1.5,
}
KIMI = COMMON | SIGMOID
KIMI |= {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_key_value_heads": 4,
    "kv_lora_rank": 40,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 24,
    "linear_num_heads": 3,
    "linear_head_dim": 16,
    "linear_conv_kernel_dim": 3,
    "rms_norm_eps": 1e-2,
    "num_local_experts": 8,
    "n_shared_experts": 2,
}

# A model type and its config. Together they set every flag both ways.
FAMILIES = {
    "llama": ("llama", DENSE),
    "llama, biases": ("llama", DENSE | {"attention_bias": True, "mlp_bias": True}),
    "qwen3": ("qwen3", DENSE | {"tie_word_embeddings": True}),
    "qwen3_5, biases": ("qwen3_5_text", SMALL_HEADS | {"attention_bias": True}),
    "qwen3_5_moe": ("qwen3_5_moe_text", SPARSE),
    "qwen3_5_moe, multimodal": ("qwen3_5_moe", {"text_config": SPARSE, "vision_config": VISION}),
    "qwen3_next": (
        "qwen3_next",
        SPARSE | {"norm_topk_prob": False, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    ),
    "nemotron_h": ("nemotron_h", NEMOTRON),
    "nemotron_h, latent": (
        "nemotron_h",
        NEMOTRON
        | {"moe_latent_size": 32, "norm_topk_prob": False, "n_group": 1, "topk_group": 1}
        | {"mlp_bias": True, "use_bias": True, "use_conv_bias": False},
    ),
    "kimi_linear": ("kimi_linear", KIMI),
    "kimi_linear, latent queries": (
        "kimi_linear",
        KIMI | {"q_lora_rank": 24, "attention_bias": True, "norm_topk_prob": False},
    ),
}
PLAIN = [name for name in FAMILIES if "," not in name]

_ROOT = tempfile.TemporaryDirectory(prefix="sennit-families-")


def _randomize(model):
    """No value is neutral, and matrices are exact in bf16."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.state_dict().items():
        noise = torch.randn(weight.shape, generator=generator)
        if name.endswith("A_log"):
            weight.copy_(torch.linspace(-4, 0, weight.numel()).view_as(weight))
        elif weight.dim() > 1:
            weight.copy_((noise * weight.shape[-1] ** -0.5).bfloat16())
        else:
            weight.add_(0.3 * noise if "norm" in name else 0.3 * noise - weight)


@functools.cache
def family(name):
    """A folder that nobody may change, and transformers' model."""
    model_type, sizes = FAMILIES[name]
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(sizes))
    kind = "ImageTextToText" if "text_config" in sizes else "CausalLM"
    model = getattr(transformers, f"AutoModelFor{kind}").from_config(config)
    model.set_attn_implementation("eager")
    _randomize(model)
    model.save_pretrained(Path(_ROOT.name, name))
    return Path(_ROOT.name, name), model.eval().requires_grad_(False)
