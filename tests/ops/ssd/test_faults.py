"""Bad indices end in the same error on every route. A GPU raises it later, and gives NaN."""

import re
from random import Random

import pytest
import torch

from ops.ssd.cases import CHUNK_STATE, CUMSUM, SCAN, UPDATE, VARLEN, VARLEN_STATE, Case
from support.checks import assert_same_bits, moved
from support.draws import lengths
from support.faults import refused

# Its chunks start at 0, 4, 5, 8 and 9.
CASE = Case(lengths=(5, 4, 3), heads=4, P=8, N=64, chunk_size=4, z=True)
PICKS = "intermediate_chunk_indices"


def spoiled(operation, case, device, changes, cause):
    """The results of a call that is refused. On the CPU there are none. The next call works."""
    arguments = operation.make(case, device) | moved(changes, device)
    results = ()
    with refused(cause):
        results = operation.function(**arguments)
    assert all(x.isfinite().all() for x in operation.run(operation.make(case, device)).values())
    if device == "cpu":
        return []
    results = results if isinstance(results, tuple) else (results,)
    return [*results, *(arguments[name] for name in operation.written)]


def tensors(changes):
    return {name: torch.tensor(x) if isinstance(x, list) else x for name, x in changes.items()}


BAD_SCANS = {
    "offsets that decrease": (SCAN, {"cu_seqlens": [0, 5, 4, 12]}, "cu_seqlens[2] is 4"),
    "a late start": (SCAN, {"cu_seqlens": [5, 9, 12]}, "cu_seqlens[0] is 5"),
    "tokens in no sequence": (SCAN, {"cu_seqlens": [0, 9], "seq_idx": None}, "cu_seqlens[1] is 9"),
    "an offset that the ids lack": (SCAN, {"cu_seqlens": [0, 2, 5, 9, 12]}, "does not change"),
    "an id that the offsets lack": (
        SCAN,
        {"cu_seqlens": [0, 9, 12], "return_varlen_states": True},
        "seq_idx changes at token 5",
    ),
    "a state into padding": (SCAN, {"seq_idx": [[-1] + [0] * 11]}, "seq_idx[0, 0] is -1"),
    "a state out of padding": (SCAN, {"seq_idx": [[0] * 11 + [-1]]}, "seq_idx[0, 11] is -1"),
    "an id without a state": (VARLEN, {"seq_idx": [0, 0, 1, 1, 3]}, "seq_idx[4] is 3"),
    "no such last chunk": (VARLEN, {"last_chunk_indices": [1, 3, 5]}, "last_chunk_indices[2] is 5"),
    "no such pick": (VARLEN, {PICKS: [-6]}, f"{PICKS}[0] is -6"),
    "chunks that decrease": (
        VARLEN,
        {"cu_chunk_seqlens": [0, 4, 3, 8, 9, 12], "return_intermediate_states": True},
        "cu_chunk_seqlens[2] is 3",
    ),
}


@pytest.mark.parametrize(("operation", "changes", "cause"), BAD_SCANS.values(), ids=BAD_SCANS)
def test_a_bad_index_spoils_a_whole_scan(operation, changes, cause, route):
    results = spoiled(operation, CASE, route.device, tensors(changes), re.escape(cause))
    assert all(x.isnan().all() for x in results)


# With the axis of the results, and the entry along it that depends on the bad index.
BAD_CHUNKS = {
    "chunks past the end": (CUMSUM, "cu_chunk_seqlens", [0, 4, 5, 8, 9, 13], 1, 4),
    "a chunk that is too long": (CHUNK_STATE, "cu_chunk_seqlens", [0, 5, 5, 8, 9, 12], 0, 0),
    "a negative offset": (VARLEN_STATE, "cu_seqlens", [-1, 5, 9, 12], 0, 0),
    "the wrong last chunk": (VARLEN_STATE, "last_chunk_indices", [1, 2, 4], 0, 1),
}


@pytest.mark.untuned
@pytest.mark.parametrize("bad", BAD_CHUNKS.values(), ids=BAD_CHUNKS)
def test_a_bad_index_spoils_its_own_chunk_or_sequence(bad, route):
    operation, name, values, axis, entry = bad
    for x in spoiled(operation, CASE, route.device, tensors({name: values}), name):
        expected = torch.zeros_like(x, dtype=torch.bool)
        expected.select(axis, entry).fill_(True)
        assert torch.equal(x.isnan(), expected)


@pytest.mark.parametrize(
    ("operation", "name"),
    [
        (VARLEN, "cu_chunk_seqlens"),
        (CUMSUM, "cu_chunk_seqlens"),
        (CHUNK_STATE, "cu_chunk_seqlens"),
        (VARLEN_STATE, "cu_seqlens"),
    ],
    ids=["varlen", "cumsum", "chunk state", "varlen state"],
)
def test_drawn_bad_offsets_are_refused(operation, name, device):
    for seed in range(12):
        random = Random(seed)
        case = Case(lengths=lengths(random), heads=2, P=8, N=64, index_dtype=torch.int64)
        offsets = operation.make(case)[name]
        offsets[random.randrange(len(offsets))] = random.choice([-1, 2**31 - 1, 2**32, -(2**63)])
        results = spoiled(operation, case, device, {name: offsets}, name)
        assert all(x.isnan().any() for x in results)


@pytest.mark.untuned
@pytest.mark.parametrize("slots", [[2, 2**32], [1, 1]], ids=["past the pool", "twice"])
@pytest.mark.parametrize("P", [64, 5])
def test_bad_slots_leave_the_pool_untouched(P, slots, route):
    arguments = Case(batch=2, tokens=1, P=P).update(route.device)
    before, indices = arguments["state"].clone(), torch.tensor(slots, device=route.device)
    with refused("state_batch_indices"):
        out = UPDATE.function(**arguments, state_batch_indices=indices)
    assert route.device == "cpu" or out.isnan().all()
    assert_same_bits({"state": arguments["state"]}, {"state": before})
    UPDATE.check(arguments)
