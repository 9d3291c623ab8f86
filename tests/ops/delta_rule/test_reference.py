"""The references and the comparison are themselves right."""

import math

import pytest
import torch

from ops.delta_rule.cases import LIMITS, REGIMES, Case, assert_close, exact
from ops.delta_rule.reference import kda


def test_recurrence_matches_two_tokens_worked_by_hand():
    def tokens(*values):
        return torch.tensor(values, dtype=torch.float64)[None, :, None]

    q, k, v = tokens([1, 0], [1, 2]), tokens([1, 0], [0.6, 0.8]), tokens([4], [1.6])
    g, beta = tokens([0, 0], [math.log(0.5), 0]), tokens(0.5, 1)
    o, state = kda(q, k, v, g, beta, scale=1.0)
    # S = [2, 0] decays to [1, 0], recalls 0.6 for the second key, and so adds 1.0 of that key.
    assert o.flatten().tolist() == pytest.approx([2, 3.2])
    assert state.flatten().tolist() == pytest.approx([1.6, 0.8])


@pytest.mark.parametrize("regime", REGIMES)
def test_blocked_reference_equals_the_recurrence(regime):
    call = Case(lengths=(140, 0, 9), heads=1, group=2, K=16, V=24, regime=regime).make()
    assert_close(exact(*call, blocked=True), exact(*call), dict.fromkeys(LIMITS, 1e-5))


@pytest.mark.parametrize("factor", [1.008, math.nan, math.inf])
def test_comparison_rejects_a_result_past_the_limit(factor):
    want = torch.ones(4, dtype=torch.float64)
    with pytest.raises(pytest.fail.Exception, match="over the limit"):
        assert_close({"o": factor * want}, {"o": want})
