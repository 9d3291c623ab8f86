"""Inputs like a trained model's, with the error of plain PyTorch in bf16 beside ours.

`pytest -s` prints the figures of the docs' table.
"""

import functools
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import rms_norm, silu

from ops.delta_rule import reference
from ops.delta_rule.cases import (
    PER_TOKEN,
    REPEATED_KEY_LIMITS,
    Case,
    assert_close,
    both_rules,
    chunked,
    differentiate,
    exact,
)
from sennit._cli.bench.reference import blocked_scan, relative_error
from support.checks import converted, moved, widened, with_gradients

TOKENS, HEADS, SIZE = 4096, 8, 128


def draw(scalar_gate, most_beta):
    """The arguments, and the gradient of the norm's output."""
    normal = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))

    def activations():
        """The SiLU of Student's t with 3 degrees of freedom, in channels of log-normal scales."""
        shape = (1, TOKENS, HEADS, SIZE)
        heavy = normal(shape) / normal((3, *shape)).square().mean(0).sqrt()
        return silu(heavy * (0.5 * normal(HEADS, SIZE)).exp()).bfloat16()

    channels = () if scalar_gate else (SIZE,)
    rates = torch.logspace(-4, -0.5, HEADS).view(HEADS, *(1 for _ in channels))
    arguments = {name: activations() for name in "qkv"} | {
        "g": -2 * rates * normal(1, TOKENS, HEADS, *channels).sigmoid(),
        "beta": (most_beta * (2 * normal(1, TOKENS, HEADS)).sigmoid()).bfloat16(),
        "use_qk_l2norm_in_kernel": True,
    }
    return arguments, normal(1, TOKENS, HEADS, SIZE).bfloat16()


def in_bfloat16(**arguments):
    """The chunked rule under autocast: its products are bf16, and its inverse and state fp32."""
    with torch.autocast("cuda", torch.bfloat16):
        return reference.kda(**converted(arguments, torch.Tensor.float), scan=blocked_scan)


def through_a_norm(mixer, arguments, do):
    def layer(**arguments):
        o = mixer(**arguments)[0]
        return rms_norm(o.double(), (SIZE,), eps=1e-6)

    return with_gradients(layer, arguments, {"o": do}, PER_TOKEN)


def measure(scalar_gate, most_beta):
    """Our results, plain PyTorch's and the float64 ones."""
    arguments, do = draw(scalar_gate, most_beta)
    arguments, do = moved(arguments, "cuda"), do.cuda()
    wide = functools.partial(reference.kda, scan=blocked_scan)
    runs = (chunked, arguments), (in_bfloat16, arguments), (wide, widened(arguments))
    return [through_a_norm(mixer, given, do) for mixer, given in runs]


@pytest.mark.gpu
@pytest.mark.parametrize("most_beta", [1, 2])
@pytest.mark.parametrize("scalar_gate", [False, True], ids=["KDA", "GDN"])
def test_a_models_inputs_are_as_accurate_as_in_plain_bfloat16(scalar_gate, most_beta, route):
    ours, plain, want = measure(scalar_gate, most_beta)
    theirs = {name: relative_error(plain[name], x) for name, x in want.items()}
    print(*(f"{n} {relative_error(ours[n], x):.1e} ({theirs[n]:.1e})" for n, x in want.items()))
    assert_close(ours, want, REPEATED_KEY_LIMITS)
    assert_close(ours, want, {name: 1.25 * error for name, error in theirs.items()})


@pytest.mark.gpu
@pytest.mark.parametrize("keys_differ", [0.02, 0.0])
@both_rules(Case(tokens=2048, heads=4, regime="slow", bias_shift=-4.5, beta_mean=5.4))
def test_closer_keys_are_within_the_limits_or_plain_bfloat16s_error(case, keys_differ, route):
    call = replace(case, repeated_keys=True, keys_differ=keys_differ).make(route.device)
    want, plain = exact(*call, blocked=True), differentiate(in_bfloat16, *call)
    theirs = {name: 1.1 * relative_error(plain[name], x) for name, x in want.items()}
    limits = {name: max(error, REPEATED_KEY_LIMITS[name]) for name, error in theirs.items()}
    assert_close(differentiate(chunked, *call), want, limits)
