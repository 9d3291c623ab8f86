"""The activations and gates, against float64."""

from functools import partial

import pytest
import torch
from torch.nn.functional import silu

import sennit
from ops.layer.backwards import backward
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
from support.draws import FLOATS, channels, length, normal
from support.records import Record

REFERENCES = {
    "swiglu": lambda x, y: silu(x) * y,
    "sigmoidglu": lambda x, y: x.sigmoid() * y,
    "sqrelu": lambda x: x.relu().square(),
}
each_function = pytest.mark.parametrize("name", REFERENCES)


def unit(name, *shape, dtype=torch.bfloat16, device="cpu", seed=0):
    draw, shape = normal(device, dtype, seed), shape or (2, 35, 384)
    wrt = ("x",) if name == "sqrelu" else ("x", "y")
    arguments, incoming = {each: draw(*shape) for each in wrt}, {"out": draw(*shape)}
    function, reference = getattr(sennit, name), REFERENCES[name]
    return Call(function, reference, arguments, incoming, ROUNDED_ONCE, dtype, wrt, lowered=wrt)


def draw_unit(name, random):
    rows = [random.randint(1, 3)] * random.randint(0, 2) + [length(random, 1, 70)]
    return unit(name, *rows, channels(random), dtype=random.choice(FLOATS))


def form(name, size):
    return unit(name, 2, size.tokens, 3, size.head, dtype=size.dtype, seed=size.seed)


RECORDS = {
    name: Record(partial(draw_unit, name), {"heads": partial(form, name)}) for name in REFERENCES
}


@each_function
@named(DTYPES)
def test_every_dtype_is_exact(case, name, route):
    unit(name, dtype=case).check(route.device)


@named(
    {
        "no rows": (0, 3, 64),
        "no channels": (3, 0),
        "one long dimension": (20_008,),
        "five dimensions": (2, 1, 3, 2, 64),
        "many rows": (9000, 8),
        "75 channels": (7, 75),
    }
)
def test_every_size_is_exact(case, route):
    unit("swiglu", *case).check(route.device)


@each_function
def test_extreme_inputs_act_as_in_torch(name, route):
    call = unit(name, 8, dtype=torch.float32)
    call = call.changed(x=torch.tensor([0, -0.0, 1e-15, -60, 60, -1e15, 1e15, torch.nan]))
    got, want = call.to(route.device).run(), call.exact()
    for key in got:
        torch.testing.assert_close(
            got[key].cpu(), want[key].float(), rtol=1e-5, atol=1e-20, equal_nan=True
        )


@each_function
@pytest.mark.parametrize("size", [128, 75])
def test_a_backward_works_in_place_on_slices_and_repeats_the_result(name, size, route):
    call = unit(name, 2, 35, 3, size).to(route.device)
    want, d_out = call.run(), call.incoming["out"]
    slices = torch.cat(list(call.tensors.values()), 2).split(3, 2)
    backward(name, slices + (False,) * (name == "sqrelu"), (d_out,), slices, d_out)
    got = {f"d{each}": x for each, x in zip(call.wrt, slices, strict=True)}
    assert_same_bits(got | {"out": d_out}, want)


@named(DTYPES)
def test_the_squared_relus_result_is_enough_for_its_backward(case, route):
    call = unit("sqrelu", dtype=case).to(route.device)
    (dx,) = backward("sqrelu", (call.forward(), True), (call.incoming["out"],), [True])
    call.assert_close({"dx": dx}, only(call.exact(), "dx"))


@named(
    {
        "scalar": ({"x": torch.ones(()), "y": torch.ones(())}, r"x has shape \[\]"),
        "shape": ({"y": torch.ones(384, dtype=torch.bfloat16)}, r"y has shape \[384\]"),
        "dtype": ({"y": torch.ones(2, 35, 384)}, "y has dtype float32: expected bfloat16"),
    }
)
def test_a_bad_call_is_refused(case):
    with pytest.raises(ValueError, match=case[1]):
        unit("swiglu").changed(**case[0]).forward()


@pytest.mark.sanitizer
@pytest.mark.untuned
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_training_stays_in_bounds(dtype, route):
    unit("swiglu", 3, 136, dtype=dtype).check(route.device)
    unit("sqrelu", 3, 75, dtype=dtype).check(route.device)


@pytest.mark.large
@pytest.mark.untuned
@each_function
def test_real_sizes_are_exact_and_repeat_under_load(name, route):
    call = unit(name, 2050, 9216, device="cuda")
    call.check("cuda")
    assert_repeats_under_load(call.run)


@pytest.mark.large(alone=True)
@pytest.mark.untuned
def test_more_than_2_31_elements(route):
    require_memory(40)
    assert_last_rows_are_close(
        unit("swiglu", 2**18 + 64, 8192, device="cuda"), 0, ("out", "dx", "dy")
    )
