"""The benchmark checks before it times, survives its peers, and reports what it measured."""

import contextlib
import json
import os
import time
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import sennit
from cli.commands import bench
from ops.delta_rule.cases import LIMITS, assert_close, exact
from sennit._cli.bench import (
    attention,
    functions,
    kda,
    measure,
    model,
    reference,
    runner,
    ssd,
    timing,
    training,
)
from sennit._cli.bench.results import Measurement, Results
from sennit._cli.bench.sections import PEERS, SECTIONS
from sennit._cli.bench.worker import Worker
from sennit._cli.bench.workloads import Workload

TINY = kda.Scan("tiny", batch=1, tokens=70, heads=4, dtype=torch.float32)


@pytest.fixture
def path(tmp_path, monkeypatch):
    """Where results go. The CPU section is made tiny."""
    monkeypatch.setitem(SECTIONS, "cpu", replace(SECTIONS["cpu"], cases=[TINY]))
    return tmp_path / "results.json"


def stand_in_for_the_peer(monkeypatch, **changes):
    peer = replace(kda.TRANSFORMERS, **{"module": "json"} | changes)
    section = replace(SECTIONS["cpu"], implementations=(kda.SENNIT, peer))
    monkeypatch.setitem(PEERS, peer.name, peer)
    monkeypatch.setitem(SECTIONS, "cpu", section)


def test_a_run_prints_markdown_and_writes_json(path, monkeypatch, capsys):
    stand_in_for_the_peer(monkeypatch, module="a_package_that_is_absent")
    assert bench("--sections", "cpu", "--json", path) == 0
    (ours,) = json.loads(path.read_text())["measurements"]
    assert (ours["implementation"], ours["routes"]) == ("sennit", ["cpu"])
    assert ours["errors"].keys() == LIMITS.keys()
    printed = capsys.readouterr().out
    assert "- transformers: absent" in printed
    assert "| tiny | sennit | " in printed
    assert bench("--from-json", path) == 0
    assert capsys.readouterr().out == printed


def test_a_wrong_result_is_not_timed(path, monkeypatch):
    monkeypatch.setattr(sennit, "chunk_kda", partial(sennit.chunk_kda, scale=0.09))
    assert bench("--sections", "cpu", "--peers", "--json", path) == 1
    (ours,) = Results.load(path).measurements
    assert ours.values == {}
    assert "over the limit: o " in ours.problem


def test_a_peer_that_raises_is_reported_after_our_results_are_saved(path, monkeypatch, capsys):
    def broken(case, device):
        raise ImportError(f"<b>{len(Results.load(path).measurements)} saved")

    stand_in_for_the_peer(monkeypatch, build=broken)
    assert bench("--sections", "cpu", "--json", path) == 0
    assert r"- transformers, tiny: ImportError: \<b\>1 saved" in capsys.readouterr().out


@pytest.mark.parametrize(
    "changes",
    [{"batch": 2}, {"lengths": (5, 65)}, {"lower_bound": None}, {"v_first": True}],
    ids=lambda changes: next(iter(changes)),
)
def test_the_check_agrees_with_the_recurrence(changes):
    case = replace(TINY, heads=kda.CHECKED_HEADS, **changes)
    workload = Workload.make(case, "cpu")
    options = {f"use_{name}_in_kernel": True for name in ("qk_l2norm", "gate", "beta_sigmoid")}
    options |= {"lower_bound": case.lower_bound, "state_v_first": case.v_first}
    options["cu_seqlens"] = case.offsets and torch.tensor(case.offsets)
    want = exact(workload.inputs | options, *workload.output_gradients)
    assert_close(workload.exact(gradients=True), want, dict.fromkeys(LIMITS, 1e-8))
    assert case.limits == LIMITS


def assert_reference_is(plain, case, monkeypatch):
    """`plain` takes one sequence of the checked heads."""
    monkeypatch.setattr(reference, "_PIECE_ELEMENTS", 5000)
    workload = Workload.make(replace(case, dtype=torch.float64), "cpu")
    workload.inputs.update({name: x.double() for name, x in workload.inputs.items()})

    def call(x):
        parts = ({n: v[:, span] if v.ndim > 1 else v for n, v in x.items()} for span in case.spans)
        return [torch.cat([plain(**part) for part in parts], 1)]

    errors = workload.errors(workload.train(call), workload.exact(gradients=True))
    assert max(errors.values()) < 1e-10


@pytest.mark.parametrize("changes", [{"batch": 2}, {"lengths": (5, 145)}], ids=["dense", "packed"])
def test_the_check_of_mamba_2_agrees_with_the_recurrence(changes, monkeypatch):
    def recurrence(x, dt, A, B, C, D, dt_bias):
        d = torch.nn.functional.softplus(dt + dt_bias)[..., None, None]
        B, C = (each.repeat_interleave(2, 2)[..., None, :] for each in (B, C))
        state, y = 0, []
        for t in range(x.shape[1]):
            kept = (d[:, t] * A[:, None, None]).exp() * state
            state = kept + d[:, t] * x[:, t, ..., None] * B[:, t]
            y.append((state * C[:, t]).sum(-1))
        return torch.stack(y, 1) + D[:, None] * x

    case = ssd.Scan("tiny", 1, 150, 4, groups=2, head_size=24, state_size=8)
    assert_reference_is(recurrence, replace(case, **changes), monkeypatch)


