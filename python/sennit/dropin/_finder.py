"""The finder on `sys.meta_path`, which makes the served modules and offers their distributions."""

import functools
import importlib
import re
import sys
from collections.abc import Iterator
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from importlib.metadata import DistributionFinder
from types import ModuleType
from typing import Any

from ._packages import PACKAGES, Distribution

_ANY = DistributionFinder.Context()


class _Finder(DistributionFinder, Loader):
    def __init__(self) -> None:
        self.packages: set[str] = set()

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if fullname.partition(".")[0] not in self.packages:
            return None
        if fullname in PACKAGES or fullname in _modules():
            return ModuleSpec(fullname, self, origin="sennit.dropin", is_package=True)
        # An import gets our reason. `importlib.util.find_spec` only asks, and must get None.
        caller = sys._getframe(1).f_back
        if caller is not None and caller.f_code.co_name == "_find_and_load_unlocked":
            message = f"No module named {fullname!r}: {_advice(fullname)}"
            raise ModuleNotFoundError(message, name=fullname)
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        served = _modules()[name]
        vars(module).update(served, __all__=list(served), __sennit__=True)
        vars(module)["__getattr__"] = functools.partial(_submodule, name)
        if name in PACKAGES:
            vars(module)["__version__"] = PACKAGES[name].version

    def find_distributions(
        self, context: DistributionFinder.Context = _ANY
    ) -> Iterator[Distribution]:
        if context.path != sys.path:  # Ours lie in no folder.
            return
        for package in sorted(self.packages):
            for name in PACKAGES[package].distributions:
                if not context.name or _canonical(context.name) == _canonical(name):
                    yield Distribution(name, package)


def _modules() -> dict[str, dict[str, object]]:
    """They import torch, which a check for a package need not wait for."""
    from ._names import MODULES

    return MODULES


def _submodule(module: str, attribute: str) -> ModuleType:
    """The originals import their submodules, so code reaches those as attributes."""
    if f"{module}.{attribute}" in _modules():
        return importlib.import_module(f"{module}.{attribute}")
    raise AttributeError(f"module {module!r} has no attribute {attribute!r}: {_advice(module)}")


def _advice(module: str) -> str:
    package = module.partition(".")[0]
    others = ", ".join(repr(name) for name in PACKAGES if name != package)
    return (
        f"sennit.dropin stands in for {package}, and does not serve it. "
        f"To keep the real {package}, call sennit.dropin.install({others})"
    )


def _canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


FINDER = _Finder()
