"""Each key of config.json that changes transformers' model is obeyed, or refused by name."""

import math

import pytest
import torch
import transformers

from models.cases import YARN, checkpoint, logits_of, tokens
from models.families import FAMILIES, PLAIN, family
from models.folders import assert_loads_as_before, assert_refused, copy_of, edit
from sennit.models import Qwen35

OTHER_MODELS = [
    ("model_type", "mistral"),
    ("hidden_act", "gelu"),
    ("is_causal", False),
    ("is_causal", None),
    ("is_encoder_decoder", True),
    ("quantization_config", {"quant_method": "fp8"}),
    ("per_layer_config", {"0": {"rms_norm_eps": 1}}),
    ("kv_sharing_modes", [None, None, "reuse", None]),
    ("configuration_files", ["config.5.0.0.json"]),
    ("transformers_weights", "other.safetensors"),
    ("rope_parameters", {"full_attention": {"rope_theta": 50}}),
    ("rope_parameters", {"rope_type": "dynamic", "factor": 2}),
    ("rope_scaling", {"type": "longrope"}),
    ("rope_parameters", {"partial_rotary_factor": 0.1}),
    ("head_dim", 512),
    ("linear_key_head_dim", 12),
    ("linear_conv_kernel_dim", 5),
]
# The keys that we obey or refuse, beside those above and those that the checkpoints set.
JUDGED = """
    attention_chunk_size first_k_dense_replace mamba_hidden_act max_position_embeddings
    max_window_layers mlp_hidden_act mlp_layer_types moe_renormalize num_expert_group
    num_experts_per_token num_shared_experts partial_rotary_factor rope_theta routed_scaling_factor
    sliding_window time_step_limit use_sliding_window
"""
# transformers reads these too, but they leave the logits of a text as they are.
HARMLESS = """
    architectures attention_dropout auto_map bos_token_id chunk_size_feed_forward decoder dtype
    fusion_config generator gradient_checkpointing id2label initializer_range is_heterogeneous
    label2id mtp_layer_types num_heads num_labels number_of_conv_states
    output_attentions output_hidden_states pad_token_id problem_type return_dict
    transformers_version use_cache vision_aspect_ratio vision_feature_layer
    vision_feature_select_strategy name_or_path sub_configs sub_configs_defaults default_rope_type
    default_theta ignore_keys_at_rope_validation base_model_ep_plan base_model_fsdp_plan
    base_model_pp_plan base_model_tp_plan has_no_defaults_at_init
    expand hidden_dropout mamba_proj_bias mamba_ssm_cache_dtype model_max_length
    moe_shared_expert_overlap mtp_layers_block_type num_logits_to_keep num_nextn_predict_layers
    output_router_logits pretraining_tp qk_head_dim rescale_prenorm_residual residual_in_fp32
    router_aux_loss_coef time_step_floor time_step_max use_mamba_kernels
"""


@pytest.mark.parametrize("name", ["qwen3_5, biases", *PLAIN])
def test_transformers_reads_no_key_that_we_have_not_judged(monkeypatch, name):
    (folder, reference), read = family(name), set()
    plain = type(reference.config).__getattribute__

    def recording(config, key):
        if not key.startswith("_") and not callable(getattr(type(config), key, None)):
            read.add(key)
        return plain(config, key)

    monkeypatch.setattr(type(reference.config), "__getattribute__", recording)
    transformers.AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([[1, 2]]))
    assert "is_causal" in read
    known = {*dict(OTHER_MODELS), *JUDGED.split(), *HARMLESS.split()}
    assert sorted(read.difference(known, *(sizes for _, sizes in FAMILIES.values()))) == []


