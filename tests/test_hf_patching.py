"""A patch touches one model, can be undone, and refuses what it cannot serve."""

import copy
import importlib
import inspect
import pickle
import warnings

import pytest
import torch
import transformers

import sennit.hf
from hf_cases import (
    assert_equal_in_fp32,
    build,
    configure,
    one_of_each,
    operations,
    patched,
    plain,
    tokens,
    train,
)
from sennit.hf import _patch

PACKED = {"position_ids": torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4]])}


@pytest.fixture(autouse=True)
def _no_other_patches(monkeypatch):
    """Models of earlier tests may not have been collected yet."""
    monkeypatch.setattr(_patch, "_patches", type(_patch._patches)())
    for family in list(_patch._binding._originals):
        _patch._binding.unbind(family)


def snapshot(model):
    """All that a patch might change."""
    module = importlib.import_module(type(model).__module__)
    return {
        "functions": {name: x for name, x in vars(module).items() if inspect.isfunction(x)},
        "attention": model.config.get_text_config()._attn_implementation,
        "modules": [
            (name, type(m), set(vars(m)), len(m._forward_pre_hooks), len(m._forward_hooks))
            for name, m in model.named_modules()
        ],
    }


def calls_of(model, **inputs):
    with sennit.trace() as calls, torch.no_grad():
        model.eval().generate(tokens(1, 8), max_new_tokens=2, **inputs)
    return operations(calls)


@pytest.mark.parametrize("name", ["qwen3_5", "glm5_next", "mamba2", "gemma2"])
def test_unpatch_restores_everything(name):
    model = plain(name)
    before, keys, signature = (
        snapshot(model),
        list(model.state_dict()),
        inspect.signature(model.forward),
    )
    assert sennit.hf.patch(sennit.hf.patch(model)) is model
    assert snapshot(model) != before
    assert (list(model.state_dict()), inspect.signature(model.forward)) == (keys, signature)
    assert sennit.hf.unpatch(sennit.hf.unpatch(model)) is model
    assert snapshot(model) == before
    assert not calls_of(model)


@pytest.mark.parametrize("name", ["qwen3_5", "kimi_linear", "falcon_h1"])
def test_other_models_of_the_family_are_not_affected(name):
    bystander, first, second = plain(name), patched(name), patched(name)
    everything = calls_of(first)
    assert not calls_of(bystander)
    sennit.hf.unpatch(first)
    assert not calls_of(first)
    assert calls_of(second) == everything


def test_a_failed_step_does_not_leak_into_another_model():
    model = patched("mamba2")
    model.backbone.layers[0].mixer.out_proj = torch.nn.Linear(1, 1)
    with pytest.raises(RuntimeError, match="shapes"):
        calls_of(model)
    assert not calls_of(plain("mamba2"))


def test_models_that_share_a_config_stay_right():
    config = configure("llama")
    first, second = (transformers.LlamaForCausalLM(config) for _ in range(2))
    inputs = PACKED | {"use_cache": False}
    want = train(second, tokens(1, 8), **inputs)
    sennit.hf.patch(first)
    assert_equal_in_fp32(train(second, tokens(1, 8), **inputs), want)
    sennit.hf.patch(second)
    sennit.hf.unpatch(first)
    assert config._attn_implementation == "sennit"
    sennit.hf.unpatch(second)
    assert config._attn_implementation == "sdpa"


@pytest.mark.parametrize("name", ["qwen3_5", "mamba2"])
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"]
)
def test_a_copy_has_a_patch_of_its_own(name, duplicate):
    model = patched(name)
    twin = duplicate(model)
    want = train(model, tokens(1, 8), **PACKED)
    sennit.hf.unpatch(model)
    assert_equal_in_fp32(train(twin, tokens(1, 8), **PACKED), want)
    assert snapshot(sennit.hf.unpatch(twin)) == snapshot(plain(name))


def test_a_saved_model_does_not_need_sennit(tmp_path):
    patched("qwen3_5").save_pretrained(tmp_path)
    assert "sennit" not in (tmp_path / "config.json").read_text()
    assert not calls_of(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))


def test_a_backbone_is_patched_even_if_its_forward_is_called_directly():
    backbone, input_ids = sennit.hf.patch(plain("qwen3_5").model), tokens(1, 8)
    got = backbone.forward(input_ids, None, PACKED["position_ids"]).last_hidden_state
    want = plain("qwen3_5").model(input_ids[:, 3:]).last_hidden_state
    torch.testing.assert_close(got[:, 3:], want, atol=1e-4, rtol=1e-4)


def test_a_vision_tower_keeps_its_attention():
    vision = {"depth": 1, "hidden_size": 32, "num_heads": 2, "intermediate_size": 32}
    vision |= {"out_hidden_size": 64, "patch_size": 2, "num_position_embeddings": 16}
    config = transformers.Qwen3_5Config(
        text_config=configure("qwen3_5").to_dict(), vision_config=vision, image_token_id=2
    )
    model, input_ids = transformers.Qwen3_5ForConditionalGeneration(config), tokens(1, 12)
    input_ids[0, 3:7] = 2
    image = {"pixel_values": torch.randn(16, 24), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    image["mm_token_type_ids"] = (input_ids == 2).int()
    want = model(input_ids, **image).logits
    sennit.hf.patch(model)
    with sennit.trace() as calls:
        torch.testing.assert_close(model(input_ids, **image).logits, want, atol=1e-4, rtol=1e-4)
    assert [call.op for call in calls].count("flash_attn_func") == 1


def outsider(kind, **changes):
    sizes = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32, "pad_token_id": 0}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes | changes)
    return transformers.AutoModel.from_config(config)


