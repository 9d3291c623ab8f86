"""Puts our functions into a family's module, where only the mixers of patched models reach them.

A patched model's calls are known by their keyword. Some calls of a decode step get no keywords, so
there the mixer marks its thread while it runs.
"""

import functools
import importlib
import threading
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from ._batch import KEYWORD
from ._families import Family
from ._mixers import FUNCTIONS

Function = Callable[..., Any]

_originals: dict[Family, dict[str, Function]] = {}
_thread = threading.local()


def bind(family: Family) -> None:
    if family not in _originals:
        module = importlib.import_module(family.module)
        _originals[family] = {name: getattr(module, name) for name in family.functions}
        for name, original in _originals[family].items():
            setattr(module, name, _either(FUNCTIONS[name], original))


def unbind(family: Family) -> None:
    for name, original in _originals.pop(family, {}).items():
        setattr(importlib.import_module(family.module), name, original)


def mark_decoding(mixer: nn.Module) -> list[RemovableHandle]:
    return [
        mixer.register_forward_pre_hook(_enter, with_kwargs=True),
        mixer.register_forward_hook(_leave, with_kwargs=True, always_call=True),
    ]


def _either(ours: Function, original: Function) -> Function:
    @functools.wraps(original)
    def function(*args: Any, **kwargs: Any) -> Any:
        patched = KEYWORD in kwargs or getattr(_thread, "in_patched_mixer", False)
        return (ours if patched else original)(*args, **kwargs)

    return function


# Without a cache these two do nothing, as torch.compile allows no side effect in a checkpoint.
def _enter(mixer: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    if kwargs.get("cache_params") is not None:
        _thread.in_patched_mixer = True


def _leave(mixer: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
    if kwargs.get("cache_params") is not None:
        _thread.in_patched_mixer = False
