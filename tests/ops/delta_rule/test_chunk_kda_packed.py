"""Packed rows: each sequence behaves as if it ran alone. Also the states between chunks."""

import math
from dataclasses import replace
from itertools import pairwise

import pytest
import torch

import sennit
from ops.delta_rule.cases import (
    PER_TOKEN,
    Case,
    assert_bad_offsets_give_nan,
    assert_close,
    assert_matches_recurrence,
    both_rules,
    chunked,
    exact,
    expected,
    gdn,
    rows,
    run,
)
from support.checks import assert_same_bits, named, only, poisoned_allocations
from support.faults import refused

ROW_RESULTS = ("o", "dq", "dk", "dv", "dg", "dbeta")
GATES = {"usual": Case(heads=2), "unbounded": Case(heads=2, regime="unbounded"), "GDN": gdn()}


@named(
    {
        "around a chunk": Case(lengths=(1, 63, 64, 65), regime="slow"),
        "empty in a row": Case(lengths=(0, 0, 70, 0, 0, 0, 5, 0), regime="slow"),
        "many in a chunk": Case(lengths=(1, 2, 3, 5, 8, 13) * 6, heads=2),
        "one sequence": Case(lengths=(130,)),
        "int64 offsets": Case(lengths=(100, 30), index_dtype=torch.int64),
        "no initial state": Case(lengths=(70, 0, 90), state=False),
        "grouped, V first": Case(lengths=(70, 90), heads=2, group=3, v_first=True),
        "resets": Case(lengths=(70, 3, 130), regime="resets"),
        "nothing fused": Case(lengths=(70, 90), norm=False, gate=False, sigmoid=False),
        "spare rows": Case(lengths=(70, 20), spare=140),
        "GDN, around a chunk": gdn(lengths=(1, 63, 0, 0, 64, 65), spare=70, regime="slow"),
        "GDN, many in a chunk": gdn(lengths=(1, 2, 3, 5, 8, 13) * 2, index_dtype=torch.int64),
        "GDN, resets": gdn(lengths=(70, 3, 66), regime="resets", v_first=True, state=False),
    }
)
def test_packed_sequences_are_accurate(case, route):
    assert_matches_recurrence(case, route)


@pytest.mark.parametrize("lengths", [(0, 0, 70, 0, 5, 0), (0, 0)], ids=["some", "all"])
@both_rules(Case(spare=3))
def test_empty_sequences_pass_their_state(case, lengths, route):
    arguments, do, dstate = replace(case, lengths=lengths).make(route.device)
    got = run(arguments, do, dstate)
    empty = [i for i, length in enumerate(lengths) if length == 0]
    assert torch.equal(got["final_state"][empty], arguments["initial_state"][empty])
    assert torch.equal(got["dinitial_state"][empty], dstate[empty])


@named(GATES)
def test_rows_past_the_last_offset_are_zero_and_never_read(case, route):
    case = replace(case, lengths=(70, 20), spare=140, group=2)
    arguments, do, dstate = case.make(route.device)
    clean = run(arguments, do, dstate)
    for x in (do, *only(arguments, *PER_TOKEN).values()):
        x[:, 90:] = math.nan
    got = run(arguments, do, dstate)
    assert_same_bits(got, clean)
    assert [name for name in ROW_RESULTS if got[name][:, 90:].any()] == []


@named(GATES)
@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
def test_nan_in_one_sequence_reaches_no_other(packed, case, route):
    shape = {"lengths": (70, 70, 70)} if packed else {"batch": 3, "tokens": 70}
    arguments, do, dstate = replace(case, **shape).make(route.device)

    def by_sequence(x):
        return x.view(3, 70, *x.shape[2:])

    def neighbours():
        got = run(arguments, do, dstate)
        results = {name: by_sequence(got[name]) for name in ROW_RESULTS}
        results |= only(got, "final_state", "dinitial_state")
        return {name: x[::2] for name, x in results.items()}

    clean = neighbours()
    for x in (do, *only(arguments, *PER_TOKEN).values()):
        by_sequence(x)[1] = math.nan
    arguments["initial_state"][1] = dstate[1] = math.nan
    assert_same_bits(neighbours(), clean)


