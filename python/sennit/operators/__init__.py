"""Registers every operation under `torch.ops.sennit`.

The public functions import this module when torch first traces them. Import it yourself before
you load a program that `torch.export` saved.
"""

from . import _attention, _delta_rule, _layer, _ssd, _ssd_chunks  # noqa: F401

__all__: list[str] = []
