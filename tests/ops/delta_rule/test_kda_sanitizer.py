"""Small cases that together launch every KDA kernel. Their reference stays on the CPU.

docs/internals/adding-a-kernel.md says how to run them under compute-sanitizer.
"""

from dataclasses import replace

import pytest
import torch

import sennit
from ops.delta_rule.cases import Case, assert_close, assert_training_and_inference, exact, run
from support.checks import named

pytestmark = pytest.mark.sanitizer


@named(
    {
        "dense": Case(batch=2, tokens=70),
        "packed, grouped": Case(lengths=(70, 0, 5), spare=9, heads=2, group=2, v_first=True),
        "resets, fp32 g": Case(tokens=70, regime="resets", g_dtype=torch.float32),
        "nothing fused": Case(
            tokens=70, heads=1, norm=False, gate=False, sigmoid=False, state=False
        ),
        "beta above 1": Case(lengths=(70, 0, 5), spare=9, heads=1, group=2, neg_eigval=True),
        # The shortest sequence that the hopper route cuts in three, and so has to chain.
        "cut": Case(lengths=(1025,), spare=2, heads=1, regime="mixed paths", gate=False),
    }
)
def test_chunk_kernels_stay_in_bounds(case, route):
    assert_training_and_inference(case, route)


@pytest.mark.untuned
@named(
    {
        "fp16, 24 x 40": Case(tokens=70, K=24, V=40, dtype=torch.float16),
        "fp16, 72 x 72": Case(tokens=9, heads=1, K=72, V=72, dtype=torch.float16),
        "bf16, 72 x 88": Case(tokens=70, heads=1, K=72, V=88),
        "fp32, 256 x 136": Case(tokens=70, K=256, V=136, dtype=torch.float32),
    }
)
def test_untuned_sizes_stay_in_bounds(case, route):
    assert_training_and_inference(case, route)


def test_copies_of_views_stay_in_bounds(route):
    arguments, do, dstate = Case(tokens=9, state_dtype=torch.bfloat16).make(route.device)
    arguments["q"], do = (x.mT.contiguous().mT for x in (arguments["q"], do))
    assert_close(run(arguments, do, dstate), exact(arguments, do, dstate))


@pytest.mark.untuned
@pytest.mark.parametrize("v_first", [False, True], ids=["K first", "V first"])
@named(
    {
        "one token": Case(batch=2, tokens=1),
        "packed": Case(lengths=(2, 0, 3), spare=2),
        "bf16 state": Case(batch=2, tokens=1, state_dtype=torch.bfloat16),
        "bf16 state, two tokens": Case(tokens=2, state_dtype=torch.bfloat16),
        "24 x 40": Case(tokens=2, K=24, V=40, dtype=torch.float16),
        "256 x 136": Case(tokens=2, K=256, V=136),
    }
)
def test_decode_stays_in_bounds(case, v_first, route):
    arguments, _, _ = replace(case, v_first=v_first).make(route.device)
    want = exact(arguments)
    in_place = arguments | {"inplace_final_state": True}
    assert_close(run(in_place, function=sennit.fused_recurrent_kda), want)


@pytest.mark.untuned
def test_decode_of_an_unaligned_state_stays_in_bounds(route):
    arguments, _, _ = Case(tokens=2).make(route.device)
    want = exact(arguments)
    state = torch.nn.functional.pad(arguments["initial_state"], (1, 0))[..., 1:]
    in_place = arguments | {"initial_state": state, "inplace_final_state": True}
    assert_close(run(in_place, function=sennit.fused_recurrent_kda), want)
