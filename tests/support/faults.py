"""Errors that a GPU raises after the call."""

import contextlib

import pytest

import sennit


@contextlib.contextmanager
def faults_raised():
    """Raises the first fault of the calls inside, and leaves none for later calls."""
    try:
        yield
    except BaseException:
        with contextlib.suppress(ValueError):
            sennit.synchronize()
        raise
    sennit.synchronize()


@contextlib.contextmanager
def refused(match):
    """The calls inside end in a ValueError: at once on the CPU, and afterwards on a GPU."""
    with pytest.raises(ValueError, match=match) as caught, faults_raised():
        yield caught
