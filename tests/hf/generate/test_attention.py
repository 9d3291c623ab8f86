"""Generation with attention that the cache call cannot take."""

import copy

import pytest
import torch

import sennit
from hf.cases import build
from hf.generate.checks import assert_like_the_loop, loop, on_tier, prompts

pytestmark = pytest.mark.filterwarnings("ignore:sennit runs")


def test_active_dropout_takes_the_plain_loop_and_drops(device):
    model = on_tier(build("llama", attention_dropout=0.3), "fused", device)
    assert_like_the_loop(model, "fused", **prompts(device))
    with sennit.trace() as calls:
        model.train().generate(**prompts(device), max_new_tokens=3)
    (tier,) = (call for call in calls if call.op == "generate")
    assert (tier.route, tier.reason) == ("plain", "LlamaAttention has active dropout")
    assert "flash_attn_with_kvcache" not in {call.op for call in calls}


def test_an_odd_head_size_is_captured(device):
    before = build("mistral", head_dim=12).eval()
    model = on_tier(copy.deepcopy(before), "captured", device)
    got = assert_like_the_loop(model, "captured", **prompts(device))
    assert torch.equal(got.sequences.cpu(), loop(before, **prompts()))
