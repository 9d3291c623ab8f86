"""Head sizes and dtypes that the kernels do not take as they are."""

from dataclasses import replace

import pytest
import torch

from ops.delta_rule.cases import (
    CPU_FLOAT32_LIMITS,
    Case,
    assert_close,
    assert_matches_recurrence,
    chunked,
    expected,
    gdn,
    recurrent,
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
    with torch.no_grad():
        *_, states = chunked(**case.make(route.device)[0], return_intermediate_states=True)
    arguments = case.make()[0]
    head = {name: arguments[name][:, :64] for name in ("q", "k", "v", "g", "beta")}
    want = torch.stack([arguments["initial_state"], chunked(**arguments | head)[1]], 1)
    assert_close({"final_state": states.cpu()}, {"final_state": want.double()})
