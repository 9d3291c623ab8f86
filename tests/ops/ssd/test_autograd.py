"""`mamba_chunk_scan_combined` inside a model: views, partial gradients, and cut sequences."""

import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import sennit
from ops.ssd.cases import INPUTS, PER_TOKEN, Case, assert_close, exact, rows, run
from support.checks import LAYOUTS, assert_same_bits, only

CASE = Case(batch=2, lengths=(66, 9), z=True, D="channel")
TINY = Case(tokens=9, P=8, N=8)
scan = sennit.mamba_chunk_scan_combined


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_views_act_as_if_contiguous(layout, route):
    arguments, dout, dstates = CASE.training(route.device)
    views = arguments | {name: layout(arguments[name]) for name in INPUTS}
    views["seq_idx"] = arguments["seq_idx"].repeat_interleave(2, 1)[:, ::2]
    assert_same_bits(run(views, layout(dout), layout(dstates)), run(arguments, dout, dstates))


@pytest.mark.parametrize("axis", [0, 1, 2], ids=["batch", "tokens", "heads"])
def test_expanded_inputs_act_as_if_contiguous(axis, route):
    arguments, dout, dstates = CASE.training(route.device)
    views = {
        name: x.narrow(min(axis, x.dim() - 1), 0, 1).expand_as(x)
        for name, x in only(arguments, *INPUTS, "seq_idx").items()
    }
    copies = {name: x.contiguous() for name, x in views.items()}
    assert_same_bits(run(arguments | views, dout, dstates), run(arguments | copies, dout, dstates))


def test_slices_of_one_projection_give_its_gradient(route):
    arguments, dout, _ = Case(batch=2, tokens=70, heads=8, z=True).training(route.device)
    want = run(arguments, dout)
    parts = [arguments[name].flatten(2) for name in PER_TOKEN]
    projection = torch.cat(parts, 2).requires_grad_()
    for name, part in zip(PER_TOKEN, projection.split([x.shape[2] for x in parts], 2), strict=True):
        arguments[name] = part.view_as(arguments[name])
    scan(**arguments)[0].backward(dout)
    joined = torch.cat([want[f"d{name}"].flatten(2) for name in PER_TOKEN], 2)
    assert_same_bits({"gradient": projection.grad}, {"gradient": joined})


def test_backward_of_a_sum_takes_its_expanded_gradient(route):
    arguments, dout, dstates = CASE.training(route.device)
    want = run(arguments, torch.ones_like(dout), torch.ones_like(dstates))
    leaves = {name: arguments[name].requires_grad_() for name in INPUTS}
    out, states = scan(**arguments)
    (out.sum() + states.sum()).backward()
    got = {f"d{name}": x.grad for name, x in leaves.items()}
    assert_same_bits(got, only(want, *got))


def test_inputs_and_incoming_gradients_are_left_alone(route):
    arguments, dout, dstates = CASE.training(route.device)
    tensors = only(arguments, *INPUTS, "seq_idx") | {"dout": dout, "dstates": dstates}
    before = {name: x.clone() for name, x in tensors.items()}
    run(arguments, dout, dstates)
    assert_same_bits(tensors, before)


def test_one_input_alone_gets_its_gradient(route):
    call = CASE.training(route.device)
    alone = {f"d{name}": run(*call, wrt=[name])[f"d{name}"] for name in INPUTS}
    assert_close(alone, only(exact(*call), *alone))


def test_only_the_final_states_are_used(route):
    arguments, _, dstates = Case(z=True).training(route.device)
    got = run(arguments, None, dstates)
    assert_close(got, exact(arguments, None, dstates))
    assert [name for name in ("dC", "dD", "dz") if got[name].any()] == []


@pytest.mark.parametrize("returned", [False, True], ids=["states not asked for", "states unused"])
def test_only_the_output_is_used(returned, route):
    arguments, dout, _ = CASE.training(route.device)
    arguments["return_final_states"] = returned
    assert_close(run(arguments, dout), exact(arguments, dout))


