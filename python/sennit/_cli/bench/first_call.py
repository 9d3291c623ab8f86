"""Times the first training call of this process. Arguments: an implementation and a device."""

import json
import sys
import time

import torch

from .sections import SECTIONS
from .workloads import Workload


def main(implementation: str, device: str) -> None:
    section = SECTIONS["startup"]
    (case,) = section.cases
    (who,) = (each for each in section.implementations if each.name == implementation)
    workload, call = Workload.make(case, device), who.build(case, device)
    synchronize = torch.get_device_module(device).synchronize
    # The first backward of any kind imports modules and starts threads, whoever's kernel it runs.
    x = torch.ones(1, device=device, requires_grad=True)
    torch.autograd.grad(x + x, x, x)
    synchronize()

    start = time.perf_counter()
    results = workload.train(call)
    synchronize()
    seconds = time.perf_counter() - start

    errors = workload.errors(results, workload.exact(gradients=True))
    print(json.dumps({"seconds": seconds, "errors": errors}))


if __name__ == "__main__":
    main(*sys.argv[1:])
