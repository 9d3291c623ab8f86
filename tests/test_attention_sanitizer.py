"""Small cases that together launch every attention kernel. Their reference stays on the CPU.

`test_kda_sanitizer.py` says how to run them.
"""

from dataclasses import replace

import pytest
import torch

from attention_cases import HALVES, TUNED_SIZES, CacheCase, Case, assert_close, exact, run
from checks import moved

pytestmark = pytest.mark.sanitizer

SMALL = {"heads": 2, "key_heads": 1, "causal": True}
CASES = [
    Case(queries=70, keys=135, **SMALL),
    Case(lengths=(135, 0, (5, 9)), spare=3, deterministic=True, softcap=9.0, **SMALL),
    # The fewest keys for which the hopper route fuses its backward.
    Case(queries=40, keys=2048, **SMALL),
    CacheCase(filled=(135, 0), spare=0, page=8, splits=2, **SMALL),
    CacheCase(filled=(9, 0), queries=70, new=70, spare=0, leftpad=(3, 0), splits=1, **SMALL),
]


def assert_all_cases(route, **changes):
    for case in CASES:
        call = replace(case, **changes).make()
        arguments, *do = call if isinstance(call, tuple) else (call,)
        got = run(moved(arguments, route.device), *(x.to(route.device) for x in do))
        assert_close(moved(got, "cpu"), exact(arguments, *do))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("sizes", TUNED_SIZES, ids=str)
def test_tuned_sizes_stay_in_bounds(sizes, dtype, route):
    assert_all_cases(route, sizes=sizes, dtype=dtype)


@pytest.mark.untuned
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("sizes", [(24, 40), (248, 136)], ids=str)
def test_other_sizes_stay_in_bounds(sizes, dtype, route):
    assert_all_cases(route, sizes=sizes, dtype=dtype)
