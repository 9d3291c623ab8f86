"""flash-attn's rotary embedding, which looks its angles up in a table."""

import torch
from torch import Tensor

from .._ops.layer import packing
from .._ops.rotary import apply_rotary_pos_emb


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Rotates the first R channels of each head, with autograd for x.

    Args:
        x: [B, T, H, D], or [T, H, D] with `cu_seqlens`.
        cos, sin: [positions, R / 2].
        interleaved: Pairs channels 2 i and 2 i + 1, and not i and i + R / 2.
        inplace: The result replaces x.
        seqlen_offsets: The position of each sequence's first token, as one integer or [B].
    """
    if x.ndim != (4 if cu_seqlens is None else 3):
        raise ValueError(
            f"x has shape {list(x.shape)}: expected [B, T, H, D], or [T, H, D] with cu_seqlens"
        )
    if cos.ndim != 2 or sin.shape != cos.shape or 2 * cos.shape[1] > x.shape[-1]:
        raise ValueError(
            f"cos and sin have shapes {list(cos.shape)} and {list(sin.shape)}: "
            f"expected [positions, R / 2] for both, with R up to {x.shape[-1]}"
        )
    rows = x if cu_seqlens is None else x[None]
    angles = _angles(cos.detach(), sin.detach(), rows, seqlen_offsets, cu_seqlens)
    width = 2 * cos.shape[1]
    if interleaved:
        rows = _transposed(rows, width, (-1, 2))
    elif inplace and x.requires_grad:  # Autograd keeps the rotation's input.
        rows = rows.clone()
    out: Tensor = apply_rotary_pos_emb(rows, rows.detach()[:, :, :0], *angles, 2)[0]
    out = _transposed(out, width, (2, -1)) if interleaved else out
    out = out if cu_seqlens is None else out[0]
    return x.copy_(out) if inplace else out


def _transposed(x: Tensor, width: int, shape: tuple[int, int]) -> Tensor:
    """With the first channels taken as a matrix of this shape, and transposed."""
    return torch.cat([x[..., :width].unflatten(-1, shape).mT.flatten(-2), x[..., width:]], -1)


def _angles(
    cos: Tensor, sin: Tensor, rows: Tensor, starts: int | Tensor, cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Those of each token, as [B or 1, T, R]."""
    batch, length = rows.shape[:2]
    sequences = batch if cu_seqlens is None else len(cu_seqlens) - 1
    if isinstance(starts, Tensor) and starts.shape != (sequences,):
        raise ValueError(f"seqlen_offsets has shape {list(starts.shape)}: expected [{sequences}]")
    if cu_seqlens is None and not isinstance(starts, Tensor):
        if not 0 <= starts <= len(cos) - length:
            raise ValueError(
                f"cos has {len(cos)} positions, but x has {length} tokens from position {starts}"
            )
        cos, sin = cos[None, starts : starts + length], sin[None, starts : starts + length]
        return cos.repeat(1, 1, 2), sin.repeat(1, 1, 2)

    places = torch.arange(length, device=rows.device)[None]
    if cu_seqlens is None:
        places = places + torch.as_tensor(starts)[:, None]
    else:
        offsets, ids, _ = packing(cu_seqlens, 1, length)
        places = (places + (starts - offsets[:-1])[ids]).where(ids >= 0, 0)
    cos, sin = (y.index_select(0, places.flatten()).unflatten(0, places.shape) for y in (cos, sin))
    return cos.repeat(1, 1, 2), sin.repeat(1, 1, 2)
