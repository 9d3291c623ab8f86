"""Repeatability, CUDA graphs, streams, threads and forked workers."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from ops.delta_rule.cases import (
    INPUTS,
    Case,
    assert_close,
    both_rules,
    chunked,
    differentiate,
    exact,
    expected,
    gdn,
    recurrent,
    run,
)
from support.checks import (
    assert_a_fork_gets_the_same_bits,
    assert_repeats_under_load,
    assert_same_bits,
    captured,
    moved,
    named,
    offsets,
)

PACKED = Case(lengths=(70, 0, 130, 9), heads=2, group=2)


def train(arguments, do, dstate):
    """Unlike `run`, this touches no global setting, so threads may call it together."""
    return differentiate(chunked, arguments, do, dstate)


@both_rules(PACKED)
def test_the_same_call_gives_the_same_bits(case, route):
    call = case.make(route.device)
    assert_same_bits(run(*call), run(*call))


@pytest.mark.large
@named(
    {
        "many pairs": Case(lengths=(200, 0, 65, 130, 31), heads=16, group=2, regime="mixed paths"),
        "few pairs": Case(tokens=2048, heads=2, regime="slow"),
        "GDN, many pairs": gdn(lengths=(200, 0, 65, 130, 31), heads=16),
        "GDN, few pairs": gdn(tokens=2048, heads=1, regime="slow"),
    }
)
def test_100_calls_under_load_give_the_same_bits(case, route):
    call = case.make(route.device)
    assert_repeats_under_load(lambda: train(*call))


@pytest.mark.gpu
@both_rules(PACKED)
def test_a_training_graph_follows_offsets_changed_in_place(case, route):
    arguments, do, dstate = case.make(route.device)
    graph, got = captured(lambda: train(arguments, do, dstate))
    for lengths in [(1, 65, 65, 65), (0, 0, 100, 0)]:
        arguments["cu_seqlens"].copy_(offsets(lengths))
        graph.replay()
        assert_close(got, exact(arguments, do, dstate))


@pytest.mark.gpu
@both_rules(Case(batch=3, tokens=1))
def test_a_decode_graph_follows_slots_changed_in_place(case, route):
    arguments, _, _ = case.make(route.device)
    states = arguments["initial_state"]
    pool, indices = torch.cat([states, states]), torch.arange(3, device=route.device)
    paged = arguments | {"initial_state": pool, "ssm_state_indices": indices}
    graph, (o, _) = captured(lambda: recurrent(**paged))
    indices.copy_(torch.tensor([5, 0, 3]))
    want = exact(arguments | {"initial_state": pool[indices]})
    graph.replay()
    assert_close({"o": o, "final_state": pool[indices]}, want)


@pytest.mark.gpu
@both_rules(PACKED)
def test_work_goes_on_the_current_stream(case, route):
    """The inputs arrive late on a side stream, so a kernel on any other stream would read NaN."""
    arguments, do, dstate = case.make(route.device)
    want = train(arguments, do, dstate), differentiate(recurrent, arguments)
    late = {name: torch.full_like(arguments[name], torch.nan) for name in INPUTS}
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        for name, x in late.items():
            x.copy_(arguments[name])
        got = train(arguments | late, do, dstate), differentiate(recurrent, arguments | late)
    torch.cuda.synchronize()
    assert_same_bits(got[0], want[0])
    assert_same_bits(got[1], want[1])


@both_rules(PACKED)
def test_two_threads_do_not_disturb_each_other(case, route):
    calls = [replace(case, seed=seed).make(route.device) for seed in range(2)] * 3
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(lambda call: train(*call), calls))
    for got, call in zip(together, calls, strict=True):
        assert_same_bits(got, train(*call))


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_forked_worker_runs_after_its_parent_did():
    arguments, _, _ = PACKED.make()
    assert_a_fork_gets_the_same_bits(lambda: run(arguments))


@pytest.mark.gpu
def test_tensors_on_a_second_gpu_run_there(route):
    if torch.cuda.device_count() < 2:
        pytest.skip("one GPU")
    arguments, do, dstate = PACKED.make("cuda:1")
    assert_close(run(arguments, do, dstate), expected(PACKED))
    assert torch.cuda.current_device() == 0
    with pytest.raises(ValueError, match="initial_state"):
        run(arguments | moved({"initial_state": arguments["initial_state"]}, "cuda:0"))
