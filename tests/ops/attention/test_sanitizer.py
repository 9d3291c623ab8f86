"""Small cases that together launch every attention kernel. Their reference stays on the CPU.

`test_kda_sanitizer.py` says how to run them.
"""

from dataclasses import replace

import pytest
import torch

from ops.attention.cases import (
    HALVES,
    TUNED_SIZES,
    CacheCase,
    Case,
    PagedCase,
    assert_close,
    exact,
    run,
)
from support.checks import moved

pytestmark = pytest.mark.sanitizer

SMALL = {"heads": 2, "key_heads": 1, "causal": True}
DENSE = Case(queries=70, keys=135, **SMALL)
PACKED = Case(lengths=(135, 0, (5, 9)), spare=3, deterministic=True, softcap=9.0, **SMALL)
DECODE = CacheCase(filled=(135, 0), spare=0, page=8, splits=2, **SMALL)
PREFILL = CacheCase(filled=(9, 0), queries=40, new=40, spare=0, leftpad=(3, 0), splits=1, **SMALL)


def assert_accurate(case, device, **changes):
    call = replace(case, **changes).make()
    arguments, *do = call if isinstance(call, tuple) else (call,)
    got = run(moved(arguments, device), *(x.to(device) for x in do))
    assert_close(moved(got, "cpu"), exact(arguments, *do), turned="rotary_cos" in arguments)


@pytest.mark.parametrize("sizes", TUNED_SIZES, ids=str)
def test_training_stays_in_bounds(sizes, route):
    """Packing is a branch within each kernel, so one layout for each dtype reaches them all."""
    assert_accurate(PACKED, route.device, sizes=sizes)
    assert_accurate(DENSE, route.device, sizes=sizes, dtype=torch.float16)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("size", [64, 128])
def test_the_fewest_keys_for_a_fused_backward_stay_in_bounds(size, dtype):
    assert_accurate(DENSE, "cuda", queries=40, keys=2048, heads=1, sizes=(size, size), dtype=dtype)


@pytest.mark.untuned
def test_the_portable_fused_backward_stays_in_bounds(route):
    """It needs 1024 keys to a sequence, and a tile of 128 for each multiprocessor."""
    heads = torch.cuda.get_device_properties().multi_processor_count // 16 + 1
    many = {"heads": heads, "key_heads": heads, "sizes": (96, 72)}
    assert_accurate(DENSE, route.device, queries=37, keys=2050, dtype=torch.float16, **many)
    lengths = ((5, 2000), (35, 50))
    assert_accurate(PACKED, route.device, lengths=lengths, deterministic=False, softcap=0.0, **many)


@pytest.mark.untuned
@pytest.mark.parametrize("sizes", TUNED_SIZES, ids=str)
def test_the_cache_call_stays_in_bounds(sizes, route):
    for dtype in HALVES:
        assert_accurate(DECODE, route.device, sizes=sizes, dtype=dtype)
    assert_accurate(PREFILL, route.device, sizes=sizes)


@pytest.mark.untuned
@pytest.mark.parametrize("dtype", [*HALVES, torch.float32], ids=str)
@pytest.mark.parametrize("sizes", [(21, 50), (128, 96), (136, 248), (264, 512)], ids=str)
def test_sinks_slopes_and_any_size_stay_in_bounds(sizes, dtype, route):
    terms = {"sizes": sizes, "dtype": dtype, "sink": dtype, "slopes": 2}
    assert_accurate(PACKED, route.device, **terms)
    if sizes[0] % 8 == 0 and dtype == torch.bfloat16:
        assert_accurate(DECODE, route.device, **terms, rotary=32)
        assert_accurate(PagedCase(spare=3, **SMALL), route.device, **terms)


@pytest.mark.untuned
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("sizes", [(24, 40), (96, 72), (248, 136)], ids=str)
def test_other_sizes_stay_in_bounds(sizes, dtype, route):
    for case in (PACKED, DECODE):
        assert_accurate(case, route.device, sizes=sizes, dtype=dtype)
