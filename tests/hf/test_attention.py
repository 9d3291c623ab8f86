"""Attention's dropout and odd head sizes in a patched model."""

import copy

import pytest
import torch

import sennit.hf
from hf.cases import assert_equal_in_fp32, assert_same_logits, build, padding, tokens, train
from hf.generate.checks import assert_like_the_loop, on_tier, prompts
from support.checks import assert_same_bits

pytestmark = pytest.mark.filterwarnings("ignore:sennit runs", "ignore:.*plain loop")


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


def test_generation_with_active_dropout_takes_the_plain_loop_and_drops(device):
    model = on_tier(build("llama", attention_dropout=0.3), "fused", device)
    assert_like_the_loop(model.eval(), "fused", **prompts(device))
    with sennit.trace() as calls:
        model.train().generate(**prompts(device), max_new_tokens=3)
    (tier,) = (call for call in calls if call.op == "generate")
    assert (tier.route, tier.reason) == ("plain", "LlamaAttention has active dropout")
    assert "flash_attn_with_kvcache" not in {call.op for call in calls}


def test_a_head_size_that_no_cache_call_takes_still_decodes(device):
    before = build("mistral", head_dim=12).eval()
    model = on_tier(copy.deepcopy(before), "captured", device)
    assert_like_the_loop(model, "captured", **prompts(device))
    options = prompts() | {"max_new_tokens": 12, "do_sample": False}
    patched = sennit.hf.patch(copy.deepcopy(before))
    assert torch.equal(patched.generate(**options), before.generate(**options))
