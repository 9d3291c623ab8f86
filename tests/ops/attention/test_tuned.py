"""What the tuned route does its own way: padded heads, stored dS, and its forward over a cache."""

from dataclasses import replace

import pytest
import torch

import sennit
from ops.attention.cases import CacheCase, Case, PagedCase, assert_close, check, exact, run
from support.checks import assert_same_bits, captured, named

pytestmark = pytest.mark.gpu

RAGGED = (300, 0, (147, 200), 129, (100, 40), 1)
PREFILL = CacheCase(filled=(200, 0, 77), queries=180, new=180, causal=True, sizes=(128, 128))


@pytest.mark.parametrize(
    "sizes",
    [(8, 56), (80, 80), (96, 96), (40, 96), (104, 72), (160, 8), (160, 160), (64, 200)],
    ids=str,
)
def test_heads_between_the_kernels_sizes_are_tuned(sizes, route):
    case = Case(sizes=sizes, heads=2, key_heads=1, causal=True)
    check(replace(case, batch=2, queries=200), route)
    check(replace(case, lengths=RAGGED, spare=3, dtype=torch.float16), route)
    for dtype in torch.bfloat16, torch.float16:
        check(replace(case, queries=130, keys=2050, causal=False, dtype=dtype), route)


@pytest.mark.large
def test_a_backward_in_waves_gives_each_sequence_its_own_gradients():
    """The dS of all five does not fit at once."""
    case = Case(batch=5, queries=4000, heads=8, key_heads=4, sizes=(256, 256), causal=True)
    arguments, do = replace(case, deterministic=True).make("cuda")
    got = run(arguments, do)
    for row in 0, 4:
        alone = arguments | {name: arguments[name][row : row + 1] for name in "qkv"}
        want = run(alone, do[row : row + 1])
        assert_same_bits({name: x[row : row + 1] for name, x in got.items()}, want)
    assert_close(want, exact(alone, do[4:]))


@named(
    {
        "dense": PREFILL,
        "rows and pads": replace(PREFILL, indexed=True, leftpad=(131, 0, 77), sizes=(64, 64)),
        "pages of 256": replace(PREFILL, page=256, sizes=(256, 256), dtype=torch.float16),
        "pages of 24, window": replace(PREFILL, page=24, window=(70, 0), sink=torch.float32),
        "no new keys": replace(PREFILL, new=0, causal=False, sizes=(80, 80)),
        "packed": PagedCase(lengths=((250, 300), (0, 9), (120, 63), (125, 0)), sizes=(128, 128)),
    }
)
def test_a_prefill_through_the_cache_is_accurate(case, route):
    check(case, route)


@pytest.mark.sanitizer
@named(
    {
        "prefill": replace(PREFILL, filled=(9,), queries=100, new=100, spare=0, page=16),
        "decode": CacheCase(filled=(135, 0), spare=0, page=8),
        "decode of 256": CacheCase(filled=(85, 0), new=0, spare=0, sizes=(256, 200)),
        "stored dS": Case(queries=70, heads=1, key_heads=1, sizes=(256, 256), causal=True),
    }
)
def test_small_cases_stay_in_bounds(case, route):
    with sennit.batch_invariant():
        check(case, route)


@pytest.mark.parametrize("page", [1, 7, 16, 160])
@pytest.mark.parametrize("sizes", [(64, 64), (96, 96), (192, 128), (256, 256)], ids=str)
def test_a_graph_of_a_decode_step_has_the_forwards_bits(sizes, page, route):
    case, room = Case(sizes=sizes, heads=8, spread=4.0), 1120
    q, k, v, _ = case.draw(route.device, 0, (3, room), (3, room))
    order = torch.randperm(3 * room // page, generator=torch.Generator().manual_seed(0)).cuda()
    pages = [x.view(-1, page, *x.shape[2:])[order] for x in (k, v)]
    table, rows = order.argsort().int().view(3, -1), torch.arange(3).cuda()
    lengths = torch.ones(3, dtype=torch.int32).cuda()
    with sennit.batch_invariant():
        want = sennit.flash_attn_func(q, k, v, causal=True)
        graph, got = captured(
            lambda: sennit.flash_attn_with_kvcache(
                q[rows, lengths - 1, None], *pages, cache_seqlens=lengths, block_table=table
            )
        )
    for each in (1, 80, 81), (128, 129, 1120), (1025, 640, 2):
        lengths.copy_(torch.tensor(each))
        graph.replay()
        assert torch.equal(got[:, 0], want[rows, lengths - 1]), each


def test_a_decode_whose_scores_take_several_rounds_has_the_forwards_bits():
    q, k, v, _ = Case(heads=32).draw("cuda", 0, (9, 200), (1, 256))
    table = torch.zeros(9, 1024, dtype=torch.int32).cuda()
    lengths = torch.full((9,), 200, dtype=torch.int32).cuda()
    with sennit.batch_invariant():
        keys, values = (x[:, :200].expand(9, -1, -1, -1) for x in (k, v))
        want = sennit.flash_attn_func(q, keys, values, causal=True)
        got = sennit.flash_attn_with_kvcache(
            q[:, -1:], k, v, cache_seqlens=lengths, block_table=table
        )
    assert torch.equal(got, want[:, -1:])
