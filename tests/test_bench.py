"""The benchmark checks before it times, survives its peers, and reports what it measured."""

import argparse
import json
from dataclasses import replace
from functools import partial

import pytest
import torch

import sennit
from cases import LIMITS, assert_close, exact
from sennit import _bench
from sennit._bench import workloads
from sennit._bench.implementations import IMPLEMENTATIONS
from sennit._bench.results import Measurement, Results
from sennit._bench.sections import SECTIONS

TINY = workloads.Case("tiny", batch=1, tokens=70, heads=4, dtype=torch.float32)


def bench(*words):
    parser = argparse.ArgumentParser()
    _bench.add_arguments(parser)
    return _bench.main(parser.parse_args([str(word) for word in words]))


@pytest.fixture
def path(tmp_path, monkeypatch):
    """Where results go. The CPU section is made tiny."""
    monkeypatch.setitem(SECTIONS, "cpu", replace(SECTIONS["cpu"], cases=[TINY]))
    return tmp_path / "results.json"


def stand_in_for_the_peer(monkeypatch, **changes):
    peer = replace(IMPLEMENTATIONS["transformers"], **{"module": "json"} | changes)
    monkeypatch.setitem(IMPLEMENTATIONS, "transformers", peer)


def test_a_run_prints_markdown_and_writes_json(path, monkeypatch, capsys):
    stand_in_for_the_peer(monkeypatch, module="a_package_that_is_absent")
    assert bench("--sections", "cpu", "--json", path) == 0
    (ours,) = json.loads(path.read_text())["measurements"]
    assert (ours["implementation"], ours["routes"]) == ("sennit", ["cpu"])
    assert ours["errors"].keys() == LIMITS.keys()
    printed = capsys.readouterr().out
    assert "- transformers: absent" in printed
    assert "| train, ms | sennit |" in printed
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

    stand_in_for_the_peer(monkeypatch, chunk=broken)
    assert bench("--sections", "cpu", "--json", path) == 0
    assert r"- transformers, tiny: ImportError: \<b\>1 saved" in capsys.readouterr().out


@pytest.mark.parametrize(
    "changes",
    [{"batch": 2}, {"lengths": (5, 65)}, {"lower_bound": None}, {"v_first": True}],
    ids=lambda changes: next(iter(changes)),
)
def test_the_check_agrees_with_the_recurrence(changes):
    case = replace(TINY, heads=workloads.CHECKED_HEADS, **changes)
    workload = workloads.Workload.make(case, "cpu")
    options = {f"use_{name}_in_kernel": True for name in ("qk_l2norm", "gate", "beta_sigmoid")}
    options |= {"lower_bound": case.lower_bound, "state_v_first": case.v_first}
    options["cu_seqlens"] = case.offsets and torch.tensor(case.offsets)
    want = exact(workload.inputs | options, *workload.output_gradients.values())
    assert_close(workload.exact(gradients=True), want, dict.fromkeys(LIMITS, 1e-8))
    assert workloads.LIMITS == LIMITS


def save_invented_run(path, card):
    def kda(case, who, forward, train):
        return Measurement(
            "kda", case, who, {"forward_ms": forward, "train_ms": train, "memory_mib": 9}
        )

    measurements = [
        kda("1x8192x96", "sennit", 1.0, 2.0),
        kda("packed-6x96", "sennit", 1.5, 4.0),
        kda("1x8192x96", "fla", 2.0, 4.0),
        kda("packed-6x96", "fla", 3.0, 32.0),
    ]
    Results({"GPU": card}, measurements).save(path)


@pytest.mark.parametrize("card", ["NVIDIA H100 80GB HBM3", "NVIDIA L4"])
def test_tables_give_ratios_and_label_recorded_figures(card, path, capsys):
    save_invented_run(path, card)
    assert bench("--from-json", path) == 0
    printed = capsys.readouterr().out
    assert "| packed-6x96 | 4.00 | 32.0 (8.00x) |" in printed
    assert "| geometric mean |  | 4.00x |" in printed
    assert "| packed-6x96 over 1x8192x96 | 1.50x | 2.00x | 1.00x |" in printed
    assert ("flashkda (recorded)" in printed) == ("H100" in card)
    assert "fla (recorded)" not in printed


def test_the_chart_is_drawn_from_a_file(path):
    pytest.importorskip("matplotlib")
    save_invented_run(path, "NVIDIA H100 80GB HBM3")
    assert bench("--from-json", path, "--chart", path.with_suffix(".svg")) == 0
    assert "flashkda (recorded)" in path.with_suffix(".svg").read_text()


def test_requests_that_cannot_be_met_are_explained(path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    path.write_text("[]")
    for words, cause in [
        (["--sections", "decode"], "no GPU"),
        (["--chart", "chart.txt"], ".svg or .png"),
        (["--from-json", path], "does not hold benchmark results"),
        (["--json", path / "below-a-file.json"], "below-a-file.json"),
    ]:
        assert bench(*words) == 2
        assert cause in capsys.readouterr().err
