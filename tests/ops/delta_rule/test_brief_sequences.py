"""Packed batches of many short sequences, which on a GPU have kernels of their own."""

from dataclasses import replace

import pytest
import torch

from ops.delta_rule.cases import (
    PER_TOKEN,
    Case,
    assert_close,
    assert_matches_recurrence,
    both_rules,
    chunked,
    exact,
    gdn,
    run,
)
from support.checks import assert_same_bits, moved, named, only

# Each length at which another launch takes over, and two that are too long for any.
LENGTHS = (3, 8, 33, 9, 0, 16, 17, 70, 32) + (1, 0, 0, 2) * 14
MANY = Case(lengths=LENGTHS, spare=3, state=False, heads=1, group=2, regime="slow")


@both_rules(MANY)
@pytest.mark.sanitizer
def test_brief_and_long_sequences_mix(case, route):
    want = exact(*case.make(), blocked=True)
    assert_close(moved(run(*case.make(route.device)), "cpu"), want)


@pytest.mark.untuned
@named(
    {
        "KDA, resets": replace(MANY, K=72, V=64, regime="resets", v_first=True),
        "KDA, steady -20": replace(MANY, K=64, V=64, regime="steady -20"),
        "GDN, wide": replace(MANY, scalar_gate=True, K=133, V=136, gate=False, neg_eigval=True),
        "GDN, nothing fused": replace(
            MANY, scalar_gate=True, K=64, V=64, norm=False, gate=False, sigmoid=False, v_first=True
        ),
    }
)
def test_other_sizes_and_options_are_accurate(case, route):
    assert_matches_recurrence(case, route)


@both_rules(MANY)
def test_nan_stays_in_its_sequence(case, route):
    arguments, do, _ = case.make(route.device)
    before = run(arguments, do)
    for name in PER_TOKEN:
        arguments[name][:, 3:11] = torch.nan
    after = run(arguments, do)
    for rows in (slice(0, 3), slice(11, None)):
        got, want = (
            {name: x[:, rows] for name, x in only(each, "o", "dq", "dk", "dv", "dg").items()}
            for each in (after, before)
        )
        assert_same_bits(got, want)


@pytest.mark.large
def test_memory_follows_the_tokens(route):
    def peak(length):
        case = gdn(lengths=(length,) * (2048 // length), heads=8, state=False)
        arguments = case.make(route.device)[0] | {"output_final_state": False}
        arguments["v"].requires_grad_()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        o, _ = chunked(**arguments)
        o.backward(torch.ones_like(o))
        return torch.cuda.max_memory_allocated() - before

    assert peak(8) < 2 * peak(1024)
