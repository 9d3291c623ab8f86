"""`dynamo.is_compiling()` says whether torch.compile is reading this code, and never imports torch.

Once torch is there, the name is torch's own function, since a search for that in every call shows
in a decode step. So read it from this module at each call, and do not import it by name.
"""

import sys
from collections.abc import Callable


def __getattr__(name: str) -> Callable[[], bool]:
    if name != "is_compiling":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    compiler = getattr(sys.modules.get("torch"), "compiler", None)
    if compiler is None:
        return bool
    found: Callable[[], bool] = globals().setdefault(name, compiler.is_dynamo_compiling)
    return found
