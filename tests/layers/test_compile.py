"""A hybrid of `sennit.layers` under torch.compile, and in CUDA graphs."""

import collections
import copy

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters

from support.checks import assert_same_bits, assert_within, offsets
from support.hybrid import Hybrid, step, tokens
from support.tracing import WHOLE_GRAPHS, needs_whole_graphs

pytestmark = pytest.mark.filterwarnings("error:a compiled graph has too little room")


@pytest.fixture(autouse=True)
def _forget_graphs():
    torch.compiler.reset()


def assert_close(got, want, device):
    """Inductor fuses the steps between our calls, and so rounds less often."""
    assert_within(got, want, collections.defaultdict(lambda: 2e-4 if device == "cpu" else 6e-2))


@pytest.mark.skipif(WHOLE_GRAPHS, reason="the next test asks for more")
def test_inductor_trains_around_graph_breaks(device):
    model, x = Hybrid(device), tokens(2, 40, device)
    compiled = torch.compile(model, dynamic=False)
    assert_close(step(compiled, model, x), step(model, model, x), device)


@needs_whole_graphs
def test_inductor_trains_packed_batches_of_any_length_with_one_graph(device):
    model = Hybrid(device)
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for lengths, stance in [([70, 3, 7], "default"), ([1, 130, 0, 60, 15], "fail_on_recompile")]:
        x, cu_seqlens = tokens(2, sum(lengths) // 2, device), offsets(lengths).to(device)
        with torch.compiler.set_stance(stance):
            got = step(compiled, model, x, cu_seqlens)
        assert_close(got, step(model, model, x, cu_seqlens), device)


@needs_whole_graphs
def test_a_second_length_is_the_last_to_compile(device):
    model, counter = Hybrid(device), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    for length in (40, 131, 300):
        x = tokens(2, length, device)
        assert_close(step(compiled, model, x), step(model, model, x), device)
    assert counter.frame_count == 2


@needs_whole_graphs
@torch.no_grad()
def test_compiled_decoding_updates_the_caches(device):
    model, x = Hybrid(device), tokens(2, 24, device)
    counter = CompileCounterWithBackend("aot_eager" if device == "cpu" else "inductor")
    compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=False)
    caches = model.new_caches(2, 24)
    pieces = [compiled(piece.clone(), None, caches) for piece in x.split([20, 1, 1, 1, 1], dim=1)]
    assert_close({"out": torch.cat(pieces, dim=1)}, {"out": model(x)}, device)
    assert counter.frame_count == 2


@pytest.mark.gpu
@needs_whole_graphs
def test_inductor_replays_training_as_cuda_graphs():
    model = Hybrid("cuda")
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    counters.clear()
    for _ in range(4):
        x = tokens(2, 200, "cuda")
        torch.compiler.cudagraph_mark_step_begin()
        assert_close(step(compiled, model, x), step(model, model, x), "cuda")
    assert not counters["inductor"]["cudagraph_skips"]


def captured(work, undo):
    """A graph of `work`, after a warm-up on a side stream as torch asks."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        work()
    torch.cuda.current_stream().wait_stream(side)
    undo()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        return graph, work()


@pytest.mark.gpu
def test_a_whole_training_step_replays_with_new_tokens_and_offsets(route):
    models = [Hybrid("cuda"), Hybrid("cuda")]
    optimizers = [torch.optim.AdamW(m.parameters(), 1e-2, capturable=True) for m in models]
    x, cu_seqlens = tokens(1, 300, "cuda"), offsets([100, 150, 50]).cuda()
    start = copy.deepcopy(models[0].state_dict())

    def train(which):
        optimizers[which].zero_grad()
        loss = models[which](x, cu_seqlens).float().square().mean()
        loss.backward()
        optimizers[which].step()
        return loss.detach()

    graph, loss = captured(lambda: train(0), lambda: train(1))
    for lengths in ([1, 64, 235], [299, 0, 1]):
        x.copy_(tokens(1, 300, "cuda"))
        cu_seqlens.copy_(offsets(lengths))
        graph.replay()
        assert torch.equal(loss, train(1))
    assert_same_bits(models[0].state_dict(), models[1].state_dict())
    assert not torch.equal(start["mixers.0.qkv_proj.weight"], models[0].mixers[0].qkv_proj.weight)


@pytest.mark.gpu
@torch.no_grad()
def test_a_decode_step_replays(route):
    model, x = Hybrid("cuda"), tokens(2, 12, "cuda")
    caches, token = model.new_caches(2, 12), x[:, :1].clone()
    graph, out = captured(lambda: model(token, None, caches), lambda: [c.reset() for c in caches])
    pieces = [model(x[:, :8], None, caches)]
    for t in range(8, 12):
        token.copy_(x[:, t : t + 1])
        graph.replay()
        pieces.append(out.clone())
    assert_close({"out": torch.cat(pieces, dim=1)}, {"out": model(x)}, "cuda")
