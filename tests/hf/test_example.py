"""The fine-tuning example runs under Trainer, with LoRA and checkpointing."""

import runpy
from collections import Counter
from pathlib import Path

import peft
import pytest

import sennit
from hf.cases import letter_tokenizer, plain

EXAMPLE = Path(__file__).parents[2] / "examples" / "finetune.py"
STEPS = 10


@pytest.fixture
def finetune(tmp_path):
    """Runs the example on a text. Each of the tokenizer's ids is a character's code."""
    folder, file = tmp_path / "model", tmp_path / "text"
    plain("qwen3_5").save_pretrained(folder)
    letter_tokenizer().save_pretrained(folder)

    def run(text, *options):
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        words = "--model", folder, "--text", file, "--output", tmp_path / "adapter", *options
        return runpy.run_path(EXAMPLE)["main"](list(map(str, words)))

    return run


def examples_of(trainer):
    return [bytes(example["input_ids"]).decode() for example in trainer.train_dataset]


def test_the_example_trains_an_adapter(finetune, tmp_path):
    text = "Over one and under one.\n\nA sennit is a braid.\n\nPull it tight.\n"
    with sennit.trace() as calls:
        trainer = finetune(text, "--steps", STEPS, "--learning-rate", 3e-3)

    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[-1] < 0.8 * losses[0]
    counts = Counter(call.op for call in calls)
    for op in "causal_conv1d_fn", "chunk_gated_delta_rule", "flash_attn_varlen_func":
        assert counts[f"{op}_backward"] == STEPS
        assert counts[op] >= 2 * STEPS  # a checkpoint runs each forward twice
    adapted = peft.PeftModel.from_pretrained(plain("qwen3_5"), tmp_path / "adapter")
    assert all(p.any() for name, p in adapted.named_parameters() if "lora_B" in name)


def test_every_token_of_a_long_paragraph_is_a_target_once(finetune):
    text = "".join(f"Line {i}.\n" for i in range(40))
    examples = examples_of(finetune(text, "--max-length", 64, "--steps", 1))
    assert max(map(len, examples)) == 64
    assert "".join(each[1:] for each in examples) == text.strip()[1:] + "\2"


@pytest.mark.parametrize(
    "text", ["\ufeffOne.\n\nTwo.\n", "One.\n \t\nTwo.", "One.\r\n\r\n\r\nTwo.\r\n"]
)
def test_a_text_as_editors_save_it_gives_the_same_examples(finetune, text):
    assert examples_of(finetune(text, "--steps", 1)) == ["One.\2", "Two.\2"]


def test_by_default_the_whole_text_is_seen(finetune, monkeypatch):
    monkeypatch.setattr("transformers.Trainer.train", lambda self: None)
    assert finetune(301 * "One.\n\n", "--batch-size", 2).args.max_steps == 151


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le"])
def test_another_encoding_is_refused(finetune, encoding, capsys):
    with pytest.raises(SystemExit):
        finetune("One.".encode(encoding))
    assert "UTF-8" in capsys.readouterr().err.splitlines()[-1]


def test_an_earlier_adapter_is_replaced_only_when_asked(finetune, tmp_path, capsys):
    finetune("One.", "--steps", 1)
    file = tmp_path / "adapter" / "adapter_model.safetensors"
    first = file.read_bytes()
    with pytest.raises(SystemExit):
        finetune("Another text.", "--steps", 1)
    assert "is not empty" in capsys.readouterr().err
    assert file.read_bytes() == first
    finetune("Another text.", "--steps", 2, "--overwrite")
    assert file.read_bytes() != first
