"""The check of tensors that meet in a product."""

from typing import Any

from torch import Tensor

from .plain import product_dtype


def check_operands(**operands: Any) -> None:
    """They are floats on the first one's device, and have its dtype once autocast has acted."""
    first, x = next(iter(operands.items()))
    for name, tensor in operands.items():
        if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
            kind = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
            raise TypeError(f"{name} is {kind}: expected a torch tensor of floats")
        if tensor.device != x.device:
            raise ValueError(f"{name} is on {tensor.device}, but {first} is on {x.device}")
        if product_dtype(tensor) != product_dtype(x):
            raise ValueError(f"{name} has dtype {tensor.dtype}, but {first} has {x.dtype}")
