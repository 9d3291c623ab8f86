"""In the mode, a row from the cache has the bits that the whole forward gives it."""

import pytest
import torch

import sennit
from ops.attention.cases import Case
from support.checks import named

LENGTH, PAD, PAGE = 330, 5, 8
CASES = {
    "128": Case(sizes=(128, 128)),
    "256": Case(sizes=(256, 256), heads=8),
    "192, capped": Case(sizes=(192, 128), softcap=5.0),
    "windowed, with a sink": Case(window=(100, 0), sink=torch.float32),
    "512": Case(sizes=(512, 512), window=(70, 0)),
    "slopes": Case(slopes=1),
    "fp32": Case(sizes=(40, 24), dtype=torch.float32),
    "fp32 of 256": Case(sizes=(256, 256), dtype=torch.float32, heads=2),
}


@named(CASES)
def test_a_cached_row_has_the_forwards_bits(case, route):
    if route.name == "hopper" and case.dtype == torch.float32:
        pytest.skip("the hopper route takes no fp32")
    q, k, v, _ = case.draw(route.device, 0, (2, LENGTH), (2, LENGTH))
    q, options = 3 * q, case.options() | case.terms(route.device, 2) | {"causal": True}
    with sennit.batch_invariant():
        want = sennit.flash_attn_func(q, k, v, **options)
        for start, end in (0, 1), (63, 64), (64, 65), (127, 130), (150, 300), (329, 330):
            caches = [torch.nn.functional.pad(x, (0, 0, 0, 0, PAD, 1)) for x in (k, v)]
            for cache in caches:
                cache[:, :PAD] = cache[:, PAD + start :] = torch.nan
            given = q[:, start:end], *caches, k[:, start:end], v[:, start:end]
            pads = torch.full((2,), PAD, dtype=torch.int32, device=route.device)
            got = sennit.flash_attn_with_kvcache(
                *given, cache_seqlens=pads + start, cache_leftpad=pads, **options
            )
            assert torch.equal(got, want[:, start:end]), (start, end)

        # The pages before the window hold NaN.
        pages = [x[1, :320].clone().unflatten(0, (-1, PAGE)) for x in (k, v)]
        for each in pages if case.window[0] >= 0 else ():
            each[: (319 - case.window[0]) // PAGE] = torch.nan
        table = torch.arange(320 // PAGE, dtype=torch.int32, device=route.device)[None]
        got = sennit.flash_attn_with_kvcache(q[1:, 319:320], *pages, block_table=table, **options)
        assert torch.equal(got, want[1:, 319:320])
