"""A whole MLP."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def mlp(
    x: "Tensor",
    up_weight: "Tensor",
    down_weight: "Tensor",
    gate_weight: "Tensor | None" = None,
    activation: str = "silu",
) -> "Tensor":
    """down(activation(gate(x)) up(x)), or without a gate down(activation(up(x))), with autograd.

    It takes torch tensors. The backward keeps x and the first products, and not the activation.

    Args:
        x: [..., H].
        up_weight, gate_weight: [I, H], in x's dtype unless autocast is on.
        down_weight: [O, I].
        activation: "silu", or "relu2" for relu(x)^2.

    Returns:
        [..., O], in x's dtype or in autocast's.
    """
    from .feed_forward import checked_mlp

    return checked_mlp(x, up_weight, down_weight, gate_weight, activation)
