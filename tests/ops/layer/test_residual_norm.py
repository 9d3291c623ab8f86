"""The norm of the residual stream, against float64."""

from dataclasses import replace
from functools import partial

import pytest
import torch

import sennit
from ops.layer.backwards import rms_norm_backward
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
from support.draws import FLOATS, channels, flag, length, normal, other_parameters
from support.records import Record

BF16, FP16, FP32 = FLOATS


def reference(
    x, weight, bias=None, residual=None, eps=1e-5, prenorm=False, zero_centered=False, **_
):
    u = x + (0 if residual is None else residual)
    out = torch.rms_norm(u, weight.shape, weight + zero_centered, eps)
    out = out if bias is None else out + bias
    return (out, u) if prenorm else out


def norm(*shape, dtype=BF16, stream=None, device="cpu", seed=0, **options):
    """`stream` is the dtype of the residual. `options` replace arguments."""
    draw, shape = normal(device, dtype, seed), shape or (2, 35, 384)
    arguments = {"x": draw(*shape), "weight": draw(shape[-1]), "bias": draw(shape[-1])}
    arguments |= {"residual": draw(*shape).to(stream or dtype), "prenorm": True} | options
    incoming = {name: draw(*shape) for name in ("out", "sum")[: 1 + arguments["prenorm"]]}
    # An fp32 parameter's gradient also sees the rounding of a narrow sum.
    limits = ROUNDED_ONCE | dict.fromkeys(["dweight"], ROUNDED_ONCE[dtype])
    wrt = "x", "weight", "bias", "residual"
    return Call(
        sennit.rms_norm, reference, arguments, incoming, limits, dtype, wrt, narrowed=("out",)
    )


def draw_norm(random):
    options = {name: flag(random) for name in ("prenorm", "zero_centered", "residual_in_fp32")}
    options |= {"residual": None} if flag(random, 0.3) else {}
    rows = [random.randint(1, 3)] * random.randint(0, 2) + [length(random, 1, 70)]
    dtype, stream = random.choice(FLOATS), random.choice([None, FP32])
    call = norm(*rows, channels(random), dtype=dtype, stream=stream, **options)
    return other_parameters(random, call)


def form(size, **options):
    return norm(2, size.tokens, 3 * size.head, dtype=size.dtype, seed=size.seed, **options)


FORMS = {
    "with a sum": partial(form, zero_centered=True),
    "alone": partial(form, residual=None, prenorm=False, eps=1e-2),
}
RECORDS = {"rms_norm": Record(draw_norm, FORMS)}

STREAMS = {
    "a sum": {},
    "a sum that is not returned": {"prenorm": False},
    "an fp32 residual": {"stream": FP32, "zero_centered": True},
    "an fp32 sum": {"residual_in_fp32": True},
    "x in fp32": {"residual": None, "residual_in_fp32": True},
    "x handed on": {"residual": None, "bias": None},
}


@pytest.mark.parametrize("stream", STREAMS)
@named(DTYPES)
def test_every_dtype_and_stream_is_exact(case, stream, route):
    norm(dtype=case, **STREAMS[stream]).check(route.device)


@pytest.mark.parametrize("stream", [None, FP32], ids=str)
@named(
    {
        "no rows": (0, 3, 64),
        "one dimension": (64,),
        "five dimensions": (2, 1, 3, 2, 64),
        "many rows": (90_000, 16),
        **{f"{size} channels": (5, size) for size in (3, 8, 136, 520, 5120, 8192, 8200)},
    }
)
def test_every_size_is_exact(case, stream, route):
    norm(*case, stream=stream).check(route.device)


@named(
    {
        "alike": (BF16, BF16, False, BF16),
        "a wider residual": (BF16, FP32, False, FP32),
        "a wider x": (FP32, FP16, False, FP32),
        "two narrow ones": (BF16, FP16, False, FP32),
        "asked for": (BF16, BF16, True, FP32),
        "fp64": (torch.float64, BF16, True, torch.float64),
    }
)
def test_the_sum_is_torchs_and_the_output_is_its_norm(case, device):
    dtype, stream, in_fp32, wide = case
    call = norm(dtype=dtype, stream=stream, residual_in_fp32=in_fp32).to(device)
    x, weight, bias, residual = call.tensors.values()
    (out, total), fake = call.forward(), call.to("meta").forward()
    assert [each.dtype for each in (out, total, *fake)] == [dtype, wide] * 2
    assert torch.equal(total, (x.float() + residual).to(wide))
    assert torch.equal(out, sennit.rms_norm(total, weight, bias).to(dtype))


