"""Small cases that together launch every kernel of the convolution and the norm.

`test_kda_sanitizer.py` says how to run them under compute-sanitizer. Both GPU routes have the same
kernels.
"""

import pytest
import torch

import sennit
from ops.layer.cases import conv, ids, norm
from support.checks import named

pytestmark = [pytest.mark.sanitizer, pytest.mark.untuned]


@named({"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32})
def test_training_stays_in_bounds(case, route):
    conv(1, 19, 24, dtype=case).check(route.device)
    conv(1, 19, 8, 2, dtype=case, seq_idx=ids(1, 17, 1) - 1).check(route.device)
    norm(3, 136, dtype=case).check(route.device)
    norm(3, 1048, dtype=case, z=None).check(route.device)


def test_wild_indices_stay_in_bounds(route):
    x, weight, pool = (torch.ones(shape).to(route.device) for shape in ((3, 9), (9, 4), (2, 9, 5)))
    lengths = torch.tensor([2**63 - 1, 0, -(2**63)]).to(route.device)
    slots = torch.tensor([2, 2**32, 1]).to(route.device)
    out = sennit.causal_conv1d_update(x, pool, weight, None, None, lengths, slots)
    assert out.cpu()[:, 0].tolist() == [0, 0, 4]
    assert (pool.cpu() == 1).all()
