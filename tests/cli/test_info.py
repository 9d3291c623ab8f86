"""`python -m sennit`, and its `info` command."""

import os
import subprocess
import sys

import pytest
import torch

import sennit


def command(*arguments, **environment):
    return subprocess.run(
        [sys.executable, "-m", "sennit", *arguments],
        capture_output=True,
        text=True,
        env=os.environ | {"SENNIT_ROUTE": ""} | environment,
    )


def info(**environment):
    done = command("info", **environment)
    assert (done.returncode, done.stderr) == (0, "")
    rows = (line.split("  ", 1) for line in done.stdout.splitlines())
    return {label: text.strip() for label, text in rows}


def test_info_gives_the_versions_and_the_cpu():
    rows = info()
    assert rows["sennit"] == sennit.__version__
    assert rows["torch"].split("+")[0] == torch.__version__.split("+")[0]
    assert rows["route cpu"] == "available"
    assert "SENNIT_ROUTE" not in rows


def test_info_says_why_there_is_no_gpu_route():
    rows = info(CUDA_VISIBLE_DEVICES="")
    for route in ("hopper", "portable"):
        status, reason = rows[f"route {route}"].split(": ", 1)
        assert status == "unavailable"
        assert "driver" in reason or "GPU" in reason


@pytest.mark.gpu
def test_info_describes_the_gpu():
    rows = info()
    assert rows["driver"].startswith("CUDA ")
    assert rows["device cuda:0"].startswith(torch.cuda.get_device_name(0))
    assert rows["route portable"].startswith("available on cuda:0")
    is_hopper = torch.cuda.get_device_capability(0) == (9, 0)
    assert rows["route hopper"].startswith("available" if is_hopper else "unavailable")


def test_info_shows_a_forced_route_and_flags_a_bad_one():
    assert info(SENNIT_ROUTE="portable")["SENNIT_ROUTE"] == "portable"
    assert "'fastest' is not a route" in info(SENNIT_ROUTE="fastest")["SENNIT_ROUTE"]


def test_no_arguments_list_the_commands():
    done = command()
    assert done.returncode == 0
    assert all(name in done.stdout for name in ("info", "demo", "bench"))


def test_the_version_is_printed():
    assert command("--version").stdout == f"sennit {sennit.__version__}\n"


@pytest.mark.parametrize("arguments", [["train"], ["info", "--fast"]])
def test_a_bad_command_line_gets_one_line(arguments):
    done = command(*arguments)
    assert (done.returncode, done.stdout) == (2, "")
    (line,) = done.stderr.splitlines()
    assert arguments[-1] in line
