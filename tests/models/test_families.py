"""Every family against transformers, in the forms that it saves and that are published."""

import copy
import math

import pytest
import torch
import transformers
from safetensors.torch import save_file

from models.cases import YARN, greedy_of, logits_of, tokens
from models.checks import MODEL_LIMITS, in_pieces
from models.families import FAMILIES, PLAIN, family
from models.folders import (
    WEIGHTS,
    assert_loads_as_before,
    assert_refused,
    changed,
    copy_of,
    rewrite_tensors,
)
from sennit.models import Model, Qwen35

PIECES = 30, *[1] * 28, 2, 10
TEXT = tokens(sum(PIECES))
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def our_logits(name, device, dtype):
    """Of a text that comes in prompts and in steps."""
    sequence = Model(family(name)[0], device, dtype).sequence(len(TEXT), piece_tokens=20)
    return torch.cat([sequence.feed(piece, all_logits=True) for piece in in_pieces(TEXT, PIECES)])


def errors_of_tokens(name, logits):
    want = logits_of(family(name)[1], TEXT)
    return (logits.float().cpu() - want).norm(dim=1) / want.norm(dim=1)


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_match_transformers(device, name):
    errors = errors_of_tokens(name, our_logits(name, device, torch.float32))
    assert errors.max() < MODEL_LIMITS[torch.float32]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", FAMILIES)
def test_logits_match_transformers_in_16_bits(device, name, dtype):
    """Within twice transformers' error. A rounding can give any one token another expert."""
    ours = errors_of_tokens(name, our_logits(name, device, dtype))
    theirs = errors_of_tokens(name, logits_of(copy.deepcopy(family(name)[1]).to(dtype), TEXT))
    assert ours.quantile(0.7) < 2 * theirs.quantile(0.7)


@pytest.mark.parametrize("name", PLAIN)
def test_greedy_tokens_of_a_batch_equal_transformers(device, name):
    folder, reference = family(name)
    prompts = [tokens(9), tokens(1, seed=1), tokens(18, seed=2)]
    want = [greedy_of(reference, prompt, 10) for prompt in prompts]
    assert len(set().union(*want)) > 8, "texts that repeat themselves would prove little"
    assert [each.tokens for each in Model(folder, device).generate_batch(prompts, 10)] == want


@pytest.mark.parametrize("name", PLAIN)
def test_tensors_may_have_the_names_and_shapes_of_transformers_modules(tmp_path, name):
    """Experts are then stacked, where `save_pretrained` writes a tensor for each."""
    folder, reference = copy_of(name, tmp_path), family(name)[1]
    save_file({key: x.clone() for key, x in reference.state_dict().items()}, folder / WEIGHTS)
    assert_loads_as_before(folder, name)


def test_the_frequencies_in_an_old_llama_are_passed_over(tmp_path):
    folder, key = copy_of("llama", tmp_path), "model.layers.0.self_attn.rotary_emb.inv_freq"
    rewrite_tensors(folder, lambda tensors: tensors | {key: torch.ones(8)})
    assert_loads_as_before(folder, "llama")


def _without(*keys):
    return dict.fromkeys(keys, ...)


