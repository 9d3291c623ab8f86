"""A patch touches one model, can be undone, and refuses what it cannot serve."""

import copy
import functools
import importlib
import inspect
import pickle
import warnings

import accelerate
import pytest
import torch
import transformers

import sennit.hf
from hf.cases import (
    alone,
    assert_equal_in_fp32,
    assert_same_logits,
    build,
    configure,
    describe,
    operations,
    outsider,
    padding,
    patched,
    plain,
    tokens,
    train,
    with_vision,
)
from sennit.hf import _patch

PACKED = {"position_ids": torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4]])}


@pytest.fixture(autouse=True)
def _no_other_patches(monkeypatch):
    """Models of earlier tests may not have been collected yet."""
    monkeypatch.setattr(_patch, "_patches", type(_patch._patches)())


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
    (model, image), input_ids = with_vision(), tokens(1, 12)
    input_ids[0, 3:7] = 2
    image["mm_token_type_ids"] = (input_ids == 2).int()
    want = model(input_ids, **image).logits
    sennit.hf.patch(model)
    with sennit.trace() as calls:
        assert_same_logits(model(input_ids, **image).logits, want)
    assert [call.op for call in calls].count("flash_attn_func") == 1


@pytest.mark.parametrize("whole", [True, False], ids=["the model", "its language model"])
def test_text_through_gemma_3(whole):
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 4}
    text = configure("mistral", layer_types=["sliding_attention", "full_attention"]).to_dict()
    text = {name: x for name, x in text.items() if name not in ("model_type", "rope_parameters")}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=16, image_token_index=2
    )
    before, input_ids = transformers.Gemma3ForConditionalGeneration(config).eval(), tokens(1, 20)
    model, kinds = copy.deepcopy(before), torch.zeros_like(input_ids)
    sennit.hf.patch(model if whole else model.model.language_model)
    for inputs in {}, {"attention_mask": padding([(3, 0)], 20)}:
        got, want = (m(input_ids, token_type_ids=kinds, **inputs).logits for m in (model, before))
        assert_same_logits(got[:, 3:], want[:, 3:])
    for use_cache in False, True:
        inputs = describe([[11, 9]], "position_ids") | {"use_cache": use_cache}
        got = model(input_ids, token_type_ids=kinds, **inputs).logits
        assert_same_logits(got, alone(before, input_ids, [11, 9]))
    options = {"token_type_ids": kinds, "max_new_tokens": 3, "do_sample": False}
    assert torch.equal(model.generate(input_ids, **options), before.generate(input_ids, **options))

    kinds[:, 2:18], input_ids[:, 2:18] = 1, 2
    for inputs in {}, describe([[19, 1]], "position_ids") | {"use_cache": False}:
        with pytest.raises(NotImplementedError, match="pattern of its own"):
            model(input_ids, torch.randn(1, 3, 16, 16), token_type_ids=kinds, **inputs)


@pytest.mark.parametrize("whole", [True, False], ids=["the model", "its backbone"])
def test_a_loaded_model_stays_patched_when_its_mode_changes(whole, tmp_path):
    """transformers then loads its hub kernels again, which sets the forward of each mixer."""
    plain("qwen3_5").save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    hub_kernels = model.use_kernels
    sennit.hf.patch(model if whole else model.model)
    want = alone(plain("qwen3_5"), tokens(1, 8), [3, 5])
    for training in True, False:
        assert_same_logits(model.train(training)(tokens(1, 8), **PACKED).logits, want)
    assert not calls_of(sennit.hf.unpatch(model))
    assert model.use_kernels == hub_kernels


@pytest.mark.parametrize("patch_first", [True, False], ids=["patch, offload", "offload, patch"])
@pytest.mark.parametrize("name", ["kimi_linear", "mamba2"])
def test_offloaded_weights_are_fetched(name, patch_first):
    model = accelerate.cpu_offload(patched(name) if patch_first else plain(name), "cpu")
    model = model if patch_first else sennit.hf.patch(model)
    assert all(p.is_meta for p in model.parameters())
    with torch.no_grad():
        assert_same_logits(
            model(tokens(1, 8), **PACKED).logits, alone(plain(name), tokens(1, 8), [3, 5])
        )
    assert not calls_of(sennit.hf.unpatch(model))


def test_a_replica_of_data_parallel_runs_its_own_weights():
    mixer = patched("lfm2").model.layers[0].conv
    replica = mixer._replicate_for_data_parallel()
    replica.out_proj = torch.nn.Linear(64, 3)
    with sennit.trace() as calls:
        assert replica(torch.randn(1, 4, 64)).shape == (1, 4, 3)
    assert calls


