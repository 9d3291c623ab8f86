"""A router's scores and choice, against float64."""

from functools import partial

import pytest
import torch

import sennit
from support.calls import ROUNDED_ONCE, Call
from support.checks import DTYPES, named
from support.draws import FLOATS, flag, length, normal
from support.records import Record


def best(scores, count):
    return scores.sort(descending=True, stable=True).indices[..., :count]


def reference(
    logits, top_k, scoring="softmax", bias=None, groups=1, top_groups=1, normalize=True, scale=1.0
):
    scores = logits.softmax(-1) if scoring == "softmax" else logits.sigmoid()
    # Equal logits stay equal, which a vectorised function does not promise.
    keys = logits if bias is None and groups == 1 else scores + (0 if bias is None else bias)
    if top_groups < groups:
        keys = keys.unflatten(-1, (groups, -1))
        allowed = best(keys.topk(2).values.sum(-1), top_groups)
        barred = torch.ones_like(keys[..., 0], dtype=torch.bool).scatter(-1, allowed, False)
        keys = keys.masked_fill(barred[..., None], -torch.inf).flatten(-2)
    index = best(keys, top_k)
    weights = scores.gather(-1, index)
    return scale * weights / (weights.sum(-1, keepdim=True) if normalize else 1), index


def router(*shape, top_k=4, dtype=torch.bfloat16, seed=0, **options):
    draw, shape = normal("cpu", torch.float32, seed), shape or (70, 60)
    arguments = {"logits": draw(*shape).to(dtype), "top_k": top_k} | options
    if options.get("scoring") == "sigmoid":
        arguments["bias"] = 0.3 * draw(shape[-1])
    incoming = {"weights": draw(*shape[:-1], top_k).to(dtype), "index": None}
    limits = ROUNDED_ONCE | {"index": 0}
    return Call(sennit.moe_routing, reference, arguments, incoming, limits, dtype, ("logits",))


GROUPED = {"scoring": "sigmoid", "groups": 4, "top_groups": 2, "scale": 2.5}


def draw_router(random):
    options = random.choice([{}, {"scoring": "sigmoid"}, GROUPED]) | {"normalize": flag(random)}
    tokens = *[random.randint(1, 3)] * random.randint(0, 2), length(random, 1, 20)
    experts = 4 * random.randint(2, 40)
    top_k = random.randint(2, min(experts // 2, 10))
    return router(*tokens, experts, top_k=top_k, dtype=random.choice(FLOATS), **options)


def form(options, size):
    return router(size.tokens, size.head, dtype=size.dtype, seed=size.seed, **options)


FORMS = {"softmax": partial(form, {}), "sigmoid": partial(form, GROUPED)}
RECORDS = {"moe_routing": Record(draw_router, FORMS)}


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("options", [{}, GROUPED], ids=["softmax", "sigmoid"])
@named(DTYPES)
def test_every_dtype_is_exact(case, options, normalize, route):
    router(dtype=case, normalize=normalize, **options).check(route.device)


@named({"no tokens": ((0, 8), 2), "every expert": ((5, 40), 40), "the most": ((3, 4096), 10)})
def test_every_size_is_exact(case, route):
    router(*case[0], top_k=case[1]).check(route.device)


def test_ties_infinities_and_nan_choose_distinct_experts(route):
    inf, nan = torch.inf, torch.nan
    logits = [[0.0, -0.0, 1, 0], [-inf, -inf, 300, -inf], [1, 2, nan, 0], [-300, -300, -400, -300]]
    weights, index = sennit.moe_routing(torch.tensor(logits, device=route.device), 3)
    assert index.tolist() == [[2, 0, 1], [2, 0, 1], [2, 1, 0], [0, 1, 3]]
    want = torch.tensor(logits).gather(1, index.cpu()).softmax(-1)
    torch.testing.assert_close(weights.cpu(), want, equal_nan=True)


@named(
    {
        "scoring": ({"scoring": "tanh"}, "scoring is 'tanh'"),
        "none": ({"top_k": 0}, "top_k is 0: expected 1 to the 60 experts"),
        "too many": (GROUPED | {"top_k": 31}, "top_k is 31: expected 1 to the 30 experts"),
        "groups": (GROUPED | {"groups": 7}, "groups is 7: expected a divisor"),
        "no groups": (GROUPED | {"groups": 0}, "groups is 0: expected a divisor"),
        "top groups": (GROUPED | {"top_groups": 5}, "top_groups is 5"),
        "softmax with groups": ({"groups": 2}, "only sigmoid scores have groups"),
        "softmax with a bias": ({"bias": torch.zeros(60)}, "only sigmoid scores take one"),
        "scale": ({"scale": torch.nan}, "scale is NaN"),
        "experts": ({"logits": torch.zeros(2, 4097)}, "logits has 4097 experts"),
    }
)
def test_a_bad_call_is_refused(case):
    with pytest.raises(ValueError, match=case[1]):
        router().changed(**case[0]).forward()


@pytest.mark.sanitizer
@pytest.mark.untuned
def test_training_stays_in_bounds(route):
    router(5, 36, **GROUPED).check(route.device)
    router(3, 7, normalize=False).check(route.device)
