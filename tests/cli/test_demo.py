"""`python -m sennit demo`, on small texts."""

import collections
import math
import os
import random
import re
import subprocess
import sys

import pytest
import torch

from sennit import __main__ as cli
from sennit._cli.demo._model import Model
from sennit._cli.demo._text import Text, printable
from sennit._cli.demo._training import RECIPES

SCANS = {
    "kda": "chunk_kda",
    "gdn": "chunk_gated_delta_rule",
    "mamba2": "mamba_chunk_scan_combined",
    "attention": "flash_attn_func",
}


@pytest.fixture
def demo(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["sennit", "demo", *map(str, arguments)])
        try:
            status = cli._main()
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def echoes(tmp_path):
    """Lines such as `c..c`: a byte can be foretold only by remembering the third before it."""
    letters = random.Random(0).choices("abcd", k=2000)
    path = tmp_path / "echoes.txt"
    path.write_text("".join(f"{letter}..{letter}\n" for letter in letters))
    return path


def figure(output, label):
    return float(re.search(rf"^{label}: +([\d.]+)", output, re.MULTILINE)[1])


def test_it_learns_what_only_the_state_can_carry(demo, echoes, route):
    status, output, _ = demo("--text", echoes, "--device", route.device, "--steps", 150)
    assert status == 0
    assert all(f"{route.name} for {scan}\n" in output for scan in SCANS.values())
    assert "for fused_recurrent_kda" in output
    counts = collections.Counter(echoes.read_bytes()).values()
    entropy = -sum(n / sum(counts) * math.log2(n / sum(counts)) for n in counts)
    assert figure(output, "entropy") == pytest.approx(entropy, abs=0.005)
    # The text holds 0.4 bits a byte. From the last byte alone, the best is 1.6.
    assert 0.35 < figure(output, "held-out loss") < 0.7
    assert len(re.findall(r"^(\w)\.\.\1$", output, re.MULTILINE)) > 60


def test_the_seed_decides_the_sample(demo, echoes):
    def sample(seed):
        options = ["--device", "cpu", "--steps", 2, "--sample-bytes", 30, "--prompt", "né"]
        return demo("--text", echoes, "--seed", seed, *options)[1].split("sample:\n")[1]

    assert sample(1) == sample(1) != sample(2)
    assert sample(1).startswith("né")


@torch.no_grad()
def test_prefill_and_decode_continue_one_pass():
    torch.manual_seed(0)
    model, tokens = Model("hybrid", 4, 2, 16, length=8).eval(), torch.randint(256, [1, 24])
    caches = model.new_caches(24)
    logits = [model(piece, caches) for piece in tokens.split([20, 1, 1, 1, 1], dim=1)]
    torch.testing.assert_close(torch.cat(logits, dim=1), model(tokens), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("mixer", SCANS)
def test_the_chosen_mixer_alone_runs(demo, echoes, mixer):
    options = ["--device", "cpu", "--steps", 1, "--sample-bytes", 2]
    status, output, _ = demo("--text", echoes, "--mixer", mixer, *options)
    assert status == 0
    assert [name for name, scan in SCANS.items() if f"for {scan}\n" in output] == [mixer]


def test_under_torchrun_it_learns_what_one_process_does(demo, echoes, device):
    processes = 2 if device == "cpu" else 1
    echoes.write_text(3 * echoes.read_text())  # for a batch of two rows, which is not rounded up
    options = ["--text", echoes, "--device", device, "--steps", "8", "--sample-bytes", "20"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", *meeting]
    command = [*torchrun, f"--nproc-per-node={processes}", "-m", "sennit", "demo", *options]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    output = subprocess.run(
        command, env=environment, capture_output=True, check=True, text=True, timeout=300
    ).stdout
    assert output.count("held-out loss") == 1
    assert ("shared by 2 processes" in output) == (processes == 2)
    alone = demo(*options)[1]
    assert re.search(r"8 steps of .* tokens", alone)[0] in output
    loss = figure(alone, "held-out loss")
    assert figure(output, "held-out loss") == pytest.approx(loss, abs=0.011)


def test_binary_text_reaches_an_ascii_terminal_as_plain_characters(tmp_path):
    path = tmp_path / "é\x1b[2J.bin"
    path.write_bytes(bytes(range(256)) * 16)
    options = ["--text", path, "--device", "cpu", "--steps", "1", "--prompt", "\x1b]0;x\x07"]
    command = [sys.executable, "-m", "sennit", "demo", *options]
    environment = {**os.environ, "PYTHONIOENCODING": "ascii"}
    output = subprocess.run(command, env=environment, capture_output=True, check=True).stdout
    assert rb"\x1b]0;x\x07" in output
    assert set(output) <= {*b"\n\t", *range(32, 127)}


def test_only_harmless_characters_are_printed():
    shown = printable("é日\t\r\n\r\x00\x7f\x9b\u202e", "utf-8")
    assert shown == "é日\t\n" + r"\r\x00\x7f\x9b\u202e"


def test_the_default_text_is_python_source():
    text = Text.load(None)
    assert len(text.data) > 2_000_000
    assert text.data.numpy().tobytes().count(b"\ndef ") > 1000
    assert torch.equal(torch.cat([text.training, text.held_out]), text.data)


@pytest.mark.parametrize("device", RECIPES)
@pytest.mark.parametrize("size", [3687, 20_000, 1_000_000])
def test_a_short_text_is_not_learnt_by_heart(device, size):
    recipe = RECIPES[device].fitted_to(size)
    assert recipe.tokens <= 4 * size
    assert 200 <= recipe.steps <= RECIPES[device].steps


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--text", "missing"], "cannot read 'missing': No such file"),
        (["--text", "."], "Is a directory"),
        (["--text", "empty"], "'empty' is empty"),
        (["--text", "short"], "only 4095 bytes"),
        (["--prompt", ""], "--prompt is empty"),
        (["--device", "cuda"], "needs a GPU"),
        (["--mixer", "rwkv"], "--mixer"),
        (["--steps", "0"], "--steps"),
        (["--seed", "many"], "--seed"),
    ],
)
def test_bad_input_gets_one_line_that_names_the_cause(
    demo, tmp_path, monkeypatch, arguments, cause
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    (tmp_path / "empty").touch()
    (tmp_path / "short").write_bytes(b"x" * 4095)
    status, output, error = demo(*arguments)
    assert status != 0
    assert output == ""
    assert cause in error
    assert error.count("\n") == 1
