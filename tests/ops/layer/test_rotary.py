"""The rotary embedding with its norms, against float64."""

from dataclasses import replace
from functools import partial

import pytest
import torch

import sennit
from ops.layer.backwards import rotary_backward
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
from support.draws import FLOATS, flag, length, normal, usually
from support.records import Record

NO_NORMS = {"q_weight": None, "k_weight": None}
NORMS = {"no norms": NO_NORMS, "norms": {"zero_centered": True}, "of k": {"q_weight": None}}


def reference(
    q, k, cos, sin, unsqueeze_dim=1, q_weight=None, k_weight=None, eps=1e-6, zero_centered=False
):
    cos, sin, half = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim), cos.shape[-1] // 2

    def turned(x, weight):
        x = x if weight is None else torch.rms_norm(x, weight.shape, weight + zero_centered, eps)
        a, b, rest = x.tensor_split([half, 2 * half], -1)
        return torch.cat([torch.cat([a, b], -1) * cos + torch.cat([-b, a], -1) * sin, rest], -1)

    return turned(q, q_weight), turned(k, k_weight)


def rotation(
    tokens=35, size=128, width=32, heads=(3, 2), batch=2, *, shared=False, angles=None,
    dtype=torch.bfloat16, device="cpu", seed=0, **options,
):  # fmt: skip
    """With `shared`, one row of angles serves the batch. `options` replace arguments."""
    draw = normal(device, dtype, seed)
    axis = options.get("unsqueeze_dim", 1)
    q, k, dq, dk = (draw(batch, tokens, h, size).movedim(2, axis) for h in heads * 2)
    cos, sin = draw(2, 1 if shared else batch, tokens, width).to(angles or dtype)
    weights = {"q_weight": draw(size), "k_weight": draw(size)}
    arguments = {"q": q, "k": k, "cos": cos, "sin": sin} | weights | options
    incoming, wrt = {"q_out": dq, "k_out": dk}, ("q", "k", *weights)
    return Call(
        sennit.apply_rotary_pos_emb, reference, arguments, incoming, ROUNDED_ONCE, dtype, wrt
    )


