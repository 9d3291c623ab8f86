"""`batch_invariant` nests, holds in all threads, and follows a forward into its backward."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import sennit
from sennit._core.mode import is_invariant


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
