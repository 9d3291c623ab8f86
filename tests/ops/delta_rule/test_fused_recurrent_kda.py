"""The token-by-token delta rules: decoding from a given state, or from slots of a pool."""

import math
from dataclasses import replace

import pytest
import torch

import sennit
from ops.delta_rule.cases import (
    CPU_FLOAT32_LIMITS,
    PER_TOKEN,
    REGIMES,
    Case,
    assert_close,
    both_rules,
    exact,
    expected,
    gdn,
    recurrent,
    rows,
    run,
)
from support.checks import assert_same_bits, named
from support.faults import refused

STEP = Case(batch=4, tokens=1, heads=2, group=2)


def decode(arguments):
    return run(arguments, function=recurrent)


def pooled(arguments, indices, slots=6, dtype=torch.int32):
    """The same call from a pool whose unused slots hold NaN."""
    states = arguments["initial_state"]
    pool = states.new_full((slots, *states.shape[1:]), math.nan)
    for state, index in zip(states, indices, strict=True):
        if 0 <= index < slots:
            pool[index] = state
    indices = torch.tensor(indices, dtype=dtype, device=states.device)
    return arguments | {"initial_state": pool, "ssm_state_indices": indices}


@pytest.mark.untuned
@named(
    {regime: Case(tokens=20, heads=2, regime=regime) for regime in REGIMES}
    | {
        "one token": STEP,
        "V first": replace(STEP, v_first=True),
        "no tokens": replace(STEP, tokens=0),
        "many tokens": Case(tokens=300, heads=1, regime="slow"),
        "no initial state": replace(STEP, tokens=3, state=False),
        "nothing fused": replace(STEP, norm=False, gate=False, sigmoid=False),
        "negative eigenvalues": replace(STEP, tokens=9, neg_eigval=True, scale=0.3),
        "packed": Case(lengths=(1, 0, 0, 70, 3), spare=4),
        "packed, int64": Case(lengths=(2, 1), index_dtype=torch.int64, v_first=True),
        "fp16": replace(STEP, dtype=torch.float16),
        "fp32": replace(STEP, dtype=torch.float32),
        "fp32 gates": replace(STEP, g_dtype=torch.float32, beta_dtype=torch.float32),
        "bf16 state": replace(STEP, state_dtype=torch.bfloat16, parameter_dtype=torch.bfloat16),
        "8 x 8": replace(STEP, tokens=3, K=8, V=8),
        "96 x 192": replace(STEP, tokens=3, K=96, V=192),
        "136 x 40, V first": replace(STEP, tokens=3, K=136, V=40, v_first=True),
        "256 x 256": replace(STEP, tokens=3, K=256, V=256),
        "256 x 256, V first": replace(STEP, tokens=3, K=256, V=256, v_first=True),
        "GDN, one token": gdn(batch=4, tokens=1),
        "GDN, V first, given": gdn(
            batch=2, tokens=1, v_first=True, gate=False, sigmoid=False, g_dtype=torch.float32
        ),
        "GDN, resets": gdn(tokens=20, regime="resets"),
        "GDN, packed": gdn(lengths=(1, 0, 9), spare=4, state=False),
        "GDN, 96 x 192": gdn(tokens=3, K=96, V=192, neg_eigval=True, dtype=torch.float16),
        "GDN, 256 x 8": gdn(tokens=3, K=256, V=8, g_dtype=torch.float64),
    }
)
def test_decode_is_accurate(case, route):
    got = decode(case.make(route.device)[0])
    assert_close(got, expected(case, gradients=False))
    assert (got["o"].dtype, got["final_state"].dtype) == (case.dtype, torch.float32)


def test_new_results_are_dense_whatever_the_layout_of_the_inputs(route):
    arguments, _, _ = STEP.make(route.device)
    permuted = {name: arguments[name].mT.contiguous().mT for name in ("v", "initial_state")}
    for given in (arguments, arguments | permuted):
        got = decode(given)
        assert all(x.is_contiguous() for x in got.values())
        assert_close(got, expected(STEP, gradients=False))


def test_float32_keeps_its_precision_on_the_cpu():
    case = Case(tokens=70, dtype=torch.float32)
    assert_close(decode(case.make()[0]), expected(case, gradients=False), CPU_FLOAT32_LIMITS)


