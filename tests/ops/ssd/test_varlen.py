"""`mamba_chunk_scan_combined_varlen`: chunks of any length, and the states that leave them."""

import numpy as np
import pytest
import torch

import sennit
from ops.ssd.cases import PER_TOKEN, VARLEN, Case, assert_close
from support.checks import assert_same_bits, named, offsets, poisoned_allocations

CASE = Case(lengths=(70, 3, 150, 30))
EVERY = {"return_intermediate_states": True}


@named(
    {
        "ragged": CASE,
        "one token": Case(lengths=(1,)),
        "around a chunk's size": Case(lengths=(63, 1, 64, 65, 63)),
        "empty sequences": Case(lengths=(0, 70, 0, 0, 5, 0)),
        "only empty sequences": Case(lengths=(0, 0)),
        "many sequences": Case(lengths=(1, 2, 3) * 12, heads=3, groups=1),
        "chunks of 1": Case(lengths=(20, 9), chunk_size=1),
        "chunks of 16": Case(lengths=(100, 50), chunk_size=16),
        "chunks of 256": Case(lengths=(300, 400), chunk_size=256),
        "slow to fastest": Case(lengths=(200, 100), chunk_size=128, rates=(1e-3, 20)),
        "growth": Case(lengths=(100, 50), A=(2, 3), rates=(0.005, 0.005)),
        "z and D for each channel": Case(lengths=(70, 30), z=True, D="channel"),
        "both limits": Case(lengths=(70, 30), limit=(0.002, 0.008)),
        "nothing optional": Case(
            lengths=(70, 0, 9), D=None, bias=False, softplus=False, state=False
        ),
        "int64, bf16 states": Case(
            lengths=(70, 30), index_dtype=torch.int64, state_dtype=torch.bfloat16
        ),
        "eight groups": Case(lengths=(70, 30), heads=24, groups=8),
        "80 x 256": Case(lengths=(70, 3, 80), P=80, N=256),
        "128 x 64": Case(lengths=(70, 3, 80), P=128, N=64),
        "32 x 128": Case(lengths=(70, 3, 80), P=32),
    }
)
def test_outputs_and_states_are_accurate(case, route):
    for asked in ({}, EVERY):
        got = VARLEN.check(case.varlen(route.device) | asked)
        assert got["states"].dtype == case.dtype


@pytest.mark.untuned
@named(
    {
        "fp16, 5 x 7": Case(lengths=(70, 0, 9), P=5, N=7, dtype=torch.float16),
        "fp32, 136 x 72": Case(lengths=(70, 0, 9), P=136, N=72, dtype=torch.float32, z=True),
    }
)
def test_other_sizes_and_dtypes_are_accurate(case, route):
    assert VARLEN.check(case.varlen(route.device))["states"].dtype == case.dtype


def test_short_and_empty_chunks_may_come_anywhere(route):
    arguments = Case(lengths=(134, 66)).varlen(route.device) | EVERY
    arguments["cu_chunk_seqlens"] = offsets((5, 64, 0, 1, 64, 0, 2, 64, 0)).to(route.device)
    arguments["seq_idx"] = torch.tensor([0] * 5 + [1] * 4, device=route.device)
    VARLEN.check(arguments)


def test_ids_pick_initial_states_in_any_order(route):
    arguments = CASE.varlen(route.device)
    arguments["seq_idx"] = torch.tensor([2, 0, 2, 1], device=route.device)[arguments["seq_idx"]]
    VARLEN.check(arguments)


@pytest.mark.parametrize("last", [0, -1], ids=["the id comes back", "padding"])
def test_the_state_restarts_after_an_empty_chunk_of_another_id(last, route):
    arguments = Case(lengths=(70, 0, 30)).varlen(route.device) | EVERY
    arguments["seq_idx"] = torch.tensor([0, 1, last], device=route.device)[arguments["seq_idx"]]
    VARLEN.check(arguments)


@pytest.mark.parametrize("picks", [[3, 0, 3, 1, -1], []], ids=["repeated and negative", "none"])
def test_intermediate_chunks_give_a_second_result(picks, route):
    arguments = CASE.varlen(route.device)
    every = VARLEN.exact(arguments | EVERY)["states"]
    indices = torch.tensor(picks, dtype=torch.int64, device=route.device)
    with poisoned_allocations():
        final, states = sennit.mamba_chunk_scan_combined_varlen(
            **arguments, intermediate_chunk_indices=indices
        )
    want = {"final_states": every[arguments["last_chunk_indices"]], "states": every[indices]}
    assert_close({"final_states": final, "states": states}, want)


@pytest.mark.parametrize(
    ("asked", "dtype"),
    [
        (torch.float32, torch.float32),
        (torch.float64, torch.float64),
        (np.float16, torch.float16),
        (np.dtype("float32"), torch.float32),
        ("bfloat16", torch.bfloat16),
    ],
    ids=["torch", "fp64", "numpy type", "numpy dtype", "name"],
)
def test_states_come_in_the_dtype_that_is_asked_for(asked, dtype, route):
    arguments = Case(lengths=(70, 9)).varlen(route.device) | {"state_dtype": asked}
    assert VARLEN.check(arguments)["states"].dtype == dtype


def test_out_may_have_gaps_and_a_dtype_of_its_own(route):
    arguments = CASE.varlen(route.device)
    tokens, heads, P = arguments["x"].shape
    wide = torch.full((tokens, heads, P + 3), 7.0, device=route.device)
    VARLEN.check(arguments | {"out": wide[..., 1:-2]})
    assert (wide[..., [0, -2, -1]] == 7).all()


def test_rows_outside_every_chunk_get_zeros_and_reach_nothing(route):
    arguments = CASE.varlen(route.device)
    want = VARLEN.exact(arguments)
    for name in arguments.keys() & {*PER_TOKEN, "out"}:
        spare = torch.full_like(arguments[name][:70], torch.nan)
        arguments[name] = torch.cat([spare[:5], arguments[name], spare])
    arguments["cu_chunk_seqlens"] += 5
    got = VARLEN.run(arguments)
    assert not got["out"][:5].any()
    assert not got["out"][-70:].any()
    assert_close(got | {"out": got["out"][5:-70]}, want)


@pytest.mark.parametrize("spoiled", [0, 1, 2])
def test_nan_stays_in_its_sequence(spoiled, route):
    arguments = CASE.varlen(route.device)
    start, end = offsets(CASE.lengths)[spoiled : spoiled + 2].tolist()

    def others():
        states, out = VARLEN.run(arguments).values()
        states = torch.cat([states[:spoiled], states[spoiled + 1 :]])
        return {"states": states, "out": torch.cat([out[:start], out[end:]])}

    clean = others()
    for name in arguments.keys() & PER_TOKEN:
        arguments[name][start:end] = torch.nan
    arguments["initial_states"][spoiled] = torch.nan
    assert_same_bits(others(), clean)


def test_cut_and_continue_equals_one_pass(route):
    arguments = Case(lengths=(200,)).varlen(route.device) | {"state_dtype": torch.float32}
    want, states = VARLEN.exact(arguments), arguments["initial_states"]
    for start, end in [(0, 77), (77, 200)]:
        piece = {
            name: arguments[name][start:end] for name in arguments.keys() & {*PER_TOKEN, "out"}
        }
        chunks = {
            name: x.to(route.device) for name, x in Case(lengths=(end - start,)).chunks().items()
        }
        states = VARLEN.run(arguments | piece | chunks | {"initial_states": states})["states"]
    assert_close({"states": states, "out": arguments["out"]}, want)
