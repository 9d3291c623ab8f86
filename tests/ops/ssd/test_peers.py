"""Mamba-2 against mamba_ssm's and megatron-core's own functions, where those are installed.

Triton compiles and tunes for each new shape, so all cases share one model's sizes. Either side may
be off by the documented limit, so the two may differ by twice that.
"""

from dataclasses import replace

import pytest
import torch

from ops.ssd.cases import (
    CHUNK_STATE,
    CUMSUM,
    LIMITS,
    SCAN,
    UPDATE,
    VARLEN,
    VARLEN_STATE,
    Case,
    assert_close,
    differentiate,
    run,
    widened,
)
from support.checks import named, offsets

pytestmark = pytest.mark.peers

MODEL = Case(heads=128, groups=8, chunk_size=128, rates=(0.01, 1.0))
PACKED = replace(MODEL, lengths=(300, 47, 5, 672))
BETWEEN = {name: 2 * limit for name, limit in LIMITS.items()}

MAMBA_SCAN = "mamba_ssm.ops.triton.ssd_combined"
MEGATRON_CHUNKS = "megatron.core.ssm.ops.ssd_chunk_state"


def assert_same_results(got, want):
    __tracebackhide__ = True
    assert_close(got, widened(want), BETWEEN)
    assert [x.dtype for x in got.values()] == [x.dtype for x in want.values()]


def assert_agrees(operation, module, make, route):
    __tracebackhide__ = True
    theirs, name = pytest.importorskip(module), operation.function.__name__
    function = getattr(theirs, name, None) or getattr(theirs, f"_{name}")
    want = operation._replace(function=function).call(make(route.device))
    assert_same_results(operation.run(make(route.device)), want)


@named({"plain": replace(MODEL, tokens=1024, state=False), "all": replace(PACKED, z=True)})
def test_training_agrees_with_mamba_ssm(case, route):
    theirs = pytest.importorskip(MAMBA_SCAN).mamba_chunk_scan_combined
    call = case.training(route.device)
    assert_same_results(run(*call), differentiate(theirs, *call))


def test_varlen_states_agree_with_mamba_ssm(route):
    def make(device):
        read = {"cu_seqlens": offsets(PACKED.lengths).to(device), "return_varlen_states": True}
        return replace(PACKED, z=True).scan(device) | read

    assert_agrees(
        SCAN._replace(returned=(*SCAN.returned, "varlen_states")), MAMBA_SCAN, make, route
    )


def test_the_state_update_agrees_with_mamba_ssm(route):
    def make(device):
        slots = torch.tensor([2, -1, 0, 3], dtype=torch.int32, device=device)
        case = replace(MODEL, batch=4, tokens=1, z=True)
        return case.update(device) | {"state_batch_indices": slots}

    assert_agrees(UPDATE, "mamba_ssm.ops.triton.selective_state_update", make, route)


def test_the_packed_scan_agrees_with_megatron(route):
    def make(device):
        picks = {"intermediate_chunk_indices": torch.tensor([7, 1], device=device)}
        # Its kernel reads initial and computed states through one pointer, so of one dtype.
        return PACKED.varlen(device) | picks | {"state_dtype": torch.float32}

    operation = VARLEN._replace(returned=("final_states", "states"))
    assert_agrees(operation, "megatron.core.ssm.ops.ssd_combined", make, route)


def test_the_cumsum_agrees_with_megatron(route):
    assert_agrees(CUMSUM, MEGATRON_CHUNKS, PACKED.cumsum, route)


def test_chunk_states_agree_with_megatron(route):
    assert_agrees(CHUNK_STATE, MEGATRON_CHUNKS, PACKED.chunk_state, route)


@pytest.mark.parametrize("mode", ["fixed", "indexed"])
def test_final_states_agree_with_megatron(mode, route):
    assert_agrees(
        VARLEN_STATE, MEGATRON_CHUNKS, lambda device: PACKED.varlen_state(device, mode), route
    )
