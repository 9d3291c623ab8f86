"""`batch_invariant` nests, holds in all threads, and follows a forward into its backward."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import sennit
from sennit._core.mode import is_invariant
from support.records import Example


def elsewhere(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_it_nests_holds_in_every_thread_and_ends_with_an_error():
    with contextlib.suppress(KeyError), sennit.batch_invariant():
        with sennit.batch_invariant():
            assert elsewhere(is_invariant)
        assert is_invariant()
        raise KeyError
    assert not is_invariant()
    assert not elsewhere(is_invariant)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("run", [lambda function: function(), elsewhere], ids=["here", "elsewhere"])
def test_a_recomputation_takes_its_forwards_mode(reentrant, run, device):
    seen = []

    def layer(x):
        seen.append(is_invariant())
        return sennit.sqrelu(x).sin()

    def forward():
        x = sennit.sqrelu(torch.ones(8, device=device, requires_grad=True))
        return checkpoint(layer, x, use_reentrant=reentrant).sum()

    with sennit.batch_invariant():
        inside = run(forward)
    inside.backward()
    outside = run(forward)
    with sennit.batch_invariant():
        outside.backward()
    assert seen == [True, True, False, False]


def test_the_compiler_makes_a_graph_for_each_mode():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    compiled = torch.compile(lambda x: sennit.sqrelu(x) + is_invariant(), backend=backend)
    for _ in range(2):
        assert compiled(torch.ones(1)) == 1
        with sennit.batch_invariant():
            assert compiled(torch.ones(1)) == 2
    assert len(graphs) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["chunk_gated_delta_rule", "chunk_kda"])
def test_a_scan_that_is_cut_for_its_tape_has_the_usual_gradients(name):
    call = Example(name, "dense")("cuda", tokens=1603)
    usual = call.run()
    with sennit.batch_invariant():
        got = call.run_poisoned()
    call.assert_close(got, usual)


@pytest.mark.parametrize("name", ["chunk_gated_delta_rule", "mamba_chunk_scan_combined"])
def test_a_backward_after_the_block_is_the_one_inside_it(name, route):
    call = Example(name, "packed")(route.device)
    call = call.changed(**({"allow_neg_eigval": True} if "beta" in call.arguments else {}))
    inputs = [call.tensors[each].requires_grad_() for each in call.trained]
    with sennit.batch_invariant():
        loss = next(iter(call.outputs().values())).float().square().sum()
        inside = torch.autograd.grad(loss, inputs, retain_graph=True)
    assert all(map(torch.equal, torch.autograd.grad(loss, inputs), inside))


def test_a_traced_scan_keeps_its_mode_for_the_backward_and_refuses_the_other():
    call = Example("mamba_chunk_scan_combined", "packed")()
    x = call.tensors["x"].requires_grad_()

    def scan(x):
        return call.changed(x=x).forward()

    with sennit.batch_invariant():
        compiled = torch.compile(scan, backend="aot_eager", fullgraph=True)(x)
        eager, recorded = scan(x), make_fx(scan)(x)
    assert torch.equal(compiled, eager)
    assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in (compiled, eager)))
    with pytest.raises(RuntimeError, match=r"runs outside sennit\.batch_invariant"):
        recorded(x)
