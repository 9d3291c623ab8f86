"""The experts, against float64."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import silu

import sennit
from support.calls import Call
from support.checks import (
    DTYPES,
    assert_repeats_under_load,
    assert_same_bits,
    named,
    only,
    require_memory,
)
from support.draws import INDICES, flag, length, normal, usually
from support.faults import refused
from support.records import Record

LIMITS = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 1e-5, torch.float64: 1e-5}
TRAINED = "hidden_states", "top_k_weights", "up_weight", "down_weight"


def reference(
    hidden_states, top_k_index, top_k_weights, up_weight, down_weight, activation="silu", gated=True
):
    act = silu if activation == "silu" else lambda x: x.relu().square()
    x, out = hidden_states.reshape(-1, hidden_states.shape[-1]), 0
    index, weights = (each.reshape(len(x), each.shape[-1]) for each in (top_k_index, top_k_weights))
    for expert, (up, down) in enumerate(zip(up_weight, down_weight, strict=True)):
        tokens, slots = torch.where(index == expert)
        h = x[tokens] @ up.T
        h = act(h.chunk(2, -1)[0]) * h.chunk(2, -1)[1] if gated else act(h)
        terms = weights[tokens, slots, None] * h @ down.T
        out = out + torch.zeros_like(x).index_add(0, tokens, terms)
    return out.reshape(hidden_states.shape)


def layer(
    tokens=(150,),
    top_k=2,
    experts=5,
    width=136,
    inner=72,
    *,
    dtype=torch.bfloat16,
    device="cpu",
    seed=0,
    indices=torch.int64,
    **options,
):
    """The first experts are busier than the last. A token may name one twice, or name none."""
    draw, generator = normal(device, dtype, seed), torch.Generator().manual_seed(seed)
    index = torch.rand(*tokens, top_k, generator=generator).square() * (experts + 1)
    rows = inner * (1 + options.get("gated", True))
    arguments = {
        "hidden_states": draw(*tokens, width),
        "top_k_index": index.to(device, indices),
        "top_k_weights": draw(*tokens, top_k),
        "up_weight": draw(experts, rows, width).mul_(width**-0.5),
        "down_weight": draw(experts, width, inner).mul_(inner**-0.5),
    }
    incoming, lowered = {"out": draw(*tokens, width)}, ("hidden_states", "up_weight", "down_weight")
    limits = dict.fromkeys(LIMITS, LIMITS[dtype]) if dtype.itemsize == 2 else LIMITS
    functions = sennit.moe_experts, reference
    return Call(*functions, arguments | options, incoming, limits, dtype, TRAINED, lowered=lowered)


def draw_layer(random):
    tokens = *[random.randint(1, 2)] * random.randint(0, 1), length(random, 4, 140)
    widths = [usually(random, 8 * random.randint(1, 40), range(2, 70)) for _ in range(2)]
    call = layer(
        tokens,
        random.randint(1, 4),
        random.randint(1, 6),
        *widths,
        dtype=usually(random, torch.bfloat16, [torch.float16, torch.float32]),
        indices=random.choice(INDICES),
        activation=random.choice(["silu", "relu2"]),
        gated=flag(random),
    )
    wide = call.arguments["top_k_weights"].float()
    return call.changed(top_k_weights=wide) if flag(random) else call


def form(size):
    return layer((size.tokens,), 2, 3, 2 * size.head, size.head, dtype=size.dtype, seed=size.seed)


RECORDS = {"moe_experts": Record(draw_layer, {"gated": form})}


@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("activation", ["silu", "relu2"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_unit_is_exact(dtype, activation, gated, route):
    layer(dtype=dtype, activation=activation, gated=gated).check(route.device)


@pytest.mark.untuned
@named(DTYPES)
def test_every_dtype_and_width_is_exact(case, route):
    layer(width=131, inner=21, dtype=case).check(route.device)


@named(
    {
        "no tokens": ((0,),),
        "one token": ((1,), 8, 20),
        "a batch": ((2, 3, 11),),
        "several tiles of columns": ((40,), 2, 3, 520, 264),
        "more experts than pairs": ((30,), 3, 600, 16, 8),
        "several bands of rows": ((5000,), 1, 1, 264, 8),
        "more pairs than the sort has threads": ((7000,), 10, 7, 8, 8),
    }
)
def test_every_size_is_exact(case, route):
    layer(*case).check(route.device)


def test_what_no_token_reaches_gets_zeros_and_may_hold_nan(route):
    call = layer().to(route.device)
    index = call.arguments["top_k_index"]
    index[index == 1], index[7] = 5, 5
    want = call.run()
    for name, row in ("up_weight", 1), ("down_weight", 1), ("hidden_states", 7):
        call.arguments[name][row] = torch.nan
    call.arguments["top_k_weights"][index == 5] = call.incoming["out"][7] = torch.nan
    assert_same_bits(call.run_poisoned(), want)
    idle = want["dup_weight"][1], want["ddown_weight"][1], want["dtop_k_weights"][index == 5]
    assert not any(x.any() for x in (*idle, want["out"][7], want["dhidden_states"][7]))


def test_nan_in_a_token_reaches_only_its_own_experts(route):
    call = layer().to(route.device)
    call.arguments["top_k_index"][0] = 2
    call.arguments["hidden_states"][0] = call.incoming["out"][0] = torch.nan
    got = {name: x.flatten(1).isnan().any(1).nonzero().tolist() for name, x in call.run().items()}
    assert got == {name: [[2 if name.endswith("_weight") else 0]] for name in got}


@pytest.mark.gpu
def test_a_tokens_bits_do_not_depend_on_its_batch(route):
    call = layer((300,), 4, 6, 520, 264).to(route.device)
    names = "hidden_states", "top_k_index", "top_k_weights"
    alone = call.changed(**{name: call.arguments[name][200:201] for name in names})
    assert torch.equal(alone.forward(), call.forward()[200:201])


@pytest.mark.parametrize("bad", [-1, 6, 2**32])
def test_an_index_that_is_no_expert_is_an_error(bad, route):
    call, out = layer().to(route.device), None
    call.forward()
    call.arguments["top_k_index"][3, 1] = bad
    with refused(f"top_k_index holds {bad}: expected an expert from 0 to 4, or 5 for none"):
        out = call.forward()
    assert out is None or out.isnan().any(1).nonzero().tolist() == [[3]]


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


@named(
    {
        "activation": ({"activation": "gelu"}, "activation is 'gelu'"),
        "no gate": ({"gated": False}, r"up_weight has shape \[5, 144, 136\]: expected \[5, 72, "),
        "transposed": ({"down_weight": zeros(5, 72, 136)}, r"down_weight has shape \[5, 72, 136\]"),
        "dtype": ({"up_weight": torch.zeros(5, 144, 136)}, "up_weight has dtype float32"),
        "tokens": ({"top_k_weights": zeros(15, 2)}, r"top_k_weights has shape \[15, 2\]"),
        "float index": ({"top_k_index": zeros(150, 2)}, "top_k_index has dtype bfloat16"),
        "no experts": (
            {"up_weight": zeros(0, 144, 136), "down_weight": zeros(0, 136, 72)},
            r"expected 1 to 2\^16 experts",
        ),
    }
)
def test_a_bad_call_is_refused(case):
    with pytest.raises(ValueError, match=case[1]):
        layer().changed(**case[0]).forward()


@pytest.mark.sanitizer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_training_stays_in_bounds(dtype, route):
    layer((300,), dtype=dtype).check(route.device)
    layer((3,), 2, 40, 264, 8, dtype=dtype, gated=False).check(route.device)


@pytest.mark.sanitizer
@pytest.mark.untuned
def test_odd_widths_stay_in_bounds(route):
    layer((40,), 2, 3, 131, 5, dtype=torch.float32).check(route.device)


@pytest.mark.large
@named(
    {
        "Qwen3.5-35B": ((2048, 512), {}),
        "Nemotron 3 Nano": ((2688, 1856), {"activation": "relu2", "gated": False}),
    }
)
def test_real_widths_are_exact_and_repeat_under_load(case, route):
    call = layer((1500,), 6, 24, *case[0], device="cuda", **case[1])
    call.check("cuda")
    assert_repeats_under_load(call.run)


@pytest.mark.large(alone=True)
def test_more_than_2_31_elements(route):
    require_memory(60)
    call = layer((2**17 + 64,), 8, 520, 2048, 1024, device="cuda")
    index = call.arguments["top_k_index"]
    index[:-64].clamp_(max=515)
    index[-64:] = index[-64:] % 4 + 516
    got = call.run()

    def last(name, x):
        return x[-4:] if name.endswith("_weight") else x[-64:]

    end = {name: last(name, x) for name, x in call.arguments.items()}
    end["top_k_index"] = end["top_k_index"] - 516
    want = replace(call, arguments=end, incoming={"out": call.incoming["out"][-64:]}).exact()
    call.assert_close({name: last(name, x) for name, x in only(got, *want).items()}, want)
