"""`python -m sennit generate`, and the Rust example, which `cargo build --examples` builds."""

import argparse
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3_5Tokenizer

from models.cases import checkpoint, greedy_of
from sennit._cli import generate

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
    assert done.stdout.decode().removesuffix("\n") == text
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
        (["a", "--max-tokens", "4000000000"], "--max-tokens is 4000000000: expected at most"),
        (["a", "--dtype"], "--dtype needs a value"),
    ],
)
def test_a_bad_request_gets_a_message(program, folder, words, message):
    done = run(program, folder, *words)
    assert (done.returncode, done.stdout) == (1, "")
    assert message in done.stderr


@pytest.fixture(params=["python", "rust"])
def command(request, capsys):
    """Gives what either of them prints, as the reply and the figures."""

    def python(*words):
        generate.add_arguments(parser := argparse.ArgumentParser())
        capsys.readouterr()
        assert generate.main(parser.parse_args(map(str, words))) == 0
        return capsys.readouterr()

    def rust(*words):
        done = run(request.getfixturevalue("program"), *words)
        assert done.returncode == 0, done.stderr
        return done.stdout, done.stderr

    return {"python": python, "rust": rust}[request.param]


def test_the_chat_template_is_applied_unless_the_prompt_is_raw(command, folder):
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }} and so")
    chat, plain, raw = (
        command(folder, *words, "--max-tokens", "9")[0]
        for words in ([PROMPT], [PROMPT + " and so", "--raw"], [PROMPT, "--raw"])
    )
    assert chat == plain != raw


def test_a_seed_repeats_a_sample(command, folder):
    texts = [command(folder, PROMPT, "--max-tokens", "9", "--seed", seed)[0] for seed in "112"]
    assert texts[0] == texts[1] != texts[2]


def test_a_refusal_names_the_option(command, folder):
    """The Rust command's message arrives in the assertion that it succeeded."""
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 0}))
    for words, message in [
        (["--max-tokens", "99999999"], "--max-tokens is 99999999: expected at most"),
        (["--device", "gpu"], "cpu, cuda or cuda:N"),
        (["--seed", "1"], "temperature of 0: raise it, or leave out --sample and --seed"),
    ]:
        with pytest.raises((ValueError, AssertionError), match=message):
            command(folder, PROMPT, *words)


@pytest.fixture(scope="module")
def smol():
    name, question = "HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of France?"
    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {str(error).splitlines()[0]}")
    chat = [{"role": "user", "content": question}]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    added = model.generate(**ids, max_new_tokens=20, do_sample=False)[0, len(ids["input_ids"][0]) :]
    return name, question, tokenizer.decode(added, skip_special_tokens=True)


def test_a_real_model_by_its_name_gives_the_reply_of_transformers(command, smol):
    name, question, want = smol
    reply, figures = command(name, question, "--max-tokens", "20", "--dtype", "float32")
    assert reply == want + "\n"
    assert "Paris" in reply
    assert "tokens a second" in figures
