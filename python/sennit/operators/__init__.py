"""Registers every operation under `torch.ops.sennit`.

The public functions import this module when torch first traces them. Import it yourself before
you load a program that `torch.export` saved.
"""

from .._core import library as _registered  # noqa: F401

__all__: list[str] = []
