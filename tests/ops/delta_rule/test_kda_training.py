"""The explicit forward and backward pair, and the context between them."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

import sennit
from ops.delta_rule.cases import CPU_FLOAT32_LIMITS, INPUTS, Case, assert_close, expected
from sennit.kda_training import RecurrentKDATrainingContext
from sennit.kda_training import recurrent_kda_training_backward as backward
from sennit.kda_training import recurrent_kda_training_forward as forward
from support.checks import assert_same_bits, converted, named, only, poisoned_allocations

CASE = Case(batch=2, tokens=70, heads=2, group=2, v_first=True)
PACKED = Case(lengths=(70, 0, 65, 3), spare=5, v_first=True)
GRADIENTS = tuple(f"d{name}" for name in INPUTS)


def make(case, device="cpu"):
    arguments, do, dstate = case.make(device)
    names = (*INPUTS, "cu_seqlens", "scale", "lower_bound")
    return {name: arguments[name] for name in names if name in arguments}, do, dstate


def gradients(*arguments, **options):
    return dict(zip(GRADIENTS, backward(*arguments, **options), strict=True))


def step(arguments, do, dstate):
    with poisoned_allocations():
        o, state, context = forward(**arguments)
        return {"o": o, "final_state": state} | gradients(context, do, dstate)


@named(
    {
        "dense": CASE,
        "packed": PACKED,
        "slow decay": Case(tokens=300, regime="slow", v_first=True),
        "bound and scale": replace(CASE, regime="mild bound", scale=0.3),
        "fp32 gates": replace(CASE, g_dtype=torch.float32, beta_dtype=torch.float32),
    }
)
def test_the_pair_is_accurate(case, route):
    arguments, do, dstate = make(case, route.device)
    got = step(arguments, do, dstate)
    assert_close(got, expected(case))
    assert [got[name].dtype for name in GRADIENTS] == [arguments[name].dtype for name in INPUTS]


def test_float32_keeps_its_precision_on_the_cpu():
    case = replace(PACKED, K=16, V=24, dtype=torch.float32)
    assert_close(step(*make(case)), expected(case), CPU_FLOAT32_LIMITS)


def test_the_context_shows_its_route_and_tapes(route):
    arguments, do, dstate = make(CASE, route.device)
    arguments["q"].requires_grad_()
    with sennit.trace() as calls:
        o, state, context = forward(*only(arguments, *INPUTS).values())
        backward(context, do, dstate)
    assert [call.op for call in calls] == [forward.__name__, backward.__name__]
    assert isinstance(context, RecurrentKDATrainingContext)
    assert context.route == route.name
    assert context.state_checkpoints.numel() > 0
    active = arguments["beta"].float().sigmoid()
    torch.testing.assert_close(context.beta_active.reshape(140, 4), active.view(140, 4))
    assert not o.requires_grad
    assert_close({"o": o, "final_state": state}, only(expected(CASE), "o", "final_state"))


def test_backward_repeats_with_identical_bits_from_any_thread(route):
    arguments, do, dstate = make(PACKED, route.device)
    context = forward(**arguments)[2]
    first = gradients(context, do, dstate)
    with ThreadPoolExecutor(2) as pool:
        for again in pool.map(lambda _: gradients(context, do, dstate), range(4)):
            assert_same_bits(again, first)


@pytest.mark.gpu
def test_backward_follows_the_route_of_its_forward(route, monkeypatch):
    arguments, do, dstate = make(CASE, route.device)
    context = forward(**arguments)[2]
    if route.name == "portable":
        monkeypatch.delenv("SENNIT_ROUTE")
    else:
        monkeypatch.setenv("SENNIT_ROUTE", "portable")
    assert_close(gradients(context, do, dstate), only(expected(CASE), *GRADIENTS))


def test_given_buffers_are_filled_and_returned(route):
    arguments, do, dstate = make(PACKED, route.device)
    want = step(arguments, do, dstate)
    buffers = {name: torch.full_like(x, math.nan) for name, x in want.items()}
    o, state, context = forward(
        **arguments, out=buffers["o"], final_state_out=buffers["final_state"]
    )
    got = {"o": o, "final_state": state}
    got |= gradients(context, do, dstate, out=[buffers[name] for name in GRADIENTS])
    assert all(got[name] is buffer for name, buffer in buffers.items())
    assert_same_bits(buffers, want)


def test_a_reused_context_keeps_its_storage_and_forgets_its_contents(route):
    context = forward(**make(replace(PACKED, lengths=(1, 130, 0, 7), seed=1), route.device)[0])[2]
    addresses = context.state_checkpoints.data_ptr(), context.beta_active.data_ptr()
    arguments, do, dstate = make(PACKED, route.device)
    o, state, reused = forward(**arguments, context_out=context)
    assert reused is context
    assert (context.state_checkpoints.data_ptr(), context.beta_active.data_ptr()) == addresses
    got = {"o": o, "final_state": state} | gradients(context, do, dstate)
    assert_same_bits(got, step(arguments, do, dstate))


@pytest.mark.parametrize("name", [*INPUTS, "cu_seqlens", "state_checkpoints", "beta_active"])
def test_a_change_in_place_since_the_forward_is_refused(name, device):
    arguments, do, dstate = make(PACKED, device)
    context = forward(**arguments)[2]
    (arguments[name] if name in arguments else getattr(context, name)).zero_()
    with pytest.raises(RuntimeError, match=name):
        backward(context, do, dstate)


@pytest.mark.parametrize("library", ["inference mode", "numpy"])
@pytest.mark.parametrize("name", [*INPUTS, "cu_seqlens"])
def test_a_change_that_cannot_be_seen_changes_no_gradient(name, library):
    arguments, do, dstate = make(replace(PACKED, dtype=torch.float32, K=8, V=8))
    want = only(step(arguments, do, dstate), *GRADIENTS)
    with torch.inference_mode(library != "numpy"):
        tensors = converted(arguments, torch.clone)
        given = converted(tensors, torch.Tensor.numpy) if library == "numpy" else tensors
        context = forward(**given)[2]
        tensors[name].zero_()
        got = gradients(context, do, dstate)
    assert_same_bits({name: torch.from_dlpack(x) for name, x in got.items()}, want)


def test_an_initial_state_may_have_any_float_dtype(route):
    arguments, do, dstate = make(CASE, route.device)
    state = arguments["initial_state"].bfloat16()
    got, want = (step(arguments | {"initial_state": x}, do, dstate) for x in (state, state.float()))
    assert_same_bits(got, want)


@pytest.mark.gpu
def test_a_context_stays_on_its_stream():
    arguments, do, dstate = make(CASE, "cuda")
    context = forward(**arguments)[2]
    with torch.cuda.stream(torch.cuda.Stream()):
        with pytest.raises(RuntimeError, match="stream"):
            backward(context, do, dstate)
        with pytest.raises((RuntimeError, ValueError), match="stream"):
            forward(**arguments, context_out=context)


BAD_FORWARDS = {
    "short beta": ("beta", lambda x: x["beta"][:, 1:], ValueError),
    "positive bound": ("lower_bound", lambda x: 1.0, ValueError),
    "short output": ("out", lambda x: x["v"][:, 1:].clone(), ValueError),
    "fp32 output": ("out", lambda x: x["v"].float(), ValueError),
    "output over v": ("out", lambda x: x["v"], ValueError),
    "final state over the initial": ("final_state_out", lambda x: x["initial_state"], ValueError),
    "context of another shape": (
        "context_out",
        lambda x: forward(**make(PACKED)[0])[2],
        ValueError,
    ),
    "not a context": ("context_out", lambda x: object(), TypeError),
    "not a tensor": ("g", lambda x: 1.0, TypeError),
}


@pytest.mark.parametrize(("name", "value", "error"), BAD_FORWARDS.values(), ids=BAD_FORWARDS)
def test_a_bad_forward_is_named(name, value, error):
    arguments, _, _ = make(CASE)
    change = {name: value(arguments)}
    with pytest.raises(error, match=rf"\b{name}\b"):
        forward(**arguments | change)


def test_a_refused_forward_leaves_the_context_usable():
    arguments, do, dstate = make(CASE)
    context = forward(**arguments)[2]
    want = gradients(context, do, dstate)
    other, _, _ = make(replace(CASE, seed=1))
    with pytest.raises(ValueError, match="out"):
        forward(**other, out=other["v"], context_out=context)
    assert_same_bits(gradients(context, do, dstate), want)


def test_a_bad_backward_is_named():
    arguments, do, dstate = make(CASE)
    context = forward(**arguments)[2]
    out = [torch.empty_like(arguments[name]) for name in INPUTS]
    for call, error, cause in [
        ((object(), do, dstate), TypeError, "context"),
        ((context, [1.0], dstate), TypeError, r"\bdo\b"),
        ((context, do[:, 1:], dstate), ValueError, r"\bdo\b"),
        ((context, do.int(), dstate), ValueError, r"\bdo\b"),
        ((context, do, dstate[1:]), ValueError, "dfinal_state"),
        ((context, do, dstate, out[:7]), ValueError, "out"),
        ((context, do, dstate, [out[0].float(), *out[1:]]), ValueError, "dq"),
        ((context, do, dstate, [arguments["q"], *out[1:]]), ValueError, "overlap"),
        ((context, do, dstate, [*out[:2], do, *out[3:]]), ValueError, "overlap"),
        ((context, do, dstate, [out[1], *out[1:]]), ValueError, "overlap"),
    ]:
        with pytest.raises(error, match=cause):
            backward(*call)
