"""Small cases that launch every kernel of the gated delta rule. See test_kda_sanitizer.py."""

import pytest
import torch

from ops.delta_rule.cases import (
    assert_bad_offsets_give_nan,
    assert_close,
    assert_training_and_inference,
    exact,
    gdn,
    recurrent,
    run,
)
from support.checks import named

pytestmark = pytest.mark.sanitizer


@named(
    {
        "dense": gdn(tokens=66, heads=1, group=1, gate=False, state=False),
        "packed, grouped": gdn(lengths=(9, 0, 5), spare=3, v_first=True),
        "8 to a group": gdn(tokens=130, heads=1, group=8, gate=False),
        "beta above 1": gdn(lengths=(70, 0, 5), spare=3, neg_eigval=True),
        # Long enough for the hopper route to cut it, and so to chain.
        "cut": gdn(tokens=1540, heads=1, group=1, gate=False),
    }
)
def test_chunk_kernels_stay_in_bounds(case, route):
    assert_training_and_inference(case, route)


@pytest.mark.untuned
@named(
    {
        "fp16, 24 x 40": gdn(tokens=9, K=24, V=40, dtype=torch.float16),
        "bf16, 72 x 88": gdn(tokens=70, heads=1, K=72, V=88, gate=False),
        "fp32, 136 x 136": gdn(
            tokens=9, heads=1, group=1, K=136, V=136, gate=False, dtype=torch.float32
        ),
    }
)
def test_untuned_sizes_stay_in_bounds(case, route):
    assert_training_and_inference(case, route)


def test_invalid_offsets_stay_in_bounds(route):
    for offsets in ([-(2**31), 2**31 - 1, 5], [0, 4, 2**40]):
        assert_bad_offsets_give_nan(gdn(lengths=(4, 6), heads=1, group=1, gate=False), offsets)


@pytest.mark.untuned
@named({"tuned": gdn(tokens=1, heads=1), "24 x 40": gdn(tokens=2, heads=1, K=24, V=40)})
def test_decode_stays_in_bounds(case, route):
    arguments, _, _ = case.make(route.device)
    assert_close(run(arguments, function=recurrent), exact(arguments))
