"""Dropout. A call's mask is read from another with the same seed, whose values are the identity."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import sennit
from ops.attention.cases import Case, assert_close, exact, run
from support.checks import assert_same_bits, named, offsets

P = 0.3
CASES = {
    "grouped": Case(batch=2, queries=150, keys=170, causal=True),
    "capped, with terms": Case(sizes=(128, 128), softcap=3.0, slopes=1, sink=torch.float32),
    "windowed": Case(sizes=(256, 200), dtype=torch.float16, window=(40, 9)),
    "wide": Case(sizes=(512, 512), queries=70, causal=True),
    "one query": Case(batch=3, queries=1, keys=250),
    "fp32": Case(sizes=(20, 9), dtype=torch.float32, queries=70),
}


def mask_of(device, batch, queries, keys, heads, p=P):
    """[B, H, Tq, Tk], which draws one seed."""
    q = torch.zeros(batch, queries, heads, 64, dtype=torch.bfloat16, device=device)
    v = torch.eye(keys, 256, dtype=q.dtype, device=device)[None, :, None].expand(batch, -1, 1, -1)
    return sennit.flash_attn_func(q, v[..., :64], v, p)[..., :keys].transpose(1, 2) > 0


def seeded(function, *arguments, seed=5):
    torch.manual_seed(seed)
    return function(*arguments)


@pytest.mark.sanitizer
@pytest.mark.untuned
@named(CASES)
def test_both_passes_drop_the_same_weights(case, route):
    arguments, do = case.make(route.device)
    sizes = case.batch, case.queries, arguments["k"].shape[1], case.heads
    kept = seeded(mask_of, route.device, *sizes).double() / (1 - P)
    got = seeded(run, arguments | {"dropout_p": P}, do)
    assert_close(got, exact(arguments | {"kept": kept}, do))


def test_a_packed_sequence_has_the_mask_of_a_dense_one(route):
    arguments, do = Case(batch=3, queries=70, causal=True, deterministic=True).make(route.device)
    want = seeded(run, arguments | {"dropout_p": P}, do)
    ends = offsets([70] * 3).to(route.device)
    packed = {name: arguments[name].flatten(0, 1) for name in "qkv"} | {"dropout_p": P}
    packed |= {"cu_seqlens_q": ends, "cu_seqlens_k": ends, "max_seqlen_q": 70, "max_seqlen_k": 70}
    got = seeded(run, arguments | packed, do.flatten(0, 1))
    for name in "out", "dq", "dk", "dv":
        assert torch.equal(got[name], want[name].flatten(0, 1)), name


@pytest.mark.parametrize("p", [0.02, 0.5, 0.9])
def test_the_mask_has_its_share_and_no_pattern(p, device):
    first, second = (seeded(mask_of, device, 2, 256, 256, 4, p, seed=n) for n in (1, 2))
    x, y = ((mask.double() - (1 - p)) / (p * (1 - p)) ** 0.5 for mask in (first, second))
    neighbours = [x * x.roll(1, axis) for axis in (1, 2, 3)]
    squares = neighbours[1] * neighbours[1].roll(1, 3)
    for z in x, x * y, x[0] * x[1], x * x.mT.tril(-1), *neighbours, squares:
        assert abs(z.sum()) < 5 * z.numel() ** 0.5
    for axis in 2, 3:
        assert 0.85 < x.sum(axis).var() / 256 < 1.15


def attend(q, k, v):
    return sennit.flash_attn_func(q, k, v, P, causal=True, deterministic=True)


def gradients(function, arguments, do):
    leaves = [arguments[name].detach().requires_grad_() for name in "qkv"]
    out = function(*leaves)
    out.backward(do)
    return {"out": out.detach()} | {name: x.grad for name, x in zip("qkv", leaves, strict=True)}


WRAPPERS = {
    "checkpoint": lambda *given: checkpoint(attend, *given, use_reentrant=False),
    "reentrant": lambda *given: checkpoint(attend, *given, use_reentrant=True),
    "compiled": lambda *given: torch.compile(attend, backend="aot_eager")(*given),
    "joined": lambda q, *kv: sennit.flash_attn_kvpacked_func(
        q, torch.stack(kv, 2), P, causal=True, deterministic=True
    ),
}


@named(WRAPPERS)
def test_a_seed_repeats_the_mask(case, device):
    call = Case(queries=40).make(device)
    want = seeded(gradients, attend, *call)
    assert not torch.equal(gradients(attend, *call)["out"], want["out"])
    assert_same_bits(seeded(gradients, case, *call), want)


@pytest.mark.gpu
def test_each_replay_of_a_graph_draws_anew():
    arguments, _ = replace(CASES["grouped"], batch=1).make("cuda")
    inputs, graph = [arguments[name] for name in "qkv"], torch.cuda.CUDAGraph()
    attend(*inputs)
    with torch.cuda.graph(graph):
        out = attend(*inputs)
    graph.replay()
    first = out.clone()
    graph.replay()
    assert not torch.equal(out, first)


def test_it_needs_torch_and_is_not_batch_invariant():
    q = np.zeros((1, 2, 1, 8), np.float32)
    with pytest.raises(NotImplementedError, match="draws from torch's generator"):
        attend(q, q, q)
    with sennit.batch_invariant(), pytest.raises(NotImplementedError, match="dropout"):
        attend(*[torch.from_numpy(q)] * 3)
