"""A patched model trains as the plain one does."""

from functools import partial
from unittest import mock

import peft
import pytest
import torch

import sennit.hf
from hf.cases import (
    HYBRIDS,
    MODELS,
    WITHOUT_OUR_ATTENTION,
    assert_equal_in_fp32,
    build,
    describe,
    every_model,
    one_of_each,
    operations,
    padding,
    patched,
    plain,
    results,
    separately,
    tokens,
    train,
)
from sennit._cli.bench.reference import relative_error
from sennit.hf._fused import FUSED
from support.checks import assert_within

pytestmark = pytest.mark.filterwarnings("ignore:sennit runs")


def expected_operations(name, attention="flash_attn_func"):
    forward = {"causal_conv1d_fn", *MODELS[name][2][:1]} if name in HYBRIDS else set()
    if MODELS[name][2] and name != "falcon_h1":
        forward.add("rmsnorm_fn" if "mamba" in MODELS[name][2][0] else "rms_norm_gated")
    forward |= set() if name in WITHOUT_OUR_ATTENTION else {attention}
    if name in FUSED:
        forward |= {"rms_norm", "sqrelu" if name == "nemotron_h" else "swiglu"}
        forward |= set() if name in ("kimi_linear", "nemotron_h") else {"apply_rotary_pos_emb"}
        forward |= {"sigmoidglu"} if name in HYBRIDS and name.startswith("qwen") else set()
        forward |= {"moe_routing", "moe_experts"} if name == "qwen3_5_moe" else set()
    return forward | {f"{op}_backward" for op in forward}


def pooled(run, model, batches):
    """The results for several batches, stacked.

    A gradient such as A_log's has two elements. From one batch its rounding error is so few draws
    that two equally exact models often differ threefold in it.
    """
    each = [run(model, input_ids) for input_ids in batches]
    return {name: torch.stack([found[name] for found in each]) for name in each[0]}


def batches_of(rows, length, device):
    count = 6 if device == "cuda" else 1
    return tokens(count * rows, length, device).split(rows)


def assert_within_rounding(got, rounded, exact):
    """No further from fp32 than three times the plain model is in bf16, or than 2%."""
    __tracebackhide__ = True
    limits = {name: max(3 * relative_error(rounded[name], x), 2e-2) for name, x in exact.items()}
    assert_within(got, exact, limits)


@every_model
def test_logits_and_gradients_equal_the_plain_model(name, device):
    input_ids, model = tokens(2, 70, device), patched(name, device)
    with sennit.trace() as calls:
        got = train(model, input_ids)
    assert operations(calls) == expected_operations(name)
    assert_equal_in_fp32(got, train(plain(name, device), input_ids))


@pytest.mark.gpu
@every_model
def test_bf16_is_within_rounding(name):
    batches = batches_of(2, 300, "cuda")
    with sennit.trace() as calls:
        got = pooled(partial(train, use_cache=False), patched(name, "cuda").bfloat16(), batches)
    assert operations(calls) == expected_operations(name)
    rounded = pooled(train, plain(name, "cuda").bfloat16(), batches)
    assert_within_rounding(got, rounded, pooled(train, plain(name, "cuda"), batches))


@pytest.mark.parametrize("name", ["qwen3_5", "kimi_linear", "falcon_h1", "llama"])
def test_autocast_is_within_rounding(name, device):
    batches = batches_of(2, 70, device)

    def under_autocast(model, input_ids):
        with torch.autocast(device, torch.bfloat16):
            logits = model(input_ids).logits
        return results(model, logits.flatten(0, 1), input_ids.flatten())

    with sennit.trace() as calls:
        got = pooled(under_autocast, patched(name, device), batches)
    if torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0):
        assert "portable" not in {call.route for call in calls}
    rounded = pooled(under_autocast, plain(name, device), batches)
    assert_within_rounding(got, rounded, pooled(train, plain(name, device), batches))


@every_model
def test_padding_on_either_side_with_checkpointing(name, device):
    input_ids, mask = tokens(3, 20, device), padding([(5, 0), (0, 8), (0, 0)], 20, device)
    inputs = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).masked_fill(mask < 1, 1)}
    model = patched(name, device)
    model.gradient_checkpointing_enable()
    with sennit.trace() as calls:
        got = train(model, input_ids, **inputs)
    assert operations(calls) == expected_operations(name, "flash_attn_varlen_func")
    assert_equal_in_fp32(got, train(plain(name, device), input_ids, **inputs))


