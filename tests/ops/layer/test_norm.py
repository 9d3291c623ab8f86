"""The gated RMS norm, against float64."""

import pytest
import torch

from ops.layer import reference
from ops.layer.cases import DTYPES, norm, normal
from support.checks import LAYOUTS, assert_same_bits, converted, named, only

GATES = {"no gate": {"z": None}, "gate last": {}, "gate first": {"norm_before_gate": False}}


def test_the_reference_is_torchs_norm():
    x, weight = only(norm(dtype=torch.float64).arguments, "x", "weight").values()
    want = torch.rms_norm(x, weight.shape, weight, 1e-6)
    torch.testing.assert_close(reference.norm(x, weight, None), want)


@pytest.mark.parametrize("gate", GATES)
@named(DTYPES)
def test_every_dtype_and_gate_is_exact(case, gate, route):
    norm(dtype=case, group_size=128, **GATES[gate]).check(route.device)


@named(
    {
        "no rows": ((0, 3, 64), {}),
        "one dimension": ((64,), {}),
        "five dimensions": ((2, 1, 3, 2, 64), {}),
        "many rows": ((9000, 16), {}),
        **{f"{size} channels": ((5, size), {}) for size in (3, 136, 520, 5120, 8192, 8200)},
        "groups of 75": ((7, 300), {"group_size": 75}),
        "groups of 1024": ((7, 3072), {"group_size": 1024, "norm_before_gate": False}),
        "no bias": ((), {"bias": None}),
        "eps 0": ((), {"eps": 0}),
        "eps 2": ((), {"eps": 2.0}),
        "zeros": ((3, 64), {"x": torch.zeros(3, 64, dtype=torch.bfloat16)}),
        "fp32 weight": ((), {"weight": normal("cpu", torch.float32)(384)}),
        "fp32 gate": ((3, 64), {"z": normal("cpu", torch.float32)(3, 64)}),
        "saturated gate": ((3, 64), {"z": 200 * normal("cpu", torch.bfloat16)(3, 64)}),
    }
)
def test_every_size_and_option_is_exact(case, route):
    norm(*case[0], **case[1]).check(route.device)


@named(LAYOUTS)
def test_views_are_as_if_contiguous(case, route):
    call = norm(2, 9, 3, 128).to(route.device)
    assert_same_bits(call.changed(**converted(call.arguments, case)).run(), call.run())


@pytest.mark.parametrize("size", [8, 75, 128, 1024])
def test_nan_stays_in_its_group(size, route):
    call = norm(5, 3 * size, group_size=size).to(route.device)
    call.arguments["x"][2, size] = torch.nan
    want = torch.zeros(5, 3 * size, dtype=torch.bool)
    want[2, size : 2 * size] = True
    for name, x in only(call.run(), "out", "dx", "dz").items():
        assert torch.equal(x.isnan().cpu(), want), name


@named(
    {
        "scalar": ({"x": torch.ones(())}, r"x has shape \[\]"),
        "no channels": (
            {"x": torch.ones(3, 0), "weight": torch.ones(0), "bias": None, "z": None},
            "x has 0 channels",
        ),
        "weight": ({"weight": torch.ones(8)}, r"weight has shape \[8\]"),
        "gate": ({"z": torch.ones(384)}, r"z has shape \[384\]"),
        "negative eps": ({"eps": -1.0}, "eps is -1"),
        "NaN eps": ({"eps": torch.nan}, "eps is NaN"),
        **{f"groups of {n}": ({"group_size": n}, f"group_size is {n}") for n in (100, 0, -1)},
    }
)
def test_a_bad_call_is_refused(case):
    with pytest.raises(ValueError, match=case[1]):
        norm().changed(**case[0]).forward()
