"""In `batch_invariant`, a patched model gives a token the logits of its sequence alone."""

import peft
import pytest
import torch
from torch import nn

import sennit
import sennit.hf
from hf.cases import build, describe, operations, padding, results, sparse, tokens, with_vision
from support.checks import assert_within

pytestmark = pytest.mark.filterwarnings("ignore:.*slower portable route")

MODELS = {
    "qwen3_5": lambda: build("qwen3_5"),
    "qwen3_5_moe": sparse,
    "qwen3_next": lambda: sparse("qwen3_next"),
    "kimi_linear": lambda: sparse("kimi_linear"),
    "nemotron_h": lambda: sparse("nemotron_h", moe_latent_size=32),
    "llama": lambda: build("llama"),
    "qwen3": lambda: build("qwen3"),
}


def adapted(model, **options):
    names = {name.split(".")[-1] for name, x in model.named_modules() if type(x) is nn.Linear}
    names -= {"lm_head", "out_proj"} if model.config.model_type == "nemotron_h" else {"lm_head"}
    options = {"r": 12, "lora_alpha": 7, "init_lora_weights": False, **options}
    config = peft.LoraConfig(target_modules=sorted(names), **options)
    return peft.inject_adapter_in_model(config, model)


def ready(name, device, dtype=torch.bfloat16, lora=False):
    model = sennit.hf.patch(MODELS[name]().to(dtype))
    return (adapted(model) if lora else model).to(device).train()


@pytest.fixture(autouse=True)
def _in_the_mode():
    with sennit.batch_invariant():
        yield


def assert_equal(got, want):
    __tracebackhide__ = True
    differing = (got != want).flatten(0, -2).any(1).nonzero().flatten().tolist()
    assert got.shape == want.shape
    assert not differing, f"the logits differ first at {differing[:5]}"


def logits(model, ids, **inputs):
    return model(ids, use_cache=False, **inputs).logits


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("dtype", "lora"), [(torch.bfloat16, False), (torch.bfloat16, True), (torch.float32, True)]
)
def test_a_sequence_has_the_same_logits_in_any_batch(name, dtype, lora, device):
    model, ids = ready(name, device, dtype, lora), tokens(1, 140, device)
    want = logits(model, ids)[0]
    with torch.no_grad():
        assert_equal(logits(model, ids[:, :1])[0], want[:1])
        assert_equal(logits(model, ids[:, :67], logits_to_keep=2)[0], want[65:67])
        assert_equal(model(ids).logits[0], want)

    rows, mask = tokens(3, 150, device), padding([(10, 0), (3, 30), (0, 0)], 150, device)
    mask[2, 50:70] = 0
    for row, real in zip(rows, mask.bool(), strict=True):
        row[real] = ids[0, : real.sum()]
    got = logits(model, rows, attention_mask=mask, labels=rows)
    assert_equal(got[mask.bool()], torch.cat([want, want[:117], want[:130]]))

    packed = torch.cat([ids[:, :37], ids], 1)
    got = logits(model, packed, **describe([[37, 140]], "position_ids", device))
    assert_equal(got[0], torch.cat([want[:37], want]))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_next", "kimi_linear", "nemotron_h"])
@pytest.mark.parametrize("lora", [False, True])
def test_a_long_row_has_the_logits_of_its_start(name, lora):
    """It is long enough for the fused MLP, for joined weights and for a scan that is cut."""
    model = sennit.hf.patch(build(name, intermediate_size=2048).bfloat16())
    model, ids = (adapted(model, r=8) if lora else model).cuda().train(), tokens(1, 3100, "cuda")
    with sennit.trace() as calls:
        want = logits(model, ids, labels=ids)[0]
    assert "mlp" in operations(calls)
    with torch.no_grad():
        assert_equal(logits(model, ids[:, :9])[0], want[:9])
        assert_equal(logits(model, ids[:, :2900])[0], want[:2900])


