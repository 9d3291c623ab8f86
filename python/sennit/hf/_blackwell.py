"""On Blackwell torch has attention kernels made for the card, and ours are the portable ones."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from .._core import trace
from .._core.mode import is_invariant

_REASON = "on Blackwell, rows that need nothing of sennit's go to torch's attention"
_LARGEST_HEAD = 256


def _is_blackwell(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_properties(device).major >= 10


def attend(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor | None:
    """For dense rows [B, T, H, D] and the options of `flash_attn_func`. None if sennit must run.

    Other dtypes and sizes could take torch's plain formula, which holds all scores in memory.
    """
    is_plain = options["window_size"] == (-1, -1) and not options["softcap"]
    is_plain = is_plain and options["learnable_sink"] is None and not options["deterministic"]
    size = q.shape[3]
    fits = q.itemsize == 2 and size == v.shape[3] <= _LARGEST_HEAD and not size % 8
    # torch would align a causal mask with the first key, and not with the last.
    if not (_is_blackwell(q.device) and is_plain and fits and q.shape[1] == k.shape[1]):
        return None
    if is_invariant():
        return None
    if not torch.compiler.is_compiling():
        trace.record("flash_attn_func", "torch", _REASON)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return scaled_dot_product_attention(
        q,
        k,
        v,
        dropout_p=options["dropout_p"],
        is_causal=options["causal"],
        scale=options["softmax_scale"],
        enable_gqa=q.shape[1] != k.shape[1],
    ).transpose(1, 2)
