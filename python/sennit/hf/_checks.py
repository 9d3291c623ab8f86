"""Checks of tensors' values that also hold inside a graph, and of keywords."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

# transformers hands these to every layer. What they say of the tokens reaches us as a `Batch`.
_PASSING = frozenset(
    {
        "cache_position",
        "cu_seq_lens_k",
        "cu_seq_lens_q",
        "input_ids",
        "is_causal",
        "max_length_k",
        "max_length_q",
        "num_items_in_batch",
        "output_attentions",
        "output_hidden_states",
        "output_router_logits",
        "position_embeddings",
        "position_ids",
        "return_dict",
        "seq_idx",
        "shift_labels",
        "use_cache",
    }
)


def may_wait(device: torch.device) -> bool:
    """Whether the host can read a tensor now, without breaking a graph."""
    if torch.compiler.is_compiling() or device.type == "meta":
        return False
    return device.type != "cuda" or not torch.cuda.is_current_stream_capturing()


def forbid(fault: Tensor | bool, kind: type[Exception], message: str) -> None:
    """Raises if any element of `fault` is true. A graph asserts it when it runs."""
    if isinstance(fault, Tensor) and not may_wait(fault.device):
        torch._assert_async(~fault.any(), message)
    elif fault.any() if isinstance(fault, Tensor) else fault:
        raise kind(message)


def refuse_unknown(module: Any, keywords: dict[str, Any], known: Collection[str]) -> None:
    for name, value in keywords.items():
        if value is not None and name not in _PASSING and name not in known:
            raise NotImplementedError(
                f"{type(module).__name__} got the keyword {name}, which sennit does not support"
            )