@pytest.mark.parametrize("name", MODELS)
def test_logits_and_gradients_are_right(name):
    ids, mask = tokens(2, 70), padding([(9, 0), (0, 4)], 70)
    inputs, real = {"attention_mask": mask, "position_ids": mask.cumsum(1) - 1}, mask.bool()
    want, got = (
        results(model, logits(model.requires_grad_().train(), ids, **inputs)[real], ids[real])
        for model in (adapted(MODELS[name]()), sennit.hf.patch(adapted(MODELS[name]())))
    )
    assert_within(got, want, dict.fromkeys(want, 1e-3) | {"logits": 1e-4})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_autocast_changes_nothing_between_training_and_inference(dtype, device):
    model, ids = ready("qwen3_5_moe", device, dtype, lora=True), tokens(2, 70, device)
    model.get_input_embeddings().requires_grad_()
    with torch.autocast(device, torch.bfloat16):
        want = logits(model, ids)[1]
        with torch.no_grad():
            assert_equal(logits(model, ids[1:, :40])[0], want[:40])


def test_a_compiled_model_has_the_eager_bits():
    model, ids = ready("qwen3_5", "cpu"), tokens(1, 20)
    want = logits(model, ids)
    assert_equal(logits(torch.compile(model, backend="aot_eager"), ids), want)


def test_a_model_with_a_vision_tower_takes_text_only():
    (model, image), ids = with_vision(), tokens(1, 20)
    sennit.hf.patch(model)
    padded = {"attention_mask": padding([(5, 0)], 25)}
    got = logits(model, torch.cat([ids[:, :5], ids], 1), **padded)
    assert_equal(got[:, 5:], logits(model, ids))
    with pytest.raises(NotImplementedError, match="vision tower"):
        model(ids, **image)


def hooked(name):
    def change(model):
        model.get_submodule(name).register_forward_hook(lambda *_: None)

    return change


def replace_mlp(model):
    model.model.layers[0].mlp = nn.Sequential(nn.Linear(64, 64))


def adapt_head(model):
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["lm_head"]), model)


DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}
WINDOW = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 0}
UNCOVERED = {
    "family": ("mistral", {}, None, "head|family"),
    "fuse=False": ("llama", {}, lambda model: sennit.hf.patch(model, fuse=False), "fuse=False"),
    "rope": ("llama", DYNAMIC, None, "follows the batch's length"),
    "window": ("qwen3", WINDOW, None, "sliding window"),
    "activation": ("llama", {"hidden_act": "gelu"}, None, "GELU"),
    "dropout": ("llama", {}, lambda model: adapted(model, lora_dropout=0.1), "Dropout is active"),
    "dora": ("llama", {}, lambda model: adapted(model, use_dora=True), "Dora"),
    "hook": ("qwen3_5", {}, hooked("model.layers.0.linear_attn.out_proj"), "must be called"),
    "gate": ("kimi_linear", {}, hooked("model.layers.0.self_attn.forget_gate"), "has a hook"),
    "module": ("llama", {}, replace_mlp, "Sequential is not fused"),
    "head": ("llama", {}, adapt_head, "lm_head has an adapter"),
    "attention": ("llama", {}, lambda model: model.set_attn_implementation("sdpa"), "'sdpa'"),
}


@pytest.mark.parametrize(("name", "config", "change", "match"), UNCOVERED.values(), ids=UNCOVERED)
def test_what_is_not_covered_raises(name, config, change, match):
    model = sennit.hf.patch(build(name, **config))
    if change is not None:
        change(model)
    with pytest.raises(NotImplementedError, match=f"batch_invariant.*({match})"):
        logits(model.train(), tokens(1, 9))


def test_our_own_layers_raise():
    with pytest.raises(NotImplementedError, match=r"sennit\.layers"):
        sennit.layers.KDA(16, 1, 16)(torch.zeros(1, 1, 16))