@pytest.mark.parametrize("name", ["qwen3_5", "mistral"])
def test_padding_on_the_right_moves_no_token(name, device):
    input_ids, mask = tokens(2, 20, device), padding([(0, 8), (0, 0)], 20, device)
    model = patched(name, device)
    with sennit.trace() as calls:
        got = train(model, input_ids, attention_mask=mask)
    assert operations(calls) == expected_operations(name)
    assert_equal_in_fp32(got, train(plain(name, device), input_ids, attention_mask=mask))


def test_attention_that_is_not_causal(device):
    input_ids = tokens(2, 20, device)
    inputs = {"attention_mask": padding([(0, 8), (0, 0)], 20, device), "is_causal": False}
    got = train(patched("mistral", device), input_ids, **inputs)
    assert_equal_in_fp32(got, train(plain("mistral", device), input_ids, **inputs))


@pytest.mark.gpu
@one_of_each
def test_a_packed_row_in_bf16(name):
    lengths = [130, 1, 63, 106]
    batches = batches_of(1, sum(lengths), "cuda")
    packed = partial(train, **describe([lengths], "position_ids", "cuda"))
    alone = partial(separately, lengths=lengths)
    got = pooled(packed, patched(name, "cuda").bfloat16(), batches)
    rounded = pooled(alone, plain(name, "cuda").bfloat16(), batches)
    assert_within_rounding(got, rounded, pooled(alone, plain(name, "cuda"), batches))


@pytest.mark.parametrize("name", ["qwen3_5", "kimi_linear", "mamba2", "llama"])
@pytest.mark.parametrize("patch_first", [True, False], ids=["patch, LoRA", "LoRA, patch"])
def test_lora_adapters_get_their_gradients(name, patch_first):
    def adapt(model):
        torch.manual_seed(0)
        targets = ["in_proj"] if name == "mamba2" else "all-linear"
        config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False)
        return peft.get_peft_model(model, config)

    input_ids, lengths = tokens(1, 20), [9, 11]
    model = adapt(patched(name)) if patch_first else sennit.hf.patch(adapt(plain(name)))
    model.gradient_checkpointing_enable()
    got = train(model, input_ids, **describe([lengths], "position_ids", "cpu"))
    assert got.keys() == {"logits"} | {n for n, _ in model.named_parameters() if "lora" in n}
    assert_equal_in_fp32(got, separately(adapt(plain(name)), input_ids, lengths))


def test_the_output_projection_of_mamba_is_still_called():
    model, seen = patched("nemotron_h"), []
    model.model.layers[0].mixer.out_proj.register_forward_hook(lambda *_: seen.append(True))
    train(model, tokens(1, 8), use_cache=False)
    assert seen


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("falcon_h1", {"mamba_rms_norm": True, "mamba_n_groups": 2}),
        ("falcon_h1", {"mamba_rms_norm": True, "mamba_norm_before_gate": False}),
        ("falcon_h1", {"ssm_in_multiplier": 0.5, "ssm_multipliers": [0.5, 2.0, 0.7, 1.3, 0.9]}),
        ("bamba", {"mamba_n_groups": 2, "mamba_proj_bias": True}),
        ("mamba2", {"time_step_limit": [0.02, 0.04]}),
        ("qwen3_next", {"linear_num_key_heads": 2, "linear_num_value_heads": 6}),
        ("olmo_hybrid", {"linear_allow_neg_eigval": False}),
        ("glm5_next", {"linear_lower_bound": -2.0}),
        ("bailing_hybrid", {"kda_safe_gate": False}),
        ("lfm2", {"conv_bias": True}),
    ],
)
def test_other_configurations(name, changes):
    if name not in MODELS:
        pytest.skip(f"this transformers has no {name}")
    got = train(sennit.hf.patch(build(name, **changes)), tokens(2, 20))
    assert_equal_in_fp32(got, train(build(name, **changes), tokens(2, 20)))


def test_hooks_on_the_gate_and_the_norm_still_run():
    def hooked(model, part):
        mixer = next(each for each in model.modules() if hasattr(each, "conv1d"))
        getattr(mixer, part).register_forward_hook(lambda module, inputs, output: 0.5 * output)
        return train(model, tokens(1, 12))

    for name, part in ("kimi_linear", "forget_gate"), ("qwen3_5", "norm"), ("mamba2", "norm"):
        assert_equal_in_fp32(hooked(patched(name), part), hooked(plain(name), part))


def test_the_scan_gets_each_key_head_once():
    with mock.patch("sennit.chunk_gated_delta_rule", wraps=sennit.chunk_gated_delta_rule) as scan:
        sennit.hf.patch(plain("qwen3_5"), fuse=False)(tokens(1, 8))
    assert [x.shape[2] for x in scan.call_args.args[:3]] == [1, 1, 2]
