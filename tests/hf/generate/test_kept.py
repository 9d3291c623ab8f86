"""The captured tier's graph serves later calls, unless anything that it was made from changed."""

import gc
import weakref

import pytest
import torch

from hf.cases import build, tokens
from hf.generate.checks import assert_like_the_loop, loop, on_tier, prompts, run
from sennit.hf._cache import block
from sennit.hf._generate import _captured, _steps
from sennit.hf._generate._signature import Signature

pytestmark = pytest.mark.filterwarnings("ignore:sennit runs")


def replace_a_weight(model, monkeypatch):
    model.lm_head.weight = torch.nn.Parameter(-model.lm_head.weight)


def transpose_a_weight(model, monkeypatch):
    weight = model.model.layers[0].self_attn.o_proj.weight
    weight.data = weight.data.as_strided(weight.shape, (1, len(weight)))


def change_a_scale(model, monkeypatch):
    model.model.layers[0].self_attn.scaling *= 8


def change_the_config(model, monkeypatch):
    model.config.num_hidden_layers -= 1


def replace_an_activation(model, monkeypatch):
    model.model.layers[0].mlp.act_fn = torch.nn.Tanh()


def replace_a_function(model, monkeypatch):
    monkeypatch.setattr("transformers.models.llama.modeling_llama.rotate_half", torch.neg)


each_change = pytest.mark.parametrize(
    "change",
    [
        replace_a_weight,
        transpose_a_weight,
        change_a_scale,
        change_the_config,
        replace_an_activation,
        replace_a_function,
    ],
)


@pytest.fixture
def recordings(monkeypatch):
    found, record = [], _captured.Graph
    monkeypatch.setattr(_steps, "ROOM", 512)
    monkeypatch.setattr(_captured, "Graph", lambda *a, **k: found.append(1) or record(*a, **k))
    return found


@each_change
def test_a_signature_notices(change, monkeypatch):
    model, cpu = on_tier(build("llama"), "captured"), torch.device("cpu")
    run(model, "captured", **prompts())
    before = Signature(cpu, model)
    run(model, "captured", **prompts())
    assert before.still_is(Signature(cpu, model))
    change(model, monkeypatch)
    assert not before.still_is(Signature(cpu, model))


def test_a_signature_knows_whether_its_memory_is_still_there(monkeypatch):
    model = build("llama")
    signature = Signature(torch.device("cpu"), model).let_go()
    assert signature.is_readable()
    replace_a_weight(model, monkeypatch)
    assert not signature.is_readable()


@pytest.mark.gpu
def test_a_step_of_an_outdated_graph_leaves_no_trace_in_the_states(recordings):
    model = on_tier(build("qwen3_5"), "captured", "cuda")
    for eps in 1e-6, 1e-6, 1e-6, 0.5, 1e-6, 0.5:
        model.model.layers[0].input_layernorm.eps = eps
        assert_like_the_loop(model, "captured", **prompts("cuda"))


@pytest.mark.gpu
@each_change
def test_a_later_call_follows(change, monkeypatch, recordings):
    model = on_tier(build("llama"), "captured", "cuda")
    for _ in range(2):
        run(model, "captured", **prompts("cuda"))
    change(model, monkeypatch)
    assert_like_the_loop(model, "captured", **prompts("cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen3_5", "llama", "mamba2"])
def test_other_prompts_reuse_the_graph(name, recordings):
    model = on_tier(name, "captured", "cuda")
    for length in range(5, 25):
        ids = tokens(2, length, "cuda")
        assert torch.equal(run(model, "captured", ids), loop(model, ids))
    assert len(recordings) <= 8


@pytest.mark.gpu
def test_a_kept_graph_holds_no_weight():
    model = on_tier(build("llama"), "captured", "cuda")
    run(model, "captured", **prompts("cuda"))
    weight = weakref.ref(model.lm_head.weight)
    del model
    gc.collect()
    assert weight() is None


def test_a_large_cache_stays_where_it_is(device, monkeypatch):
    monkeypatch.setattr(block, "MOST_BYTES", 0)
    assert_like_the_loop(on_tier("qwen3_5", "captured", device), "captured", **prompts(device))
