"""Sizes at which Mamba-2's GPU routes change their arrangement, or 16 and 32 bits run out."""

from dataclasses import replace

import pytest
import torch

from ops.ssd.cases import (
    OPERATIONS,
    PER_TOKEN,
    SCAN,
    UPDATE,
    VARLEN,
    Case,
    assert_close,
    assert_trains_and_infers,
    differentiate,
    exact,
    run,
)
from support.checks import (
    assert_repeats_under_load,
    assert_same_bits,
    named,
    offsets,
    only,
    require_memory,
)

# The state carries over thousands of tokens, so over any cut.
LASTING = {"rates": (1e-4, 2e-3), "groups": 1}
RAGGED = (1300, 547, 2048, 963, 271, 3063)


@pytest.mark.large
@named(
    {
        "weak decay over 16k": Case(tokens=16384, heads=4, groups=1, rates=(1e-4, 1e-4)),
        "5 x 9k, ragged": Case(tokens=9001, heads=5, **LASTING),
        "32 x 4k, no state": Case(tokens=4096, heads=32, state=False, **LASTING),
        "batch, z": Case(batch=2, tokens=4100, z=True, D="channel", **LASTING),
        "slow to fastest": Case(tokens=4096, heads=8, rates=(1e-3, 20)),
        "packed": Case(lengths=RAGGED, **LASTING),
        "packed, one long": Case(lengths=(5, 8001, 70), heads=4, **LASTING),
        "80 x 256, long": Case(tokens=4100, heads=4, P=80, N=256, **LASTING),
        "128 x 64, long": Case(tokens=4100, heads=4, P=128, N=64, **LASTING),
        "128 heads in 8 groups": Case(tokens=1000, heads=128, groups=8),
        "4 x 128 heads in 8 groups": Case(batch=4, tokens=200, heads=128, groups=8),
        "4 x 80 heads in 1 group": Case(batch=4, tokens=330, heads=80, groups=1),
        "2 x 80 heads, relayed": Case(batch=2, tokens=2400, heads=80, P=16, **LASTING),
        "packed, relayed": Case(batch=2, lengths=(2100, 9, 300), heads=80, P=16, N=64, **LASTING),
        "packed, 8 groups of 7": Case(batch=5, lengths=(130, 55, 27), heads=56, groups=8, z=True),
        "133 heads in 7 groups": Case(batch=2, tokens=200, heads=133, groups=7, P=32, N=64),
        "128 heads of 80": Case(batch=2, tokens=200, heads=128, groups=8, P=80),
        "48 heads of 128 x 256": Case(batch=3, tokens=200, heads=48, groups=1, P=128, N=256),
    }
)
def test_every_arrangement_is_accurate(case, route):
    assert_trains_and_infers(case, route)


@pytest.mark.large
@named(
    {
        "few heads": Case(lengths=RAGGED, heads=4, chunk_size=128, **LASTING),
        "one long sequence": Case(lengths=(9001,), heads=4, chunk_size=256, **LASTING),
        "many heads": Case(lengths=(300, 47, 0, 511), heads=128, groups=8, chunk_size=128),
    }
)
def test_packed_chunks_are_accurate_in_every_arrangement(case, route):
    VARLEN.check(case.varlen(route.device))
    VARLEN.check(case.varlen(route.device) | {"return_intermediate_states": True})


@pytest.mark.large
@pytest.mark.untuned
@pytest.mark.parametrize("name", ["update", "cumsum", "chunk state", "varlen state"])
def test_the_other_functions_are_accurate_on_many_heads(name, route):
    operation = OPERATIONS[name]
    sizes = {"batch": 9, "tokens": 1} if name == "update" else {"lengths": (300, 47, 511)}
    case = Case(**sizes, heads=128, groups=8, chunk_size=128, rates=(0.01, 0.5))
    operation.check(operation.make(case, route.device))


@pytest.mark.large
def test_later_tokens_change_no_bit_of_a_long_sequence(route):
    arguments = Case(tokens=8192, heads=2, z=True, **LASTING).scan(route.device)
    before = run(arguments)["out"]
    for name in PER_TOKEN:
        arguments[name][:, 5461:] *= -8
    assert_same_bits({"out": run(arguments)["out"][:, :5461]}, {"out": before[:, :5461]})


@pytest.mark.large
def test_nan_stays_in_a_long_sequence(route):
    case = Case(lengths=(2100, 3000, 3030), heads=2, z=True, **LASTING)
    arguments, dout, dstates = case.training(route.device)
    inside = arguments["seq_idx"] == 1

    def others():
        got = run(arguments, dout, dstates)
        kept = {name: got[name][~inside] for name in ("out", *(f"d{name}" for name in PER_TOKEN))}
        return kept | only(got, "final_states", "dinitial_states")

    clean = others()
    for x in (dout, *only(arguments, *PER_TOKEN).values()):
        x[inside] = torch.nan
    assert_close(others(), clean)


def repeated(x, count, axis=0):
    return x.repeat([count if i == axis else 1 for i in range(x.dim())])


def assert_ends_match(got, want, axis=0):
    """`got` is too large to check whole: all must be written, and both its ends right."""
    __tracebackhide__ = True
    assert [name for name, x in got.items() if not x.sum(dtype=torch.float32).isfinite()] == []
    for last in (False, True):
        sizes = {name: x.shape[axis] for name, x in want.items()}
        assert_close(
            {n: got[n].narrow(axis, -size * last, size) for n, size in sizes.items()}, want
        )


