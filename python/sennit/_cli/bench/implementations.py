"""Who is timed: sennit and its peers, each behind the same call."""

import importlib.metadata
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .workloads import Call, Case

OURS = "sennit"
Builder = Callable[[Any, str], Call]


@dataclass(frozen=True)
class Implementation:
    """`build` imports the package, and prepares a call for a case of its family on a device."""

    name: str
    module: str
    distribution: str
    build: Builder
    trains: bool = True
    adapt: Callable[[Any], Case] = lambda case: case

    @property
    def ours(self) -> bool:
        return self.module == OURS

    def version(self) -> str | None:
        return installed_version(self.module, self.distribution)


def ours(build: Builder, name: str = OURS) -> Implementation:
    return Implementation(name, OURS, OURS, build)


def installed_version(module: str, distribution: str) -> str | None:
    """None if the package is absent."""
    if importlib.util.find_spec(module) is None:
        return None
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "unknown version"
