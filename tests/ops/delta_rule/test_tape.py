"""A tape is a result like any other: each of its bytes follows from the inputs."""

from dataclasses import replace

import pytest
import torch

from ops.delta_rule.cases import Case, chunked
from sennit._core.signature import DECLARED
from support.checks import named
from support.tracing import operator_calls

SHORT = Case(heads=1, group=3, tokens=130)
CASES = {
    "dense": SHORT,
    "spare chunks and rows": replace(SHORT, lengths=(64, 0, 3, 128, 70), spare=70),
    "cut": replace(SHORT, tokens=1100, sigmoid=False),
    "cut and packed": replace(SHORT, lengths=(1600, 20), spare=5),
    "precise": replace(SHORT, lengths=(70, 1600), neg_eigval=True, heads=2, group=1, beta_mean=-3),
    "narrow": replace(SHORT, K=64, V=72, lengths=(70, 64), spare=9),
    "fp32": replace(SHORT, K=32, V=16, lengths=(70, 64), spare=9, dtype=torch.float32),
}


class Training:
    def __init__(self, arguments):
        self.arguments = arguments | {"v": arguments["v"].requires_grad_()}

    def run(self):
        return chunked(**self.arguments)


@named(CASES | {f"{name}, GDN": replace(x, scalar_gate=True) for name, x in CASES.items()})
def test_no_byte_of_a_tape_is_left_as_it_was(case, route):
    if route.name == "hopper" and case.K != 128 and not (case.scalar_gate and case.K >= 64):
        pytest.skip("these sizes take the portable route")
    calls = operator_calls(Training(case.make(route.device)[0]))
    *arguments, size, _ = calls[torch.ops.sennit.chunk_delta_rule_forward.default]
    tapes = []
    for poison in (0x00, 0xFF):
        # With room to spare, as under torch.compile with dynamic lengths.
        tapes.append(torch.full((size + 300,), poison, dtype=torch.uint8, device=route.device))
        with torch.no_grad():
            DECLARED["chunk_delta_rule"].native.forward(tuple(arguments), {"tape": tapes[-1]})
        if route.device == "cuda":
            torch.full((2**22,), float(poison), device="cuda").sort()  # leaves it in shared memory
    assert not (tapes[0] != tapes[1]).nonzero()[:5].tolist()
