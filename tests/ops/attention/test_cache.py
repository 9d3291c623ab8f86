"""`flash_attn_with_kvcache`. Unused slots always hold NaN, and the caches are compared too."""

import numpy as np
import pytest
import torch

import sennit
from ops.attention.cases import (
    CACHES,
    HALVES,
    TUNED_SIZES,
    CacheCase,
    Case,
    assert_close,
    check,
    differentiate,
    exact,
    run,
)
from support.checks import LAYOUTS, assert_same_bits, captured, converted, named, only


@named(
    {
        "one token": CacheCase(),
        "no append": CacheCase(new=0),
        "fills the last slot": CacheCase(spare=0),
        "several tokens": CacheCase(queries=5, new=5, causal=True),
        "several tokens, full": CacheCase(queries=5, new=5),
        "more new keys than queries": CacheCase(queries=2, new=70, causal=True),
        "more queries than keys": CacheCase(queries=70, new=2, causal=True),
        "a chunk of prefill": CacheCase(queries=140, new=140, causal=True),
        "window": CacheCase(queries=3, new=3, window=(40, 0)),
        "window on both sides": CacheCase(queries=9, new=9, window=(3, 2)),
        "softcap and scale": CacheCase(softcap=3.0, scale=0.2),
        "indexed": CacheCase(indexed=True),
        "left pad": CacheCase(leftpad=(77, 0, 63), queries=2, new=2, causal=True),
        "left pad over all keys": CacheCase(leftpad=(3, 0, 63), new=0, indexed=True),
        "pages of 256": CacheCase(page=256, filled=(600, 255, 256, 0), queries=2, new=2),
        "pages of 16": CacheCase(page=16, queries=20, new=20, causal=True),
        "pages of 1": CacheCase(page=1),
        "pages of 48, window": CacheCase(page=48, window=(60, 0)),
        "no splits": CacheCase(filled=(700, 5), splits=1),
        "3 splits": CacheCase(filled=(700, 5), splits=3, queries=2, causal=True),
        "more splits than keys": CacheCase(splits=1000),
        "no groups": CacheCase(heads=3, key_heads=3),
        "9 heads on 3": CacheCase(heads=9, key_heads=3, queries=7, new=7, causal=True),
        "24 heads on 1": CacheCase(heads=24, key_heads=1),
    }
)
def test_every_option_is_accurate(case, route):
    check(case, route)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("sizes", TUNED_SIZES, ids=str)
def test_tuned_sizes_are_accurate(sizes, dtype, route):
    check(CacheCase(filled=(300, 17), sizes=sizes, dtype=dtype), route)


@pytest.mark.untuned
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("sizes", [(8, 8), (24, 40), (136, 256)], ids=str)
def test_other_sizes_are_accurate(sizes, dtype, route):
    check(CacheCase(queries=3, new=3, causal=True, sizes=sizes, dtype=dtype), route)


@pytest.mark.parametrize("count", [70, np.int64(70)], ids=["int", "numpy"])
def test_one_number_counts_for_all_sequences(count, route):
    arguments = CacheCase(filled=(70, 70)).make(route.device)
    want = exact(arguments)
    assert_close(run(arguments | {"cache_seqlens": count}), want)


@pytest.mark.parametrize("page", [None, 16])
def test_without_lengths_the_whole_cache_counts(page, route):
    arguments = CacheCase(filled=(80, 80), new=0, spare=0, page=page).make(route.device)
    assert_close(run(arguments | {"cache_seqlens": None}), exact(arguments))


def test_a_cache_may_have_more_rows_than_the_batch(route):
    arguments = CacheCase().make(route.device)
    arguments |= {name: arguments[name][:2] for name in ("q", "k", "v", "cache_seqlens")}
    want = exact(arguments)
    assert_close(run(arguments), want)


def test_sequences_may_share_a_row_that_they_only_read(route):
    arguments = CacheCase(filled=(90, 90), new=0, indexed=True).make(route.device)
    arguments["cache_batch_idx"][1] = arguments["cache_batch_idx"][0]
    arguments["cache_seqlens"][1] = 40
    assert_close(run(arguments), exact(arguments))


def test_keys_are_stored_even_without_queries(route):
    arguments = CacheCase(new=3).make(route.device)
    want = only(exact(arguments), *CACHES)
    got = run(arguments | {"q": arguments["q"][:, :0]})
    assert got["out"].shape == (3, 0, 4, 64)
    assert_same_bits(only(got, *CACHES), want)


@pytest.mark.parametrize("batch", [0, 2])
def test_an_empty_cache_gives_zeros(batch, route):
    q = torch.ones(batch, 1, 2, 64, dtype=torch.bfloat16, device=route.device)
    got = run({"q": q, "k_cache": q[:, :0], "v_cache": q[:, :0]})
    assert got["blind"].all()
    assert torch.equal(got["out"], torch.zeros_like(q))


