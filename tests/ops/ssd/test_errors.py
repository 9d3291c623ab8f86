"""Bad calls to Mamba-2's functions raise an error that names the cause, and write nothing."""

import math
from dataclasses import replace

import pytest
import torch

from ops.ssd.cases import (
    CHUNK_STATE,
    CUMSUM,
    OPERATIONS,
    SCAN,
    UPDATE,
    VARLEN,
    VARLEN_STATE,
    Case,
)
from support.checks import assert_same_bits, only

CASE = Case(batch=2, lengths=(5, 4, 3), heads=4, P=8, N=16, chunk_size=4, z=True)

pytestmark = pytest.mark.filterwarnings("ignore:sennit runs")


def assert_refused(operation, arguments, cause, error=ValueError):
    __tracebackhide__ = True
    written = [name for name in operation.written if torch.is_tensor(arguments[name])]
    before = {name: arguments[name].float().nan_to_num(7) for name in written}
    with pytest.raises(error, match=rf"\b{cause}\b"):
        operation.function(**arguments)
    assert_same_bits({name: arguments[name].float().nan_to_num(7) for name in written}, before)


@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_one_dimension_too_many_is_named(operation, device):
    arguments = operation.make(CASE, device)
    for name, x in arguments.items():
        if torch.is_tensor(x):
            assert_refused(operation, arguments | {name: x[None]}, name)


# Each axis of these has a size that other arguments settle.
SETTLED = {
    "scan": ("dt", "A", "C", "D", "z", "dt_bias", "initial_states", "seq_idx"),
    "varlen": ("dt", "A", "C", "D", "z", "dt_bias", "seq_idx", "out"),
    "update": ("state", "dt", "A", "C", "D", "z", "dt_bias"),
    "cumsum": ("A", "dt_bias"),
    "chunk state": ("dA_cumsum", "cu_chunk_seqlens"),
    "varlen state": ("dA_cumsum", "chunk_states", "initial_states", "last_chunk_indices"),
}


@pytest.mark.parametrize("kind", SETTLED)
def test_a_short_axis_is_named(kind, device):
    operation = OPERATIONS[kind]
    arguments = operation.make(CASE, device)
    for name, x in only(arguments, *SETTLED[kind]).items():
        for axis, size in enumerate(x.shape):
            assert_refused(operation, arguments | {name: x.narrow(axis, 0, size - 1)}, name)


@pytest.mark.parametrize("kind", ["scan", "varlen", "update", "chunk state", "varlen state"])
def test_sizes_outside_the_limits_are_refused(kind):
    operation = OPERATIONS[kind]
    assert_refused(operation, operation.make(replace(CASE, heads=5)), "groups")
    assert_refused(operation, operation.make(replace(CASE, N=264)), "264")
    if operation is not UPDATE:
        assert_refused(operation, operation.make(replace(CASE, P=264)), "264")


def test_a_scan_of_too_many_tokens_is_refused_before_anything_is_allocated():
    arguments = Case(tokens=1, P=8, N=8).scan()
    for name in ("x", "dt", "B", "C"):
        arguments[name] = arguments[name].expand(-1, 2**30 + 1, *arguments[name].shape[2:])
    assert_refused(SCAN, arguments, "limit")


BAD_OPTIONS = {
    "chunks of 0": ("chunk_size", 0, ValueError),
    "negative chunks": ("chunk_size", -4, ValueError),
    "a float for chunk_size": ("chunk_size", 4.0, TypeError),
    "no chunk_size": ("chunk_size", None, TypeError),
    "limits in the wrong order": ("dt_limit", (1.0, 0.5), ValueError),
    "a limit of NaN": ("dt_limit", (0.0, math.nan), ValueError),
    "one limit": ("dt_limit", 1.0, TypeError),
    "three limits": ("dt_limit", (0.0, 1.0, 2.0), TypeError),
    "an unknown keyword": ("softplus", True, TypeError),
}


@pytest.mark.parametrize("kind", ["scan", "varlen", "cumsum"])
@pytest.mark.parametrize(("name", "value", "error"), BAD_OPTIONS.values(), ids=BAD_OPTIONS)
def test_a_bad_option_is_named(name, value, error, kind):
    operation = OPERATIONS[kind]
    assert_refused(operation, operation.make(CASE) | {name: value}, name, error)


def test_limits_may_be_a_list_as_in_the_config_of_a_model():
    arguments = CASE.scan()
    listed, paired = (SCAN.run(arguments | {"dt_limit": x}) for x in ([0, 0.01], (0.0, 0.01)))
    assert_same_bits(listed, paired)


BAD_CALLS = {
    "varlen states without offsets": (SCAN, {"return_varlen_states": True}, "cu_seqlens"),
    "varlen states of two rows": (
        SCAN,
        {"return_varlen_states": True, "cu_seqlens": torch.tensor([0, 12])},
        "cu_seqlens",
    ),
    "offsets of two rows": (SCAN, {"cu_seqlens": torch.tensor([0, 12])}, "cu_seqlens"),
    "a state in fp64": (SCAN, {"state_dtype": torch.float64}, "state_dtype"),
    "a step's limits in the wrong order": (UPDATE, {"dt_limit": (1.0, 0.5)}, "dt_limit"),
    "no power of two": (VARLEN, {"chunk_size": 6}, "chunk_size"),
    "no ids": (VARLEN, {"seq_idx": None}, "seq_idx"),
    "every state, and some": (
        VARLEN,
        {"return_intermediate_states": True, "intermediate_chunk_indices": torch.tensor([0])},
        "intermediate_chunk_indices",
    ),
    "no last chunks": (VARLEN, {"last_chunk_indices": None}, "last_chunk_indices"),
    "last chunks alone": (VARLEN_STATE, {"cu_chunk_seqlens": None}, "cu_chunk_seqlens"),
    "chunks alone": (VARLEN_STATE, {"last_chunk_indices": None}, "last_chunk_indices"),
    "integer states": (VARLEN, {"state_dtype": torch.int32}, "state_dtype"),
    "chunks past the limit": (CUMSUM, {"chunk_size": 2**40}, "chunk_size"),
    "no offsets at all": (CUMSUM, {"cu_chunk_seqlens": torch.zeros(0).int()}, "cu_chunk_seqlens"),
    "too few given states": (CHUNK_STATE, {"states": torch.zeros(1, 4, 8, 16)}, "states"),
    "too few slots": (UPDATE, {"state_batch_indices": torch.tensor([0])}, "state_batch_indices"),
}


@pytest.mark.parametrize(("operation", "changes", "cause"), BAD_CALLS.values(), ids=BAD_CALLS)
def test_arguments_that_do_not_fit_together_are_named(operation, changes, cause):
    assert_refused(operation, operation.make(CASE) | changes, cause)


def test_an_output_needs_writable_memory_of_its_own(device):
    varlen, update = CASE.varlen(device), CASE.update(device)
    assert_refused(VARLEN, varlen | {"out": varlen["x"]}, "overlaps x")
    assert_refused(UPDATE, update | {"state": update["state"][:1].expand(2, -1, -1, -1)}, "overlap")
