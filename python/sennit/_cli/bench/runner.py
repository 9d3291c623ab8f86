"""Runs the chosen sections, and saves the results after every case."""

import contextlib
import gc
import os
import platform
import sys
import time
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path
from unittest import mock

import torch

from sennit import __version__

from .files import has_content, keep_copy
from .implementations import OURS, Implementation, installed_version
from .measure import Floor, WrongResultError
from .results import FLOOR, Measurement, Results
from .sections import FAMILIES, PEERS, SECTIONS
from .worker import Worker
from .workloads import Case


def run(
    sections: Collection[str],
    rows: Collection[str],
    peers: Collection[str],
    path: Path,
    timeout: float,
) -> Results:
    if has_content(path):
        Results.load(path)  # any other file was named by mistake, and is refused
    keep_copy(path)
    results = Results(_environment(peers))
    results.save(path)
    with contextlib.closing(Worker()) as worker:
        for name, case, who in _jobs(sections, rows, peers):
            start = time.perf_counter()
            job = partial(measure_case, name, case, who.name)
            try:
                found, floor = job() if SECTIONS[name].device == "cpu" else worker.run(job, timeout)
            except (TimeoutError, ChildProcessError) as error:
                found, floor = Measurement(name, case.name, who.name, problem=str(error)), {}
            results.measurements.append(found)
            if floor and who.name == OURS:
                results.measurements.append(Measurement(name, case.name, FLOOR, floor))
            results.save(path)
            _show_progress(found, time.perf_counter() - start)
    return results


def _jobs(
    sections: Collection[str], rows: Collection[str], peers: Collection[str]
) -> Iterator[tuple[str, Case, Implementation]]:
    """Ours go first, so that a run cut short while a peer compiles still has them."""
    for ours in (True, False):
        for name, section in SECTIONS.items():
            named = [case for case in section.cases if name in FAMILIES and case.name in rows]
            for who in section.implementations if name in sections else ():
                if who.ours == ours and (ours or (who.name in peers and who.version())):
                    yield from ((name, case, who) for case in named or section.cases)


def measure_case(name: str, case: Case, implementation: str) -> tuple[Measurement, Floor]:
    section, measurement = SECTIONS[name], Measurement(name, case.name, implementation)
    (who,) = (each for each in section.implementations if each.name == implementation)
    # On the CPU, ours gets as many threads as a peer made of torch's operations.
    variables = {"SENNIT_NUM_THREADS": str(torch.get_num_threads())}
    # FLA hands some calls to other libraries when they are installed. Time its own kernels.
    variables |= {"FLA_FLASH_QLA": "0", "FLA_FLASH_KDA": "0"}
    variables |= {"SENNIT_ROUTE": section.forced_route} if section.forced_route else {}
    floor: Floor = {}
    if section.needs != "torch":
        gc.collect()  # A patched model has cycles, and an earlier case's may fill the GPU.
    try:
        with mock.patch.dict(os.environ, variables):
            floor = section.measure(who.adapt(case), who, section.device, measurement)
    except WrongResultError as error:
        measurement.problem = str(error)
    except Exception as error:  # a peer may raise anything, and the other cases still count
        measurement.problem = f"{type(error).__name__}: {error}"
    return measurement, floor


def _show_progress(found: Measurement, seconds: float) -> None:
    words = [f"{quantity} {value:.4g}" for quantity, value in found.values.items()]
    words += (found.problem or "").splitlines()[:1]
    subject = f"{found.section}, {found.case}, {found.implementation}"
    print(f"{subject} ({seconds:.1f} s): {', '.join(words)}", file=sys.stderr, flush=True)


def _environment(peers: Collection[str]) -> dict[str, str]:
    environment = {
        "GPU": torch.cuda.get_device_name() if torch.cuda.is_available() else "none",
        "CPU": f"{_processor()}, {torch.get_num_threads()} threads",
        "Python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": installed_version("triton", "triton") or "absent",
        "cuDNN": _cudnn_version(),
        OURS: __version__,
    }
    for name, peer in PEERS.items():
        version = peer.version()
        environment[name] = "absent" if version is None else version
        if version is not None and name not in peers:
            environment[name] += ", not chosen"
    return environment


def _cudnn_version() -> str:
    with contextlib.suppress(RuntimeError):  # the library that torch finds does not suit it
        if number := torch.backends.cudnn.version():  # type: ignore[no-untyped-call]
            return f"{number // 10000}.{number // 100 % 100}.{number % 100}"
    return "absent"


def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()
