"""Torch's tensors whose values are not simply in their memory. The extension asks about them."""

from typing import Any

import torch
from torch import Tensor

_NO_DISPATCH: Any = torch._C._disabled_torch_dispatch_impl


def is_wrapper(x: Any) -> bool:
    """Whether only its own class can say what an operator does with it, as for a DTensor."""
    dispatch = getattr(type(x), "__torch_dispatch__", _NO_DISPATCH)
    return dispatch is not _NO_DISPATCH and not hasattr(x, "trigger_wait")


def in_plain_memory(name: str, x: Tensor, is_written: bool) -> Tensor:
    """A tensor with the same values that DLPack can describe, or else will refuse."""
    while hasattr(x, "trigger_wait"):  # the result of a collective, which may still be running
        x = x.trigger_wait()
    if is_wrapper(x):
        raise TypeError(
            f"{name} is a {type(x).__name__}, which wraps other tensors: expected a plain tensor"
        )
    if x.is_neg() or x._is_zerotensor():
        if is_written:
            kind = "a lazily negated view" if x.is_neg() else "a tensor of implicit zeros"
            raise ValueError(f"{name} is {kind}, which cannot be written")
        return x.resolve_neg() if x.is_neg() else torch.zeros_like(x)
    if x.is_meta or x.is_nested or not torch._C._has_storage(x) or not x.numel():
        return x
    if torch._is_functional_tensor(x) or not x.untyped_storage().data_ptr():
        raise ValueError(f"{name} has no memory: its storage was freed, or belongs to a transform")
    return x
