"""KDA's gate alone, against float64."""

import pytest
import torch

from ops.delta_rule.reference import log_decay
from sennit._ops.activation import kda_gate
from support.calls import ROUNDED_ONCE, Call
from support.checks import DTYPES, named
from support.draws import FLOATS, channels, flag, length, normal
from support.records import Record


def reference(g, a_log, dt_bias, lower_bound):
    return log_decay(g[..., None], a_log, dt_bias, lower_bound)[..., 0]


def gate(*shape, dtype=torch.bfloat16, seed=0, **options):
    draw, shape = normal("cpu", dtype, seed), shape or (2, 35, 384)
    arguments = {"g": draw(*shape), "a_log": draw(shape[-1]) / 2, "dt_bias": draw(shape[-1])}
    wrt, incoming = tuple(arguments), {"out": draw(*shape).float()}
    arguments |= {"lower_bound": None} | options
    return Call(kda_gate, reference, arguments, incoming, ROUNDED_ONCE, dtype, wrt)


def draw_gate(random):
    shape = random.randint(1, 3), length(random, 1, 70), channels(random)
    options = {name: None for name in ("a_log", "dt_bias") if flag(random, 0.3)}
    bound = random.choice([None, -5.0])
    return gate(*shape, dtype=random.choice(FLOATS), lower_bound=bound, **options)


def form(size):
    return gate(2, size.tokens, 3 * size.head, dtype=size.dtype, seed=size.seed)


RECORDS = {"fused_kda_gate": Record(draw_gate, {"unbounded": form})}


@pytest.mark.parametrize("lower_bound", [None, -5.0])
@named(DTYPES)
def test_every_dtype_is_exact(case, lower_bound, route):
    gate(dtype=case, lower_bound=lower_bound).check(route.device)


@named({"no rows": (0, 3, 64), "one row": (1032,), "many rows": (9000, 8), "odd": (7, 75)})
def test_every_size_is_exact(case, route):
    gate(*case).check(route.device)


@pytest.mark.parametrize("lower_bound", [0.0, 1.0, -torch.inf, torch.nan])
def test_a_bad_bound_is_refused(lower_bound):
    with pytest.raises(ValueError, match="expected a finite negative number"):
        gate(lower_bound=lower_bound).forward()


@pytest.mark.sanitizer
@pytest.mark.untuned
def test_training_stays_in_bounds(route):
    gate(3, 136).check(route.device)
    gate(3, 75, lower_bound=-5.0).check(route.device)
