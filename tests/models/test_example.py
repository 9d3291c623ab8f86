"""The Rust example `generate`, which `cargo test` and `cargo build --examples` build."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from tokenizers import Tokenizer
from transformers import Qwen3_5Tokenizer

from models.cases import checkpoint, greedy_of

PROMPT = "Grüße, 世界! --a <b>"


@pytest.fixture(scope="module")
def program():
    target = Path(os.environ.get("CARGO_TARGET_DIR", Path(__file__).parents[2] / "target"))
    built = list(target.glob("*/examples/generate"))
    if not built:
        pytest.skip("the example is not built")
    return max(built, key=lambda path: path.stat().st_mtime)


@pytest.fixture(scope="module")
def trained():
    """Qwen's own pipeline over single bytes and a few merges, so that tokens split characters."""
    return Qwen3_5Tokenizer().train_new_from_iterator([PROMPT * 3 + " and so on"], 280)


@pytest.fixture
def folder(tmp_path, trained):
    trained.save_pretrained(tmp_path)
    return shutil.copytree(checkpoint("real heads")[0], tmp_path, dirs_exist_ok=True)


def run(program, *words):
    return subprocess.run(
        [program, *words], capture_output=True, encoding="utf-8", timeout=60, check=False
    )


def test_it_prints_the_text_of_transformers_in_whole_characters(program, folder, trained, device):
    added = greedy_of(checkpoint("real heads")[1], trained.encode(PROMPT), 60)
    text = trained.decode(added)
    assert text != "".join(trained.decode([token]) for token in added), "no character was split"
    done = subprocess.run(
        [program, folder, PROMPT, "--max-tokens", "60", "--device", device],
        capture_output=True,
        timeout=60,
        check=True,
    )
    assert done.stdout.decode().removesuffix("\n").rstrip("\ufffd") == text.rstrip("\ufffd")
    assert f"float32 on {device}" in done.stderr.decode()


def test_it_ignores_what_a_tokenizer_stores_of_its_latest_call(program, folder):
    want, path = run(program, folder, PROMPT, "--max-tokens", "9"), folder / "tokenizer.json"
    tokenizer = Tokenizer.from_file(str(path))
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=50)
    path.write_text(tokenizer.to_str(), encoding="utf-8-sig")
    got = run(program, folder, PROMPT, "--max-tokens", "9")
    assert (got.returncode, got.stdout) == (0, want.stdout)


def test_it_stops_at_an_end_token(program, folder, trained):
    added = greedy_of(checkpoint("real heads")[1], trained.encode(PROMPT), 5)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": added[4]}))
    assert f" {added.index(added[4]) + 1} added" in run(program, folder, PROMPT).stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "usage: generate"),
        ([""], "the prompt is empty"),
        (["a", "--max-tokens", "-1"], '--max-tokens is "-1"'),
        (["a", "--max-tokens", "4000000000"], "capacity"),
        (["a", "--dtype"], "--dtype needs a value"),
    ],
)
def test_a_bad_request_gets_a_message(program, folder, words, message):
    done = run(program, folder, *words)
    assert (done.returncode, done.stdout) == (1, "")
    assert message in done.stderr