@pytest.mark.parametrize(
    "changes",
    [{"batch": 2}, {"lengths": (5, 65)}, {"causal": False}],
    ids=lambda changes: next(iter(changes)),
)
def test_the_check_of_attention_agrees_with_torch(changes, monkeypatch):
    case = attention.Attention("tiny", 1, 70, 4, key_heads=2, size=16, value_size=8)
    case = replace(case, **changes)

    def plain(q, k, v):
        return torch.nn.functional.scaled_dot_product_attention(
            *(x.transpose(1, 2) for x in (q, k, v)), is_causal=case.causal, enable_gqa=True
        ).transpose(1, 2)

    assert_reference_is(plain, case, monkeypatch)


def shrunk(case):
    changes = {"batch": min(case.batch, 2), "heads": 4, "dtype": torch.float32}
    changes |= {"tokens": min(case.tokens, 20)}
    changes |= {"tokens": 140, "lengths": (131, 9)} if case.lengths else {}
    smaller = {"groups": 2, "key_heads": 2, "keys": attention.PAGE_SIZE}
    smaller |= {"hidden": 32, "intermediate": 32, "vocabulary": 32, "layers": 4}
    smaller |= {"size": 40} if isinstance(case, functions.Rows) else {}
    smaller |= {"sizes": model.Sizes(64, 32, 32, 4, 1, 1, 1), "added": 4}
    return replace(case, **changes, **{n: v for n, v in smaller.items() if hasattr(case, n)})


@pytest.fixture
def on_the_cpu(monkeypatch):
    """Makes the GPU's sections tiny, and runs them on the CPU with clocks that read 1 ms."""
    for clock in ("on_gpu", "in_graph", "eager"):
        monkeypatch.setattr(timing, clock, lambda work, **options: 1e-3)
    monkeypatch.setattr(timing, "peak_bytes", lambda work: 2**20)
    monkeypatch.setattr(timing, "copy_rate", lambda: 1e9)
    monkeypatch.setattr(timing, "copy_seconds", lambda moved: moved / 1e9)
    for name, section in SECTIONS.items():
        cases = [shrunk(case) for case in section.cases]
        small = replace(section, cases=cases, device="cpu", forced_route=None)
        monkeypatch.setitem(SECTIONS, name, small)


@pytest.mark.usefixtures("on_the_cpu")
@pytest.mark.parametrize("name", [name for name in SECTIONS if name != "startup"])
def test_every_case_passes_its_check_and_is_reported(name, tmp_path, capsys):
    path = tmp_path / "results.json"
    assert bench("--sections", name, "--peers", "torch-flash", "--json", path) == 0
    measurements = Results.load(path).measurements
    assert [each.problem for each in measurements if each.problem or not each.values] == []
    printed = capsys.readouterr().out
    assert all(f"| {case.name} | " in printed for case in SECTIONS[name].cases)


@pytest.mark.usefixtures("on_the_cpu")
@pytest.mark.parametrize(
    ("name", "wrong", "noticed"),
    [
        ("moe_experts", lambda right: lambda *arguments: 0.8 * right(*arguments), "dexperts"),
        (
            "moe_routing",
            lambda right: (
                lambda x, *k, **o: right(x.masked_fill(x == x.amax(1, True), -9), *k, **o)
            ),
            "routing",
        ),
    ],
)
def test_the_sparse_steps_check_notices_wrong_experts(name, wrong, noticed, monkeypatch):
    monkeypatch.setattr(sennit, name, wrong(getattr(sennit, name)))
    case = replace(shrunk(training.QWEN_SPARSE), hidden=256)
    with pytest.raises(measure.WrongResultError, match=noticed):
        training.measure(case, training.SENNIT, "cpu", Measurement("", case.name, "sennit"))


@pytest.mark.usefixtures("on_the_cpu")
def test_floors_and_rates_count_the_work():
    def measured(name):
        return runner.measure_case(name, SECTIONS[name].cases[0], "sennit")

    y = 4 * 20 * 4 * 64
    inputs = y + 4 * (20 * 4 + 2 * 20 * 2 * 128 + 3 * 4)
    floor = {"forward_ms": (inputs + y) / 1e6, "train_ms": (3 * inputs + 2 * y) / 1e6}
    assert measured("ssd")[1] == pytest.approx(floor)
    causal_flops = 4 * 2 * 4 * 20**2 * 128 / 2
    rates = measured("attention")[0].values
    assert rates["forward_tflops"] == pytest.approx(causal_flops / 1e9)
    assert rates["train_tflops"] == pytest.approx(3.5 * causal_flops / 1e9)


