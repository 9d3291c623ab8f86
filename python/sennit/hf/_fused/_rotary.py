"""The tables of the rotary embedding in `batch_invariant`."""

from typing import Any

import torch
from torch import Tensor

from ..._core import mode


def tables(rotary: Any, earlier: Any, /, x: Tensor, position_ids: Tensor) -> Any:
    """In fp32, libraries and their vector widths disagree on the last bit of a cosine."""
    if not mode.is_invariant():
        return earlier(x, position_ids)
    if any(kind in str(rotary.rope_type) for kind in ("dynamic", "long")):
        raise mode.refuse(f"the rotary type {rotary.rope_type!r} follows the batch's length")
    has_planes = hasattr(rotary, "mrope_section")
    positions = position_ids.expand(3, -1, -1) if has_planes else position_ids
    angles = positions[..., None].float() * rotary.inv_freq.to(x.device, torch.float32)
    angles = rotary.recomposition_frequencies(angles) if has_planes else angles.tile(2)
    wide = angles.double()
    return tuple(
        (y.float() * rotary.attention_scaling).to(x.dtype) for y in (wide.cos(), wide.sin())
    )
