"""`chunk_kda` against the recurrence: every decay regime, flag, dtype and size."""

import itertools
import math

import pytest
import torch

import sennit
from ops.delta_rule.cases import (
    CPU_FLOAT32_LIMITS,
    REGIMES,
    REPEATED_KEY_LIMITS,
    Case,
    assert_close,
    assert_matches_recurrence,
    both_rules,
    chunked,
    exact,
    expected,
    rows,
    run,
)
from support.checks import assert_same_bits, named, only

SMALL = Case(tokens=70)


@pytest.mark.parametrize("regime", REGIMES)
def test_every_decay_regime_is_accurate(regime, route):
    tokens = 500 if "slow" in regime else 256
    assert_matches_recurrence(Case(tokens=tokens, heads=4, regime=regime), route)


def test_nearly_repeated_keys_stay_accurate(route):
    case = Case(tokens=1000, regime="slow", repeated_keys=True, beta_mean=5.4)
    assert_matches_recurrence(case, route, REPEATED_KEY_LIMITS)


@pytest.mark.parametrize("decay", [0.0, -5.0, -20.0])
def test_a_steady_log_decay_keeps_its_gradient(decay, route):
    arguments, do, dstate = Case(gate=False, heads=2).make(route.device)
    arguments["g"].fill_(decay)
    assert_close(run(arguments, do, dstate), exact(arguments, do, dstate))


@pytest.mark.parametrize("decay", [-math.inf, -1e6])
def test_one_total_decay_resets_the_state(decay, route):
    arguments, do, dstate = Case(gate=False, heads=2, regime="slow").make(route.device)
    arguments["g"][:, 69] = decay
    arguments["g"][:, 130, 0, ::3] = decay
    assert_close(run(arguments, do, dstate), exact(arguments, do, dstate))


def test_mild_and_strong_chunks_mix_in_one_sequence(route):
    arguments, do, dstate = Case(tokens=300, regime="unbounded slow").make(route.device)
    arguments["g"][:, 70:90, 0] += 20
    arguments["g"][:, 200:, 1, 5] += 20
    assert_close(run(arguments, do, dstate), exact(arguments, do, dstate))


@named(
    {
        f"norm={norm:d},gate={gate:d},sigmoid={sigmoid:d}": Case(
            tokens=100, norm=norm, gate=gate, sigmoid=sigmoid
        )
        for norm, gate, sigmoid in itertools.product((False, True), repeat=3)
    }
)
def test_each_activation_is_fused_on_its_own(case, route):
    assert_matches_recurrence(case, route)


@named(
    {
        "negative eigenvalues": Case(neg_eigval=True),
        "plain beta up to 2": Case(neg_eigval=True, sigmoid=False),
        "beta near 1": Case(beta_mean=6.0),
        "beta near 0": Case(beta_mean=-6.0, regime="slow"),
        "scale": Case(scale=0.3),
        "no initial state": Case(state=False),
        "V first": Case(v_first=True, regime="slow"),
        "batch": Case(batch=3, tokens=70, regime="slow"),
        "3 to a group": Case(tokens=100, heads=3, group=3),
        "6 to a group": Case(batch=2, tokens=70, heads=1, group=6),
        "grouped, norm outside": Case(tokens=100, heads=2, group=2, norm=False),
    }
)
def test_every_option_is_accurate(case, route):
    assert_matches_recurrence(case, route)


@named(
    {
        "fp32 g": Case(g_dtype=torch.float32),
        "fp32 log decay": Case(g_dtype=torch.float32, gate=False, sigmoid=False),
        "fp32 g and beta": Case(g_dtype=torch.float32, beta_dtype=torch.float32, regime="resets"),
        "fp16 beta": Case(tokens=70, beta_dtype=torch.float16),
        "bf16 parameters": Case(tokens=70, parameter_dtype=torch.bfloat16),
        "bf16 state": Case(tokens=70, state_dtype=torch.bfloat16, regime="slow"),
        "fp16 state": Case(tokens=70, state_dtype=torch.float16, regime="slow", v_first=True),
    }
)
def test_gates_and_state_have_dtypes_of_their_own(case, route):
    assert_matches_recurrence(case, route)


