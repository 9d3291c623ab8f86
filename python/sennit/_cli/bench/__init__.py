"""`python -m sennit bench`: checks and times each operation beside every peer that is installed."""

import argparse
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from . import report, runner
from .results import Results
from .sections import FAMILIES, PEERS, ROWS, SECTIONS, Section

_LONGEST_TIMEOUT_SECONDS = 7 * 24 * 3600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parts = parser.add_mutually_exclusive_group()
    parts.add_argument(
        "--families",
        nargs="+",
        choices=list(FAMILIES),
        default=list(FAMILIES),
        metavar="NAME",
        help="measure all that this machine can run of %(choices)s (default: all)",
    )
    parts.add_argument(
        "--sections",
        nargs="+",
        choices=list(SECTIONS),
        metavar="NAME",
        help="measure only these, of %(choices)s",
    )
    parser.add_argument(
        "--rows",
        nargs="+",
        choices=list(ROWS),
        default=[],
        metavar="ROW",
        help="narrow the kda, gdn, ssd or attention section to some of its rows: %(choices)s",
    )
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=list(PEERS),
        default=list(PEERS),
        metavar="PEER",
        help="peers to time, of %(choices)s; the bare flag means none (default: all installed)",
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=1800.0,
        metavar="SECONDS",
        help="give up a GPU case after this long, compilation included (default: %(default)g)",
    )
    files = parser.add_mutually_exclusive_group()
    files.add_argument(
        "--json",
        type=Path,
        default=Path("sennit-bench.json"),
        metavar="FILE",
        help="where to write the results, after every case; earlier ones there get a numbered "
        "name (default: %(default)s)",
    )
    files.add_argument(
        "--from-json", type=Path, metavar="FILE", help="report an earlier run, and measure nothing"
    )
    parser.add_argument(
        "--chart",
        type=Path,
        metavar="FILE",
        help="draw the kda, gdn, ssd and attention sections, as .svg or .png",
    )


def main(args: argparse.Namespace) -> int:
    """Returns 1 if one of our own cases failed, and 2 for a request that cannot be met."""
    try:
        if args.chart is not None:
            _check_chart(args.chart)
        results = Results.load(args.from_json) if args.from_json else _run(args)
        print(report.markdown(results), flush=True)
        if args.chart is not None:
            from .chart import draw

            draw(results, args.chart)
    except (OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return int(
        any(each.problem and each.implementation not in PEERS for each in results.measurements)
    )


def _check_chart(path: Path) -> None:
    if path.suffix not in (".svg", ".png"):
        raise ValueError(f"--chart must end in .svg or .png, got {path}")
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--chart needs matplotlib: pip install matplotlib")


def _run(args: argparse.Namespace) -> Results:
    if not 0 < args.timeout <= _LONGEST_TIMEOUT_SECONDS:
        limits = f"above 0 and at most {_LONGEST_TIMEOUT_SECONDS}"
        raise ValueError(f"--timeout must be {limits} seconds, got {args.timeout:g}")
    asked = args.sections or [name for family in args.families for name in FAMILIES[family]]
    rows = {case.name for name in asked if name in FAMILIES for case in SECTIONS[name].cases}
    if stray := [row for row in args.rows if row not in rows]:
        raise ValueError(f"--rows {' '.join(stray)}: no such row in the chosen sections")
    sections = _possible(asked, all_needed=args.sections is not None)
    if args.chart is not None and FAMILIES.keys().isdisjoint(sections):
        raise ValueError("--chart needs the kda, gdn, ssd or attention section, on a GPU")
    return runner.run(sections, args.rows, args.peers, args.json, args.timeout)


def _possible(asked: Sequence[str], *, all_needed: bool) -> list[str]:
    """Those of the sections that this machine can run. It says why the others cannot."""
    by_obstacle: dict[str | None, list[str]] = {}
    for name in asked:
        by_obstacle.setdefault(_obstacle(SECTIONS[name]), []).append(name)
    possible = by_obstacle.pop(None, [])
    reasons = "; ".join(
        f"{obstacle}, which these sections need: {', '.join(names)}"
        for obstacle, names in by_obstacle.items()
    )
    if reasons and (all_needed or not possible):
        raise ValueError(f"nothing was measured: {reasons}")
    if reasons:
        print(f"left out: {reasons}", file=sys.stderr)
    return possible


def _obstacle(section: Section) -> str | None:
    if section.device != "cpu" and not torch.cuda.is_available():
        return "torch sees no GPU"
    if importlib.util.find_spec(section.needs) is None:
        return f"there is no {section.needs} package"
    return None
