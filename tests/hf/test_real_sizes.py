"""At the sizes of real models, every mixer reads its inputs where they lie, on the tuned route."""

import contextlib
import itertools
from collections import Counter
from dataclasses import replace

import pytest
import torch

import sennit.hf
from hf.cases import MODELS, operations
from sennit._cli.bench import training

# The kernel by which a call stages a tensor that its route cannot take.
COPY = "tensor_copy"
# A mixer that is one node copies each gate's gradient, one number a head, to its projection's.
GATES = {"qwen3_5": 2, "kimi_linear": 0, "nemotron_h": 1}


@contextlib.contextmanager
def kernels():
    counts = Counter()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        yield counts
        torch.cuda.synchronize()
    counts.update({event.key: event.count for event in profile.key_averages()})


@pytest.mark.large
@pytest.mark.parametrize(
    "case", [training.QWEN, training.KIMI, training.NEMOTRON], ids=lambda case: case.family
)
def test_a_training_step_is_tuned_and_copies_no_input(case):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("no Hopper GPU")
    time_last = torch.zeros(1, 64, 64, dtype=torch.bfloat16, device="cuda")
    with kernels() as staged:
        sennit.causal_conv1d_fn(time_last, time_last[0, :, :4])
    assert COPY in staged

    model = sennit.hf.patch(replace(case, vocabulary=128).model("cuda"))
    input_ids = torch.randint(128, (2, 512), device="cuda")
    positions = torch.arange(512, device="cuda").expand(2, -1)
    padded = positions >= torch.tensor([[0], [77]], device="cuda")

    ways = {}, {"position_ids": positions % 200}, {"attention_mask": padded}
    scan, attention = f"{MODELS[case.family][2][0]}_backward", set()
    for inputs, use_cache in itertools.product(ways, (False, True)):
        with sennit.trace() as calls:
            with kernels() as forward:
                hidden = model.model(input_ids, use_cache=use_cache, **inputs).last_hidden_state
            with kernels() as backward:
                hidden.backward(torch.ones_like(hidden))
        assert {call.route for call in calls} == {"hopper"}
        assert scan in operations(calls)
        assert COPY not in forward
        assert backward[COPY] in (0, GATES[case.family] * sum(call.op == scan for call in calls))
        attention |= operations(calls)
    assert "flash_attn_func" in attention
