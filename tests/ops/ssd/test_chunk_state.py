"""The three functions of `sennit.ssd_chunk_state`."""

from dataclasses import replace

import pytest
import torch

from ops.ssd.cases import CHUNK_STATE, CUMSUM, VARLEN_STATE, Case, assert_close, exact
from sennit import ssd_chunk_state
from support.checks import assert_same_bits, named, offsets, only

CASE = Case(lengths=(70, 3, 0, 150, 30))

# Every GPU runs the same kernels.
pytestmark = pytest.mark.untuned

CHUNKINGS = {
    "ragged": CASE,
    "around a chunk's size": Case(lengths=(63, 1, 64, 65, 63)),
    "many in one chunk": Case(lengths=(70, *[1, 2, 0, 0, 3] * 4, 60), heads=3, groups=1),
    "chunks of 1": Case(lengths=(5, 2), chunk_size=1),
    "chunks of 100": Case(lengths=(130, 9, 200), chunk_size=100),
    "chunks of 256, int64": Case(lengths=(300, 400), chunk_size=256, index_dtype=torch.int64),
    "slow": Case(lengths=(200, 100), chunk_size=128, rates=(1e-3, 1e-3)),
    "usual": Case(lengths=(200, 100), chunk_size=128, rates=(0.1, 0.1)),
    "fast": Case(lengths=(200, 100), chunk_size=128, rates=(3, 3)),
    "fastest": Case(lengths=(200, 100), chunk_size=128, rates=(20, 20)),
    "growth": Case(lengths=(100, 50), A=(-2.5, 2.5)),
}
SIZES = {
    "eight groups": Case(lengths=(70, 80), heads=24, groups=8),
    "32 x 64": Case(lengths=(70, 80), P=32, N=64),
    "80 x 128": Case(lengths=(70, 80), P=80),
    "128 x 256": Case(lengths=(70, 80), P=128, N=256),
    "5 x 7": Case(lengths=(70, 80), P=5, N=7),
    "fp16": Case(lengths=(70, 80), dtype=torch.float16),
    "fp32": Case(lengths=(70, 80), dtype=torch.float32),
}


def test_the_private_names_have_public_ones():
    assert ssd_chunk_state.chunk_cumsum_fwd is CUMSUM.function
    assert ssd_chunk_state.chunk_state_fwd is CHUNK_STATE.function


@named(
    CHUNKINGS
    | {
        "131 heads": replace(CASE, heads=131, groups=1, P=1, N=1),
        "chunks of 2500": Case(lengths=(3000,), chunk_size=2500, P=1, N=1),
        "no bias": replace(CASE, bias=False),
        "no softplus": replace(CASE, softplus=False),
        "both limits": replace(CASE, limit=(0.002, 0.008)),
        "tiny steps": replace(CASE, rates=(1e-7, 1e-7)),
        "steps past the softplus": replace(CASE, A=(-1, -1), rates=(20, 80)),
        "other dtypes": replace(CASE, dt_dtype=torch.float16, parameter_dtype=torch.bfloat16),
    }
)
def test_steps_and_their_sums_are_accurate(case, route):
    got = CUMSUM.check(case.cumsum(route.device))
    assert [x.dtype for x in got.values()] == [torch.float32] * 2


def test_padding_has_no_step_whatever_the_bias_and_limit(route):
    arguments = replace(CASE, limit=(0.5, 2.0)).cumsum(route.device)
    lengths = arguments["cu_chunk_seqlens"].diff()
    padding = torch.arange(CASE.chunk_size, device=route.device) >= lengths[:, None]
    steps = CUMSUM.check(arguments)["dt_out"]
    assert torch.equal(steps == 0, padding.expand_as(steps))


@named(CHUNKINGS | SIZES)
def test_each_chunk_adds_its_own_tokens(case, route):
    assert CHUNK_STATE.check(case.chunk_state(route.device))["states"].dtype == torch.float32