@both_rules(Case(batch=2, tokens=120, heads=2, regime="slow", beta_mean=3.0))
def test_prefill_then_decode_equals_one_pass(case, route):
    arguments, _, _ = case.make(route.device)
    steps = [run(rows(arguments, 0, 80))]
    for t in range(80, 120):
        state = {"initial_state": steps[-1]["final_state"]}
        steps.append(decode(rows(arguments, t, t + 1) | state))
    got = steps[-1] | {"o": torch.cat([step["o"] for step in steps], 1)}
    assert_close(got, expected(case, gradients=False))


@pytest.mark.untuned
def test_beta_and_state_stay_float32_between_steps(route):
    """Rounding either to bf16 would cost the state about 1e-3."""
    case = Case(tokens=40, heads=2, regime="slow")
    arguments, _, _ = case.make(route.device)
    for t in range(40):
        arguments["initial_state"] = decode(rows(arguments, t, t + 1))["final_state"]
    want = {"final_state": expected(case, gradients=False)["final_state"]}
    assert_close({"final_state": arguments["initial_state"]}, want, {"final_state": 2e-4})


@pytest.mark.untuned
def test_positional_arguments_defaults_and_hints_follow_fla(route):
    arguments, _, _ = replace(STEP, norm=False, gate=False, sigmoid=False).make(route.device)
    tensors = [arguments[name] for name in ("q", "k", "v", "g", "beta")]
    hints = {"safe_gate": True, "disable_recompute": True, "chunk_size": 32, "use_graph": True}
    hints |= {"max_num_seqs": 4, "chunk_indices": None, "cu_seqlens_cpu": None}
    state = arguments["initial_state"]
    o, state = sennit.fused_recurrent_kda(*tensors, None, None, None, state, True, **hints)
    assert_close({"o": o, "final_state": state}, exact(arguments))
    assert sennit.fused_recurrent_kda(*tensors)[1] is None


@pytest.mark.untuned
@both_rules(STEP)
def test_total_decay_forgets_the_state(case, route):
    arguments, _, _ = replace(case, gate=False).make(route.device)
    arguments["g"].fill_(-math.inf)
    assert_close(decode(arguments), exact(arguments | {"initial_state": None}))


@pytest.mark.untuned
def test_nan_in_a_neighbour_or_past_the_last_offset_spreads_nowhere(route):
    arguments, _, _ = Case(lengths=(2, 3, 2), spare=3).make(route.device)

    def others():
        got = decode(arguments)
        return {"o": got["o"][:, [0, 1, 5, 6, 7, 8, 9]], "final_state": got["final_state"][::2]}

    clean = others()
    for name in ("q", "k", "v", "g", "beta"):
        arguments[name][:, 2:5] = arguments[name][:, 7:] = math.nan
    assert_same_bits(others(), clean)
    assert not clean["o"][:, 4:].any()


@pytest.mark.untuned
@both_rules(STEP)
def test_backward_is_not_implemented(case, route):
    arguments, do, _ = case.make(route.device)
    arguments["q"].requires_grad_()
    o, _ = recurrent(**arguments)
    with pytest.raises(
        NotImplementedError, match="chunk_gated_delta_rule" if case.scalar_gate else "chunk_kda"
    ):
        o.backward(do)


@pytest.mark.untuned
@named(
    {
        "K first": STEP,
        "V first": replace(STEP, v_first=True),
        "bf16 pool": replace(STEP, state_dtype=torch.bfloat16),
        "fp16 pool, V first": replace(STEP, state_dtype=torch.float16, v_first=True),
        "packed, int64": Case(lengths=(3, 1, 0, 5), index_dtype=torch.int64),
        "24 x 40": replace(STEP, tokens=2, K=24, V=40),
        "GDN, K first": gdn(batch=4, tokens=1),
        "GDN, bf16 pool": gdn(lengths=(3, 1, 0, 5), state_dtype=torch.bfloat16, v_first=True),
    }
)
def test_paged_decode_updates_its_slots_and_no_others(case, route):
    indices = [4, 0, 5, 2]
    arguments = pooled(case.make(route.device)[0], indices, dtype=case.index_dtype)
    o, pool = recurrent(**arguments)
    assert pool is arguments["initial_state"]
    assert_close({"o": o, "final_state": pool[indices]}, expected(case, gradients=False))
    assert pool[[1, 3]].isnan().all()


@pytest.mark.untuned
def test_the_output_comes_from_the_unrounded_state(route):
    case = replace(STEP, tokens=4, dtype=torch.float32, state_dtype=torch.bfloat16)
    o, _ = sennit.fused_recurrent_kda(**pooled(case.make(route.device)[0], [0, 1, 2, 3]))
    assert_close({"o": o}, {"o": expected(case, gradients=False)["o"]}, {"o": 2e-4})


