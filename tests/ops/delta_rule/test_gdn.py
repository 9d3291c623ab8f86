"""What is the gated delta rule's own. What it shares with KDA is tested beside KDA."""

import math

import pytest
import torch

import sennit
from ops.delta_rule.cases import (
    CPU_FLOAT32_LIMITS,
    PER_TOKEN,
    REPEATED_KEY_LIMITS,
    assert_close,
    assert_matches_recurrence,
    exact,
    expected,
    gdn,
    run,
)
from support.checks import assert_same_bits, named, only

CHUNKED, RECURRENT = sennit.chunk_gated_delta_rule, sennit.fused_recurrent_gated_delta_rule
PLAIN = gdn(tokens=70, norm=False, gate=False, sigmoid=False)
TINY = gdn(batch=2, tokens=5, K=16, V=24)


@named(
    {
        "slow": gdn(tokens=400, regime="unbounded slow"),
        "usual": gdn(regime="unbounded"),
        "resets": gdn(tokens=256, regime="resets"),
        "steady -20": gdn(regime="steady -20"),
        "mixed paths": gdn(regime="mixed paths"),
        "nothing fused": PLAIN,
        "as Qwen3.5 calls it": gdn(gate=False, sigmoid=False, g_dtype=torch.float32, state=False),
        "negative eigenvalues": gdn(neg_eigval=True, scale=0.3),
        "V first, batch": gdn(batch=2, tokens=70, v_first=True, regime="slow"),
        "ungrouped": gdn(tokens=70, heads=4, group=1),
        "3 to a group": gdn(tokens=70, heads=2, group=3),
        "fp16 g": gdn(tokens=70, g_dtype=torch.float16, parameter_dtype=torch.bfloat16),
        "fp64 g": gdn(tokens=70, g_dtype=torch.float64, state_dtype=torch.bfloat16),
    }
    | {f"{tokens} tokens": gdn(tokens=tokens, regime="slow") for tokens in (1, 63, 64, 65)}
)
def test_every_regime_and_option_is_accurate(case, route):
    assert_matches_recurrence(case, route)


@pytest.mark.untuned
@named(
    {
        "fp16": gdn(tokens=70, dtype=torch.float16),
        "fp32, 8 x 8": gdn(K=8, V=8, dtype=torch.float32, lengths=(70, 0, 9)),
        "96 x 192": gdn(tokens=70, K=96, V=192, neg_eigval=True),
        "256 x 40, V first": gdn(tokens=70, K=256, V=40, v_first=True),
    }
)
def test_untuned_dtypes_and_head_sizes_are_accurate(case, route):
    assert_matches_recurrence(case, route)


@pytest.mark.untuned
def test_float32_keeps_its_precision(route):
    assert_matches_recurrence(gdn(dtype=torch.float32, K=64, V=64), route, CPU_FLOAT32_LIMITS)


def test_nearly_repeated_keys_stay_accurate(route):
    call = gdn(tokens=1000, regime="slow", repeated_keys=True, beta_mean=5.4).make(route.device)
    assert_close(run(*call), exact(*call, blocked=True), REPEATED_KEY_LIMITS)


@pytest.mark.parametrize("decay", [0.0, -5.0, -20.0])
def test_a_steady_log_decay_keeps_its_gradient(decay, route):
    arguments, do, dstate = gdn(gate=False, heads=1).make(route.device)
    arguments["g"].fill_(decay)
    assert_close(run(arguments, do, dstate), exact(arguments, do, dstate))


@pytest.mark.parametrize("decay", [-math.inf, -1e6])
def test_one_total_decay_resets_the_state(decay, route):
    arguments, do, dstate = gdn(gate=False, heads=1, regime="slow").make(route.device)
    arguments["g"][:, 69] = arguments["g"][:, 128, 0] = decay
    assert_close(run(arguments, do, dstate), exact(arguments, do, dstate))


