"""Losses and statistics of logits that exist, against float64."""

from dataclasses import replace
from functools import partial

import pytest
import torch

import sennit
from ops.head import reference
from sennit._core.op import declared
from sennit._ops.head import LOGIT_STATISTICS
from support.calls import ROUNDED_ONCE, Call
from support.checks import (
    DTYPES,
    assert_last_rows_are_close,
    assert_repeats_under_load,
    assert_same_bits,
    named,
    require_memory,
)
from support.draws import FLOATS, INDICES, channels, flag, length, normal
from support.faults import refused
from support.records import Record

_statistics = declared(LOGIT_STATISTICS)
NO_OPERANDS = None, None, None


def statistics(logits, target, temperature, softcap):
    """The floats that `linear_log_probs` asks of a chunk of its logits."""
    results = _statistics(
        logits, target, *NO_OPERANDS, -100, 0.0, temperature, softcap, False, True
    )
    return results[:2] + results[3:]


def exact_statistics(logits, target, **options):
    results = reference.statistics(logits, target, -100, **options)
    return results[:2] + results[3:]


def rows(name, *shape, dtype=torch.bfloat16, device="cpu", seed=0, indices=torch.int64):
    *leading, classes = shape or (2, 35, 1000)
    draw, generator = normal(device, torch.float32, seed), torch.Generator().manual_seed(seed)
    logits = (2 * draw(*leading, classes)).to(dtype)
    target = torch.randint(classes, leading, generator=generator, dtype=indices).to(device)
    incoming = {"log_probs": draw(*leading)}
    if name != "selective_log_softmax":
        target.view(-1)[3::5] = -100
    if name == "cross_entropy":
        functions = sennit.cross_entropy, reference.cross_entropy
        arguments = {"input": logits, "target": target, "reduction": "none"}
    elif name == "selective_log_softmax":
        functions = sennit.selective_log_softmax, selected
        arguments = {"logits": logits, "index": target}
    else:
        functions = statistics, exact_statistics
        arguments = {"logits": logits, "target": target, "temperature": 0.7, "softcap": 9.0}
        incoming |= {"entropy": draw(*leading)} | dict.fromkeys(("mean", "squares"))
    return Call(*functions, arguments, incoming, ROUNDED_ONCE, dtype, (next(iter(arguments)),))


def selected(logits, index):
    return reference.statistics(logits, index)[0]


def draw_rows(name, random):
    shape = *[random.randint(1, 3)] * random.randint(0, 2), length(random, 2, 70), channels(random)
    call = rows(name, *shape, dtype=random.choice(FLOATS), indices=random.choice(INDICES))
    smooths = name == "cross_entropy" and flag(random) and shape[-1] > 1
    return call.changed(label_smoothing=0.1) if smooths else call


def form(name, size):
    return rows(name, 2, size.tokens, 5 * size.head, dtype=size.dtype, seed=size.seed)


NAMES = "cross_entropy", "selective_log_softmax", "linear_log_probs"
RECORDS = {
    name: Record(partial(draw_rows, name), {"logits": partial(form, name)}) for name in NAMES
}
each_function = pytest.mark.parametrize("name", NAMES)


@each_function
@named(DTYPES)
def test_every_dtype_is_exact(case, name, route):
    rows(name, dtype=case).check(route.device)


@named(
    {
        "no rows": (0, 3, 64),
        "one class": (5, 1),
        "five dimensions": (2, 1, 3, 2, 64),
        "an odd count": (7, 50_257),
        "longer than shared memory": (5, 248_320),
    }
)
def test_every_size_is_exact(case, route):
    rows("cross_entropy", *case).check(route.device)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_reductions_and_smoothing_are_torchs(reduction, smoothing, route):
    call = rows("cross_entropy").changed(reduction=reduction, label_smoothing=smoothing)
    replace(call, incoming={"loss": torch.tensor(0.3)}).check(route.device)


def test_ignored_rows_may_hold_nan_and_their_mean_is_nan(route):
    logits = torch.full((3, 40), torch.nan, device=route.device, requires_grad=True)
    target = torch.full((3,), 7, device=route.device)
    assert not sennit.cross_entropy(logits, target, ignore_index=7, reduction="none").any()
    loss = sennit.cross_entropy(logits, target, ignore_index=7)
    loss.backward()
    assert loss.isnan()
    assert not logits.grad.any()


