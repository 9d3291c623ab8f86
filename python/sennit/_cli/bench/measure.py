"""The ways to measure a case. Each checks the result first, then fills in a `Measurement`."""

import json
import re
import subprocess
import sys
from collections.abc import Callable
from functools import partial

import torch

import sennit

from . import timing
from .implementations import Implementation
from .results import Measurement
from .workloads import Case, Tensors, Workload

Floor = dict[str, float]

_FIRST_CALL_TIMEOUT_SECONDS = 900


class WrongResultError(Exception):
    """Ours is never timed on a wrong result. A peer is, with its errors shown."""


def judge(errors: dict[str, float], case: Case, who: Implementation, into: Measurement) -> None:
    into.errors |= {name: f"{error:.1e}" for name, error in errors.items()}
    into.problem = case.excess(errors) or into.problem
    if into.problem and who.ours:
        raise WrongResultError(into.problem)


def _check(
    work: Callable[[], Tensors],
    workload: Workload,
    exact: Tensors,
    who: Implementation,
    into: Measurement,
) -> int:
    """Returns the bytes of the inputs and results."""
    with sennit.trace() as calls:
        results = work()
    into.routes = sorted({*into.routes, *(call.route for call in calls)})
    judge(workload.errors(results, exact), workload.case, who, into)
    return workload.input_bytes() + sum(x.nbytes for x in results.values())


def on_gpu(case: Case, who: Implementation, device: str, into: Measurement) -> Floor:
    """Forward time, and where there is a backward, training time and memory."""
    workload, call = Workload.make(case, device), who.build(case, device)
    trains = who.trains and bool(workload.output_gradients)
    exact = workload.exact(gradients=trains)
    passes = {"forward": partial(workload.forward, call), "train": partial(workload.train, call)}
    # The backward moves what the forward does again, and the gradients of the inputs.
    floor, moved = {}, 0
    for index, (name, work) in enumerate(list(passes.items())[: 1 + trains]):
        moved += _check(work, workload, exact, who, into)
        seconds = timing.on_gpu(work, sustained=case.flops is not None)
        into.values[f"{name}_ms"] = 1e3 * seconds
        if case.flops:
            into.values[f"{name}_tflops"] = case.flops[index] / seconds / 1e12
        if case.has_floor:
            floor[f"{name}_ms"] = 1e3 * moved / timing.copy_rate()
    if trains:
        into.values["memory_mib"] = timing.peak_bytes(passes["train"]) / 2**20
    return floor


def streaming(case: Case, who: Implementation, device: str, into: Measurement) -> Floor:
    """`on_gpu`, and how near each pass comes to the copy rate, and to copies of its own size."""
    floor, earlier, copies = on_gpu(case, who, device, into), 0.0, 0.0
    for name in "forward", "train":
        least, taken = floor[f"{name}_ms"], into.values[f"{name}_ms"]
        copies += 1e3 * timing.copy_seconds(round((least - earlier) / 1e3 * timing.copy_rate()))
        into.values[f"{name}_percent"], earlier = 100 * least / taken, least
        into.values[f"{name}_copy_percent"] = 100 * copies / taken
    return floor


def on_cpu(case: Case, who: Implementation, device: str, into: Measurement) -> Floor:
    workload = Workload.make(case, device)
    train = partial(workload.train, who.build(case, device))
    _check(train, workload, workload.exact(gradients=True), who, into)
    into.values["train_ms"] = 1e3 * timing.on_host(train)
    return {}


def cpu_forward(case: Case, who: Implementation, device: str, into: Measurement) -> Floor:
    workload = Workload.make(case, device)
    forward = partial(workload.forward, who.build(case, device))
    _check(forward, workload, workload.exact(gradients=False), who, into)
    into.values["forward_ms"] = 1e3 * timing.on_host(forward, repeats=21)
    return {}


def decode(case: Case, who: Implementation, device: str, into: Measurement) -> Floor:
    workload, call = Workload.make(case, device), who.build(case, device)
    exact = workload.exact(gradients=False)  # first, since a step may change its inputs
    moved = _check(partial(workload.forward, call), workload, exact, who, into)
    clock = timing.in_graph if case.graph else timing.eager
    with torch.no_grad():
        into.values["step_us"] = 1e6 * clock(partial(call, workload.inputs))
    if case.batch == 1:
        return {}  # one sequence's state stays in the L2 cache, where the copy rate is no floor
    floor = 1e6 * moved / timing.copy_rate()
    into.values["copy_rate_percent"] = 100 * floor / into.values["step_us"]
    return {"step_us": floor}


def first_call(case: Case, who: Implementation, device: str, into: Measurement) -> Floor:
    """Runs `first_call.py` in a fresh process, which can only check its result afterwards."""
    torch.cuda.empty_cache()
    child = subprocess.run(
        [sys.executable, "-m", f"{__package__}.first_call", who.name, device],
        capture_output=True,
        text=True,
        timeout=_FIRST_CALL_TIMEOUT_SECONDS,
        check=False,
    )
    if child.returncode:
        # A traceback's message follows its last indented line.
        message = re.split(r"(?m)^ .*\n", child.stderr)[-1].strip()
        raise RuntimeError(f"the process ended with status {child.returncode}: {message}")
    report = json.loads(child.stdout.splitlines()[-1])
    judge(report["errors"], case, who, into)
    into.values["first_call_s"] = report["seconds"]
    return {}
