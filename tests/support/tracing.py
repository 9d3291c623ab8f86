"""Calls under torch's compiler, and the operators that they go through."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from sennit._core.with_torch import WHOLE_GRAPHS

needs_whole_graphs = pytest.mark.skipif(
    not WHOLE_GRAPHS, reason="our calls break this torch's graph"
)


def compiled(call, backend="aot_eager", **options):
    function = torch.compile(call.function, backend=backend, fullgraph=WHOLE_GRAPHS, **options)
    return replace(call, function=function)


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        if op.namespace == "sennit":
            self.calls.setdefault(op, arguments)
        return op(*arguments, **keywords or {})


def operator_calls(call):
    """Our operators that a call and its backward reach, in order, with their arguments."""
    with _Recorder() as recorder:
        call.run()
    return recorder.calls
