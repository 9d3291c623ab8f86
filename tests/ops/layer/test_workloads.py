"""The benchmark's convolution and norm agree with its own references."""

from dataclasses import replace

import torch

from sennit._cli.bench import layer
from sennit._cli.bench.workloads import Workload
from support.checks import named


@named(
    {
        "conv": layer.Conv("conv", 1, 20, 2, (3, 17), group_size=8, sliced=True),
        "gate first": layer.Norm("norm", 2, 20, 2, sliced=True),
        "gate last": layer.Norm("norm", 2, 20, 1, before_gate=True),
    }
)
def test_the_benchmark_checks_what_it_calls(case):
    workload = Workload.make(replace(case, dtype=torch.float32), "cpu")
    results = workload.train(layer.SENNIT.build(case, "cpu"))
    assert max(workload.errors(results, workload.exact(gradients=True)).values()) < 1e-5
