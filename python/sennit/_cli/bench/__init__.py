"""`python -m sennit bench`: checks and times each operation beside every peer that is installed."""

import argparse
import importlib.util
import sys
from pathlib import Path

import torch

from . import report, runner
from .recorded import with_recorded
from .results import Results
from .sections import FAMILIES, PEERS, ROWS, SECTIONS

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
        help="where to write the results, after every case (default: %(default)s)",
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
        results = with_recorded(Results.load(args.from_json) if args.from_json else _run(args))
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
    gpu = torch.cuda.is_available()
    possible = [name for name, section in SECTIONS.items() if gpu or section.device == "cpu"]
    lacking = {name for name in possible if importlib.util.find_spec(SECTIONS[name].needs) is None}
    sections = args.sections or [
        name
        for family in args.families
        for name in FAMILIES[family]
        if name in possible and name not in lacking
    ]
    for name in lacking.intersection(sections):
        raise ValueError(f"the {name} section needs {SECTIONS[name].needs}, which is not installed")
    if impossible := [name for name in sections if name not in possible]:
        raise ValueError(f"torch sees no GPU, which these sections need: {', '.join(impossible)}")
    if args.chart is not None and FAMILIES.keys().isdisjoint(sections):
        raise ValueError("--chart needs the kda, gdn, ssd or attention section, on a GPU")
    return runner.run(sections, args.rows, args.peers, args.json, args.timeout)