def draw_rotation(random):
    size = usually(random, 16 * random.randint(1, 20), range(3, 100))
    width = usually(random, 16 * random.randint(0, size // 16), range(0, size + 1, 2))
    heads, tokens = (random.randint(1, 5), random.randint(1, 3)), length(random, 1, 70)
    options = {"unsqueeze_dim": random.randint(1, 2)} | random.choice([*NORMS.values()])
    dtypes = {"dtype": random.choice(FLOATS), "angles": random.choice(FLOATS)}
    return rotation(tokens, size, width, heads, shared=flag(random), **dtypes, **options)


def form(size, **options):
    return rotation(
        size.tokens, 2 * size.head, size.head, dtype=size.dtype, seed=size.seed, **options
    )


FORMS = {
    "with norms": partial(form, zero_centered=True, eps=1e-2),
    "tokens first": partial(form, unsqueeze_dim=2, shared=True, **NO_NORMS),
}
RECORDS = {"apply_rotary_pos_emb": Record(draw_rotation, FORMS)}


@pytest.mark.parametrize(("family", "width"), [("llama", 128), ("qwen3_5", 32)])
def test_the_reference_is_that_of_transformers(family, width):
    theirs = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    arguments = only(rotation(width=width, dtype=torch.float64).arguments, "q", "k", "cos", "sin")
    torch.testing.assert_close(reference(**arguments), theirs.apply_rotary_pos_emb(**arguments))


@pytest.mark.parametrize("norms", NORMS)
@named(DTYPES)
def test_every_dtype_is_exact(case, norms, route):
    rotation(dtype=case, **NORMS[norms]).check(route.device)


@named(
    {
        "no tokens": {"tokens": 0},
        "no rows": {"batch": 0, "shared": True},
        "no keys": {"heads": (3, 0)},
        "more keys": {"heads": (1, 5)},
        "nothing rotates": {"width": 0},
        "all rotates": {"width": 128, "shared": True},
        "3 pieces rotate": {"size": 72, "width": 48},
        "odd heads": {"size": 75, "width": 10},
        "large heads": {"size": 1048, "width": 528},
        "many tokens": {"tokens": 9000, "size": 16, "width": 16},
        **{f"angles in {name}": {"angles": dtype} for name, dtype in DTYPES.items()},
    }
)
def test_every_size_and_option_is_exact(case, route):
    rotation(**case).check(route.device)


def test_half_of_a_projection_gives_results_by_token(route):
    call = rotation().to(route.device)
    half = torch.cat([call.tensors["q"].transpose(1, 2)] * 2, -1)[..., :128].transpose(1, 2)
    got = call.changed(q=half).run()
    assert_same_bits(got, call.run())
    assert all(got[name].transpose(1, 2).is_contiguous() for name in ("q_out", "k_out", "dq", "dk"))


def test_channels_that_do_not_rotate_keep_their_bits(route):
    call = rotation(**NO_NORMS).to(route.device)
    call.tensors["q"][..., 32::8] = torch.inf
    call.tensors["cos"][:] = torch.nan
    assert torch.equal(call.forward()[0][..., 32:], call.tensors["q"][..., 32:])


@pytest.mark.parametrize("norms", NORMS)
@pytest.mark.parametrize("size", [128, 75])
def test_a_backward_works_in_place(size, norms, route):
    call = rotation(size=size, **NORMS[norms]).to(route.device)
    want, (dq, dk) = call.run(), call.incoming.values()
    got = rotary_backward(dq, dk, **call.arguments, into=(call.tensors["q"], dk, True, True))
    got = {f"d{name}": x for name, x in zip(call.wrt, got, strict=True) if x is not None}
    assert_same_bits(got, only(want, *got))


def test_a_gradient_may_not_take_the_other_sides_place():
    call = rotation(heads=(2, 2))
    into = call.tensors["k"], False, False, False
    with pytest.raises(ValueError, match="dq overlaps k"):
        rotary_backward(*call.incoming.values(), **call.arguments, into=into)


@pytest.mark.parametrize("name", ["cos", "sin"])
def test_angles_that_want_a_gradient_are_refused(name):
    with pytest.raises(NotImplementedError, match=f"no gradient for {name}"):
        replace(rotation(), wrt=(name,)).run()


@named(
    {
        "rank": ({"q": torch.ones(3, 35, 128)}, r"q has shape \[3, 35, 128\]"),
        "keys": ({"k": torch.ones(2, 2, 34, 128)}, r"k has shape .* expected \[2, 2, 35, 128\]"),
        "odd": ({"cos": torch.ones(2, 35, 31)}, r"cos has shape \[2, 35, 31\]"),
        "wide": ({"cos": torch.ones(2, 35, 130)}, "an even R up to 128"),
        "batch": ({"cos": torch.ones(3, 35, 32)}, r"expected \[2 or 1, 35, R\]"),
        "sines": ({"sin": torch.ones(1, 35, 32)}, r"sin has shape \[1, 35, 32\]"),
        "weight": ({"k_weight": torch.ones(32)}, r"k_weight has shape \[32\]"),
        "axis": ({"unsqueeze_dim": 0}, "unsqueeze_dim is 0"),
        "eps": ({"eps": -1.0}, "eps is -1"),
    }
)
def test_a_bad_call_is_refused(case):
    with pytest.raises(ValueError, match=case[1]):
        rotation().changed(**case[0]).forward()


@pytest.mark.sanitizer
@pytest.mark.untuned
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_training_stays_in_bounds(dtype, route):
    rotation(3, 72, 48, dtype=dtype).check(route.device)
    rotation(3, heads=(5, 1), dtype=dtype, angles=torch.float32).check(route.device)
    rotation(3, dtype=dtype, shared=True, **NO_NORMS).check(route.device)


@pytest.mark.large
@pytest.mark.untuned
@named({"Qwen3.5": (256, 64, (16, 4)), "Qwen3": (128, 128, (32, 8))})
def test_real_sizes_are_exact_and_repeat_under_load(case, route):
    call = rotation(2050, *case, device="cuda")
    call.check("cuda")
    assert_repeats_under_load(call.run)


@pytest.mark.large(alone=True)
@pytest.mark.untuned
def test_more_than_2_31_elements(route):
    require_memory(40)
    call = rotation(64, heads=(32, 1), batch=2**13 + 64, device="cuda", **NO_NORMS)
    assert_last_rows_are_close(call, 0, ("q_out", "dq"))
