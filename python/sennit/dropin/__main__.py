"""`python -m sennit.dropin script.py ...`: installs, and then runs a program as Python would."""

import argparse
import importlib.util
import runpy
import sys
from pathlib import Path

from . import install
from ._spawn import InstallingArguments


def _main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m sennit.dropin",
        usage="%(prog)s [--only NAMES] (script | -m module) [argument ...]",
        description="Runs a program with sennit in place of fla, mamba_ssm, causal_conv1d and "
        "flash_attn.",
    )
    parser.add_argument("--only", metavar="NAMES", help="the packages to replace, between commas")
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="the program and its arguments")
    options = parser.parse_args()
    if not options.program:
        parser.error("expected a script, or -m and a module")
    try:
        names = install(*(() if options.only is None else options.only.split(",")))
    except (ValueError, RuntimeError) as error:
        parser.error(str(error))

    program = options.program[0]
    sys.argv = InstallingArguments(options.program, names)
    if options.is_module:
        if importlib.util.find_spec(program.partition(".")[0]) is None:
            parser.error(f"no module named {program}")
        runpy.run_module(program, run_name="__main__", alter_sys=True)
        return
    if not Path(program).exists():
        parser.error(f"cannot open {program}: no such file")
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = str(Path(program).resolve().parent)
    runpy.run_path(program, run_name="__main__")


if __name__ == "__main__":
    _main()