PUBLISHED = {
    "llama": {"rope_parameters": ..., "rope_theta": 50, "rope_scaling": None, "pretraining_tp": 2},
    "qwen3": {"layer_types": ..., "sliding_window": 4, "max_window_layers": 0},
    "nemotron_h": _without("layers_block_type", "n_groups", "conv_kernel")
    | {"hybrid_override_pattern": "ME*-M", "num_hidden_layers": 52, "mamba_n_groups": 2}
    | {"mamba_d_conv": 3, "time_step_limit": [0.0, math.inf]},
    "kimi_linear": _without("layer_types", "mlp_layer_types", "linear_num_heads", "linear_head_dim")
    | _without("num_local_experts", "num_experts_per_tok", "n_group", "n_shared_experts")
    | {"num_experts": 8, "num_experts_per_token": 3, "num_expert_group": 4, "num_shared_experts": 2}
    | {"first_k_dense_replace": 1, "linear_conv_kernel_dim": 4, "moe_renormalize": True}
    | {
        "linear_attn_config": {"full_attn_layers": [2], "kda_layers": [1, 3], "head_dim": 16}
        | {"num_heads": 3, "short_conv_kernel_size": 3}
    },
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_keys_of_published_configs_give_the_same_model(tmp_path, name):
    assert_loads_as_before(copy_of(name, tmp_path, PUBLISHED[name]), name)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {"rope_scaling": {"type": "linear", "factor": 3.0}}),
        ("llama", {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 64}}),
        ("llama", {"rope_parameters": LLAMA3 | {"rope_theta": 50}, "max_position_embeddings": 32}),
        ("llama", {"rope_parameters": {"rope_theta": 500, "partial_rotary_factor": 0.5}}),
        ("qwen3", {"rope_parameters": changed(YARN, {"partial_rotary_factor": ...})}),
        ("qwen3_next", {"rope_scaling": {"type": "linear", "factor": 3.0}, "norm_topk_prob": True}),
        ("nemotron_h", {"time_step_limit": [0.6, 0.8]}),
        ("kimi_linear", {"routed_scaling_factor": 0.5, "topk_group": 3}),
    ],
    ids=range(8),
)
def test_a_key_changes_the_logits_as_in_transformers(tmp_path, name, changes):
    if "time_step_limit" in changes and transformers.__version__.startswith("5.17."):
        pytest.skip("this transformers ignores the key")
    folder, ids = copy_of(name, tmp_path, changes), tokens(40)
    want = logits_of(transformers.AutoModelForCausalLM.from_pretrained(folder), ids).detach()
    assert (want - logits_of(family(name)[1], ids)).abs().max() > 0.05
    torch.testing.assert_close(Model(folder, "cpu")(ids), want, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {"model_type": "mistral"}),
        ("llama", {"hidden_act": "gelu"}),
        ("llama", {"sliding_window": 8}),
        ("llama", {"attention_chunk_size": 8}),
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2}}),
        ("llama", {"partial_rotary_factor": 0.5, "rope_scaling": {"type": "linear", "factor": 2}}),
        ("qwen3", {"layer_types": ["full_attention", "sliding_attention"]}),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 8} | PUBLISHED["qwen3"]),
        ("qwen3_5_moe", {"quantization_config": {"quant_method": "fp8"}}),
        ("nemotron_h", {"mlp_hidden_act": "silu"}),
        ("nemotron_h", {"mamba_hidden_act": "gelu"}),
        ("nemotron_h", {"ssm_state_size": 512}),
        ("kimi_linear", {"kv_lora_rank": 1024}),
    ],
    ids=range(13),
)
def test_what_we_do_not_run_is_refused_by_key(tmp_path, name, changes):
    folder = copy_of(name, tmp_path, changes)
    assert_refused(folder, folder / "config.json", next(iter(changes)), error=NotImplementedError)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 8}}),
        ("qwen3_5_moe", {"num_experts_per_tok": 7}),
        ("qwen3_5_moe", {"num_experts": 10**6}),
        ("qwen3_next", {"mlp_only_layers": "3"}),
        ("nemotron_h", {"n_group": 3}),
        ("nemotron_h", {"topk_group": 1}),
        ("nemotron_h", {"mamba_num_heads": 5}),
        ("nemotron_h", {"time_step_limit": [1, 0]}),
        ("nemotron_h", {"layers_block_type": []}),
        ("nemotron_h", {"hybrid_override_pattern": "MX", "layers_block_type": None}),
        ("kimi_linear", {"mlp_layer_types": ["dense"]}),
        (
            "kimi_linear",
            {"linear_attn_config": {"full_attn_layers": [2], "kda_layers": [1]}}
            | {"layer_types": None},
        ),
    ],
    ids=range(12),
)
def test_a_bad_value_is_named(tmp_path, name, changes):
    folder = copy_of(name, tmp_path, changes)
    assert_refused(folder, folder / "config.json", next(iter(changes)), "expected")


@pytest.mark.parametrize(
    ("key", "tensor", "problem"),
    [
        ("experts.5.up_proj.weight", ..., "is missing"),
        ("experts.2.down_proj.weight", torch.ones(24, 72), "has shape [24, 72]"),
        ("experts.6.down_proj.weight", torch.ones(72, 24), "has no place"),
        ("experts.0.up_proj.weight_scale_inv", torch.ones(1), "has no place"),
    ],
)
def test_a_bad_expert_is_named(tmp_path, key, tensor, problem):
    folder, key = copy_of("qwen3_next", tmp_path), f"model.layers.1.mlp.{key}"
    rewrite_tensors(folder, lambda tensors: changed(tensors, {key: tensor}))
    assert_refused(folder, folder / WEIGHTS, key, problem)


def test_experts_that_are_stored_both_ways_are_refused(tmp_path):
    folder, key = copy_of("qwen3_next", tmp_path), "model.layers.1.mlp.experts.down_proj"
    rewrite_tensors(folder, lambda tensors: tensors | {key: torch.ones(6, 72, 24)})
    assert_refused(folder, folder / WEIGHTS, "experts.0.down_proj.weight has no place")


@pytest.mark.parametrize("name", ["llama", "qwen3_5_moe", "qwen3_5, biases", "untied"])
def test_qwen35_sends_what_its_layers_cannot_run_to_model(tmp_path, name):
    changes = {"rope_scaling": {"type": "linear", "factor": 2}} if name == "untied" else None
    with pytest.raises(NotImplementedError, match="use Model"):
        Qwen35(copy_of(name, tmp_path, changes), "cpu")
