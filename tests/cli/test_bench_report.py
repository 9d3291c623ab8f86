"""Stored results are read right or refused by name, and reported as they are."""

import json
from pathlib import Path

import pytest

from cli.commands import bench

CASES = "1x8192x96", "packed-6x96", "1x8192x32", "4x4096x32"


def row(case="1x8192x96", who="sennit", forward=1.0, train=2.0, **changes):
    values = {"forward_ms": forward, "train_ms": train, "memory_mib": 9}
    return {"section": "kda", "case": case, "implementation": who, "values": values} | changes


@pytest.fixture
def report(tmp_path, capsys):
    """Stores invented rows, and returns what the command prints for them."""

    def run(rows, *words, status=0, encoding="utf-8", **environment):
        saved = {"environment": {"GPU": "NVIDIA H100 80GB HBM3"} | environment}
        path = tmp_path / "results.json"
        path.write_text(json.dumps(saved | {"measurements": rows}), encoding=encoding)
        assert bench("--from-json", path, *words) == status
        return "".join(capsys.readouterr())

    return run


def test_tables_give_ratios_means_and_growth(report):
    ours = [row(case, forward=n, train=n * n) for n, case in enumerate(CASES, 1)]
    theirs = [row(case, "fla", 2 * n, 16) for n, case in enumerate(CASES, 1)]
    printed = report([*ours, row(CASES[1], "floor", 0.5, 1), *theirs])
    assert (
        "| packed-6x96 | sennit | 2.00 | 4.00 | 9.00 |\n"
        "|  | fla | 4.00 (2.00x) | 16.0 (4.00x) | 9.00 (1.00x) |\n"
        "|  | floor | 0.500 | 1.00 | 9.00 |\n"
    ) in printed
    assert "- Geometric mean against fla: 2.00x forward, 3.27x train.\n" in printed
    assert "- packed-6x96 over 1x8192x96: 2.00x forward, 4.00x train, 1.00x memory." in printed


def test_an_absent_peer_gets_no_figure(report):
    printed = report([row()], fla="absent")
    assert [line for line in printed.splitlines() if "fla" in line] == ["- fla: absent"]


def test_results_of_the_first_release_open(capsys):
    assert bench("--from-json", Path(__file__).with_name("results_0.1.0.json")) == 0
    assert "| 1x2048x4/1 | sennit | 19.9 |" in capsys.readouterr().out


def test_a_stored_figure_from_another_run_keeps_its_label(report):
    printed = report([row(recorded=False), row(who="flashkda", forward=1.5, recorded=True)])
    assert "|  | flashkda (recorded) | 1.50 (1.50x) |" in printed


def test_unknown_sections_and_quantities_are_shown(report):
    printed = report([row(section="later", values={"power_w": 350})])
    assert "## later\n\n| case |  | power_w |" in printed
    assert "| 1x8192x96 | sennit | 350 |" in printed


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_is_read(report, encoding):
    assert report([row()], encoding=encoding) == report([row()])


@pytest.mark.parametrize(
    "figure", [None, "1.25", True, [1], 0, -1, float("nan"), 10**400], ids=lambda x: f"{x!r:.8}"
)
def test_a_bad_figure_is_named(report, figure):
    said = report([row(), row(who="fla", train=figure)], status=2)
    assert "train_ms of measurement 2 (kda, 1x8192x96, fla) is " in said


@pytest.mark.parametrize("key", ["section", "case", "values", "routes", "problem"])
def test_a_field_of_another_type_is_named(report, key):
    assert f"{key} of measurement 1" in report([row() | {key: 7}], status=2)


def test_names_stay_text(report):
    name, shown = "_a_ | <b>\n\x1b[2J", r"\_a\_ \| \<b\> \\x1b\[2J"
    rows = [row(case, who) for case in (name, *CASES) for who in ("sennit", name)]
    rows += [row(section=name, routes=[name], values={name: 1}), row(name, name, problem=name)]
    printed = report(rows, status=1, **{name: name})
    assert printed.count(shown) == printed.count("2J") == 16


def test_a_chart_is_drawn_and_an_earlier_one_kept(report, tmp_path):
    pytest.importorskip("matplotlib")
    chart = tmp_path / "chart.svg"
    chart.write_text("earlier")
    report([row(), row(who=r"$\peer$", train=7)], "--chart", chart)
    assert all(text in chart.read_text() for text in (r"$\peer$", "7.00 (3.50x)"))
    assert (tmp_path / "chart.1.svg").read_text() == "earlier"
