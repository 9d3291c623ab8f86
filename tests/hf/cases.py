"""Tiny transformers models of every family, whose linear heads have real sizes."""

import contextlib
import copy
import functools
import importlib.util

import pytest
import tokenizers
import torch
import transformers

import sennit.hf
from sennit._cli.bench.training import on_path
from sennit.hf._cache import keyword_of, returned_cache
from sennit.hf._families import FAMILIES
from support.checks import assert_within, offsets

VOCABULARY = 128

_COMMON = {"vocab_size": VOCABULARY, "hidden_size": 64, "initializer_range": 0.1}
_COMMON |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_ATT = {"num_hidden_layers": 2, "intermediate_size": 96}
_ATT |= {"num_attention_heads": 2, "num_key_value_heads": 1}
_HYBRID = _ATT | {"layer_types": ["linear_attention", "full_attention"]}
_GDN = _HYBRID | {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
_KDA = _HYBRID | {"num_key_value_heads": 2, "linear_num_heads": 2, "kv_lora_rank": 32}
_KDA |= {"mlp_layer_types": ["dense", "dense"]}
_SSD = {"mamba_n_heads": 2, "mamba_d_head": 64, "mamba_d_state": 128, "mamba_chunk_size": 16}
_GPT2 = {"n_layer": 2, "n_head": 1, "attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
_EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SHARED = _EXPERTS | {"shared_expert_intermediate_size": 32}
_WINDOW = {"sliding_window": 7}
_LFM2 = _ATT | {"layer_types": ["conv", "full_attention"], "num_attention_heads": 1}
_QWEN4 = _GDN | {"hc_count": 2, "hc_lowrank": 8, "indexer_n_heads": 2, "indexer_kv_heads": 1}
_QWEN4 |= {"indexer_head_dim": 256, "indexer_budget": 512, "indexer_compress_ratio": 4}
_N_GRAMS = _SHARED | {"ple_layer_ids": [1], "ple_embed_dim": 32, "heads_per_ngram": 2}
_N_GRAMS |= {"ngram_vocab_size_base": 128}

_GATED = "chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"
_KIMI = "chunk_kda", "fused_recurrent_kda"
_MAMBA = "mamba_chunk_scan_combined", "selective_state_update"

# A name's config class, its arguments, and our functions for its scan and its decode step.
MODELS = {
    "qwen3_5": ("Qwen3_5TextConfig", _GDN, _GATED),
    "qwen3_5_moe": ("Qwen3_5MoeTextConfig", _GDN | _SHARED, _GATED),
    "qwen3_next": ("Qwen3NextConfig", _GDN | {"mlp_only_layers": [0, 1]}, _GATED),
    "olmo_hybrid": (
        "OlmoHybridConfig",
        _GDN | {"linear_key_head_dim": 96, "linear_value_head_dim": 192},
        _GATED,
    ),
    "qwen4": ("Qwen4TextConfig", _QWEN4, _GATED),
    "qwen4_moe": ("Qwen4MoeTextConfig", _QWEN4 | _N_GRAMS, _GATED),
    "qwen4_exp": (
        "Qwen4ExpTextConfig",
        _QWEN4 | _N_GRAMS | {"output_gate_type": "sigmoid"},
        _GATED,
    ),
    "lara_mini": (
        "LaraMiniConfig",
        _GDN | _SHARED | {"layer_types": ["linear_attention", "sliding_attention"], **_WINDOW},
        _GATED,
    ),
    "kimi_linear": ("KimiLinearConfig", _KDA, _KIMI),
    "glm5_next": (
        "Glm5NextTextConfig",
        _KDA | {"q_lora_rank": 32, "index_n_heads": 2, "index_topk": 128},
        _KIMI,
    ),
    "bailing_hybrid": ("BailingHybridConfig", _KDA | {"num_nextn_predict_layers": 0}, _KIMI),
    "mamba2": (
        "Mamba2Config",
        {"num_hidden_layers": 2, "num_heads": 2, "n_groups": 2, "chunk_size": 16},
        _MAMBA,
    ),
    "bamba": ("BambaConfig", _ATT | _SSD | {"attn_layer_indices": [1]}, _MAMBA),
    "falcon_h1": ("FalconH1Config", _ATT | _SSD | {"mamba_d_ssm": 128, "head_dim": 128}, _MAMBA),
    "granitemoehybrid": (
        "GraniteMoeHybridConfig",
        _HYBRID | _SSD | {"num_local_experts": 0, "shared_intermediate_size": 96},
        _MAMBA,
    ),
    "nemotron_h": (
        "NemotronHConfig",
        {"layers_block_type": ["linear_attention", "full_attention", "mlp"]}
        | {"intermediate_size": 96, "num_attention_heads": 2, "num_key_value_heads": 1}
        | {"mamba_num_heads": 4, "n_groups": 2, "chunk_size": 16},
        _MAMBA,
    ),
    "zamba2": (
        "Zamba2Config",
        _ATT
        | {"layers_block_type": ["linear_attention", "hybrid"], "n_mamba_heads": 2}
        | {"num_key_value_heads": 2, "mamba_d_state": 128, "chunk_size": 16, "use_mem_rope": True},
        _MAMBA,
    ),
    "lfm2": ("Lfm2Config", _LFM2 | {"block_auto_adjust_ff_dim": False}, ()),
    "lfm2_moe": ("Lfm2MoeConfig", _LFM2 | _EXPERTS | {"num_dense_layers": 1}, ()),
    "gpt2": ("GPT2Config", _GPT2, ()),
    "llama": ("LlamaConfig", _ATT | {"head_dim": 64}, ()),
    "qwen3": ("Qwen3Config", _ATT | {"head_dim": 64, "attention_bias": True}, ()),
    "mistral": ("MistralConfig", _ATT | {"head_dim": 64, "sliding_window": 7}, ()),
    "gemma2": (
        "Gemma2Config",
        _ATT | {"sliding_window": 7, "attn_logit_softcapping": 1.0, "attn_implementation": "eager"},
        (),
    ),
    "gemma4": (
        "Gemma4TextConfig",
        _ATT
        | _WINDOW
        | {"head_dim": 64, "global_head_dim": 512, "num_hidden_layers": 4}
        | {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
        | {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8},
        (),
    ),
    "gpt_oss": (
        "GptOssConfig",
        _ATT | _WINDOW | {"head_dim": 64, "num_local_experts": 2, "num_experts_per_tok": 2},
        (),
    ),
}
# Older versions of transformers lack some.
MODELS = {name: model for name, model in MODELS.items() if hasattr(transformers, model[0])}
HYBRIDS = [family.name for family in FAMILIES if family.name in MODELS]
SPARSE = [family.name for family in FAMILIES if family.attention == "sparse"]
WITHOUT_OUR_ATTENTION = *SPARSE, "mamba2"
PACKING = [name for name in MODELS if name not in SPARSE]
ONE_OF_EACH = "qwen3_5", "kimi_linear", "nemotron_h", "llama"

every_model = pytest.mark.parametrize("name", MODELS)
one_of_each = pytest.mark.parametrize("name", ONE_OF_EACH)


# transformers calls a peer's kernels if it finds them, but its own code is the reference.
PLAIN_PATHS = contextlib.ExitStack()
if any(map(importlib.util.find_spec, ("fla", "mamba_ssm", "causal_conv1d"))):
    for _name in HYBRIDS:
        PLAIN_PATHS.enter_context(on_path(_name, None))


def configure(name, **changes):
    kind, arguments, _ = MODELS[name]
    return getattr(transformers, kind)(**copy.deepcopy(_COMMON | arguments | changes))


def build(name, **changes):
    """An fp32 model whose weights are all off their initial values, and exact in bf16."""
    torch.manual_seed(0)
    config = configure(name, **changes)
    if name == "glm5_next":
        vision = {"depth": 1, "hidden_size": 32, "num_heads": 2, "intermediate_size": 32}
        vision |= {"out_hidden_size": 64, "projection_intermediate_size": 32}
        config = transformers.Glm5NextConfig(text_config=config, vision_config=vision)
        model = transformers.Glm5NextForConditionalGeneration(config)
    else:
        model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for label, p in model.named_parameters():
            if label.endswith("A_log"):
                p.uniform_(-3, 0)  # a long memory, so that a leak across a boundary shows
            if name == "gemma4" and label.endswith("q_norm.weight"):
                p.mul_(0.05)  # Its scores have no other scale.
            p.copy_((p + 0.05 * torch.randn_like(p)).bfloat16())
    model.generation_config.eos_token_id = None
    return model


_SIZES = {"num_experts_per_tok": 3, "moe_intermediate_size": 24}
_QWEN = _SIZES | {"num_experts": 8, "shared_expert_intermediate_size": 32}
_GROUPS = _SIZES | {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
_NEMOTRON = _GROUPS | {"n_routed_experts": 12, "moe_shared_expert_intermediate_size": 32}
_NEMOTRON |= {"layers_block_type": ["linear_attention", "moe", "full_attention", "moe"]}
WITH_EXPERTS = {
    "qwen3_5_moe": _QWEN,
    "qwen3_next": _QWEN | {"mlp_only_layers": [], "norm_topk_prob": False},
    "kimi_linear": _GROUPS | {"num_local_experts": 12, "mlp_layer_types": ["dense", "sparse"]},
    "nemotron_h": _NEMOTRON,
}
every_sparse = pytest.mark.parametrize("name", WITH_EXPERTS)


def sparse(name="qwen3_5_moe", **changes):
    model = build(name, **WITH_EXPERTS[name] | changes)
    for label, buffer in model.named_buffers():
        if label.endswith("e_score_correction_bias"):
            buffer.normal_(std=0.2)
    return model


_built = functools.cache(build)


def plain(name, device="cpu"):
    return copy.deepcopy(_built(name)).to(device)


def patched(name, device="cpu"):
    """Patched on the CPU, where no warning of a slower route is due."""
    return sennit.hf.patch(plain(name)).to(device)


def tokens(rows, length, device="cpu"):
    generator = torch.Generator().manual_seed(length)
    return torch.randint(3, VOCABULARY, (rows, length), generator=generator).to(device)


def padding(pads, length, device="cpu"):
    """A mask with a row for each (left, right) count of pads."""
    rows = [[0] * left + [1] * (length - left - right) + [0] * right for left, right in pads]
    return torch.tensor(rows, device=device)


def score(logits, input_ids):
    """A loss in which each token stands alone, so that it adds up over sequences."""
    return logits.float().log_softmax(-1).gather(-1, input_ids[..., None]).sum()


def results(model, logits, input_ids):
    """The logits of some tokens, and the gradient of their score for every parameter it reaches."""
    model.zero_grad()
    score(logits, input_ids).backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"logits": logits.detach()} | gradients


def train(model, input_ids, **inputs):
    """`results` at the tokens that are not padding."""
    logits = model.train()(input_ids=input_ids, **inputs).logits
    real = inputs.get("attention_mask", torch.ones_like(input_ids)).bool()
    assert logits.isfinite().all()
    return results(model, logits[real], input_ids[real])


def assert_equal_in_fp32(got, want):
    __tracebackhide__ = True
    assert_within(got, want, dict.fromkeys(want, 1e-3) | {"logits": 1e-4})


def operations(calls):
    return {call.op for call in calls}


def describe(rows, way, device="cpu"):
    """The model's inputs that say that rows hold sequences of these lengths."""
    positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in rows]).to(device)
    if way == "position_ids":
        return {"position_ids": positions}
    if way == "seq_idx":
        return {"seq_idx": (positions == 0).cumsum(1).int() - 1}
    if way == "attention_mask":
        return {"attention_mask": (positions == 0).cumsum(1)}
    ends = offsets([n for row in rows for n in row]).to(device)
    return {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends, "max_length_q": 99, "max_length_k": 99}


def alone(model, input_ids, lengths):
    """The logits [tokens, vocabulary] of sequences that each run by themselves."""
    pieces = input_ids.flatten().split(lengths)
    return torch.cat([model(input_ids=piece[None]).logits[0] for piece in pieces])


def separately(model, input_ids, lengths):
    return results(model, alone(model, input_ids, lengths), input_ids.flatten())


def assert_same_logits(got, want):
    __tracebackhide__ = True
    got, want = ({"logits": x.detach().flatten(0, -2)} for x in (got, want))
    assert_equal_in_fp32(got, want)


def on_cache(model, cache, input_ids, **inputs):
    """The logits and the cache, under whichever name this version of transformers gives it."""
    output = model(input_ids, use_cache=True, **{keyword_of(model): cache}, **inputs)
    return output.logits, returned_cache(output)


def with_vision(name="qwen3_5"):
    """A model, and the inputs of an image that takes the place of four tokens with the id 2."""
    torch.manual_seed(0)
    vision = {"depth": 1, "hidden_size": 32, "num_heads": 2, "intermediate_size": 32}
    vision |= {"out_hidden_size": 64, "patch_size": 2, "num_position_embeddings": 16}
    config = transformers.Qwen3_5Config(
        text_config=configure(name).to_dict(), vision_config=vision, image_token_id=2
    )
    image = {"pixel_values": torch.randn(16, 24), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    return transformers.Qwen3_5ForConditionalGeneration(config).eval(), image


def outsider(kind, **changes):
    """A tiny model of any type that transformers has."""
    torch.manual_seed(0)
    sizes = _COMMON | _ATT | {"num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def letter_tokenizer():
    letters = tokenizers.Tokenizer(
        tokenizers.models.BPE({chr(code): code for code in range(VOCABULARY)}, [])
    )
    letters.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=letters, pad_token=chr(0), eos_token=chr(2)
    )
