"""The CPU route's thread count, which a process reads once."""

import multiprocessing
import os

import pytest
import torch

from support.checks import assert_same_bits, run_python
from support.records import examples


def results(threads):
    os.environ["SENNIT_NUM_THREADS"] = threads
    calls = {example: example(tokens=600, dtype=torch.float32) for example in examples()}
    return {
        f"{example}: {name}": x.numpy()
        for example, call in calls.items()
        for name, x in call.run().items()
    }


def compare_one_thread_with_five():
    """Runs in a process that has made no call yet, so each of its forks reads the count anew."""
    torch.set_num_threads(1)
    examples()
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        runs = pool.map_async(results, "15", chunksize=1).get(240)
    assert_same_bits(*({name: torch.from_numpy(x) for name, x in run.items()} for run in runs))


def test_the_number_of_threads_changes_no_bit():
    code = "import laws.test_cpu_threads as law; law.compare_one_thread_with_five()"
    run_python(code, CUDA_VISIBLE_DEVICES="")


def test_a_bad_number_of_threads_is_refused():
    code = (
        "import numpy, sennit; x = numpy.ones((1, 1, 1, 8), 'f'); sennit.flash_attn_func(x, x, x)"
    )
    with pytest.raises(AssertionError, match='ValueError: SENNIT_NUM_THREADS is "0"'):
        run_python(code, SENNIT_NUM_THREADS="0")
