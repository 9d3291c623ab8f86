"""`flash_attn_varlen_func`: every sequence is as if it ran alone."""

import pytest
import torch

from ops.attention.cases import Case, assert_close, check, differentiate, exact, run
from support.checks import assert_same_bits, captured, named, offsets

RAGGED = (70, 0, 0, 130, 1, 9, 0)
UNEQUAL = ((5, 200), (0, 9), (140, 30), (7, 0), (0, 0), (64, 65))


@named(
    {
        "full": Case(lengths=RAGGED),
        "causal": Case(lengths=RAGGED, causal=True),
        "unequal sides": Case(lengths=UNEQUAL),
        "unequal sides, causal": Case(lengths=UNEQUAL, causal=True, deterministic=True),
        "window": Case(lengths=UNEQUAL, window=(20, 4), dtype=torch.float16),
        "softcap and scale": Case(lengths=RAGGED, softcap=3.0, scale=0.2),
        "spare rows": Case(lengths=UNEQUAL, spare=140, causal=True),
        "many in one tile": Case(lengths=(3, 2, 0, 5) * 12, causal=True, heads=6),
        "one sequence": Case(lengths=(129,), sizes=(192, 128)),
    }
)
def test_packed_batches_are_accurate(case, route):
    check(case, route)


@named(
    {
        "no rows": Case(lengths=(0, 0)),
        "no keys": Case(lengths=((3, 0), (2, 0))),
        "no queries": Case(lengths=((0, 3),)),
        "only spare rows": Case(lengths=(0,), spare=4),
    }
)
def test_empty_batches_give_zeros(case, route):
    arguments, do = case.make(route.device)
    for bound in (arguments["max_seqlen_q"] + arguments["max_seqlen_k"], 9):
        got = run(arguments | {"max_seqlen_q": bound, "max_seqlen_k": bound}, do)
        assert got["blind"].all()
        assert not any(got[name].any() for name in ("out", "dq", "dk", "dv"))


@pytest.mark.parametrize("bound", [131, 2**40, torch.tensor(200)], ids=str)
def test_max_seqlen_is_only_a_bound(bound, route):
    arguments, do = Case(lengths=RAGGED, causal=True, window=(50, 0)).make(route.device)
    loose = arguments | {"max_seqlen_q": bound, "max_seqlen_k": bound}
    assert_close(run(loose, do), exact(arguments, do))


@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
def test_nan_in_one_sequence_changes_no_bit_of_its_neighbours(causal, route):
    arguments, do = Case(lengths=(70, 30, 135), causal=causal, deterministic=True).make(
        route.device
    )
    want = run(arguments, do)
    for x in (arguments["q"], arguments["k"], arguments["v"], do):
        x[70:100] = torch.nan
    got = run(arguments, do)
    assert got["out"][70:100].isnan().all()
    names = ("out", "dq", "dk", "dv")
    assert_same_bits(*({n: torch.cat([r[n][:70], r[n][100:]]) for n in names} for r in (got, want)))


def test_rows_past_the_last_offsets_are_exactly_zero(route):
    got = run(*Case(lengths=(70, 3), spare=200).make(route.device))
    assert got["blind"][:, 73:].all()
    assert not any(got[name][73:].any() for name in ("out", "dq", "dk", "dv"))


def test_slices_of_one_projection_and_strided_offsets_are_taken(route):
    arguments, do = Case(lengths=RAGGED, key_heads=4, deterministic=True).make(route.device)
    q, k, v = torch.stack([arguments[name] for name in "qkv"], 1).unbind(1)
    strided = arguments["cu_seqlens_q"].repeat_interleave(2)[::2]
    views = arguments | {"q": q, "k": k, "v": v, "cu_seqlens_q": strided}
    assert_same_bits(run(views, do), run(arguments, do))


@pytest.mark.gpu
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_training_graph_follows_offsets_changed_in_place(deterministic, route):
    arguments, do = Case(lengths=(70, 0, 300, 9), causal=True, deterministic=deterministic).make(
        route.device
    )
    graph, got = captured(lambda: differentiate(arguments, do))
    for queries, keys in [((1, 65, 65, 200), (9, 65, 300, 0)), ((0, 0, 100, 0), (0, 0, 100, 0))]:
        arguments["cu_seqlens_q"].copy_(offsets(queries))
        arguments["cu_seqlens_k"].copy_(offsets(keys))
        graph.replay()
        assert_close(got, exact(arguments, do))
