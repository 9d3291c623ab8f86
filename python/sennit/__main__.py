"""The command line: `python -m sennit {info,generate,demo,bench}`."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from . import __version__

_COMMANDS = {
    "info": "show the devices, the driver and the routes that they can run",
    "generate": "stream a language model's reply to a prompt",
    "demo": "train a small byte-level hybrid language model and write a sample",
    "bench": "time the kernels against the installed peers",
}

# What bad input or a lacking machine raises. Anything else is a bug, and keeps its traceback.
_EXPECTED_ERRORS = (ValueError, RuntimeError, MemoryError, OSError, ImportError)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


def _run(argv: Sequence[str]) -> int:
    parser = _Parser(prog="python -m sennit", description="Kernels for hybrid language models.")
    parser.add_argument("--version", action="version", version=f"sennit {__version__}")
    commands = parser.add_subparsers(title="commands", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        # Only the chosen command is imported, since torch takes seconds to load.
        if argv and argv[0] == name:
            module = importlib.import_module(f"sennit._cli.{name}")
            module.add_arguments(command)
            command.set_defaults(_main=module.main)
    args = parser.parse_args(argv or ["--help"])
    status: int = args._main(args)
    sys.stdout.flush()
    return status


def _main() -> int:
    try:
        return _run(sys.argv[1:])
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:
        # The reader has left. Python flushes once more on exit, which must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except _EXPECTED_ERRORS as error:
        message = " ".join(str(error).splitlines()) or type(error).__name__
        print(f"python -m sennit: error: {message}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(_main())