def assert_repeated_rows_train(case, count, route):
    """The case has three rows, so that an index which wraps at a power of two meets other data."""
    __tracebackhide__ = True
    arguments, dout, _ = case.training(route.device)
    arguments["return_final_states"] = False
    want = exact(arguments, dout)
    want |= {name: count * want[name] for name in ("dA", "dD", "ddt_bias")}
    arguments |= {name: repeated(arguments[name], count) for name in ("x", "dt", "B", "C")}
    assert_ends_match(run(arguments), only(want, "out"))
    assert_ends_match(run(arguments, repeated(dout, count)), want)


def assert_repeated_sequences_match(name, case, count, route, **asked):
    """The same for the packed functions, with sequences that repeat along the one row."""
    __tracebackhide__ = True
    operation = OPERATIONS[name]
    arguments = operation.make(case, route.device) | asked
    want, chunks = operation.exact(arguments), len(case.chunks()["seq_idx"])
    steps = {"last_chunk_indices": chunks, "seq_idx": len(case.lengths)}
    for key, x in arguments.items():
        if key in ("cu_seqlens", "cu_chunk_seqlens"):
            arguments[key] = offsets(x.diff().tolist() * count).to(x)
        elif key in steps:
            arguments[key] = (x + steps[key] * torch.arange(count).to(x)[:, None]).flatten()
        elif key in ("dt", "dA_cumsum") and x.dim() == 3:
            arguments[key] = repeated(x, count, 1)
        elif key in (*PER_TOKEN, "out", "chunk_states"):
            arguments[key] = repeated(x, count)
    assert_ends_match(operation.run(arguments), want, axis=1 if name == "cumsum" else 0)


SMALL = {"heads": 4, "groups": 1, "P": 32, "N": 64, "state": False}


@pytest.mark.large(alone=True)
@pytest.mark.parametrize(
    ("tokens", "count"), [(3, 22_000), (3, 5_500), (4096, 345)], ids=["batch", "heads", "chunks"]
)
def test_counts_past_65535_are_right(tokens, count, route):
    require_memory(40)
    assert_repeated_rows_train(Case(batch=3, tokens=tokens, **SMALL), count, route)


@pytest.mark.large(alone=True)
def test_packed_counts_past_65535_are_right(route):
    require_memory(40)
    case = Case(lengths=(3, 4, 1), chunk_size=4, **SMALL)
    for name in ("varlen", "cumsum", "chunk state", "varlen state"):
        assert_repeated_sequences_match(name, case, 22_000, route)


@pytest.mark.large(alone=True)
def test_tensors_past_2_to_the_31_elements_are_right(route):
    require_memory(80)
    case = Case(batch=3, tokens=128, heads=128, groups=8, N=64, state=False)
    assert_repeated_rows_train(case, 684, route)


@pytest.mark.large(alone=True)
def test_packed_tensors_past_2_to_the_31_elements_are_right(route):
    """Both x and the chunks' states are that large."""
    require_memory(80)
    case = Case(lengths=(250, 134), heads=128, groups=8, chunk_size=128, state=False)
    case = replace(case, state_dtype=torch.bfloat16)
    assert_repeated_sequences_match("varlen", case, 684, route, return_intermediate_states=True)
    assert_repeated_sequences_match("chunk state", case, 684, route)
    assert_repeated_sequences_match("varlen state", case, 684, route)


@pytest.mark.large
def test_strides_past_2_to_the_31_elements_are_right(route):
    arguments, dout, dstates = Case(batch=2, tokens=70, z=True).training(route.device)
    storage, start, far = dout.new_empty(2, 2**31 + 128), 0, {}
    for name, x in (only(arguments, *PER_TOKEN) | {"dout": dout}).items():
        far[name] = storage[:, start : start + x[0].numel()].view_as(x).copy_(x)
        start += 2**16
    far_dout = far.pop("dout")
    assert_same_bits(run(arguments | far, far_dout, dstates), run(arguments, dout, dstates))


@pytest.mark.large
@pytest.mark.untuned
def test_a_pool_past_2_to_the_31_elements_and_65535_rows_is_right(route):
    case = Case(batch=3, tokens=1, heads=4, rates=(0.3, 0.6), state_dtype=torch.bfloat16)
    arguments, count = case.update(route.device), 22_000
    want = UPDATE.exact(arguments)
    arguments |= {name: repeated(arguments[name], count) for name in ("state", "x", "B", "C")}
    arguments["dt"] = repeated(arguments["dt"][..., :1], count).expand_as(arguments["x"])
    arguments["state_batch_indices"] = torch.arange(3 * count, device=route.device).int()
    assert_ends_match(UPDATE.run(arguments), want)


@pytest.mark.large
@named(
    {
        "many heads": Case(batch=2, lengths=(200, 65, 130, 31), heads=80, groups=8, z=True),
        "few heads": Case(tokens=4096, heads=4, groups=1, rates=(1e-3, 1e-2)),
    }
)
def test_100_calls_under_load_give_the_same_bits(case, route):
    call = case.training(route.device)
    assert_repeats_under_load(lambda: differentiate(SCAN.function, *call))
