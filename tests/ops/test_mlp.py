"""`sennit.mlp` against its formula in float64."""

import pytest
import torch
from torch.nn.functional import linear, relu, silu

import sennit
from sennit._blocks import tuned_mlp
from sennit._blocks.feed_forward import feed_forward
from sennit._blocks.linear import Linear
from support.checks import assert_repeats_under_load, assert_within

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


@pytest.fixture
def tuned(route, monkeypatch):
    """Small calls take the products that end in the activation, on the one route that has them."""
    monkeypatch.setattr(tuned_mlp, "_LEAST_ELEMENTS", 1)
    yield route
    assert ("mlp" in {call.op for call in route.calls}) == (route.name == "hopper")


@pytest.mark.sanitizer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_tuned_products(dtype, activation, tuned):
    inputs = drawn(activation == "silu", dtype, "cuda", 328)
    assert_right(differentiated(sennit.mlp, inputs, activation), inputs, activation, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("dropout", [0.0, 1.0])
@pytest.mark.parametrize("ranks", [(8, 8, 8), (0, 72, 0), (4, 12, 16), (0, 0, 8), (16, 8)], ids=str)
def test_the_tuned_products_take_adapters(ranks, dropout, tuned):
    x, up, down, gate = drawn(True, torch.bfloat16, "cuda", 328).values()
    weights, activation = [gate, up, down][-len(ranks) :], "silu" if len(ranks) == 3 else "relu2"
    inputs = {"x": x}
    for i, (weight, rank) in enumerate(zip(weights, ranks, strict=True)):
        shapes = {f"a{i}": (rank, weight.shape[1]), f"b{i}": (len(weight), rank)} if rank else {}
        inputs |= {name: (0.3 * torch.randn(s)).cuda() for name, s in shapes.items()}

    def ours(x, activation, **adapters):
        *first, last = (
            Linear(
                w, None, adapters.get(f"a{i}"), adapters.get(f"b{i}"), 0.7, dropout * bool(ranks[i])
            )
            for i, w in enumerate(weights)
        )
        return feed_forward(x, first, last, activation)

    def merged(x, activation, **adapters):
        *first, last = (
            w.double()
            + (0.7 * (1 - dropout) * adapters[f"b{i}"] @ adapters[f"a{i}"] if ranks[i] else 0)
            for i, w in enumerate(weights)
        )
        return reference(x, first.pop(), last, *first, activation=activation)

    want = differentiated(merged, {name: x.double() for name, x in inputs.items()}, activation)
    assert_within(differentiated(ours, inputs, activation), want, dict.fromkeys(want, 1e-2))


@pytest.mark.large
def test_real_sizes_are_exact_and_repeat_under_load(route):
    shapes = {"x": (2100, 2560), "up_weight": (9216, 2560), "down_weight": (2560, 9216)}
    shapes["gate_weight"] = shapes["up_weight"]
    inputs = {n: (0.1 * torch.randn(s, device="cuda")).bfloat16() for n, s in shapes.items()}
    assert_right(differentiated(sennit.mlp, inputs, "silu"), inputs, "silu", torch.bfloat16)
    assert_repeats_under_load(lambda: differentiated(sennit.mlp, inputs, "silu"))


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
