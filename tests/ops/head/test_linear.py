"""The head without logits, against float64."""

from dataclasses import replace

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import sennit
from ops.head import reference
from sennit._blocks import head_chunks
from support.calls import Call
from support.checks import DTYPES, assert_same_bits, captured, named, only, require_memory
from support.draws import normal
from support.faults import refused

pytestmark = pytest.mark.filterwarnings("ignore:sennit runs")

LIMITS = {torch.bfloat16: 6e-3, torch.float16: 1e-3, torch.float32: 1e-5, torch.float64: 1e-5}
FIELDS = "log_probs", "entropy", "is_top1", "mean_logits", "log_sum_sq_probs"
ALL = "input", "linear_weight", "linear_bias"


def exact_loss(input, linear_weight, target, linear_bias, softcap=None, shift=False, **options):
    logits = torch.nn.functional.linear(input, linear_weight, linear_bias)
    logits = logits if softcap is None else softcap * (logits / softcap).tanh()
    if shift:
        logits, target = logits[..., :-1, :], target[..., 1:]
    return reference.cross_entropy(logits, target, **options)


def exact_log_probs(input, linear_weight, target, linear_bias, outputs=FIELDS[:1], **options):
    logits = torch.nn.functional.linear(input, linear_weight, linear_bias)
    results = zip(FIELDS, reference.statistics(logits, target, -100, **options), strict=True)
    return tuple(x if name in outputs else None for name, x in results)


def loss(leading=(2, 35), classes=203, width=48, dtype=torch.float32, device="cpu", **options):
    draw, generator = normal(device, torch.float32), torch.Generator().manual_seed(0)
    target = torch.randint(classes, leading, generator=generator).to(device)
    target.view(-1)[3::5] = -100
    floats = draw(*leading, width), draw(classes, width) / width**0.5, draw(classes) / 2
    arguments = {name: x.to(dtype) for name, x in zip(ALL, floats, strict=True)}
    arguments |= {"target": target} | options
    per_token = options.get("reduction") == "none"
    shape = (*leading[:-1], leading[-1] - options.get("shift", 0)) if per_token else ()
    incoming, limits = {"loss": 0.3 + draw(*shape)}, dict.fromkeys(LIMITS, LIMITS[dtype])
    return Call(sennit.linear_cross_entropy, exact_loss, arguments, incoming, limits, dtype, ALL)


def log_probs(*used, **options):
    call, draw = loss(outputs=FIELDS, **options), normal("cpu", torch.float32, 1)
    incoming = dict.fromkeys(FIELDS) | {name: draw(*call.tensors["target"].shape) for name in used}
    functions = {"function": sennit.linear_log_probs, "reference": exact_log_probs}
    return replace(call, **functions, incoming=incoming, limits=call.limits | {"is_top1": 0})


def frozen(call):
    return replace(call, wrt=("input",))


CASES = {
    "mean": loss,
    "sum": lambda **size: loss(reduction="sum", label_smoothing=0.1, softcap=3.0, **size),
    "per token": lambda **size: loss(reduction="none", shift=True, linear_bias=None, **size),
    "frozen": lambda **size: frozen(loss(shift=True, **size)),
    "only the weight": lambda **size: replace(loss(**size), wrt=("linear_weight",)),
    "frozen log_probs": lambda **size: frozen(log_probs("log_probs", temperature=0.7, **size)),
    "entropy alone": lambda **size: frozen(log_probs("entropy", **size)),
    "both": lambda **size: log_probs("log_probs", "entropy", softcap=3.0, temperature=2, **size),
}


