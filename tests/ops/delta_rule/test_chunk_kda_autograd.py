"""Chunked KDA and GDN in a model: views, partial gradients, and sequences cut into pieces."""

import pytest
import torch

import sennit
from ops.delta_rule.cases import (
    INPUTS,
    PER_TOKEN,
    Case,
    assert_close,
    both_rules,
    chunked,
    exact,
    expected,
    recurrent,
    rows,
    run,
)
from support.checks import LAYOUTS, assert_same_bits, only

CASE = Case(batch=2, tokens=70, heads=2, group=2, regime="slow")
LONGER = Case(tokens=200, regime="slow")


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@both_rules(CASE)
def test_views_act_as_if_contiguous(case, layout, route):
    arguments, do, dstate = case.make(route.device)
    views = arguments | {name: layout(arguments[name]) for name in INPUTS}
    assert_same_bits(run(views, layout(do), layout(dstate)), run(arguments, do, dstate))
    # Decode sums in the order in which the state lies in memory, so its last bits may differ.
    decoded = run(views, function=recurrent)
    assert_close(decoded, only(expected(case), "o", "final_state"))


@pytest.mark.parametrize("axis", [0, 1, 2], ids=["batch", "tokens", "heads"])
@both_rules(CASE)
def test_expanded_inputs_act_as_if_contiguous(case, axis, route):
    arguments, do, dstate = case.make(route.device)
    views = {
        name: x.narrow(axis, 0, 1).expand_as(x)
        for name, x in only(arguments, *PER_TOKEN, "initial_state").items()
    }
    copies = {name: x.contiguous() for name, x in views.items()}
    assert_same_bits(run(arguments | views, do, dstate), run(arguments | copies, do, dstate))


def test_strided_offsets_act_as_if_contiguous(route):
    arguments, do, dstate = Case(lengths=(70, 20, 9)).make(route.device)
    strided = {"cu_seqlens": arguments["cu_seqlens"].repeat_interleave(2)[::2]}
    assert_same_bits(run(arguments | strided, do, dstate), run(arguments, do, dstate))


@both_rules(CASE)
def test_backward_of_a_sum_takes_its_expanded_gradient(case, route):
    arguments, do, dstate = case.make(route.device)
    want = run(arguments, torch.ones_like(do), torch.ones_like(dstate))
    leaves = {name: arguments[name].requires_grad_() for name in INPUTS}
    o, state = chunked(**arguments)
    (o.sum() + state.sum()).backward()
    got = {f"d{name}": x.grad for name, x in leaves.items()}
    assert_same_bits(got, only(want, *got))


def test_inputs_and_incoming_gradients_are_left_alone(route):
    arguments, do, dstate = CASE.make(route.device)
    tensors = only(arguments, *INPUTS) | {"do": do, "dstate": dstate}
    before = {name: x.clone() for name, x in tensors.items()}
    run(arguments, do, dstate)
    run(arguments, function=sennit.fused_recurrent_kda)
    assert_same_bits(tensors, before)


@pytest.mark.parametrize("name", INPUTS)
@both_rules(CASE)
def test_one_input_alone_gets_its_gradient(case, name, route):
    got = run(*case.make(route.device), wrt=[name])
    assert_close(got, only(expected(case), "o", "final_state", f"d{name}"))


@both_rules(CASE)
def test_only_the_final_state_is_used(case, route):
    arguments, _, dstate = case.make(route.device)
    got = run(arguments, None, dstate)
    assert_close(got, exact(arguments, None, dstate))
    assert not got["dq"].any()


@pytest.mark.parametrize("returned", [False, True], ids=["state not asked for", "state unused"])
@both_rules(CASE)
def test_only_the_output_is_used(case, returned, route):
    arguments, do, _ = case.make(route.device)
    arguments["output_final_state"] = returned
    assert_close(run(arguments, do), exact(arguments, do))


@both_rules(CASE)
def test_a_retained_graph_gives_the_same_gradient_twice(case, route):
    arguments, do, _ = case.make(route.device)
    g = arguments["g"].requires_grad_()
    o, _ = chunked(**arguments)
    first, second = (torch.autograd.grad(o, g, do, retain_graph=True)[0] for _ in range(2))
    assert_same_bits({"dg": second}, {"dg": first})


def test_changing_an_input_before_the_backward_is_noticed(route):
    arguments, do, _ = CASE.make(route.device)
    arguments["q"].requires_grad_()
    o, _ = sennit.chunk_kda(**arguments)
    arguments["k"].mul_(2)
    with pytest.raises(RuntimeError, match="modified"):
        o.backward(do)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_is_accurate_and_records_nothing(mode, route):
    with mode():
        arguments, _, _ = CASE.make(route.device)
        arguments["q"].requires_grad_()
        o, state = sennit.chunk_kda(**arguments)
    assert o.grad_fn is None
    assert_close({"o": o, "final_state": state}, only(expected(CASE), "o", "final_state"))


@pytest.mark.gpu
@both_rules(Case(tokens=512, heads=4))
def test_no_grad_wastes_no_tape(case, route):
    arguments, _, _ = case.make(route.device)
    arguments["q"].requires_grad_()

    def held_and_peak():
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        outputs = chunked(**arguments)
        before += sum(x.nbytes for x in outputs)
        return torch.cuda.memory_allocated() - before, torch.cuda.max_memory_allocated() - before

    _, training_peak = held_and_peak()
    with torch.no_grad():
        held, peak = held_and_peak()
    assert held <= 0
    assert peak < training_peak


@pytest.mark.parametrize("cut", [0, 1, 64, 77, 199])
@both_rules(LONGER)
def test_cut_and_continue_equals_one_pass(case, cut, route):
    def in_two_calls(**arguments):
        head, state = chunked(**rows(arguments, 0, cut))
        tail, state = chunked(**rows(arguments, cut, None) | {"initial_state": state})
        return torch.cat([head, tail], 1), state

    assert_close(run(*case.make(route.device), function=in_two_calls), expected(case))