@pytest.mark.parametrize("layout", ["aligned slice", "heads before tokens", "tokens before batch"])
def test_strided_caches_are_updated_in_place(layout, route):
    arguments = CacheCase(queries=2, new=2, causal=True).make(route.device)
    want = exact(arguments)
    arguments |= {name: LAYOUTS[layout](arguments[name]) for name in CACHES}
    arguments |= {name: LAYOUTS["odd offset and pitch"](arguments[name]) for name in "qkv"}
    assert_close(run(arguments), want)


@pytest.mark.untuned
def test_caches_at_an_odd_offset_are_updated_in_place(route):
    arguments = CacheCase(queries=2, new=2, causal=True).make(route.device)
    want = exact(arguments)
    arguments |= {name: LAYOUTS["odd offset and pitch"](arguments[name]) for name in CACHES}
    assert_close(run(arguments), want)


def test_keys_and_values_may_interleave_in_one_buffer(route):
    arguments = CacheCase(page=16).make(route.device)
    want = exact(arguments)
    halves = torch.stack([arguments[name] for name in CACHES], 1).unbind(1)
    arguments["block_table"] = arguments["block_table"].T.contiguous().T
    assert_close(run(arguments | dict(zip(CACHES, halves, strict=True))), want)


def test_prefill_then_decode_equals_one_pass(route):
    arguments, _ = Case(batch=2, queries=120, causal=True).make(route.device)
    q, k, v = (arguments[name] for name in "qkv")
    caches = [torch.full_like(x, torch.nan) for x in (k, v)]
    filled, outputs = torch.zeros(2, dtype=torch.int32, device=route.device), []
    for step in [slice(0, 80), *(slice(t, t + 1) for t in range(80, 120))]:
        new = (k[:, step], v[:, step])
        outputs.append(
            sennit.flash_attn_with_kvcache(
                q[:, step], *caches, *new, cache_seqlens=filled, causal=True
            )
        )
        filled += step.stop - step.start
    assert filled.tolist() == [120, 120]
    got = {"out": torch.cat(outputs, 1), "k_cache": caches[0], "v_cache": caches[1]}
    assert_close(got, {"out": exact(arguments)["out"], "k_cache": k, "v_cache": v})


def test_the_same_call_gives_the_same_bits(route):
    arguments = CacheCase(filled=(900, 3), splits=5).make(route.device)
    assert_same_bits(run(arguments), run(arguments))


@pytest.mark.parametrize("new", [1, 9])
@pytest.mark.parametrize("page", [None, 16], ids=["a negative row", "a negative first page"])
def test_padding_stores_nothing_and_sees_no_key(page, new, route):
    case = CacheCase(filled=(40, 0, 0), new=new, page=page, indexed=page is None)
    arguments, name = case.make(route.device), "block_table" if page else "cache_batch_idx"
    per_row = ("q", "k", "v", "cache_seqlens", name)
    want = exact(arguments | {name: arguments[name][:1] for name in per_row})
    arguments[name][1:] = -1
    got = run(arguments)
    assert got["blind"][1:].all()
    assert not got["out"][1:].any()
    assert_close(got | {name: got[name][:1] for name in ("out", "lse", "blind")}, want)


def test_pages_that_the_window_has_left_may_be_anything(route):
    arguments = CacheCase(filled=(100,), page=16, window=(20, 0)).make(route.device)
    want = exact(arguments)
    arguments["block_table"][0, :5] = -1
    assert_close(run(arguments), want)


@pytest.mark.untuned
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_autocast_follows_the_cache(dtype, route):
    arguments = CacheCase(dtype=dtype).make(route.device)
    want = exact(arguments)
    with torch.autocast(route.device, torch.bfloat16):
        got = run(arguments | {name: arguments[name].float() for name in "qkv"})
    assert got["out"].dtype == dtype
    assert_close(got, want)


def test_a_read_only_cache_can_be_read():
    arguments = converted(CacheCase(dtype=torch.float32).make(), torch.Tensor.numpy)
    arguments["v_cache"].flags.writeable = False
    out = sennit.flash_attn_with_kvcache(**arguments | {"k": None, "v": None})
    assert np.isfinite(out).all()


@pytest.mark.gpu
def test_a_decode_graph_follows_lengths_changed_in_place(route):
    arguments = CacheCase(filled=(2000, 2000, 2000), indexed=True).make(route.device)
    graph, got = captured(lambda: differentiate(arguments))
    for filled in [(2001, 0, 700), (5, 1, 2001)]:
        arguments["cache_seqlens"].copy_(torch.tensor(filled))
        arguments["cache_batch_idx"].copy_(arguments["cache_batch_idx"].roll(1))
        want = exact(arguments)
        graph.replay()
        assert_close(got, want)
