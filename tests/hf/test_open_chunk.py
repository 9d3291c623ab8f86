"""A cache from `batch_invariant` outside it, and the other way round."""

import pytest
import torch

import sennit
from hf.cases import one_of_each, patched, tokens
from sennit.hf._cache import keyword_of, returned_cache
from support.checks import assert_within


@one_of_each
def test_the_cache_can_be_continued_outside_but_then_not_inside(name):
    model, ids = patched(name).eval(), tokens(2, 72)
    with torch.no_grad():
        with sennit.batch_invariant():
            cache = returned_cache(model(ids[:, :70], use_cache=True))
        got = model(ids[:, 70:71], **{keyword_of(model): cache}).logits
        assert_within({"logits": got}, {"logits": model(ids).logits[:, 70:71]}, {"logits": 1e-4})
        with sennit.batch_invariant(), pytest.raises(NotImplementedError, match="outside"):
            model(ids[:, 71:], **{keyword_of(model): cache})


@pytest.mark.parametrize("name", ["qwen3_5", "kimi_linear", "nemotron_h"])
def test_gradients_pass_through_the_open_chunk(name):
    model, ids = patched(name).eval(), tokens(2, 80)
    x = model.get_input_embeddings()(ids).detach().requires_grad_()
    with sennit.batch_invariant():
        whole = model(inputs_embeds=x, use_cache=False).logits[:, 70:]
        cache = returned_cache(model(inputs_embeds=x[:, :70], use_cache=True))
        rest = model(inputs_embeds=x[:, 70:], **{keyword_of(model): cache}).logits
    assert torch.equal(rest, whole)
    got, want = ({"x": torch.autograd.grad(y.square().sum(), x)[0]} for y in (rest, whole))
    assert_within(got, want, {"x": 1e-3})
