"""What a call takes as `cp_context`. It sends the call to the code that spreads it over ranks."""

from collections.abc import Callable

import torch

from .._core.signature import DECLARED
from .._core.tracing import autocast_dtype
from .._core.types import Result
from .._core.with_torch import lowered
from ._arguments import Arguments
from ._attention import attention
from ._conv import conv
from ._delta_rule import delta_rule
from ._ranks import Ranks
from ._ssd import ssd

# For each function, its operator and the code that spreads it.
_OPERATIONS = {
    "causal_conv1d_fn": ("causal_conv1d", conv),
    "chunk_gated_delta_rule": ("chunk_delta_rule", delta_rule),
    "chunk_kda": ("chunk_delta_rule", delta_rule),
    "flash_attn_func": ("attention", attention),
    "mamba_chunk_scan_combined": ("ssd_scan", ssd),
}


class Context(Ranks):
    """Says that a call's tokens are one rank's shard of a batch. Pass it as `cp_context`.

    Of a batch [B, size * T], rank r holds the columns from r * T to (r + 1) * T of every row. All
    ranks make the same calls in the same order, and all run the backward.

    Args:
        group: The ranks, in the order of their shards. None means all.
        cu_seqlens: The offsets of the sequences in the whole batch's rows, laid end to end. They
            are the same on every rank, and are read once, on the host. None makes each row one
            sequence.
        check: Starts each call by comparing its arguments among the ranks, so that bad input on
            one raises on all. Without it, such input may leave the others waiting.
    """

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _run_on_shard(self, function: Callable[..., Result], arguments: Arguments) -> Result:
        operator, spread = _OPERATIONS[function.__name__]
        signature = DECLARED[operator]
        # Autocast acts once, here, so that the ranks exchange what a whole call would compute with.
        dtype = autocast_dtype(arguments[signature.arguments[signature.first].name])
        if dtype is not None and arguments.get("final_states_out") is None:
            for name in (signature.arguments[i].name for i in signature.lowered):
                arguments[name] = lowered(arguments[name], dtype)
        return spread(self, function, arguments)
