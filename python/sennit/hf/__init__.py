"""Runs the sequence mixers of a transformers model on sennit's kernels."""

from ._patch import patch, unpatch

__all__ = ["patch", "unpatch"]
