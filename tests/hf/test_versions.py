"""On a transformers that we have not seen, `patch` proves itself on a tiny twin or refuses."""

import functools
import re
import sys
from pathlib import Path

import pytest
import torch
import transformers

import sennit.hf
from hf.cases import MODELS, SPARSE, every_model, plain, tokens, with_vision
from sennit.hf import _cache, _generate, _proof
from sennit.hf._fused import FUSED


@pytest.fixture
def unseen(monkeypatch):
    monkeypatch.setattr("transformers.__version__", "5.99.0")
    monkeypatch.setattr(_proof, "_proved", set())
    monkeypatch.setattr(_proof, "_tiers", {})


def test_the_extras_end_at_the_newest_minor_version_that_patch_trusts():
    project = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    assert set(re.findall(r'"transformers(.*?)"', project.split("[tool")[0])) == {
        f">=5.{_cache.OLDEST[1]},<5.{_cache.NEWEST[1] + 1}"
    }


@pytest.mark.parametrize(
    ("version", "trusted"),
    [("5.17.0", True), ("5.27.1", True), ("5.27.2", False), ("5.27.0.dev0", False)],
)
def test_which_versions_need_a_proof(version, trusted, monkeypatch):
    monkeypatch.setattr("transformers.__version__", version)
    assert _cache.is_tested_version() == trusted


@pytest.mark.parametrize("version", ["4.57.1", "5.16.2"])
def test_older_versions_are_refused(version, monkeypatch):
    model = plain("llama")
    monkeypatch.setattr("transformers.__version__", version)
    with pytest.raises(NotImplementedError, match=f"version {version}: sennit.hf needs 5.17"):
        sennit.hf.patch(model)


@every_model
def test_each_family_is_proved_and_the_random_state_is_kept(name, unseen):
    model = plain(name)
    state = torch.get_rng_state()
    sennit.hf.patch(model)
    assert len(_proof._proved) == 1
    tiers = set() if name in SPARSE else {"captured", "fused"} if name in FUSED else {"captured"}
    assert [each - {"plain"} for each in _proof._tiers.values()] == [tiers]
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("name", ["qwen3_5_moe", "kimi_linear", "nemotron_h", "llama"])
def test_the_twin_of_a_model_of_real_size_is_tiny(name, unseen, monkeypatch):
    twins, build = [], _proof.build_twin
    monkeypatch.setattr(_proof, "build_twin", lambda *args: twins.append(build(*args)) or twins[-1])
    with torch.device("meta"):
        config = getattr(transformers, MODELS[name][0])()
        model = transformers.AutoModelForCausalLM.from_config(config)
    sennit.hf.patch(sennit.hf.patch(model))
    assert len(twins) == 2
    assert list(_proof._tiers.values()) == [{"captured", "fused"}]
    assert twins[0].num_parameters() < 2e6


def changed(model, function, change, monkeypatch):
    module = sys.modules[type(model).__module__]
    original = getattr(module, function)
    monkeypatch.setattr(module, function, lambda *args, **kwargs: change(original(*args, **kwargs)))
    return model


@pytest.mark.parametrize(
    ("name", "function", "stage"),
    [
        ("qwen3_5", "l2norm", "a prefill"),
        ("kimi_linear", "causal_conv1d_update", "a decode step"),
        ("mamba2", "mamba2_selective_state_update", "a decode step"),
        ("lfm2", "causal_conv1d_fn", "a prefill"),
    ],
)
def test_a_mixer_whose_arithmetic_changed_is_refused(name, function, stage, unseen, monkeypatch):
    model = changed(plain(name), function, lambda x: x + 0.1, monkeypatch)
    with pytest.raises(NotImplementedError, match=rf"5\.99\.0, and .* differs .* in {stage}\."):
        sennit.hf.patch(model)
    with sennit.trace() as calls:
        model(tokens(1, 4))
    assert not calls


def test_a_layer_that_has_begun_to_mix_tokens_is_refused(unseen, monkeypatch):
    model = plain("llama")
    kind = type(model.model.layers[0].mlp)
    monkeypatch.setattr(kind, "forward", lambda self, x: x.cumsum(1))
    with pytest.raises(NotImplementedError, match="differs from the plain one"):
        sennit.hf.patch(model)


def test_a_model_whose_head_changed_does_not_generate_on_the_fused_tier(unseen, monkeypatch):
    model = plain("llama").eval()
    original = type(model).forward

    @functools.wraps(original)
    def forward(self, *args, **kwargs):
        output = original(self, *args, **kwargs)
        output.logits = output.logits.tanh()
        return output

    monkeypatch.setattr(type(model), "forward", forward)
    monkeypatch.setattr(_generate._obstacles, "_is_library_code", lambda forward: True)
    monkeypatch.setattr(_generate.Policy, "anywhere", True)
    with sennit.trace() as calls:
        sennit.hf.patch(model).generate(tokens(1, 4), max_new_tokens=3)
    assert [call.route for call in calls if call.op == "generate"][-1] == "captured"


def test_a_model_with_a_vision_tower_is_proved_by_its_text_model(unseen):
    sennit.hf.patch(with_vision()[0])
    assert list(_proof._tiers.values()) == [{"captured", "fused"}]
