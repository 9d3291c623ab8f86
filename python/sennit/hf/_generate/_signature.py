"""All that a recorded step took from Python, as a value to compare with a later call's."""

import contextlib
import os
import sys
import threading
import weakref
from typing import Any

import torch
from torch import Tensor, nn

_PLAIN = frozenset({bool, int, float, str, type(None), torch.dtype, torch.device})
_TENSORS = Tensor, nn.Parameter
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


class Signature:
    """Holds no tensor and no module. A tensor counts by where it lies, as a graph reads there."""

    def __init__(self, device: torch.device, *values: object) -> None:
        from transformers import PretrainedConfig

        self.device, self.config = device, PretrainedConfig
        self.objects: list[weakref.ref[Any]] = []
        self.seen: set[int] = set()
        self.parts: list[object] = [
            torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
            getattr(torch.backends.cuda.matmul, "fp32_precision", None)
            or torch.backends.cuda.matmul.allow_tf32,
            os.environ.get("SENNIT_ROUTE"),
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

    def _add(self, values: Any) -> None:
        parts = self.parts
        parts.append(len(values))
        for x in values:
            if (kind := type(x)) in _PLAIN:
                parts.append(x)
            elif isinstance(x, Tensor):
                if kind in _TENSORS and x.device == self.device and not x.is_sparse:
                    parts += x.data_ptr(), x.dtype, x.shape, x.stride()
                else:  # The host may have read it. A new object equals nothing.
                    parts.append(x.item() if x.is_cpu and x.numel() == 1 else object())
            elif isinstance(x, nn.Module):
                self._add_module(x, kind)
            elif isinstance(x, dict):
                self._add(x)
                self._add(x.values())
            elif isinstance(x, list | tuple | set):
                self._add(x)
            elif self._is_new(x) and isinstance(x, self.config):
                self._add([vars(x)])

    def _add_module(self, module: nn.Module, kind: type) -> None:
        self.parts += (key := id(module)), kind
        if key in self.seen:
            return
        self.seen.add(key)
        if id(kind) not in self.seen and self._is_new(
            kind
        ):  # Someone may replace a method, or a function that it calls.
            for home in kind, sys.modules[kind.__module__]:
                self.parts += map(id, vars(home).values())
        own = module.__dict__
        names = [name for name in own if name not in _OF_EVERY_MODULE]
        self.parts += own["training"], names
        self._add([own[name] for name in names])
        for members in own["_parameters"], own["_buffers"], own["_modules"]:
            if members:
                self.parts += members
                self._add(members.values())

    def _is_new(self, x: object) -> bool:
        self.parts.append(key := id(x))
        if key in self.seen:
            return False
        self.seen.add(key)
        with contextlib.suppress(TypeError):
            self.objects.append(weakref.ref(x))
        return True
