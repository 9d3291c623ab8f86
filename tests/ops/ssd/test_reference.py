"""Mamba-2's references are themselves right."""

import math

import pytest
import torch

from ops.ssd import reference
from ops.ssd.cases import LIMITS, UPDATE, VARLEN, Case, assert_close, exact, rows, widened
from support.checks import named, offsets, only

EXACT = dict.fromkeys(LIMITS, 1e-9)
SMALL = {"heads": 4, "P": 8, "N": 16}


def test_recurrence_matches_two_tokens_worked_by_hand():
    def tokens(*values):
        return torch.tensor(values, dtype=torch.float64)[None, :, None]

    x, dt = tokens([3], [1]), tokens(2, 1)
    B, C = tokens([1, 0], [1, 2]), tokens([1, 5], [1, 10])
    A, D = torch.tensor([[math.log(0.5)], [100]], dtype=torch.float64)
    out, state = reference.mamba_chunk_scan_combined(x, dt, A, B, C, 1, D, return_final_states=True)
    # The state [6, 0] halves, and gains [1, 2].
    assert state.flatten().tolist() == pytest.approx([4, 2])
    assert out.flatten().tolist() == pytest.approx([6 + 300, 24 + 100])


@named(
    {
        "dense": Case(tokens=300, rates=(1e-3, 20), z=True, **SMALL),
        "packed": Case(batch=2, lengths=(128, 1, 150, 20), A=(-3, 3), **SMALL),
    }
)
def test_blocked_reference_equals_the_recurrence(case):
    call = case.training()
    assert_close(exact(*call), exact(*call, scan=reference.recurrence), EXACT)


def test_update_reference_is_one_token_of_the_recurrence():
    case = Case(batch=2, tokens=1, D="channel", z=True, **SMALL)
    out, state = exact(case.scan()).values()
    assert_close(UPDATE.exact(case.update()), {"out": out[:, 0], "state": state}, EXACT)


def test_packed_references_give_each_sequence_as_if_run_alone():
    case = Case(lengths=(150, 3, 0, 70), **SMALL)
    scan, varlen, bounds = case.scan(), widened(case.varlen()), offsets(case.lengths)
    alone = [
        exact(rows(scan, *bounds[s : s + 2]) | {"initial_states": state[None]})
        for s, state in enumerate(varlen["initial_states"])
    ]
    states = torch.cat([result["final_states"] for result in alone])
    out = torch.cat([result["out"][0] for result in alone])
    assert_close(VARLEN.exact(varlen), {"states": states, "out": out}, EXACT)

    dA_cumsum, dt = reference.chunk_cumsum_fwd(**widened(case.cumsum()))
    chunks = only(varlen, "B", "x", "cu_chunk_seqlens") | {"dt": dt, "dA_cumsum": dA_cumsum}
    leaving = VARLEN.exact(varlen | {"return_intermediate_states": True})["states"]
    passed = dA_cumsum[:, 1, -1, None, None].exp() * leaving[0]
    torch.testing.assert_close(passed + reference.chunk_state_fwd(**chunks)[1], leaving[1])
    chunks |= only(varlen, "initial_states", "last_chunk_indices") | {"cu_seqlens": bounds}
    final = reference.chunk_state_varlen(**chunks, chunk_states=leaving.roll(1, 0))
    torch.testing.assert_close(final, states)