@pytest.mark.untuned
@pytest.mark.parametrize("layout", ["padded slots", "odd offset and pitch", "transposed"])
def test_a_strided_pool_is_updated_where_it_lies(layout, route):
    indices = [4, 0, 5, 2]
    arguments = pooled(STEP.make(route.device)[0], indices)
    shape, view = {
        "padded slots": ((6, 2, 4, 128, 128), lambda x: x[:, 1]),
        "odd offset and pitch": ((6, 4, 128, 131), lambda x: x[..., 1:129]),
        "transposed": ((6, 4, 128, 128), lambda x: x.mT),
    }[layout]
    storage = torch.full(shape, math.nan, device=route.device)
    pool = view(storage).copy_(arguments["initial_state"])
    o, _ = sennit.fused_recurrent_kda(**arguments | {"initial_state": pool})
    assert_close({"o": o, "final_state": pool[indices]}, expected(STEP, gradients=False))
    assert storage.isfinite().sum() == pool[indices].numel()


@pytest.mark.untuned
def test_a_negative_index_is_padding(route):
    arguments = pooled(STEP.make(route.device)[0], [4, -1, 0, -1])
    got, want = decode(arguments), expected(STEP, gradients=False)
    real = {"o": got["o"][::2], "final_state": got["final_state"][[4, 0]]}
    assert_close(real, {name: x[::2] for name, x in want.items()})
    assert not got["o"][1::2].any()
    assert got["final_state"][[1, 2, 3, 5]].isnan().all()


@pytest.mark.untuned
@pytest.mark.sanitizer
def test_an_index_past_the_pool_stays_in_bounds(route):
    arguments = pooled(STEP.make(route.device)[0], [4, 6, 0, 6])
    with refused("is 6, but initial_state has 6 slots"):
        o, _ = recurrent(**arguments)
    assert o.isnan().flatten(1).all(1).tolist() == [False, True, False, True]


@pytest.mark.untuned
@both_rules(STEP)
def test_in_place_without_indices_gives_each_sequence_its_own_slot(case, route):
    arguments, _, _ = case.make(route.device)
    o, state = recurrent(**arguments, inplace_final_state=True)
    assert state is arguments["initial_state"]
    assert_close({"o": o, "final_state": state}, expected(case, gradients=False))


@pytest.mark.untuned
@pytest.mark.parametrize("step", [1, 2], ids=["contiguous", "strided"])
@both_rules(STEP)
def test_a_given_output_is_filled_and_returned(case, step, route):
    arguments, do, _ = case.make(route.device)
    out = do.new_full((*do.shape[:-1], step * 128), math.nan)[..., ::step]
    o, state = recurrent(**arguments, out=out)
    assert o is out
    assert_close({"o": out, "final_state": state}, expected(case, gradients=False))


def test_a_scale_in_the_place_of_A_log_is_refused():
    arguments, _, _ = STEP.make()
    with pytest.raises(TypeError, match=r"A_log is 0\.25.*scale"):
        sennit.fused_recurrent_kda(*(arguments[name] for name in PER_TOKEN), 0.25)


BAD_PAGING = {
    "indices with a copied state": ({"inplace_final_state": False}, NotImplementedError),
    "3-D indices": ({"ssm_state_indices": torch.arange(4)[:, None, None]}, ValueError),
    "a count past the slots": ({"num_accepted_tokens": torch.full((4,), 2)}, ValueError),
    "too few indices": ({"ssm_state_indices": torch.arange(3)}, ValueError),
    "float indices": ({"ssm_state_indices": torch.arange(4.0)}, ValueError),
    "repeated indices": ({"ssm_state_indices": torch.tensor([4, 0, 4, 2])}, ValueError),
    "no pool": ({"initial_state": None}, ValueError),
    "an output of another shape": ({"out": torch.zeros(4, 1, 4, 64).bfloat16()}, ValueError),
    "an output of another dtype": ({"out": torch.zeros(4, 1, 4, 128)}, ValueError),
}


@pytest.mark.parametrize(("change", "error"), BAD_PAGING.values(), ids=BAD_PAGING)
def test_a_bad_paged_call_is_named(change, error):
    with pytest.raises(error, match=next(iter(change))):
        sennit.fused_recurrent_kda(**pooled(STEP.make()[0], [4, 0, 5, 2]) | change)