@pytest.fixture(params=[None, 24, 2], ids=["one chunk", "three chunks", "many chunks"])
def _each_chunking(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(head_chunks, "_chunk_rows", lambda *_: request.param)


@pytest.mark.usefixtures("_each_chunking")
@named(CASES)
def test_losses_and_gradients_are_exact(case, device):
    case().check(device)


@pytest.mark.usefixtures("_each_chunking")
@pytest.mark.parametrize("reduction", ["sum", "none"])
@named(DTYPES)
def test_every_dtype_is_exact(case, reduction, device):
    call = loss(dtype=case, reduction=reduction)
    got = call.to(device).run_poisoned()
    call.assert_close(got, call.exact())
    assert [x.dtype for x in got.values()] == [torch.float32, case, case, case]


@pytest.mark.parametrize("classes", [21, 203], ids=["few classes", "eight do not divide them"])
@named(CASES)
def test_bf16_is_exact_with_such_classes(case, classes, device):
    case(classes=classes, dtype=torch.bfloat16).check(device)


@pytest.mark.parametrize("deviation", [4, 8, 16])
@pytest.mark.parametrize("confident", [False, True], ids=["random targets", "likeliest targets"])
@named(only(CASES, "mean", "per token", "both"))
def test_large_logits_cost_no_accuracy(case, confident, deviation, device):
    """Rounded to bf16, they would put the gradients 7e-3 to 5e-2 off."""
    call = case(classes=3000, width=52 if confident else 64, dtype=torch.bfloat16)
    x, weight = call.tensors["input"], call.tensors["linear_weight"].mul_(deviation)
    if confident:
        call = call.changed(target=(x.float() @ weight.float().T).argmax(-1))
    call.changed(softcap=50.0 if "softcap" in call.arguments else None).check(device)


@pytest.mark.sanitizer
@pytest.mark.parametrize("width", [13, 64])
def test_large_logits_stay_in_bounds(width, device):
    call = loss((5,), 1003, width, torch.bfloat16)
    call.tensors["linear_weight"].mul_(4)
    call.check(device)


@named({"no tokens": (2, 0), "one token without dimensions": (), "three dimensions": (2, 3, 4)})
def test_any_leading_shape_works(case, device):
    loss(case, reduction="sum").check(device)


def test_fp16_gradients_take_the_loss_scale_before_they_are_rounded(device):
    call = loss((8,), 30_000, 16, torch.float16, reduction="sum")
    call.tensors["linear_bias"][1:] -= 20
    call = replace(call.changed(target=torch.zeros(8).long()), incoming={"loss": torch.tensor(2e4)})
    got, want = call.to(device).run(), call.exact()
    assert torch.allclose(got["dlinear_bias"].cpu().double(), want["dlinear_bias"], 5e-2, 0)


@named({"mean": 3, "frozen": 2, "frozen log_probs": 2, "only the weight": 2, "per token": 4})
def test_no_more_products_run_than_are_needed(case, request, monkeypatch):
    products, mm, addmm = [], torch.mm, torch.addmm
    monkeypatch.setattr(torch, "mm", lambda *a, **k: products.append(mm(*a, **k)))
    monkeypatch.setattr(torch, "addmm", lambda *a, **k: products.append(addmm(*a, **k)))
    call = CASES[request.node.callspec.id]()
    call.run()
    assert len(products) == case
    for name in call.trained:
        call.tensors[name].requires_grad_()
    with torch.no_grad():
        call.forward()
    assert len(products) == case + 1


@named(only(CASES, "mean", "per token", "frozen log_probs"))
def test_a_second_backward_takes_another_upstream_gradient(case, device):
    call = case().to(device)
    want, leaves = call.exact(), [call.tensors[name].requires_grad_() for name in call.trained]
    out, d_out = next(iter(call.outputs().values())), next(iter(call.incoming.values()))
    runs = {k: torch.autograd.grad(out, leaves, k * d_out, retain_graph=True) for k in (2, -3)}
    for factor, found in runs.items():
        got = {f"d{name}": d / factor for name, d in zip(call.trained, found, strict=True)}
        call.assert_close(got, only(want, *got))


@named(only(CASES, "mean", "both"))
def test_a_second_derivative_fails(case):
    call = case()
    x = call.tensors["input"].requires_grad_()
    (dx,) = torch.autograd.grad(next(iter(call.outputs().values())).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="has no second derivative"):
        (dx.square().sum() + x.sum()).backward()


@named(only(CASES, "mean", "sum", "frozen log_probs", "both"))
def test_an_ignored_token_may_hold_nan(case, device):
    call = case().to(device)
    want, ignored = call.run(), call.tensors["target"] == -100
    call.tensors["input"][ignored] = torch.nan
    for d in call.incoming.values():
        if d is not None and d.ndim:
            d[ignored] = torch.nan
    assert_same_bits(call.run(), want)


def test_the_mean_of_no_token_is_nan_with_gradients_of_zero(device):
    got = loss().changed(target=torch.full((2, 35), -100)).to(device).run()
    assert got.pop("loss").isnan()
    assert not any(d.any() for d in got.values())


def test_only_the_outputs_asked_for_are_given():
    call = log_probs().changed(outputs=("is_top1", "entropy"))
    call.tensors["input"].requires_grad_()
    got = {name: (x.dtype, x.requires_grad) for name, x in call.outputs().items()}
    assert got == {"entropy": (torch.float32, True), "is_top1": (torch.bool, False)}


@pytest.mark.usefixtures("_each_chunking")
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_autocast_lowers_the_products_and_keeps_fp32_gradients(reduction, device):
    call = replace(loss(reduction=reduction), limits={torch.float32: 6e-3}).to(device)
    want = call.exact()
    with torch.autocast(device, torch.bfloat16):
        got = call.run_poisoned()
    call.assert_close(got, want)
    assert not torch.equal(got["loss"], call.forward())
    assert not torch.equal(got["dlinear_weight"], got["dlinear_weight"].bfloat16().float())


@named(only(CASES, "mean", "per token", "frozen log_probs", "both"))
def test_few_classes_compile(case):
    torch.compiler.reset()
    call = case(classes=21, dtype=torch.bfloat16)
    function = torch.compile(call.function, backend="aot_eager", fullgraph=True)
    replace(call, function=function).check("cpu")


@named(only(CASES, "mean", "per token", "frozen log_probs", "both"))
def test_one_compiled_graph_serves_every_length(case, device):
    torch.compiler.reset()
    backend = "aot_eager" if device == "cpu" else "inductor"
    function = torch.compile(case().function, backend=backend, fullgraph=True, dynamic=True)
    for tokens, stance in (35, "default"), (51, "fail_on_recompile"):
        with torch.compiler.set_stance(stance), torch._dynamo.config.patch(specialize_float=True):
            replace(case(leading=(2, tokens)), function=function).check(device)


def test_checkpoints_and_dispatch_modes_change_no_bit():
    call = loss()
    again = replace(call, function=lambda **a: checkpoint(call.function, **a, use_reentrant=False))
    want = call.run()
    assert_same_bits(again.run(), want)
    with FlopCounterMode(display=False):
        assert_same_bits(call.run(), want)


def test_the_transforms_of_torch_func_are_refused():
    call = loss()
    with pytest.raises(NotImplementedError, match=r"transforms of torch\.func"):
        torch.func.grad(lambda x: call.changed(input=x).forward())(call.tensors["input"])


def test_a_target_that_is_no_class_is_refused(device):
    call = loss().to(device)
    call.tensors["target"][1, 1] = 203
    with refused("target holds 203: expected a class from 0 to 202"):
        call.forward()


@named(
    {
        "width": ({"linear_weight": torch.ones(203, 8)}, ValueError, "linear_weight has shape"),
        "bias": ({"linear_bias": torch.ones(1)}, ValueError, "linear_bias has shape"),
        "dtype": ({"input": torch.ones(2, 35, 48).half()}, ValueError, "linear_weight has dtype"),
        "list": ({"target": [1]}, TypeError, "target is list"),
        "target": ({"target": torch.ones(70).long()}, ValueError, "target has shape"),
        "probabilities": ({"target": torch.ones(2, 35)}, NotImplementedError, "target has dtype"),
        "temperature": ({"temperature": 0.0}, ValueError, "temperature is 0"),
        "softcap": ({"softcap": -1.0}, ValueError, "softcap is -1"),
        "outputs": ({"outputs": "entropy"}, ValueError, "outputs is 'entropy'"),
    }
)
def test_a_bad_call_is_refused(case):
    with pytest.raises(case[1], match=case[2]):
        log_probs().changed(**case[0]).forward()


@pytest.mark.gpu
def test_a_graph_captures_a_step():
    call = loss(dtype=torch.bfloat16, device="cuda")
    graph, got = captured(call.run)
    call.tensors["input"].neg_()
    graph.replay()
    assert_same_bits(got, call.run())


@pytest.mark.gpu
@pytest.mark.large(alone=True)
def test_a_large_head_fits_in_three_and_a_half_gigabytes():
    require_memory(12)
    call = loss((16_384,), 248_320, 2048, torch.bfloat16, "cuda", linear_bias=None)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert all(x.isfinite().all() for x in only(call.run(), "loss", "dinput").values())
    assert torch.cuda.max_memory_allocated() - before < 3.5e9
