"""Calls `generate` on a tier, and compares it with transformers' loop on the same model."""

import pytest
import torch

import sennit.hf
from hf.cases import (
    assert_same_logits,
    padding,
    plain,
    tokens,
)
from sennit.hf._cache import returned_cache

STATES = "keys", "values", "conv_states", "recurrent_states"
STATES += "cumulative_length", "cumulative_length_linear"

each_tier = pytest.mark.parametrize("tier", ["fused", "captured"])


def on_tier(name, tier, device="cpu"):
    model = plain(name) if isinstance(name, str) else name
    return sennit.hf.patch(model, fuse=tier == "fused").to(device).eval()


def run(model, tier, *inputs, **options):
    options = {"max_new_tokens": 8, "do_sample": False, "disable_compile": True} | options
    with sennit.trace() as calls:
        output = model.generate(*inputs, **options)
    found = [call for call in calls if call.op == "generate"]
    assert [call.route for call in found] == [tier], found
    return output


def loop(model, *inputs, **options):
    """transformers' own."""
    options = {"max_new_tokens": 8, "do_sample": False, "disable_compile": True} | options
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    return type(model).generate(model, *inputs, **options)


def contents(cache):
    found = {}
    for index, layer in enumerate(cache.layers):
        for name in STATES:
            x = getattr(layer, name, None)
            if (x := x[0] if isinstance(x, dict) else x) is not None:
                found[f"{index}.{name}"] = torch.as_tensor(x).float()
    return found


def assert_same_output(got, want):
    __tracebackhide__ = True
    assert type(got) is type(want)
    assert list(got) == list(want)
    assert torch.equal(got.sequences, want.sequences)
    assert_same_logits(torch.stack(got.logits), torch.stack(want.logits))
    assert type(returned_cache(got)) is type(returned_cache(want))
    torch.testing.assert_close(
        contents(returned_cache(got)), contents(returned_cache(want)), atol=2e-3, rtol=1e-3
    )


def assert_like_the_loop(model, tier, *inputs, **options):
    """With a cache that is returned and with one that is not."""
    __tracebackhide__ = True
    whole = options | {"output_logits": True, "return_dict_in_generate": True}
    got, want = run(model, tier, *inputs, **whole), loop(model, *inputs, **whole)
    assert_same_output(got, want)
    assert torch.equal(run(model, tier, *inputs, **options), want.sequences)
    return got


def prompts(device="cpu"):
    mask = padding([(0, 0), (7, 0), (2, 0)], 9, device)
    return {"input_ids": tokens(3, 9, device), "attention_mask": mask}
