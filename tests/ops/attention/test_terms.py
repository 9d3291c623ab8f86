"""Sinks, ALiBi, the rotary embedding, pages in a packed call, and head sizes of 1 to 512."""

import pytest
import torch

import sennit
from ops.attention.cases import CacheCase, Case, PagedCase, assert_close, check, exact, run
from support.checks import assert_same_bits, named

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
LENGTHS = (70, 0, (5, 140), (40, 9), (3, 0))

SINKS = {
    "as gpt-oss": Case(heads=8, key_heads=1, causal=True, window=(31, 0), sink=BF16),
    "packed, with rows that see nothing": Case(lengths=LENGTHS, spare=3, causal=True, sink=FP32),
    "capped": Case(sizes=(128, 128), dtype=FP16, softcap=2.0, sink=torch.float64),
    "no keys": Case(keys=0, queries=3, sink=BF16),
    "a few queries": Case(queries=2, keys=700, sink=BF16),
    "decode in parts": CacheCase(filled=(700, 0, 63), new=0, splits=5, sink=BF16),
    "prefill": CacheCase(queries=70, new=70, causal=True, sink=FP32),
}
SLOPES = {
    "grouped": Case(batch=2, queries=90, keys=150, slopes=2),
    "capped, with a sink": Case(sizes=(128, 128), causal=True, softcap=5.0, slopes=1, sink=FP32),
    "packed": Case(sizes=(256, 256), dtype=FP16, lengths=LENGTHS, spare=2, slopes=2),
    "decode": CacheCase(queries=2, new=2, causal=True, leftpad=(9, 0, 1), splits=3, slopes=2),
    "prefill": CacheCase(queries=70, new=70, page=16, slopes=1),
}
ROTARY = {
    "halves": CacheCase(queries=3, new=3, causal=True, rotary=64),
    "pairs, in pages": CacheCase(
        queries=70, new=70, window=(30, 5), page=7, rotary=48, interleaved=True
    ),
    "without a mask": CacheCase(dtype=FP16, queries=3, new=2, indexed=True, rotary=16),
    "more queries than keys": CacheCase(queries=5, new=1, spare=0, causal=True, rotary=32),
}
PAGES = {
    "causal": PagedCase(causal=True, spare=3),
    "with everything": PagedCase(sizes=(128, 72), page=1, window=(20, 3), sink=FP32, slopes=2),
    "large pages": PagedCase(sizes=(512, 512), page=256, causal=True),
}
SIZES = [(1, 1), (7, 3), (60, 100), (255, 257), (264, 8), (320, 512), (512, 512)]


@named(SINKS)
def test_sinks(case, route):
    check(case, route)


@named(SLOPES)
def test_slopes(case, route):
    check(case, route)


@named(ROTARY)
def test_rotary(case, route):
    check(case, route)


@pytest.mark.untuned
@named(PAGES)
def test_pages_in_a_packed_call(case, route):
    check(case, route)


@pytest.mark.untuned
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_any_head_size(sizes, dtype, route):
    check(Case(sizes=sizes, dtype=dtype, batch=2, queries=70, keys=101, causal=True), route)
    check(Case(sizes=sizes, dtype=dtype, lengths=LENGTHS, spare=3, window=(33, 2)), route)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_heads_of_512_count_as_tuned_and_decode(dtype, route):
    wide = {"sizes": (512, 512), "dtype": dtype, "causal": True}
    check(Case(queries=300, **wide), route)
    check(Case(queries=1, keys=600, **wide), route)
    check(CacheCase(filled=(600, 0, 63), **wide), route)
    check(CacheCase(queries=40, new=40, page=16, sink=dtype, **wide), route)


def test_sinks_at_the_ends_of_their_range(route):
    """The lowest are no sink, and the highest takes all the weight."""
    arguments, do = Case(queries=40, keys=30, causal=True).make(route.device)
    plain = run(arguments, do)
    sinks = torch.tensor([-torch.inf, -torch.inf, 1e4, 1e4], device=route.device)
    got = run(arguments | {"learnable_sink": sinks}, do)
    assert_close(got, exact(arguments | {"learnable_sink": sinks}, do))
    assert torch.equal(got["out"][:, :, :2], plain["out"][:, :, :2])
    assert not got["out"][:, :, 2:].any()


def test_rotary_changes_neither_q_nor_k(device):
    arguments = ROTARY["halves"].make(device)
    before = {name: arguments[name].clone() for name in "qk"}
    sennit.flash_attn_with_kvcache(**arguments)
    assert_same_bits({name: arguments[name] for name in "qk"}, before)
