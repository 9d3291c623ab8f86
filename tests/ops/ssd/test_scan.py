"""`mamba_chunk_scan_combined` against the float64 recurrence: decay, sizes and options."""

import inspect
import math
from dataclasses import replace

import pytest
import torch

import sennit
from ops.ssd import reference
from ops.ssd.cases import (
    FLOAT32_LIMITS,
    PER_TOKEN,
    SCAN,
    Case,
    assert_close,
    assert_trains_and_infers,
    exact,
    run,
)
from support.checks import assert_same_bits, named, only

WIDE_A = Case(tokens=600, heads=8, groups=1, A=(-2, -16))
DECAYS = {
    "slow": replace(WIDE_A, rates=(1e-3, 1e-3)),
    "usual": replace(WIDE_A, rates=(0.1, 0.1)),
    "fast": replace(WIDE_A, rates=(3, 3)),
    "fastest": replace(WIDE_A, rates=(20, 20)),
    "packed": replace(WIDE_A, rates=(1e-3, 20), lengths=(70, 1, 5, 52, 64, 333, 75)),
    "steady -5": Case(rates=(5, 5), spread=0.01),
    "steady -20": Case(rates=(20, 20), spread=0.01),
    "none": Case(A=(0, 0)),
    "growth": Case(A=(2, 3), rates=(0.005, 0.005)),
    "both signs": Case(A=(-2.5, 2.5), rates=(0.005, 0.005), lengths=(100, 50)),
    "repeated keys": Case(tokens=1000, rates=(1e-3, 1e-3), repeated_keys=True),
}


@named(DECAYS)
def test_every_decay_is_accurate(case, route):
    assert_trains_and_infers(case, route)


def test_results_match_the_token_by_token_recurrence(route):
    case = Case(lengths=(70, 10), z=True)
    assert_trains_and_infers(case, route, scan=reference.recurrence)


def test_one_token_that_erases_the_state_leaves_its_chunk_accurate(route):
    arguments, dout, dstates = Case().training(route.device)
    arguments["dt"][:, 70], arguments["x"][:, 70] = 4e4, 0
    got, want = run(arguments, dout, dstates), exact(arguments, dout, dstates)
    assert_close(got, want)
    got["dx"][:, 70] = want["dx"][:, 70] = 0  # it would hide every other row
    assert_close(got, want)


def test_an_infinite_decay_keeps_only_the_present_token(route):
    arguments = Case().scan(route.device)
    arguments["A"][1] = -math.inf
    assert_close(run(arguments), exact(arguments, scan=reference.recurrence))


@pytest.mark.parametrize("tokens", [0, 1, 2, 63, 64, 65, 127, 128, 129, 257])
def test_awkward_lengths_are_accurate(tokens, route):
    assert_trains_and_infers(Case(batch=2, tokens=tokens), route)


@pytest.mark.parametrize(
    ("heads", "groups"), [(5, 1), (8, 1), (17, 1), (9, 3), (12, 2), (8, 8), (16, 8), (24, 8)]
)
def test_heads_read_their_own_group(heads, groups, route):
    assert_trains_and_infers(Case(tokens=100, heads=heads, groups=groups), route)


@pytest.mark.parametrize("N", [64, 128, 256])
@pytest.mark.parametrize("P", [32, 64, 80, 128])
def test_the_sizes_of_real_models_are_accurate(P, N, route):
    assert_trains_and_infers(Case(P=P, N=N), route)


@pytest.mark.untuned
@pytest.mark.parametrize(("P", "N"), [(1, 16), (16, 1), (5, 7), (24, 40), (136, 72), (256, 256)])
def test_other_sizes_are_accurate(P, N, route):
    assert_trains_and_infers(Case(lengths=(60, 20), P=P, N=N, D="channel", z=True), route)


@named(
    {
        "nothing optional": Case(D=None, bias=False, softplus=False, state=False),
        "no D": Case(D=None),
        "D for each channel": Case(D="channel"),
        "z": Case(z=True),
        "z without D": Case(z=True, D=None),
        "z and D for each channel": Case(batch=2, z=True, D="channel"),
        "no bias": Case(bias=False),
        "no softplus, so negative steps are 0": Case(softplus=False),
        "negative steps": Case(softplus=False, limit=(-math.inf, math.inf)),
        "both limits": Case(limit=(0.002, 0.008)),
        "limits without softplus": Case(softplus=False, limit=(0.002, 0.008)),
        "tiny steps": Case(A=(-2e5, -3e5), D=None, state=False),
        "steps past the softplus": Case(A=(-1e-3, -2e-3), rates=(20, 20)),
        "no initial states": Case(state=False),
        "fp32 dt": Case(dt_dtype=torch.float32),
        "fp16 dt": Case(dt_dtype=torch.float16),
        "bf16 parameters": Case(parameter_dtype=torch.bfloat16, state_dtype=torch.bfloat16),
        "fp64 parameters": Case(
            dt_dtype=torch.float64, parameter_dtype=torch.float64, state_dtype=torch.float64
        ),
    }
)
def test_every_option_is_accurate(case, route):
    assert_trains_and_infers(case, route)


