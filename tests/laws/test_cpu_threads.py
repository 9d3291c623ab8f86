"""The CPU route's thread count, which a process reads once."""

import os

import pytest
import torch

from support.checks import assert_same_bits
from support.ranks import in_a_new_process
from support.records import examples


def results(threads):
    os.environ["SENNIT_NUM_THREADS"] = threads
    runs = {example: example(tokens=600, dtype=torch.float32).run() for example in examples()}
    return {f"{example}: {name}": x for example, run in runs.items() for name, x in run.items()}


def test_the_number_of_threads_changes_no_bit():
    assert_same_bits(in_a_new_process(results, "5"), in_a_new_process(results, "1"))


def test_a_bad_number_of_threads_is_refused():
    with pytest.raises(ValueError, match='SENNIT_NUM_THREADS is "0"'):
        in_a_new_process(results, "0")
