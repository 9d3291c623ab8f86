"""Seeded calls with a bad offset or index end in an error, with NaN and nothing stored."""

from random import Random

import pytest
import torch

import sennit
import sennit.layers
from ops.attention.cases import CACHES, CacheCase, Case, assert_close, differentiate, exact, run
from support.checks import assert_same_bits, captured, moved
from support.faults import refused

FAR = 2**31 - 1


def spoil_length(random, x, b, other):
    pages = x["block_table"].shape[1] if "block_table" in x else 1
    too_many = pages * x["k_cache"].shape[1] - x["k"].shape[1] + 1
    x["cache_seqlens"][b] = random.choice([too_many, FAR, -1])
    return [b]


def spoil_row(random, x, b, other):
    x["cache_batch_idx"][b] = random.choice([len(x["k_cache"]), FAR])
    return [b]


def share_row(random, x, b, other):
    x["cache_batch_idx"][b] = x["cache_batch_idx"][other]
    return [b, other]


def spoil_page(random, x, b, other):
    column = random.randint(0, int(x["cache_seqlens"][b]) // x["k_cache"].shape[1])
    x["block_table"][b, column] = random.choice([len(x["k_cache"]), FAR, -1])
    return [b]


def share_page(random, x, b, other):
    columns = x["cache_seqlens"] // x["k_cache"].shape[1]
    x["block_table"][b, columns[b]] = x["block_table"][other, columns[other]]
    return [b, other]


def read_written_page(random, x, b, other):
    columns = x["cache_seqlens"] // x["k_cache"].shape[1]
    if choices := [column for column in range(columns[b]) if column != columns[other]]:
        x["block_table"][b, random.choice(choices)] = x["block_table"][other, columns[other]]
        return [b]
    return share_page(random, x, b, other)


FAULTS = {
    spoil_length: "cache_seqlens",
    spoil_row: "cache_batch_idx",
    share_row: "cache_batch_idx",
    spoil_page: "block_table",
    share_page: "block_table",
    read_written_page: "block_table",
}


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("spoil", FAULTS, ids=lambda spoil: spoil.__name__)
def test_a_bad_index_spoils_only_its_sequences(spoil, seed, route):
    random, name = Random(f"{spoil.__name__} {seed}"), FAULTS[spoil]
    placements = {
        "cache_seqlens": {},
        "cache_batch_idx": {"indexed": True},
        "block_table": {"page": random.choice([1, 7, 16, 256])},
    }
    placement = placements[random.choice(list(placements)) if name == "cache_seqlens" else name]
    filled = tuple(random.randint(1, 300) for _ in range(random.choice([2, 5, 140])))
    tokens, splits = random.choice([1, 1, 3, 7, 40]), random.choice([1, 3])
    case = CacheCase(filled=filled, queries=tokens, new=tokens, splits=splits, **placement)
    valid = case.make()
    bad = {n: x.clone() if torch.is_tensor(x) else x for n, x in valid.items()}
    faulty = spoil(random, bad, *random.sample(range(len(filled)), 2))
    bad, valid = moved(bad, route.device), moved(valid, route.device)

    with refused(name):
        got = run(bad)
    # The CPU refuses the whole call.
    served = [b for b in range(len(filled)) if b not in faulty and route.device == "cuda"]
    valid |= {} if placement else {"cache_batch_idx": torch.arange(len(filled)).to(valid[name])}
    per_row = {"q", "k", "v", "cache_seqlens", "cache_batch_idx", "block_table"}
    want = run({n: x[served] if n in per_row else x for n, x in valid.items()})
    if route.device == "cuda":
        assert got["out"][faulty].isnan().all()
        assert got["lse"][faulty].isnan().all()
        assert torch.equal(got["out"][served], want["out"])
    assert_same_bits(*({n: x[n].nan_to_num() for n in CACHES} for x in (bad, valid)))


@pytest.mark.sanitizer
@pytest.mark.parametrize("side", ["cu_seqlens_q", "cu_seqlens_k"])
@pytest.mark.parametrize("keys", [140, 2048])
def test_bad_offsets_spoil_both_passes_and_leave_the_gpu_sound(keys, side, route):
    case = Case(lengths=(150, 0, (140, keys)), heads=2, key_heads=1, causal=True)
    arguments, do = case.make(route.device)
    q, k, v = (arguments[name].clone().requires_grad_() for name in "qkv")
    for values in ([-5, 400, FAR, 7], [0, 290, 0, 290], [0, -(2**31), 100, 291]):
        offsets = torch.tensor(values, dtype=torch.int32, device=route.device)
        with refused(side):
            out = sennit.flash_attn_varlen_func(
                **arguments | {"q": q, "k": k, "v": v, side: offsets}
            )
        with refused(side):
            gradients = torch.autograd.grad(out, (q, k, v), do)
        assert all(x.isnan().all() for x in (out, *gradients))
    assert_close(run(arguments, do), exact(*case.make()))


@pytest.mark.gpu
def test_a_small_max_seqlen_that_is_not_refused_changes_nothing(route):
    arguments, do = Case(lengths=(70, 130), window=(20, -1)).make(route.device)
    short = arguments | {"max_seqlen_q": 0, "max_seqlen_k": 22}
    assert_close(run(short, do), exact(arguments, do))


@pytest.mark.gpu
def test_a_replay_reports_a_full_cache(route):
    arguments = CacheCase(filled=(500, 3), spare=0).make(route.device)
    graph, got = captured(lambda: differentiate(arguments))
    arguments["cache_seqlens"] += 1
    with refused(r"cache_seqlens\[0\] is 501"):
        graph.replay()
    assert got["out"][0].isnan().all()
    assert got["out"][1].isfinite().all()


@torch.no_grad()
def test_a_layer_refuses_tokens_past_its_cache(device):
    torch.manual_seed(0)
    layer = sennit.layers.GatedAttention(64, 2, 64, device=device, dtype=torch.bfloat16)
    cache, x = layer.new_cache(1, max_length=4), torch.randn(1, 5, 64, device=device).bfloat16()
    layer(x[:, :4], cache=cache)
    before, out = cache.keys.clone(), None
    with refused(r"cache_seqlens\[0\] is 4"):
        out = layer(x[:, 4:], cache=cache)
    # On a GPU the layer's own next call may already raise the fault.
    assert out is None or out.isnan().all()
    assert torch.equal(cache.keys, before)
