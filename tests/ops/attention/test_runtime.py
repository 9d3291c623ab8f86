"""Repeatability, traces, other libraries, CUDA graphs, streams, threads and forked workers."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

import sennit
from ops.attention.cases import (
    CACHES,
    CacheCase,
    Case,
    assert_close,
    differentiate,
    exact,
    function_for,
    run,
)
from support.checks import (
    assert_a_fork_gets_the_same_bits,
    assert_same_bits,
    captured,
    converted,
    named,
    offsets,
    only,
)

PACKED = Case(lengths=(70, 0, 300, 9), causal=True, deterministic=True)

# In fp16, which every library has.
EACH_FUNCTION = {
    "dense": lambda device: Case(queries=20, dtype=torch.float16).make(device)[0],
    "packed": lambda device: Case(lengths=(5, 0, 9), dtype=torch.float16).make(device)[0],
    "cached": CacheCase(filled=(20, 3), page=16, dtype=torch.float16).make,
}


def test_the_same_call_gives_the_same_bits(route):
    call = PACKED.make(route.device)
    assert_same_bits(run(*call), run(*call))


def test_the_number_of_threads_changes_no_bit(tmp_path):
    case = Case(queries=600, heads=2, key_heads=1, sizes=(8, 8), dtype=torch.float32)
    arguments, do = case.make()
    np.save(tmp_path / "x.npy", [arguments["k"].numpy(), do[:, :, :1].numpy()])
    code = (
        "import sys, numpy, sennit; x, do = numpy.load(sys.argv[1]); "
        "layer = sennit.FlashAttention(8, 1, True); out = layer.forward(x, x, x); "
        "results = (out, *vars(layer.backward(x, x, x, out, do)).values()); "
        "sys.stdout.buffer.write(b''.join(numpy.asarray(r).tobytes() for r in results))"
    )
    one, three = (
        subprocess.check_output(
            [sys.executable, "-c", code, tmp_path / "x.npy"],
            env=os.environ | {"SENNIT_NUM_THREADS": threads},
        )
        for threads in "13"
    )
    assert len(one) == 4 * 600 * 8 * 4
    assert one == three


def test_a_trace_names_every_call():
    x = torch.ones(1, 2, 8)
    with sennit.trace() as calls:
        run(*Case(queries=3).make())
        run(*Case(lengths=(3,)).make())
        run(CacheCase().make())
        layer = sennit.FlashAttention(8, 1, False)
        layer.backward(x, x, x, layer.forward(x, x, x), x)
    assert [call.op for call in calls] == [
        "flash_attn_func",
        "flash_attn_func_backward",
        "flash_attn_varlen_func",
        "flash_attn_varlen_func_backward",
        "flash_attn_with_kvcache",
        "FlashAttention",
        "FlashAttention_backward",
    ]


@pytest.mark.gpu
def test_leaving_the_tuned_route_warns_and_the_backward_follows(monkeypatch):
    monkeypatch.delenv("SENNIT_ROUTE", raising=False)
    monkeypatch.setattr(sennit._core.trace, "_reasons_warned_of", set())
    with sennit.trace() as calls, pytest.warns(RuntimeWarning, match="flash_attn_func"):
        run(*Case(sizes=(24, 24)).make("cuda"))
    assert [call.route for call in calls] == ["portable", "portable"]


def assert_a_library_gets_the_bits_that_torch_gets(make, device, convert):
    want, arguments = run(make(device)), make(device)
    out = function_for(arguments)(**converted(arguments, convert))
    assert type(out) is sennit.Tensor
    got = {name: arguments[name].nan_to_num() for name in CACHES if name in arguments}
    assert_same_bits(got | {"out": torch.from_dlpack(out)}, only(want, "out", *got))


@named(EACH_FUNCTION)
def test_numpy_gets_the_bits_that_torch_gets(case):
    assert_a_library_gets_the_bits_that_torch_gets(case, "cpu", torch.Tensor.numpy)


@pytest.mark.gpu
@named(EACH_FUNCTION)
def test_cupy_gets_the_bits_that_torch_gets(case, route):
    cupy = pytest.importorskip("cupy")
    assert_a_library_gets_the_bits_that_torch_gets(case, route.device, cupy.from_dlpack)


def test_a_read_only_cache_is_read_but_never_written():
    arguments = converted(CacheCase(dtype=torch.float32).make(), torch.Tensor.numpy)
    arguments["v_cache"].flags.writeable = False
    with pytest.raises(ValueError, match="v_cache is read-only"):
        sennit.flash_attn_with_kvcache(**arguments)
    out = sennit.flash_attn_with_kvcache(**arguments | {"k": None, "v": None})
    assert np.isfinite(out).all()


@pytest.mark.gpu
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_training_graph_follows_offsets_changed_in_place(deterministic, route):
    arguments, do = replace(PACKED, deterministic=deterministic).make(route.device)
    graph, got = captured(lambda: differentiate(arguments, do))
    for queries, keys in [((1, 65, 65, 200), (9, 65, 300, 0)), ((0, 0, 100, 0), (0, 0, 100, 0))]:
        arguments["cu_seqlens_q"].copy_(offsets(queries))
        arguments["cu_seqlens_k"].copy_(offsets(keys))
        graph.replay()
        assert_close(got, exact(arguments, do))


@pytest.mark.gpu
def test_a_decode_graph_follows_lengths_changed_in_place(route):
    arguments = CacheCase(filled=(2000, 2000, 2000), indexed=True).make(route.device)
    graph, got = captured(lambda: differentiate(arguments))
    for filled in [(2001, 0, 700), (5, 1, 2001)]:
        arguments["cache_seqlens"].copy_(torch.tensor(filled))
        arguments["cache_batch_idx"].copy_(arguments["cache_batch_idx"].roll(1))
        want = exact(arguments)
        graph.replay()
        assert_close(got, want)


@pytest.mark.gpu
def test_work_goes_on_the_current_stream(route):
    """The inputs arrive late on a side stream, so a kernel on any other stream would read NaN."""
    calls = [PACKED.make(route.device), (CacheCase().make(route.device), None)]
    want = [differentiate(*call) for call in calls]
    late = [torch.full_like(arguments["q"], torch.nan) for arguments, _ in calls]
    torch.cuda.synchronize()
    got = []
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        for q, (arguments, do) in zip(late, calls, strict=True):
            got.append(differentiate(arguments | {"q": q.copy_(arguments["q"])}, do))
    torch.cuda.synchronize()
    assert_same_bits(got[0], want[0])
    assert_same_bits(got[1], want[1])


def test_two_threads_do_not_disturb_each_other(route):
    calls = [replace(PACKED, seed=seed).make(route.device) for seed in range(2)] * 2
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(lambda call: differentiate(*call), calls))
    for got, call in zip(together, calls, strict=True):
        assert_same_bits(got, differentiate(*call))


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_forked_worker_runs_after_its_parent_did():
    arguments, _ = PACKED.make()
    assert_a_fork_gets_the_same_bits(lambda: run(arguments))


@pytest.mark.gpu
def test_tensors_on_a_second_gpu_run_there(route):
    if torch.cuda.device_count() < 2:
        pytest.skip("one GPU")
    assert_close(run(*PACKED.make("cuda:1")), exact(*PACKED.make()))
    assert torch.cuda.current_device() == 0
