"""The operations in float64, a block of tokens at a time: quick enough to check long sequences.

The tests hold them to the plain formulas. No route calls them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

# exp(-40) is below float64's rounding, so a stronger decay forgets no more.
_STRONGEST_DECAY = 40.0
# The decay over one block, in nats, whose exponential still fits a float64.
_BLOCK_DECAY = 640.0
# Roughly how many elements the largest temporary of one piece of a long job may hold.
_PIECE_ELEMENTS = 2**26


def blocked_scan(
    q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """KDA. Take q, k, a [B,T,H,K], v [B,T,H,V], b [B,T,H,1], state [B,H,V,K]; return o, state."""
    tokens = v.shape[1]
    if tokens == 0:
        return v, state
    a = a.clamp(min=-_STRONGEST_DECAY)
    size = 64 if -64 * a.min() <= _BLOCK_DECAY else 16

    def blocks(x: Tensor) -> Tensor:
        padded = torch.nn.functional.pad(x, (0, 0, 0, 0, 0, -tokens % size))
        return torch.unflatten(padded, 1, (-1, size)).permute(1, 0, 3, 2, 4)

    q, k, v, a, b = map(blocks, (q, k, v, a, b))
    log_decay = a.cumsum(-2)
    decay = log_decay.exp()
    q, k, w = q * decay, k * decay, b * k * (-log_decay).exp()
    scores = (q @ w.mT).tril()
    identity = torch.eye(size, dtype=v.dtype, device=v.device)
    inverse = torch.linalg.solve_triangular(identity + (k @ w.mT).tril(-1), identity, upper=False)
    kept = decay[..., -1:, :]
    entering, errors = [], []
    for new, old, write, keep in zip(inverse @ v, inverse @ k, w * kept, kept, strict=True):
        entering.append(state)
        errors.append(new - old @ state.mT)
        state = state * keep + errors[-1].mT @ write
    o = q @ torch.stack(entering).mT + scores @ torch.stack(errors)
    return o.permute(1, 0, 3, 2, 4).flatten(1, 2)[:, :tokens], state


def blocked_ssd(x: Tensor, d: Tensor, A: Tensor, B: Tensor, C: Tensor) -> tuple[Tensor, Tensor]:
    """Mamba-2, one group. Take x [B,T,H,P], d [B,T,H], A [H] and B, C [B,T,N]; return y, state."""
    heads = max(_PIECE_ELEMENTS // x[:, :, 0].numel(), 1)
    pieces = zip(
        torch.split(x, heads, 2), torch.split(d, heads, 2), torch.split(A, heads), strict=True
    )
    parts = [recomputed(_ssd, *piece, B, C) for piece in pieces]
    return torch.cat([y for y, _ in parts], 2), torch.cat([state for _, state in parts], 1)


def _ssd(x: Tensor, d: Tensor, A: Tensor, B: Tensor, C: Tensor) -> tuple[Tensor, Tensor]:
    tokens, size = x.shape[1], 64

    def blocks(x: Tensor) -> Tensor:
        """[B,T,H,...] as [B,H,blocks,size,...]."""
        padded = torch.nn.functional.pad(x.transpose(1, 2), (0, 0, 0, -tokens % size))
        return torch.unflatten(padded, 2, (-1, size))

    def decays(sums: Tensor) -> Tensor:
        """exp(sums[i] - sums[j]) for j <= i, from a column of sums."""
        return (sums - sums.mT).tril().exp().tril()

    x, B, C = blocks(x * d[..., None]), blocks(B[:, :, None]), blocks(C[:, :, None])
    sums = blocks((d * A)[..., None]).cumsum(-2)
    own = (x * (sums[..., -1:, :] - sums).exp()).mT @ B
    leaving = (decays(sums[..., -1, :].cumsum(-2)) @ own.flatten(-2)).view_as(own)
    entering = torch.nn.functional.pad(leaving, (0, 0, 0, 0, 1, -1))
    y = (C @ B.mT * decays(sums)) @ x + sums.exp() * (C @ entering.mT)
    return y.flatten(2, 3)[:, :, :tokens].transpose(1, 2), leaving[:, :, -1]


def blocked_attention(q: Tensor, k: Tensor, v: Tensor, *, causal: bool) -> Tensor:
    """One key head. Take q [B,Tq,H,D], k [B,Tk,D] and v [B,Tk,Dv]. If causal, Tq is Tk."""
    size = max(_PIECE_ELEMENTS // (q.shape[0] * q.shape[2] * k.shape[1]), 1)
    attend, parts = partial(_attend, causal=causal), []
    for start in range(0, q.shape[1], size):
        seen = slice(start + size if causal else None)
        parts.append(recomputed(attend, q[:, start : start + size], k[:, seen], v[:, seen]))
    return torch.cat(parts, 1)


def _attend(q: Tensor, k: Tensor, v: Tensor, *, causal: bool) -> Tensor:
    """The queries are those of the last keys."""
    queries, keys = q.shape[1], k.shape[1]
    scores = torch.einsum("bqhd,bkd->bqhk", q * q.shape[-1] ** -0.5, k)
    if causal:
        position = torch.arange(keys, device=q.device)
        scores = scores.masked_fill(position > position[-queries:, None, None], -torch.inf)
    return torch.einsum("bqhk,bkd->bqhd", scores.softmax(-1), v)


class _Recomputed(torch.autograd.Function):
    """Keeps only its inputs. torch's `checkpoint` would import the compiler, for seconds."""

    @staticmethod
    def forward(ctx: Any, function: Callable[..., Any], *inputs: Tensor) -> Any:
        ctx.function = function
        ctx.save_for_backward(*inputs)
        return function(*inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        inputs = [x.detach().requires_grad_() for x in ctx.saved_tensors]
        with torch.enable_grad():
            outputs = ctx.function(*inputs)
        return None, *torch.autograd.grad(outputs, inputs, gradients)


recomputed: Callable[..., Any] = _Recomputed.apply


def relative_error(got: Tensor, want: Tensor) -> float:
    """The relative L2 error, or the absolute one where `want` is zero up to rounding."""
    size = float(want.double().norm())
    return float((got.to(want.device, torch.float64) - want).norm()) / (
        size if size > 1e-13 else 1.0
    )
