"""The product of `batch_invariant`, and the functions that take it."""

import pytest
import torch

import sennit
from sennit._blocks.ordered import ordered_linear
from sennit._ops.experts import linear
from support.calls import ROUNDED_ONCE
from support.checks import assert_within, poisoned_allocations

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32

# The dtypes of x and the weight; T, N, K and R; whether it has a bias; whether it is wide.
CASES = {
    "tuned": ((BF16, BF16), (300, 520, 200, 0), False, False),
    "adapted": ((BF16, BF16), (131, 264, 72, 24), False, False),
    "narrow": ((BF16, BF16), (130, 1, 136, 16), True, False),
    "wide": ((F16, F16), (70, 137, 64, 0), True, True),
    "fp32": ((F32, F32), (133, 130, 37, 3), True, False),
    "router": ((BF16, F32), (20, 12, 64, 0), False, True),
    "no columns": ((BF16, BF16), (9, 8, 0, 0), True, False),
}


def draw(case, device):
    (dtype, weight_dtype), (T, N, K, R), has_bias, wide = CASES[case]
    torch.manual_seed(0)

    def normal(dtype, *shape):
        return torch.randn(shape).to(device, dtype)

    term = [normal(dtype, n, R) if R else None for n in (T, N)]
    bias = normal(dtype, N) if has_bias else None
    return normal(dtype, T, K), normal(weight_dtype, N, K), bias, *term, wide


def check(case, device):
    x, weight, bias, low, adapter, wide = draw(case, device)
    with poisoned_allocations():
        got = linear(x, weight, bias, low, adapter, wide)
    want = x.double() @ weight.double().T + (0 if bias is None else bias.double())
    want += 0 if low is None else low.double() @ adapter.double().T
    assert got.dtype == (F32 if wide else x.dtype)
    assert_within({"out": got}, {"out": want}, {"out": ROUNDED_ONCE[got.dtype]})

    def strided(each):
        return None if each is None else each.T.contiguous().T

    for span in slice(0, 0), slice(5, 6), slice(1, 8):
        own = None if low is None else low[span]
        assert torch.equal(linear(x[span], weight, bias, own, adapter, wide), got[span])
    others = strided(x), strided(weight), bias, strided(low), strided(adapter), wide
    assert torch.equal(linear(*others), got)


@pytest.mark.parametrize("case", CASES)
def test_it_is_rounded_once_and_a_row_has_its_own_bits(case, route):
    check(case, route.device)


@pytest.mark.sanitizer
def test_each_kernel_stays_in_bounds():
    for case in "adapted", "narrow", "wide", "fp32":
        check(case, "cuda")


@pytest.mark.gpu
def test_both_instructions_give_the_same_bits():
    """Projections that lie side by side may take one kernel together and another apart."""
    x, weight, _, low, adapter, _ = draw("adapted", "cuda")
    together = linear(x, weight, None, low, adapter, False)
    assert torch.equal(linear(x, weight[:3], None, low, adapter[:3], False), together[:, :3])


def test_bad_calls_name_their_cause():
    x, weight, _, low, *_ = draw("adapted", "cpu")
    with pytest.raises(ValueError, match="low and adapter"):
        linear(x, weight, None, low, None, False)
    with pytest.raises(ValueError, match="x has dtype float64"):
        linear(x.double(), weight, None, None, None, False)


@pytest.mark.parametrize("compiles", [False, True])
def test_its_gradients_are_those_of_linear(compiles):
    def gradients(function, *given):
        given = [x.detach().requires_grad_() for x in given]
        return dict(enumerate(torch.autograd.grad(function(*given).square().sum(), given)))

    given, ours = draw("fp32", "cpu")[:3], ordered_linear
    ours = torch.compile(ours, backend="aot_eager", fullgraph=True) if compiles else ours
    want = gradients(torch.nn.functional.linear, *(x.double() for x in given))
    assert_within(gradients(ours, *given), want, dict.fromkeys(want, 1e-5))


def test_a_compiled_mlp_has_the_eager_bits():
    x, up, *_ = draw("adapted", "cpu")
    compiled = torch.compile(sennit.mlp, backend="aot_eager", fullgraph=True)
    with sennit.batch_invariant():
        assert torch.equal(compiled(x[:3], up, up.T, up), sennit.mlp(x, up, up.T, up)[:3])


@pytest.mark.parametrize("dtype", [BF16, F32])
def test_a_head_gives_what_the_functions_of_its_logits_give(dtype, device):
    x, weight = (each.to(dtype) for each in draw("tuned", device)[:2])
    x, target = (x / 4).requires_grad_(), torch.randint(len(weight), (len(x),), device=device)
    with sennit.batch_invariant():
        logits = ordered_linear(x, weight, None)
        got = sennit.linear_log_probs(x, weight, target).log_probs
        assert torch.equal(got, sennit.selective_log_softmax(logits, target))
        got = sennit.linear_cross_entropy(x, weight, target, reduction="none")
        assert torch.equal(got, sennit.cross_entropy(logits, target, reduction="none"))
