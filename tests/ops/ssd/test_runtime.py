"""What all of Mamba-2's functions share: views, other libraries, graphs, streams and threads."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

import sennit
from ops.ssd.cases import (
    OPERATIONS,
    SCAN,
    UPDATE,
    VARLEN,
    Case,
    assert_close,
    differentiate,
    every_operation,
    exact,
    run,
)
from support.checks import (
    LAYOUTS,
    assert_a_fork_gets_the_same_bits,
    assert_repeats_under_load,
    assert_same_bits,
    captured,
    converted,
    moved,
    named,
    only,
)

PACKED = Case(lengths=(70, 3, 150, 30), z=True)
# As many tokens, sequences and chunks.
REPACKED = replace(PACKED, lengths=(10, 100, 13, 130), seed=1)
TINY = Case(lengths=(5, 0, 9), P=8, N=16, z=True, dtype=torch.float32)

without_backward = pytest.mark.parametrize(
    "operation", list(OPERATIONS.values())[1:], ids=list(OPERATIONS)[1:]
)


def train(arguments, dout, dstates):
    """Unlike `run`, this touches no global setting, so threads may call it together."""
    return differentiate(SCAN.function, arguments, dout, dstates)


def tensors(arguments):
    return {name: x for name, x in arguments.items() if torch.is_tensor(x)}


@without_backward
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_views_act_as_if_contiguous(layout, operation, route):
    arguments = operation.make(Case(lengths=(66, 9), z=True), route.device)
    for name, x in tensors(arguments).items():
        view = layout(x) if x.is_floating_point() else x.repeat_interleave(2)[::2]
        arguments[name] = view.resolve_neg() if name in operation.written else view
    operation.check(arguments)


@every_operation
def test_the_same_call_gives_the_same_bits_and_leaves_its_inputs_alone(operation, route):
    first, second, untouched = (operation.make(PACKED, route.device) for _ in range(3))
    assert_same_bits(operation.run(first), operation.run(second))
    read = {
        name: x.nan_to_num() for name, x in tensors(first).items() if name not in operation.written
    }
    assert_same_bits(read, {name: untouched[name].nan_to_num() for name in read})


def test_training_gives_the_same_bits(route):
    call = PACKED.training(route.device)
    assert_same_bits(run(*call), run(*call))


def test_every_call_is_traced_under_its_name(route):
    with sennit.trace() as calls:
        run(*PACKED.training(route.device))
        for operation in OPERATIONS.values():
            operation.run(operation.make(PACKED, route.device))
    names = [operation.function.__name__ for operation in OPERATIONS.values()]
    assert [call.op for call in calls] == [names[0], f"{names[0]}_backward", *names]


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:sennit")
def test_the_backward_follows_the_route_of_its_forward(monkeypatch):
    arguments, dout, _ = PACKED.training("cuda")
    with sennit.trace() as calls:
        monkeypatch.setenv("SENNIT_ROUTE", "portable")
        out, _ = SCAN.function(**arguments | {"x": arguments["x"].requires_grad_()})
        monkeypatch.delenv("SENNIT_ROUTE")
        out.backward(dout)
    assert [call.route for call in calls] == ["portable", "portable"]


@without_backward
def test_the_other_functions_stay_outside_autograd(operation):
    arguments = operation.make(TINY)
    arguments["dt"] = arguments["dt"].clone().requires_grad_()
    assert not any(x.requires_grad for x in operation.run(arguments).values())


@pytest.mark.parametrize("operation", [VARLEN, UPDATE], ids=["varlen", "update"])
def test_autograd_sees_a_write_in_place(operation):
    arguments = operation.make(TINY)
    loss = (torch.ones((), requires_grad=True) * arguments[operation.written[0]]).sum()
    operation.run(arguments)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def assert_another_library_gets_the_same_bits(operation, arguments, want):
    __tracebackhide__ = True
    got = operation.call(arguments)
    assert {type(got[name]) for name in operation.returned} == {sennit.Tensor}
    assert_same_bits({name: torch.from_dlpack(x) for name, x in got.items()}, want)


@every_operation
def test_numpy_gets_the_bits_that_torch_gets(operation):
    arrays = converted(operation.make(TINY), torch.Tensor.numpy)
    assert_another_library_gets_the_same_bits(
        operation, arrays, operation.run(operation.make(TINY))
    )


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:sennit")
@every_operation
def test_cupy_gets_the_bits_that_torch_gets(operation):
    cupy = pytest.importorskip("cupy")
    arrays = converted(operation.make(TINY, "cuda"), cupy.from_dlpack)
    if "chunk_states" in arrays:
        arrays["last_chunk_indices"] = arrays["last_chunk_indices"].get()
    want = operation.run(operation.make(TINY, "cuda"))
    assert_another_library_gets_the_same_bits(operation, arrays, want)


@pytest.mark.large
@named(
    {
        "many heads": Case(batch=2, lengths=(200, 65, 130, 31), heads=80, groups=8, z=True),
        "few heads": Case(tokens=4096, heads=4, groups=1, rates=(1e-3, 1e-2)),
    }
)
def test_100_calls_under_load_give_the_same_bits(case, route):
    call = case.training(route.device)
    assert_repeats_under_load(lambda: train(*call))


@pytest.mark.gpu
def test_a_training_graph_follows_ids_changed_in_place(route):
    arguments, dout, dstates = PACKED.training(route.device)
    graph, got = captured(lambda: train(arguments, dout, dstates))
    arguments["seq_idx"].copy_(REPACKED.scan()["seq_idx"])
    graph.replay()
    assert_close(got, exact(arguments, dout, dstates))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["varlen", "cumsum", "chunk state", "varlen state"])
def test_a_graph_follows_chunks_changed_in_place(name, route):
    operation = OPERATIONS[name]
    arguments = operation.make(PACKED, route.device)
    graph, got = captured(lambda: operation.call(arguments))
    for argument, x in tensors(operation.make(REPACKED)).items():
        arguments[argument].copy_(x)
    graph.replay()
    assert_close(got, operation.exact(arguments))


@pytest.mark.gpu
def test_a_decode_graph_follows_slots_changed_in_place(route):
    arguments = Case(batch=3, tokens=1, rates=(0.3, 0.6)).update(route.device)
    pool, indices = arguments["state"].repeat(2, 1, 1, 1), torch.arange(3, device=route.device)
    paged = arguments | {"state": pool, "state_batch_indices": indices}
    graph, out = captured(lambda: sennit.selective_state_update(**paged))
    indices.copy_(torch.tensor([5, 0, 3]))
    want = UPDATE.exact(arguments | {"state": pool[indices]})
    graph.replay()
    assert_close({"out": out, "state": pool[indices]}, want)


@pytest.mark.gpu
def test_work_goes_on_the_current_stream(route):
    """dt arrives late on a side stream, so a kernel on any other stream would read zeros."""

    def everything(delay):
        training = PACKED.training(route.device)
        calls = {name: op.make(PACKED, route.device) for name, op in OPERATIONS.items()}
        every = [training[0], *calls.values()]
        steps = [arguments["dt"] for arguments in every]
        for arguments in every:
            arguments["dt"] = torch.zeros_like(arguments["dt"])
        torch.cuda.synchronize()
        torch.cuda._sleep(delay)
        for arguments, dt in zip(every, steps, strict=True):
            arguments["dt"].copy_(dt)
        results = [train(*training), *(op.call(calls[name]) for name, op in OPERATIONS.items())]
        torch.cuda.synchronize()
        return results

    usual = everything(0)
    with torch.cuda.stream(torch.cuda.Stream()):
        for got, want in zip(everything(50_000_000), usual, strict=True):
            assert_same_bits(got, want)


def test_two_threads_do_not_disturb_each_other(route):
    calls = [case.training(route.device) for case in (PACKED, REPACKED)] * 2
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(lambda call: train(*call), calls))
    for got, call in zip(together, calls, strict=True):
        assert_same_bits(got, train(*call))


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_forked_worker_runs_after_its_parent_did():
    arguments = PACKED.scan()
    assert_a_fork_gets_the_same_bits(lambda: run(arguments))


@pytest.mark.gpu
def test_tensors_on_a_second_gpu_run_there(route):
    if torch.cuda.device_count() < 2:
        pytest.skip("one GPU")
    arguments, dout, dstates = PACKED.training("cuda:1")
    assert_close(run(arguments, dout, dstates), exact(arguments, dout, dstates))
    assert torch.cuda.current_device() == 0
    with pytest.raises(ValueError, match="initial_states"):
        run(arguments | moved(only(arguments, "initial_states"), "cuda:0"))
