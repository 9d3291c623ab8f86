"""Sends an operation's call with `cp_context` to the code that spreads it over the ranks."""

from collections.abc import Callable

import torch

from .._types import Result
from ._arguments import Arguments
from ._attention import attention
from ._context import Context
from ._conv import conv
from ._delta_rule import delta_rule
from ._ssd import ssd

_OPERATIONS = {
    "causal_conv1d_fn": conv,
    "chunk_gated_delta_rule": delta_rule,
    "chunk_kda": delta_rule,
    "flash_attn_func": attention,
    "mamba_chunk_scan_combined": ssd,
}


@torch.compiler.disable  # type: ignore[untyped-decorator]
def run(function: Callable[..., Result], arguments: Arguments) -> Result:
    context = arguments.pop("cp_context")
    if not isinstance(context, Context):
        raise NotImplementedError(
            f"cp_context has type {type(context).__name__}: "
            "only a sennit.distributed.Context is supported"
        )
    return _OPERATIONS[function.__name__](context, function, arguments)
