"""Registers every operation under `torch.ops.sennit`.

The public functions do this when torch first traces them. Import this module yourself before you
load a program that `torch.export` saved.
"""

from ._blocks import head_node as _head_node  # noqa: F401
from ._core import library as _library  # noqa: F401

__all__: list[str] = []