@pytest.mark.usefixtures("on_the_cpu")
def test_rows_narrow_only_their_own_section(path):
    words = "--sections", "ssd", "ssd-packed", "--rows", "1x8192x128/8", "--peers"
    assert bench(*words, "--json", path) == 0
    results = Results.load(path)
    assert list(results.table("ssd", "train_ms")["sennit"]) == ["1x8192x128/8"]
    assert len(results.table("ssd-packed", "train_ms")["sennit"]) == 3


class ModelGpu:
    """A host and a stream with clocks of their own, in seconds."""

    host = stream = 0.0

    def launch(self, seconds):
        self.host += 1e-5
        self.stream = max(self.stream, self.host) + seconds

    def synchronize(self):
        self.host = max(self.stream, self.host)

    def event(self, enable_timing):
        def record():
            self.launch(0)
            event.at = self.stream

        event = SimpleNamespace(record=record, elapsed_time=lambda end: 1e3 * (end.at - event.at))
        return event


@pytest.mark.parametrize("sustained", [False, True])
@pytest.mark.parametrize(("host", "kernel"), [(2e-4, 5e-6), (2e-3, 1.5e-3), (1e-4, 2e-2)])
def test_a_slow_host_does_not_show_in_gpu_time(host, kernel, sustained, monkeypatch):
    gpu = ModelGpu()
    buffer = SimpleNamespace(zero_=partial(gpu.launch, 9e-5))
    cuda = SimpleNamespace(Event=gpu.event, synchronize=gpu.synchronize)
    model = SimpleNamespace(cuda=cuda, uint8=None, empty=lambda *args, **options: buffer)
    monkeypatch.setattr(timing, "torch", model)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: gpu.host))

    def two_kernels():
        for _ in range(2):
            gpu.host += host
            gpu.launch(kernel)

    assert timing.on_gpu(two_kernels, sustained=sustained) == pytest.approx(2 * kernel)


def test_the_worker_goes_on_after_a_crash_and_a_hang():
    with contextlib.closing(Worker()) as worker:
        first = worker.run(os.getpid, 120)
        assert worker.run(os.getpid, 120) == first != os.getpid()
        with pytest.raises(ChildProcessError, match="status 3"):
            worker.run(partial(os._exit, 3), 120)
        with pytest.raises(TimeoutError, match=r"0\.1 s"):
            worker.run(partial(time.sleep, 120), 0.1)
        assert worker.run(os.getpid, 120) != first


def test_earlier_results_are_kept_under_a_number(path, capsys):
    runs = []
    for _ in range(3):
        assert bench("--sections", "cpu", "--peers", "--json", path) == 0
        runs.append(path.read_text())
    kept = {file.name: file.read_text() for file in path.parent.iterdir()}
    assert kept == dict(zip(["results.1.json", "results.2.json", path.name], runs, strict=True))
    assert "is kept as" in capsys.readouterr().err


def test_results_go_through_a_link_and_into_an_empty_file(path):
    path.touch()
    link = path.with_name("link.json")
    link.symlink_to(path)
    assert bench("--sections", "cpu", "--peers", "--json", link) == 0
    assert link.is_symlink()
    assert len(Results.load(path).measurements) == 1
    assert sorted(path.parent.iterdir()) == [link, path]


def test_sections_that_are_left_out_are_named(path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert bench("--families", "kda", "--peers", "--json", path) == 0
    assert "left out: torch sees no GPU, which these sections need: kda," in capsys.readouterr().err


def test_requests_that_cannot_be_met_are_explained_and_write_nothing(path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setitem(SECTIONS, "gdn-cpu", replace(SECTIONS["gdn-cpu"], needs="absent"))
    monkeypatch.chdir(path.parent)
    files = {path: "[]", path.with_name("sennit-bench.json"): "my notes"}
    for file, text in files.items():
        file.write_text(text)
    for words, cause in [
        (["--sections", "cpu", "decode"], "no GPU, which these sections need: decode"),
        (["--families", "model"], "nothing was measured: torch sees no GPU"),
        (["--families", "gdn"], "there is no absent package, which these sections need: gdn-cpu"),
        (["--sections", "cpu", "--rows", "1x8192x96"], "no such row in the chosen sections"),
        (["--timeout", "nan"], "--timeout must be above 0"),
        (["--chart", "chart.txt"], ".svg or .png"),
        (["--from-json", path], "does not hold benchmark results"),
        (["--sections", "cpu"], "sennit-bench.json does not hold benchmark results"),
        (["--json", path / "below-a-file.json"], "below-a-file.json"),
    ]:
        assert bench(*words) == 2
        assert cause in capsys.readouterr().err
        assert {file: file.read_text() for file in path.parent.iterdir()} == files
