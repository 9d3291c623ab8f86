"""The convolution and the norm under autograd, graphs, load and other libraries, and at scale."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

import sennit
from ops.layer.cases import assert_close, conv, ids, norm, normal
from sennit._cli.bench import layer
from sennit._cli.bench.workloads import Workload
from support.checks import (
    assert_a_fork_gets_the_same_bits,
    assert_repeats_under_load,
    assert_same_bits,
    captured,
    converted,
    named,
    only,
    require_memory,
)

both = named({"conv": conv, "norm": norm})


@both
def test_each_gradient_can_be_asked_for_alone(case, route):
    call = case().to(route.device)
    want = call.run()
    for name in call.wrt:
        got = replace(call, wrt=(name,)).run()
        assert_same_bits(got, only(want, *call.incoming, f"d{name}"))


@both
def test_an_expanded_gradient_is_as_if_contiguous(case, route):
    call = case().to(route.device)
    ones = converted(call.incoming, lambda x: x.new_ones(()).expand_as(x))
    dense = converted(call.incoming, torch.ones_like)
    assert_same_bits(replace(call, incoming=ones).run(), replace(call, incoming=dense).run())


@named({"conv": partial(conv, seq_idx=None), "norm": norm})
def test_a_second_derivative_is_refused(case):
    call = case()
    x = call.arguments["x"].requires_grad_()
    (dx,) = torch.autograd.grad(call.forward().sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        dx.sum().backward()


def test_every_pass_is_traced(route):
    with sennit.trace() as calls:
        conv().to(route.device).run()
        norm().to(route.device).run()
        draw = normal(route.device, torch.float32)
        sennit.causal_conv1d_update(draw(2, 8), draw(2, 8, 4), draw(8, 4))
    passes = [op + end for op in ("causal_conv1d_fn", "rmsnorm_fn") for end in ("", "_backward")]
    assert [call.op for call in calls] == [*passes, "causal_conv1d_update"]


def test_numpy_arrays_are_taken():
    for call in conv(dtype=torch.float32, seq_idx=None), norm(dtype=torch.float32):
        got = call.changed(**converted(call.arguments, torch.Tensor.numpy)).forward()
        assert np.array_equal(np.from_dlpack(got), call.forward().numpy())


@both
def test_a_fork_gets_the_same_bits(case):
    call = case()
    assert_a_fork_gets_the_same_bits(replace(call, incoming=dict.fromkeys(call.incoming)).run)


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


@pytest.mark.gpu
@both
def test_tensors_on_two_devices_are_refused(case):
    with pytest.raises(ValueError, match="weight is on cpu"):
        case().to("cuda").changed(weight=case().arguments["weight"]).forward()


@pytest.mark.gpu
def test_a_graph_follows_its_inputs(route):
    calls = conv(1, seq_idx=ids(30, 40)).to("cuda"), norm().to("cuda")
    graph, results = captured(lambda: [call.run() for call in calls])
    calls[0].arguments["seq_idx"].copy_(ids(5, 50, 15))
    calls[1].arguments["z"].neg_()
    graph.replay()
    for call, got in zip(calls, results, strict=True):
        assert_same_bits(got, call.run())


MODELS = {
    "conv": partial(conv, 2, 2050, 5376),
    "packed conv": partial(conv, 1, 4100, 6144, seq_idx=ids(1300, 1, 2799)),
    "norm of heads": partial(norm, 2050, 32, 128, bias=None),
    "norm of groups": partial(norm, 2050, 8192, group_size=1024, norm_before_gate=False),
    "norm of rows": partial(norm, 2050, 5120, norm_before_gate=False),
}


@pytest.mark.large
@pytest.mark.untuned
@named(MODELS)
def test_real_sizes_are_exact_and_repeat_under_load(case, route):
    call = case(device="cuda").to("cuda")
    call.check("cuda")
    assert_repeats_under_load(call.run)


@pytest.mark.gpu
@pytest.mark.untuned
def test_more_rows_than_a_grid_has(route):
    call = conv(66000, 2, 8).to("cuda")
    call.check("cuda")
    arguments = only(call.arguments, "x", "weight", "bias", "activation")
    state = call.arguments["initial_states"].clone()
    got = {"out": sennit.causal_conv1d_update(conv_state=state, **arguments), "final_states": state}
    assert_close(got, only(call.exact(), *got))


@pytest.mark.large(alone=True)
@pytest.mark.untuned
@both
def test_more_than_2_31_elements(case, route):
    require_memory(40)
    rows, tail = 2**18 + 64, 40
    if case is conv:
        call, axis, names = conv(1, rows, 8192, device="cuda", seq_idx=None), 2, ("out", "dx")
    else:
        call, axis, names = norm(rows, 8192, device="cuda"), 0, ("out", "dx", "dz")

    def last(tensors, count):
        return converted(tensors, lambda x: x.narrow(axis, -count, count) if rows in x.shape else x)

    got = last(only(call.run(), *names), tail)
    end = replace(call, arguments=last(call.arguments, 64), incoming=last(call.incoming, 64))
    assert_close(got, {name: end.exact()[name].narrow(axis, -tail, tail) for name in names})
