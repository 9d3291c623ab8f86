"""The ways to measure a case. Each checks the result first, then fills in a `Measurement`."""

import json
import subprocess
import sys
from collections.abc import Callable
from functools import partial

import torch

import sennit

from . import timing
from .implementations import Implementation
from .results import Measurement
from .workloads import Case, Tensors, Workload, excess

_FIRST_CALL_TIMEOUT_SECONDS = 900


class WrongResultError(Exception):
    """Ours is never timed on a wrong result. A peer is, with its errors shown."""


def _judge(errors: dict[str, float], who: Implementation, into: Measurement) -> None:
    into.errors |= {name: f"{error:.1e}" for name, error in errors.items()}
    into.problem = excess(errors) or into.problem
    if into.problem and who.ours:
        raise WrongResultError(into.problem)


def _check(
    work: Callable[[], Tensors],
    workload: Workload,
    exact: Tensors,
    who: Implementation,
    into: Measurement,
) -> None:
    with sennit.trace() as calls:
        results = work()
    into.routes = sorted({*into.routes, *(call.route for call in calls)})
    _judge(workload.errors(results, exact), who, into)


def chunk_on_gpu(case: Case, who: Implementation, into: Measurement) -> dict[str, float]:
    """Forward time, training time and training memory. Returns the floor."""
    assert who.chunk is not None
    workload, call = Workload.make(case, "cuda"), who.chunk(case, "cuda")
    exact = workload.exact(gradients=who.trains)
    forward, train = partial(workload.forward, call), partial(workload.train, call)
    _check(forward, workload, exact, who, into)
    into.values["forward_ms"] = 1e3 * timing.on_gpu(forward)
    if who.trains:
        _check(train, workload, exact, who, into)
        into.values["train_ms"] = 1e3 * timing.on_gpu(train)
        into.values["memory_mib"] = timing.peak_bytes(train) / 2**20
    return {
        "forward_ms": 1e3 * workload.forward_bytes() / timing.copy_rate(),
        "train_ms": 1e3 * workload.train_bytes() / timing.copy_rate(),
    }


def chunk_on_cpu(case: Case, who: Implementation, into: Measurement) -> dict[str, float]:
    assert who.chunk is not None
    workload = Workload.make(case, "cpu")
    train = partial(workload.train, who.chunk(case, "cpu"))
    _check(train, workload, workload.exact(gradients=True), who, into)
    into.values["train_ms"] = 1e3 * timing.on_host(train)
    return {}


def decode(case: Case, who: Implementation, into: Measurement) -> dict[str, float]:
    assert who.decode is not None
    workload, call = Workload.make(case, "cuda"), who.decode(case, "cuda")
    _check(partial(workload.forward, call), workload, workload.exact(gradients=False), who, into)
    clock = timing.in_graph if case.graph else timing.eager
    with torch.no_grad():
        into.values["step_us"] = 1e6 * clock(partial(call, workload.inputs))
    # One sequence's state stays in the L2 cache, where the copy rate is no floor.
    floor = 1e6 * workload.forward_bytes() / timing.copy_rate()
    return {"step_us": floor} if case.batch > 1 else {}


def first_call(case: Case, who: Implementation, into: Measurement) -> dict[str, float]:
    """Runs `first_call.py` in a fresh process, which can only check its result afterwards."""
    torch.cuda.empty_cache()
    child = subprocess.run(
        [sys.executable, "-m", f"{__package__}.first_call", who.name, case.name],
        capture_output=True,
        text=True,
        timeout=_FIRST_CALL_TIMEOUT_SECONDS,
        check=False,
    )
    if child.returncode:
        last_line = child.stderr.strip().rpartition("\n")[2]
        raise RuntimeError(f"the process ended with status {child.returncode}: {last_line}")
    report = json.loads(child.stdout.splitlines()[-1])
    _judge(report["errors"], who, into)
    into.values["first_call_s"] = report["seconds"]
    return {}