@pytest.mark.untuned
@named(
    {
        "fp16": Case(dtype=torch.float16),
        "fp16, resets": Case(dtype=torch.float16, regime="resets"),
        "fp16 g": Case(tokens=70, g_dtype=torch.float16),
        "fp32": Case(dtype=torch.float32),
        "fp32, bf16 g": Case(tokens=70, dtype=torch.float32, g_dtype=torch.bfloat16),
        "8 x 8": Case(K=8, V=8, heads=4),
        "64 x 64": Case(K=64, V=64, lengths=(70, 0, 90)),
        "96 x 192": Case(K=96, V=192, neg_eigval=True),
        "136 x 40, V first": Case(K=136, V=40, v_first=True, heads=2, group=2),
        "24 x 248": Case(K=24, V=248, regime="mixed paths"),
        "256 x 256": Case(K=256, V=256, tokens=70),
    }
)
def test_untuned_dtypes_and_head_sizes_are_accurate(case, route):
    assert_matches_recurrence(case, route)


@pytest.mark.untuned
@pytest.mark.parametrize("regime", ["slow", "usual", "mixed paths"])
def test_float32_keeps_its_precision(regime, route):
    limits = CPU_FLOAT32_LIMITS
    if route.name == "portable" and regime == "mixed paths":
        # Its running sum leaves a residue at steep tokens, which dA_log weighs by up to 30.
        limits = limits | {"dA_log": 1e-4}
    assert_matches_recurrence(Case(dtype=torch.float32, regime=regime), route, limits)


@pytest.mark.parametrize("tokens", [1, 2, 15, 16, 17, 63, 64, 65, 128, 129])
def test_awkward_lengths_are_accurate(tokens, route):
    assert_matches_recurrence(Case(tokens=tokens, regime="slow"), route)


@both_rules(Case(batch=2, tokens=0))
def test_no_tokens_pass_the_state_and_its_gradient(case, route):
    arguments, do, dstate = case.make(route.device)
    got = run(arguments, do, dstate)
    assert got["o"].shape == do.shape
    assert torch.equal(got["final_state"], arguments["initial_state"])
    assert torch.equal(got["dinitial_state"], dstate)
    assert not got["dA_log"].any()
    assert not got["ddt_bias"].any()


@both_rules(SMALL)
def test_zero_queries_and_keys_survive_the_norm(case, route):
    arguments, do, dstate = case.make(route.device)
    arguments["q"][:, 5] = 0
    arguments["k"][:, 60:66] = 0
    assert_close(run(arguments, do, dstate), exact(arguments, do, dstate))


@pytest.mark.parametrize("absent", [("A_log",), ("dt_bias",), ("A_log", "dt_bias")], ids="+".join)
def test_absent_gate_parameters_count_as_zero(absent, route):
    arguments, do, dstate = SMALL.make(route.device)
    arguments |= dict.fromkeys(absent)
    assert_close(run(arguments, do, dstate), exact(arguments, do, dstate))


@pytest.mark.parametrize(("name", "value"), [("g", 0.0), ("beta", 1.0)])
def test_an_absent_g_is_0_and_an_absent_beta_1(name, value, route):
    arguments, do, dstate = Case(tokens=70, gate=False, sigmoid=False).make(route.device)
    arguments[name].fill_(value)
    want = exact(arguments, do, dstate)
    del want[f"d{name}"]
    assert_close(run(arguments | {name: None}, do, dstate), want)


@pytest.mark.untuned
def test_the_output_has_the_dtype_of_q_in_chunks_and_of_v_in_decode(route):
    arguments, do, dstate = SMALL.make(route.device)
    arguments["v"] = arguments["v"].float()
    want = exact(arguments, do, dstate)
    got, decoded = run(arguments, do, dstate), run(arguments, function=sennit.fused_recurrent_kda)
    assert_close(got, want)
    assert_close(decoded, only(want, "o", "final_state"))
    assert got["o"].dtype == got["dq"].dtype == torch.bfloat16
    assert decoded["o"].dtype == got["dv"].dtype == torch.float32


def test_gate_parameters_keep_the_shapes_that_models_give_them(route):
    arguments, do, dstate = SMALL.make(route.device)
    arguments["A_log"] = arguments["A_log"].view(1, 1, -1, 1)
    arguments["dt_bias"] = arguments["dt_bias"].flatten()
    assert_close(run(arguments, do, dstate), exact(arguments, do, dstate))


