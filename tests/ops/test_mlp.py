"""`sennit.mlp` against its formula in float64."""

import pytest
import torch
from torch.nn.functional import linear, relu, silu

import sennit
from support.checks import assert_within

ACTIVATIONS = {"silu": silu, "relu2": lambda x: relu(x).square()}
LIMITS = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 1e-5}


def reference(x, up_weight, down_weight, gate_weight=None, activation="silu"):
    h = linear(x, up_weight)
    act = ACTIVATIONS[activation]
    return linear(act(h) if gate_weight is None else act(linear(x, gate_weight)) * h, down_weight)


def drawn(gated, dtype, device, inner=88):
    torch.manual_seed(0)
    shapes = {"x": (2, 37, 48), "up_weight": (inner, 48), "down_weight": (40, inner)}
    shapes |= {"gate_weight": (inner, 48)} if gated else {}
    return {name: (0.3 * torch.randn(s)).to(device, dtype) for name, s in shapes.items()}


def differentiated(function, inputs, activation):
    inputs = {name: x.detach().requires_grad_() for name, x in inputs.items()}
    out = function(**inputs, activation=activation)
    incoming = torch.arange(out.numel(), device=out.device).view_as(out) % 5 - 1.5
    gradients = torch.autograd.grad(out, list(inputs.values()), incoming.to(out.dtype))
    return {"out": out.detach()} | dict(zip(inputs, gradients, strict=True))


def assert_right(got, inputs, activation, dtype):
    want = differentiated(reference, {n: x.double() for n, x in inputs.items()}, activation)
    assert got["out"].dtype == dtype
    assert_within(got, want, dict.fromkeys(want, LIMITS[dtype]))


@pytest.mark.filterwarnings("ignore:sennit runs")
@pytest.mark.parametrize("dtype", LIMITS)
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("inner", [88, 13])
def test_results_and_gradients(dtype, activation, gated, inner, device):
    inputs = drawn(gated, dtype, device, inner)
    assert_right(differentiated(sennit.mlp, inputs, activation), inputs, activation, dtype)


def test_autocast_lowers_fp32_weights(device):
    inputs = {name: x.float() for name, x in drawn(True, torch.bfloat16, device).items()}
    got = differentiated(torch.autocast(device, torch.bfloat16)(sennit.mlp), inputs, "silu")
    assert_right(got, inputs, "silu", torch.bfloat16)


def test_it_compiles_into_one_graph(device):
    inputs = drawn(True, torch.bfloat16, device)
    compiled = torch.compile(sennit.mlp, backend="aot_eager", fullgraph=True)
    assert_right(differentiated(compiled, inputs, "silu"), inputs, "silu", torch.bfloat16)


def test_no_tokens_give_zero_gradients(device):
    inputs = drawn(True, torch.bfloat16, device)
    got = differentiated(sennit.mlp, inputs | {"x": inputs["x"][:, :0]}, "silu")
    assert got["out"].shape == (2, 0, 40)
    assert not any(x.any() for x in got.values())


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"activation": "gelu"}, ValueError, "activation is 'gelu'"),
        ({"x": [1.0]}, TypeError, "x is list"),
        ({"x": torch.ones(3, 47)}, ValueError, r"up_weight has shape \[88, 48\], and x \[3, 47\]"),
        ({"gate_weight": torch.ones(8, 48)}, ValueError, "gate_weight has shape"),
        ({"down_weight": torch.ones(88, 40)}, ValueError, "down_weight has shape"),
        ({"up_weight": torch.ones(88, 48).half()}, ValueError, "up_weight has dtype"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        sennit.mlp(**drawn(True, torch.float32, "cpu") | change)
