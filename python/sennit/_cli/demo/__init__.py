"""Train a small byte-level language model of `sennit.layers`, then sample from it."""

from ._command import add_arguments, main

__all__ = ["add_arguments", "main"]