def test_a_retained_graph_gives_the_same_gradient_twice(route):
    arguments, dout, _ = CASE.training(route.device)
    dt = arguments["dt"].requires_grad_()
    out, _ = scan(**arguments)
    first, second = (torch.autograd.grad(out, dt, dout, retain_graph=True)[0] for _ in range(2))
    assert_same_bits({"ddt": second}, {"ddt": first})


@pytest.mark.parametrize("name", ["B", "seq_idx"])
def test_changing_an_input_before_the_backward_is_noticed(name):
    arguments, dout, _ = CASE.training()
    arguments["x"].requires_grad_()
    out, _ = scan(**arguments)
    arguments[name].mul_(2)
    with pytest.raises(RuntimeError, match="modified"):
        out.backward(dout)


def test_the_backward_keeps_no_hold_on_the_results(route):
    arguments, dout, dstates = CASE.training(route.device)
    want = run(arguments, dout, dstates)["dz"]
    z = arguments["z"].requires_grad_()
    out, states = scan(**arguments)
    loss, memory = (out * dout).sum() + (states * dstates).sum(), weakref.ref(out.untyped_storage())
    out.detach().fill_(torch.nan)
    del out
    assert memory() is None
    assert_same_bits({"dz": torch.autograd.grad(loss, z)[0]}, {"dz": want})


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_is_accurate_and_records_nothing(mode, route):
    want = exact(CASE.scan(route.device))
    with mode():
        arguments = CASE.scan(route.device)
        arguments["x"].requires_grad_()
        out, states = scan(**arguments)
    assert out.grad_fn is None
    assert_close({"out": out, "final_states": states}, want)


@pytest.mark.gpu
def test_no_grad_wastes_no_tape(route):
    arguments = Case(tokens=512, heads=4).scan(route.device)
    arguments["x"].requires_grad_()

    def held():
        before = torch.cuda.memory_allocated()
        results = scan(**arguments)
        return torch.cuda.memory_allocated() - before - sum(x.nbytes for x in results)

    assert held() > 0
    with torch.no_grad():
        assert held() <= 0


@pytest.mark.parametrize("cut", [0, 1, 64, 77, 199])
def test_cut_and_continue_equals_one_pass(cut, route):
    def in_two_calls(**arguments):
        head, states = scan(**rows(arguments, 0, cut))
        tail, states = scan(**rows(arguments, cut, None) | {"initial_states": states})
        return torch.cat([head, tail], 1), states

    call = Case(tokens=200).training(route.device)
    assert_close(run(*call, function=in_two_calls), exact(*call))


def test_a_second_derivative_fails_and_does_not_count_as_zero():
    arguments = TINY.scan()
    B = arguments["B"].requires_grad_()
    (dB,) = torch.autograd.grad(scan(**arguments)[0].sum(), B, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        (dB.square().sum() + B.sum()).backward()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_forward_mode_tangent_fails_and_is_not_dropped():
    arguments = TINY.scan()
    with forward_ad.dual_level():
        x = forward_ad.make_dual(arguments["x"], torch.ones_like(arguments["x"]))
        with pytest.raises(NotImplementedError, match="forward mode"):
            scan(**arguments | {"x": x})


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_the_tape(reentrant):
    arguments, dout, _ = TINY.training()
    want = run(arguments, dout)["dB"]
    B = arguments["B"].requires_grad_()
    with sennit.trace() as calls:
        out = checkpoint(lambda B: scan(**arguments | {"B": B})[0], B, use_reentrant=reentrant)
        out.backward(dout)
    forward = "mamba_chunk_scan_combined"
    assert [call.op for call in calls] == [forward, forward, f"{forward}_backward"]
    assert torch.equal(B.grad, want)


def test_autograd_refuses_to_mix_libraries():
    arguments = TINY.scan()
    arguments["x"].requires_grad_()
    with pytest.raises(TypeError, match="A has type ndarray"):
        scan(**arguments | {"A": arguments["A"].numpy()})
