"""The `route` and `device` fixtures, and the markers that narrow them."""

import fcntl
import functools
from typing import NamedTuple

import pytest
import torch

import sennit

pytest.register_assert_rewrite("laws", "ops", "support")

MARKERS = {
    "gpu": "needs a GPU",
    "large": "needs a GPU and gigabytes of its memory; with alone=True, most of an 80 GB card",
    "peers": "compares with another library's kernels, and is skipped without it or a GPU",
    "sanitizer": "tiny GPU cases that together reach every kernel, for compute-sanitizer",
    "untuned": "the hopper route has no kernel of its own for this",
}


class Route(NamedTuple):
    name: str
    device: str
    calls: list  # the trace so far


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    torch.set_num_threads(1)  # the reference's operations are too small to share out


def needs_gpu(node):
    return any(node.get_closest_marker(name) for name in ("gpu", "large", "peers", "sanitizer"))


@functools.cache
def has_hopper():
    return torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc):
    """Routes vary fastest, so that a case's routes run in a row and share its reference."""
    if "route" in metafunc.fixturenames:
        names = [] if needs_gpu(metafunc.definition) else ["cpu"]
        names += ["portable"]
        names += [] if metafunc.definition.get_closest_marker("untuned") else ["hopper"]
        metafunc.parametrize("route", names, indirect=True)


def pytest_runtest_setup(item):
    if needs_gpu(item) and not torch.cuda.is_available():
        pytest.skip("no GPU")


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """For promises that hold before a route is chosen."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    return request.param


@pytest.fixture
def route(request, monkeypatch):
    """Runs the test on each route, and fails it unless its calls really took that route."""
    name = request.param
    if name != "cpu" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    if name == "hopper" and not has_hopper():
        pytest.skip("no Hopper GPU")
    monkeypatch.delenv("SENNIT_ROUTE", raising=False)
    if name == "portable":
        monkeypatch.setenv("SENNIT_ROUTE", name)

    with sennit.trace() as calls:
        yield Route(name, "cpu" if name == "cpu" else "cuda", calls)

    strays = {(call.op, call.route, call.reason) for call in calls if call.route != name}
    assert not strays, f"calls left the {name} route: {strays}"
    assert calls or not request.node.stash.get(PASSED, False), "the test reached no route"


PASSED = pytest.StashKey[bool]()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    result = yield
    item.stash[PASSED] = True
    return result


@pytest.fixture(autouse=True)
def _leave_no_fault():
    """A fault that a kernel reported fails its own test, and not the next."""
    yield
    sennit.synchronize()


@pytest.fixture(autouse=True)
def _share_gpu_memory(request, tmp_path_factory):
    """Keeps parallel workers within one card: large tests give their memory back, and take turns
    with those that need it all."""
    marker = request.node.get_closest_marker("large")
    if marker is None:
        yield
        return
    with (tmp_path_factory.getbasetemp().parent / "gpu-memory.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if marker.kwargs.get("alone") else fcntl.LOCK_SH)
        yield
        torch.cuda.empty_cache()