REFUSED = {
    "has recurrent layers|linear_attention layers": lambda: outsider("mamba"),
    "has conv layers": lambda: outsider("lfm2", layer_types=["conv"]),
    "not a causal decoder": lambda: outsider("bert"),
    "sinks": lambda: outsider("gpt_oss", num_local_experts=4),
    "cannot be replaced": lambda: outsider("bloom"),
    "in its attention": lambda: build("llama", head_dim=12),
    "in its gated delta rule": lambda: build("qwen3_5", linear_key_head_dim=264),
    "in its convolution": lambda: build("mamba2", conv_kernel=5),
    "activation is 'gelu'": lambda: build("mamba2", hidden_act="gelu"),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_model_that_cannot_be_served_is_left_as_it_was(reason):
    model = REFUSED[reason]()
    before = snapshot(model)
    with pytest.raises(
        NotImplementedError, match=f"cannot patch {type(model).__name__}.*({reason})"
    ):
        sennit.hf.patch(model)
    assert snapshot(model) == before


@pytest.mark.parametrize("version", ["4.57.1", "5.16.2", "6.0.0.dev0"])
def test_other_versions_of_transformers_are_refused(version, monkeypatch):
    model = plain("llama")
    monkeypatch.setattr("transformers.__version__", version)
    with pytest.raises(NotImplementedError, match=f"version {version}: sennit.hf needs 5.17"):
        sennit.hf.patch(model)


def test_a_mixer_that_calls_other_functions_is_refused(monkeypatch):
    model = plain("qwen3_5")
    monkeypatch.setattr(type(model.model.layers[0].linear_attn), "forward", lambda self, x: x)
    with pytest.raises(NotImplementedError, match="does not call causal_conv1d_fn"):
        sennit.hf.patch(model)


def test_bad_arguments():
    with pytest.raises(TypeError, match="Linear: expected a transformers model"):
        sennit.hf.patch(torch.nn.Linear(1, 1))
    with pytest.raises(TypeError, match="context_parallel has type int"):
        sennit.hf.patch(plain("llama"), context_parallel=2)
    with pytest.raises(ValueError, match="several transformers models"):
        sennit.hf.patch(torch.nn.ModuleList([plain("llama"), plain("llama")]))


@pytest.mark.parametrize(
    ("name", "inputs", "error", "message"),
    [
        ("llama", {"attention_mask": torch.zeros(1, 1, 8, 8)}, NotImplementedError, "prepared"),
        ("glm5_next", PACKED, NotImplementedError, "packed rows"),
        ("mamba2", {"seq_idx": torch.zeros(1, 9)}, ValueError, r"seq_idx has shape \[1, 9\]"),
        ("llama", {"cu_seq_lens_q": torch.tensor([0, 9])}, ValueError, "ends at 9"),
        ("llama", {"cu_seq_lens_q": torch.tensor([0, 5, 3, 8])}, ValueError, "never decrease"),
    ],
)
def test_inputs_that_cannot_be_served(name, inputs, error, message):
    with pytest.raises(error, match=message):
        patched(name)(tokens(1, 8), **inputs)


@one_of_each
def test_packing_on_a_filled_cache_is_refused(name):
    model = patched(name)
    cache = model(tokens(1, 4)).past_key_values
    with pytest.raises(NotImplementedError, match="cache is not empty"):
        model(tokens(1, 8), past_key_values=cache, **PACKED)
    assert cache.get_seq_length() == 4


def test_packing_is_refused_if_the_model_drops_keywords():
    model = sennit.hf.patch(outsider("stablelm"))
    model(tokens(1, 8) % 32)
    with pytest.raises(NotImplementedError, match="does not pass its keywords on to StableLm"):
        model(tokens(1, 8) % 32, **PACKED)


def test_dropout_is_refused_in_training_only():
    model = sennit.hf.patch(build("llama", attention_dropout=0.1))
    assert calls_of(model)
    with pytest.raises(NotImplementedError, match=r"dropout is 0\.1"):
        train(model, tokens(1, 8))


@pytest.mark.gpu
def test_patch_warns_of_mixers_that_leave_the_tuned_route():
    with pytest.warns(RuntimeWarning, match="portable route in .*chunk_gated_delta_rule"):
        sennit.hf.patch(plain("olmo_hybrid", "cuda").bfloat16())
    with pytest.warns(RuntimeWarning, match="float32"):
        sennit.hf.patch(plain("llama", "cuda"))
    if torch.cuda.get_device_capability() == (9, 0):
        with warnings.catch_warnings():
            warnings.simplefilter("error", RuntimeWarning)
            for name in "qwen3_5", "kimi_linear", "nemotron_h", "llama":
                sennit.hf.patch(plain(name, "cuda").bfloat16())
