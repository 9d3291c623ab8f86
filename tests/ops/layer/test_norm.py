"""The gated RMS norm, against float64."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.nn.functional import silu

import sennit
from ops.layer.backwards import rms_norm_gated_backward, rmsnorm_fn_backward
from support.calls import ROUNDED_ONCE, Call
from support.checks import (
    DTYPES,
    assert_last_rows_are_close,
    assert_repeats_under_load,
    assert_same_bits,
    named,
    only,
    require_memory,
)
from support.draws import (
    FLOATS,
    channels,
    flag,
    length,
    normal,
    other_parameters,
)
from support.records import Record

GATES = {"no gate": {"z": None}, "gate last": {}, "gate first": {"norm_before_gate": False}}


def reference(x, weight, bias, z=None, eps=1e-6, group_size=None, norm_before_gate=True):
    gate = 1 if z is None else silu(z)
    u = (x if norm_before_gate else x * gate).unflatten(-1, (-1, group_size or x.shape[-1]))
    out = (u * (u.square().mean(-1, keepdim=True) + eps).rsqrt()).flatten(-2) * weight
    out = out if bias is None else out + bias
    return out * gate if norm_before_gate else out


def norm(*shape, dtype=torch.bfloat16, device="cpu", seed=0, **options):
    """`options` replace arguments."""
    draw, shape = normal(device, dtype, seed), shape or (2, 35, 384)
    arguments = {"x": draw(*shape), "weight": draw(shape[-1]), "bias": draw(shape[-1])}
    arguments |= {"z": draw(*shape)} | options
    incoming, wrt = {"out": draw(*shape)}, ("x", "weight", "bias", "z")
    return Call(sennit.rmsnorm_fn, reference, arguments, incoming, ROUNDED_ONCE, dtype, wrt)


def draw_norm(random):
    dtype, groups, size = random.choice(FLOATS), random.randint(1, 4), channels(random)
    options = {"group_size": None if groups == 1 else size, "norm_before_gate": flag(random)}
    options |= {"z": None} if flag(random, 0.3) else {}
    rows = [random.randint(1, 3)] * random.randint(0, 2) + [length(random, 1, 70)]
    return other_parameters(random, norm(*rows, groups * size, dtype=dtype, **options))


def in_groups(size):
    options = {"eps": 1e-2, "group_size": size.head // 2, "norm_before_gate": False}
    return norm(2, size.tokens, 3, size.head, dtype=size.dtype, seed=size.seed, **options)


def gated_reference(x, g, weight, bias=None, activation="swish", eps=1e-6):
    return reference(x, weight, bias, eps=eps) * (
        g.sigmoid() if activation == "sigmoid" else silu(g)
    )


def gated(call):
    """The same tensors under the signature of `rms_norm_gated`."""
    x, weight, bias, g = only(call.arguments, "x", "weight", "bias", "z").values()
    arguments, wrt = {"x": x, "g": g, "weight": weight, "bias": bias}, ("x", "g", "weight", "bias")
    functions = {"function": sennit.rms_norm_gated, "reference": gated_reference}
    return replace(call, **functions, arguments=arguments, wrt=wrt)


def draw_gated(random):
    call = norm(length(random, 1, 70), 3, channels(random), dtype=random.choice(FLOATS))
    activation = random.choice(["swish", "silu", "sigmoid"])
    return gated(other_parameters(random, call)).changed(activation=activation)


def with_sigmoid(size):
    return gated(in_groups(size)).changed(activation="sigmoid", eps=1e-2)


RECORDS = {
    "rmsnorm_fn": Record(draw_norm, {"in groups": in_groups}),
    "rms_norm_gated": Record(draw_gated, {"sigmoid": with_sigmoid}),
}


def test_the_reference_is_torchs_norm():
    x, weight = only(norm(dtype=torch.float64).arguments, "x", "weight").values()
    want = torch.rms_norm(x, weight.shape, weight, 1e-6)
    torch.testing.assert_close(reference(x, weight, None), want)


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


@pytest.mark.parametrize("activation", ["swish", "sigmoid"])
@named(DTYPES)
def test_every_dtype_and_activation_is_exact(case, activation, route):
    gated(norm(dtype=case)).changed(activation=activation).check(route.device)


@pytest.mark.parametrize("size", [128, 75])
@pytest.mark.parametrize("gate", ["gate first", "sigmoid"])
def test_a_backward_works_in_place_on_slices_and_repeats_the_result(gate, size, route):
    call, backward, z = norm(2, 35, 3, size, norm_before_gate=False), rmsnorm_fn_backward, "z"
    if gate == "sigmoid":
        call, backward, z = gated(call).changed(activation=gate), rms_norm_gated_backward, "g"
    call = call.to(route.device)
    want, d_out = call.run(), call.incoming["out"]
    both = torch.cat([call.tensors["x"], call.tensors[z]], 2)
    got = {"dx": both[:, :, :3], f"d{z}": both[:, :, 3:], "out": d_out}
    arguments = call.arguments | {"x": got["dx"], z: got[f"d{z}"]}
    into = got["dx"], True, True, got[f"d{z}"]
    _, got["dweight"], got["dbias"], _ = backward(d_out, **arguments, into=into, out=d_out)
    assert_same_bits(got, only(want, *got))


def test_a_gradient_takes_an_inputs_very_place_or_none_of_it():
    x, weight, _, z = norm(4, 16).tensors.values()
    d_out = torch.ones(5, 16, dtype=x.dtype)
    backward = partial(rmsnorm_fn_backward, d_out[:4], x, weight, None, z)
    with pytest.raises(ValueError, match="dx overlaps d_out"):
        backward(into=(d_out[1:], False, False, False))
    with pytest.raises(ValueError, match="dweight overlaps weight"):
        backward(into=(False, weight, False, False))
    with pytest.raises(ValueError, match="out overlaps dx"):
        backward(into=(x, False, False, False), out=x)


@named(
    {
        "gate": ({"g": torch.ones(384)}, r"g has shape \[384\]"),
        "activation": ({"activation": "gelu"}, "activation is 'gelu'"),
    }
)
def test_a_bad_gate_is_refused(case):
    with pytest.raises(ValueError, match=case[1]):
        gated(norm()).changed(**case[0]).forward()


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


@pytest.mark.sanitizer
@pytest.mark.untuned
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_training_stays_in_bounds(dtype, route):
    norm(3, 136, dtype=dtype).check(route.device)
    norm(3, 1048, dtype=dtype, z=None).check(route.device)
    norm(3, 1048, dtype=dtype, bias=None, norm_before_gate=False).check(route.device)
    gated(norm(35, 3, 136, dtype=dtype, bias=None)).check(route.device)


@pytest.mark.large
@pytest.mark.untuned
@named(
    {
        "heads": partial(norm, 2050, 32, 128, bias=None),
        "groups": partial(norm, 2050, 8192, group_size=1024, norm_before_gate=False),
        "rows": partial(norm, 2050, 5120, norm_before_gate=False),
    }
)
def test_real_sizes_are_exact_and_repeat_under_load(case, route):
    call = case(device="cuda")
    call.check("cuda")
    assert_repeats_under_load(call.run)


@pytest.mark.large(alone=True)
@pytest.mark.untuned
def test_more_than_2_31_elements(route):
    require_memory(40)
    assert_last_rows_are_close(norm(2**18 + 64, 8192, device="cuda"), 0, ("out", "dx", "dz"))