def test_an_ignore_index_beyond_int32_matches_no_int32_target():
    target = torch.tensor([1, 2], dtype=torch.int32)
    loss = sennit.cross_entropy(torch.zeros(2, 4), target, ignore_index=2**32 + 1)
    torch.testing.assert_close(loss, torch.tensor(4.0).log())


@pytest.mark.parametrize("mask", [-torch.inf, torch.finfo(torch.float32).min / 2])
def test_masked_classes_count_for_nothing(mask, route):
    call = rows("linear_log_probs", 6, 3000, dtype=torch.float32).changed(softcap=None)
    call = call.changed(target=call.tensors["target"] % 5 + 2995)
    call.tensors["logits"][:, :2990] = mask
    got, want = call.to(route.device).run(), call.exact()
    del got["mean"], want["mean"]
    call.assert_close(got, want)


def test_a_confident_token_keeps_its_small_loss_and_gradient(route):
    logits = torch.tensor([[1025.0, 1000.0, 1000.0]], device=route.device, requires_grad=True)
    loss = sennit.cross_entropy(logits, torch.zeros(1, dtype=torch.int64, device=route.device))
    loss.backward()
    got, each = torch.cat([loss[None], logits.grad[0]]).cpu(), torch.tensor(-25.0).exp()
    torch.testing.assert_close(got, each * torch.tensor([2, -2, 1, 1]), rtol=1e-5, atol=0)


@pytest.mark.parametrize("place", [0, 17], ids=["target", "other"])
def test_nan_spoils_its_own_row(place, route):
    logits = torch.zeros(2, 40, device=route.device)
    logits[1, place] = torch.nan
    index = torch.zeros(2, dtype=torch.int64, device=route.device)
    assert sennit.selective_log_softmax(logits, index).isnan().tolist() == [False, True]


@pytest.mark.parametrize("classes", [1003, 130_000])
def test_one_pass_gives_the_loss_and_leaves_the_gradient_in_place(classes, route):
    call = rows("cross_entropy", 5, classes).to(route.device)
    want, (logits, target), again = call.run(), call.tensors.values(), call.forward().zero_()
    arguments = logits, target, *NO_OPERANDS, -100, 0.0, 1.0, None, True, False
    incoming = call.incoming["log_probs"], None
    LOGIT_STATISTICS.native.backward(arguments, incoming, (logits,), again=again)
    assert_same_bits({"log_probs": again, "dinput": logits}, want)


@each_function
@pytest.mark.parametrize("bad", [-1, 1000, 2**32 + 1])
def test_a_target_that_is_no_class_is_refused(name, bad, device):
    call, results = rows(name, 4, 1000).to(device), {}
    _, (argument, target) = call.tensors.items()
    target[1] = bad
    with refused(f"{argument} holds {bad}: expected a class from 0 to 999"):
        results = call.outputs()
    if device == "cuda":
        assert results["log_probs"].isnan().tolist() == [False, True, False, False]


@named(
    {
        "classes first": ({"target": torch.zeros(2, 1000).long()}, ValueError, "classes last"),
        "no classes": ({"input": torch.zeros(2, 35, 0)}, ValueError, "input has shape"),
        "probabilities": ({"target": torch.ones(2, 35, 1000)}, NotImplementedError, "target"),
        "smoothing": ({"label_smoothing": 1.5}, ValueError, "label_smoothing is 1.5"),
        "reduction": ({"reduction": "all"}, ValueError, "reduction is 'all'"),
    }
)
def test_a_bad_call_is_refused(case):
    with pytest.raises(case[1], match=case[2]):
        rows("cross_entropy").changed(**case[0]).forward()


@pytest.mark.sanitizer
@pytest.mark.untuned
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_training_stays_in_bounds(dtype, route):
    rows("cross_entropy", 4, 150_008, dtype=dtype).check(route.device)
    rows("linear_log_probs", 5, 75, dtype=dtype).check(route.device)


@pytest.mark.large
@pytest.mark.untuned
@pytest.mark.parametrize("classes", [62_080, 248_320])
def test_real_sizes_are_exact_and_repeat_under_load(classes, route):
    call = rows("cross_entropy", 300, classes, device="cuda")
    call.check("cuda")
    assert_repeats_under_load(call.run)


@pytest.mark.large(alone=True)
@pytest.mark.untuned
def test_more_than_2_31_elements(route):
    require_memory(40)
    call = rows("cross_entropy", 2**15 + 64, 2**16, device="cuda")
    assert_last_rows_are_close(call, 0, ("log_probs", "dinput"))
