"""What an operation hands to the laws.

A module under `tests/ops` sets `RECORDS = {name of the public function: Record(...)}`, and every
test in `tests/laws` then runs on it. `ops/layer/test_norm.py` is a whole example.
"""

import functools
import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

import pytest
import torch

import ops
from support.calls import Call


@dataclass(frozen=True)
class Size:
    """What a law asks of a form. Another seed changes every value, and no shape or option."""

    tokens: int
    head: int  # a head size; on a GPU, one that the tuned kernels take
    dtype: torch.dtype = torch.bfloat16
    seed: int = 0

    @property
    def lengths(self):
        """Four packed sequences, some of them empty."""
        third = self.tokens // 3
        first = [(third, 0, self.tokens - third - 9), (1, third, third), (0, 0, self.tokens)]
        return (*first[self.seed % 3], self.tokens - sum(first[self.seed % 3]))

    def slots(self, count):
        """Distinct slots in a pool of `count + 2`."""
        return (torch.arange(count, 0, -1) + 2 * self.seed) % (count + 2)


class Record(NamedTuple):
    draw: Callable[[Random], Call]  # a valid call with any sizes, dtypes and options
    forms: dict[str, Callable[[Size], Call]]  # together they reach each of its operators
    gpu_draws: int = 150  # a multiple of 30


class Example(NamedTuple):
    """One form of one function. Each call of it makes new tensors."""

    name: str
    form: str

    def __call__(self, device="cpu", **size):
        usual = {"tokens": 70, "head": 16} if device == "cpu" else {"tokens": 200, "head": 128}
        return records()[self.name].forms[self.form](Size(**usual | size)).to(device)

    def __str__(self):
        return f"{self.name}, {self.form}"


@functools.cache
def records():
    modules = pkgutil.walk_packages(ops.__path__, "ops.")
    tables = (getattr(importlib.import_module(each.name), "RECORDS", {}) for each in modules)
    return {name: record for table in tables for name, record in table.items()}


@functools.cache
def _samples():
    every = (Example(name, form) for name, record in records().items() for form in record.forms)
    return {example: example() for example in every}


def examples(where=lambda call: True):
    return [example for example, call in _samples().items() if where(call)]


def each_example(where=lambda call: True):
    """Parametrizes `example` over the forms whose call satisfies `where`."""
    return pytest.mark.parametrize("example", examples(where), ids=str)
