"""Attention's dropout in a patched model, and layers that drop queries."""

import copy

import pytest
import torch

import sennit.hf
from hf.cases import (
    MODELS,
    assert_equal_in_fp32,
    assert_same_logits,
    build,
    describe,
    padding,
    patched,
    tokens,
    train,
)
from support.checks import assert_same_bits

pytestmark = pytest.mark.filterwarnings("ignore:sennit runs")


@pytest.mark.parametrize("name", ["llama", "qwen3_5", "mistral"])
def test_dropout_acts_in_training_and_repeats_under_checkpointing(name, device):
    before = build(name, attention_dropout=0.3)
    model = sennit.hf.patch(copy.deepcopy(before)).to(device)
    input_ids, inputs = (
        tokens(2, 20, device),
        {"attention_mask": padding([(0, 0), (4, 0)], 20, device)},
    )
    assert_same_logits(model.eval()(input_ids).logits.cpu(), before.eval()(input_ids.cpu()).logits)

    def seeded(seed):
        torch.manual_seed(seed)
        return train(model, input_ids, **inputs)

    first = seeded(1)
    assert not torch.allclose(seeded(2)["logits"], first["logits"], atol=1e-2)
    model.gradient_checkpointing_enable()
    again = seeded(1)
    assert_same_bits({"logits": again["logits"]}, {"logits": first["logits"]})
    assert_equal_in_fp32(again, first)


@pytest.mark.skipif("gemma4" not in MODELS, reason="this transformers has no Gemma 4")
@pytest.mark.parametrize("kept", [1, 3])
def test_layers_that_keep_only_their_last_queries(kept, device):
    model, input_ids = patched("gemma4", device), tokens(2, 20, device)
    padded = {"attention_mask": padding([(0, 0), (18, 0)], 20, device)}
    for inputs in (
        {},
        padded,
        describe([[5, 15], [18, 2]], "position_ids", device) | {"use_cache": False},
    ):
        with torch.no_grad():
            got, want = (model(input_ids, logits_to_keep=n, **inputs).logits for n in (kept, 0))
        assert_same_logits(got, want[:, -kept:])
