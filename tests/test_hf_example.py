"""The fine-tuning example runs under Trainer, with LoRA and checkpointing."""

import runpy
from collections import Counter
from pathlib import Path

import peft
import tokenizers
import transformers

import sennit
from hf_cases import VOCABULARY, plain

EXAMPLE = Path(__file__).parents[1] / "examples" / "finetune.py"
STEPS = 10


def test_the_example_trains_an_adapter(tmp_path):
    folder, text, output = (tmp_path / name for name in ("model", "text", "adapter"))
    plain("qwen3_5").save_pretrained(folder)
    letters = tokenizers.models.BPE({chr(code): code for code in range(VOCABULARY)}, [])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(letters), eos_token=chr(2)
    ).save_pretrained(folder)
    text.write_text("Over one and under one.\n\nA sennit is a braid.\n\nPull it tight.\n")

    words = "--model", folder, "--text", text, "--output", output, "--steps", STEPS
    with sennit.trace() as calls:
        trainer = runpy.run_path(EXAMPLE)["main"]([*map(str, words), "--learning-rate", "3e-3"])

    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[-1] < 0.8 * losses[0]
    counts = Counter(call.op for call in calls)
    for op in "causal_conv1d_fn", "chunk_gated_delta_rule", "flash_attn_varlen_func":
        assert counts[f"{op}_backward"] == STEPS
        assert counts[op] >= 2 * STEPS  # a checkpoint runs each forward twice
    adapted = peft.PeftModel.from_pretrained(plain("qwen3_5"), output)
    assert all(p.any() for name, p in adapted.named_parameters() if "lora_B" in name)
