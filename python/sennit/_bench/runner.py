"""Runs the chosen sections, and saves the results after every case."""

import contextlib
import os
import platform
import sys
from collections.abc import Collection
from pathlib import Path
from unittest import mock

import torch

from .. import __version__
from .implementations import IMPLEMENTATIONS, OURS, PEERS, Implementation
from .measure import WrongResultError
from .results import FLOOR, Measurement, Results
from .sections import SECTIONS
from .workloads import Case


def run(
    sections: Collection[str], rows: Collection[str], peers: Collection[str], path: Path
) -> Results:
    results = Results(_environment(peers))
    results.save(path)
    # Ours go first, so that a peer which hangs or breaks the CUDA context cannot cost them.
    for who in IMPLEMENTATIONS.values():
        if not (who.ours or (who.name in peers and who.version())):
            continue
        for name, section in SECTIONS.items():
            if name not in sections or who.name not in section.implementations:
                continue
            for case in section.cases:
                if name != "kda" or case.name in rows:
                    results.measurements += _measure(name, case, who)
                    results.save(path)
    return results


def _measure(name: str, case: Case, who: Implementation) -> list[Measurement]:
    section, measurement = SECTIONS[name], Measurement(name, case.name, who.name)
    # On the CPU, ours gets as many threads as a peer made of torch's operations.
    variables = {"SENNIT_NUM_THREADS": str(torch.get_num_threads())}
    variables |= {"SENNIT_ROUTE": section.forced_route} if section.forced_route else {}
    floor: dict[str, float] = {}
    try:
        with mock.patch.dict(os.environ, variables):
            floor = section.measure(who.adapt(case), who, measurement)
    except WrongResultError as error:
        measurement.problem = str(error)
    except Exception as error:  # a peer may raise anything, and the other cases still count
        measurement.problem = f"{type(error).__name__}: {error}"
    found = [f"{quantity} {value:.4g}" for quantity, value in measurement.values.items()]
    found += [measurement.problem] if measurement.problem else []
    print(f"{name}, {case.name}, {who.name}: {', '.join(found)}", file=sys.stderr, flush=True)
    if floor and who.name == OURS:
        return [measurement, Measurement(name, case.name, FLOOR, floor)]
    return [measurement]


def _environment(peers: Collection[str]) -> dict[str, str]:
    environment = {
        "GPU": torch.cuda.get_device_name() if torch.cuda.is_available() else "none",
        "CPU": f"{_processor()}, {torch.get_num_threads()} threads",
        "Python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": Implementation("triton", "triton", "triton").version() or "absent",
        OURS: __version__,
    }
    for name in PEERS:
        version = IMPLEMENTATIONS[name].version()
        environment[name] = "absent" if version is None else version
        if version is not None and name not in peers:
            environment[name] += ", not chosen"
    return environment


def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()
