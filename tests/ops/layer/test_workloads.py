"""The benchmark's small operations agree with its own references."""

from dataclasses import replace

import torch

from sennit._cli.bench import layer, rowwise
from sennit._cli.bench.workloads import Workload
from support.checks import named


@named(
    {
        "conv": layer.Conv("conv", 1, 20, 2, (3, 17), group_size=8, sliced=True),
        "gate first": layer.Norm("norm", 2, 20, 2, sliced=True),
        "gate last": layer.Norm("norm", 2, 20, 1, before_gate=True),
        "stream": rowwise.StreamNorm("norm", 2, 20, 1),
        **{
            name: rowwise.Activation(name, 2, 20, 2, function=name)
            for name in ("swiglu", "sigmoidglu", "sqrelu")
        },
        "rotation": rowwise.Rotation("rotary", 2, 20, 4, key_heads=2, width=32),
    }
)
def test_the_benchmark_checks_what_it_calls(case):
    case = replace(case, dtype=torch.float32)
    workload = Workload.make(case, "cpu")
    ours = layer.SENNIT if isinstance(case, layer.Conv | layer.Norm) else rowwise.SENNIT
    results = workload.train(ours.build(case, "cpu"))
    assert max(workload.errors(results, workload.exact(gradients=True)).values()) < 1e-5
