"""The causal convolution and its update, against float64."""

import pytest
import torch

import sennit
from ops.layer import reference
from ops.layer.cases import DTYPES, assert_close, conv, ids, normal, widened
from support.checks import LAYOUTS, assert_same_bits, moved, named, only, with_gradients


def test_the_reference_is_torchs_convolution():
    x, weight, bias = only(conv(dtype=torch.float64).arguments, "x", "weight", "bias").values()
    want = torch.conv1d(x, weight[:, None], bias, padding=3, groups=len(bias))[..., :-3]
    torch.testing.assert_close(reference.conv(x, weight, bias), want)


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
        "ids that differ in their high bits": {"batch": 1, "seq_idx": ids(9, 61).long() << 32},
    }
)
def test_every_size_and_option_is_exact(case, route):
    conv(**case).check(route.device)


@named(LAYOUTS)
def test_views_are_as_if_contiguous(case, route):
    call = conv().to(route.device)
    views = {name: case(call.arguments[name].mT).mT for name in ("x", "weight", "initial_states")}
    assert_same_bits(call.changed(**views, bias=case(call.arguments["bias"])).run(), call.run())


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

    assert_close(with_gradients(in_two, call.arguments, call.incoming, call.wrt), call.exact())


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
    assert_close({"out": torch.cat(outs, 2)}, {"out": call.exact()["out"][..., 11:]})


@named({"int32": torch.int32, "int64": torch.int64})
def test_an_update_touches_only_its_slots(case, route):
    call = conv(3, 1, return_final_states=False).to(route.device)
    x, weight, history = only(call.arguments, "x", "weight", "initial_states").values()
    pool = history.new_full((5, 3, 40), torch.nan).mT
    pool[4], pool[1] = history[0], history[2]
    slots = torch.tensor([4, -1, 1], dtype=case, device=route.device)
    out = sennit.causal_conv1d_update(x, pool, weight, conv_state_indices=slots)
    want = reference.conv(**widened({"x": x, "weight": weight, "initial_states": history}))
    assert_close({"out": out[::2]}, {"out": want[::2]})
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
        "states": ({"initial_states": torch.ones(2, 40, 3)}, "initial_states has dtype float32"),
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
