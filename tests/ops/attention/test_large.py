"""Many tiles, more work than a GPU takes at once, and sizes at which 16 and 32 bits run out."""

from dataclasses import replace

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
from support.checks import assert_repeats_under_load, assert_same_bits, named, only, require_memory

pytestmark = pytest.mark.large

RESULTS = ("out", "dq", "dk", "dv")
RAGGED = (900, 0, (547, 700), 129, (300, 40), (0, 200), 1, 1025)

# Each has more than 132 tiles of 192 queries, and more than 132 tiles of 128 keys.
MANY = Case(batch=2, queries=1100, heads=16, key_heads=8)
# From 2048 keys on, the hopper route has another backward.
LONG = Case(queries=2100, heads=8, key_heads=8)
ARRANGEMENTS = {
    "long, causal": replace(LONG, causal=True),
    # Its 126 pairs of key tiles nearly fill an H100, which a causal backward needs to be fused.
    "long, causal, paired": replace(LONG, causal=True, heads=14, key_heads=14),
    "long, grouped": replace(LONG, batch=2, queries=500, keys=2300, heads=12, key_heads=4),
    "long, packed": replace(
        LONG, lengths=(70, (900, 2100), (0, 9), (300, 40)), spare=9, window=(1500, 7), softcap=9.0
    ),
    "long, packed, causal": replace(
        LONG, lengths=((70, 1300), 1100, (300, 2100), (9, 0)), spare=9, causal=True, heads=16
    ),
    "full": replace(MANY, queries=1000, keys=1150),
    "causal": replace(MANY, causal=True, heads=24),
    "window": replace(MANY, window=(300, 70), key_heads=16),
    "softcap": replace(MANY, softcap=5.0, spread=1.5, causal=True),
    "deterministic": replace(MANY, causal=True, deterministic=True),
    "packed": replace(MANY, lengths=RAGGED, spare=150, causal=True),
    "packed, deterministic": replace(MANY, lengths=RAGGED, window=(200, 9), deterministic=True),
}
DECODE = CacheCase(filled=(3000, 0, 1279, 517, 2048), heads=16, key_heads=4)
CACHE_ARRANGEMENTS = {
    "split": DECODE,
    "paged": replace(DECODE, page=256, queries=4, new=4, causal=True, window=(1000, 0)),
    "many sequences": replace(
        DECODE, filled=(300, 17, 129, 0, 64) * 8, leftpad=(70, 0, 1, 0, 64) * 8, indexed=True
    ),
    "prefill": replace(DECODE, filled=(700, 0), queries=600, new=600, causal=True, softcap=30.0),
}


@named(ARRANGEMENTS | CACHE_ARRANGEMENTS)
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("sizes", TUNED_SIZES, ids=str)
def test_every_tuned_kernel_is_accurate_on_many_tiles(sizes, dtype, case, route):
    check(replace(case, sizes=sizes, dtype=dtype), route)


@pytest.mark.untuned
@named({name: ARRANGEMENTS[name] for name in ("causal", "packed")} | {"split": DECODE})
@pytest.mark.parametrize(("size", "dtype"), [(96, torch.bfloat16), (128, torch.float32)], ids=str)
def test_untuned_kernels_are_accurate_on_many_tiles(size, dtype, case, route):
    check(replace(case, sizes=(size, size), dtype=dtype), route)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("size", [128, 256])
def test_16k_tokens_are_accurate_in_linear_memory(size, deterministic, route):
    case = Case(queries=16384, sizes=(size, size), causal=True, deterministic=deterministic)
    arguments, do = case.make(route.device)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    got = run(arguments, do)
    # One head's scores alone would take 16 times the bytes of q, or more.
    assert torch.cuda.max_memory_allocated() - before < 12 * arguments["q"].nbytes

    # Only the last queries see the last keys.
    want = exact(arguments | {"q": arguments["q"][:, -300:]}, do[:, -300:])
    assert_close(*({name: r[name][:, -300:] for name in RESULTS} for r in (got, want)))


@named(
    {
        "16k queries": Case(queries=16384, keys=200, heads=8, key_heads=1),
        "16k keys": Case(queries=200, keys=16384, deterministic=True),
        "100k cached": CacheCase(filled=(100_000,), sizes=(128, 128)),
    }
)
def test_sums_over_one_long_side_are_accurate(case, route):
    check(case, route)


@pytest.mark.parametrize("sizes", TUNED_SIZES, ids=str)
def test_later_tokens_change_no_bit_of_earlier_outputs(sizes, route):
    arguments, _ = replace(MANY, sizes=sizes, causal=True).make(route.device)
    before = run(arguments)["out"]
    for name in "qkv":
        arguments[name][:, 709:] *= -8
    assert_same_bits({"out": run(arguments)["out"][:, :709]}, {"out": before[:, :709]})


@named(
    {
        "128": replace(ARRANGEMENTS["deterministic"], sizes=(128, 128)),
        "256, packed": replace(ARRANGEMENTS["packed, deterministic"], sizes=(256, 256)),
    }
)
def test_100_calls_under_load_give_the_same_bits(case, route):
    call = case.make(route.device)
    assert_repeats_under_load(lambda: differentiate(*call))


def as_packed(arguments, do):
    """A dense call as a packed one."""
    batch, tokens = do.shape[:2]
    offsets = torch.arange(batch + 1, dtype=torch.int32, device=do.device) * tokens
    packing = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    packing |= {"max_seqlen_q": tokens, "max_seqlen_k": tokens}
    return arguments | packing | {n: arguments[n].flatten(0, 1) for n in "qkv"}, do.flatten(0, 1)


def assert_last_sequences_are_accurate(arguments, do, count):
    """In a dense call, a packed one and one that takes k and v as caches."""
    want = exact(arguments | {name: arguments[name][-count:] for name in "qkv"}, do[-count:])
    want = only(want, *RESULTS)
    for call in [(arguments, do), as_packed(arguments, do)]:
        got = run(*call)
        got = {n: got[n].view(-1, *x.shape[1:])[-count:].clone() for n, x in want.items()}
        assert_close(got, want)
    cached = dict(zip(CACHES, (arguments["k"], arguments["v"]), strict=True))
    out = sennit.flash_attn_with_kvcache(arguments["q"][:, -1:], **cached)
    assert_close({"out": out[-count:]}, {"out": want["out"][:, -1:]})


def test_more_than_65535_sequences_are_accurate(route):
    arguments, do = Case(batch=66_000, queries=5, heads=1, key_heads=1).make(route.device)
    assert_last_sequences_are_accurate(arguments, do, 1000)


@pytest.mark.large(alone=True)
def test_tensors_of_more_than_2_to_the_31_elements_are_accurate(route):
    require_memory(60)
    batch = 2**31 // (128 * 16 * 128) + 2
    x = torch.randn(batch + 3, 128, 16, 128, dtype=torch.bfloat16, device=route.device)
    q, k, v, do = (x[first : first + batch] for first in range(4))
    assert_last_sequences_are_accurate({"q": q, "k": k, "v": v, "causal": True}, do, 2)
