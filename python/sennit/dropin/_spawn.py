"""Carries the drop-in into the processes that an unchanged program spawns."""

from collections.abc import Iterable
from typing import Any

from . import install


class InstallingArguments(list[str]):
    """A `sys.argv` that installs when it is unpickled. multiprocessing hands it to a new process
    before that imports the program again."""

    def __init__(self, arguments: Iterable[str], names: tuple[str, ...]) -> None:
        super().__init__(arguments)
        self.names = names

    def __reduce__(self) -> tuple[Any, ...]:
        return _installed, (list(self), self.names)


def _installed(arguments: list[str], names: tuple[str, ...]) -> InstallingArguments:
    return InstallingArguments(arguments, install(*names))
