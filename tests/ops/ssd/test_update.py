"""`selective_state_update`: one token, in place."""

import math

import pytest
import torch

import sennit
from ops.ssd.cases import FLOAT32_LIMITS, UPDATE, Case, assert_close, exact, rows, token
from support.checks import assert_same_bits, named, only

# A step large enough that a wrong decay or write shows in the state.
STEP = {"batch": 3, "tokens": 1, "rates": (0.3, 0.6)}
CASE = Case(**STEP)

# Every GPU runs the same kernels.
pytestmark = pytest.mark.untuned


@named(
    {
        "usual": CASE,
        "z and D for each channel": Case(**STEP, z=True, D="channel"),
        "no D": Case(**STEP, D=None),
        "no bias": Case(**STEP, bias=False),
        "negative steps count as 0": Case(**STEP, softplus=False, bias=False, spread=3),
        "slow to fastest": Case(batch=3, tokens=1, rates=(1e-3, 20)),
        "one group": Case(**STEP, heads=5, groups=1),
        "eight groups": Case(**STEP, heads=24, groups=8),
        "32 x 64": Case(**STEP, P=32, N=64),
        "80 x 128": Case(**STEP, P=80),
        "128 x 256": Case(**STEP, P=128, N=256),
        "5 x 7": Case(**STEP, P=5, N=7),
        "300 x 16": Case(**STEP, P=300, N=16),
        "bf16 state": Case(**STEP, state_dtype=torch.bfloat16, parameter_dtype=torch.bfloat16),
        "fp16": Case(**STEP, dtype=torch.float16, state_dtype=torch.float16, z=True),
        "fp64 state": Case(**STEP, state_dtype=torch.float64, dt_dtype=torch.float32),
        "no rows": Case(batch=0, tokens=1),
    }
)
def test_output_and_state_are_accurate(case, route):
    assert UPDATE.check(case.update(route.device))["out"].dtype == case.dtype


def test_fp32_inputs_stay_in_fp32(route):
    UPDATE.check(Case(**STEP, dtype=torch.float32, z=True).update(route.device), FLOAT32_LIMITS)


def test_the_output_is_computed_before_the_state_is_rounded(route):
    case = Case(**STEP, dtype=torch.float32, state_dtype=torch.bfloat16, D=None)
    UPDATE.check(case.update(route.device), FLOAT32_LIMITS | {"state": 3e-3})


def test_a_tiny_step_keeps_its_digits(route):
    arguments = Case(batch=3, tokens=1, rates=(1e-7, 1e-7), D=None).update(route.device)
    arguments["state"].zero_()
    UPDATE.check(arguments)


def varied(arguments, names):
    """As Mamba-1 has them: with values that differ along P and N."""
    generator = torch.Generator().manual_seed(0)

    def vary(x):
        return x * (0.5 + torch.rand(x.shape, generator=generator)).to(x)

    return arguments | {name: vary(arguments[name]) for name in names}


@pytest.mark.parametrize("names", [["A"], ["dt"], ["dt_bias"], ["D"], ["A", "dt", "dt_bias", "D"]])
def test_parameters_may_vary_within_a_head(names, route):
    UPDATE.check(varied(CASE.update(route.device), names))


@pytest.mark.parametrize("axis", [1, 2], ids=["P", "N"])
def test_A_may_vary_along_one_axis(axis, route):
    arguments = varied(CASE.update(route.device), ["A"])
    A = arguments["A"]
    UPDATE.check(arguments | {"A": A.narrow(3 - axis, 0, 1).expand_as(A)})


def test_a_state_of_three_dimensions_has_no_heads(route):
    arguments = Case(**STEP, heads=1, groups=1, P=1536, N=16, z=True).update(route.device)
    arguments = varied(arguments, ["A", "dt", "dt_bias", "D"])
    want = {name: x[:, 0] for name, x in UPDATE.exact(arguments).items()}
    arguments |= {name: arguments[name][:, 0] for name in ("state", "x", "dt", "B", "C", "z")}
    arguments |= {name: arguments[name][0] for name in ("A", "D", "dt_bias")}
    assert_close(UPDATE.run(arguments), want)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=["int32", "int64"])
def test_rows_update_their_slots_and_padding_touches_none(dtype, route):
    arguments = Case(**STEP | {"batch": 5}).update(route.device)
    want = UPDATE.exact(arguments)
    used, slots = [0, 2, 3], [6, 0, 3]
    pool = torch.full((8, *want["state"].shape[1:]), 7.0, device=route.device)
    pool[slots] = arguments["state"][used]
    arguments["x"][[1, 4]] = torch.nan
    indices = torch.tensor([6, -1, 0, 3, -5], dtype=dtype, device=route.device)
    out = UPDATE.run(arguments | {"state": pool, "state_batch_indices": indices})["out"]
    assert_close({"out": out[used], "state": pool[slots]}, {n: x[used] for n, x in want.items()})
    assert not out[[1, 4]].any()
    assert (pool[[1, 2, 4, 5, 7]] == 7).all()


def test_without_indices_spare_slots_are_left_alone(route):
    arguments = CASE.update(route.device)
    pool = torch.cat([arguments["state"], torch.full_like(arguments["state"], torch.nan)])
    got = UPDATE.run(arguments | {"state": pool})
    assert_same_bits(got | {"state": pool[:3]}, UPDATE.run(arguments))
    assert pool[3:].isnan().all()


def test_a_state_with_gaps_is_updated_where_it_lies(route):
    arguments = CASE.update(route.device)
    wide = torch.nn.functional.pad(arguments["state"], (1, 2), value=7)
    UPDATE.check(arguments | {"state": wide[..., 1:-2]})
    assert (wide[..., [0, -2, -1]] == 7).all()


@pytest.mark.gpu
def test_expanded_parameters_are_not_copied(route):
    arguments = CASE.update(route.device)
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    sennit.selective_state_update(**arguments)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before + 1


@pytest.mark.parametrize("limit", [(0.4, 0.5), (-math.inf, math.inf)], ids=["narrow", "none"])
def test_the_step_is_clamped_to_the_limits(limit, route):
    arguments = Case(**STEP, softplus=False, bias=False, spread=2).update(route.device)
    UPDATE.check(arguments | {"dt_limit": limit})


@pytest.mark.parametrize("softplus", [True, False], ids=["softplus", "negative steps"])
def test_decode_continues_a_prefill(softplus, route):
    arguments = Case(batch=2, tokens=120, z=True, softplus=softplus).scan(route.device)
    want = exact(arguments)
    _, state = sennit.mamba_chunk_scan_combined(**rows(arguments, 0, 80))
    steps = [token(arguments | {"initial_states": state}, t) for t in range(80, 120)]
    decoded = [sennit.selective_state_update(**step, dt_softplus=softplus) for step in steps]
    assert_close({"out": torch.stack(decoded, 1)}, {"out": want["out"][:, 80:]})
    assert_close({"final_states": state}, only(want, "final_states"))
