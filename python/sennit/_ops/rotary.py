"""The rotary embedding, under the signature of transformers."""

from .._core.op import declared
from .._core.signature import Signature
from .._core.tracing import records_gradients
from .._core.types import Array, Result

_rotary = declared(Signature("rotary"))


def apply_rotary_pos_emb(
    q: Array,
    k: Array,
    cos: Array,
    sin: Array,
    unsqueeze_dim: int = 1,
    *,
    q_weight: Array | None = None,
    k_weight: Array | None = None,
    eps: float = 1e-6,
    zero_centered: bool = False,
) -> Result:
    """Rotates the first R channels of each head, with autograd. Channel a pairs with b = a + R / 2.

        out_a = n_a cos_a - n_b sin_a        out_b = n_b cos_b + n_a sin_b

    Args:
        q, k: [B, H, T, D], each with its own H.
        cos, sin: [B or 1, T, R], where R is even and at most D. They have no gradients.
        unsqueeze_dim: The axis of the heads. With 2, q and k are [B, T, H, D].
        q_weight, k_weight: [D]. n is the RMS norm of a head with this weight, or else the head.
        eps: Added to the norms' mean squares.
        zero_centered: The norms scale by 1 + weight, which is added in fp32.

    Returns:
        The rotated q and k. Each has its input's shape and dtype, and with torch its order of axes
        in memory.
    """
    for name, angles in ("cos", cos), ("sin", sin):
        if getattr(angles, "requires_grad", False) and records_gradients(angles):
            raise NotImplementedError(f"apply_rotary_pos_emb has no gradient for {name}: detach it")
    return _rotary(q, k, q_weight, k_weight, cos, sin, unsqueeze_dim, eps, zero_centered)
