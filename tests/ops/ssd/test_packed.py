"""`mamba_chunk_scan_combined` with `seq_idx` and `cu_seqlens`."""

from dataclasses import replace
from functools import partial
from itertools import pairwise

import pytest
import torch

import sennit
from ops.ssd.cases import PER_TOKEN, Case, assert_close, assert_trains_and_infers, exact, rows, run
from support.checks import assert_same_bits, named, offsets, only, poisoned_allocations

CASE = Case(lengths=(40, 7, 100, 30), z=True)


@named(
    {
        "one sequence": Case(lengths=(150,)),
        "around a chunk's size": Case(lengths=(63, 1, 64, 65, 63)),
        "whole chunks": Case(lengths=(64, 128, 64)),
        "many in one chunk": Case(lengths=(70, *[1, 2, 3] * 12, 40)),
        "every token alone": Case(lengths=(3, *[1] * 130)),
        "ids that skip": Case(lengths=(0, 0, 50, 0, 0, 0, 100)),
        "a short last one": Case(lengths=(128, 1)),
        "rows differ": Case(batch=3, lengths=(10, 100, 30)),
        "no initial states": Case(lengths=(70, 80), state=False),
        "z and D for each channel": Case(lengths=(70, 80), z=True, D="channel"),
        "int64": Case(lengths=(70, 80), index_dtype=torch.int64),
        "80 x 256": Case(lengths=(70, 3, 80), P=80, N=256),
        "128 x 64": Case(lengths=(70, 3, 80), P=128, N=64),
        "32 x 128": Case(lengths=(70, 3, 80), P=32),
    }
)
def test_the_state_restarts_where_the_id_changes(case, route):
    assert_trains_and_infers(case, route)


def test_each_sequence_is_as_if_run_alone(route):
    def one_by_one(seq_idx, initial_states, **arguments):
        outs = []
        for start, end in pairwise(offsets(CASE.lengths).tolist()):
            first = {"initial_states": initial_states} if start == 0 else {}
            out, states = sennit.mamba_chunk_scan_combined(**rows(arguments, start, end), **first)
            outs.append(out)
        return torch.cat(outs, 1), states

    call = CASE.training(route.device)
    assert_close(run(*call, function=one_by_one), exact(*call))


def test_only_changes_of_the_id_count(route):
    """The initial states feed the first sequence whatever its id, and all 64 bits are compared."""
    arguments, dout, dstates = CASE.training(route.device)
    far = arguments | {"seq_idx": (arguments["seq_idx"].long() + 7) << 32}
    assert_same_bits(run(far, dout, dstates), run(arguments, dout, dstates))


@pytest.mark.parametrize(
    "ids", [(5, 2, 5, 2), (-1, 0, 1, -1), (0, -1, 0, -1)], ids=["come back", "padding", "both"]
)
def test_padding_and_an_id_that_comes_back_are_sequences_of_their_own(ids, route):
    arguments, dout, _ = replace(CASE, state=False).training(route.device)
    arguments["return_final_states"] = False
    renamed = torch.tensor(ids, device=route.device)[arguments["seq_idx"]]
    assert_same_bits(run(arguments | {"seq_idx": renamed}, dout), run(arguments, dout))


@pytest.mark.parametrize("ids", [True, False], ids=["with ids", "alone"])
def test_offsets_separate_sequences_as_ids_do(ids, route):
    arguments, dout, dstates = Case(lengths=(0, 40, 0, 7, 100, 0)).training(route.device)
    want = run(arguments, dout, dstates)
    arguments["cu_seqlens"] = offsets((0, 40, 0, 7, 100, 0)).to(route.device)
    assert_same_bits(run(arguments | ({} if ids else {"seq_idx": None}), dout, dstates), want)