@pytest.mark.parametrize(("key", "value"), OTHER_MODELS)
def test_another_kind_of_model_is_refused_by_key(folder, key, value):
    edit(folder / "config.json", {key: value})
    assert_refused(folder, folder / "config.json", key, error=NotImplementedError)


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_parameters": {"rope_theta": 50}, "partial_rotary_factor": None},
        {"rope_scaling": {"type": "yarn", "factor": 4.0}, "max_position_embeddings": 32},
        {"rope_parameters": YARN | {"factor": None}, "max_position_embeddings": 96},
        {"rope_parameters": YARN, "original_max_position_embeddings": 200},
        {"rope_parameters": YARN | {"beta_fast": 2.0, "beta_slow": 0.5, "truncate": False}},
        {"rope_parameters": YARN | {"beta_fast": 2.0, "beta_slow": 2.0, "truncate": False}},
        {"rope_parameters": YARN | {"attention_factor": 0.7}},
        {"rope_parameters": YARN | {"mscale": 3.0, "mscale_all_dim": 0.5}},
        {"rope_parameters": YARN | {"mscale": 3.0}},
    ],
    ids=range(9),
)
def test_rotary_positions_are_those_of_transformers(folder, changes):
    edit(folder / "config.json", changes)
    ids = tokens(40)
    want = logits_of(transformers.AutoModelForCausalLM.from_pretrained(folder), ids).detach()
    assert (want - logits_of(checkpoint("untied")[1], ids)).abs().max() > 0.1
    torch.testing.assert_close(Qwen35(folder, "cpu")(ids), want, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_parameters": ..., "rope_theta": 50, "partial_rotary_factor": 0.5},
        {
            "rope_parameters": {"rope_theta": 50, "mrope_section": [3, 3, 2]},
            "partial_rotary_factor": 0.5,
        },
        {"rope_parameters": {}, "rope_scaling": {"rope_theta": 50, "partial_rotary_factor": 0.5}},
        {"rope_scaling": None, "rope_theta": 7, "quantization_config": None},
        {"tie_word_embeddings": True},
        {"is_causal": True, "hidden_act": "swish", "per_layer_config": {}},
        {"sliding_window": 2, "output_gate_type": "swish", "a key of one's own": 1},
        {"time_step_limit": [-math.inf, math.inf], "loss": math.nan, "note": 'a "NaN\\'},
    ],
    ids=[
        "beside",
        "both places",
        "older name",
        "nulls",
        "a stored head wins",
        "what we run",
        "keys that transformers ignores",
        "infinities",
    ],
)
def test_other_spellings_of_a_config_give_the_same_model(folder, changes):
    edit(folder / "config.json", changes)
    assert_loads_as_before(folder)


def test_layer_types_follow_the_interval_if_they_are_not_listed(tmp_path):
    folder = copy_of("real heads", tmp_path)
    edit(folder / "config.json", {"layer_types": ..., "full_attention_interval": 2})
    want = ["linear_attention", "full_attention", "linear_attention"]
    assert Qwen35(folder, "cpu").config.layer_types == want


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("hidden_size", ...),
        ("hidden_size", "72"),
        ("hidden_size", 72.5),
        ("hidden_size", 0),
        ("vocab_size", -1),
        ("vocab_size", 2**62),
        ("num_hidden_layers", 10**9),
        ("num_attention_heads", 3),
        ("linear_num_value_heads", 3),
        ("layer_types", ["full_attention"]),
        ("layer_types", ["sliding_attention"] * 4),
        ("rms_norm_eps", -1),
        ("rope_parameters", {"rope_theta": 0}),
        ("rope_parameters", {"rope_theta": None}),
        ("rope_parameters", {"partial_rotary_factor": None}),
        ("rope_parameters", {"rope_type": "yarn"}),
        ("rope_parameters", YARN | {"beta_fast": -1}),
        ("rms_norm_eps", math.inf),
        ("rms_norm_eps", math.nan),
        ("text_config", []),
        ("eos_token_id", "end"),
    ],
)
def test_a_bad_value_in_the_config_is_named(folder, key, value):
    edit(folder / "config.json", {key: value})
    assert_refused(folder, folder / "config.json", key, "expected")
