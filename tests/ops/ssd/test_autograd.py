"""`mamba_chunk_scan_combined` inside a model: its slices, its tape, and cut sequences."""

import weakref

import pytest
import torch

import sennit
from ops.ssd.cases import PER_TOKEN, Case, assert_close, exact, rows, run
from support.checks import assert_same_bits

CASE = Case(batch=2, lengths=(66, 9), z=True, D="channel")
scan = sennit.mamba_chunk_scan_combined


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