INVALID_OFFSETS = {
    "negative": [-5, 40, 100],
    "not from 0": [7, 40, 100],
    "in the high word": [0, 40, 2**32 + 100],
    "decreasing": [0, 90, 30],
    "past the end": [0, 40, 101],
    "far out": [-(2**31), 2**31 - 1, 50],
}


@pytest.mark.parametrize("offsets", INVALID_OFFSETS.values(), ids=INVALID_OFFSETS)
@pytest.mark.parametrize("function", ["chunk_kda", "fused_recurrent_kda"])
@pytest.mark.parametrize("tokens", [100, 0])
@pytest.mark.filterwarnings("ignore:sennit runs")
def test_invalid_offsets_are_refused(function, offsets, tokens, device):
    arguments = rows(Case(lengths=(40, 60), heads=1).make(device)[0], 0, tokens)
    arguments["cu_seqlens"] = torch.tensor(offsets, device=device)
    with refused(r"cu_seqlens\[\d\] is"):
        getattr(sennit, function)(**arguments)


@pytest.mark.sanitizer
def test_invalid_offsets_stay_in_bounds(route):
    case = Case(lengths=(40, 60), heads=1, group=3)
    for offsets in INVALID_OFFSETS.values():
        assert_bad_offsets_give_nan(case, offsets)


def entering_states(arguments):
    """The float64 state before each chunk, as [B,NT,HV,...]."""
    packed = arguments.get("cu_seqlens")
    dense = arguments | {"cu_seqlens": None}
    spans = [(0, arguments["q"].shape[1])] if packed is None else pairwise(packed.tolist())
    states = []
    for i, (start, end) in enumerate(spans):
        state = arguments["initial_state"].cpu().double()
        state = state if packed is None else state[i : i + 1]
        for first in range(start, end, 64):
            states.append(state)
            chunk = rows(dense, first, min(first + 64, end)) | {"initial_state": state}
            state = exact(chunk)["final_state"]
    return torch.stack(states, 1)


def assert_intermediate_states(case, route, chunks, **options):
    arguments, _, _ = case.make(route.device)
    with torch.no_grad(), poisoned_allocations():
        o, final, states = chunked(**arguments, return_intermediate_states=True, **options)
    want = entering_states(arguments)
    assert (states.shape[1], states.dtype) == (chunks, case.dtype)
    assert_close({"o": o, "final_state": final}, expected(case, gradients=False))
    assert_close({"final_state": states[:, : want.shape[1]]}, {"final_state": want})
    assert not states[:, want.shape[1] :].any()


@pytest.mark.parametrize("v_first", [False, True], ids=["K first", "V first"])
@both_rules(Case(batch=2, tokens=130, heads=1, group=2, regime="slow"))
def test_intermediate_states_enter_each_chunk(case, v_first, route):
    assert_intermediate_states(replace(case, v_first=v_first), route, 3)


@pytest.mark.parametrize(
    ("options", "chunks"),
    [
        ({}, 5),
        ({"cu_seqlens_cpu": torch.tensor([0, 70, 70, 134, 199])}, 5),
        ({"use_graph": True}, 7),
    ],
    ids=["synchronised", "host offsets", "for a graph"],
)
@both_rules(Case(lengths=(70, 0, 64, 65), heads=2, regime="slow"))
def test_intermediate_states_restart_with_each_sequence(case, options, chunks, route):
    assert_intermediate_states(case, route, chunks, **options)


@pytest.mark.parametrize("stale", [[0, 33, 66, 67], [0, 1, 66, 131]], ids=["fewer", "more"])
def test_a_stale_host_copy_of_the_offsets_is_refused(stale, device):
    arguments, _, _ = Case(lengths=(1, 65, 1), spare=133, heads=1).make(device)
    arguments |= {"return_intermediate_states": True, "cu_seqlens_cpu": torch.tensor(stale)}
    with torch.no_grad(), refused("has 4 chunks of 64 tokens, but cu_seqlens_cpu has"):
        sennit.chunk_kda(**arguments)


@pytest.mark.untuned
def test_intermediate_states_follow_the_head_sizes_and_dtype(route):
    assert_intermediate_states(Case(K=24, V=40, dtype=torch.float32), route, 3)
