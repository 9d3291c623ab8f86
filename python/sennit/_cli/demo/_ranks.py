"""The processes that share the training, when torchrun has started the demo."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import distributed, nn


@dataclass(frozen=True)
class Ranks:
    """This process among all. `joined` says whether they have a process group."""

    rank: int = 0
    size: int = 1
    joined: bool = False

    def replicate(self, model: nn.Module) -> nn.Module:
        """The model, with its gradients averaged over the ranks."""
        return nn.parallel.DistributedDataParallel(model) if self.joined else model


@contextlib.contextmanager
def join(device: str) -> Iterator[Ranks]:
    """Under torchrun, also gives each process a GPU of its own."""
    if not distributed.is_available() or not distributed.is_torchelastic_launched():
        yield Ranks()
        return
    if device == "cuda":
        processes, gpus = int(os.environ["LOCAL_WORLD_SIZE"]), torch.cuda.device_count()
        if processes > gpus:
            raise ValueError(f"torchrun started {processes} processes, but the GPUs number {gpus}")
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("nccl" if device == "cuda" else "gloo")
    try:
        yield Ranks(distributed.get_rank(), distributed.get_world_size(), joined=True)
    finally:
        distributed.destroy_process_group()
