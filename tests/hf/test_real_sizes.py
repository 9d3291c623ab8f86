"""At the sizes of real models, every mixer reads its inputs where they lie, on the tuned route."""

from dataclasses import replace

import pytest
import torch

import sennit.hf
from hf.cases import MODELS, operations
from sennit._cli.bench import training

# The kernel by which a call stages a tensor that its route cannot take.
COPY = "tensor_copy"


def kernels_of(work):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    return {event.key for event in profile.key_averages()}


@pytest.mark.large
@pytest.mark.parametrize(
    "case", [training.QWEN, training.KIMI, training.NEMOTRON], ids=lambda case: case.family
)
def test_a_training_step_is_tuned_and_copies_nothing(case):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("no Hopper GPU")
    time_last = torch.zeros(1, 64, 64, dtype=torch.bfloat16, device="cuda")
    assert COPY in kernels_of(lambda: sennit.causal_conv1d_fn(time_last, time_last[0, :, :4]))

    model = sennit.hf.patch(replace(case, vocabulary=128).model("cuda"))
    input_ids = torch.randint(128, (2, 512), device="cuda")
    positions = torch.arange(512, device="cuda").expand(2, -1)
    padded = positions >= torch.tensor([[0], [77]], device="cuda")

    def steps():
        for inputs in {}, {"position_ids": positions % 200}, {"attention_mask": padded}:
            for use_cache in False, True:
                hidden = model.model(input_ids, use_cache=use_cache, **inputs).last_hidden_state
                hidden.backward(torch.ones_like(hidden))

    with sennit.trace() as calls:
        kernels = kernels_of(steps)
    assert {call.route for call in calls} == {"hopper"}
    assert {f"{MODELS[case.family][2][0]}_backward", "flash_attn_func"} <= operations(calls)
    assert COPY not in kernels