def test_chunk_states_may_have_the_dtype_of_B(route):
    arguments = CASE.chunk_state(route.device) | {"states_in_fp32": False}
    assert CHUNK_STATE.check(arguments)["states"].dtype == torch.bfloat16


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["fp32", "fp16"])
@pytest.mark.parametrize("gap", [0, 1], ids=["dense", "with gaps"])
def test_given_chunk_states_are_overwritten_and_returned(gap, dtype, route):
    arguments = CASE.chunk_state(route.device)
    shape = (arguments["dt"].shape[1], CASE.heads, CASE.P, CASE.N + gap)
    wide = torch.full(shape, torch.nan, dtype=dtype, device=route.device)
    states = wide[..., gap:]
    assert CHUNK_STATE.check(arguments | {"states": states})["states"] is states
    assert wide[..., :gap].isnan().all()


@pytest.mark.parametrize("operation", [CUMSUM, CHUNK_STATE], ids=["cumsum", "chunk state"])
def test_nan_stays_in_its_chunk(operation, route):
    arguments = operation.make(CASE, route.device)
    arguments["cu_chunk_seqlens"][-1] -= 10
    start, end = arguments["cu_chunk_seqlens"][2:4].tolist()
    axis, names = (1, ["dt"]) if operation is CUMSUM else (0, ["x", "B"])

    def others():
        results = {name: x.movedim(axis, 0) for name, x in operation.run(arguments).items()}
        return {name: torch.cat([x[:2], x[3:]]) for name, x in results.items()}

    clean = others()
    for name in names:
        arguments[name][start:end] = arguments[name][-10:] = torch.nan
    assert_same_bits(others(), clean)


@pytest.mark.parametrize("mode", ["fixed", "shared", "indexed"])
@named(
    CHUNKINGS
    | {
        "no initial states": replace(CASE, state=False),
        "bf16 states": replace(CASE, state_dtype=torch.bfloat16),
        "empty first and last": Case(lengths=(0, 0, 128, 0)),
    }
)
def test_each_sequence_gets_its_final_state(case, mode, route):
    got = VARLEN_STATE.check(case.varlen_state(route.device, mode))
    assert got["states"].dtype == case.state_dtype


@named(SIZES)
def test_final_states_of_every_size_are_accurate(case, route):
    VARLEN_STATE.check(case.varlen_state(route.device, "fixed"))


def test_final_states_have_the_dtype_of_the_entering_ones(route):
    arguments = CASE.varlen_state(route.device)
    arguments["chunk_states"] = arguments["chunk_states"].half()
    assert VARLEN_STATE.check(arguments)["states"].dtype == torch.float16


@pytest.mark.parametrize("convert", [torch.clone, torch.Tensor.numpy], ids=["torch", "numpy"])
def test_index_arguments_may_be_on_the_cpu(convert, route):
    arguments = CASE.varlen_state(route.device)
    names = ("last_chunk_indices", "cu_chunk_seqlens")
    on_host = arguments | {name: convert(arguments[name].cpu()) for name in names}
    assert_same_bits(VARLEN_STATE.run(on_host), VARLEN_STATE.run(arguments))


@pytest.mark.parametrize("mode", ["fixed", "shared"])
def test_tokens_of_other_sequences_in_the_chunk_reach_nothing(mode, route):
    arguments = CASE.varlen_state(route.device, mode)
    clean = VARLEN_STATE.run(arguments)["states"]
    start, end = offsets(CASE.lengths)[1:3].tolist()
    for name in ("x", "B"):
        arguments[name][:start] = arguments[name][end:] = torch.nan
    assert_same_bits({"states": VARLEN_STATE.run(arguments)["states"][1:3]}, {"states": clean[1:3]})


def test_the_three_functions_chain_into_the_recurrence(route):
    case = Case(lengths=(150,), state=False)
    chunks = only(case.varlen(route.device), "B", "x")
    steps = case.cumsum(route.device)
    chunks["dA_cumsum"], chunks["dt"] = ssd_chunk_state.chunk_cumsum_fwd(**steps)
    added = ssd_chunk_state.chunk_state_fwd(**chunks, **only(steps, "cu_chunk_seqlens"))
    kept = chunks["dA_cumsum"][:, 1, -1, None, None].exp()
    entering = torch.stack([added[0] * torch.nan, added[0], kept * added[0] + added[1]])
    cu_seqlens = offsets(case.lengths).to(route.device)
    states = ssd_chunk_state.chunk_state_varlen(
        **chunks, cu_seqlens=cu_seqlens, chunk_states=entering
    )
    assert_close({"final_states": states}, only(exact(case.scan(route.device)), "final_states"))