@pytest.mark.parametrize("stream", STREAMS)
def test_the_eager_node_has_the_bits_of_the_operator(stream, device):
    torch.compiler.reset()
    call = norm(**STREAMS[stream]).to(device)
    compiled = torch.compile(call.function, backend="aot_eager", fullgraph=True)
    assert_same_bits(call.run(), replace(call, function=compiled).run())


def test_autograd_keeps_the_sum_and_not_its_terms():
    call, saved = norm(bias=None), []
    call.tensors["x"].requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.data_ptr()), int):
        _, total = call.forward()
    assert saved == [total.data_ptr(), call.tensors["weight"].data_ptr()]


@pytest.mark.parametrize("trains", [False, True])
def test_a_lone_x_is_handed_on_without_a_copy(trains):
    call = norm(residual=None)
    with torch.set_grad_enabled(trains):
        x = call.tensors["x"].requires_grad_()
        assert call.forward()[1].data_ptr() == x.data_ptr()


def test_autocast_narrows_the_output_and_not_the_stream(route):
    call = norm(stream=FP32).to(route.device)
    for each in call, call.changed(x=call.tensors["residual"], residual=None):
        want = each.exact()
        with torch.autocast(route.device, BF16):
            got = each.run()
        assert (got["out"].dtype, got["sum"].dtype) == (BF16, FP32)
        each.assert_close(got, want)


@pytest.mark.parametrize("stream", [BF16, FP32], ids=str)
@pytest.mark.parametrize("width", [136, 75])
def test_a_backward_works_in_place_and_repeats_the_result(stream, width, route):
    call = norm(70, width, stream=stream, zero_centered=True).to(route.device)
    want, (_, weight, bias, _) = call.run(), call.tensors.values()
    total, d_out, d_sum = want["sum"].clone(), call.incoming["out"], call.incoming["sum"].to(stream)
    dx = torch.empty(70, 2, width, dtype=BF16, device=route.device)[:, 1]
    got = {"dresidual": d_sum, "dx": dx, "out": d_out}
    options = {"zero_centered": True, "d_sum": d_sum, "into": (d_sum, True, True, dx), "out": d_out}
    _, got["dweight"], got["dbias"], _ = rms_norm_backward(d_out, total, weight, bias, **options)
    assert_same_bits(got, only(want, *got))


@named(
    {
        "residual": ({"residual": torch.ones(384)}, r"residual has shape \[384\]"),
        "weight": ({"weight": torch.ones(8)}, r"weight has shape \[8\]"),
        "negative eps": ({"eps": -1.0}, "eps is -1"),
    }
)
def test_a_bad_call_is_refused(case):
    with pytest.raises(ValueError, match=case[1]):
        norm().changed(**case[0]).forward()


@pytest.mark.sanitizer
@pytest.mark.untuned
@pytest.mark.parametrize("stream", [None, FP32, torch.float64], ids=str)
def test_training_stays_in_bounds(stream, route):
    for width in 8, 136, 1048:
        norm(3, width, stream=stream).check(route.device)
        norm(3, width, residual=None, bias=None, prenorm=False).check(route.device)


@pytest.mark.large
@pytest.mark.untuned
@pytest.mark.parametrize("stream", [None, FP32], ids=str)
@pytest.mark.parametrize("width", [1024, 2560, 4096])
def test_real_sizes_are_exact_and_repeat_under_load(width, stream, route):
    call = norm(8200, width, stream=stream, device="cuda")
    call.check("cuda")
    assert_repeats_under_load(call.run)


@pytest.mark.large(alone=True)
@pytest.mark.untuned
def test_more_than_2_31_elements(route):
    require_memory(50)
    assert_last_rows_are_close(norm(2**18 + 64, 8192, device="cuda"), 0, ("out", "sum", "dx"))
