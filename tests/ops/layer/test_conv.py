"""The causal convolution and its update, against float64."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.nn.functional import pad, silu

import sennit
from support.calls import ROUNDED_ONCE, Call
from support.checks import (
    DTYPES,
    LAYOUTS,
    assert_last_rows_are_close,
    assert_repeats_under_load,
    assert_same_bits,
    ids,
    moved,
    named,
    only,
    require_memory,
    widened,
    with_gradients,
)
from support.draws import (
    FLOATS,
    INDICES,
    channels,
    flag,
    length,
    lengths,
    normal,
    other_parameters,
    pooled,
    usually,
)
from support.records import Record


def reference(
    x,
    weight,
    bias=None,
    seq_idx=None,
    initial_states=None,
    return_final_states=False,
    activation=None,
):
    tokens, history = x.shape[2], weight.shape[1] - 1
    inputs = pad(x, (history, 0)) if initial_states is None else torch.cat([initial_states, x], 2)
    out = 0 if bias is None else bias[:, None]
    runs = None if seq_idx is None else pad(seq_idx.diff() != 0, (1, 0)).cumsum(1)
    for k in range(history + 1):
        tap = inputs[..., k : k + tokens]
        if seq_idx is not None:
            tap = tap.where((pad(runs, (history, 0))[:, k : k + tokens] == runs)[:, None], 0)
        out = out + weight[:, k, None] * tap
    out = silu(out) if activation else out
    out = out if seq_idx is None else out.where(seq_idx[:, None] >= 0, 0)
    return (out, inputs[..., tokens:]) if return_final_states else out


def update_reference(x, conv_state, weight, bias, activation, cache_seqlens=None, **paging):
    tokens, outputs, size = x.reshape(*x.shape[:2], -1), [], conv_state.shape[2]
    for row, new in enumerate(tokens):
        state = conv_state[int(paging["conv_state_indices"][row]) if paging else row]
        oldest = 0 if cache_seqlens is None else int(cache_seqlens[row])
        seen = torch.cat([state.roll(-oldest, 1), new], 1)
        outputs.append(reference(seen[None], weight, bias, activation=activation)[..., size:])
        turn = 0 if cache_seqlens is None else oldest + new.shape[1]
        state.copy_(seen[:, -size:].roll(turn, 1))
    return torch.cat(outputs).view(x.shape)


def conv(
    batch=2, tokens=70, dim=40, width=4, *, dtype=torch.bfloat16, device="cpu", seed=0, **options
):
    """With states unless `seq_idx` is given. `options` replace arguments."""
    draw, states = normal(device, dtype, seed), "seq_idx" not in options
    arguments = {
        "x": draw(batch, tokens, dim).mT,
        "weight": draw(dim, width),
        "bias": draw(dim),
        "initial_states": draw(batch, dim, width - 1) if states else None,
        "return_final_states": states,
        "activation": "silu",
    } | options
    incoming = {"out": draw(batch, tokens, dim).mT}
    if arguments["return_final_states"]:
        incoming["final_states"] = draw(batch, dim, width - 1)
    wrt = "x", "weight", "bias", "initial_states"
    functions, lowered = (sennit.causal_conv1d_fn, reference), ("x",)
    return Call(*functions, arguments, incoming, ROUNDED_ONCE, dtype, wrt, lowered=lowered)


def update(**arguments):
    functions, dtype = (sennit.causal_conv1d_update, update_reference), arguments["x"].dtype
    more = {"written": ("conv_state",), "lowered": ("x",), "varies_with": ("strides",)}
    return Call(*functions, arguments, {"out": None}, ROUNDED_ONCE, dtype, **more)


def draw_conv(random):
    dtype, options = random.choice(FLOATS), {"activation": random.choice([None, "silu"])}
    batch, tokens = random.randint(1, 3), length(random)
    if flag(random):
        options["seq_idx"] = ids(*lengths(random), dtype=random.choice(INDICES))
        batch, tokens = options["seq_idx"].shape
    elif flag(random):
        options |= {"initial_states": None, "return_final_states": flag(random)}
    sizes = batch, tokens, channels(random), random.randint(2, 4)
    return other_parameters(random, conv(*sizes, dtype=dtype, **options))


def draw_update(random):
    dtype = random.choice(FLOATS)
    batch, dim, width = random.randint(1, 5), channels(random), random.randint(2, 4)
    draw, tokens = normal("cpu", dtype), usually(random, (), [(1,), (2,), (9,)])
    arguments = {
        "x": draw(batch, dim, *tokens),
        "conv_state": draw(batch, dim, width - 1 + random.choice([0, 1, 6])),
        "weight": draw(dim, width),
        "bias": draw(dim) if flag(random) else None,
        "activation": random.choice([None, "silu"]),
    }
    if flag(random, 0.3):
        counts = [random.randrange(50) for _ in range(batch)]
        arguments["cache_seqlens"] = torch.tensor(counts, dtype=random.choice(INDICES))
    if flag(random):
        pool, arguments["conv_state_indices"] = pooled(random, arguments["conv_state"])
        arguments["conv_state"] = pool
    return update(**arguments)


def with_states(size):
    return conv(2, size.tokens, dtype=size.dtype, seed=size.seed)


def with_a_buffer(size):
    def exact(final_states_out, **arguments):
        out, states = reference(**arguments)
        return out, final_states_out.copy_(states)

    call = with_states(size).changed(final_states_out=torch.zeros(2, 40, 3, dtype=size.dtype))
    return replace(call, reference=exact, written=("final_states_out",), lowered=())


def packed(size):
    options = {"seq_idx": ids(*size.lengths), "bias": None, "activation": None}
    return conv(1, size.tokens, width=3, dtype=size.dtype, seed=size.seed, **options)


def in_a_pool(size):
    draw = normal("cpu", size.dtype, size.seed)
    tensors = {"x": draw(2, size.tokens, 24).mT, "conv_state": draw(4, 24, 5)}
    tensors |= {"weight": draw(24, 4), "bias": draw(24), "conv_state_indices": size.slots(2)}
    return update(**tensors, activation="silu")


def in_a_ring(size):
    draw = normal("cpu", size.dtype, size.seed)
    tensors = {"x": draw(2, 24), "conv_state": draw(2, 24, 5), "weight": draw(24, 4)}
    return update(**tensors, bias=None, activation=None, cache_seqlens=size.slots(2))


RECORDS = {
    "causal_conv1d_fn": Record(
        draw_conv, {"states": with_states, "buffer": with_a_buffer, "packed": packed}
    ),
    "causal_conv1d_update": Record(draw_update, {"pool": in_a_pool, "ring": in_a_ring}),
}


def test_the_reference_is_torchs_convolution():
    x, weight, bias = only(conv(dtype=torch.float64).arguments, "x", "weight", "bias").values()
    want = torch.conv1d(x, weight[:, None], bias, padding=3, groups=len(bias))[..., :-3]
    torch.testing.assert_close(reference(x, weight, bias), want)


@pytest.mark.parametrize("width", [2, 3, 4])
@named(DTYPES)
def test_every_dtype_and_width_is_exact(case, width, route):
    conv(width=width, dtype=case).check(route.device)


@named(
    {
        "no rows": {"batch": 0},
        **{f"{tokens} tokens": {"tokens": tokens} for tokens in (0, 1, 2, 3, 17, 64, 65, 1100)},
        **{f"{dim} channels": {"dim": dim} for dim in (1, 131, 1032)},
        "swish": {"activation": "swish"},
        "fp32 weights": {"weight": normal("cpu", torch.float32)(40, 4)},
        "no initial states": {"initial_states": None, "tokens": 2},
        "no final states": {"return_final_states": False},
        "nothing optional": dict.fromkeys(("bias", "activation", "seq_idx")),
        "packed": {"batch": 1, "seq_idx": ids(16, 1, 0, 2, 14, 37)},
        "padded": {"seq_idx": ids(3, 30, 1, 40, 66).view(2, 70) % 3 - 1},
        "ids that come back": {"batch": 1, "seq_idx": ids(4, 1, 4, 2, 1, 58) % 2},
        "ids that differ in their high bits": {"batch": 1, "seq_idx": ids(9, 61).long() << 32},
    }
)
def test_every_size_and_option_is_exact(case, route):
    conv(**case).check(route.device)


@pytest.mark.parametrize("layout", ["aligned slice", "channels not last"])
def test_the_output_has_the_order_of_x(layout, route):
    call = conv().to(route.device)
    x = LAYOUTS[layout](call.arguments["x"].mT).mT
    out, _ = call.changed(x=x).forward()
    assert out.stride().index(1) == x.stride().index(1)


@named({"bf16": torch.bfloat16, "fp32": torch.float32})
def test_nan_stays_in_its_sequence(case, route):
    call = conv(1, dtype=case, seq_idx=ids(30, 2, 38)).to(route.device)
    want = call.run()
    call.arguments["x"][..., 30:32] = call.incoming["out"][..., 30:32] = torch.nan
    got, others = call.run(), [*range(30), *range(32, 70)]
    assert got["out"][..., 30:32].isnan().all()
    assert_same_bits(*({n: each[n][..., others] for n in ("out", "dx")} for each in (got, want)))


def test_nan_in_padding_reaches_nothing(route):
    call = conv(1, seq_idx=ids(5, 65) - 1).to(route.device)
    want = call.run()
    call.arguments["x"][..., :5] = call.incoming["out"][..., :5] = torch.nan
    assert_same_bits(call.run(), want)


@pytest.mark.parametrize("width", [2, 4])
def test_a_token_reaches_only_its_window(width, route):
    call = conv(width=width).to(route.device)
    call.arguments["x"][..., 31] = torch.nan
    reached = call.forward()[0].isnan().any(0).any(0).nonzero().flatten()
    assert reached.tolist() == list(range(31, 31 + width))


@pytest.mark.parametrize("cut", [0, 1, 33, 69])
def test_cut_and_continue_is_one_pass(cut, route):
    call = conv(dtype=torch.float32).to(route.device)

    def in_two(x, initial_states, **others):
        first, state = call.function(x[..., :cut], initial_states=initial_states, **others)
        second, state = call.function(x[..., cut:], initial_states=state, **others)
        return torch.cat([first, second], 2), state

    call.assert_close(with_gradients(in_two, call.arguments, call.incoming, call.wrt), call.exact())


@pytest.mark.parametrize("dim", [40, 41])
def test_initial_states_of_another_dtype_give_the_same_results(dim, route):
    call = conv(2, 2, dim).to(route.device)
    wide = call.changed(initial_states=call.arguments["initial_states"].float())
    got = wide.run()
    assert got["dinitial_states"].dtype == torch.float32
    assert_same_bits({name: x.bfloat16() for name, x in got.items()}, call.run())


def test_a_buffer_is_filled_though_final_states_are_not_returned(route):
    call = conv().to(route.device)
    out, want = call.forward()
    buffer = torch.zeros_like(want)
    got = call.changed(final_states_out=buffer, return_final_states=False).forward()
    assert_same_bits({"out": got, "states": buffer}, {"out": out, "states": want})


@pytest.mark.parametrize("training", [False, True])
def test_final_states_go_into_the_callers_buffer(training, route):
    call = conv().to(route.device)
    x, cache = (
        call.arguments["x"].requires_grad_(training),
        call.incoming["out"].new_zeros(5, 3, 40),
    )
    slot = cache[1:3].mT
    assert call.changed(final_states_out=slot).forward()[1] is slot
    assert torch.equal(cache[1:3].mT, x[..., -3:])
    assert not cache[[0, 3, 4]].any()
    if training:
        slot.sum().backward()
        assert x.grad[0, 0].tolist() == [0] * 67 + [1] * 3
    with pytest.raises(ValueError, match="final_states"):
        call.changed(final_states_out=cache.detach()[:2]).forward()


@pytest.mark.parametrize("ring", [False, True], ids=["shifted", "ring"])
@pytest.mark.parametrize(("width", "length"), [(4, 3), (4, 4), (2, 1), (3, 9)])
@named({"bf16": torch.bfloat16, "fp32": torch.float32})
def test_decode_continues_a_prefill(case, width, length, ring, route):
    call = conv(tokens=30, dim=131, width=width, dtype=case, seq_idx=None)
    arguments = moved(only(call.arguments, "weight", "bias", "activation"), route.device)
    x, seen = call.arguments["x"].to(route.device), 11

    def state_after(count):
        return x[..., count - length : count].roll(count if ring else 0, 2).contiguous()

    state, outs = state_after(seen), []
    for tokens in (1, 1, 2, 0, 14, 1):
        step = x[..., seen] if tokens == 1 else x[..., seen : seen + tokens]
        lengths = torch.full((2,), seen, device=route.device) if ring else None
        out = sennit.causal_conv1d_update(step, state, cache_seqlens=lengths, **arguments)
        assert out.shape == step.shape
        outs.append(out.reshape(2, 131, tokens))
        seen += tokens
        assert torch.equal(state, state_after(seen))
    call.assert_close({"out": torch.cat(outs, 2)}, {"out": call.exact()["out"][..., 11:]})


@named({"int32": torch.int32, "int64": torch.int64})
def test_an_update_touches_only_its_slots(case, route):
    call = conv(3, 1, return_final_states=False).to(route.device)
    x, weight, history = only(call.arguments, "x", "weight", "initial_states").values()
    pool = history.new_full((5, 3, 40), torch.nan).mT
    pool[4], pool[1] = history[0], history[2]
    slots = torch.tensor([4, -1, 1], dtype=case, device=route.device)
    out = sennit.causal_conv1d_update(x, pool, weight, conv_state_indices=slots)
    want = reference(**widened({"x": x, "weight": weight, "initial_states": history}))
    call.assert_close({"out": out[::2]}, {"out": want[::2]})
    assert not out[1].any()
    assert torch.equal(pool[[4, 1]], torch.cat([history, x], 2)[::2, :, 1:])
    assert pool[[0, 2, 3]].isnan().all()


@named(
    {
        "rank": ({"x": torch.ones(2, 40)}, r"x has shape \[2, 40\]"),
        "integers": ({"x": torch.ones(2, 40, 70).int()}, "x has dtype int32"),
        "channels": ({"weight": torch.ones(8, 4)}, r"expected \[40, 4\]"),
        "width": ({"weight": torch.ones(40, 5)}, "width of 5"),
        "bias": ({"bias": torch.ones(8)}, r"bias has shape \[8\]"),
        "states": ({"initial_states": torch.ones(2, 40, 4)}, r"expected \[2, 40, 3\]"),
        "ids": ({"seq_idx": ids(70)}, r"seq_idx has shape \[1, 70\]"),
        "ids and initial": ({"seq_idx": ids(140).view(2, 70)}, "combined with initial_states"),
        "ids and final": (
            {"seq_idx": ids(140).view(2, 70), "initial_states": None},
            "combined with final_states",
        ),
    }
)
def test_a_bad_call_is_refused(case):
    with pytest.raises(ValueError, match=case[1]):
        conv().changed(**case[0]).forward()


def test_other_activations_are_refused():
    with pytest.raises(NotImplementedError, match="activation is 'relu'"):
        conv(activation="relu").forward()


@named(
    {
        "short state": ({"conv_state": torch.ones(2, 8, 2)}, "L from 3"),
        "few slots": ({"conv_state": torch.ones(1, 8, 4)}, "has 1 slots"),
        "expanded state": ({"conv_state": torch.ones(8, 4).expand(2, 8, 4)}, "may overlap"),
        "slot past the pool": ({"conv_state_indices": torch.tensor([0, 2])}, "has 2 slots"),
        "slot twice": ({"conv_state_indices": torch.tensor([1, 1])}, "is 1 again"),
        "lengths": ({"cache_seqlens": torch.tensor([1])}, r"cache_seqlens has shape \[1\]"),
    }
)
def test_a_bad_update_is_refused_and_writes_nothing(case):
    arguments = {"conv_state": torch.ones(2, 8, 4)} | case[0]
    with pytest.raises(ValueError, match=case[1]):
        sennit.causal_conv1d_update(torch.zeros(2, 8), weight=torch.ones(8, 4), **arguments)
    assert arguments["conv_state"].all()


@pytest.mark.sanitizer
@pytest.mark.untuned
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_training_stays_in_bounds(dtype, route):
    conv(1, 19, 24, dtype=dtype).check(route.device)
    conv(1, 19, 8, 2, dtype=dtype, seq_idx=ids(1, 17, 1) - 1).check(route.device)


@pytest.mark.sanitizer
@pytest.mark.untuned
def test_wild_indices_stay_in_bounds(route):
    x, weight, pool = (torch.ones(shape).to(route.device) for shape in ((3, 9), (9, 4), (2, 9, 5)))
    lengths = torch.tensor([2**63 - 1, 0, -(2**63)]).to(route.device)
    slots = torch.tensor([2, 2**32, 1]).to(route.device)
    out = sennit.causal_conv1d_update(x, pool, weight, None, None, lengths, slots)
    with pytest.raises(ValueError, match="conv_state has 2 slots"):
        sennit.synchronize()
    assert out[:2].isnan().all()
    assert (out[2] == 4).all()
    assert (pool.cpu() == 1).all()


@pytest.mark.large
@pytest.mark.untuned
@named(
    {
        "dense": partial(conv, 2, 2050, 5376),
        "packed": partial(conv, 1, 4100, 6144, seq_idx=ids(1300, 1, 2799)),
    }
)
def test_real_sizes_are_exact_and_repeat_under_load(case, route):
    call = case(device="cuda").to("cuda")
    call.check("cuda")
    assert_repeats_under_load(call.run)


@pytest.mark.gpu
@pytest.mark.untuned
def test_more_rows_than_a_grid_has(route):
    call = conv(66000, 2, 8).to("cuda")
    call.check("cuda")
    arguments = only(call.arguments, "x", "weight", "bias", "activation")
    state = call.arguments["initial_states"].clone()
    got = {"out": sennit.causal_conv1d_update(conv_state=state, **arguments), "final_states": state}
    call.assert_close(got, only(call.exact(), *got))


@pytest.mark.large(alone=True)
@pytest.mark.untuned
def test_more_than_2_31_elements(route):
    require_memory(40)
    call = conv(1, 2**18 + 64, 8192, device="cuda", seq_idx=None)
    assert_last_rows_are_close(call, 2, ("out", "dx"))
