"""A call gives the same bits again, on any thread, in a fork, on a side stream and in a graph."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import sennit
from support.checks import (
    assert_repeats_under_load,
    assert_same_bits,
    captured,
    moved,
    only,
)
from support.records import each_example


@each_example()
def test_the_same_call_gives_the_same_bits_and_leaves_its_inputs_alone(example, route):
    def read(call):
        tensors = {name: x for name, x in call.tensors.items() if name not in call.written}
        tensors |= {f"d{name}": d for name, d in call.incoming.items() if d is not None}
        return {name: x.nan_to_num() for name, x in tensors.items()}

    first, second, untouched = (example(route.device) for _ in range(3))
    got = first.run_poisoned()
    assert_same_bits(got, second.run())
    assert_same_bits(read(first), read(untouched))


@pytest.mark.gpu
@each_example()
def test_100_calls_under_load_give_the_same_bits(example, route):
    call = example(route.device)
    assert_repeats_under_load(lambda: call.to(route.device).run())


@each_example()
def test_two_threads_do_not_disturb_each_other(example, route):
    calls = [example(route.device, seed=seed) for seed in range(2)]
    copies = [call.to(route.device) for call in calls * 3]
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(lambda call: call.run(), copies))
    for got, want in zip(together, [call.run() for call in calls] * 3, strict=True):
        assert_same_bits(got, want)


@pytest.mark.filterwarnings("ignore:.*fork.*")
@each_example()
def test_a_forked_worker_runs_after_its_parent_did(example):
    """Torch refuses a backward in a fork of a process that has run one on a GPU."""
    call, want = example().without_gradients(), example().without_gradients().run()
    fork = multiprocessing.get_context("fork")
    child = fork.Process(target=lambda: assert_same_bits(call.run(), want))
    child.start()
    child.join(60)
    exit_code = child.exitcode
    child.kill()
    assert exit_code == 0


@pytest.mark.gpu
@each_example()
def test_work_goes_on_the_current_stream(example, route):
    """The inputs arrive late on a side stream, so a kernel on any other would read the old ones."""
    call, arriving = example(route.device, seed=1), example(route.device)
    want = example(route.device).run()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        call.run()  # a stream's first allocations may wait for the device
        torch.cuda._sleep(50_000_000)
        call.load(arriving)
        got = call.run()
    torch.cuda.synchronize()
    assert_same_bits(got, want)


@pytest.mark.gpu
@each_example()
def test_a_graph_follows_values_offsets_and_slots_changed_in_place(example, route):
    call = example(route.device)
    graph, got = captured(call.run)
    for seed in (1, 2):
        other = example(route.device, seed=seed)
        call.load(other)
        graph.replay()
        assert_same_bits(got, other.run())


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:sennit")
@each_example(lambda call: call.wrt)
def test_the_backward_follows_the_route_of_its_forward(example, monkeypatch):
    call = example("cuda")
    call.tensors[call.trained[0]].requires_grad_()
    with sennit.trace() as calls:
        monkeypatch.setenv("SENNIT_ROUTE", "portable")
        out, *_ = call.outputs().values()
        monkeypatch.delenv("SENNIT_ROUTE")
        out.sum().backward()
    assert [each.route for each in calls] == ["portable", "portable"]


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each_example()
def test_tensors_on_a_second_gpu_run_there(example, route):
    call = example("cuda:1")
    want = call.exact()
    call.assert_close(call.run(), want)
    assert torch.cuda.current_device() == 0
    name = list(call.tensors)[1]
    with pytest.raises(ValueError, match=name):
        call.changed(**moved(only(call.arguments, name), "cuda:0")).forward()
