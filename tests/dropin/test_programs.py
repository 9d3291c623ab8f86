"""Unchanged programs, each in a fresh process."""

import os
import re
import subprocess
import sys
from pathlib import Path

from sennit.dropin._names import MODULES
from support.checks import run_python

GUIDE = Path(__file__).parents[2] / "docs" / "guides" / "dropin.md"

SPAWNING = """
import importlib.util, multiprocessing, sys

assert importlib.util.find_spec("fla").origin == "sennit.dropin"
assert getattr(importlib.util.find_spec("mamba_ssm"), "origin", None) != "sennit.dropin"

if __name__ == "__main__":
    import neighbour

    child = multiprocessing.get_context("spawn").Process()
    child.start()
    child.join()
    print(sys.argv[1:], child.exitcode)
    sys.exit(3)
"""


def launch(*arguments, cwd=None):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "sennit.dropin", *map(str, arguments)]
    return subprocess.run(command, env=environment, cwd=cwd, capture_output=True, text=True)


def test_imports_resolve_to_sennit_until_it_is_uninstalled(tmp_path):
    run_python(f"import pathlib, dropin.imports as t; t.main(pathlib.Path({str(tmp_path)!r}))")


def test_the_calls_of_checkpoints_and_of_the_guide_train_prefill_and_decode():
    examples = re.findall(r"```python\n(.*?)```", GUIDE.read_text(), re.DOTALL)
    run_python("\n".join([*examples, "import dropin.checkpoints as t; t.main()"]))


def test_unpatched_hybrids_train_prefill_and_decode():
    run_python("import dropin.hybrids as t; t.main()")


def test_a_program_gets_its_arguments_and_so_does_a_process_that_it_spawns(tmp_path):
    (tmp_path / "program.py").write_text(SPAWNING)
    (tmp_path / "neighbour.py").touch()
    for program, folder in ([tmp_path / "program.py"], None), (["-m", "program"], tmp_path):
        done = launch("--only", "fla", *program, "-m", "--only", "x", cwd=folder)
        assert (done.returncode, done.stdout) == (3, "['-m', '--only', 'x'] 0\n"), done.stderr
    done = launch(tmp_path / "absent.py")
    assert (done.returncode, "absent.py: no such file" in done.stderr) == (2, True)


def test_the_guide_lists_every_name():
    listed = set(re.findall(r"`(\w+)`", GUIDE.read_text()))
    assert {name for names in MODULES.values() for name in names} <= listed
