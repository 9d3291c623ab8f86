"""A process for the GPU's cases, so that a crash, a hang or a broken context costs one case."""

import multiprocessing
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import TypeVar

import torch

Result = TypeVar("Result")


class Worker:
    """Starts on its first job, and again after a job that it did not survive."""

    def __init__(self) -> None:
        self._running: tuple[BaseProcess, Connection] | None = None

    def run(self, job: Callable[[], Result], timeout: float) -> Result:
        """Raises `TimeoutError`, or `ChildProcessError` if the process dies."""
        process, connection = self._running = self._running or _start()
        connection.send(job)
        if not connection.poll(timeout):
            self.close()
            raise TimeoutError(f"no result within {timeout:g} s")
        result: Result
        try:
            result, usable = connection.recv()
        except (EOFError, ConnectionError):
            self.close()
            raise ChildProcessError(f"the process ended with status {process.exitcode}") from None
        if not usable:
            self.close()
        return result

    def close(self) -> None:
        if self._running is not None:
            process, connection = self._running
            self._running = None
            process.kill()
            process.join()
            connection.close()


def _start() -> tuple[BaseProcess, Connection]:
    # The server imports torch once, and never opens the GPU, so that it can fork.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs,))
    process.start()
    theirs.close()
    return process, ours


def _serve(connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles it, and ends this process
    while True:
        try:
            job = connection.recv()
        except EOFError:
            return
        connection.send((job(), _gpu_is_usable()))


def _gpu_is_usable() -> bool:
    """After a fault in a kernel, every call in its process fails."""
    try:
        if torch.cuda.is_available():
            torch.randn(1, device="cuda").item()  # a failed graph capture breaks the generator
    except RuntimeError:
        return False
    return True
