"""Small cases that together launch every Mamba-2 kernel. Their reference stays on the CPU.

`test_kda_sanitizer.py` says how to run them under compute-sanitizer.
"""

import contextlib
from functools import partial

import pytest
import torch

from ops.ssd import cases
from ops.ssd.cases import (
    CHUNK_STATE,
    CUMSUM,
    OPERATIONS,
    SCAN,
    UPDATE,
    VARLEN,
    VARLEN_STATE,
    assert_close,
    exact,
    run,
)
from support.checks import moved, named, offsets
from support.faults import faults_raised

pytestmark = pytest.mark.sanitizer

# Racecheck's time goes with the number of heads and chunks, so the cases have few.
Case = partial(cases.Case, heads=1, groups=1)
PACKED = Case(lengths=(70, 0, 5))


def assert_matches(operation, make, route, **changes):
    __tracebackhide__ = True
    want = operation.exact(make("cpu") | changes)
    assert_close(operation.run(make(route.device) | changes), want)


def assert_training(case, route):
    __tracebackhide__ = True
    got, want = moved(run(*case.training(route.device)), "cpu"), exact(*case.training())
    # These are signed sums, whose relative error says little about so few heads.
    for name in {"dA", "ddt_bias"} & want.keys():
        assert got.pop(name).isfinite().all()
        del want[name]
    assert_close(got, want)


@named(
    {
        "dense": Case(batch=2, tokens=70),
        "packed, z": Case(lengths=(70, 5), heads=2, groups=2, z=True, D="channel"),
        "many heads to a group": Case(tokens=20, heads=6, P=32, N=64),
        "nothing optional": Case(tokens=20, D=None, bias=False, softplus=False, state=False),
        "80 x 256": Case(tokens=70, P=80, N=256),
    }
)
def test_training_stays_in_bounds(case, route):
    assert_training(case, route)


@pytest.mark.parametrize("N", [64, 128, 256])
def test_a_row_that_is_long_enough_to_be_cut_stays_in_bounds(N, route):
    assert_matches(SCAN, Case(tokens=1537, N=N, rates=(1e-3, 1e-3)).scan, route)


@pytest.mark.untuned
@named(
    {
        "fp16, 5 x 7": Case(tokens=70, P=5, N=7, dtype=torch.float16),
        "fp32, 136 x 72": Case(tokens=70, P=136, N=72, dtype=torch.float32, z=True),
    }
)
def test_untuned_sizes_stay_in_bounds(case, route):
    assert_training(case, route)


@pytest.mark.parametrize("every", [False, True], ids=["last states", "every state"])
def test_packed_chunks_stay_in_bounds(every, route):
    assert_matches(VARLEN, PACKED.varlen, route, return_intermediate_states=every)


@pytest.mark.untuned
def test_packed_chunks_of_untuned_sizes_stay_in_bounds(route):
    assert_matches(VARLEN, Case(lengths=(70, 0, 5), P=5, N=7, dtype=torch.float32).varlen, route)


def test_varlen_states_stay_in_bounds(route):
    cu_seqlens = offsets(PACKED.lengths).to(route.device)
    out, final_states, states = SCAN.function(
        **PACKED.scan(route.device), cu_seqlens=cu_seqlens, return_varlen_states=True
    )
    want = exact(PACKED.scan())
    got = {"out": out, "final_states": final_states, "states": states[-1:]}
    assert_close(got, want | {"states": want["final_states"]})


@pytest.mark.untuned
@pytest.mark.parametrize(
    "operation",
    [UPDATE, CUMSUM, CHUNK_STATE, VARLEN_STATE],
    ids=["update", "cumsum", "chunk state", "varlen state"],
)
@named(
    {
        "bf16": PACKED,
        "80 x 256, bf16 states": Case(lengths=(70, 5), P=80, N=256, state_dtype=torch.bfloat16),
        "fp16, 5 x 7": Case(lengths=(70, 5), P=5, N=7, dtype=torch.float16, chunk_size=50),
        "fp16": Case(lengths=(70, 5), dtype=torch.float16, state_dtype=torch.float16),
        "fp32": Case(lengths=(70, 5), dtype=torch.float32, z=True),
    }
)
def test_the_other_functions_stay_in_bounds(case, operation, route):
    assert_matches(operation, lambda device: operation.make(case, device), route)


@pytest.mark.untuned
def test_an_update_with_dense_parameters_and_an_unaligned_state_stays_in_bounds(route):
    arguments = PACKED.update(route.device)
    arguments |= {name: arguments[name].contiguous() for name in ("dt", "A", "D", "dt_bias")}
    arguments["state"] = torch.nn.functional.pad(arguments["state"], (1, 0))[..., 1:]
    assert_close(UPDATE.run(arguments), UPDATE.exact(PACKED.update()))


@pytest.mark.parametrize("name", ["scan", "varlen", "cumsum", "chunk state", "varlen state"])
def test_invalid_indices_stay_in_bounds(name, route):
    """Most are faults, which other tests name. An illegal access would fail every later call."""
    operation = OPERATIONS[name]
    arguments = operation.make(PACKED, route.device)
    if operation is SCAN:
        arguments["cu_seqlens"] = offsets(PACKED.lengths).to(route.device)
    wild = torch.tensor([2**31 - 1, 70, -(2**31), 3, -1, 10**6, 0], dtype=torch.int32)
    for key, x in arguments.items():
        if torch.is_tensor(x) and not x.is_floating_point():
            for shift in range(3):
                values = wild.roll(shift).repeat(x.numel())[: x.numel()].view(x.shape)
                spoiled = arguments | {key: values.to(route.device)}
                with contextlib.suppress(ValueError), faults_raised():
                    operation.run(spoiled)
                if operation is SCAN:
                    spoiled |= {"seq_idx": None} if key == "cu_seqlens" else {"cu_seqlens": None}
                    with contextlib.suppress(ValueError), faults_raised():
                        run(spoiled, arguments["x"])
    assert_close(operation.run(arguments), operation.exact(operation.make(PACKED)))
