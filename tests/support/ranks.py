"""Groups of processes on this machine's loopback, which start once and then run many tests."""

import atexit
import functools
import gc
import inspect
import multiprocessing
import os
import pickle
import tempfile
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist

TIMEOUT = 240
# A server imports these once, and the ranks on the CPU are its forks.
PRELOADED = [
    "pytest",
    "sennit.distributed",
    "torch.distributed.fsdp",
    "torch.distributed.tensor",
    "transformers.models.auto.modeling_auto",
    *(
        f"transformers.models.{name}.modeling_{name}"
        for name in ("kimi_linear", "llama", "nemotron_h", "qwen3_5")
    ),
]


class Setup(NamedTuple):
    backend: str
    size: int
    device: str

    def __str__(self):
        return f"{self.backend}-{self.size}-{self.device}"


TWO, FOUR = Setup("gloo", 2, "cpu"), Setup("gloo", 4, "cpu")
NCCL, SHARED_CARD = Setup("nccl", 1, "cuda"), Setup("gloo", 2, "cuda")
ALL = (TWO, FOUR, NCCL, SHARED_CARD)


def on_ranks(*setups):
    """Runs a test on every rank of each setup. Its first parameter receives the device."""

    def decorate(body):
        @functools.wraps(body)
        def test(setup, **parameters):
            if setup not in _running:
                _running[setup] = _Group(setup)
            failures = _running[setup].run(test, parameters)
            if _running[setup].broken:
                _running.pop(setup).stop()
            if failures:
                pytest.fail("\n".join(failures), pytrace=False)

        first, *rest = inspect.signature(body).parameters.values()
        test.__signature__ = inspect.Signature([first.replace(name="setup"), *rest])
        cases = [
            pytest.param(s, id=str(s), marks=[pytest.mark.gpu] * (s.device == "cuda"))
            for s in setups
        ]
        return pytest.mark.parametrize("setup", cases)(test)

    return decorate


def _spawner(device):
    multiprocessing.set_forkserver_preload(PRELOADED)
    return multiprocessing.get_context("forkserver" if device == "cpu" else "spawn")


def in_a_new_process(function, *arguments, device="cpu"):
    """The result of a function in a process that has made no call of sennit yet."""
    with _spawner(device).Pool(1) as pool:
        return pickle.loads(pool.apply_async(_pickled, (function, arguments)).get(TIMEOUT))


def _pickled(function, arguments):
    """By value, where a pipe would share each tensor's memory."""
    torch.set_num_threads(1)
    return pickle.dumps(function(*arguments))


class _Group:
    def __init__(self, setup):
        spawner = _spawner(setup.device)
        self.folder, self.pipes, self.processes = tempfile.TemporaryDirectory(), [], []
        self.broken = False
        for rank in range(setup.size):
            ours, theirs = spawner.Pipe()
            arguments = (setup, rank, self.folder.name, theirs)
            self.processes.append(spawner.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()

    def run(self, test, parameters):
        """Returns the failures. After the first it waits little, since the others may be stuck."""
        for pipe in self.pipes:
            pipe.send((test, parameters))
        busy, failures = {pipe: rank for rank, pipe in enumerate(self.pipes)}, []
        while busy and (ready := wait(busy, 2 if failures else TIMEOUT)):
            for pipe in ready:
                rank = busy.pop(pipe)
                try:
                    failure = pipe.recv()
                except (EOFError, ConnectionError):
                    failure, self.broken = "the process ended", True
                if failure:
                    failures.append(f"rank {rank}: {failure}")
        self.broken |= bool(busy)
        return failures + [f"rank {rank} did not finish" for rank in busy.values()]

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join(TIMEOUT)
        self.folder.cleanup()


_running = {}


@atexit.register
def _stop_all():
    while _running:
        _running.popitem()[1].stop()


def _serve(setup, rank, folder, pipe):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", SENNIT_NUM_THREADS="1")
    torch.set_num_threads(1)
    gc.freeze()  # a collection would copy every page that a fork shares
    dist.init_process_group(
        setup.backend, f"file://{folder}/store", timedelta(seconds=TIMEOUT), setup.size, rank
    )
    while True:
        test, parameters = pipe.recv()
        try:
            torch.manual_seed(0)
            test.__wrapped__(setup.device, **parameters)
        except BaseException:
            pipe.send(traceback.format_exc())
        else:
            pipe.send(None)


def summed(x):
    """The sum over the ranks, in fp32."""
    total = x.detach().to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    dist.all_reduce(total)
    return total
