"""Context parallelism on torch.distributed: one batch's tokens, divided among the ranks."""

from ._context import Context

__all__ = ["Context"]
