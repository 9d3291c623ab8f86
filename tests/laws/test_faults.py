"""Bad offsets and slots end in the CPU's error on a GPU too, with NaN and no state stored."""

import re
from random import Random

import pytest
import torch

import sennit
from support.checks import assert_same_bits, captured, run_python
from support.faults import refused
from support.records import records

pytestmark = pytest.mark.filterwarnings("ignore:sennit runs")

# Each function's argument.
OFFSETS = {
    "chunk_gated_delta_rule": "cu_seqlens",
    "chunk_kda": "cu_seqlens",
    "flash_attn_varlen_func": "cu_seqlens_q",
    "fused_recurrent_gated_delta_rule": "cu_seqlens",
    "fused_recurrent_kda": "cu_seqlens",
    "mamba_chunk_scan_combined": "cu_seqlens",
}
# Each function's indices, and the pool that they point into.
SLOTS = {
    "causal_conv1d_update": ("conv_state_indices", "conv_state"),
    "fused_recurrent_gated_delta_rule": ("ssm_state_indices", "initial_state"),
    "fused_recurrent_kda": ("ssm_state_indices", "initial_state"),
    "selective_state_update": ("state_batch_indices", "state"),
}
DRAWS = 12


def draws(name, argument):
    """Valid calls that have the argument, each with its generator."""
    randoms = (Random(f"{name} {seed}") for seed in range(100 * DRAWS))
    drawn = ((records()[name].draw(random), random) for random in randoms)
    usable = ((call, random) for call, random in drawn if len(call.tensors.get(argument, ())) > 0)
    return [next(usable) for _ in range(DRAWS)]


def far(random, indices, least):
    """A number of at least `least`. The low word of the last is a small one."""
    return random.choice([least, 2**31 - 1] + [2**32 + 1] * (indices.dtype == torch.int64))


def with_bad_offsets(call, argument, random):
    offsets = call.arguments[argument].clone()
    place = random.randrange(len(offsets))
    too_small = offsets[place - 1] - 1 if place else random.choice([-1, 1])
    offsets[place] = random.choice([too_small, far(random, offsets, 2**20)])
    return call.changed(**{argument: offsets})


def with_bad_slots(call, argument, pool, random):
    """Also gives the call in which the faulty sequences are padding."""
    slots, size = call.arguments[argument].clone(), len(call.arguments[pool])
    own, other = random.randrange(len(slots)), random.randrange(len(slots))
    slots[own] = far(random, slots, size) if own == other or slots[other] < 0 else slots[other]
    padded = slots.masked_fill(slots == slots[own], -1)
    return call.changed(**{argument: slots}), call.changed(**{argument: padded})


def cpu_error(call, argument):
    with pytest.raises(ValueError, match=rf"{argument}\[\d+\] is") as caught:
        call.to("cpu").forward()
    return re.escape(str(caught.value))


@pytest.fixture(params=["", "portable"], ids=["default", "portable"])
def _each_gpu_route(request, monkeypatch):
    monkeypatch.setenv("SENNIT_ROUTE", request.param)


@pytest.mark.usefixtures("_each_gpu_route")
@pytest.mark.parametrize("name", OFFSETS)
def test_bad_offsets_spoil_the_call(name, device):
    for valid, random in draws(name, OFFSETS[name]):
        bad = with_bad_offsets(valid, OFFSETS[name], random)
        call, results = bad.to(device), {}
        pools = [pool for pool in SLOTS.get(name, ())[1:] if pool in call.written]
        before = call.writes()
        with refused(cpu_error(bad, OFFSETS[name])):
            results = call.outputs()
        assert all(torch.equal(call.writes()[pool], before[pool]) for pool in pools)
        assert all(x.isnan().all() for x in results.values())
        assert results or device == "cpu"


@pytest.mark.parametrize("name", SLOTS)
def test_bad_slots_spoil_only_their_sequences(name, device):
    argument, pool = SLOTS[name]
    for valid, random in draws(name, argument):
        bad, padded = with_bad_slots(valid, argument, pool, random)
        call, padded = bad.to(device), padded.to(device)
        with refused(cpu_error(bad, argument)):
            results = call.outputs()
        if device == "cuda":
            assert_same_bits({n: x.nan_to_num() for n, x in results.items()}, padded.outputs())
        assert torch.equal(call.writes()[pool], padded.writes()[pool])


def conv_step(slots, pool):
    x, weight = torch.ones(len(slots), 600, device="cuda"), torch.ones(600, 4, device="cuda")
    return sennit.causal_conv1d_update(x, pool, weight, conv_state_indices=slots)


@pytest.mark.gpu
def test_the_next_call_raises_a_fault_once_and_does_not_run():
    pool, slots = torch.zeros(2, 600, 3, device="cuda"), torch.tensor([0, 2], device="cuda")
    conv_step(slots[1:], pool)
    torch.cuda.synchronize()
    with pytest.raises(ValueError, match="earlier call of causal_conv1d_update on cuda"):
        conv_step(slots[:1], pool)
    assert not pool.any()
    assert (conv_step(slots[:1], pool) == 1).all()


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [2, 129, 1024, 1500])
def test_a_replay_reports_a_slot_that_is_used_twice(batch):
    pool, slots = torch.zeros(batch, 600, 3, device="cuda"), torch.arange(batch, device="cuda")
    graph, out = captured(lambda: conv_step(slots, pool))
    slots[-1] = 0
    for _ in range(2):
        pool.zero_()
        with refused(rf"conv_state_indices\[{batch - 1}\] is 0 again"):
            graph.replay()
        faulty = (slots == 0)[:, None].expand_as(out)
        assert torch.equal(out.isnan(), faulty)
        assert torch.equal(pool.any(2), ~faulty)


FIRST_CALL_IS_CAPTURED = """
import pytest, sennit, torch
x, pool, weight = (torch.ones(shape, device="cuda") for shape in ((1, 8), (1, 8, 3), (8, 4)))
slots, graph = torch.tensor([1], device="cuda"), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    sennit.causal_conv1d_update(x, pool, weight, conv_state_indices=slots)
graph.replay()
pytest.raises(ValueError, sennit.synchronize).match("has 1 slots")
"""


@pytest.mark.gpu
def test_a_first_call_under_capture_reports():
    run_python(FIRST_CALL_IS_CAPTURED)
