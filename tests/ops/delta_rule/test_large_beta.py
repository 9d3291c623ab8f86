"""A b above 1, for which the GPU routes take the precise kernels."""

from dataclasses import replace

import pytest
import torch

from ops.delta_rule.cases import (
    LIMITS,
    PER_TOKEN,
    REPEATED_KEY_LIMITS,
    Case,
    assert_close,
    both_rules,
    chunked,
    differentiate,
    exact,
    gdn,
    rows,
    run,
)
from support.checks import (
    assert_repeats_under_load,
    assert_same_bits,
    captured,
    named,
    only,
)

SPREAD = {"neg_eigval": True, "regime": "slow"}
# b is about 1.999 and next to nothing decays, so nothing damps an error.
NEAR_TWO = SPREAD | {"beta_mean": 8.0, "bias_shift": -4.5}
# The host cannot know b here. As drawn, it stays below 1.
GIVEN = Case(lengths=(130, 200), heads=2, group=2, sigmoid=False, regime="slow")


def assert_accurate(case, route):
    __tracebackhide__ = True
    call = case.make(route.device)
    limits = REPEATED_KEY_LIMITS if case.repeated_keys else LIMITS
    assert_close(run(*call), exact(*call, blocked=True), limits)


@both_rules(Case(tokens=700, heads=1, **NEAR_TWO))
@pytest.mark.parametrize("keys_differ", [None, 0.1, 0.02])
def test_beta_near_two_is_accurate(case, keys_differ, route):
    if keys_differ is not None:
        case = replace(case, repeated_keys=True, keys_differ=keys_differ)
    assert_accurate(case, route)


@pytest.mark.large
@both_rules(Case(tokens=16384, heads=4, **NEAR_TWO))
@pytest.mark.parametrize("repeated_keys", [False, True])
def test_errors_do_not_grow_over_16k(case, repeated_keys, route):
    assert_accurate(replace(case, repeated_keys=repeated_keys, keys_differ=0.02), route)


@pytest.mark.large
@named(
    {
        "many windows": Case(tokens=2100, heads=32, **NEAR_TWO),
        "packed, grouped": Case(lengths=(700, 0, 5, 900), spare=70, heads=8, group=3, **SPREAD),
        "resets": Case(tokens=1100, heads=8, neg_eigval=True, regime="resets", v_first=True),
        "GDN, batch": gdn(batch=3, tokens=700, heads=16, state=False, **NEAR_TWO),
        "GDN, packed": gdn(lengths=(130, 55, 0, 757), spare=9, heads=16, group=4, **SPREAD),
        "GDN, short sequences": gdn(lengths=(8,) * 40, heads=16, v_first=True, **SPREAD),
        "GDN, resets": gdn(tokens=1100, heads=8, neg_eigval=True, regime="resets"),
    }
)
def test_many_heads_and_sequences_are_accurate(case, route):
    assert_accurate(case, route)


@pytest.mark.large
@pytest.mark.untuned
def test_olmos_heads_are_accurate(route):
    assert_accurate(gdn(tokens=2100, heads=30, group=1, K=96, V=192, **NEAR_TWO), route)


@both_rules(Case(tokens=200, heads=1, repeated_keys=True, **NEAR_TWO))
def test_intermediate_states_are_accurate(case, route):
    arguments, _, _ = case.make(route.device)
    with torch.no_grad():
        states = chunked(**arguments, return_intermediate_states=True)[2]
    want = exact(rows(arguments, 0, 192), blocked=True)
    assert_close({"final_state": states[:, 3]}, only(want, "final_state"))


@both_rules(GIVEN)
def test_one_large_beta_changes_no_bit_of_another_sequence(case, route):
    arguments, do, dstate = case.make(route.device)
    before = run(arguments, do, dstate)
    arguments["beta"][0, -1, -1] = 2.0
    after = run(arguments, do, dstate)
    assert_close(after, exact(arguments, do, dstate, blocked=True))

    def first_sequence(results):
        tokens = {name: results[name][:, :130] for name in ("o", *(f"d{x}" for x in PER_TOKEN))}
        return tokens | {name: results[name][0] for name in ("final_state", "dinitial_state")}

    assert_same_bits(first_sequence(after), first_sequence(before))


@pytest.mark.gpu
@both_rules(GIVEN)
def test_a_graph_chooses_anew_in_each_replay(case, route):
    arguments, do, dstate = case.make(route.device)
    graph, results = captured(lambda: differentiate(chunked, arguments, do, dstate))
    for factor in (2.0, 0.5):
        arguments["beta"] *= factor
        graph.replay()
        assert_same_bits(results, run(arguments, do, dstate))


@pytest.mark.large
@both_rules(Case(lengths=(1500, 0, 900), heads=16, group=2, **SPREAD))
def test_the_precise_kernels_repeat_under_load(case, route):
    call = case.make(route.device)
    assert_repeats_under_load(lambda: differentiate(chunked, *call))