def test_continuous_batching_says_what_to_do():
    with pytest.raises(NotImplementedError, match=r"call sennit\.hf\.unpatch"):
        patched("llama").generate_batch(
            [[5, 6, 7]], transformers.GenerationConfig(max_new_tokens=2)
        )


REFUSED = {
    "has recurrent layers|linear_attention layers": lambda: outsider("mamba"),
    "has linear_attention layers": lambda: outsider("jamba"),
    "not a causal decoder": lambda: outsider("bert"),
    "cannot be replaced": lambda: outsider("bloom"),
    "in its attention": lambda: build("llama", head_dim=520),
    "in its scan": lambda: build("qwen3_5", linear_key_head_dim=264),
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


def test_a_mixer_with_another_forward_is_refused(monkeypatch):
    model = plain("qwen3_5")
    kind = type(model.model.layers[0].linear_attn)
    doubled = functools.wraps(kind.forward)(lambda *args, **kwargs: 2 * forward(*args, **kwargs))
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", doubled)
    with pytest.raises(NotImplementedError, match="forward that is not transformers' own"):
        sennit.hf.patch(model)


def test_a_mixer_that_lacks_an_attribute_or_dilates_is_refused():
    model = plain("qwen3_5")
    model.model.layers[0].linear_attn.conv1d.dilation = (2,)
    with pytest.raises(NotImplementedError, match=r"has dilation \(2,\)"):
        sennit.hf.patch(model)
    del model.model.layers[0].linear_attn.key_dim
    with pytest.raises(NotImplementedError, match="no attribute key_dim"):
        sennit.hf.patch(model)


@pytest.mark.parametrize(("layer", "keyword"), [(0, "dilation"), (1, "sinks"), (1, "brand_new")])
def test_a_keyword_from_the_models_own_code_is_never_dropped(layer, keyword):
    model = patched("qwen3_5")
    model.model.layers[layer].register_forward_pre_hook(
        lambda module, args, kwargs: (args, kwargs | {keyword: 2}), with_kwargs=True
    )
    with pytest.raises(NotImplementedError, match=f"got the keyword {keyword}"):
        model(tokens(1, 8))


def test_a_callers_keyword_is_ignored_only_if_transformers_would_ignore_it():
    model, input_ids = patched("qwen3_5"), tokens(1, 8)
    assert torch.equal(model(input_ids, example_id=7).logits, model(input_ids).logits)
    with pytest.raises(NotImplementedError, match="got the keyword position_bias"):
        model(input_ids, position_bias=torch.ones(8, 8))


def test_bad_arguments():
    with pytest.raises(TypeError, match="Linear: expected a transformers model"):
        sennit.hf.patch(torch.nn.Linear(1, 1))
    with pytest.raises(TypeError, match="context_parallel has type int"):
        sennit.hf.patch(plain("llama"), context_parallel=2)
    with pytest.raises(ValueError, match="several transformers models"):
        sennit.hf.patch(torch.nn.ModuleList([plain("llama"), plain("llama")]))


def test_a_prepared_mask_is_refused():
    with pytest.raises(NotImplementedError, match="prepared mask"):
        patched("llama")(tokens(1, 8), attention_mask=torch.zeros(1, 1, 8, 8))


def test_sinks_that_are_not_passed_on_are_never_dropped():
    model = patched("llama")
    model.model.layers[0].self_attn.sinks = torch.nn.Parameter(torch.zeros(2))
    with pytest.raises(NotImplementedError, match="has sinks, but does not pass s_aux"):
        model(tokens(1, 8))


@pytest.mark.gpu
def test_patch_warns_of_mixers_that_leave_the_tuned_route():
    with pytest.warns(RuntimeWarning, match="portable route in .*chunk_gated_delta_rule"):
        sennit.hf.patch(plain("olmo_hybrid", "cuda").half())
    with pytest.warns(RuntimeWarning, match="float32"):
        sennit.hf.patch(plain("llama", "cuda"))
    if torch.cuda.get_device_capability() == (9, 0):
        with warnings.catch_warnings():
            warnings.simplefilter("error", RuntimeWarning)
            for name in "qwen3_5", "kimi_linear", "nemotron_h", "llama", "olmo_hybrid":
                sennit.hf.patch(plain(name, "cuda").bfloat16())
