"""Runs a function of tensors once in Python, and from then on only the calls that it made.

A block of a layer spends most of its host time on views and on deciding what to call, and every
layer of a model decides alike. So the first run with some layouts is recorded as a program.
"""

import functools
from collections.abc import Hashable

import torch

from .. import _native
from . import graphs
from .program import Function, Outcome, Program, Tensors
from .recorder import Recorder

# A model needs about ten for each length.
_MOST_PROGRAMS = 256


def replayed(function: Function, tensors: Tensors, *settings: Hashable) -> Outcome:
    """`function(tensors, *settings)`, with autograd off.

    What it calls must follow from its settings, the tensors' layouts and the modes alone.
    """
    if (layouts := _native.layouts(tensors)) is None:
        return function(tensors, *settings)
    modes = torch._C._is_any_autocast_enabled(), torch._C._get_deterministic_algorithms()
    known = _programs(function, settings, layouts, _native.route_setting(), *modes)
    if known and known[0] is not None:
        return graphs.run(known[0], tensors)
    # A tensor that is given twice would not show which of the two a call reads.
    given = [id(x) for x in tensors if x is not None]
    if known or len(set(given)) < len(given):
        return function(tensors, *settings)
    recorder = Recorder(tensors)
    outcome = recorder.watch(function, tensors, *settings)
    known[:] = [recorder.program(*outcome)]
    return outcome


@functools.lru_cache(_MOST_PROGRAMS)
def _programs(*_key: Hashable) -> list[Program | None]:
    """Empty until a first run has ended. It then has None if that could not be recorded."""
    return []
