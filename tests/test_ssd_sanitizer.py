"""Small cases that together launch every Mamba-2 kernel. Their reference stays on the CPU.

`test_kda_sanitizer.py` says how to run them under compute-sanitizer.
"""

import pytest
import torch

from checks import moved, named, offsets, only
from ssd_cases import (
    CHUNK_STATE,
    CUMSUM,
    OPERATIONS,
    SCAN,
    UPDATE,
    VARLEN,
    VARLEN_STATE,
    Case,
    assert_close,
    exact,
    run,
)

pytestmark = pytest.mark.sanitizer

PACKED = Case(lengths=(70, 0, 5), heads=3, groups=1)


def assert_matches(operation, make, route, **changes):
    __tracebackhide__ = True
    want = operation.exact(make("cpu") | changes)
    assert_close(operation.run(make(route.device) | changes), want)


def assert_training_and_inference(case, route):
    __tracebackhide__ = True
    want, call = exact(*case.training()), case.training(route.device)
    assert_close(moved(run(*call), "cpu"), want)
    assert_close(moved(run(call[0]), "cpu"), only(want, "out", "final_states"))


@named(
    {
        "dense": Case(batch=2, tokens=70),
        "packed, z": Case(lengths=(70, 1, 5), heads=5, groups=1, z=True, D="channel"),
        "nothing optional": Case(tokens=70, D=None, bias=False, softplus=False, state=False),
        "32 x 64": Case(tokens=70, heads=4, P=32, N=64),
        "80 x 128": Case(tokens=70, heads=4, P=80),
        "128 x 256": Case(tokens=70, heads=4, P=128, N=256),
        "long enough to be cut": Case(tokens=2049, heads=4, groups=1, rates=(1e-3, 1e-3)),
    }
)
def test_scan_kernels_stay_in_bounds(case, route):
    assert_training_and_inference(case, route)


@pytest.mark.untuned
@named(
    {
        "fp16, 5 x 7": Case(tokens=70, P=5, N=7, dtype=torch.float16),
        "fp32, 136 x 72": Case(tokens=70, P=136, N=72, dtype=torch.float32, z=True),
    }
)
def test_untuned_sizes_stay_in_bounds(case, route):
    assert_training_and_inference(case, route)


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
    """Their results are unspecified, but an illegal access would fail every later call."""
    operation = OPERATIONS[name]
    arguments = operation.make(PACKED, route.device)
    wild = torch.tensor([2**31 - 1, 70, -(2**31), 3, -1, 10**6, 0], dtype=torch.int32)
    for key, x in arguments.items():
        if torch.is_tensor(x) and not x.is_floating_point():
            for shift in range(3):
                values = wild.roll(shift).repeat(x.numel())[: x.numel()].view(x.shape)
                spoiled = arguments | {key: values.to(route.device)}
                operation.run(spoiled)
                if operation is SCAN:
                    run(spoiled, arguments["x"])
    assert_close(operation.run(arguments), operation.exact(operation.make(PACKED)))


@pytest.mark.untuned
def test_a_slot_past_the_pool_is_padding(route):
    arguments = Case(batch=2, tokens=1).update(route.device)
    before = arguments["state"].clone()
    got = UPDATE.run(
        arguments | {"state_batch_indices": torch.tensor([2, 2**32], device=route.device)}
    )
    assert not got["out"].any()
    assert torch.equal(got["state"], before)
