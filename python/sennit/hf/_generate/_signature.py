"""All that a recorded step took from Python, as a value to compare with a later call's."""

import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Iterable
from itertools import filterfalse
from typing import Any

import torch
from torch import Tensor, nn

from ..._core.mode import is_invariant

_PLAIN = frozenset({bool, int, float, str, type(None), torch.dtype, torch.device})
_TENSORS = frozenset({Tensor, nn.Parameter})
_SEQUENCES = list, tuple, set
# Hooks, which a fast tier has only if they are idle, and what concerns state dicts.
_UNREAD = frozenset(vars(nn.Module())) - {"training", "_parameters", "_buffers", "_modules"}


class Signature:
    """Holds no module. A tensor counts by where it lies, as a graph reads there."""

    def __init__(self, device: torch.device, *values: object) -> None:
        from transformers import PretrainedConfig

        self.device, self.config = device, PretrainedConfig
        self.objects: list[weakref.ref[Any]] = []
        self.seen: set[int] = set()
        self.tensors: list[Tensor] = []
        self.storages: list[tuple[weakref.ref[Any], int]] = []
        self.parts: list[object] = [
            torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
            getattr(torch.backends.cuda.matmul, "fp32_precision", None)
            or torch.backends.cuda.matmul.allow_tf32,
            os.environ.get("SENNIT_ROUTE"),
            is_invariant(),
        ]
        if device.type == "cuda":
            # cuBLAS's workspace is the thread's, and may be gone once torch has freed any memory.
            self._is_new(threading.current_thread())
            self.parts += (
                torch.cuda.memory_stats_as_nested_dict(device)["num_device_free"],
                torch.cuda.current_stream(device).cuda_stream,
            )
        self._add(values)

    def still_is(self, other: "Signature") -> bool:
        """An object that has died may have left its `id` to another."""
        return self.parts == other.parts and all(each() is not None for each in self.objects)

    def let_go(self) -> "Signature":
        """Drops the tensors. A weak reference to one would keep torch from swapping it."""
        storages = [x.untyped_storage() for x in self.tensors]
        self.tensors, self.storages = [], [(weakref.ref(x), x.data_ptr()) for x in storages]
        return self

    def is_readable(self) -> bool:
        """Whether the memory of the tensors that it let go is still theirs."""
        return all((x := found()) is not None and x.data_ptr() == at for found, at in self.storages)

    def _add(self, values: Iterable[Any]) -> None:
        """One flat loop, since a call for each module would take milliseconds."""
        parts, seen, device, waiting = self.parts, self.seen, self.device, [*values]
        for x in waiting:
            if (kind := type(x)) in _PLAIN:
                parts.append(x)
            elif kind in _TENSORS and x.device == device and not x.is_sparse:
                parts += x.data_ptr(), x.dtype, x.shape, x.stride()
                self.tensors.append(x)
            elif issubclass(kind, nn.Module):
                parts += (key := id(x)), kind
                if key not in seen:
                    seen.add(key)
                    own = x.__dict__
                    parts += (names := [*filterfalse(_UNREAD.__contains__, own)])
                    waiting += map(own.__getitem__, names)
                    if id(kind) not in seen:
                        self._add_code(kind)
            elif issubclass(kind, dict):
                parts.append(len(x))
                if x:
                    parts += x
                    waiting += x.values()
            elif issubclass(kind, _SEQUENCES):
                parts.append(len(x))
                waiting += x
            elif issubclass(kind, Tensor):  # The host may have read it. New objects never match.
                parts.append(x.item() if x.is_cpu and x.numel() == 1 else object())
            elif self._is_new(x) and issubclass(kind, self.config):
                waiting.append(vars(x))

    def _add_code(self, kind: type) -> None:
        """Someone may replace a method, or a function that it calls."""
        self._is_new(kind)
        self.parts += map(id, vars(kind).values())
        if self._is_new(home := sys.modules[kind.__module__]):
            self.parts += map(id, vars(home).values())

    def _is_new(self, x: object) -> bool:
        self.parts.append(key := id(x))
        if key in self.seen:
            return False
        self.seen.add(key)
        with contextlib.suppress(TypeError):
            self.objects.append(weakref.ref(x))
        return True
