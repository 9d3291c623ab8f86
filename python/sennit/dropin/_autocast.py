"""FLA's functions keep their inputs' dtypes under autocast, where ours lower them."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from .._core.tracing import autocast_dtype


def in_own_dtype(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    if autocast_dtype(x) is None:
        return contextlib.nullcontext()
    return torch.autocast(x.device.type, enabled=False)