@pytest.mark.parametrize("spoiled", [0, 1, 2, 3])
def test_nan_stays_in_its_sequence(spoiled, route):
    arguments, dout, dstates = CASE.training(route.device)
    inside = arguments["seq_idx"] == spoiled

    def others():
        got = run(arguments, dout, dstates)
        kept = {name: got[name][~inside] for name in ("out", *(f"d{name}" for name in PER_TOKEN))}
        kept |= only(got, "dinitial_states") if spoiled != 0 else {}
        return kept | (only(got, "final_states") if spoiled != 3 else {})

    clean = others()
    for x in (dout, *only(arguments, *PER_TOKEN).values()):
        x[inside] = torch.nan
    assert_close(others(), clean)


def test_nan_stays_in_its_row(route):
    arguments, dout, dstates = Case(batch=3, tokens=70, z=True).training(route.device)
    names = ("out", "final_states", "dinitial_states", *(f"d{name}" for name in PER_TOKEN))

    def others():
        return {name: x[::2] for name, x in only(run(arguments, dout, dstates), *names).items()}

    clean = others()
    for x in (dout, dstates, *only(arguments, *PER_TOKEN, "initial_states").values()):
        x[1] = torch.nan
    assert_same_bits(others(), clean)


def assert_states_are_read_at(ends, arguments):
    __tracebackhide__ = True
    cu_seqlens = torch.tensor([0, *ends], device=arguments["x"].device)
    with poisoned_allocations():
        results = sennit.mamba_chunk_scan_combined(
            **arguments, cu_seqlens=cu_seqlens, return_varlen_states=True
        )
    states = torch.cat([exact(rows(arguments, 0, end))["final_states"] for end in ends])
    got = dict(zip(("out", "final_states", "varlen_states"), results, strict=True))
    assert_close(got, exact(arguments) | {"varlen_states": states})
    assert got["varlen_states"].dtype == arguments["C"].dtype


@named(
    {
        "the first ends in the first chunk": CASE,
        "whole chunks": Case(lengths=(64, 128, 64), state=False),
        "many in one chunk": Case(lengths=(70, 1, 2, 3, 1, 200)),
        "80 x 256": Case(lengths=(70, 3, 80), P=80, N=256),
    }
)
def test_varlen_states_are_those_after_each_sequence(case, route):
    assert_states_are_read_at(offsets(case.lengths)[1:].tolist(), case.scan(route.device))


def test_offsets_may_stop_before_the_ids_do(route):
    assert_states_are_read_at([40, 47, 130], CASE.scan(route.device))


def test_varlen_states_come_in_the_dtype_that_is_asked_for(route):
    arguments = CASE.scan(route.device) | {"cu_seqlens": offsets(CASE.lengths).to(route.device)}
    scan = partial(sennit.mamba_chunk_scan_combined, **arguments, state_dtype=torch.float32)
    _, final_states, states = scan(return_varlen_states=True)
    assert states.dtype == torch.float32
    assert_close({"states": states[-1:]}, {"states": final_states.double()})
    assert_same_bits({"out": scan()[0]}, {"out": scan(state_dtype=None)[0]})


def test_an_empty_sequence_has_the_state_that_it_starts_from(route):
    arguments = Case(lengths=(70, 9)).scan(route.device) | {"return_final_states": False}
    arguments["cu_seqlens"] = offsets((0, 70, 0, 0, 9)).to(route.device)
    with poisoned_allocations():
        _, states = sennit.mamba_chunk_scan_combined(**arguments, return_varlen_states=True)
    assert torch.equal(states[0], arguments["initial_states"][0].bfloat16())
    assert not states[2:4].any()


def test_varlen_states_rule_out_a_backward(route):
    arguments = CASE.scan(route.device) | {"cu_seqlens": offsets(CASE.lengths).to(route.device)}
    arguments["dt_bias"].requires_grad_()
    for result in sennit.mamba_chunk_scan_combined(**arguments, return_varlen_states=True):
        with pytest.raises(NotImplementedError, match="return_varlen_states"):
            result.sum().backward()
