"""`python -m sennit bench`: checks and times KDA beside every peer that is installed."""

import argparse
import importlib.util
import sys
from pathlib import Path

import torch

from . import report, runner
from .implementations import IMPLEMENTATIONS, PEERS
from .recorded import with_recorded
from .results import Results
from .sections import ROWS, SECTIONS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--sections",
        nargs="+",
        choices=list(SECTIONS),
        metavar="NAME",
        help="what to measure, of %(choices)s (default: all that this machine can run)",
    )
    parser.add_argument(
        "--rows",
        nargs="+",
        choices=list(ROWS),
        default=list(ROWS),
        metavar="ROW",
        help="rows of the kda section, of %(choices)s (default: all)",
    )
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=PEERS,
        default=None,
        metavar="PEER",
        help="peers to time, of %(choices)s; the bare flag means none (default: all installed)",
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
        "--chart", type=Path, metavar="FILE", help="draw the kda section, as .svg or .png"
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
    ours = {name for name, implementation in IMPLEMENTATIONS.items() if implementation.ours}
    return int(any(each.problem and each.implementation in ours for each in results.measurements))


def _check_chart(path: Path) -> None:
    if path.suffix not in (".svg", ".png"):
        raise ValueError(f"--chart must end in .svg or .png, got {path}")
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--chart needs matplotlib: pip install matplotlib")


def _run(args: argparse.Namespace) -> Results:
    gpu = torch.cuda.is_available()
    possible = [name for name, section in SECTIONS.items() if gpu or not section.needs_gpu]
    sections = args.sections or possible
    if impossible := [name for name in sections if name not in possible]:
        raise ValueError(f"torch sees no GPU, which these sections need: {', '.join(impossible)}")
    if args.chart is not None and "kda" not in sections:
        raise ValueError("--chart needs the kda section, which runs on a GPU")
    return runner.run(sections, args.rows, PEERS if args.peers is None else args.peers, args.json)