@pytest.mark.large
def test_weak_decay_keeps_the_first_tokens_over_16k(route):
    case = gdn(tokens=16384, heads=1, group=1, gate=False, beta_mean=-6.0, g_dtype=torch.float32)
    arguments, do, dstate = case.make(route.device)
    arguments["g"].fill_(-1e-4)
    assert_close(run(arguments, do, dstate), exact(arguments, do, dstate, blocked=True))


def test_packed_sequences_of_like_lengths_keep_the_bits_that_each_has_alone(route):
    case = gdn(lengths=(600, 530, 700), heads=1, group=1, state=False, regime="slow")
    arguments, _, _ = case.make(route.device)
    first = {name: arguments[name][:, :600] for name in PER_TOKEN} | {"cu_seqlens": None}
    assert_same_bits({"o": run(arguments)["o"][:, :600]}, only(run(arguments | first), "o"))


@pytest.mark.parametrize("regime", ["slow", "usual", "resets"])
def test_later_tokens_change_no_bit_of_earlier_outputs_at_any_decay(regime, route):
    arguments, other = (gdn(regime=regime, seed=seed).make(route.device)[0] for seed in range(2))
    before = run(arguments)["o"]
    for name in PER_TOKEN:
        arguments[name][:, 69:] = 8 * other[name][:, 69:]
    after = run(arguments)["o"]
    assert_same_bits({"o": after[:, :69]}, {"o": before[:, :69]})
    assert not torch.equal(after[:, 69], before[:, 69])


@pytest.mark.parametrize(("name", "value"), [("g", 0.0), ("beta", 1.0), ("dt_bias", 0.0)])
def test_an_absent_input_has_its_default(name, value, route):
    arguments, do, dstate = gdn(tokens=70, gate=name != "g", sigmoid=False).make(route.device)
    arguments[name].fill_(value)
    want = exact(arguments, do, dstate)
    del want[f"d{name}"]
    assert_close(run(arguments | {name: None}, do, dstate, function=CHUNKED), want)
    decoded = run(arguments | {name: None}, function=RECURRENT)
    assert_close(decoded, only(want, "o", "final_state"))


def test_positional_arguments_and_defaults_follow_fla(route):
    arguments, _, _ = PLAIN.make(route.device)
    q, k, v, g, beta, state = only(arguments, *PER_TOKEN, "initial_state").values()
    for o, final_state in (
        CHUNKED(q, k, v, g, beta, None, state, True),
        RECURRENT(q, k, v, g, None, None, beta, None, state, True),
    ):
        assert_close({"o": o, "final_state": final_state}, expected(PLAIN, gradients=False))
    assert CHUNKED(q, k, v, g, beta)[1] is None
    assert RECURRENT(q, k, v)[1] is None


BAD_CALLS = {
    "g with channels": ({"g": torch.zeros(2, 5, 4, 16)}, ValueError),
    "g for each key head": ({"g": torch.zeros(2, 5, 2)}, ValueError),
    "integer g": ({"g": torch.zeros(2, 5, 4).int()}, ValueError),
    "dt_bias with channels": ({"dt_bias": torch.zeros(4, 16)}, ValueError),
    "short A_log": ({"A_log": torch.zeros(3)}, ValueError),
    "fused gate without g": ({"g": None}, ValueError),
    "fused gate without A_log": ({"A_log": None}, ValueError),
    "a bound": ({"lower_bound": -5.0}, TypeError),
    "a beta for each channel": ({"beta": torch.zeros(2, 5, 4, 24)}, NotImplementedError),
    "context parallelism": ({"cp_context": object()}, NotImplementedError),
    "a gate for the keys": ({"gk": torch.zeros(2, 5, 4, 16)}, NotImplementedError),
    "a gate for the values": ({"gv": torch.zeros(2, 5, 4, 24)}, NotImplementedError),
}


@pytest.mark.parametrize("function", [CHUNKED, RECURRENT], ids=["chunk", "recurrent"])
@pytest.mark.parametrize(("change", "error"), BAD_CALLS.values(), ids=BAD_CALLS)
def test_a_bad_call_is_named(function, change, error):
    with pytest.raises(error, match=rf"\b{next(iter(change))}\b"):
        function(**TINY.make()[0] | change)
