"""Every random call ends in a correct result or a clear error, and writes only where it may.

The guards watch the arguments. compute-sanitizer can watch the results and the scratch as well.
"""

import warnings
from random import Random

import pytest

from laws import trial
from support.records import records

TRIALS = [trial.valid, trial.misshapen, trial.valid, trial.wild_indices, trial.valid]


def assert_holds(name, seeds, device, monkeypatch):
    failures = []
    for seed in seeds:
        random, check = Random(f"{name} {seed}"), TRIALS[seed % len(TRIALS)]
        monkeypatch.setenv("SENNIT_ROUTE", "portable" if device == "cuda" and seed % 3 == 0 else "")
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                check(records()[name].draw(random), random, device)
        except Exception as error:
            failures.append(f"seed {seed}, {check.__name__}: {type(error).__name__}: {error}")
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)


@pytest.mark.parametrize("name", records())
def test_random_calls_on_the_cpu(name, monkeypatch):
    assert_holds(name, range(10), "cpu", monkeypatch)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "first"),
    [(name, first) for name, each in records().items() for first in range(0, each.gpu_draws, 30)],
)
def test_random_calls_on_a_gpu(name, first, monkeypatch):
    assert_holds(name, range(first, first + 30), "cuda", monkeypatch)
