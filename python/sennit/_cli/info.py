"""`python -m sennit info`: what this machine has, and which routes it can run."""

import argparse
import os
import platform
from collections.abc import Iterator
from importlib import metadata
from typing import TYPE_CHECKING

from sennit import __version__, _native

if TYPE_CHECKING:
    from sennit._native import Gpu

_GPU_ROUTES = ("hopper", "portable")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command takes none."""


def main(args: argparse.Namespace) -> int:
    for label, text in _rows():
        print(f"{label:<16}{text}")
    return 0


def _rows() -> Iterator[tuple[str, str]]:
    yield "sennit", __version__
    yield "python", platform.python_version()
    for package in ("torch", "numpy"):
        yield package, _installed_version(package)

    gpus: list[Gpu] = []
    no_gpu = "the driver shows no GPU"
    try:
        yield "driver", "CUDA {}.{}".format(*_native.driver_version())
    except RuntimeError:
        yield "driver", "none that is usable"
    try:
        gpus = _native.gpus()
    except RuntimeError as error:
        no_gpu = str(error)

    yield "device cpu", f"{platform.machine()}, {_cores()} cores"
    for gpu in gpus:
        yield f"device {gpu['device']}", _describe(gpu)
    for route in _GPU_ROUTES:
        yield (
            f"route {route}",
            "; ".join(_status(g, route) for g in gpus) or f"unavailable: {no_gpu}",
        )
    yield "route cpu", "available"
    if forced := os.environ.get("SENNIT_ROUTE"):
        known = forced in (*_GPU_ROUTES, "cpu")
        yield "SENNIT_ROUTE", forced if known else f"{forced!r} is not a route, so calls will fail"


def _installed_version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _describe(gpu: "Gpu") -> str:
    if "name" not in gpu:
        return "cannot be opened"
    major, minor = gpu["compute_capability"]
    return (
        f"{gpu['name']}, compute capability {major}.{minor}, {gpu['multiprocessors']} SMs, "
        f"{gpu['total_memory'] / 2**30:.0f} GiB"
    )


def _status(gpu: "Gpu", route: str) -> str:
    if route in gpu["obstacles"]:
        return f"unavailable on {gpu['device']}: {gpu['obstacles'][route]}"
    return f"available on {gpu['device']}"
