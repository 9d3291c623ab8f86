"""The guide to TRL and PEFT runs as it is written, on a tiny hybrid."""

import math
import re
from pathlib import Path

import pytest

import sennit
from hf.cases import letter_tokenizer, operations, plain

GUIDE = Path(__file__).parents[2] / "docs" / "guides" / "fine-tuning.md"


def test_each_trainer_of_the_guide_trains_on_our_kernels(tmp_path, monkeypatch):
    pytest.importorskip("trl")
    monkeypatch.chdir(tmp_path)
    plain("qwen3_5").save_pretrained("model")
    letter_tokenizer().save_pretrained("model")
    setup, *snippets = re.findall(r"```python\n(.*?)```", GUIDE.read_text(), re.DOTALL)
    names = {}
    exec(setup.replace("Qwen/Qwen3.5-0.8B", "model"), names)

    packed, decoded = "flash_attn_varlen_func_backward", "fused_recurrent_gated_delta_rule"
    expected = {"sft": {packed}, "dpo": set(), "grpo": {decoded}, "qlora": {packed}}
    for snippet, (trainer, ops) in zip(snippets, expected.items(), strict=True):
        with sennit.trace() as calls:
            exec(snippet, names)
        assert ops | {"chunk_gated_delta_rule_backward"} <= operations(calls), trainer
        state = names[trainer].state
        assert state.global_step == 4
        assert math.isfinite(state.log_history[-1]["train_loss"])