@pytest.mark.parametrize("name", ["A_log", "dt_bias", "lower_bound"])
@pytest.mark.parametrize("function", [sennit.chunk_kda, sennit.fused_recurrent_kda])
def test_gate_parameters_need_the_fused_gate(function, name):
    arguments, _, _ = Case(tokens=70, gate=False).make()
    with pytest.raises(ValueError, match=f"{name} belongs to .* use_gate_in_kernel"):
        function(**arguments, **only(SMALL.make()[0], name))


@both_rules(Case(lengths=(70, 30)))
def test_hints_change_no_result(case, route):
    arguments, do, dstate = case.make(route.device)
    hints = {
        "safe_gate": True,
        "disable_recompute": True,
        "chunk_size": 32,
        "use_graph": True,
        "max_num_seqs": 2,
        "chunk_indices": torch.tensor([[0, 0], [0, 1], [1, 0]], device=route.device),
        "cu_seqlens_cpu": arguments["cu_seqlens"].cpu(),
    }
    assert_same_bits(run(arguments | hints, do, dstate), run(arguments, do, dstate))


def test_positional_arguments_and_defaults_follow_fla(route):
    case = Case(tokens=70, norm=False, gate=False, sigmoid=False)
    arguments, _, _ = case.make(route.device)
    tensors = [arguments[name] for name in ("q", "k", "v", "g", "beta")]
    o, state = sennit.chunk_kda(*tensors, None, arguments["initial_state"], True)
    assert_close({"o": o, "final_state": state}, expected(case, gradients=False))
    assert sennit.chunk_kda(*tensors)[1] is None


@both_rules(Case(tokens=70, v_first=True))
def test_the_old_name_of_state_v_first_warns_and_works(case, route):
    arguments, _, _ = case.make(route.device)
    with pytest.warns(DeprecationWarning, match="state_v_first"):
        got = run(arguments | {"state_v_first": False, "transpose_state_layout": True})
    assert_same_bits(got, run(arguments))


@pytest.mark.parametrize("regime", ["slow", "usual", "saturated"])
def test_later_tokens_change_no_bit_of_earlier_outputs(regime, route):
    arguments, _, _ = Case(regime=regime).make(route.device)
    other, _, _ = Case(regime=regime, seed=1).make(route.device)
    before = run(arguments)["o"]
    for name in ("q", "k", "v", "g", "beta"):
        arguments[name][:, 69:] = 8 * other[name][:, 69:]
    after = run(arguments)["o"]
    assert_same_bits({"o": after[:, :69]}, {"o": before[:, :69]})
    assert not torch.equal(after[:, 69], before[:, 69])


def test_weak_decay_keeps_the_first_tokens_over_16k(route):
    """Writes are small, so the initial state and the last gradient reach the other end."""
    case = Case(tokens=16384, heads=1, gate=False, beta_mean=-6.0, g_dtype=torch.float32)
    arguments, do, dstate = case.make(route.device)
    arguments["g"].fill_(-1e-4)
    want = exact(arguments, do, dstate, blocked=True)
    ends = want["final_state"].flatten(), arguments["initial_state"].flatten().double()
    assert torch.cosine_similarity(*ends, dim=0) > 0.5
    assert_close(run(arguments, do, dstate), want)


@pytest.mark.gpu
@both_rules(Case(tokens=512, heads=4))
def test_no_grad_wastes_no_tape(case, route):
    arguments, _, _ = case.make(route.device)
    arguments["q"].requires_grad_()

    def held_and_peak():
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        outputs = chunked(**arguments)
        before += sum(x.nbytes for x in outputs)
        return torch.cuda.memory_allocated() - before, torch.cuda.max_memory_allocated() - before

    _, training_peak = held_and_peak()
    with torch.no_grad():
        held, peak = held_and_peak()
    assert held <= 0
    assert peak < training_peak


@pytest.mark.parametrize("cut", [0, 1, 64, 77, 199])
@both_rules(Case(tokens=200, regime="slow"))
def test_cut_and_continue_equals_one_pass(case, cut, route):
    def in_two_calls(**arguments):
        head, state = chunked(**rows(arguments, 0, cut))
        tail, state = chunked(**rows(arguments, cut, None) | {"initial_state": state})
        return torch.cat([head, tail], 1), state

    assert_close(run(*case.make(route.device), function=in_two_calls), expected(case))
