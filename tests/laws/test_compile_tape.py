"""The room that a compiled graph gives a scan's tape."""

import random

import pytest
import torch

from sennit._core import tape as _tape
from sennit._core.signature import DECLARED
from support.checks import assert_same_bits
from support.records import Example
from support.tracing import compiled, needs_whole_graphs


def delta_rule(device, heads, scalar_gate, packed):
    q, k, v = torch.empty(3, 1, 1, heads, 128, dtype=torch.bfloat16, device=device)
    g, cu_seqlens = v[..., 0] if scalar_gate else v, torch.zeros(2, dtype=torch.int32)
    inputs = (q, k, v, g, v[..., 0], None, None, None, cu_seqlens if packed else None)
    options = (None, *[False] * 5, None, False, scalar_gate)
    return _tape.describe(DECLARED["chunk_delta_rule"], (*inputs, *options, False))


def mamba(device, heads, gated, packed):
    x, B = (
        torch.empty(1, 1, *s, dtype=torch.bfloat16, device=device) for s in [(heads, 64), (1, 128)]
    )
    ids = torch.zeros(1, 1, dtype=torch.int32) if packed else None
    inputs = (x, x[..., 0], x[0, 0, :, 0], B, B, None, x if gated else None, None, None, ids)
    return _tape.describe(DECLARED["ssd_scan"], (*inputs, 64, False, [0.0, 1.0], False))


@pytest.mark.parametrize("setting", ["", "portable"])
@pytest.mark.parametrize("family", [delta_rule, mamba])
def test_the_bound_holds_at_every_size_and_is_close_at_real_ones(
    family, setting, device, monkeypatch
):
    monkeypatch.setenv("SENNIT_ROUTE", setting)
    rng = random.Random(0)
    for heads, variant, packed in [(1, 0, 0), (2, 1, 1), (16, 0, 1), (32, 1, 0), (96, 0, 0)]:
        scan = family(device, heads, bool(variant), packed)
        fixed, per_token, per_sequence = _tape.bound(scan)

        def room(batch, tokens, sequences, terms=(fixed, per_token, per_sequence)):
            return terms[0] + terms[1] * batch * tokens + terms[2] * sequences

        for _ in range(40 if device == "cpu" else 2000):
            tokens, sequences = round(2 ** rng.uniform(0, 18)), round(2 ** rng.uniform(0, 9))
            size = (1, tokens, sequences)
            if not scan.is_packed:
                size = (sequences, max(tokens // sequences, 1), sequences)
            assert scan.bytes(*size) <= room(*size), (heads, size)
        assert room(1, 8192, 1) <= 1.15 * scan.bytes(1, 8192, 1) + (32 << 20)


@pytest.mark.parametrize("name", ["chunk_kda", "mamba_chunk_scan_combined"])
@needs_whole_graphs
def test_too_little_room_costs_a_second_forward_and_a_warning(name, route, monkeypatch):
    call = Example(name, "dense")(route.device, tokens=200)
    monkeypatch.setattr(_tape, "tape_bytes", lambda *_: 16)
    torch.compiler.reset()
    with pytest.warns(RuntimeWarning, match="repeats the forward"):
        got = compiled(call, "eager").run()
    assert_same_bits(got, call.run())
