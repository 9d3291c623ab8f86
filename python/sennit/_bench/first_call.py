"""Times the first training call of this process. Arguments: an implementation and a case."""

import json
import sys
import time

import torch

from .implementations import IMPLEMENTATIONS
from .sections import ROWS
from .workloads import Workload


def main(implementation: str, row: str) -> None:
    case, build = ROWS[row], IMPLEMENTATIONS[implementation].chunk
    assert build is not None
    workload, call = Workload.make(case, "cuda"), build(case, "cuda")
    # The first backward of any kind imports modules and starts threads, whoever's kernel it runs.
    x = torch.ones(1, device="cuda", requires_grad=True)
    torch.autograd.grad(x + x, x, x)
    torch.cuda.synchronize()

    start = time.perf_counter()
    results = workload.train(call)
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start

    errors = workload.errors(results, workload.exact(gradients=True))
    print(json.dumps({"seconds": seconds, "errors": errors}))


if __name__ == "__main__":
    main(*sys.argv[1:])
