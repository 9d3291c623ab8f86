"""KDA in float64, a block of tokens at a time: quick enough to check whole benchmark sequences.

The tests hold it to the token-by-token recurrence. No route calls it.
"""

import torch
from torch import Tensor

# exp(-40) is below float64's rounding, so a stronger decay forgets no more.
_STRONGEST_DECAY = 40.0
# The decay over one block, in nats, whose exponential still fits a float64.
_BLOCK_DECAY = 640.0


def blocked_scan(
    q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Take q, k, a [B,T,H,K], v [B,T,H,V], b [B,T,H,1] and state [B,H,V,K]; return o and state."""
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


def relative_error(got: Tensor, want: Tensor) -> float:
    """The relative L2 error, or the absolute one where `want` is all zeros."""
    size = float(want.double().norm())
    return float((got.to(want.device, torch.float64) - want).norm()) / (size or 1.0)
