"""Inputs like a real model's, and scores as in a run that diverges."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from ops.attention.cases import HALVES, LIMITS, CacheCase, Case, assert_close, exact, run
from support.checks import assert_within, only, with_gradients


def heavy_tails(q, k, v, do):
    """Student's t with four degrees of freedom."""
    generator = torch.Generator().manual_seed(0)
    for x in (q, k, v, do):
        x *= torch.randn(4, *x.shape, generator=generator).square().mean(0).rsqrt().to(x.device)


def sink(q, k, v, do):
    """Every query gives the first key a score of about 9, and its value is small."""
    q[..., 0], k[..., 0] = 4, 0
    k[:, 0] *= 0.1
    k[:, 0, :, 0] = 9 * q.shape[-1] ** 0.5 / 4
    v[:, 0] *= 0.1


def outlier_channels(q, k, v, do):
    """A few channels of q and k have a large mean."""
    q[..., :2] += 4
    k[..., :2] += 20


REGIMES = [heavy_tails, sink, outlier_channels]
RESULTS = ("out", "dq", "dk", "dv")


def errors_beside_torchs(regime, case, device):
    """For a causal case, each result's relative error: ours, and that of torch's attention."""
    arguments, do = case.make(device)
    regime(*(arguments[name] for name in "qkv"), do)

    def torchs(q, k, v, **_):
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        out = scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True)
        return (out.transpose(1, 2),)

    both = run(arguments, do), with_gradients(torchs, arguments, {"out": do}, "qkv")
    want = exact(arguments, do)
    return {n: [float((x[n] - want[n]).norm() / want[n].norm()) for x in both] for n in RESULTS}


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("regime", REGIMES, ids=lambda regime: regime.__name__)
def test_a_models_inputs_are_about_as_accurate_as_in_torch(regime, dtype, route):
    case = Case(queries=400, causal=True, dtype=dtype)
    for name, (ours, torchs) in errors_beside_torchs(regime, case, route.device).items():
        assert ours <= max(LIMITS[dtype], 2 * torchs if name in ("dq", "dk") else 0), name


@pytest.mark.parametrize("spread", [2e7, 1e9, 1e30])
@pytest.mark.parametrize(
    "shape",
    [{"queries": 300}, {"queries": 40, "keys": 2100, "causal": False}, {"sizes": (256, 256)}],
    ids=["causal", "many keys", "wide"],
)
def test_huge_scores_pick_their_key(shape, spread, route):
    """dq and dk are 0 but for rounding."""
    case = Case(**{"causal": True, "sizes": (128, 128)} | shape, spread=spread)
    arguments, do = case.make(route.device)
    got, want = run(arguments, do), exact(arguments, do)
    limits = {"out": LIMITS[case.dtype], "dv": LIMITS[case.dtype]}
    assert_within(only(got, *limits), only(want, *limits), limits)
    assert all(x.isfinite().all() for x in got.values())


def test_huge_scores_pick_their_key_in_a_cache(route):
    arguments = CacheCase(filled=(900, 3), spread=1e9).make(route.device)
    want = exact(arguments)
    assert_close(only(run(arguments), "out"), only(want, "out"))