@pytest.mark.untuned
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=["fp16", "fp32"])
def test_other_dtypes_are_accurate(dtype, route):
    assert_trains_and_infers(Case(dtype=dtype, z=True), route)


@pytest.mark.untuned
def test_x_B_C_and_z_may_differ_in_dtype(route):
    arguments, dout, dstates = Case(tokens=70, z=True).training(route.device)
    arguments |= {"B": arguments["B"].float(), "z": arguments["z"].half()}
    got = run(arguments, dout, dstates)
    assert_close(got, exact(arguments, dout, dstates))
    dtypes = [got[name].dtype for name in ("out", "dB", "dC", "dz")]
    assert dtypes == [torch.bfloat16, torch.float32, torch.bfloat16, torch.float16]


@named({name: DECAYS[name] for name in ("slow", "fast", "packed")})
def test_the_cpu_keeps_fp32_inputs_in_fp32(case):
    call = replace(case, P=16, N=24, z=True, dtype=torch.float32).training()
    assert_close(run(*call), exact(*call), FLOAT32_LIMITS)


def test_a_gradient_flows_at_the_limits_and_not_past_them(route):
    case = Case(bias=False, softplus=False, limit=(2**-8, 2**-7))
    arguments, dout, dstates = case.training(route.device)
    dt = arguments["dt"]
    dt[:, 10], dt[:, 20] = case.limit
    outside = (dt < case.limit[0]) | (dt > case.limit[1])
    assert torch.equal(run(arguments, dout, dstates)["ddt"] == 0, outside)


@pytest.mark.parametrize("chunk_size", [1, 100, 256])
def test_chunk_size_changes_no_bit(chunk_size, route):
    arguments = Case().scan(route.device)
    assert_same_bits(run(arguments | {"chunk_size": chunk_size}), run(arguments))


def test_out_comes_alone_unless_states_are_asked_for(route):
    arguments = Case(tokens=9).scan(route.device)
    want = SCAN.run(arguments)
    positional = [arguments[name] for name in ("x", "dt", "A", "B", "C")]
    out = sennit.mamba_chunk_scan_combined(
        *positional, 64, **only(arguments, "D", "dt_bias", "initial_states", "dt_softplus")
    )
    assert_same_bits({"out": out}, only(want, "out"))


@named({"dense": Case(), "packed": Case(lengths=(30, 120), z=True)})
def test_later_tokens_change_no_bit_of_earlier_outputs(case, route):
    arguments = case.scan(route.device)
    before = run(arguments)["out"]
    for name in arguments.keys() & PER_TOKEN:
        arguments[name][:, 69:] *= -8
    assert_same_bits({"out": run(arguments)["out"][:, :69]}, {"out": before[:, :69]})


SIGNATURES = {
    sennit.mamba_chunk_scan_combined: "x, dt, A, B, C, chunk_size, D=None, z=None, dt_bias=None, "
    "initial_states=None, seq_idx=None, cu_seqlens=None, dt_softplus=False, dt_limit=(0.0, inf), "
    "return_final_states=False, return_varlen_states=False, state_dtype=None, cp_context=None",
    sennit.mamba_chunk_scan_combined_varlen: "x, dt, A, B, C, chunk_size, cu_chunk_seqlens, "
    "last_chunk_indices, seq_idx, out, D=None, z=None, dt_bias=None, initial_states=None, "
    "dt_softplus=False, dt_limit=(0.0, inf), return_intermediate_states=False, "
    "intermediate_chunk_indices=None, state_dtype=None",
    sennit.selective_state_update: "state, x, dt, A, B, C, D=None, z=None, dt_bias=None, "
    "dt_softplus=False, state_batch_indices=None, dt_limit=None, null_block_id=None",
    sennit.ssd_chunk_state._chunk_cumsum_fwd: "dt, A, chunk_size, cu_chunk_seqlens, dt_bias=None, "
    "dt_softplus=False, dt_limit=(0.0, inf)",
    sennit.ssd_chunk_state._chunk_state_fwd: "B, x, dt, dA_cumsum, cu_chunk_seqlens, states=None, "
    "states_in_fp32=True",
    sennit.ssd_chunk_state.chunk_state_varlen: "B, x, dt, dA_cumsum, cu_seqlens, chunk_states, "
    "initial_states=None, last_chunk_indices=None, cu_chunk_seqlens=None",
}


@pytest.mark.parametrize("function", SIGNATURES)
def test_signatures_spell_out_the_parameters_of_the_originals(function):
    """transformers drops the keywords that a signature does not list."""
    parameters = inspect.signature(function).parameters.values()
    spelled = ", ".join(str(p.replace(annotation=p.empty)) for p in parameters)
    assert spelled == SIGNATURES[function]
