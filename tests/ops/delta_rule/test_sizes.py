"""Head sizes and dtypes that the kernels do not take as they are."""

from dataclasses import replace

import pytest
import torch

from ops.delta_rule.cases import (
    CPU_FLOAT32_LIMITS,
    REPEATED_KEY_LIMITS,
    Case,
    assert_close,
    assert_matches_recurrence,
    assert_training_and_inference,
    both_rules,
    chunked,
    exact,
    expected,
    gdn,
    recurrent,
    rows,
    run,
)
from support.checks import named

ODD = {
    "KDA, 1 x 1": Case(K=1, V=1, tokens=70, heads=4, norm=False, dtype=torch.float32),
    "KDA, 60 x 100": Case(K=60, V=100, tokens=70, heads=2, neg_eigval=True),
    "KDA, 13 x 509": Case(K=13, V=509, lengths=(20, 0, 9), spare=3, heads=2, v_first=True),
    "GDN, 100 x 60": gdn(K=100, V=60, lengths=(70, 0, 9), spare=3, v_first=True),
    "GDN, 3 x 300": gdn(K=3, V=300, tokens=20, neg_eigval=True),
    "GDN, 255 x 511": gdn(K=255, V=511, tokens=20, heads=1, group=4),
}


@pytest.mark.untuned
@named(ODD)
def test_odd_head_sizes_are_accurate(case, route):
    assert_matches_recurrence(case, route)


@pytest.mark.untuned
@named(ODD)
def test_odd_head_sizes_decode(case, route):
    case = replace(case, tokens=9)
    assert_close(run(case.make(route.device)[0], function=recurrent), expected(case, False))


@pytest.mark.untuned
@pytest.mark.sanitizer
@named({"KDA": Case(heads=2), "GDN": gdn()})
def test_padding_keeps_the_precision_of_float32(case, route):
    case = replace(case, K=5, V=259, tokens=9, dtype=torch.float32)
    assert_matches_recurrence(case, route, CPU_FLOAT32_LIMITS)


@named({"KDA": Case(K=125, V=121, tokens=70, heads=1), "GDN": gdn(K=121, V=127, tokens=70)})
def test_padded_heads_take_the_tuned_route_and_give_their_intermediate_states(case, route):
    assert_matches_recurrence(case, route)
    arguments = case.make(route.device)[0]
    with torch.no_grad():
        *_, states = chunked(**arguments, return_intermediate_states=True)
    first, second = arguments["initial_state"].cpu(), exact(rows(arguments, 0, 64))["final_state"]
    assert_close({"final_state": states.cpu()}, {"final_state": torch.stack([first, second], 1)})


@named(
    {
        "64 x 64": gdn(K=64, V=64, tokens=400, regime="slow"),
        "60 x 128, nothing fused": gdn(K=60, norm=False, gate=False, sigmoid=False, v_first=True),
        "96 x 192": gdn(K=96, V=192, lengths=(330, 0, 9), spare=5, heads=4, group=1),
        "256 x 256": gdn(K=256, V=256, tokens=200, regime="slow", v_first=True),
        "256 x 512, resets": gdn(K=256, V=512, lengths=(70, 3), heads=1, group=4, regime="resets"),
        "more scans than SMs": gdn(K=72, V=72, batch=17, tokens=130, gate=False),
    }
)
def test_the_gated_delta_rule_is_tuned_at_other_sizes(case, route):
    call = case.make(route.device)
    assert_close(run(*call), exact(*call, blocked=True))


@pytest.mark.sanitizer
@named({str(K): gdn(K=K, V=72, lengths=(66, 3), heads=1, gate=False) for K in (64, 96, 136)})
@pytest.mark.parametrize("neg_eigval", [False, True])
def test_narrow_and_wide_keys_stay_in_bounds(case, neg_eigval, route):
    assert_training_and_inference(replace(case, neg_eigval=neg_eigval), route)


@pytest.mark.parametrize("neg_eigval", [False, True])
def test_nearly_repeated_keys_of_256_stay_accurate(neg_eigval, route):
    case = gdn(K=256, V=64)
    steps = {"beta_mean": 5.4, "neg_eigval": neg_eigval}
    call = replace(case, tokens=600, regime="slow", repeated_keys=True, **steps).make(route.device)
    assert_close(run(*call), exact(*call, blocked=True), REPEATED_KEY_LIMITS)


@pytest.mark.large
@pytest.mark.filterwarnings("ignore:sennit runs")
@both_rules(Case(tokens=4096, heads=2, dtype=torch.float16, regime="slow", bias_shift=-4.5))
@pytest.mark.parametrize("neg_eigval", [False, True])
def test_fp16_is_accurate_where_nothing_damps_an_error(case, neg_eigval):
    call = replace(case, beta_mean=8.0, neg_eigval=neg_eigval).make("cuda")
    assert_close(run(*call), exact(*call, blocked=True))
