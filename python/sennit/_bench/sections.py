"""The benchmark's sections: which cases, which implementations, measured how."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from . import measure
from .implementations import OURS, Implementation
from .results import Measurement
from .workloads import Case

DENSE = Case("1x8192x96", 1, 8192, 96)
PACKED = (
    replace(DENSE, name="packed-6x96", lengths=(1300, 547, 2048, 963, 271, 3063)),
    replace(DENSE, name="packed-8x1024x96", lengths=(1024,) * 8),
)
SHORT, LONG = Case("1x8192x32", 1, 8192, 32), Case("1x81920x32", 1, 81920, 32)
ROWS = {
    case.name: case
    for case in (
        DENSE,
        *PACKED,
        SHORT,
        Case("4x4096x32", 4, 4096, 32),
        Case("1x32768x16", 1, 32768, 16),
    )
}
_DECODE_STEPS = [
    Case(
        f"batch {batch}, {mode}, {first} first",
        batch,
        1,
        32,
        v_first=first == "V",
        graph=mode == "graph",
    )
    for batch, mode in ((1, "eager"), (1, "graph"), (128, "graph"))
    for first in "KV"
]


@dataclass(frozen=True)
class Section:
    title: str
    cases: Sequence[Case]
    implementations: Sequence[str]
    measure: Callable[[Case, Implementation, Measurement], dict[str, float]] = measure.chunk_on_gpu
    needs_gpu: bool = True
    forced_route: str | None = None


SECTIONS = {
    "kda": Section("KDA", list(ROWS.values()), (OURS, "fla", "flashkda")),
    "unbounded": Section("KDA, unbounded gate", [replace(DENSE, lower_bound=None)], (OURS, "fla")),
    "recompute": Section(
        "KDA, against FLA with its tapes kept", [DENSE], (OURS, "fla-no-recompute")
    ),
    "scaling": Section("Ten times the tokens", [SHORT, LONG], (OURS, "fla")),
    "decode": Section("Decode", _DECODE_STEPS, (OURS, "sennit-paged", "fla"), measure.decode),
    "portable": Section("The portable route", [DENSE], (OURS, "fla"), forced_route="portable"),
    "startup": Section("Start-up", [DENSE], (OURS, "fla"), measure.first_call),
    "cpu": Section(
        "CPU",
        [Case("1x2048x4", 1, 2048, 4, dtype=torch.float32)],
        (OURS, "transformers"),
        measure.chunk_on_cpu,
        needs_gpu=False,
    ),
}
