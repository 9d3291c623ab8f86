"""Which rows a patched model leaves to torch's attention, on a device that passes for Blackwell."""

import contextlib

import pytest
import torch

import sennit.hf
from hf.cases import build, padding, tokens
from sennit._cli.bench.reference import relative_error
from sennit.hf import _blackwell

ROWS = {
    "dense": ({}, {}, True),
    "padded on the right": ({}, {"attention_mask": padding([(0, 0), (0, 3)], 12)}, True),
    "padded on the left": ({}, {"attention_mask": padding([(0, 0), (3, 0)], 12)}, False),
    "packed": ({}, {"position_ids": torch.arange(12).expand(2, 12) % 6, "use_cache": False}, False),
    "a window": (
        {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 0},
        {},
        False,
    ),
    "batch invariant": ({}, {}, False),
}


@pytest.mark.parametrize("name", ROWS)
def test_only_plain_rows_go_to_torch_and_the_trace_says_so(name, monkeypatch):
    changes, inputs, goes = ROWS[name]
    model, ids = sennit.hf.patch(build("qwen3", **changes).bfloat16()), tokens(2, 12)
    with sennit.batch_invariant() if name == "batch invariant" else contextlib.nullcontext():
        want = model(ids, **inputs).logits
        monkeypatch.setattr(_blackwell, "_is_blackwell", lambda device: True)
        with sennit.trace() as calls:
            got = model(ids, **inputs).logits
    routes = {call.route for call in calls if call.op.startswith("flash_attn")}
    assert routes == {"torch" if goes else "cpu"}
    assert relative_error(got.detach(), want.detach()) < 2e-2


def test_a_continued_cache_stays_with_sennit(monkeypatch):
    model, ids = sennit.hf.patch(build("qwen3").bfloat16()), tokens(2, 12)
    monkeypatch.setattr(_blackwell, "_is_blackwell", lambda device: True)
    cache = sennit.hf._cache.returned_cache(model(ids[:, :7], use_cache=True))
    with sennit.trace() as calls:
        model(ids[:, 7:], past_key_values=cache)
    assert {call.route for call in calls if call.op.startswith("flash_attn")} == {"cpu"}
